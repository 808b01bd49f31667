"""The compiled form of a `TeamPolicy`. It acts and evaluates; each team's own form takes its updates."""

from collections.abc import Iterator

import numpy as np

from vecmask.algos.fused.nets import compiled_form, why_not_compiled
from vecmask.algos.fused.weights import Fingerprint
from vecmask.kernels.actor import Features
from vecmask.kernels.team_actor import TeamActor
from vecmask.nested import Obs, with_rows
from vecmask.policies.teams import TeamPolicy


class FusedTeams:
    @staticmethod
    def unsupported_reasons(policy: TeamPolicy) -> Iterator[str]:
        for member in policy.members:
            yield from why_not_compiled(member)

    def __init__(self, policy: TeamPolicy, masked: bool) -> None:
        self.policy = policy
        self.members = [
            compiled_form(member)(member, policy.router.takes_masks(number))
            for number, member in enumerate(policy.members)
        ]
        self.library = self.members[0].library
        self.fingerprint = Fingerprint(policy)
        self.features = Features(policy.observation_space)
        self.act = TeamActor([member.act for member in self.members], policy.router, policy.action_space)

    def critic(self) -> None:
        """The teams' critics are not joined, so a search finishes its games instead."""

    def evaluate(
        self,
        n_rows: int,
        obs: Obs,
        masks: np.ndarray | None = None,
        actions: np.ndarray | None = None,
        needs_values: bool = True,
    ) -> tuple[np.ndarray, np.ndarray]:
        router = self.policy.router
        obs = with_rows(obs, self.policy.observation_space)
        if masks is not None:
            masks = masks.reshape(n_rows, -1)
        values, log_probs = np.zeros((2, n_rows), np.float32)
        for number, rows in router.rows_by_team(obs):
            own_actions = None
            if actions is not None:
                own_actions = router.own_actions(number, actions.reshape(n_rows, -1), rows)
            values[rows], own_log_probs = self.members[number].evaluate(
                np.count_nonzero(rows),
                router.observations(number, obs, rows),
                router.masks(number, masks, rows),
                own_actions,
            )
            if actions is not None:
                log_probs[rows] = own_log_probs
        return values, log_probs
