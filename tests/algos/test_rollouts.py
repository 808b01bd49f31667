"""Rollouts in the workers, through the classes: they are lockstep's, whatever happens on the way."""

import copy
import pickle
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecCheckNan, VecFrameStack, VecMonitor, VecNormalize

import vecmask
from tests import toys
from tests.algos.test_ppo import weights_of
from tests.helpers import raises
from vecmask import ConfigError, MaskedDummyVecEnv, MaskedSubprocVecEnv, MaskError, WorkerError

SMALL = {"n_steps": 24, "batch_size": 24, "n_epochs": 1, "seed": 0}
TORCH = {"policy_kwargs": {"activation_fn": torch.nn.Softplus, "net_arch": [8]}}
PAIR = spaces.Dict(a=spaces.Box(-1, 1, (2,)), b=spaces.Box(0, 9, (2, 3)))


@pytest.fixture
def build(closing):
    """A model on four envs, in so many workers. Its `collected` counts the rollouts that they took alone."""

    def model_of(env, workers, rollouts="auto", wrap=None, cls=vecmask.MaskablePPO, limits=None, **kwargs):
        backend = partial(MaskedSubprocVecEnv, n_workers=workers, **limits or {})
        venv = closing((backend if workers else MaskedDummyVecEnv)([env] * 4))
        policy = "MultiInputPolicy" if isinstance(venv.observation_space, spaces.Dict) else "MlpPolicy"
        model = cls(policy, wrap(venv) if wrap else venv, **SMALL | copy.deepcopy(kwargs))
        model.rollouts, model.collected = rollouts, 0
        if workers:
            start = venv.backend.rollouts

            def counting(*args):
                model.collected += 1
                return start(*args)

            venv.backend.rollouts = counting
        return model

    return model_of


def result_of(model):
    buffer, episodes = model.rollout_buffer, [(one["r"], one["l"]) for one in model.ep_info_buffer]
    rows = buffer.observations, buffer.actions, buffer.rewards, buffer.advantages, buffer.valid
    return weights_of(model).numpy(), rows, episodes, model._last_obs


def stacked_and_scaled(venv):
    return VecFrameStack(VecNormalize(VecMonitor(venv), norm_obs=False), 3)


def with_fixed_statistics(venv):
    venv = VecNormalize(venv, training=False, clip_obs=1.5)
    venv.obs_rms.mean += 0.3
    venv.obs_rms.var *= 0.2
    return venv


SAME = {
    "truncation": {"env": partial(toys.Doors, truncate=True)},
    "several dimensions": {"env": toys.two_choices},
    "clipped Box actions": {"env": toys.steering, "cls": vecmask.PPO},
    "masks left unused": {"env": partial(toys.Doors, strict=False), "cls": vecmask.PPO},
    "stacks and scaled rewards": {"env": partial(toys.Noise, masked=True), "wrap": stacked_and_scaled},
    "stacks of a Dict": {"env": partial(toys.Noise, PAIR, masked=True), "wrap": stacked_and_scaled},
    "fixed statistics": {"env": toys.Doors, "wrap": with_fixed_statistics},
    "transposed images": {"env": toys.pictures, "policy_kwargs": {"net_arch": [4]}},
}


@pytest.mark.parametrize(
    "case", [pytest.param(name, marks=[pytest.mark.slow] * (name != "truncation")) for name in SAME]
)
@pytest.mark.slow
def test_one_seed_gives_one_result_in_lockstep_and_in_any_number_of_workers(build, case):
    expected = result_of(build(workers=0, **SAME[case]).learn(288))
    for workers, rollouts in ((2, "lockstep"), (1, "auto"), (3, "workers")):
        model = build(workers=workers, rollouts=rollouts, **SAME[case]).learn(288)
        assert model.collected == 3 * (rollouts != "lockstep")
        np.testing.assert_equal(result_of(model), expected)


