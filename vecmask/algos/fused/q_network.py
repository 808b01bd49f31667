"""SB3's Q-network, seen through NumPy, and DQN's gradient step on it."""

from collections.abc import Iterator

import numpy as np
from stable_baselines3.dqn.policies import DQNPolicy, QNetwork
from torch import nn

from vecmask.algos.fused import eligibility
from vecmask.algos.fused.actor_critic import LiveMlp
from vecmask.algos.fused.features import Features
from vecmask.algos.fused.layers import Mlps
from vecmask.algos.fused.parameters import FlatParameters
from vecmask.nested import Obs


def _layers(policy: DQNPolicy, net: QNetwork) -> list[nn.Linear]:
    return eligibility.linears_of(list(net.q_net), policy.activation_fn)


def unsupported_reasons(policy: DQNPolicy) -> Iterator[str]:
    yield from eligibility.unsupported_reasons(policy, policy.q_net)
    if not (_layers(policy, policy.q_net) and _layers(policy, policy.q_net_target)):
        yield "the layers are not those of a plain MLP"


class FusedQNetwork:
    """`online` and `target` give the values, `(batch, n)`, from the torch layers' own memory."""

    def __init__(self, policy: DQNPolicy) -> None:
        self.fingerprint = eligibility.Fingerprint(policy)
        self.features = Features(policy.observation_space, policy.q_net.normalize_images)
        relu = policy.activation_fn is nn.ReLU
        self.online, self.target = (
            LiveMlp(self.features, _layers(policy, net), relu) for net in (policy.q_net, policy.q_net_target)
        )


class QTrainer:
    """Until `parameters.unshare()`, the torch layers are views of its weights.

    DQN takes one small step at a time, and copying the weights out and back for each would cost more.
    """

    def __init__(self, policy: DQNPolicy, features: Features) -> None:
        self.parameters = FlatParameters(policy.optimizer)
        layers, relu = _layers(policy, policy.q_net), policy.activation_fn is nn.ReLU
        self._net = Mlps(self.parameters, features, [layers], relu)
        self.parameters.load()
        self.parameters.share()

    def step(self, obs: Obs, actions: np.ndarray, targets: np.ndarray, max_grad_norm: float) -> float:
        """Take one gradient step, and return the loss."""
        # Forward.
        batch = len(actions)
        (values,) = self._net.forward(obs, batch)
        taken = actions * batch + np.arange(batch)

        # Huber loss: mean(c (e - c / 2)), with e = Q(s, a) - target. Its slope is c = clip(e, -1, 1).
        errors = values.take(taken) - targets
        slopes = np.minimum(np.maximum(errors, -1), 1)

        # Backward.
        d_values = np.zeros_like(values)
        d_values.put(taken, slopes / batch)
        self._net.backward(d_values)

        # Step: clip the gradient's norm, then Adam.
        self.parameters.step(max_grad_norm)
        return float(slopes.dot(errors - slopes / 2)) / batch
