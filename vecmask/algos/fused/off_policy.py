"""The compiled forms of the off-policy policies: a Q-network, and an actor with its critics."""

import math
import threading
from collections.abc import Iterator
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.distributions import SquashedDiagGaussianDistribution
from stable_baselines3.dqn.policies import DQNPolicy
from stable_baselines3.sac.policies import LOG_STD_MAX, LOG_STD_MIN
from torch import nn

from vecmask.algos.fused.update import SPINS, SecondCore
from vecmask.algos.fused.weights import (
    Fingerprint,
    FusedAdam,
    features_of,
    gradients_of,
    is_plain_mlp,
    joins,
    layers_of,
    only_its_gradient,
    unsupported_reasons,
    view_of,
)
from vecmask.algos.internals import denormals_as_zero
from vecmask.algos.transitions import Transitions
from vecmask.errors import OutOfRangeError
from vecmask.kernels import arguments
from vecmask.kernels.actor import CompiledActor, Features, SquashedActor
from vecmask.kernels.arguments import (
    BLOCK,
    WITH_LOGITS,
    Distribution,
    DqnUpdate,
    Layer,
    Net,
    padded,
    scratch,
)
from vecmask.kernels.continuous_arguments import MEAN_LOG_PROB, ContinuousUpdate, Follower, Half
from vecmask.kernels.library import CONTINUOUS, kernel
from vecmask.nested import Obs


def _write(batch: Transitions, features: Features, update: DqnUpdate | ContinuousUpdate) -> None:
    for obs, inputs in ((batch.observations, update.inputs), (batch.next_observations, update.next_inputs)):
        features.write(obs, inputs)
        features.check(inputs)
    update.actions[...] = batch.actions.reshape(update.actions.shape)
    update.rewards[:] = batch.rewards
    update.discounts[:] = batch.discounts


class FusedQNetwork:
    """A stock policy of DQN. `act` gives the best legal actions, if it is called as GREEDY."""

    @staticmethod
    def unsupported_reasons(policy: DQNPolicy) -> Iterator[str]:
        yield from unsupported_reasons(policy, {policy.q_net: policy.optimizer})
        mlps = [list(net.q_net) for net in (policy.q_net, policy.q_net_target)]
        n_in, n_out = spaces.flatdim(policy.observation_space), spaces.flatdim(policy.action_space)
        if not all(map(is_plain_mlp, mlps)):
            yield "the layers are not those of a plain MLP"
        elif not all(joins(mlp, n_in, n_out) for mlp in mlps):
            yield "the layers' shapes do not fit together"

    def __init__(self, policy: DQNPolicy) -> None:
        self._policy = policy
        self.fingerprint = Fingerprint(policy)
        self.features = features_of(policy.observation_space, policy.q_net.normalize_images)
        layers = layers_of(list(policy.q_net.q_net))
        ends = np.array([layers[-1].bias.size], np.int64)
        distribution = Distribution(kind=arguments.CATEGORICAL, ends=ends, log_std=np.zeros(0, np.float32))
        self.act = CompiledActor(self.features, layers, distribution, ())
        self._update: DqnUpdate | None = None

    def prepare(self, batch_size: int, double_q: bool, max_grad_norm: float) -> None:
        """Get ready for one or more steps."""
        update = self._update
        if update is None or (update.rows.size, update.double_q) != (batch_size, double_q):
            self._update = self._make_room(batch_size, double_q)
        self._adam.prepare(max_grad_norm)

    def step(self, batch: Transitions) -> float:
        """Take one gradient step, and return the loss."""
        update = self._update
        assert update is not None
        _write(batch, self.features, update)
        if batch.actions.astype(np.uint64).max() >= update.next_masks.shape[1]:
            raise OutOfRangeError("the replay buffer holds an action that is outside the action space.")
        update.next_masks[...] = True if batch.next_masks is None else batch.next_masks
        kernel("dqn_update", 1)(update.address)
        return float(update.loss[0])

    def _make_room(self, batch_size: int, double_q: bool) -> DqnUpdate:
        policy = self._policy
        online = Net.of(self.act.layers)
        self._adam = FusedAdam(policy.optimizer)
        return DqnUpdate(
            online=online,
            target=Net.of(layers_of(list(policy.q_net_target.q_net))),
            parameters=[self._adam.bind(*pair) for pair in gradients_of(list(policy.q_net.q_net), online)],
            adam=self._adam.settings,
            double_q=double_q,
            inputs=self.features.room(batch_size),
            actions=np.zeros(batch_size, np.int64),
            rewards=np.zeros(batch_size, np.float32),
            discounts=np.zeros(batch_size, np.float32),
            next_inputs=self.features.room(batch_size),
            next_masks=np.zeros((batch_size, online.wanted.size), bool),
            rows=np.arange(batch_size, dtype=np.int64),
            targets=np.zeros(BLOCK, np.float32),
            loss=np.zeros(1, np.float32),
        )


