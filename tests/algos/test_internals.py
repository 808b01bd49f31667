"""The private members of torch, SB3 and sb3-contrib that the learners rely on are still there."""

import inspect

import numpy as np
import pytest
import sb3_contrib
import stable_baselines3
import torch
from sb3_contrib.common.maskable.distributions import MaskableCategorical
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from torch import nn

from tests import toys
from tests.helpers import run
from vecmask.algos import internals

SHARED = (
    "_setup_model _setup_learn _excluded_save_params _wrap_env _update_learning_rate _update_info_buffer "
    "_update_current_progress_remaining _current_progress_remaining _n_updates _last_obs "
    "_last_episode_starts _last_original_obs _vec_normalize_env _num_timesteps_at_start _total_timesteps"
)


@pytest.mark.parametrize(
    ("cls", "policy", "own"),
    [
        (stable_baselines3.PPO, "MlpPolicy", ""),
        (sb3_contrib.MaskablePPO, "MlpPolicy", ""),
        (sb3_contrib.RecurrentPPO, "MlpLstmPolicy", "_last_lstm_states"),
        (stable_baselines3.DQN, "MlpPolicy", "_sample_action _store_transition"),
    ],
)
def test_the_stock_algorithms_have_what_ours_override_and_read(cls, policy, own):
    model = cls(policy, toys.Noise())
    assert {*SHARED.split(), *own.split(), *internals.COUNTERS, internals.STATS_WINDOW_SIZE} <= set(
        dir(model)
    )


@pytest.mark.parametrize(
    ("function", "parameters"),
    [
        (stable_baselines3.PPO._wrap_env, "env verbose monitor_wrapper"),
        (stable_baselines3.DQN._sample_action, "self learning_starts action_noise n_envs"),
        (
            stable_baselines3.DQN._store_transition,
            "self replay_buffer buffer_action new_obs reward dones infos",
        ),
        (stable_baselines3.common.buffers.ReplayBuffer._normalize_obs, "obs env"),
        (stable_baselines3.common.buffers.ReplayBuffer._normalize_reward, "reward env"),
        (stable_baselines3.common.vec_env.VecNormalize._normalize_obs, "self obs obs_rms"),
        (stable_baselines3.common.vec_env.VecNormalize._unnormalize_obs, "self obs obs_rms"),
        (getattr(stable_baselines3.common.callbacks.EvalCallback, internals.ON_STEP), "self"),
        (RecurrentActorCriticPolicy._process_sequence, "features lstm_states episode_starts lstm"),
    ],
)
def test_the_hooks_take_the_same_parameters(function, parameters):
    assert list(inspect.signature(function).parameters) == parameters.split()


def test_a_maskable_categorical_keeps_its_unmasked_logits():
    distribution = MaskableCategorical(logits=torch.zeros(1, 2), masks=np.array([[True, False]]))
    assert distribution._original_logits.exp().tolist() == [[0.5, 0.5]]


def test_every_kind_of_hook_is_seen():
    layer = nn.Linear(1, 1)
    kinds = {
        layer: "forward_hook forward_pre_hook full_backward_hook full_backward_pre_hook",
        layer.weight: "hook post_accumulate_grad_hook",
        torch.optim.Adam(layer.parameters()): "step_pre_hook step_post_hook",
    }
    for owner, names in kinds.items():
        for name in names.split():
            assert not internals.has_hooks(owner)
            with getattr(owner, f"register_{name}")(print):
                assert internals.has_hooks(owner), name


def test_a_modules_tables_are_live():
    module = nn.Module()
    tables = internals.forward_tables(module)
    module.child, module.weight = nn.Tanh(), nn.Parameter()
    module.register_forward_hook(print)
    module.register_forward_pre_hook(print)
    assert list(map(len, tables)) == [1] * 4


def test_validation_is_switched_off_and_back_on():
    with internals.lean_torch():
        assert not internals.distributions_validate()
        torch.distributions.Normal(0, -1)
    assert internals.distributions_validate()


@pytest.mark.slow
def test_a_fused_model_trains_saves_and_loads_without_torchs_compiler(tmp_path):
    script = (
        "import inspect, sys, torch, vecmask\n"
        "vecmask.PPO('MlpPolicy', 'CartPole-v1', n_steps=64).learn(64).save(sys.argv[1])\n"
        "model = vecmask.PPO.load(sys.argv[1])\n"
        "print('torch._dynamo' in sys.modules, len(model.policy.optimizer.state))\n"
        "print(vars(inspect.unwrap(torch.optim.Optimizer.state_dict)))"
    )
    done = run(["-c", script], tmp_path / "model.zip")
    assert done.stdout == "False 12\n{}\n", done.stderr


def test_minibatches_hold_the_rows_that_were_asked_for():
    model = stable_baselines3.PPO("MlpPolicy", toys.Scripted([[1, 1, 1]], length=99), n_steps=8, batch_size=8)
    model.collect_rollouts(model.env, model._setup_learn(8)[1], model.rollout_buffer, 8)
    (batch,) = internals.minibatches(model.rollout_buffer, lambda: [np.array([5, 2])])
    assert batch.observations.tolist() == [[5], [2]]
