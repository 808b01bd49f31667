"""`--vec-env dummy`: one group of envs, in the trainer's process."""

import warnings
from typing import Any, Self

import numpy as np

from vecmask.backends.base import Actions, BackendConfig, EnvFns, StepBatch
from vecmask.backends.buffers import StepBuffers
from vecmask.backends.group import EnvGroup
from vecmask.backends.grouped import GroupedBackend, Spaces
from vecmask.errors import WorkerError
from vecmask.masks.options import MaskOptions


class InProcessBackend(GroupedBackend):
    def __init__(self, env_fns: EnvFns, masks: MaskOptions) -> None:
        self.group = EnvGroup(env_fns)
        super().__init__(masks)

    @classmethod
    def from_config(cls, config: BackendConfig) -> Self:
        return cls(config.env_fns(), config.masks)

    def _on_groups(self, method: str, *args: Any) -> list[Any]:
        return [getattr(self.group, method)(*args)]

    def _build(self) -> list[Spaces]:
        return self.group.build() or []

    def _allocate(self, n_envs: int, spaces: Spaces) -> StepBuffers:
        self.group.attach(StepBuffers(n_envs, *spaces))
        return self.group.buffers

    def send(self, actions: Actions, env_ids: np.ndarray | None = None) -> None:
        self._actions, self._env_ids = actions, env_ids

    def recv(self) -> StepBatch:
        if self._env_ids is None:
            return self._batch([self.group.step(self._actions)], None)
        actions = dict(zip(self._env_ids.tolist(), self._actions, strict=True))
        return self._batch([self.group.step_some(actions)], self._env_ids)

    def close(self) -> None:
        try:
            self.group.close()
        except WorkerError as error:
            warnings.warn(str(error), RuntimeWarning, stacklevel=1)
