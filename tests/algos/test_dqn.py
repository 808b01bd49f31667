import copy
import pickle
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3 import DQN
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnvWrapper, VecNormalize

import vecmask
from tests import toys
from tests.helpers import check
from vecmask import MaskableDQN, MaskedDummyVecEnv, MaskedSubprocVecEnv, MaskError


class Trap(gym.Env):
    """0 -> 1 -> end. In state 1, action 0 pays 1 and action 1 pays 10, but is illegal after state 0.

    Episodes that start in state 1 may take it, so its value is learnt, and only the mask keeps it out.
    """

    observation_space, action_space = spaces.Discrete(2), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.start = int(self.np_random.integers(2))
        return self.state, {}

    def action_masks(self):
        return [True, self.start == 1]

    def step(self, action):
        assert self.action_masks()[action]
        ends, self.state = self.state == 1, 1
        return 1, ends * (10.0 if action else 1.0), ends, False, {}


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"double_q": True}])
def test_values_converge_to_the_masked_optimum(options, any_seed):
    settings = {
        "gamma": 0.5,
        "train_freq": 1,
        "target_update_interval": 100,
        "exploration_final_eps": 1.0,
        "seed": any_seed,
    }
    model = MaskableDQN("MlpPolicy", MaskedDummyVecEnv([Trap] * 4), 5e-3, **settings, **options).learn(3000)
    values = model.q_net(torch.tensor([0, 1])).detach()
    # An unmasked target would make the first 0.5 * 10.
    np.testing.assert_allclose([values[0, 0], *values[1]], [0.5, 1, 10], atol=0.1)


@pytest.mark.parametrize("backend", [MaskedDummyVecEnv, MaskedSubprocVecEnv])
def test_the_buffer_has_the_final_mask_at_a_truncation_and_no_action_is_illegal(closing, backend):
    venv = closing(backend([partial(toys.Doors, "obs", "action_mask", truncate=True)] * 2))
    model = MaskableDQN("MultiInputPolicy", venv, n_steps=3, exploration_final_eps=0.5).learn(400)
    buffer = model.replay_buffer
    assert buffer.timeouts.sum() > 50
    np.testing.assert_equal(buffer.next_action_masks[:200], buffer.next_observations["action_mask"][:200] > 0)
    assert vecmask.evaluate(model, venv, 10, deterministic=False).illegal_actions == 0


def test_n_step_returns_stop_at_ends_and_at_the_newest_row_and_an_empty_mask_is_worth_nothing():
    env = gym.wrappers.TimeLimit(toys.Scripted([[1, 1, 1]] * 5 + [[0, 0, 0]]), 5)
    model = MaskableDQN("MlpPolicy", env, buffer_size=7).learn(12)
    rows = model.replay_buffer.sample_transitions(300, 3, 0.5, None)
    found = set(
        zip(rows.observations[:, 0], rows.rewards, rows.discounts, rows.next_observations[:, 0], strict=True)
    )
    earlier = {(0, 1.75, 0.125, 3), (1, 1.75, 0.125, 4), (2, 1.75, 0, 5), (3, 1.5, 0, 5), (4, 1, 0, 5)}
    assert found == earlier | {(0, 1.5, 0.25, 2), (1, 1, 0.5, 2)}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"double_q": True},
        {"policy_kwargs": {"activation_fn": torch.nn.SiLU, "optimizer_class": torch.optim.AdamW}},
    ],
)
def test_under_masks_the_torch_path_trains_as_the_fused_one(options):
    def trained(path):
        env = toys.Noise(spaces.Dict(a=spaces.Discrete(3), b=spaces.Box(-1, 1, (2,))), masked=True)
        model = MaskableDQN(
            "MultiInputPolicy", env, 1e-3, 200, 20, n_steps=2, seed=0, **copy.deepcopy(options)
        )
        if path == "torch":
            model.q_net.register_forward_hook(lambda *args: None)
        assert model.learner[0] == path
        return model.learn(100).policy.state_dict()

    torch.testing.assert_close(trained("torch"), trained("fused"), atol=1e-4, rtol=0)


@pytest.mark.parametrize("publish", ["method", "obs"])
def test_a_buffer_that_was_stored_with_void_rows_loads(publish):
    env = toys.Doors("obs", "action_mask") if publish == "obs" else toys.Doors()
    policy = "MultiInputPolicy" if publish == "obs" else "MlpPolicy"
    buffer = MaskableDQN(policy, env, buffer_size=8).learn(8).replay_buffer
    del buffer.valid
    buffer.void_rows, buffer.rewards[:, 0] = np.arange(8)[:, None] != 3, range(8)
    loaded = pickle.loads(pickle.dumps(buffer))
    assert not hasattr(loaded, "void_rows")
    np.testing.assert_equal(loaded.next_action_masks, buffer.next_action_masks)
    assert set(loaded.sample_transitions(50, 3, 0.5, None).rewards) == {3}


