"""The compiled form of each policy of PPO's: an actor-critic MLP, a `SetPolicy` and a `BoardPolicy`.

A policy's row in `config/policies.py` names its form, which has the members of `FusedPolicy`.
"""

import math
from collections.abc import Iterator
from functools import cached_property
from typing import Any, Protocol

import numpy as np
from gymnasium import spaces
from sb3_contrib.common.maskable import distributions as maskable
from stable_baselines3.common import distributions as sb3
from stable_baselines3.common.policies import ActorCriticPolicy, BasePolicy
from torch import nn

from vecmask.algos.fused.weights import (
    Fingerprint,
    FusedAdam,
    features_of,
    gradients_of,
    is_plain_mlp,
    joins,
    layer_of,
    layers_of,
    only_its_gradient,
    unsupported_reasons,
)
from vecmask.backends.rollouts import ActFn
from vecmask.config.policies import policy_row
from vecmask.items import shapes_in
from vecmask.kernels import arguments
from vecmask.kernels.actor import CompiledActor, WithoutMasks
from vecmask.kernels.arguments import (
    BLOCK,
    STOPPED,
    ActorCritic,
    Distribution,
    Net,
    Parameter,
    PpoUpdate,
    Rollout,
    scratch,
)
from vecmask.kernels.library import MLP, SETS, kernel
from vecmask.kernels.set_actor import CellFeatures, CompiledSetActor, ItemFeatures
from vecmask.kernels.set_arguments import Scale, SetNet, SetTraining
from vecmask.masks.layout import MaskLayout
from vecmask.nested import Obs, with_rows
from vecmask.policies.boards import BoardPolicy
from vecmask.policies.masking import MaskedCategorical, MaskedMultiCategorical
from vecmask.policies.sets import SetPolicy


