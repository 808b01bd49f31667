"""Several teams' compiled actors as one, in the trainer or in a worker."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

from vecmask.kernels.arguments import WITH_LOGITS
from vecmask.nested import Obs


@dataclass
class TeamActor:
    """Each team's actor takes the whole batch, so that a row's draw depends on its place alone.

    :param router: a `Router`
    :param space: the model's action space
    """

    actors: Sequence[Callable[..., np.ndarray]]
    router: Any
    space: spaces.Space

    def __call__(self, obs: Obs, masks: np.ndarray | None, seed: int, first_draw: int = 0) -> np.ndarray:
        router, joint = self.router, self.router.actions
        n_rows = len(router.teams_in(obs))
        if seed == WITH_LOGITS:
            answers = np.zeros((n_rows, joint.width), np.float32)
        else:
            answers = np.zeros((n_rows, *(self.space.shape or [1])), self.space.dtype)
        for number, rows in router.rows_by_team(obs):
            actor = self.actors[number]
            answer = actor(router.observations(number, obs), router.masks(number, masks), seed, first_draw)
            if seed == WITH_LOGITS:
                answers[rows, joint.flags[number]] = answer[rows]
            else:
                router.put_actions(number, answer[rows], answers, rows)
        if seed == WITH_LOGITS:
            return answers
        return answers.reshape(n_rows, *(self.space.shape or ()))
