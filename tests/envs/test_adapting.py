import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

import vecmask
from tests.helpers import SMALL, check, enjoy, finish, record_of, text_of
from vecmask.envs.adapting import SpaceAdapter
from vecmask.masks.layout import MaskLayout
from vecmask.nested import at, leaves, take

odd = pytest.importorskip("tests.envs.odd")

SHORT = f"-n 64 --eval-freq 64 --eval-episodes 2 -params final_episodes:2 n_envs:2 {SMALL}"
NESTED, OFFSET = "obs:nested act:dict nests:True", "obs:start act:start"
FLATTEN = "gymnasium.wrappers.FlattenObservation"

starts, sizes = st.integers(-3, 3), st.integers(1, 4)
discrete = st.one_of(
    st.builds(spaces.Discrete, sizes, start=starts),
    st.builds(spaces.MultiBinary, st.lists(sizes, min_size=1, max_size=2)),
    st.builds(
        lambda n, start: spaces.MultiDiscrete([[n, 2], [3, n]], start=[[start, 0], [1, start]]), sizes, starts
    ),
)
trees = st.recursive(
    discrete,
    lambda part: (
        st.builds(spaces.Tuple, st.lists(part, min_size=1, max_size=3))
        | st.builds(spaces.Dict, st.dictionaries(st.sampled_from(["a", "b", "a_b"]), part, min_size=1))
    ),
    max_leaves=5,
)


@given(trees, st.integers(0, 99))
def test_any_discrete_tree_is_adapted_with_nothing_lost(space, seed):
    adapter, layout = SpaceAdapter(space, space), MaskLayout(space)
    assert MaskLayout(adapter.action_space).sizes == layout.sizes
    space.seed(seed), adapter.action_space.seed(seed)
    chosen = np.array([adapter.action_space.sample()])
    assert space.contains((own := adapter.actions(chosen))[0])
    assert layout.choices(own).ravel().tolist() == chosen.ravel().tolist()
    seen = adapter.observation(obs := space.sample())
    assert adapter.observation_space.contains(seen)
    values = [np.ravel(at(obs, path) - getattr(leaf, "start", 0)) for path, leaf in leaves(space)]
    assert np.hstack([np.ravel(array) for _, array in leaves(seen)]).tolist() == np.hstack(values).tolist()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algo", "obs", "act"),
    [
        ("ppo_mask", "start", "start"),
        ("ppo_mask", "grid", "matrix"),
        ("ppo_mask", "scalar", "bits"),
        ("ppo_mask", "tuple", "tuple"),
        ("ppo_mask", "nested", "dict"),
        ("ppo_lstm_mask", "nested", "starts"),
        ("dqn_mask", "tuple", "start"),
    ],
)
def test_a_run_trains_and_its_agent_speaks_the_envs_own_spaces(algo, obs, act, tmp_path, capsys):
    names, kwargs = (
        f"--algo {algo} --env tests.envs.odd:Odd",
        {"obs": obs, "act": act, "nests": act == "dict"},
    )
    settings = SHORT if "ppo" in algo else "-n 64 -params learning_starts:32"
    words = [f"{key}:{value}" for key, value in kwargs.items()]
    folder = finish(names, settings, "normalize:True --vec-env dummy -f", tmp_path, "--env-kwargs", words)
    assert sum("adapted to" in note for note in record_of(folder.path)["plan"]["notes"]) == 2
    assert "Illegal actions: 0" in enjoy(capsys, names, "--no-render -n 8 -f", tmp_path)

    agent, env = vecmask.load(folder.path), odd.Odd(**kwargs)
    seen = env.reset(seed=0)[0]
    assert env.step(agent.predict(seen, env.action_masks())[0])[1] == 1
    played = vecmask.evaluate(agent, vecmask.MaskedDummyVecEnv([lambda: odd.Odd(**kwargs)] * 2), 4, False)
    assert (played.mean_reward, played.illegal_actions) == (4, 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "kwargs"),
    [
        ("Odd --vec-env subproc", NESTED),
        ("vectorised --vec-env native", NESTED),
        ("vectorised --vec-env native", OFFSET),
        ("OddPair --vec-env dummy -params agent_identity:True", NESTED),
        ("OddPair --vec-env dummy -params agent_identity:True", OFFSET),
        ("OddPair --vec-env subproc", NESTED),
        ("in_turns --vec-env dummy", NESTED),
        ("in_turns --vec-env dummy", OFFSET),
    ],
)
def test_every_backend_is_adapted(env, kwargs, tmp_path):
    folder = finish(
        f"--algo ppo_mask --env tests.envs.odd:{env} --env-kwargs {kwargs}", SHORT, "-f", tmp_path
    )
    record = record_of(folder.path)
    assert record["plan"]["adapts_spaces"]
    assert 0.3 < record["legal_share"] < 0.7


