"""A runner that rebuilds a worker that has failed, up to a number of times."""

from typing import Any

import numpy as np

from vecmask.backends.base import NO_TRANSITION
from vecmask.backends.group import Note
from vecmask.backends.shared_memory.runners import EnvFns, ProcessRunner
from vecmask.envs.nested import take
from vecmask.errors import VecmaskError, WorkerError
from vecmask.masks.options import MaskOptions


class RestartingRunner(ProcessRunner):
    """The step that a worker failed in comes back, for each of its envs, as a truncation at the observation
    before it, flagged as no transition. A `MaskError` is not a crash, and is raised as ever."""

    def __init__(
        self, env_fns: EnvFns, n_workers: int, start_method: str | None, step_timeout: float | None, most: int
    ) -> None:
        super().__init__(env_fns, n_workers, start_method, step_timeout)
        self.failures: list[WorkerError] = []
        self._most = most
        self._masks = MaskOptions("none")
        self._seeds: dict[int, int] = {}
        self._loose: list[Any] = [None] * len(env_fns)

    def call(self, method: str, *args: Any) -> list[Any]:
        if method == "use_masks":
            (self._masks,) = args
        if method != "reset":
            return super().call(method, *args)
        self._seeds |= {
            index: kwargs["seed"] for index, kwargs in args[0].items() if kwargs["seed"] is not None
        }
        self.pool.send_calls(method, [args] * len(self._shares))
        groups = self.pool.gather_each(self._step_timeout)
        for position, failure in enumerate(groups):
            if isinstance(failure, VecmaskError):
                groups[position] = self._rebuild(position, failure, unsettled=args[1])
        return self._keep_loose(groups)

    def step_async(self, actions: Any) -> None:
        # A worker that fails may have overwritten any of this.
        self._before = self._buffers.read_observations(self._loose), self._buffers.masks.copy()
        super().step_async(actions)

    def step_wait(self) -> list[list[Note] | None]:
        groups = self.pool.gather_each(self._step_timeout)
        for position, failure in enumerate(groups):
            if isinstance(failure, VecmaskError):
                notes = self._rebuild(position, failure)
                groups[position] = [(index, self._cut_off(index), *rest) for index, _, *rest in notes]
        return self._keep_loose(groups)

    def _keep_loose(self, groups: list[Any]) -> list[Any]:
        for notes in groups if self._buffers.loose_keys else ():
            for index, *_, loose in notes:
                self._loose[index] = loose
        return groups

    def _cut_off(self, index: int) -> dict[str, Any]:
        observations, masks = self._before
        self._buffers.rewards[index], self._buffers.dones[index] = 0, True
        info = {
            NO_TRANSITION: True,
            "TimeLimit.truncated": True,
            "terminal_observation": take(observations, index),
        }
        return info if self._masks.kind == "none" else info | {"terminal_action_mask": masks[index]}

    def _rebuild(
        self, position: int, failure: VecmaskError, unsettled: MaskOptions | None = None
    ) -> list[Note]:
        while isinstance(failure, WorkerError) and len(self.failures) < self._most:
            self.failures.append(failure)
            try:
                return self._start_again(position, unsettled)
            except WorkerError as error:
                failure = error
        if isinstance(failure, WorkerError):
            headline, newline, details = str(failure).partition("\n")
            message = f"{headline} All {self._most} restarts are used up.{newline}{details}"
            raise WorkerError(message, failure.env_index, failure.cause)
        raise failure

    def _start_again(self, position: int, unsettled: MaskOptions | None) -> list[Note]:
        self.pool.replace(position)
        self._build_by(lambda *call: [self.pool.call_one(position, *call)])
        self.pool.call_one(position, "map_buffers", *self._layout)
        arguments = {index: {"seed": self._fresh_seed(index)} for index in self._shares[position]}
        notes = self.pool.call_one(
            position, "reset", arguments, unsettled or self._masks, timeout=self._step_timeout
        )
        if unsettled is None:
            self.pool.call_one(position, "use_masks", self._masks)
        return notes

    def _fresh_seed(self, index: int) -> int | None:
        """Repeatable, and not the seed whose episodes have led to the failure."""
        if index not in self._seeds:
            return None
        return int(np.random.SeedSequence([self._seeds[index], len(self.failures)]).generate_state(1)[0] >> 2)
