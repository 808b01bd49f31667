"""An SB3 actor-critic policy, seen through NumPy."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
from gymnasium import spaces
from sb3_contrib.common.maskable import distributions as maskable
from stable_baselines3.common import distributions as sb3
from stable_baselines3.common.policies import ActorCriticPolicy
from torch import nn

from vecmask.algos.fused import eligibility
from vecmask.algos.fused.distributions import Bernoulli, Categorical, Distribution, Gaussian
from vecmask.algos.fused.features import Features
from vecmask.algos.fused.layers import ZERO, Mlps
from vecmask.algos.fused.parameters import GRADIENTS, WEIGHTS, FlatParameters
from vecmask.masks.layout import MaskLayout
from vecmask.nested import Obs
from vecmask.policies.masking import MaskedCategorical, MaskedMultiCategorical

_NOISE_VALUES = 1 << 14
_DISTRIBUTIONS = (
    *(sb3.CategoricalDistribution, sb3.MultiCategoricalDistribution, sb3.BernoulliDistribution),
    *(sb3.DiagGaussianDistribution, MaskedCategorical, MaskedMultiCategorical),
    *(maskable.MaskableCategoricalDistribution, maskable.MaskableMultiCategoricalDistribution),
    maskable.MaskableBernoulliDistribution,
)


def _nets(policy: ActorCriticPolicy) -> list[list[nn.Linear]]:
    """The actor's linear layers, and the critic's."""
    extractor = policy.mlp_extractor
    pairs = ((extractor.policy_net, policy.action_net), (extractor.value_net, policy.value_net))
    return [eligibility.linears_of([*hidden, last], policy.activation_fn) for hidden, last in pairs]


def unsupported_reasons(policy: ActorCriticPolicy) -> Iterator[str]:
    yield from eligibility.unsupported_reasons(policy, policy)
    if type(policy.action_dist) not in _DISTRIBUTIONS:
        yield f"the distribution is a {type(policy.action_dist).__name__}"
    if not all(nets := _nets(policy)):
        yield "the layers are not those of a plain MLP"
    elif 2 * sum(map(len, nets)) + hasattr(policy, "log_std") != len(list(policy.parameters())):
        yield "the actor and the critic share layers, or the policy has weights of its own"


class LiveMlp:
    """An MLP that reads the torch layers' own memory, so whatever changes them takes effect at once."""

    def __init__(self, features: Features, linears: Sequence[nn.Linear], relu: bool) -> None:
        self._features, self._relu, self.width = features, relu, linears[-1].out_features
        self._first, *self._rest = [
            (linear.weight.detach().numpy().T, linear.bias.detach().numpy()) for linear in linears
        ]

    def __call__(self, obs: Obs) -> np.ndarray:
        """`(batch, width)`"""
        weights, bias = self._first
        y = weights[obs.reshape(-1)] if self._features.is_index else self._features.rows(obs).dot(weights)
        y += bias
        for weights, bias in self._rest:
            y = (np.maximum(y, ZERO) if self._relu else np.tanh(y)).dot(weights)
            y += bias
        return y


class FusedActorCritic:
    """Acts for a torch policy. `trainable` is the copy of it that an update works on."""

    def __init__(self, policy: ActorCriticPolicy, masked: bool) -> None:
        self.policy, self.masked = policy, masked
        self.fingerprint = eligibility.Fingerprint(policy)
        self.features = Features(policy.observation_space, policy.normalize_images)
        self.relu = policy.activation_fn is nn.ReLU
        self.actor, self.critic = (LiveMlp(self.features, net, self.relu) for net in _nets(policy))
        log_std = getattr(policy, "log_std", nn.Parameter())
        self.distribution = self.make_distribution(log_std.detach().numpy())
        self.action_dtype = np.intp if isinstance(self.distribution, Categorical) else np.float32
        self._action_shape = (-1, *(policy.action_space.shape or ()))

    def make_distribution(self, *log_std: np.ndarray) -> Distribution:
        space = self.policy.action_space
        if isinstance(space, spaces.Box):
            return Gaussian(*log_std)
        is_bernoulli = isinstance(space, spaces.MultiBinary) and not self.masked
        return Bernoulli() if is_bernoulli else Categorical(MaskLayout(space))

    def noises(self, batch: int, steps: int) -> Iterator[np.ndarray]:
        """The noise for one step after another, drawn many steps at a time."""
        width = self.actor.width
        while True:
            yield from self.distribution.noise(min(steps, 1 + _NOISE_VALUES // (batch * width)), batch, width)

    def pick(self, output: np.ndarray, masks: np.ndarray | None, noise: np.ndarray | None) -> np.ndarray:
        return self.distribution.pick(output, masks, noise).reshape(self._action_shape)

    def log_probs(self, output: np.ndarray, masks: np.ndarray | None, actions: np.ndarray) -> np.ndarray:
        columns = actions.reshape(len(output), -1).T.astype(self.action_dtype, copy=False)
        illegal = None if masks is None else masks.T == 0
        return self.distribution.evaluate(output.T.copy(), illegal, columns)[0]

    @cached_property
    def trainable(self) -> "TrainableActorCritic":
        return TrainableActorCritic(self)


class TrainableActorCritic:
    """The actor and the critic on one flat copy of their weights, with a backward pass."""

    def __init__(self, live: FusedActorCritic) -> None:
        policy, nets = live.policy, _nets(live.policy)
        self.parameters = FlatParameters(policy.optimizer)
        actor_widths, critic_widths = ([layer.out_features for layer in net[:-1]] for net in nets)
        groups = [nets] if actor_widths == critic_widths else [[net] for net in nets]
        self._groups = [Mlps(self.parameters, live.features, group, live.relu) for group in groups]
        log_std = self.parameters.reserve(policy.log_std.numel() if hasattr(policy, "log_std") else 0)
        if log_std.size:
            self.parameters.bind(policy.log_std, log_std)
        self.distribution = live.make_distribution(log_std[WEIGHTS], log_std[GRADIENTS])

    def forward(self, obs: Obs, batch: int) -> tuple[np.ndarray, np.ndarray]:
        """The actor's output, `(width, batch)`, and the values, `(batch,)`."""
        outputs = self._groups[0].forward(obs, batch)
        if len(self._groups) > 1:
            outputs += self._groups[1].forward(obs, batch)
        return outputs[0], outputs[1][0]

    def backward(self, d_output: np.ndarray, d_values: np.ndarray) -> None:
        if len(self._groups) > 1:
            self._groups[0].backward(d_output)
            self._groups[1].backward(d_values[None])
        else:
            self._groups[0].backward(d_output, d_values[None])
