import pytest

from tests.helpers import ROOT, check, text_of
from vecmask.preflight import planner

BROKEN = "--env Broken-v0 --gym-packages tests.toys --env-kwargs"
DOORS = "--algo ppo_mask --env tests.toys:Doors"
SCRIPTED = "--algo ppo_mask --env tests.toys:Scripted --env-kwargs"

REFUSALS = [
    ("--algo ppo_msk", "--algo", "Did you mean ppo_mask?"),
    ("--algo her", "--algo", "replay_buffer_class:HerReplayBuffer"),
    ("--env Cartpole-v1", "--env", "Did you mean CartPole-v1?"),
    ("--env Taxi-v9", "--env", "Did you mean Taxi-v4?"),
    ("--env tests.toys:Dors", "--env", "Did you mean Doors?"),
    ("--env donkey-generated-track-v0", "--env", "pip install gym_donkeycar"),
    ("--gym-packages no_such_package", "--gym-packages", "cannot be imported"),
    ("-conf missing.yml", "-conf", "is not a file"),
    ("-params learning_rat:1", "-params", "Did you mean learning_rate?"),
    ("-params buffer_size:10", "-params", "belongs to dqn"),
    ("-params net_arch:[64]", "-params", "policy_kwargs"),
    ("-params seed:1", "-params", "--seed"),
    ("-params n_steps:many", "-params", "'many' is not a whole number"),
    ("-params n_envs:2.5", "-params", "2.5 is not a whole number"),
    ("-params n_envs:True", "-params", "True is not a whole number"),
    ("-params gamma:1.5", "-params", "from 0 to 1"),
    ("-params learning_rate:cos_0.1", "-params", "lin_0.1"),
    ("-params policy_kwargs:dict(net_arc=[8])", "-params", "Did you mean net_arch?"),
    ("-params policy_kwargs:dict(net_arch=[0])", "-params", "layer widths"),
    ("-params normalize:dict(norm_ob=True)", "-params", "Did you mean norm_obs?"),
    ("-params policy:MlpPolcy", "-params", "Did you mean MlpPolicy?"),
    ("-n 0", "-n", "above 0"),
    ("--vec-env subprocess", "--vec-env", "Did you mean subproc?"),
    ("--vec-env dummy --n-workers 2", "--n-workers", "--vec-env subproc"),
    ("--device gpu", "--device", "cuda"),
    ("--device cuda:99", "--device", "GPU"),
    ("-f README.md", "-f", "is not a folder"),
    ("-i missing.zip", "-i", "is not a file"),
    ("-i README.md", str(ROOT / "README.md"), "is not a model"),
    ("--algo a2c --max-restarts 1", "--max-restarts", "made-up transition"),
    ("--learner stock --max-restarts 1", "--max-restarts", "made-up transition"),
    ("-params env_wrapper:no_such.Wrapper", "-params", "no module named no_such"),
    ("-params env_wrapper:gymnasium.wrappers.Flaten", "-params", "cannot be imported"),
    ("-params env_wrapper:gymnasium.wrappers.TimeLimit", "-params", "max_episode_steps"),
    ("-params vec_env_wrapper:stable_baselines3.common.vec_env.VecFrameStack", "-params", "n_stack"),
    ("-params callback:stable_baselines3.common.callbacks.CheckpointCallback", "-params", "save_freq"),
    ("-params policy_kwargs:dict(activation_fn=nn.Relu)", "-params", "Did you mean ReLU?"),
    ("-params policy_kwargs:dict(optimizer_kwargs=dict(epss=1))", "-params", "epss"),
    ("--algo dqn -params optimize_memory_usage:True", "-params", "handle_timeout_termination"),
    ("--env-kwargs gravity:1", "--env-kwargs", "gravity"),
    ("--env FrozenLake-v1 --eval-env-kwargs colour:1", "--eval-env-kwargs", "colour"),
    ("--env FrozenLake-v1 --eval-env-kwargs map_name:8x8", "--eval-env-kwargs", "Discrete(64)"),
    ("--algo sac", "--algo", "sac takes Box actions"),
    ("--algo ppo_mask --env Pendulum-v1", "--algo", "Box(-2.0"),
    ("-params use_sde:True", "-params", "needs Box actions"),
    ("-params policy:CnnPolicy", "-params", "Use policy:MlpPolicy"),
    ("--env Reach-v0 --gym-packages tests.toys -params policy:MlpPolicy", "-params", "MultiInputPolicy"),
    ("--env tests.envs.odd:Odd --env-kwargs obs:text", "--env", "FlattenObservation"),
    ("--env Taxi-v4 -params frame_stack:2", "-params", "FlattenObservation"),
    ("--algo sac --env Pendulum-v1 -params replay_buffer_class:HerReplayBuffer", "-params", "goal env"),
    ("--algo ppo_mask", "--algo", "an info key and an observation key named action_masks, action_mask"),
    (f"{DOORS} -params action_mask:none", "-params", "--algo ppo"),
    (f"{DOORS} -params action_mask:env:open_doors", "-params", "env:open_doors is not"),
    (f"{DOORS} -params action_mask:batch:tests.toys.nothing", "-params", "cannot be imported"),
    (f"{SCRIPTED} masks:[[1,1]]", "--env", "expected 3 flags"),
    (f"{SCRIPTED} masks:[[1,1,1],[0,0,0]]", "--env", "on_empty_mask"),
    ("--algo dqn -params n_envs:4 train_freq:[1,episode]", "-params", "train_freq:1 gradient_steps:-1"),
    ("--algo td3 --env Pendulum-v1 -params noise_type:pink", "-params", "ornstein-uhlenbeck"),
    ("-params batch_size:1", "-params", "minibatch of one"),
    (f"{DOORS} -params n_envs:1 n_steps:65 batch_size:64", "-params", "minibatch of one"),
    ("--algo dqn -n 1e12 -params buffer_size:1e12", "-params", "x (16 B observation + 16 B next observation"),
    ("-params n_steps:2**36", "-params", "rollout buffer will fill"),
    ([*BROKEN.split(), "way:old reset"], "--env", "old Gym API"),
    ([*BROKEN.split(), "way:old step"], "--env", "a tuple of 4"),
    ([*BROKEN.split(), "way:info as truncated"], "--env", "info dict in the place of truncated"),
    (f"{BROKEN} way:shape", "--env", "of shape (2,), but its space has the shape (3,)"),
    (f"{BROKEN} way:nan", "--env", "NaN"),
    ([*BROKEN.split(), "way:nan reward"], "--env", "NaN as its reward"),
    ("--algo ppo_mask --env tests.toys:Faulty --env-kwargs fault:raise", "--env", "the simulator broke"),
    ("--algo ppo_mask --env tests.toys:Faulty --env-kwargs fault:SIGKILL", "--env", "SIGKILL"),
    ("--algo ppo_mask --env tests.toys:Faulty --env-kwargs fault:hang --step-timeout 0.5", "--env", "hung"),
    ("--env Taxi-v4 --strict", "--algo", "--strict"),
]