# An actor and its critics


class Recipe(NamedTuple):
    """The settings of a `ContinuousUpdate` that its room is made for."""

    batch_size: int
    objective: int
    n_kept: int
    error_weight: float
    tau: float
    threads: int
    target_entropy: float = 0.0


def _is_soft(policy: Any) -> bool:
    return hasattr(policy.actor, "latent_pi")


def _mlps_of(actor: Any) -> list[list[nn.Module]]:
    """Return an actor's modules up to its tanh: for its mean, and if it has one for its log std."""
    if hasattr(actor, "latent_pi"):
        return [[*actor.latent_pi, head] for head in (actor.mu, actor.log_std)]
    return [list(actor.mu)[:-1]]


class FusedContinuous:
    """A stock policy of SAC, TQC, TD3 or DDPG.

    :ivar act: gives the likeliest actions
    :ivar noise: for the caller to fill before each step, as `ContinuousUpdate` has it
    :ivar next_noise: likewise
    """

    @staticmethod
    def unsupported_reasons(policy: Any) -> Iterator[str]:
        actor = policy.actor
        if getattr(actor, "use_sde", False):
            yield "gSDE is on"
            return
        yield from unsupported_reasons(policy, {net: net.optimizer for net in (actor, policy.critic)})
        actors = [actor] if _is_soft(policy) else [actor, policy.actor_target]
        if _is_soft(policy) and type(actor.action_dist) is not SquashedDiagGaussianDistribution:
            yield f"the distribution is a {type(actor.action_dist).__name__}"
        if not _is_soft(policy) and any(type(net.mu[-1]) is not nn.Tanh for net in actors):
            yield "the actor does not end in a tanh"
        n_features, n_actions = spaces.flatdim(policy.observation_space), spaces.flatdim(policy.action_space)
        shapes = [(mlp, n_features, n_actions) for net in actors for mlp in _mlps_of(net)]
        for critic in (policy.critic, policy.critic_target):
            n_outputs = getattr(policy.critic, "n_quantiles", 1)
            shapes += [(list(net), n_features + n_actions, n_outputs) for net in critic.q_networks]
        if not all(is_plain_mlp(mlp) for mlp, _, _ in shapes):
            yield "the layers are not those of a plain MLP"
        elif not all(joins(*shape) for shape in shapes):
            yield "the layers' shapes do not fit together"
        elif any(_sizes_in(target) != _sizes_in(online) for target, online in _followed(policy)):
            yield "a target is unlike the net that it follows"

    def __init__(self, policy: Any) -> None:
        self._policy = policy
        self.fingerprint = Fingerprint(policy)
        self.features = features_of(policy.observation_space, policy.actor.normalize_images)
        self._shape = policy.action_space.shape
        self._n_actions = math.prod(self._shape)
        self._mlps = _mlps_of(policy.actor)
        self._heads = [layers_of(mlp)[-1] for mlp in self._mlps]
        self._layers = layers_of(self._mlps[0])
        if _is_soft(policy):  # Torch has its two heads apart, and the kernels take a copy of both as one.
            weights, bias = (np.concatenate(part) for part in self._parts_of_heads())
            self._layers[-1] = Layer(weights=weights, bias=bias, activation=arguments.IDENTITY, alpha=0.0)
        no_actions = Distribution(kind=arguments.GAUSSIAN, ends=np.zeros(0, np.int64), log_std=scratch(0))
        self._outputs = CompiledActor(self.features, self._layers, no_actions, (0,))
        means = CompiledActor(self.features, layers_of(self._mlps[0]), no_actions, (0,))
        self.act = SquashedActor(means, policy.action_space)
        self._made_for: Any = None
        self.ent_coef_optimizer: Any = None

    def _parts_of_heads(self) -> tuple[list[np.ndarray], list[np.ndarray]]:
        return [head.weights for head in self._heads], [head.bias for head in self._heads]

    def _copy_heads(self) -> None:
        if len(self._heads) > 1:
            weights, biases = self._parts_of_heads()
            np.concatenate(weights, out=self._layers[-1].weights)
            np.concatenate(biases, out=self._layers[-1].bias)

    @np.errstate(all="ignore")
    def scaled_sample(self, obs: Obs) -> np.ndarray:
        """Return a batch's actions from -1 to 1. It takes the draws from torch that stock's would."""
        self._copy_heads()
        outputs = self._outputs(obs, None, WITH_LOGITS)
        means, log_stds = outputs[:, : self._n_actions], outputs[:, self._n_actions :]
        if log_stds.size:
            stds = np.exp(np.minimum(np.maximum(log_stds, LOG_STD_MIN), LOG_STD_MAX))
            means = means + stds * torch.randn(means.shape).numpy()
        return np.tanh(means).reshape(-1, *self._shape)

    # Training

    def prepare(self, recipe: Recipe, ent_coef: float | torch.optim.Optimizer = 0.0) -> None:
        """Get ready for one or more steps. `ent_coef` is the number, or the optimizer of its logarithm."""
        learnt = []
        if isinstance(ent_coef, torch.optim.Optimizer):
            learnt = ent_coef.param_groups[0]["params"]
        made_for = recipe, [(id(ent_coef), tensor.data_ptr()) for tensor in learnt]
        if made_for != self._made_for:
            self._make_room(recipe, ent_coef if learnt else None)
            self._made_for = made_for
        if not learnt:
            self._update.ent_coef[0] = ent_coef
        for adam in self._adams:
            adam.prepare(math.inf)

    @property
    def ent_coef(self) -> float:
        """That of the last step."""
        return float(self._update.ent_coef[0])

    def step(self, batch: Transitions, moves_actor: bool, moves_targets: bool) -> list[float]:
        """Take one gradient step, and return its log. That is NaN if a gradient was not finite."""
        update = self._update
        _write(batch, self.features, update)
        self._copy_heads()
        has_help = self._helper is not None and self._helper.is_at_work()
        if not kernel("continuous_update", 4, CONTINUOUS)(
            update.address, moves_actor, moves_targets, has_help
        ):
            update.log[:] = math.nan
        return update.log.tolist()

    def _make_room(self, recipe: Recipe, ent_coef_optimizer: Any) -> None:
        policy, size = self._policy, recipe.batch_size
        actor_adam, critic_adam = FusedAdam(policy.actor.optimizer), FusedAdam(policy.critic.optimizer)
        ent_coef_adam = FusedAdam(ent_coef_optimizer)
        self.ent_coef_optimizer = ent_coef_optimizer
        self._adams = [actor_adam, critic_adam]
        log_ent_coef = []
        if ent_coef_optimizer is not None:
            self._adams.append(ent_coef_adam)
            log_ent_coef = [ent_coef_adam.bind(ent_coef_optimizer.param_groups[0]["params"][0], scratch(1))]
        first_rows, second_rows = np.split(np.arange(size, dtype=np.int64), [padded((size + 1) // 2)])
        self.noise, self.next_noise = torch.zeros(2, size, self._n_actions)
        self._update = ContinuousUpdate(
            halves=[
                self._half(first_rows, actor_adam.bind, critic_adam.bind),
                self._half(second_rows, only_its_gradient, only_its_gradient),
            ],
            actor_adam=actor_adam.settings,
            critic_adam=critic_adam.settings,
            ent_coef_adam=ent_coef_adam.settings,
            log_ent_coef=log_ent_coef,
            followers=[
                Follower(target=view_of(follower).reshape(-1), online=view_of(followed).reshape(-1))
                for target, online in _followed(policy)
                for follower, followed in zip(target.parameters(), online.parameters(), strict=True)
            ],
            is_soft=_is_soft(policy),
            objective=recipe.objective,
            n_kept=recipe.n_kept,
            error_weight=recipe.error_weight,
            tau=recipe.tau,
            target_entropy=recipe.target_entropy,
            ent_coef=scratch(1),
            inputs=self.features.room(size),
            actions=np.zeros((size, self._n_actions), np.float32),
            rewards=scratch(size),
            discounts=scratch(size),
            next_inputs=self.features.room(size),
            noise=self.noise.numpy(),
            next_noise=self.next_noise.numpy(),
            log=scratch(MEAN_LOG_PROB + 1),
            task=scratch(2).view(np.int64),
            patience=SPINS,
        )
        self._helper = _Helper(self._update) if recipe.threads > 1 else None

    def _half(self, rows: np.ndarray, bind_actor: Any, bind_critic: Any) -> Half:
        policy = self._policy
        actor = next_actor = Net.of(self._layers)
        if not _is_soft(policy):
            next_actor = Net.of(layers_of(_mlps_of(policy.actor_target)[0]))
        # All but the last two are of the hidden layers. Each head has its rows of those two.
        *gradients, (_, d_weights), (_, d_bias) = gradients_of(self._mlps[0], actor)
        for number, mlp in enumerate(self._mlps):
            outputs = slice(number * self._n_actions, (number + 1) * self._n_actions)
            gradients += zip(mlp[-1].parameters(), (d_weights[outputs], d_bias[outputs]), strict=True)
        critic_mlps = [list(net) for net in policy.critic.q_networks]
        critics = [Net.of(layers_of(mlp)) for mlp in critic_mlps]
        n_values = sum(critic.wanted.size for critic in critics)

        def block_of(height: int) -> np.ndarray:
            return scratch(height * BLOCK).reshape(height, BLOCK)

        return Half(
            rows=rows,
            actor=actor,
            next_actor=next_actor,
            critics=critics,
            target_critics=[Net.of(layers_of(list(net))) for net in policy.critic_target.q_networks],
            actor_parameters=[bind_actor(*pair) for pair in gradients],
            critic_parameters=[
                bind_critic(*pair)
                for mlp, critic in zip(critic_mlps, critics, strict=True)
                for pair in gradients_of(mlp, critic)
            ],
            pairs=Features(spaces.Box(-1, 1, (self.features.width + self._n_actions,))).room(BLOCK),
            actions=block_of(self._n_actions),
            d_actions=block_of(self._n_actions),
            d_actions_of_one=block_of(self._n_actions),
            log_probs=scratch(BLOCK),
            values=block_of(n_values),
            targets=block_of(n_values),
            losses=scratch(BLOCK),
            log=scratch(MEAN_LOG_PROB + 1),
        )


def _followed(policy: Any) -> list[tuple[nn.Module, nn.Module]]:
    """Return each target net, with the net that it follows."""
    if _is_soft(policy):
        return [(policy.critic_target, policy.critic)]
    return [(policy.critic_target, policy.critic), (policy.actor_target, policy.actor)]


def _sizes_in(net: nn.Module) -> list[torch.Size]:
    return [tensor.shape for tensor in net.parameters()]


class _Helper:
    """A thread for the second half of each minibatch. It ends by itself once the updates pause.

    It spins between them, which may slow the envs. So it is judged by whole stretches of training.
    """

    _SECONDS_OF_A_STRETCH = 0.03

    def __init__(self, update: ContinuousUpdate) -> None:
        self._update = update
        self._choice = SecondCore()
        self._thread = threading.Thread()
        self._is_wanted = False
        self._began = -math.inf
        self._n_steps = 0

    def is_at_work(self) -> bool:
        """Return whether it helps with the next step."""
        now = perf_counter()
        if now - self._began > self._SECONDS_OF_A_STRETCH:
            if self._n_steps:
                self._choice.note(self._is_wanted, (now - self._began) / self._n_steps)
            self._is_wanted = self._choice.is_worth_trying()
            self._began = now
            self._n_steps = 0
        self._n_steps += 1
        if self._is_wanted and not self._thread.is_alive():
            self._thread = threading.Thread(target=self._help, name="vecmask-helper")
            self._thread.start()
        return self._is_wanted

    def _help(self) -> None:
        with denormals_as_zero():
            kernel("help_with_updates", 1, CONTINUOUS)(self._update.address)
