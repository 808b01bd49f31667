import json
import shutil

import gymnasium as gym
import numpy as np
import pytest
import sb3_contrib
import stable_baselines3 as sb3
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    VecExtractDictObs,
    VecFrameStack,
    VecNormalize,
)

import vecmask
from tests.envs.odd import Odd
from tests.helpers import SMALL, command, finish, refused, run
from tests.toys import Doors
from vecmask import MaskError
from vecmask.algos.builder import model_class
from vecmask.config.algorithms import ALGORITHMS
from vecmask.config.run_config import RunConfig

pytestmark = pytest.mark.slow

TINY = {"n_steps": 32, "batch_size": 32, "n_epochs": 1, "seed": 0, "device": "cpu"}
RAW = np.random.default_rng(0).normal(0, 0.5, (40, 3)).astype(np.float32)


def acts(path, *inputs):
    session = pytest.importorskip("onnxruntime").InferenceSession(path)
    return session.run(None, {end.name: one for end, one in zip(session.get_inputs(), inputs, strict=True)})[
        0
    ]


def pendulum():
    return VecNormalize(DummyVecEnv([lambda: gym.make("Pendulum-v1")]))


@pytest.mark.parametrize("name", ALGORITHMS)
def test_load_acts_as_the_model_that_was_saved(name, tmp_path):
    row = ALGORITHMS[name]
    env = Doors() if row.masks else gym.make("Pendulum-v1" if "Box" in row.actions else "CartPole-v1")
    options = {"buffer_size": 1} if row.off_policy else TINY if row.recurrent else {}
    model = model_class(RunConfig(name, learner="stock"))(row.policies["vector"], env, **options)
    if row.recurrent and row.masks:
        model.learn(32)  # Until then, its file is that of a RecurrentPPO.
    model.save(tmp_path / "model")
    agent, obs = vecmask.load(tmp_path / "model"), env.reset(seed=0)[0]
    masks = {"action_masks": env.action_masks()} if row.masks else {}
    expected = model.predict(obs, deterministic=True, **masks)[0]
    np.testing.assert_allclose(agent.predict(obs, **masks)[0], expected, atol=1e-6)
    if row.masks:
        with pytest.raises(MaskError, match="trained with action masks"):
            agent.predict(obs)


def test_a_model_that_adapted_its_envs_spaces_still_speaks_in_them(tmp_path):
    model = vecmask.MaskablePPO("MlpPolicy", env := Odd("start", "start"), **TINY).learn(32)
    model.save(path := tmp_path / "model.zip")
    obs, mask = env.reset(seed=0)[0], np.asarray(env.action_masks())
    expected = model.predict(obs, deterministic=True, action_masks=mask)[0]
    assert vecmask.load(path).predict(obs, mask)[0] == expected
    assert acts(vecmask.export(model, tmp_path / "live.onnx"), np.array([obs]), mask[None]) == [expected]
    assert model.predict(obs, deterministic=True, action_masks=mask)[0] == expected


def test_statistics_come_from_a_live_env_or_from_their_file(tmp_path, capsys):
    model = sb3.PPO("MlpPolicy", venv := pendulum(), **TINY).learn(64)
    model.save(path := tmp_path / "model.zip")
    venv.save(statistics := tmp_path / "statistics.pkl")
    expected = model.predict(venv.normalize_obs(RAW), deterministic=True)[0]
    assert np.abs(expected - model.predict(RAW, deterministic=True)[0]).max() > 1e-3

    np.testing.assert_allclose(
        vecmask.load(path, vec_normalize=statistics).predict(RAW)[0], expected, atol=1e-6
    )
    np.testing.assert_allclose(acts(vecmask.export(model, tmp_path / "live.onnx"), RAW), expected, atol=1e-5)
    said = command(capsys, "export", path, "--vec-normalize", statistics, "-o", tmp_path / "file.onnx")[1]
    assert "input   obs  float (batch, 3)" in said
    np.testing.assert_allclose(acts(tmp_path / "file.onnx", RAW), expected, atol=1e-5)
    with pytest.warns(UserWarning, match="trained under VecNormalize"):
        vecmask.load(path)
    VecNormalize(DummyVecEnv([lambda: gym.make("CartPole-v1")])).save(statistics)
    with refused("not-as-trained", r"(?s)\(4,\).*\(3,\)"):
        vecmask.load(path, vec_normalize=statistics)


