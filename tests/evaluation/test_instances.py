from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize

import vecmask
from tests.evaluation.envs import Queue, longest, shortest
from tests.helpers import raises, refused

METRICS = ("flow", "instance")
LAYOUTS = {
    "dummy": lambda make: vecmask.MaskedDummyVecEnv([make] * 3),
    "workers": lambda make: vecmask.MaskedSubprocVecEnv([make] * 4, n_workers=2),
    "stock": lambda make: DummyVecEnv([make] * 3),
    "wrapped": lambda make: VecNormalize(vecmask.MaskedSubprocVecEnv([make] * 2), norm_obs=False),
}


def scores(player, venv, seed=7, **options):
    result = vecmask.evaluate(player, venv, 11, seed=seed, metrics=METRICS, **options)
    assert result.illegal_actions == 0
    return {name: values.tolist() for name, values in result.metrics.items()}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_player_scores_the_same_in_each_episode_on_any_layout(layout, closing):
    venv = closing(LAYOUTS[layout](Queue))
    for player in ("random", shortest, longest, vecmask.MaskablePPO("MlpPolicy", Queue())):
        assert scores(player, venv) == scores(player, Queue())


@pytest.mark.parametrize("layout", ["dummy", "workers"])
def test_an_env_that_draws_from_numpys_global_generator_gets_the_same_instances(layout, closing):
    make = partial(Queue, global_generator=True)
    np.random.seed(0)
    assert scores(shortest, closing(LAYOUTS[layout](make))) == scores(shortest, make())
    assert np.random.random() == np.random.RandomState(0).random()


@pytest.mark.slow
def test_envpool_gives_the_same_instances_to_any_number_of_envs(closing):
    pytest.importorskip("envpool")
    pools = (closing(vecmask.EnvPoolVecEnv("Knapsack-v1", n)) for n in (2, 5))
    first, second = (vecmask.evaluate("random", pool, 5, seed=1).returns for pool in pools)
    assert first.tolist() == second.tolist()
    assert len(set(first)) == 5


def test_neighbouring_seeds_share_no_instance_and_each_episode_names_its_own():
    first, second = (scores(shortest, Queue(), seed)["instance"] for seed in (0, 1))
    assert len({*first, *second}) == 22
    env = Queue()
    env.reset(seed=vecmask.evaluate(shortest, Queue(), 11, seed=0).episodes[4].seed)
    assert env.times.sum() == first[4]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_users_own_instances_come_in_their_order(layout, closing):
    options = [{"times": [size / 8] * 5} for size in (1, 2, 3, 4)]
    found = scores("random", closing(LAYOUTS[layout](Queue)), options=options)["instance"]
    assert found == ([5 / 8, 10 / 8, 15 / 8, 20 / 8] * 3)[:11]


def test_the_envs_draw_new_instances_again_afterwards():
    venv = vecmask.MaskedDummyVecEnv([Queue])
    scores("random", venv)
    assert len(set(scores("random", venv, seed=None)["instance"])) == 11


def test_a_rebuilt_worker_plays_the_instances_that_it_had(tmp_path, closing):
    make = partial(Queue, crash_mark=tmp_path / "crashed")
    venv = closing(vecmask.MaskedSubprocVecEnv([make] * 2, n_workers=2, max_restarts=2))
    assert scores(shortest, venv) == scores(shortest, Queue())
    assert venv.restarts


def test_a_rule_sees_the_envs_own_observation_and_gives_its_own_action():
    venv = VecFrameStack(VecNormalize(vecmask.MaskedDummyVecEnv([Queue])), 3)
    assert scores(shortest, venv) == scores(shortest, Queue())
    sticks = vecmask.evaluate(lambda obs, mask: int(obs[0] < 17), gym.make("Blackjack-v1"), 5, seed=0)
    assert set(sticks.returns) <= {-1, 0, 1}


def divides_by_zero(obs, mask):
    return 1 / 0


@pytest.mark.parametrize("layout", ["dummy", "workers"])
@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (lambda obs, mask: 1, r"picked 1, and the mask allows only \[.*2, 3, 4\]"),
        (lambda obs, mask: None, "returned None, which is no action of Discrete"),
        (lambda obs, mask: 1.5, "returned 1.5"),
        (divides_by_zero, r"raised ZeroDivisionError.*test_instances.py:\d+"),
    ],
)
def test_a_rules_mistake_is_named(rule, message, layout, closing):
    with raises("RuleError", message):
        scores(rule, closing(LAYOUTS[layout](Queue)))


def test_a_metric_is_nan_where_it_is_missing_and_refused_if_it_always_is():
    flow = vecmask.evaluate(shortest, Queue(drops=0.5), 11, seed=0, metrics=["flow"]).metrics["flow"]
    assert 0 < np.isnan(flow).sum() < 11
    with refused("unknown-metric", "'flwo'"):
        vecmask.evaluate(shortest, Queue(), 2, metrics=["flwo"])
