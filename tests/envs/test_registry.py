import pytest

from tests.helpers import SMALL, check, enjoy, finish, record_of, run


@pytest.mark.parametrize(
    "words",
    [
        "--env PongNoFrameskip-v4",
        "--algo dqn --env ALE/Pong-v5 -params buffer_size:1000",
        "--env MiniGrid-DoorKey-5x5-v0",
        "--algo ppo_lstm --env CartPoleNoVel-v1",
        "--env tests.toys:Doors-v0 --algo ppo_mask",
        "--env tests.toys.Doors --algo ppo_mask",
    ],
)
@pytest.mark.slow
def test_an_env_needs_no_gym_packages_and_raises_no_false_alarm(words):
    report = check(words, "--strict")
    assert report.problems == []
    assert report.plan.env.modules or report.plan.env.is_path or report.plan.env.entry_point


@pytest.mark.slow
def test_a_package_is_imported_only_when_the_id_calls_for_it():
    script = (
        "import sys; from vecmask.envs.registry import find_env\n"
        "loaded = lambda: sorted({'ale_py', 'minigrid', 'rl_zoo3', 'torch'} & set(sys.modules))\n"
        "find_env('CartPole-v1'); print(loaded()); find_env('MiniGrid-Unlock-v0'); print(loaded())"
    )
    assert [line for line in run(["-c", script]).stdout.splitlines() if line[0] == "["] == [
        "[]",
        "['minigrid']",
    ]


@pytest.mark.slow
def test_atari_trains_in_workers_and_scores_whole_games(tmp_path, capsys, any_seed):
    which = "--env BreakoutNoFrameskip-v4 -f", tmp_path
    folder = finish(
        *which, f"-n 64 --seed {any_seed} --vec-env subproc -params n_envs:2 final_episodes:1 {SMALL}"
    )
    assert record_of(folder.path)["plan"]["entry"].endswith("atari")
    said = enjoy(capsys, *which, "--no-render --n-episodes 1")
    # One life lasts about 100 frames, and a game has five.
    assert float(said.partition("Mean episode length: ")[2].split()[0]) > 450