class FusedPolicy(Protocol):
    """What PPO asks of a compiled form, which it builds as `form(policy, masked)`.

    :ivar library: the object file that has its kernels
    :ivar features: writes observations as the kernels read them
    :ivar act: picks actions, in the trainer or in a worker
    """

    library: Any
    features: Any
    act: Any
    fingerprint: Fingerprint
    adam: FusedAdam

    @staticmethod
    def unsupported_reasons(policy: Any) -> Iterator[str]:
        """Yield each reason why this very policy needs torch."""

    @property
    def parameters(self) -> tuple[list[Parameter], list[Parameter]]:
        """Those that the first thread of an update works on, and those of the second."""

    def rollout(self, n_rows: int, obs: Obs, masks: np.ndarray | None, actions: np.ndarray | None) -> Rollout:
        """Return the rows, which may lie on several leading axes, without values and log-probabilities."""

    def evaluate(
        self,
        n_rows: int,
        obs: Obs,
        masks: np.ndarray | None = None,
        actions: np.ndarray | None = None,
        needs_values: bool = True,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the values, which may be left at 0 unless they are needed, and the log-probabilities."""

    def critic(self) -> ActFn | None:
        """Return what gives a batch's values with no torch, if it is called as an actor is `WITH_LOGITS`."""

    def work_for_a_row(self) -> int:
        """Return about how many multiplications one row's forward pass takes."""

    def take_steps(self, update: PpoUpdate, first: int, last: int, share: int) -> int:
        """Train on the minibatches from `first` up to `last`, and return the one that it has reached."""


def compiled_form(policy: BasePolicy) -> Any:
    """Return the class that hands a PPO policy to the kernels, or None if its row names none."""
    form = policy_row(policy).compiled
    if form is None:
        return None
    return form.load()


def why_not_compiled(policy: BasePolicy) -> Iterator[str]:
    """Yield each reason why a PPO policy needs torch."""
    form = compiled_form(policy)
    if form is None:
        yield policy_row(policy).why_torch
    else:
        yield from form.unsupported_reasons(policy)


def _rollout_of(inputs: Any, masks: np.ndarray, actions: np.ndarray, has_actions: bool) -> Rollout:
    n_rows = len(actions)
    log_probs = np.zeros(n_rows if has_actions else 0, np.float32)
    values = np.zeros(n_rows, np.float32)
    return Rollout(inputs=inputs, masks=masks, actions=actions, log_probs=log_probs, values=values)


# An actor and a critic that are MLPs

_DISTRIBUTIONS = (
    *(sb3.CategoricalDistribution, sb3.MultiCategoricalDistribution, sb3.BernoulliDistribution),
    *(sb3.DiagGaussianDistribution, MaskedCategorical, MaskedMultiCategorical),
    *(maskable.MaskableCategoricalDistribution, maskable.MaskableMultiCategoricalDistribution),
    *(maskable.MaskableBernoulliDistribution, sb3.StateDependentNoiseDistribution),
)


def _mlps(policy: ActorCriticPolicy) -> tuple[list[nn.Module], list[nn.Module]]:
    """Return the actor's modules, and the critic's."""
    extractor = policy.mlp_extractor
    return [*extractor.policy_net, policy.action_net], [*extractor.value_net, policy.value_net]


def _has_gsde(policy: ActorCriticPolicy) -> bool:
    return isinstance(policy.action_dist, sb3.StateDependentNoiseDistribution)


def _distribution(policy: ActorCriticPolicy, masked: bool) -> Distribution:
    space = policy.action_space
    log_std = getattr(policy, "log_std", nn.Parameter()).detach().numpy().reshape(-1)
    if isinstance(space, spaces.Box):
        kind = arguments.STATE_DEPENDENT if _has_gsde(policy) else arguments.GAUSSIAN
        sizes = [1] * math.prod(space.shape)
    elif isinstance(space, spaces.MultiBinary) and not masked:
        kind, sizes = arguments.BERNOULLI, [1] * len(MaskLayout(space).sizes)
    else:
        kind, sizes = arguments.CATEGORICAL, MaskLayout(space).sizes
    return Distribution(kind=kind, ends=np.cumsum(sizes, dtype=np.int64), log_std=log_std)


def _as_rows(array: np.ndarray | None, n_rows: int, dtype: type) -> np.ndarray:
    if array is None:
        return np.zeros((n_rows, 0), dtype)
    return np.ascontiguousarray(array.reshape(n_rows, -1), dtype)


class FusedActorCritic:
    """A stock policy of PPO. The room for values and gradients is made only when training needs it."""

    library = MLP

    @staticmethod
    def unsupported_reasons(policy: ActorCriticPolicy) -> Iterator[str]:
        yield from unsupported_reasons(policy, {policy: policy.optimizer})
        if type(policy.action_dist) not in _DISTRIBUTIONS:
            yield f"the distribution is a {type(policy.action_dist).__name__}"
        actor, critic = _mlps(policy)
        if not (is_plain_mlp(actor) and is_plain_mlp(critic)):
            yield "the layers are not those of a plain MLP"
            return
        if _has_gsde(policy):
            noise: Any = policy.action_dist
            is_usual = len(actor) > 1 and policy.log_std.shape == next(actor[-1].parameters()).shape[::-1]
            if noise.use_expln or noise.bijector or noise.learn_features or not is_usual:
                yield "gSDE has use_expln, squash_output, no full_std or no hidden layer"
        n_tensors = (len(actor) + 1) + (len(critic) + 1)  # Every other module has weights and a bias.
        if hasattr(policy, "log_std"):
            n_tensors += 1
        if n_tensors != len(list(policy.parameters())):
            yield "the actor and the critic share layers, or the policy has weights of its own"
            return
        n_in, n_out = spaces.flatdim(policy.observation_space), spaces.flatdim(policy.action_space)
        if hasattr(policy.action_dist, "apply_masking") and isinstance(
            policy.action_space, spaces.MultiBinary
        ):
            n_out *= 2  # A masked bit has a logit for each of its values.
        if not (joins(actor, n_in, n_out) and joins(critic, n_in, 1)):
            yield "the layers' shapes do not fit together"

    def __init__(self, policy: ActorCriticPolicy, masked: bool) -> None:
        self.policy = policy
        self.fingerprint = Fingerprint(policy)
        self.features = features_of(policy.observation_space, policy.normalize_images)
        layers = layers_of(_mlps(policy)[0])
        shape = policy.action_space.shape or ()
        self.act = CompiledActor(self.features, layers, _distribution(policy, masked), shape)
        self.adam = FusedAdam(policy.optimizer)

    @cached_property
    def nets(self) -> ActorCritic:
        n_actions, n_hidden = self.act.layers[-1].weights.shape if _has_gsde(self.policy) else (0, 0)
        return ActorCritic(
            actor=Net.of(self.act.layers),
            critic=Net.of(layers_of(_mlps(self.policy)[1])),
            distribution=self.act.distribution,
            d_log_std=scratch(self.act.distribution.log_std.size),
            rows=np.zeros(BLOCK, np.int64),
            statistics=scratch(8 * BLOCK).reshape(8, BLOCK),
            squares=scratch(n_hidden * BLOCK).reshape(n_hidden, BLOCK),
            variances=scratch(n_actions * BLOCK).reshape(n_actions, BLOCK),
        )

    @cached_property
    def parameters(self) -> tuple[list[Parameter], list[Parameter]]:
        """The actor's parameters, and the critic's."""
        actor_mlp, critic_mlp = _mlps(self.policy)
        actor = list(gradients_of(actor_mlp, self.nets.actor))
        critic = list(gradients_of(critic_mlp, self.nets.critic))
        if self.nets.d_log_std.size:
            actor.append((self.policy.log_std, self.nets.d_log_std.reshape(self.policy.log_std.shape)))
        return [self.adam.bind(*pair) for pair in actor], [self.adam.bind(*pair) for pair in critic]

    def rollout(self, n_rows: int, obs: Obs, masks: np.ndarray | None, actions: np.ndarray | None) -> Rollout:
        inputs = self.features.room(n_rows)
        self.features.write(obs, inputs)
        self.features.check(inputs)
        flags, taken = _as_rows(masks, n_rows, bool), _as_rows(actions, n_rows, np.float32)
        return _rollout_of(inputs, flags, taken, has_actions=actions is not None)

    def evaluate(
        self,
        n_rows: int,
        obs: Obs,
        masks: np.ndarray | None = None,
        actions: np.ndarray | None = None,
        needs_values: bool = True,
    ) -> tuple[np.ndarray, np.ndarray]:
        rollout = self.rollout(n_rows, obs, masks, actions)
        kernel("evaluate_rollout", 2)(self.nets.address, rollout.address)
        return rollout.values, rollout.log_probs

    def critic(self) -> ActFn:
        one_output = Distribution(kind=arguments.CATEGORICAL, ends=np.ones(1, np.int64), log_std=scratch(0))
        return WithoutMasks(CompiledActor(self.features, layers_of(_mlps(self.policy)[1]), one_output, ()))

    def work_for_a_row(self) -> int:
        return sum(parameter.values.size for net in self.parameters for parameter in net)

    def take_steps(self, update: PpoUpdate, first: int, last: int, share: int) -> int:
        return kernel("ppo_update", 5)(update.address, self.nets.address, first, last, share)


# A SetPolicy, and a BoardPolicy

_WITH_ACTIVATION = ("item_in", "encoder", "score_in", "summary_in")


def _linears_in(module: nn.Module | None) -> list[nn.Linear]:
    if module is None:
        return []
    return [layer for layer in module.modules() if isinstance(layer, nn.Linear)]


class FusedSetPolicy:
    """A `SetPolicy`. The two threads of an update each take half of a minibatch."""

    library = SETS
    stands_for: type = SetPolicy

    @classmethod
    def unsupported_reasons(cls, policy: Any) -> Iterator[str]:
        if policy.attention:
            yield "the items attend to each other"
        if policy.layers() != policy.built_layers:
            yield "its layers are not those that it was built with"
        yield from unsupported_reasons(
            policy, {policy: policy.optimizer}, parent=cls.stands_for, needs_biases=False
        )

    def __init__(self, policy: Any, masked: bool) -> None:
        self.policy = policy
        self.fingerprint = Fingerprint(policy)
        self.features = self._features()
        self.adam = FusedAdam(policy.optimizer)
        self._linears: list[nn.Linear] = []
        layers: dict[str, Any] = {}
        for name in ("context_in", "pool_in", "action_net", "value_net", "extra_net", *_WITH_ACTIVATION):
            linears = _linears_in(getattr(policy, name))
            activation = policy.activation if name in _WITH_ACTIVATION else None
            layers[name] = [layer_of(linear, activation) for linear in linears]
            if name not in ("encoder", "score_in", "pool_in", "extra_net"):  # There may be none of those.
                layers[name] = layers[name][0]
            self._linears += linears
        scales = {name: self._scale(name) for name in ("item_scale", "context_scale")}
        self.act = CompiledSetActor(self.features, layers, scales, policy.gain)

    def _features(self) -> ItemFeatures | CellFeatures:
        policy = self.policy
        return ItemFeatures(
            policy.table, policy.pool_illegal, policy.item_scale.curves, policy.context_scale.curves
        )

    def _scale(self, name: str) -> Scale:
        module = getattr(self.policy, name)
        return Scale(mean=module.mean.numpy(), scale=module.scale.numpy(), clip=module.clip)

    def critic(self) -> ActFn:
        act = self.act
        return CompiledSetActor(
            act.features, act.layers, act.scales, act.gain, is_fixed=True, gives_values=True
        )

    @cached_property
    def _training(self) -> SetTraining:
        items = self.features.room(0, 1)
        most = max(math.prod(MaskLayout(self.policy.action_space).sizes), len(items.neighbours))
        halves = [SetNet.of(self.act.layers, self.act.scales, self.act.gain, most) for _ in range(2)]
        sums = scratch(2 * 4 * (STOPPED + 1)).reshape(2, -1)  # A cache line apart.
        return SetTraining(halves=halves, items=items, sums=sums)

    @cached_property
    def parameters(self) -> tuple[list[Parameter], list[Parameter]]:
        """The parameters with the gradients of each half of a minibatch. The first also gets their sum."""
        first, second = (list(self._gradients_of(half)) for half in self._training.halves)
        return [self.adam.bind(*pair) for pair in first], [only_its_gradient(*pair) for pair in second]

    def _gradients_of(self, net: SetNet) -> Iterator[tuple[nn.Parameter, np.ndarray]]:
        for linear, dense in zip(self._linears, net.layers, strict=True):
            yield from zip(linear.parameters(), (dense.d_weights, dense.d_bias), strict=False)

    def rollout(self, n_rows: int, obs: Obs, masks: np.ndarray | None, actions: np.ndarray | None) -> Rollout:
        """The items stay here, for the next kernel."""
        obs = with_rows(obs, self.policy.observation_space)
        grid = self.features.table.grid(shapes_in(obs))
        is_on_a_grid = self.features.table.n_dimensions > 1
        items = self._training.items = self.features.room(n_rows, math.prod(grid))
        if masks is not None and masks.size == items.masks.size:
            masks = masks.reshape(n_rows, -1)
            if is_on_a_grid:
                masks = masks.reshape(n_rows, *grid)
        self.features.write(obs, masks, grid, items)
        taken: Any = actions
        if actions is None:
            taken = np.zeros(n_rows)
        elif is_on_a_grid:
            taken = np.ravel_multi_index(tuple(actions.reshape(n_rows, -1).T.astype(int)), grid)
        taken = taken.astype(np.float32).reshape(n_rows, 1)
        return _rollout_of(items.context, items.masks, taken, has_actions=actions is not None)

    def evaluate(
        self,
        n_rows: int,
        obs: Obs,
        masks: np.ndarray | None = None,
        actions: np.ndarray | None = None,
        needs_values: bool = True,
    ) -> tuple[np.ndarray, np.ndarray]:
        rollout = self.rollout(n_rows, obs, masks, actions)
        kernel("evaluate_items", 3, SETS)(self._training.address, rollout.address, needs_values)
        return rollout.values, rollout.log_probs

    def work_for_a_row(self) -> int:
        present = self._training.items.present
        n_weights = sum(parameter.values.size for parameter in self.parameters[0])
        return int(n_weights * (1 + present.sum() / len(present) / 3))

    def take_steps(self, update: PpoUpdate, first: int, last: int, share: int) -> int:
        train = kernel("ppo_update_on_items", 5, SETS)
        return train(update.address, self._training.address, first, last, share)


class FusedBoardPolicy(FusedSetPolicy):
    """A `BoardPolicy`, whose items are its cells. It scales nothing."""

    stands_for = BoardPolicy

    def _features(self) -> CellFeatures:
        return CellFeatures(self.policy.board, self.policy.observation_space)

    def _scale(self, name: str) -> Scale:
        return Scale(mean=scratch(0), scale=scratch(0), clip=math.inf)
