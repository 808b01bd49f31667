import numpy as np
import pytest
import torch

from tests.helpers import SMALL, enjoy, finish, is_of_kind, member_of, record_of, train
from tests.toys import first_seed_of_env
from vecmask.config.algorithms import ALGORITHMS

DOORS = f"--algo ppo_mask --env tests.toys:Doors -n 256 --eval-freq 128 -params {SMALL} final_episodes:10"
VICTIM = f"victim:{first_seed_of_env(3, run_seed=10)}"
FAULTY = (
    f"--algo ppo_mask --env tests.toys:Faulty --seed 10 -n 2000 --eval-freq -1 -params {SMALL} "
    "--env-kwargs at:250"
)


OF_EACH_FAMILY = ("ppo_mask", "ppo_lstm_mask", "dqn_mask", "ars", "sac")


@pytest.mark.parametrize(
    ("algo", "vec_env", "n_envs"),
    [
        *((algo, "subproc", 2) for algo in ALGORITHMS),
        *((algo, "dummy", 1) for algo in OF_EACH_FAMILY),
        ("ppo_mask", "subproc", 1),
        ("ars", "subproc", 1),  # It plays its population in another way with several envs.
        ("ars", "dummy", 2),
    ],
)
@pytest.mark.slow
def test_every_algorithm_trains_by_its_default_and_plays(algo, vec_env, n_envs, tmp_path, capsys):
    row = ALGORITHMS[algo]
    if row.masks:
        env = "Doors"
    elif "Discrete" in row.actions:
        env = "Noise"
    else:
        env = "steering"
    if row.off_policy:
        small = {"learning_starts": 56, "batch_size": 16}
    else:
        small = {"n_steps": 16, "batch_size": 16, "n_epochs": 1}
    params = [f"{key}:{value}" for key, value in small.items() if row.takes(key)]
    params += [f"n_envs:{n_envs}", "eval_episodes:2", "final_episodes:2"]
    which = f"--algo {algo} --env tests.toys:{env} -f", tmp_path
    folder = finish(*which, f"--vec-env {vec_env} -n 64 --eval-freq 32 -params", params)
    record = record_of(folder.path)
    assert (record["status"], record["plan"]["vec_env"], record["format_version"]) == ("finished", vec_env, 2)
    assert record["num_timesteps"] >= 64
    assert np.load(folder.evaluations)["timesteps"][:2].tolist() == [32, 64]
    assert "3 Episodes" in enjoy(capsys, *which, "--no-render --n-episodes 3 --load-best")


@pytest.mark.parametrize(
    "words",
    [
        "normalize:True frame_stack:3",
        "normalize:True frame_stack:2 --env-kwargs publish:obs name:action_mask",
        "env_wrapper:gymnasium.wrappers.FlattenObservation frame_stack:2 --env-kwargs publish:obs",
        "vec_env_wrapper:stable_baselines3.common.vec_env.VecCheckNan --env-kwargs "
        "name:valid_actions form:indices",
        "action_mask:fn:tests.toys.doors_of --env-kwargs publish:None",
        "action_mask:batch:tests.toys.doors_of_batch normalize:True --env-kwargs publish:None",
        "--learner stock --env-kwargs publish:info truncate:True",
    ],
)
@pytest.mark.slow
def test_masks_hold_in_training_evaluation_and_enjoy(words, tmp_path, capsys):
    """An illegal action makes the env raise."""
    folder = finish(DOORS, words, "-f", tmp_path)
    assert np.load(folder.evaluations)["ep_lengths"].tolist() == [[6] * 10] * 2
    said = enjoy(capsys, "--algo ppo_mask --env Doors --no-render --stochastic --n-envs 3 -n 60 -f", tmp_path)
    assert "30 Episodes" in said
    assert "Illegal actions: 0" in said


@pytest.mark.parametrize("env", ["pictures", "two_choices"])
@pytest.mark.slow
def test_images_and_several_choices_train_under_masks(env, tmp_path, capsys):
    which = f"--algo ppo_mask --env tests.toys:{env} -f", tmp_path
    finish(*which, f"-n 128 -params {SMALL}")
    assert "Illegal actions: 0" in enjoy(capsys, *which, "--no-render --stochastic -n 100")


@pytest.mark.slow
def test_enjoy_counts_the_illegal_actions_of_an_agent_without_masks(tmp_path, capsys, any_seed):
    finish(f"--env Taxi-v4 -n 32 --seed {any_seed} -params {SMALL} -f", tmp_path)
    said = enjoy(capsys, "--env Taxi-v4 --no-render --stochastic -n 300 -f", tmp_path)
    assert 50 < int(said.rpartition("Illegal actions: ")[2]) < 300


@pytest.mark.slow
def test_env_kwargs_reach_the_evaluation_unless_it_has_its_own(tmp_path):
    for words, length in (
        ("--env-kwargs length:4", 4),
        ("--env-kwargs length:4 --eval-env-kwargs length:9", 9),
    ):
        assert (np.load(finish(DOORS, words, "-f", tmp_path).evaluations)["ep_lengths"] == length).all()


@pytest.mark.slow
def test_one_seed_gives_one_model_on_any_backend(tmp_path):
    from sb3_contrib import MaskablePPO

    layouts = ("--vec-env dummy --seed 4", "--vec-env dummy", "--n-workers 1", "--n-workers 3")
    another_seeds, first, *others = (
        MaskablePPO.load(
            finish(DOORS, "--seed 3", layout, "-f", tmp_path).final_model
        ).policy.parameters_to_vector()
        for layout in layouts
    )
    assert all(np.array_equal(first, other) for other in others)
    assert not np.array_equal(first, another_seeds)


