"""An SB3 actor-critic policy, for the kernels."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
from gymnasium import spaces
from sb3_contrib.common.maskable import distributions as maskable
from stable_baselines3.common import distributions as sb3
from stable_baselines3.common.policies import ActorCriticPolicy
from torch import nn

from vecmask.algos.fused import eligibility
from vecmask.algos.fused.parameters import (
    FusedAdam,
    features_of,
    gradients_of,
    is_plain_mlp,
    joins,
    layers_of,
)
from vecmask.kernels import arguments
from vecmask.kernels.actor import CompiledActor
from vecmask.kernels.arguments import (
    BLOCK,
    ActorCritic,
    Distribution,
    Net,
    Parameter,
    PpoUpdate,
    Rollout,
    scratch,
)
from vecmask.kernels.library import MLP, kernel
from vecmask.masks.layout import MaskLayout
from vecmask.nested import Obs
from vecmask.policies.autoregressive import AutoregressivePolicy
from vecmask.policies.masking import MaskedCategorical, MaskedMultiCategorical

_DISTRIBUTIONS = (
    *(sb3.CategoricalDistribution, sb3.MultiCategoricalDistribution, sb3.BernoulliDistribution),
    *(sb3.DiagGaussianDistribution, MaskedCategorical, MaskedMultiCategorical),
    *(maskable.MaskableCategoricalDistribution, maskable.MaskableMultiCategoricalDistribution),
    maskable.MaskableBernoulliDistribution,
)


def _mlps(policy: ActorCriticPolicy) -> tuple[list[nn.Module], list[nn.Module]]:
    """The actor's modules, and the critic's."""
    extractor = policy.mlp_extractor
    return [*extractor.policy_net, policy.action_net], [*extractor.value_net, policy.value_net]


def _distribution(policy: ActorCriticPolicy, masked: bool) -> Distribution:
    space, log_std = policy.action_space, getattr(policy, "log_std", nn.Parameter()).detach().numpy()
    if isinstance(space, spaces.Box):
        kind, sizes = arguments.GAUSSIAN, [1] * log_std.size
    elif isinstance(space, spaces.MultiBinary) and not masked:
        kind, sizes = arguments.BERNOULLI, [1] * len(MaskLayout(space).sizes)
    else:
        kind, sizes = arguments.CATEGORICAL, MaskLayout(space).sizes
    return Distribution(kind=kind, ends=np.cumsum(sizes, dtype=np.int64), log_std=log_std)


class FusedActorCritic:
    """`act` picks actions. The room for values and gradients is made only when training needs it."""

    library = MLP

    @staticmethod
    def unsupported_reasons(policy: ActorCriticPolicy) -> Iterator[str]:
        if isinstance(policy, AutoregressivePolicy):
            yield "it picks the dimensions in order"
            return
        yield from eligibility.unsupported_reasons(policy, policy)
        if type(policy.action_dist) not in _DISTRIBUTIONS:
            yield f"the distribution is a {type(policy.action_dist).__name__}"
        if not all(map(is_plain_mlp, mlps := _mlps(policy))):
            yield "the layers are not those of a plain MLP"
        elif sum(len(mlp) + 1 for mlp in mlps) + hasattr(policy, "log_std") != len(list(policy.parameters())):
            yield "the actor and the critic share layers, or the policy has weights of its own"
        else:
            space, width = policy.action_space, spaces.flatdim(policy.observation_space)
            has_two_for_a_bit = hasattr(policy.action_dist, "apply_masking") and isinstance(
                space, spaces.MultiBinary
            )
            if not (
                joins(mlps[0], width, spaces.flatdim(space) * (1 + has_two_for_a_bit))
                and joins(mlps[1], width, 1)
            ):
                yield "the layers' shapes do not fit together"

    def __init__(self, policy: ActorCriticPolicy, masked: bool) -> None:
        self.policy, self.fingerprint = policy, eligibility.Fingerprint(policy)
        self.features = features_of(policy.observation_space, policy.normalize_images)
        shape = policy.action_space.shape or ()
        self.act = CompiledActor(
            self.features, layers_of(_mlps(policy)[0]), _distribution(policy, masked), shape
        )
        self.adam = FusedAdam(policy.optimizer)

    @cached_property
    def nets(self) -> ActorCritic:
        return ActorCritic(
            actor=Net.of(self.act.layers),
            critic=Net.of(layers_of(_mlps(self.policy)[1])),
            distribution=self.act.distribution,
            d_log_std=scratch(self.act.distribution.log_std.size),
            rows=np.zeros(BLOCK, np.int64),
            statistics=scratch(8 * BLOCK).reshape(8, BLOCK),
        )

    @cached_property
    def parameters(self) -> tuple[list[Parameter], list[Parameter]]:
        """The actor's, and the critic's."""
        policy, nets = self.policy, self.nets
        actor, critic = (
            list(gradients_of(*pair)) for pair in zip(_mlps(policy), (nets.actor, nets.critic), strict=True)
        )
        actor += [(policy.log_std, nets.d_log_std)] if nets.d_log_std.size else []
        return [self.adam.bind(*pair) for pair in actor], [self.adam.bind(*pair) for pair in critic]

    def rollout(self, n_rows: int, obs: Obs, masks: np.ndarray | None, actions: np.ndarray | None) -> Rollout:
        """The rows may lie on several leading axes. Their values and log-probabilities are not filled in."""
        inputs = self.features.room(n_rows)
        self.features.write(obs, inputs)
        self.features.check(inputs)
        nothing = np.zeros((n_rows, 0))
        return Rollout(
            inputs=inputs,
            masks=np.ascontiguousarray((nothing if masks is None else masks).reshape(n_rows, -1), bool),
            actions=np.ascontiguousarray(
                (nothing if actions is None else actions).reshape(n_rows, -1), np.float32
            ),
            log_probs=np.zeros(0 if actions is None else n_rows, np.float32),
            values=np.zeros(n_rows, np.float32),
        )

    def evaluate(
        self, n_rows: int, obs: Obs, masks: np.ndarray | None = None, actions: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The values, and the actions' log-probabilities."""
        rollout = self.rollout(n_rows, obs, masks, actions)
        kernel("evaluate_rollout", 2)(self.nets.address, rollout.address)
        return rollout.values, rollout.log_probs

    def work_for_a_row(self) -> int:
        """The multiplications in one row's forward pass, or about."""
        return sum(parameter.values.size for own in self.parameters for parameter in own)

    def take_steps(self, update: PpoUpdate, first: int, last: int, share: int) -> int:
        return kernel("ppo_update", 5)(update.address, self.nets.address, first, last, share)