def test_an_export_changes_nothing_of_a_training_that_goes_on(tmp_path):
    def trained(between):
        model = vecmask.MaskablePPO("MlpPolicy", gym.make("Taxi-v4"), **TINY).learn(32)
        between(model)
        assert model.policy.training
        return model.learn(32, reset_num_timesteps=False).policy.parameters_to_vector()

    np.testing.assert_equal(trained(lambda model: vecmask.export(model, tmp_path / "a.onnx")), trained(id))
    assert (tmp_path / "a.onnx").exists()


def test_an_export_is_silent_and_leaves_torch_as_it_found_it(tmp_path):
    pytest.importorskip("onnxruntime")
    sb3_contrib.MaskablePPO("MlpPolicy", Doors()).save(tmp_path / "stock.zip")
    (script := tmp_path / "script.py").write_text(
        "import logging, torch, vecmask\n"
        "def state():\n"
        "    return (torch.get_num_threads(), torch.is_grad_enabled(), torch.get_rng_state().tolist(),\n"
        "        torch.distributions.Distribution._validate_args, logging.getLogger('torch.onnx').level)\n"
        "torch.set_num_threads(3)\n"
        "before = state()\n"
        "vecmask.export('stock.zip')\n"
        "print(state() == before, callable(vecmask.export))\n"
    )
    done = run(script, cwd=tmp_path)
    assert (done.stdout, done.stderr) == ("True True\n", "")
    assert (tmp_path / "policy.onnx").exists()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    flags = "--algo ppo_mask --env tests.toys:Doors -n 64 --vec-env dummy --eval-freq 32 --seed 0"
    logs = tmp_path_factory.mktemp("project") / "logs"
    return finish(flags, "-params normalize:True n_envs:1", SMALL, "-f", logs)


def test_a_run_an_agent_and_a_copied_model_are_exported_alike(folder, tmp_path):
    agent, env = vecmask.load(folder.path), Doors()
    obs = np.array([env.reset(seed=seed)[0] for seed in range(30)])
    masks = np.ones((30, env.action_space.n), bool)
    (found,) = vecmask.list_runs(folder.path.parent)
    for model in (found, agent, shutil.copy(folder.final_model, tmp_path)):
        path = vecmask.export(model, str(tmp_path / "policy.onnx"))
        np.testing.assert_equal(acts(path, obs, masks), agent.predict(obs, masks)[0])
        path.unlink()


def test_what_cannot_be_exported_is_a_config_error(folder, tmp_path):
    pytest.importorskip("onnxruntime")
    (text := tmp_path / "notes.zip").write_text("no model")
    keyed = DummyVecEnv([lambda: Doors(publish="obs")])
    copy = shutil.copy(folder.final_model, tmp_path)
    for model, options, code, value in (
        (text, {}, "damaged-file", "notes.zip"),
        (tmp_path / "none.zip", {}, "no-such-file", "none.zip"),
        (Doors(), {}, "invalid-value", "Doors"),
        (folder.path, {"path": tmp_path / "policy.txt"}, "wrong-suffix", r"\.onnx"),
        (folder.path, {"algo": "dqn"}, "not-as-trained", "of ppo_mask"),
        (folder.path, {"vec_normalize": text}, "no-effect", "--vec-normalize"),
        (copy, {"vec_normalize": text}, "damaged-file", "VecNormalize.save"),
        (copy, {"algo": "ppo_maks"}, "not-a-choice", r"ppo_mask\?"),
        (sb3_contrib.RecurrentPPO("MlpLstmPolicy", "CartPole-v1"), {}, "cannot-export", "recurrent"),
        (sb3.PPO("MlpPolicy", VecFrameStack(pendulum(), 2)), {}, "cannot-export", "frame_stack"),
        (sb3.PPO("MlpPolicy", VecNormalize(pendulum())), {}, "needs-vec-env", "twice"),
        (
            sb3.PPO("MlpPolicy", VecExtractDictObs(VecNormalize(keyed, norm_obs_keys=["state"]), "state")),
            {},
            "needs-vec-env",
            "VecExtractDictObs around VecNormalize",
        ),
    ):
        with refused(code, value):
            vecmask.export(model, **{"path": tmp_path / "policy.onnx"} | options)
    assert not list(tmp_path.glob("policy.*"))


