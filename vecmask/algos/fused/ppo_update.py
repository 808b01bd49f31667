"""Run the kernel of PPO's update over a rollout's minibatches: on two cores, while the second is free."""

import threading

import numpy as np

from vecmask.algos import cpu
from vecmask.algos.fused.actor_critic import FusedActorCritic
from vecmask.algos.fused.set_policy import FusedSetPolicy
from vecmask.kernels.arguments import ACTOR, BOTH, CRITIC, STOPPED, PpoUpdate

FusedPolicy = FusedActorCritic | FusedSetPolicy

# Work is counted in weights times rows. A core does about 1e7 of it in a millisecond.
_MOST_WORK_IN_A_CALL = 1e9
"""Python sees a signal only between calls."""
_LEAST_WORK_FOR_A_THREAD = 5e6
_SPINS = 2_000_000
"""About a millisecond."""
_LONGEST_PENALTY = 63


class SecondCore:
    """Two threads that must meet at each minibatch are far slower than one if either loses its core.

    So after a missed meeting, ever more calls are made alone. The result is the same either way.
    """

    def __init__(self) -> None:
        self._penalty = self._calls_alone = 0

    def is_worth_trying(self) -> bool:
        self._calls_alone -= 1
        return self._calls_alone < 0

    def note(self, has_kept_up: bool) -> None:
        self._penalty = self._penalty // 2 if has_kept_up else min(2 * self._penalty + 1, _LONGEST_PENALTY)
        self._calls_alone = 0 if has_kept_up else self._penalty // 2


def run_update(policy: FusedPolicy, update: PpoUpdate, second_core: SecondCore | None) -> np.ndarray:
    """The log's row for each minibatch that was reached."""
    work, n_batches, done = policy.work_for_a_row() * int(update.bounds[1]), len(update.log), 0
    update.patience = _SPINS + work  # One net may be much the larger.
    with cpu.denormals_as_zero():
        while done < n_batches and not update.log[done, STOPPED]:
            last = min(n_batches, done + 1 + int(_MOST_WORK_IN_A_CALL / work))
            if (
                second_core
                and (last - done) * work > _LEAST_WORK_FOR_A_THREAD
                and second_core.is_worth_trying()
            ):
                done = _on_two_threads(policy, update, done, last)
                second_core.note(done == last or bool(update.log[done, STOPPED]))
            else:
                done = policy.take_steps(update, done, last, BOTH)
    return update.log[: done + 1]


def _on_two_threads(policy: FusedPolicy, update: PpoUpdate, first: int, last: int) -> int:
    def train_critic() -> None:
        with cpu.denormals_as_zero():
            policy.take_steps(update, first, last, CRITIC)

    update.arrivals[:] = 0
    (thread := threading.Thread(target=train_critic, name="vecmask-critic")).start()
    try:
        return policy.take_steps(update, first, last, ACTOR)
    finally:
        thread.join()