@pytest.mark.slow
def test_a_python_config_with_its_own_classes_trains_and_plays(tmp_path, capsys):
    from stable_baselines3 import PPO

    (config := tmp_path / "my config.py").write_text(
        "import gymnasium as gym\nfrom stable_baselines3.common.callbacks import StopTrainingOnMaxEpisodes\n"
        "class Short(gym.ObservationWrapper):\n"
        "    observation_space = gym.spaces.Box(-9, 9, (2,))\n"
        "    def observation(self, obs): return obs[:2]\n"
        "hyperparams = {'default': dict(n_timesteps=1e6, n_envs=2, env_wrapper=[Short], "
        "learning_rate=lambda left: left / 99, callback=[StopTrainingOnMaxEpisodes(2)])}"
    )
    folder = finish("--vec-env subproc -conf", config, "-f", tmp_path)
    assert record_of(folder.path)["num_timesteps"] < 500
    model = PPO.load(folder.final_model)
    assert (model.observation_space.shape, model.lr_schedule(0.99)) == ((2,), pytest.approx(0.01))
    assert "2 Episodes" in enjoy(capsys, "--no-render --n-episodes 2 -f", tmp_path)


@pytest.mark.slow
def test_every_saved_model_keeps_its_own_statistics(tmp_path):
    folder = finish(DOORS, "normalize:True --save-freq 64 -f", tmp_path)
    counts = {steps: member_of(path, "vecnormalize").obs_rms.count for steps, path in folder.checkpoints()}
    assert counts == pytest.approx({steps: steps + 4 for steps in (64, 128, 192, 256)}, abs=0.01)
    evaluations = np.load(folder.evaluations)
    scores = evaluations["results"].mean(axis=1)
    best_step = evaluations["timesteps"][scores == scores.max()][-1]
    assert member_of(folder.best_model, "vecnormalize").obs_rms.count == counts[best_step]


@pytest.mark.slow
def test_a_trained_agent_starts_a_new_run_with_its_weights_and_buffer(tmp_path):
    from stable_baselines3 import DQN

    words = "--algo dqn -n 256 --save-replay-buffer -params learning_starts:999 normalize:True -f", tmp_path
    first = finish(*words)
    second = finish(*words, "-i", first.final_model)
    models = [DQN.load(folder.final_model) for folder in (first, second)]
    assert torch.equal(*(model.q_net.q_net[0].weight for model in models))
    models[1].load_replay_buffer(second.path / "replay_buffer.pkl")
    assert models[1].replay_buffer.size() == 512
    assert member_of(second.final_model, "vecnormalize").obs_rms.count > 512


@pytest.mark.parametrize(
    ("fault", "kind", "said"),
    [
        ("fault:raise", "WorkerError", "env 3 failed in step(): RuntimeError: the simulator broke"),
        ("fault:SIGKILL --rollouts lockstep", "WorkerError", "env 3: its worker was killed by SIGKILL"),
        ("fault:hang --step-timeout 1 --rollouts lockstep", "WorkerError", "env 3: its worker hung"),
        ("fault:nan", "DivergedError", "env 3, step 250: its observation[2] is NaN"),
        (["fault:inf reward"], "DivergedError", "env 3, step 250: its reward is infinite"),
    ],
)
@pytest.mark.slow
def test_a_failing_env_ends_the_run_with_the_cause_after_saving(fault, kind, said, tmp_path):
    outcome = train(FAULTY, VICTIM, fault, "-f", tmp_path)
    assert is_of_kind(outcome.error, kind)
    assert said in str(outcome.error)
    record = record_of(outcome.folder.path)
    assert (record["status"], record["num_timesteps"]) == ("failed", 996)
    assert said in record["error"]
    assert outcome.folder.final_model.exists()
    assert outcome.folder.checkpoints()[0][0] == 996


@pytest.mark.parametrize(("fault", "said"), [("SIGKILL", "was killed"), ("hang --step-timeout 1", "hung")])
@pytest.mark.slow
def test_a_worker_that_is_lost_inside_its_rollout_costs_steps_of_that_one_alone(fault, said, tmp_path):
    outcome = train(FAULTY, VICTIM, f"fault:{fault} --rollouts workers -f", tmp_path)
    record = record_of(outcome.folder.path)
    assert (record["status"], f"env 3: its worker {said}" in record["error"]) == ("failed", True)
    assert 7 * 128 <= record["num_timesteps"] == outcome.folder.checkpoints()[0][0] <= 996
    assert outcome.folder.final_model.exists()


@pytest.mark.parametrize("learner", ["auto", "stock"])
@pytest.mark.slow
def test_a_loss_that_is_not_finite_overwrites_no_model(learner, tmp_path):
    outcome = train(FAULTY, ["fault:huge reward"], f"--learner {learner} --save-freq 800 -f", tmp_path)
    assert is_of_kind(outcome.error, "NonFiniteUpdateError")
    assert [path.name for path in outcome.folder.path.rglob("*.zip")] == ["rl_model_800_steps.zip"]


@pytest.mark.slow
def test_a_worker_is_rebuilt_and_counted(tmp_path):
    folder = finish(FAULTY, VICTIM, "fault:SIGKILL --max-restarts 2 -params normalize:True -f", tmp_path)
    record = record_of(folder.path)
    assert (record["status"], record["restarts"]) == ("finished", 1)
    statistics = member_of(folder.final_model, "vecnormalize")
    assert type(statistics).__module__.startswith("stable_baselines3")
    assert record["num_timesteps"] - statistics.ret_rms.count == pytest.approx(
        4 / record["plan"]["n_workers"], abs=0.01
    )
    assert len((folder.path / "3.monitor.csv").read_text().splitlines()) == 2 + 249 // 6 + 262 // 6