@pytest.mark.parametrize("why", ["statistics", "callback", "wrapper", "torch"])
def test_auto_keeps_lockstep_where_the_result_could_differ(build, why):
    wrap = {"statistics": VecNormalize, "wrapper": VecCheckNan}.get(why)
    model = build(toys.Doors, 1, wrap=wrap, **TORCH if why == "torch" else {})
    assert model.learn(96, (lambda *_: True) if why == "callback" else None).collected == 0


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"workers": 0}, "not in vecmask's workers"),
        ({"wrap": VecCheckNan}, "VecCheckNan may change each step"),
        ({"env": toys.steering, "cls": vecmask.PPO, "use_sde": True}, "gSDE"),
        ({"rollouts": "worker"}, "lockstep"),
    ],
)
def test_workers_that_cannot_act_are_refused(build, options, said):
    with pytest.raises(ConfigError, match=said) as raised:
        build(**{"env": toys.Doors, "workers": 1, "rollouts": "workers"} | options).learn(96)
    (problem,) = raised.value.problems
    assert problem.code == ("not-a-choice" if "rollouts" in options else "workers-cannot-act")


def test_observation_statistics_stand_still_for_a_rollout_and_miss_nothing(build):
    model, raw, shown, pickled = build(toys.Doors, 2, "workers", VecNormalize), [], [], []
    model.learn(96)
    statistics = copy.deepcopy(model.env.obs_rms)

    def watch(variables, _):
        raw.append(model.env.get_original_obs())
        shown.append(variables["new_obs"])
        pickled.append(pickle.loads(pickle.dumps(model.env)).obs_rms.count)
        return True

    model.learn(96, watch, reset_num_timesteps=False)
    frozen = (np.array(raw) - statistics.mean) / np.sqrt(statistics.var + 1e-8)
    np.testing.assert_allclose(shown, frozen.clip(-10, 10), atol=1e-6)
    assert pickled == pytest.approx(statistics.count + np.arange(4, 97, 4))
    statistics.update(np.concatenate(raw).astype(float))
    np.testing.assert_allclose(model.env.obs_rms.var, statistics.var, rtol=1e-5)
    assert (model.collected, type(model.env.obs_rms)) == (2, type(statistics))


@pytest.mark.slow
def test_a_callback_that_is_called_afterwards_sees_what_it_does_in_lockstep(build):
    def seen_in(rollouts):
        names, seen = "actions action_masks values log_probs new_obs rewards dones infos".split(), []
        model = build(partial(toys.Doors, "info", "action_mask", truncate=True), 2, rollouts)

        def watch(variables, _):
            own = [one.numpy().copy() if torch.is_tensor(one) else one for one in map(variables.get, names)]
            seen.append(copy.deepcopy((own, model.num_timesteps, model.env.env_method("action_masks"))))
            return True

        assert model.learn(192, watch).collected == 2 * (rollouts == "workers")
        return seen, result_of(model)

    np.testing.assert_equal(seen_in("workers"), seen_in("lockstep"))


@pytest.mark.slow
def test_a_callback_may_ask_the_envs_in_the_middle_of_a_rollout(build):
    model, lengths = build(toys.Doors, 2, "workers"), []
    model.learn(192, lambda *_: lengths.append(model.env.get_attr("length")) or True)
    assert lengths == [[6] * 4] * 48
    np.testing.assert_allclose(weights_of(model), weights_of(build(toys.Doors, 0).learn(192)), atol=1e-6)


class Due(BaseCallback):
    """Needs every 44th step, and notes what the model holds there."""

    reads_locals = False

    def __init__(self):
        super().__init__()
        self.due_at, self.seen = 44, []

    def _on_step(self):
        if self.num_timesteps >= self.due_at:
            statistics = vars(self.model.get_vec_normalize_env().ret_rms).copy()
            held = len(self.model.ep_info_buffer), self.model._last_obs, self.model.env.action_masks()
            self.seen.append((self.num_timesteps, statistics, copy.deepcopy(held)))
            self.due_at += 44
        return self.num_timesteps != 264


@pytest.mark.slow
def test_a_callback_that_says_when_it_is_due_is_spared_other_steps_and_finds_what_lockstep_holds(build):
    behind, in_lockstep = Due(), Due()
    for callback, workers in ((behind, 2), (in_lockstep, 0)):
        model = build(partial(toys.Noise, masked=True), workers, wrap=stacked_and_scaled).learn(999, callback)
        assert model.num_timesteps == 264
    np.testing.assert_equal(behind.seen, in_lockstep.seen)
    assert [steps for steps, _, _ in behind.seen] == [44, 88, 132, 176, 220, 264]
    assert behind.n_calls < in_lockstep.n_calls == 66


