"""The `Agent` of a run with a policy for each team."""

from typing import TYPE_CHECKING, Any

from vecmask.algos.agent import Agent
from vecmask.envs.adapting import SpaceAdapter
from vecmask.envs.roster import Roster, TeamSpaces
from vecmask.errors import VecmaskError
from vecmask.nested import parts

if TYPE_CHECKING:
    from stable_baselines3.common.vec_env import VecNormalize


def agent_with(
    model: Any,
    normalizer: "VecNormalize | None",
    n_stack: int,
    roster: Roster | None,
    adapter: SpaceAdapter | None,
) -> Agent:
    """Return an `Agent`, or `TeamAgents` if the roster calls for those."""
    if isinstance(roster, TeamSpaces):
        return TeamAgents(model, normalizer, n_stack, roster, adapter)
    return Agent(model, normalizer, n_stack, roster, adapter)


class TeamAgents(Agent):
    """Each call goes to the team of its `agent`, in that agent's own spaces.

    :ivar teams: an `Agent` for each, by name
    """

    def __init__(
        self,
        model: Any,
        normalizer: "VecNormalize | None",
        n_stack: int,
        roster: Any,
        adapter: SpaceAdapter | None,
    ) -> None:
        super().__init__(model, normalizer, n_stack, roster, adapter)
        self._team_of = roster.team_of
        self.teams: dict[str, Agent] = {}
        for number, (team, team_spaces) in enumerate(roster.by_team.items()):
            own_normalizer = _restricted(normalizer, model.policy.router.keys[number])
            own_adapter = SpaceAdapter(team_spaces.observation_space, team_spaces.action_space)
            self.teams[team] = Agent(model.member(number), own_normalizer, n_stack, team_spaces, own_adapter)
            self.teams[team].raw_shapes = [
                part.shape for part in parts(team_spaces.observation_space).values()
            ]

    def of(self, agent: Any) -> Agent:
        if agent not in self._team_of:
            raise VecmaskError(f"each team has its own policy: pass agent=, one of {list(self._team_of)}.")
        return self.teams[self._team_of[agent]]

    def predict(self, *args: Any, agent: Any = None, **kwargs: Any) -> Any:
        return self.of(agent).predict(*args, agent=agent, **kwargs)

    def probabilities(self, *args: Any, agent: Any = None, **kwargs: Any) -> Any:
        return self.of(agent).probabilities(*args, agent=agent, **kwargs)

    def values(self, *args: Any, agent: Any = None, **kwargs: Any) -> Any:
        return self.of(agent).values(*args, agent=agent, **kwargs)


def _restricted(normalizer: "VecNormalize | None", keys: dict[str, Any]) -> "VecNormalize | None":
    """Return a normaliser with one team's statistics, under that team's own keys."""
    if normalizer is None or not normalizer.norm_obs:
        return normalizer
    view = object.__new__(type(normalizer))
    vars(view).update(vars(normalizer))
    statistics = {keys[key]: rms for key, rms in parts(normalizer.obs_rms).items() if key in keys}
    view.obs_rms = statistics.get(None, statistics)
    view.norm_obs = bool(statistics)
    return view
