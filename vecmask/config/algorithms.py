"""The algorithm table. Code asks a row what the algorithm can do; it never compares names.

The parameters are listed here, and not read from the classes, so that checking a config needs no torch.
A test holds the lists to the classes' signatures.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial

from vecmask.config.policies import NAMED_POLICIES
from vecmask.config.references import Ref

DISCRETE = ("Discrete", "MultiDiscrete", "MultiBinary")
ANY_ACTIONS = ("Box", *DISCRETE)

_POLICIES = {"vector": "MlpPolicy", "image": "CnnPolicy", "dict": "MultiInputPolicy"}
_LSTM_POLICIES = {"vector": "MlpLstmPolicy", "image": "CnnLstmPolicy", "dict": "MultiInputLstmPolicy"}


@dataclass(frozen=True)
class Algorithm:
    """One row of the table.

    :param stock: the class of SB3 or sb3-contrib, if they have one
    :param actions: the names of the action spaces that it takes
    :param parameters: the names of the constructor's parameters that a config may set
    :param policy_parameters: the parameters of its built-in policies, for `policy_kwargs`
    :param defaults: the class's own defaults, for the parameters that preflight reasons about
    :param ours: our class, which runs unless `--learner stock` is given
    :param policies: the name of the policy for vector, image and dict observations, and any others
    :param search_space: the zoo's algorithm whose search space it takes, if not its namesake's
    :param masked_twin: the algorithm that does the same with masks, or the nearest to that
    :param takes_minibatch_of_one: its stock class takes a last minibatch of one row without giving NaN
    :param skips_invalid_rows: our class leaves out rows that are not transitions. No stock one can.
    :param updates_on_two_cores: our class's fused update can use a second core
    :param acts_in_workers: our class can have the workers collect a rollout by themselves
    :param imitates: it can start from a clone of a rule
    :param learns_in_groups: our class takes `group_size`
    :param plays_every_seat: our class learns from all of a game's seats, and can have a policy for each team
    :param picks_in_order: our class takes masks over combinations, and actions with Box parts
    :param population: it plays whole episodes with many policies, each in a process of its own
    """

    name: str
    stock: Ref | None
    actions: tuple[str, ...]
    parameters: str
    policy_parameters: str
    defaults: Mapping[str, object] = field(default_factory=dict)
    ours: Ref | None = None
    policies: Mapping[str, str] = field(default_factory=lambda: _POLICIES)
    search_space: str = ""
    masks: bool = False
    masked_twin: str = "ppo_mask"
    recurrent: bool = False
    off_policy: bool = False
    takes_minibatch_of_one: bool = False
    skips_invalid_rows: bool = False
    acts_in_workers: bool = False
    updates_on_two_cores: bool = False
    imitates: bool = False
    learns_in_groups: bool = False
    plays_every_seat: bool = False
    picks_in_order: bool = False
    population: bool = False

    def takes(self, parameter: str) -> bool:
        return parameter in self.parameters.split()


_EVERY = "policy policy_kwargs learning_rate"
_SDE = "use_sde sde_sample_freq"
_ON_POLICY = f"{_EVERY} stats_window_size n_steps gamma gae_lambda normalize_advantage"
_ROLLOUT_BUFFER = "rollout_buffer_class rollout_buffer_kwargs"
_ACTOR_CRITIC = f"{_ON_POLICY} ent_coef vf_coef max_grad_norm"
_PPO = f"{_ACTOR_CRITIC} batch_size n_epochs clip_range clip_range_vf target_kl"
_REPLAY = f"{_EVERY} buffer_size learning_starts batch_size gamma train_freq gradient_steps n_steps"
_OTHER_BUFFERS = "replay_buffer_class replay_buffer_kwargs optimize_memory_usage"
_OFF_POLICY = f"{_REPLAY} {_OTHER_BUFFERS}"
_Q_LEARNING = (
    f"{_REPLAY} stats_window_size tau target_update_interval max_grad_norm "
    "exploration_fraction exploration_initial_eps exploration_final_eps"
)
_DQN = f"{_Q_LEARNING} {_OTHER_BUFFERS}"
_DDPG = f"{_OFF_POLICY} action_noise tau"
_TD3 = f"{_DDPG} stats_window_size policy_delay target_policy_noise target_noise_clip"
_SOFT = f"{_OFF_POLICY} {_SDE} stats_window_size action_noise ent_coef target_entropy use_sde_at_warmup"
_SAC = f"{_SOFT} tau target_update_interval"
_TQC = f"{_SAC} top_quantiles_to_drop_per_net"

_NET = (
    "net_arch activation_fn features_extractor_class features_extractor_kwargs normalize_images "
    "optimizer_class optimizer_kwargs"
)
_MASKED_NET = f"{_NET} ortho_init share_features_extractor"
_ACTOR_CRITIC_NET = f"{_MASKED_NET} use_sde log_std_init full_std use_expln squash_output"
_LSTM_NET = "lstm_hidden_size n_lstm_layers shared_lstm enable_critic_lstm lstm_kwargs"
_CRITICS_NET = f"{_NET} n_critics share_features_extractor"
_SOFT_NET = f"{_CRITICS_NET} use_sde log_std_init use_expln clip_mean"

_PPO_DEFAULTS = {"n_steps": 2048, "batch_size": 64, "normalize_advantage": True}
_LSTM_DEFAULTS = _PPO_DEFAULTS | {"n_steps": 128, "batch_size": 128}
_REPLAY_DEFAULTS = {
    "buffer_size": 1_000_000,
    "learning_starts": 100,
    "batch_size": 256,
    "train_freq": 1,
    "gradient_steps": 1,
    "n_steps": 1,
}
_DQN_DEFAULTS = _REPLAY_DEFAULTS | {"batch_size": 32, "train_freq": 4}

_discrete_off_policy = partial(Algorithm, defaults=_DQN_DEFAULTS, masked_twin="dqn_mask", off_policy=True)
_continuous_off_policy = partial(Algorithm, defaults=_REPLAY_DEFAULTS, off_policy=True)


def _fused_continuous(stock: str, parameters: str, policy_parameters: str) -> Algorithm:
    """Return the row of a stock class that `algos/continuous.py` has under the same name."""
    name = stock.rpartition(".")[2]
    row = _continuous_off_policy(name.lower(), Ref(stock), ("Box",), parameters, policy_parameters)
    return replace(row, ours=Ref(f"vecmask.algos.continuous.{name}"), updates_on_two_cores=True)


_ROWS = (
    Algorithm(
        "ppo_mask",
        Ref("sb3_contrib.MaskablePPO"),
        DISCRETE,
        f"{_PPO} {_ROLLOUT_BUFFER}",
        _MASKED_NET,
        _PPO_DEFAULTS,
        ours=Ref("vecmask.algos.ppo.MaskablePPO"),
        skips_invalid_rows=True,
        acts_in_workers=True,
        updates_on_two_cores=True,
        plays_every_seat=True,
        imitates=True,
        learns_in_groups=True,
        policies=_POLICIES | {name: name for name in NAMED_POLICIES},
        picks_in_order=True,
        search_space="ppo",
        masks=True,
    ),
    Algorithm(
        "ppo_lstm_mask",
        None,
        DISCRETE,
        _PPO,
        f"{_MASKED_NET} {_LSTM_NET}",
        _LSTM_DEFAULTS,
        ours=Ref("vecmask.algos.recurrent_ppo.MaskableRecurrentPPO"),
        skips_invalid_rows=True,
        policies=_LSTM_POLICIES,
        search_space="ppo_lstm",
        masks=True,
        recurrent=True,
        takes_minibatch_of_one=True,
    ),
    Algorithm(
        "dqn_mask",
        None,
        ("Discrete",),
        f"{_Q_LEARNING} double_q",
        _NET,
        _DQN_DEFAULTS,
        ours=Ref("vecmask.algos.dqn.q_learning.MaskableDQN"),
        skips_invalid_rows=True,
        search_space="dqn",
        masks=True,
        off_policy=True,
    ),
    Algorithm(
        "ppo",
        Ref("stable_baselines3.PPO"),
        ANY_ACTIONS,
        f"{_PPO} {_SDE} {_ROLLOUT_BUFFER}",
        _ACTOR_CRITIC_NET,
        _PPO_DEFAULTS,
        ours=Ref("vecmask.algos.ppo.PPO"),
        skips_invalid_rows=True,
        acts_in_workers=True,
        updates_on_two_cores=True,
        plays_every_seat=True,
        takes_minibatch_of_one=True,
    ),
    Algorithm(
        "ppo_lstm",
        Ref("sb3_contrib.RecurrentPPO"),
        ("Box", "Discrete", "MultiDiscrete"),  # Its first update raises on MultiBinary actions.
        f"{_PPO} {_SDE}",
        f"{_ACTOR_CRITIC_NET} {_LSTM_NET}",
        _LSTM_DEFAULTS,
        policies=_LSTM_POLICIES,
        masked_twin="ppo_lstm_mask",
        recurrent=True,
    ),
    Algorithm(
        "a2c",
        Ref("stable_baselines3.A2C"),
        ANY_ACTIONS,
        f"{_ACTOR_CRITIC} {_SDE} {_ROLLOUT_BUFFER} rms_prop_eps use_rms_prop",
        _ACTOR_CRITIC_NET,
        {"n_steps": 5, "normalize_advantage": False},
    ),
    Algorithm(
        "trpo",
        Ref("sb3_contrib.TRPO"),
        ANY_ACTIONS,
        f"{_ON_POLICY} {_SDE} {_ROLLOUT_BUFFER} batch_size target_kl cg_max_steps cg_damping "
        "line_search_shrinking_factor line_search_max_iter n_critic_updates sub_sampling_factor",
        _ACTOR_CRITIC_NET,
        _PPO_DEFAULTS | {"batch_size": 128},
        takes_minibatch_of_one=True,
    ),
    Algorithm(
        "ars",
        Ref("sb3_contrib.ARS"),
        ("Box", "Discrete"),
        f"{_EVERY} stats_window_size n_delta n_top delta_std zero_policy alive_bonus_offset n_eval_episodes",
        "net_arch activation_fn with_bias squash_output",
        {"n_delta": 8},
        policies={"vector": "MlpPolicy", "linear": "LinearPolicy"},
        population=True,
    ),
    _discrete_off_policy(
        "dqn",
        Ref("stable_baselines3.DQN"),
        ("Discrete",),
        _DQN,
        _NET,
        ours=Ref("vecmask.algos.dqn.q_learning.DQN"),
    ),
    _discrete_off_policy(
        "qrdqn",
        Ref("sb3_contrib.QRDQN"),
        ("Discrete",),
        _DQN,
        f"{_NET} n_quantiles",
        defaults=_DQN_DEFAULTS | {"max_grad_norm": None},
    ),
    _fused_continuous("stable_baselines3.DDPG", _DDPG, _CRITICS_NET),
    _fused_continuous("stable_baselines3.TD3", _TD3, _CRITICS_NET),
    _fused_continuous("stable_baselines3.SAC", _SAC, _SOFT_NET),
    _fused_continuous("sb3_contrib.TQC", _TQC, f"{_SOFT_NET} n_quantiles"),
    _continuous_off_policy(
        "crossq",
        Ref("sb3_contrib.CrossQ"),
        ("Box",),
        f"{_SOFT} policy_delay",
        f"{_SOFT_NET} batch_norm batch_norm_momentum batch_norm_eps renorm_warmup_steps",
        policies={"vector": "MlpPolicy"},
        search_space="sac",
    ),
)

ALGORITHMS = {row.name: row for row in _ROWS}
ABLE_TO_SKIP = ", ".join(row.name for row in _ROWS if row.skips_invalid_rows)