@pytest.mark.parametrize("observations", [spaces.Box(-1, 1, (3,)), spaces.Discrete(60)])
def test_with_every_action_legal_an_update_equals_stock(tmp_path, observations):
    venv = MaskedDummyVecEnv([partial(toys.Noise, observations)], action_mask=lambda env: [True] * 3)
    ours = MaskableDQN("MlpPolicy", VecNormalize(venv, norm_obs=False), 1e-2, max_grad_norm=0.1).learn(200)
    ours.save(tmp_path / "model.zip")
    stock = DQN.load(tmp_path / "model.zip", ours.env)
    stock.replay_buffer = copy.deepcopy(ours.replay_buffer)
    stock.set_logger(ours.logger)
    for model in (ours, stock):
        np.random.seed(0)
        model.train(5, 16)
    assert ours.learner[0] == "fused"
    torch.testing.assert_close(ours.policy.state_dict(), stock.policy.state_dict(), atol=1e-5, rtol=0)


def test_a_model_saved_or_changed_in_the_middle_of_learning_is_whole(tmp_path):
    class Meddles(BaseCallback):
        def _on_step(self):
            if self.num_timesteps == 200:
                self.model.save(tmp_path / "model.zip")
            if self.num_timesteps == 300:
                self.model.set_parameters(tmp_path / "model.zip")
            return True

    model = MaskableDQN("MlpPolicy", toys.Doors()).learn(304, Meddles())
    assert {float(state["step"]) for state in model.policy.optimizer.state.values()} == {24 + 2}
    assert all(weights.is_contiguous() for weights in model.policy.parameters())


def test_a_source_without_final_masks_is_refused():
    flags = "--algo dqn_mask --env tests.toys:Doors -params action_mask:batch:tests.toys.doors_of_batch"
    assert [problem.code for problem in check(flags).problems] == ["no-final-mask"]
    venv = vecmask.VecActionMasker(
        MaskedDummyVecEnv([partial(toys.Doors, truncate=True)], action_mask="none"), toys.doors_of_batch
    )
    with pytest.raises(MaskError, match="final observation"):
        MaskableDQN("MlpPolicy", venv).learn(10)


class Watches(BaseCallback):
    """Notes each call with the model's counters, and the form of what a step's locals hold."""

    def __init__(self, stop_at=None):
        super().__init__()
        self.stop_at, self.calls, self.forms = stop_at, [], {}

    def _note(self, call, *more):
        model = self.model
        counters = model.num_timesteps, model._episode_num, model._n_updates, model._n_calls
        self.calls.append((call, *counters, model.exploration_rate, model.replay_buffer.pos, *more))

    def _on_rollout_start(self):
        self._note("start")

    def _on_rollout_end(self):
        self._note(
            "end", len(self.model.ep_info_buffer), self.logger.name_to_value.get("rollout/exploration_rate")
        )

    def _on_step(self):
        names = "num_collected_steps", "num_collected_episodes", "new_obs", "rewards", "dones"
        self._note("step", *(np.array(self.locals[name]).tolist() for name in names))
        self.forms = {name: (type(one), getattr(one, "shape", None)) for name, one in self.locals.items()}
        return self.num_timesteps != self.stop_at


@pytest.mark.parametrize(
    ("n_envs", "train_freq", "stop_at"), [(1, (2, "episode"), None), (3, 4, None), (3, 4, 30)]
)
def test_the_loop_counts_calls_back_and_logs_as_stock(n_envs, train_freq, stop_at):
    def watched(cls):
        venv = MaskedDummyVecEnv([lambda: Monitor(toys.Scripted([[1, 1, 1]], length=5))] * n_envs)
        model = cls("MlpPolicy", venv, learning_starts=12, train_freq=train_freq, gradient_steps=-1)
        watcher = Watches(stop_at)
        model.dump_logs = lambda: watcher.calls.append(("log", model.num_timesteps))
        model.learn(64, watcher, log_interval=3)
        return watcher

    ours, stock = watched(MaskableDQN), watched(DQN)
    assert ours.calls == stock.calls
    for name in ("self", "replay_buffer"):
        assert issubclass(ours.forms[name][0], stock.forms.pop(name)[0])
    assert {name: ours.forms.get(name) for name in stock.forms} == stock.forms


def test_counting_in_episodes_is_refused_for_several_envs():
    model = MaskableDQN("MlpPolicy", MaskedDummyVecEnv([toys.Doors] * 2), train_freq=(1, "episode"))
    with pytest.raises(vecmask.ConfigError) as raised:
        model.learn(10)
    assert [(problem.code, problem.where) for problem in raised.value.problems] == [
        ("needs-one-env", "train_freq")
    ]


class SaysEachRowIsValid(VecEnvWrapper):
    def reset(self):
        return self.venv.reset()

    def step_wait(self):
        *step, infos = self.venv.step_wait()
        return *step, [info | {"no_transition": False} for info in infos]


def test_a_row_that_is_marked_valid_is_kept():
    model = MaskableDQN("MlpPolicy", SaysEachRowIsValid(MaskedDummyVecEnv([Trap])), buffer_size=20).learn(12)
    assert model.replay_buffer.valid[:12].all()


def test_a_predict_that_is_patched_in_picks_the_actions():
    model = MaskableDQN("MlpPolicy", MaskedDummyVecEnv([Trap]), learning_starts=0, buffer_size=50, seed=0)
    model.predict = lambda obs, **options: (np.zeros(1, int), None)
    model.exploration_schedule = lambda _: 1.0
    assert not model.learn(40).replay_buffer.actions.any()