def test_a_callback_that_does_not_say_so_gets_every_step(build):
    class Counts(BaseCallback):
        reads_locals = False

        def _on_step(self):
            steps.append(self.num_timesteps)
            return True

    steps = []
    assert build(toys.Doors, 2).learn(96, Counts()).collected == 1
    assert steps == list(range(4, 97, 4))


def test_after_a_stop_in_the_middle_the_envs_need_a_reset_and_learn_gives_them_one(build):
    class Stops(BaseCallback):
        reads_locals = False

        def _on_step(self):
            return self.num_timesteps < 40

    model = build(toys.Doors, 2).learn(96, Stops())
    assert (model.num_timesteps, model.collected) == (40, 1)
    with pytest.raises(WorkerError, match=r"call reset\(\) first"):
        model.env.step(np.zeros(4, int))
    assert model.learn(96, reset_num_timesteps=False).num_timesteps == 136


@pytest.mark.slow
def test_a_torch_policy_obeys_masks_and_gives_one_result_in_any_number_of_workers(build):
    one, two = (build(toys.Doors, workers, "workers", **TORCH).learn(192) for workers in (1, 2))
    assert (one.learner[0], one.collected, two.collected) == ("torch", 2, 2)
    np.testing.assert_equal(result_of(one), result_of(two))
    assert set(one.rollout_buffer.actions.ravel()) == set(range(5))


@pytest.mark.parametrize(
    ("fault", "at"),
    [
        ("raise", 24),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in (("raise", 25), ("SIGKILL", 30), ("hang", 30))
        ),
    ],
)
@pytest.mark.slow
def test_a_restart_gives_the_rows_that_it_does_in_lockstep(build, tmp_path, fault, at):
    def trained(rollouts):
        env = partial(toys.Faulty, fault, at=at, victim=3, once=tmp_path / rollouts)
        limits = {"max_restarts": 1, "step_timeout": 1 if fault == "hang" else None}
        model = build(env, 2, rollouts, partial(VecFrameStack, n_stack=2), limits=limits).learn(at * 4)
        assert [failure.env_index for failure in model.env.unwrapped.restarts] == [3]
        assert np.argwhere(~model.rollout_buffer.valid).tolist() == [[(at - 1) % 24, env] for env in (2, 3)]
        return result_of(model), result_of(model.learn(96, reset_num_timesteps=False))

    np.testing.assert_equal(trained("workers"), trained("lockstep"))


@pytest.mark.slow
def test_restarts_run_out(build):
    model = build(partial(toys.Faulty, "raise", at=3), 1, limits={"max_restarts": 2})
    with pytest.raises(WorkerError, match="All 2 restarts are used up"):
        model.learn(96)
    assert (model.num_timesteps, model.collected) == (4 * 8, 1)


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ("raise", "the simulator broke"),
        ("SIGKILL", "SIGKILL"),
        pytest.param("hang", "hung", marks=pytest.mark.slow),
    ],
)
@pytest.mark.slow
def test_a_worker_that_fails_is_named(build, fault, said):
    limits = {"step_timeout": 1} if fault == "hang" else {}
    model = build(partial(toys.Faulty, fault, at=5, victim=3), 2, limits=limits)
    with pytest.raises(WorkerError, match=said) as raised:
        model.learn(96)
    assert (raised.value.env_index, model.collected) == (3, 1)


def test_a_mask_that_allows_nothing_is_raised_at_its_step_and_uses_up_no_restart(build):
    model = build(partial(toys.Scripted, [[1, 1, 0]] * 5 + [[0, 0, 0]]), 2, limits={"max_restarts": 1})
    with pytest.raises(MaskError, match=r"env 0, step 5.*all false"):
        model.learn(96)
    assert (model.num_timesteps, model.collected, model.env.restarts) == (16, 1, [])


def test_nan_in_an_observation_stops_before_any_update_and_uses_up_no_restart(build):
    model = build(partial(toys.Faulty, "nan", victim=3), 2, limits={"max_restarts": 1})
    before = weights_of(model)
    with raises("DivergedError", "so is an observation"):
        model.learn(96)
    assert (model.collected, model.env.restarts) == (1, [])
    assert torch.equal(weights_of(model), before)