@pytest.mark.parametrize(("words", "where", "said"), REFUSALS, ids=[str(case[0]) for case in REFUSALS])
def test_a_mistake_is_named_with_its_place(words, where, said):
    report = check(words)
    assert report.plan is None
    assert [problem.where for problem in report.problems] == [where]
    assert said in text_of(report.problems)


def test_all_problems_come_together_each_with_its_line(tmp_path):
    (config := tmp_path / "my.yml").write_text("CartPole-v1:\n  n_timesteps: 10\n  gama: 0.9\n  tau: 2\n")
    report = check("--algo sac --device gpu -params batch_size:0 -conf", config)
    assert [problem.where for problem in report.problems] == [
        "--device",
        f"{config}:3",
        f"{config}:4",
        "-params",
    ]
    assert not report.env_is_checked


def test_a_missing_extra_gives_the_install_command(monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    assert "pip install 'vecmask[track]'" in text_of(check("--algo ppo_mask --env Taxi-v4 --track").problems)


def test_a_containers_memory_limit_counts(tmp_path):
    files = {
        "own": "0::/",
        "memory.max": "1000",
        "memory.current": "700",
        "memory.stat": "anon 5\ninactive_file 150\nactive_file 50\nshmem 99",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert planner.available_bytes(tmp_path, tmp_path / "own") == 500