def played(capsys, *words):
    code, said = command(capsys, "enjoy", *words, "--no-render --n-episodes 3")
    assert code == 0
    return said


def test_enjoy_takes_a_path_and_finds_logs_by_itself(folder, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(project := folder.path.parents[2])
    path, by_name = folder.path.relative_to(project), "--algo ppo_mask --env Doors"
    final = played(capsys, by_name, "-f logs")
    assert final == played(capsys, by_name) == played(capsys, path) == played(capsys, path, by_name)
    best = played(capsys, path, "--load-best")
    assert "best_model.zip" in best
    assert best == played(capsys, path / "best_model.zip")
    bare = played(capsys, shutil.copy(folder.final_model, tmp_path), "--env tests.toys:Doors")
    assert bare.partition("3 Episodes")[2] == final.partition("3 Episodes")[2] != ""

    monkeypatch.chdir(tmp_path)
    shutil.copytree(project / "logs", "logs")
    (tmp_path / "rl-trained-agents").mkdir()
    with refused("no-such-run", "-f logs"):
        played(capsys, by_name)


@pytest.mark.parametrize(
    ("name", "flags", "code", "where", "value"),
    [
        (".", "-f logs", "no-effect", "-f", ""),
        (".", "--exp-id 1", "no-effect", "--exp-id", ""),
        (".", "--algo ppo", "conflict", "--algo", "ppo_mask"),
        (".", "--env CartPole-v1", "conflict", "--env", "tests.toys:Doors"),
        (".", "--load-checkpoint 7", "no-such-model", "rl_model_7_steps.zip", "--load-best"),
        ("best_model.zip", "--load-best", "no-effect", "--load-best", "best_model.zip"),
        ("..", "", "not-a-run", "..", ""),
        (None, "", "missing-value", "--env", ""),
    ],
)
def test_enjoy_refuses_a_flag_that_its_path_contradicts(
    folder, capsys, tmp_path, name, flags, code, where, value
):
    with refused(code, value) as raised:
        played(capsys, folder.path / name if name else shutil.copy(folder.final_model, tmp_path), flags)
    (problem,) = raised.value.problems
    assert problem.where.endswith(where)


def test_evaluate_plays_a_run_in_each_of_its_forms_as_the_command_does(tmp_path):
    settings = "n_envs:1 normalize:True frame_stack:2 -f"
    folder = finish("--env Pendulum-v1 -n 64 --eval-freq -1 -params", SMALL, settings, tmp_path)
    said = run("-m vecmask evaluate", folder.path, "--n-episodes 1 --json").stdout
    (episode,) = json.loads(said)["players"][0]["episodes"]
    for player in (vecmask.Run(folder.path), str(folder.path), folder.final_model, vecmask.load(folder.path)):
        (env := gym.make("Pendulum-v1")).np_random = np.random.default_rng(episode["seed"])
        assert vecmask.evaluate(player, env, 1).mean_reward == pytest.approx(episode["reward"], rel=1e-4)
    with refused("normalised-twice"):
        vecmask.evaluate(folder.path, pendulum(), 1)


@pytest.mark.parametrize("cls", [vecmask.MaskablePPO, sb3_contrib.MaskablePPO, sb3.PPO])
def test_evaluate_plays_a_file_as_the_model_that_was_saved(cls, tmp_path):
    (model := cls("MlpPolicy", Doors(), **TINY)).save(tmp_path / "model")
    live, saved = (
        vecmask.evaluate(one, Doors(strict=False), 5, seed=0) for one in (model, tmp_path / "model")
    )
    assert saved == live
    with refused("no-such-file", r"^randon: .* random\?"):
        vecmask.evaluate("randon", Doors(), 1)
