"""The recipe of docs/architecture.md: a player is one file, and plays wherever a rule does."""

import numpy as np
import pytest

import vecmask
from tests.evaluation.envs import Queue
from tests.helpers import SMALL, finish, json_of, raises, record_of
from vecmask.envs.players import Player


class Shuffled(Player):
    """Draws an order of the actions for each episode, and always takes the first that is legal."""

    may_keep_state = False

    def begin(self, seat):
        order = seat.rng.permutation(seat.action_space.n)
        return lambda obs, mask: order[mask[order]][0]


shuffled = Shuffled()
PATH = f"{__name__}.shuffled"


class Recording(Player):
    """Plays given actions, by the instance's seed. Like a person, it stays in this process."""

    plays_in_workers = False
    may_keep_state = False

    def __init__(self, actions_by_seed):
        self.actions_by_seed, self.begun = actions_by_seed, []

    def begin(self, seat):
        self.begun.append(seat.seed)
        actions = iter(self.actions_by_seed[seat.seed])
        return lambda obs, mask: next(actions)


class Planner(Player):
    """Keeps its plan on itself, where the next `begin` overwrites it, and does not say so."""

    def begin(self, seat):
        self.order = seat.rng.permutation(seat.action_space.n)
        return self.move

    def move(self, obs, mask):
        return self.order[mask[self.order]][0]


def flows(player, venv):
    return vecmask.evaluate(player, venv, 12, seed=0, metrics=["flow"]).metrics["flow"].tolist()


def test_each_episode_has_a_state_and_draws_of_its_own_on_any_layout(closing):
    alone = flows(shuffled, Queue())
    assert alone == flows(shuffled, vecmask.MaskedDummyVecEnv([Queue] * 5))
    assert alone == flows(shuffled, closing(vecmask.MaskedSubprocVecEnv([Queue] * 3, n_workers=2)))
    same_jobs = vecmask.evaluate(shuffled, Queue(), 12, options=[{"times": [0.1, 0.2, 0.4, 0.7, 1]}])
    assert len(set(same_jobs.returns)) > 6


def test_a_player_that_keeps_its_plan_on_itself_scores_the_same_on_any_number_of_envs():
    side_by_side = flows(Planner(), vecmask.MaskedDummyVecEnv([Queue] * 5))
    assert side_by_side == flows(Planner(), Queue()) == flows(shuffled, Queue())


def test_a_player_is_begun_once_for_each_instance_and_told_its_seed(closing):
    seeds = [episode.seed for episode in vecmask.evaluate("random", Queue(), 12, seed=0).episodes]
    env, plans = Queue(), {}
    for seed in seeds:
        env.reset(seed=seed)
        plans[seed] = np.flatnonzero(env.waiting).tolist()
    recording = Recording(plans)
    played = flows(recording, closing(vecmask.MaskedSubprocVecEnv([Queue] * 5, n_workers=2)))
    assert played == flows(lambda obs, mask: mask.argmax(), Queue())
    assert sorted(recording.begun) == sorted(seeds)


def test_its_illegal_action_is_an_error_that_names_it():
    with raises("RuleError", "the player Recording picked 1"):
        vecmask.evaluate(Recording({None: [1, 1]}), Queue(), 1)


def test_an_exception_in_begin_is_an_error_that_names_it():
    with raises("RuleError", "the player Recording raised KeyError"):
        vecmask.evaluate(Recording({}), Queue(), 1)


@pytest.mark.slow
def test_its_import_path_is_an_entrant_a_baseline_an_opponent_and_a_teacher(tmp_path):
    _, result = json_of("evaluate", PATH, "--env tests.evaluation.envs:Queue --n-episodes 12")
    (entrant,) = result["players"]
    assert [-episode["reward"] for episode in entrant["episodes"]] == pytest.approx(flows(shuffled, Queue()))

    job = "--algo ppo_mask --env classic/tictactoe-v3 -n 32 --eval-freq 32 --vec-env dummy -f", tmp_path
    roles = f"baselines:{PATH} opponent:{PATH} imitate:{PATH} imitate_steps:100"
    record = record_of(finish(*job, "-params n_envs:1 final_episodes:5", SMALL, roles).path)
    assert (list(record["baselines"]), record["imitation"]["rule"]) == ([PATH], "Shuffled")
    assert record["plan"]["evaluation"]["opponents"] == [PATH]
