import numpy as np
import pytest

from tests.helpers import SMALL, check, enjoy, finish
from vecmask.algos.builder import build_model
from vecmask.vec.stack import build_stack

COUNTERS = "--env tests.toys:Counters --vec-env native -n 100"


@pytest.mark.parametrize("publish", ["info", "method"])
@pytest.mark.parametrize("mode", ["SameStep", "NextStep", "Disabled"])
def test_each_autoreset_mode_gives_sb3s_contract(closing, mode, publish):
    plan = check(
        COUNTERS, f"--algo ppo_mask -params n_envs:2 --env-kwargs mode:{mode} publish:{publish}"
    ).plan
    venv = closing(build_stack(plan, 2, 0))
    venv.reset()
    for step in range(1, 13):
        obs, rewards, dones, infos = venv.step(venv.action_masks().argmax(1))
        assert obs[:, 0].tolist() == [step % 2, step % 3]
        assert (rewards.tolist(), dones.tolist()) == ([1, 1], [step % 2 == 0, step % 3 == 0])
        for index in dones.nonzero()[0]:
            info, length = infos[index], index + 2
            assert info["TimeLimit.truncated"]
            assert info["terminal_observation"][0] == info["episode"]["r"] == info["episode"]["l"] == length
            if (mode, publish) != ("SameStep", "method"):
                assert info["terminal_action_mask"].nonzero()[0].tolist() == [length % 3]


def test_a_reset_that_costs_a_step_is_left_out_of_the_loss_and_the_statistics(closing):
    flags = "--algo ppo_mask --env-kwargs mode:NextStep obeys:False -params n_envs:3 normalize:True", SMALL
    plan = check(COUNTERS, *flags).plan
    venv = closing(build_stack(plan, 3, 0))
    model = build_model(plan, venv).learn(96)
    invalid = ~model.rollout_buffer.valid
    assert invalid[:9].T.nonzero()[1].tolist() == [2, 5, 8, 3, 7, 4]
    assert venv.obs_rms.count == pytest.approx((~invalid).sum(), abs=0.01)
    assert {(episode["r"], episode["l"]) for episode in model.ep_info_buffer} == {(2, 2), (3, 3), (4, 4)}
    np.testing.assert_allclose(model.rollout_buffer.advantages[invalid], 0, atol=1e-6)


@pytest.mark.parametrize(
    ("flags", "code", "where", "way_out"),
    [
        ("--algo dqn --env CartPole-v1 --vec-env native", "needs-our-learner", "--vec-env", "reset_mask"),
        (f"{COUNTERS} --env-kwargs mode:Disabled obeys:False", "ignores-reset-mask", "--vec-env", "subproc"),
        (f"{COUNTERS} --env-kwargs mode:None", "autoreset-mode", "--env", "autoreset_mode"),
        ("--env Taxi-v4 --vec-env native", "wrong-backend", "--vec-env", "--vec-env subproc"),
        ("--env PongNoFrameskip-v4 --vec-env native", "wrong-backend", "--vec-env", "ALE/Pong-v5"),
        ("--env tests.toys:Counters --vec-env subproc", "wrong-backend", "--vec-env", "--vec-env native"),
    ],
)
def test_what_cannot_be_made_correct_is_refused_with_the_way_out(flags, code, where, way_out):
    (problem,) = check(flags, "-params n_envs:2").problems
    assert (problem.code, problem.where) == (code, where)
    assert way_out in problem.fix


@pytest.mark.slow
def test_gymnasiums_cartpole_learns_and_plays(tmp_path, capsys, any_seed):
    job = "--algo ppo --env CartPole-v1 -f", tmp_path
    finish(*job, f"--vec-env native -n 60000 --seed {any_seed} --eval-episodes 2 -params final_episodes:2")
    said = enjoy(capsys, *job, "--no-render --n-episodes 6 --n-envs 3")
    assert float(said.split("Mean reward: ")[1].split()[0]) > 150


def test_masks_of_single_envs_are_found_and_an_empty_one_can_end_its_episode(closing):
    flags = "--algo ppo_mask --env tests.toys:dead_ends --vec-env native -params on_empty_mask:end_episode"
    plan = check(flags).plan
    venv = closing(build_stack(plan, 3, 0))
    venv.reset()
    for step in range(1, 7):
        obs, _, dones, infos = venv.step(np.zeros(3, int))
        assert obs[:, 0].tolist() == [0, step % 2, step % 3]
        assert [info.get("episode", {}).get("l", 0) for info in infos] == (dones * [1, 2, 3]).tolist()