@pytest.mark.slow
@pytest.mark.parametrize(("obs", "act"), [("grid", "start"), ("nested", "dict"), ("numbered", "matrix")])
def test_an_export_speaks_the_envs_own_spaces(obs, act, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    flags = f"--algo ppo_mask --env tests.envs.odd:Odd --vec-env dummy --env-kwargs obs:{obs} act:{act}"
    folder = finish(flags, SHORT, "--eval-freq -1 -f", tmp_path)
    vecmask.export(folder.path, tmp_path / "policy.onnx")
    session, env = onnxruntime.InferenceSession(tmp_path / "policy.onnx"), odd.Odd(obs, act)
    seen, mask = env.reset(seed=0)[0], env.action_masks()
    arrays = [np.asarray(at(seen, path))[None] for path, _ in leaves(env.observation_space)]
    names = [end.name for end in session.get_inputs()]
    outputs = session.run(None, dict(zip(names, [*arrays, mask[None]], strict=True)))
    action = vecmask.load(folder.path).predict(seen, mask)[0]
    assert [rows[0].tolist() for rows in outputs[:-2]] == [
        np.asarray(part).tolist() for _, part in leaves(action)
    ]
    if act == "start":  # -1 is an action here, so it cannot stand for none.
        assert session.run(None, dict(zip(names, [*arrays, mask[None] & False], strict=True)))[0] == [-2]
    if act == "dict":
        expected = ["action_how_0", "action_how_1", "action_job", "probabilities", "values"]
        assert [end.name for end in session.get_outputs()] == expected


@pytest.mark.slow
def test_envpools_integer_box_is_masked_unless_the_model_was_made_for_a_box(tmp_path, capsys):
    pytest.importorskip("envpool")
    from dataclasses import replace

    from vecmask.preflight.stages import preflight
    from vecmask.training import trainer

    names = "--algo ppo_mask --env Cleaner-v0"
    report = check(names, "--vec-env envpool", SHORT, "on_empty_mask:allow_all --eval-freq -1 -f", tmp_path)
    assert "are adapted to MultiDiscrete([4 4 4])" in text_of(report.plan.notes)
    assert record_of(trainer.train(report.plan).folder.path)["legal_share"] < 0.9
    assert "Illegal actions: 0" in enjoy(capsys, names, "--no-render --stochastic -n 20 -f", tmp_path)

    names = "--algo ppo --env Cleaner-v0"
    report = check(names, "--vec-env envpool", SHORT, "on_empty_mask:allow_all --eval-freq -1 -f", tmp_path)
    old = trainer.train(preflight(replace(report.looked_up, keeps_boxes=True)).plan).folder
    assert isinstance(vecmask.load(old.path).model.action_space, spaces.Box)
    assert "episode" in enjoy(capsys, names, "--no-render --n-episodes 1 -f", tmp_path).lower()
    assert check(names, "--vec-env envpool", SHORT, "-i", old.final_model).plan.config.keeps_boxes


@pytest.mark.parametrize(
    ("words", "advice", "followed"),
    [
        ("Odd --env-kwargs obs:text", f"Add env_wrapper: {FLATTEN}", f"env_wrapper:{FLATTEN}"),
        ("Odd --env-kwargs obs:start -params frame_stack:2", FLATTEN, f"env_wrapper:{FLATTEN}"),
        ("Odd --env-kwargs obs:graph", "Pad them to a fixed size", "env_wrapper:tests.envs.odd.PadGraph"),
        ("Odd --env-kwargs obs:sequence", "Pad them to a fixed size", None),
        ("OddPair --env-kwargs obs:text", "one flat Box, in the env or in an env_wrapper", None),
        ("vectorised --vec-env native -params frame_stack:2 --env-kwargs obs:start", "vec_env_wrapper", None),
    ],
)
@pytest.mark.slow
def test_the_advice_on_an_observation_can_be_followed(words, advice, followed):
    words = f"--algo ppo_mask --env tests.envs.odd:{words}"
    said = text_of(check(words).problems, "unsupported-observations")
    assert advice in said
    assert (FLATTEN in said) == (FLATTEN in advice)
    assert followed is None or check(words, "-params", followed).problems == []


@pytest.mark.slow
def test_a_replay_buffer_is_refused_observations_from_below_the_adapter():
    words = "--algo dqn_mask --env tests.envs.odd:Odd --env-kwargs obs:scalar -params"
    kwargs = "dict(norm_obs_keys=['x'])"
    wrapper = f"vec_env_wrapper:[{{'stable_baselines3.common.vec_env.VecNormalize': {kwargs}}}]"
    assert [problem.code for problem in check(words, [wrapper]).problems] == ["cannot-normalize"]
    assert check(words, [f"normalize:{kwargs}"]).problems == []


def test_her_is_refused_goals_that_compute_reward_would_not_know():
    words = "--algo dqn --env tests.envs.odd:Odd --env-kwargs obs:goals"
    words += " -params replay_buffer_class:HerReplayBuffer"
    assert "goals Discrete(3)" in text_of(check(words).problems, "unsupported-observations")


@pytest.mark.slow
def test_a_model_that_has_a_scalar_box_as_it_is_plays_and_trains_on(tmp_path, capsys):
    from dataclasses import replace

    from vecmask.preflight.stages import preflight
    from vecmask.training import trainer

    names = "--algo ppo_mask --env tests.envs.odd:Odd"
    words = names, "--env-kwargs obs:number --vec-env dummy", SHORT, "-f", tmp_path
    old = trainer.train(preflight(replace(check(*words).looked_up, keeps_boxes=True)).plan).folder
    assert vecmask.load(old.path).model.observation_space.shape == ()
    assert "Illegal actions: 0" in enjoy(capsys, names, "--no-render -n 8 -f", tmp_path)
    assert vecmask.load(finish(*words, "-i", old.final_model).path).model.observation_space.shape == ()


@pytest.mark.slow
def test_a_loaded_agent_takes_envpools_own_nested_observations(tmp_path):
    envpool = pytest.importorskip("envpool")
    folder = finish(
        "--algo ppo_mask --env Maze-v0 --vec-env envpool",
        SHORT,
        "on_empty_mask:allow_all --eval-freq -1 -f",
        tmp_path,
    )
    obs = envpool.make_gymnasium("Maze-v0", num_envs=16).reset()[0]
    obs = take(obs, obs["action_mask"].any(1))  # Some mazes wall the agent in.
    actions = vecmask.load(folder.path).predict(obs, obs["action_mask"])[0]
    assert obs["action_mask"][range(len(actions)), actions].all()
