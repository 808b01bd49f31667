"""SB3's Q-network, for the kernels."""

from collections.abc import Iterator

import numpy as np
from gymnasium.spaces import flatdim
from stable_baselines3.dqn.policies import DQNPolicy

from vecmask.algos.dqn.replay import Transitions
from vecmask.algos.fused import eligibility
from vecmask.algos.fused.parameters import (
    FusedAdam,
    features_of,
    gradients_of,
    is_plain_mlp,
    joins,
    layers_of,
)
from vecmask.errors import OutOfRangeError
from vecmask.kernels.actor import CompiledActor
from vecmask.kernels.arguments import BLOCK, CATEGORICAL, Distribution, DqnUpdate, Net
from vecmask.kernels.library import kernel


def unsupported_reasons(policy: DQNPolicy) -> Iterator[str]:
    yield from eligibility.unsupported_reasons(policy, policy.q_net)
    mlps = [list(net.q_net) for net in (policy.q_net, policy.q_net_target)]
    if not all(map(is_plain_mlp, mlps)):
        yield "the layers are not those of a plain MLP"
    elif not all(joins(mlp, *map(flatdim, (policy.observation_space, policy.action_space))) for mlp in mlps):
        yield "the layers' shapes do not fit together"


class FusedQNetwork:
    """`act` gives the best legal actions, if it is called as GREEDY."""

    def __init__(self, policy: DQNPolicy) -> None:
        self._policy, self.fingerprint = policy, eligibility.Fingerprint(policy)
        self.features = features_of(policy.observation_space, policy.q_net.normalize_images)
        layers = layers_of(list(policy.q_net.q_net))
        ends = np.array([layers[-1].bias.size], np.int64)
        distribution = Distribution(kind=CATEGORICAL, ends=ends, log_std=np.zeros(0, np.float32))
        self.act = CompiledActor(self.features, layers, distribution, ())
        self._update: DqnUpdate | None = None

    def prepare(self, batch_size: int, double_q: bool, max_grad_norm: float) -> None:
        """Before one or more steps."""
        update = self._update
        if update is None or (update.rows.size, update.double_q) != (batch_size, double_q):
            self._update = self._make_room(batch_size, double_q)
        self._adam.prepare(max_grad_norm)

    def step(self, batch: Transitions) -> float:
        """Take one gradient step, and return the loss."""
        update, features = self._update, self.features
        assert update is not None
        for obs, inputs in (
            (batch.observations, update.inputs),
            (batch.next_observations, update.next_inputs),
        ):
            features.write(obs, inputs)
            features.check(inputs)
        if batch.actions.astype(np.uint64).max() >= update.next_masks.shape[1]:
            raise OutOfRangeError("the replay buffer holds an action that is outside the action space.")
        update.actions[:], update.rewards[:], update.discounts[:] = (
            batch.actions,
            batch.rewards,
            batch.discounts,
        )
        update.next_masks[...] = batch.next_masks
        kernel("dqn_update", 1)(update.address)
        return float(update.loss[0])

    def _make_room(self, batch_size: int, double_q: bool) -> DqnUpdate:
        policy, online = self._policy, Net.of(self.act.layers)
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
