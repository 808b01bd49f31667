import pytest

from tests.helpers import ROOT, command
from tests.preflight.dry_runs import codes_of, dry_run, refusal_of, said_in
from vecmask.preflight.planner import available_bytes

BROKEN = "--env Broken-v0 --gym-packages tests.toys --env-kwargs"
DOORS = "--algo ppo_mask --env tests.toys:Doors"
FAULTY = "--algo ppo_mask --env tests.toys:Faulty --env-kwargs"
SCRIPTED = "--algo ppo_mask --env tests.toys:Scripted --env-kwargs"
SB3 = "stable_baselines3.common"

# Each case is a command line, the problem's code, its place, and a value that its message must give.
BEFORE_THE_PROBE = [
    ("--algo ppo_msk", "not-a-choice", "--algo", "ppo_mask?"),
    ("--algo her", "not-a-choice", "--algo", "replay_buffer_class:HerReplayBuffer"),
    ("--env Cartpole-v1", "unknown-env", "--env", "CartPole-v1?"),
    ("--env Taxi-v9", "unknown-env", "--env", "Taxi-v4?"),
    ("--env tests.toys:Dors", "unknown-env", "--env", "Doors?"),
    ("--env donkey-generated-track-v0", "unknown-env", "--env", "pip install gym_donkeycar"),
    ("--gym-packages no_such_package", "cannot-import", "--gym-packages", "no_such_package"),
    ("-conf missing.yml", "no-such-file", "-conf", "missing.yml"),
    ("-params learning_rat:1", "unknown-setting", "-params", "learning_rate?"),
    ("-params buffer_size:10", "unknown-setting", "-params", "dqn"),
    ("-params net_arch:[64]", "unknown-setting", "-params", "policy_kwargs"),
    ("-params seed:1", "unknown-setting", "-params", "--seed"),
    ("-params n_steps:many", "invalid-value", "-params", "n_steps: 'many'"),
    ("-params n_envs:2.5", "invalid-value", "-params", "n_envs: 2.5"),
    ("-params n_envs:True", "invalid-value", "-params", "n_envs: True"),
    ("-params gamma:1.5", "invalid-value", "-params", "0 to 1"),
    ("-params learning_rate:cos_0.1", "invalid-value", "-params", "lin_0.1"),
    ("-params policy_kwargs:dict(net_arc=[8])", "unknown-setting", "-params", "net_arch?"),
    ("-params policy_kwargs:dict(net_arch=[0])", "invalid-value", "-params", "net_arch: [0]"),
    ("-params normalize:dict(norm_ob=True)", "unknown-setting", "-params", "norm_obs?"),
    ("-params policy:MlpPolcy", "not-a-choice", "-params", "MlpPolicy?"),
    ("-n 0", "invalid-value", "-n", "n_timesteps: 0"),
    ("--vec-env subprocess", "not-a-choice", "--vec-env", "subproc?"),
    ("--vec-env dummy --n-workers 2", "no-effect", "--n-workers", "--vec-env subproc"),
    ("--device gpu", "not-a-choice", "--device", "cuda"),
    ("-f README.md", "not-writable", "-f", "README.md"),
    ("-i missing.zip", "no-such-file", "-i", "missing.zip"),
    ("--algo a2c --max-restarts 1", "conflict", "--max-restarts", "a2c"),
    ("--learner stock --max-restarts 1", "conflict", "--max-restarts", "--learner stock"),
    ("-params env_wrapper:no_such.Wrapper", "cannot-import", "-params", "no_such.Wrapper"),
    (
        "--algo td3 --env Pendulum-v1 -params noise_type:pink",
        "invalid-value",
        "-params",
        "ornstein-uhlenbeck",
    ),
]
OF_THE_ENV = [
    ("-params env_wrapper:gymnasium.wrappers.Flaten", "cannot-import", "-params", "Flaten"),
    ("-params env_wrapper:gymnasium.wrappers.TimeLimit", "cannot-wrap", "-params", "max_episode_steps"),
    ("--env-kwargs gravity:1", "cannot-make-env", "--env-kwargs", "gravity"),
    ("--env FrozenLake-v1 --eval-env-kwargs colour:1", "cannot-make-env", "--eval-env-kwargs", "colour"),
    ("--env FrozenLake-v1 --eval-env-kwargs map_name:8x8", "spaces-differ", "--eval-env-kwargs", "(64)"),
    (f"{DOORS} -params action_mask:env:open_doors", "bad-mask", "-params", "env:open_doors"),
    (f"{SCRIPTED} masks:[[1,1]]", "bad-mask", "--env", "3 flags"),
    (f"{SCRIPTED} masks:[[1,1,1],[0,0,0]]", "bad-mask", "--env", "on_empty_mask"),
    ([*BROKEN.split(), "way:old reset"], "old-gym-api", "--env", "(observation, info)"),
    ([*BROKEN.split(), "way:old step"], "old-gym-api", "--env", "tuple of 4"),
    ([*BROKEN.split(), "way:info as truncated"], "bad-return-value", "--env", "place of truncated"),
    (f"{BROKEN} way:shape", "bad-observation", "--env", "(2,), but its space has the shape (3,)"),
    (f"{BROKEN} way:nan", "bad-observation", "--env", "NaN"),
    ([*BROKEN.split(), "way:nan reward"], "bad-reward", "--env", "NaN"),
    (f"{FAULTY} fault:raise", "env-raised", "--env", "the simulator broke"),
    (f"{FAULTY} fault:SIGKILL", "env-died", "--env", "SIGKILL"),
    (f"{FAULTY} fault:hang --step-timeout 0.5", "env-died", "--env", "hung"),
]
OF_THE_FIT = [
    ("--algo sac", "unsupported-actions", "--algo", "Box actions"),
    ("--algo ppo_mask --env Pendulum-v1", "unsupported-actions", "--algo", "Box(-2.0"),
    ("-params use_sde:True", "unsupported-actions", "-params", "Discrete(2)"),
    ("-params policy:CnnPolicy", "wrong-policy", "-params", "policy:MlpPolicy"),
    (
        "--env Reach-v0 --gym-packages tests.toys -params policy:MlpPolicy",
        "wrong-policy",
        "-params",
        "MultiInput",
    ),
    ("--env tests.envs.odd:Odd --env-kwargs obs:text", "unsupported-observations", "--env", "FlattenObs"),
    ("--env Taxi-v4 -params frame_stack:2", "unsupported-observations", "-params", "FlattenObservation"),
    (
        "--algo sac --env Pendulum-v1 -params replay_buffer_class:HerReplayBuffer",
        "not-a-goal-env",
        "-params",
        "achieved_goal",
    ),
    ("--algo ppo_mask", "no-mask", "--algo", "action_masks, action_mask"),
    (f"{DOORS} -params action_mask:none", "no-mask", "-params", "--algo ppo"),
    (
        "--algo dqn -params n_envs:4 train_freq:[1,episode]",
        "conflict",
        "-params",
        "train_freq:1 gradient_steps:-1",
    ),
    ("-params batch_size:1", "minibatch-of-one", "-params", "batch_size 1"),
    (f"{DOORS} -params n_envs:1 n_steps:65 batch_size:64", "minibatch-of-one", "-params", "65"),
    (
        "--algo dqn -n 1e12 -params buffer_size:1e12",
        "not-enough-memory",
        "-params",
        "x (16 B observation + 16 B next observation",
    ),
    ("-params n_steps:2**36", "not-enough-memory", "-params", f"n_steps: {2**36}"),
    ("--env Taxi-v4 --strict", "mask-ignored", "--algo", "--strict"),
]
OF_THE_MODEL = [
    ("--device cuda:99", "no-such-device", "--device", "cuda:99"),
    ("-i README.md", "damaged-file", str(ROOT / "README.md"), "model"),
    (f"-params vec_env_wrapper:{SB3}.vec_env.VecFrameStack", "cannot-wrap", "-params", "n_stack"),
    (f"-params callback:{SB3}.callbacks.CheckpointCallback", "cannot-build", "-params", "save_freq"),
    ("-params policy_kwargs:dict(activation_fn=nn.Relu)", "cannot-import", "-params", "ReLU?"),
    ("-params policy_kwargs:dict(optimizer_kwargs=dict(epss=1))", "cannot-build", "-params", "epss"),
    (
        "--algo dqn -params optimize_memory_usage:True",
        "cannot-build",
        "-params",
        "handle_timeout_termination",
    ),
    (
        f"{DOORS} -params action_mask:batch:tests.toys.nothing",
        "cannot-import",
        "-params",
        "tests.toys.nothing",
    ),
]
REFUSALS = [*BEFORE_THE_PROBE, *OF_THE_ENV, *OF_THE_FIT, *OF_THE_MODEL]


