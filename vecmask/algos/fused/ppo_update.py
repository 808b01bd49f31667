"""Run the kernel of PPO's update over a rollout's minibatches: on two cores, while the second is free."""

import threading
from time import perf_counter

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
_CALLS_BETWEEN_TRIES = 16


class SecondCore:
    """Two threads that must meet at each minibatch are far slower than one if either loses its core.

    The result is the same either way. So it takes what has been quicker, and now and then tries the other.
    """

    def __init__(self) -> None:
        self._seconds: dict[bool, float] = {}
        self._calls = 0

    def is_worth_trying(self) -> bool:
        self._calls += 1
        if len(self._seconds) < 2:
            return True not in self._seconds
        return self._is_quicker() != (self._calls % _CALLS_BETWEEN_TRIES == 0)

    def _is_quicker(self) -> bool:
        return self._seconds[True] < self._seconds[False]

    def note(self, was_used: bool, seconds: float) -> None:
        """`seconds` are for a unit of work. One hiccup should not change the choice, and a rare try may."""
        if len(self._seconds) == 2:
            old, weight = self._seconds[was_used], 0.15 if was_used == self._is_quicker() else 0.5
            seconds = old + weight * (min(seconds, 3 * self._seconds[not was_used]) - old)
        self._seconds[was_used] = seconds


def run_update(policy: FusedPolicy, update: PpoUpdate, second_core: SecondCore | None) -> np.ndarray:
    """The log's row for each minibatch that was reached."""
    work, n_batches, done = policy.work_for_a_row() * int(update.bounds[1]), len(update.log), 0
    update.patience = _SPINS + work  # One net may be much the larger.
    with cpu.denormals_as_zero():
        while done < n_batches and not update.log[done, STOPPED]:
            last = min(n_batches, done + 1 + int(_MOST_WORK_IN_A_CALL / work))
            if second_core is None or (last - done) * work < _LEAST_WORK_FOR_A_THREAD:
                done = policy.take_steps(update, done, last, BOTH)
                continue
            first, began, on_two = done, perf_counter(), second_core.is_worth_trying()
            done = _on_two_threads(policy, update, first, last) if on_two else first
            if done < last and not update.log[done, STOPPED]:  # Alone, or after a missed meeting.
                done = policy.take_steps(update, done, last, BOTH)
            second_core.note(on_two, (perf_counter() - began) / work / max(done - first, 1))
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