@pytest.mark.parametrize(
    ("words", "code", "where", "value"), REFUSALS, ids=[str(case[0]) for case in REFUSALS]
)
def test_a_mistake_is_named_with_its_place(words, code, where, value):
    problem = refusal_of(words)
    assert (problem.code, problem.where) == (code, where)
    assert value in f"{problem.what} {problem.fix}"


def test_all_problems_come_together_each_with_its_line(tmp_path, capsys):
    config = tmp_path / "my.yml"
    config.write_text("CartPole-v1:\n  n_timesteps: 10\n  gama: 0.9\n  tau: 2\n")
    words = "--algo sac --device gpu -params batch_size:0 -conf", config
    assert [(problem["code"], problem["where"]) for problem in dry_run(*words)["problems"]] == [
        ("not-a-choice", "--device"),
        ("unknown-setting", f"{config}:3"),
        ("invalid-value", f"{config}:4"),
        ("invalid-value", "-params"),
    ]
    assert "The env was not checked" in command(capsys, "train", *words)[1]


def test_a_missing_extra_gives_the_install_command(monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    problems = dry_run("--algo ppo_mask --env Taxi-v4 --track")["problems"]
    assert set(codes_of(problems)) == {"missing-extra"}
    assert "pip install 'vecmask[track]'" in " ".join(map(said_in, problems))


def test_a_containers_memory_limit_counts(tmp_path):
    files = {
        "own": "0::/",
        "memory.max": "1000",
        "memory.current": "700",
        "memory.stat": "anon 5\ninactive_file 150\nactive_file 50\nshmem 99",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert available_bytes(tmp_path, tmp_path / "own") == 500
