"""Preflight for PettingZoo's envs: their teams, and who may play."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from vecmask.config.algorithms import ALGORITHMS
from vecmask.config.declarations import Tag
from vecmask.config.plan import EnvSource
from vecmask.config.run_config import RunConfig, names_in
from vecmask.config.settings import PAST, RANDOM, SELF, keys_with
from vecmask.envs.lineup import matching
from vecmask.envs.players import Rule
from vecmask.envs.roster import roster_of, unequal_choices
from vecmask.errors import Problem, did_you_mean
from vecmask.preflight.findings import EnvFacts, Repair

FOUND = "--env"
"""The place of the teams that nobody has named."""


# Teams


def with_found_teams(config: RunConfig, facts: EnvFacts, has_one_policy: bool = False) -> Repair:
    """Put the agents in the teams that their names show, if their rewards, spaces or a setting need any.

    :param has_one_policy: the model, which exists already, plays them all
    """
    reason = _why_teams(config, facts)
    if config.params.teams or facts.agents is None or not reason:
        return None
    teams = _teams_by_name(list(facts.agents[0]))
    if len(teams) < 2 or _rivals_in_one_of(teams, facts):
        return None
    values: dict[str, Any] = {"teams": teams}
    fix = f"They play as teams: {_spelled(teams)}."
    if not facts.unlike_agents and (has_one_policy or not _can_have_a_policy_for_each(config)):
        values["shared_policy"] = True
        fix += " One policy plays them all."
    return config.with_values(values, FOUND), Problem("--env", reason, fix, code="teams-found")


def _why_teams(config: RunConfig, facts: EnvFacts) -> str:
    if facts.unlike_agents:
        return facts.unlike_agents.what
    if facts.rivals:
        return f"{_rivalry(facts.rivals[0])}, so a mean over all the agents says nothing."
    if any(isinstance(config.hyperparams.get(key), dict) for key in keys_with(Tag.NAMES_OPPONENTS)):
        return "the opponents go by team."
    return ""


def _teams_by_name(agents: Sequence[Any]) -> dict[str, list[str]]:
    """Return the agents by their names without the numbers at the end: adversary_0 is of adversary."""
    teams = defaultdict(list)
    for agent in map(str, agents):
        teams[_as_a_name(agent.rstrip("0123456789").rstrip("_- ") or "agent")].append(agent)
    return dict(teams)


def _as_a_name(text: str) -> str:
    return re.sub(r"[^\w-]", "_", text)


def _rivals_in_one_of(teams: Any, facts: EnvFacts) -> list[tuple[Any, Any]]:
    return [pair for pair in facts.rivals if any(len(matching(team, pair)) == 2 for team in teams.values())]


def _rivalry(pair: tuple[Any, Any]) -> str:
    return f"what {pair[0]} gains, {pair[1]} loses"


def _spelled(teams: dict[str, list[str]]) -> str:
    return "{" + ", ".join(f"{team}: [{', '.join(agents)}]" for team, agents in teams.items()) + "}"


def _can_have_a_policy_for_each(config: RunConfig) -> bool:
    return config.algorithm.plays_every_seat and config.learner != "stock"


def rivals_are_scored_apart(config: RunConfig, facts: EnvFacts) -> Iterator[Problem]:
    rivals = _rivals_in_one_of(config.params.teams or {"all": ["*"]}, facts)
    if not rivals or facts.agents is None:
        return
    # Each joins the first team in which it has no rival.
    sides: list[list[Any]] = []
    for agent in facts.agents[0]:
        open_sides = [side for side in sides if not any((other, agent) in facts.rivals for other in side)]
        if open_sides:
            open_sides[0].append(agent)
        else:
            sides.append([agent])
    teams = {_as_a_name(str(side[0])): list(map(str, side)) for side in sides}
    what = f"{_rivalry(rivals[0])}, so a mean over both says nothing."
    fix = f"Put them on different sides: teams: {_spelled(teams)}. For one policy, add shared_policy: true."
    yield Problem(config.where("teams") if config.params.teams else "--env", what, fix, code="needs-teams")


# Who plays


def why_not_live(config: RunConfig) -> str:
    """Return why the live policy cannot play every seat of a turn-based game, or nothing."""
    params = config.params
    if not _can_have_a_policy_for_each(config):
        return f"{config.learner_name} learns from one seat"
    if (params.frame_stack or 1) > 1:
        return "frame_stack would mix the seats' observations"
    if config.group_size:
        return "group_size scores one seat"
    if params.rollout_buffer_class or not all(wrapper.is_normalizer for wrapper in params.vec_env_wrapper):
        return "a buffer or a vec_env_wrapper of your own knows of one seat"
    return ""


def opponents_exist(config: RunConfig, source: EnvSource, facts: EnvFacts) -> Iterator[Problem]:
    for key in keys_with(Tag.NAMES_OPPONENTS):
        where = config.where(key)
        for name in names_in(config.hyperparams.get(key, ())):
            rule = Rule.named(name, config.cwd)
            if key == "eval_opponent" and (name == PAST or (name == SELF and facts.is_cooperative is False)):
                what = (
                    "eval_opponent: the players of this game compete, so a score against itself says nothing."
                )
                yield Problem(where, what, "Use random, a rule or a saved run.", code="scored-against-itself")
            elif rule:
                yield from rule.problems(where)
            elif name not in (RANDOM, SELF, PAST) and not Path(config.locate(name)).exists():
                otherwise = (
                    "Give random, self, past, a rule such as pkg.rules.greedy, or a run's folder or model."
                )
                fix = did_you_mean(name, (RANDOM, SELF, PAST), otherwise)
                yield Problem(where, f"{key}: {name} does not exist.", fix, code="no-such-player")


def opponents_have_seats(config: RunConfig, source: EnvSource, facts: EnvFacts) -> Iterator[Problem]:
    params = config.params

    def misplaced(key: str, what: str, fix: str) -> Problem:
        return Problem(config.where(key), what, fix, code="wrong-kind-of-env")

    if params.teams and not source.is_multi_agent:
        yield misplaced("teams", "teams needs a PettingZoo env.", "Remove it.")
    if params.shared_policy and not params.teams:
        what = "shared_policy is for teams."
        yield Problem(config.where("shared_policy"), what, "Name those, or remove it.", code="no-effect")
    if params.opening_moves and not source.has_opponents:
        what = f"opening_moves is for turn-based games, and {config.env} is not one."
        yield misplaced("opening_moves", what, "Remove it.")
    for key in keys_with(Tag.NAMES_OPPONENTS):
        given = config.hyperparams.get(key)
        if isinstance(given, dict):
            yield from _teams_exist(config, key)
        elif given and not source.has_opponents and not (params.teams and key == "eval_opponent"):
            what = f"{key} is for turn-based games, and {config.env} is not one."
            yield misplaced(
                key, what, f"Remove it. In a parallel env a team can have one: {key}: {{NAME: ...}}."
            )
    if source.shares_policy and isinstance(params.opponent, dict):
        for team, names in params.opponent.items():
            if PAST in names:
                what = f"{team} cannot be played by past, which is for turn-based games."
                yield misplaced("opponent", what, "Give it self, random, rules or runs.")


def _teams_exist(config: RunConfig, key: str) -> Iterator[Problem]:
    teams = config.params.teams
    for team in config.hyperparams[key]:
        if team not in teams:
            otherwise = f"The teams are {', '.join(teams)}." if teams else "Name it in teams."
            what = f"{key}: {team} is not a team."
            yield Problem(config.where(key), what, did_you_mean(team, teams, otherwise), code="bad-teams")


def learner_takes_the_teams(config: RunConfig, source: EnvSource, facts: EnvFacts) -> Iterator[Problem]:
    where = config.where("teams")
    if config.objective.measure in set(config.params.teams) - set(config.learning_teams):
        what = f"objective: {config.objective.measure} is a fixed player's team."
        yield Problem(config.where("objective"), what, "Name one that learns.", code="bad-teams")
    if not config.has_a_policy_for_each_team:
        return
    otherwise = "set shared_policy: true, or give all teams but one an opponent."
    if not _can_have_a_policy_for_each(config):
        able = " or ".join(name for name, row in ALGORITHMS.items() if row.plays_every_seat)
        what = f"{config.learner_name} cannot train a policy for each team."
        yield Problem(where, what, f"Use our learner for {able}, {otherwise}", code="needs-our-learner")
    for key in ("imitate", "group_size", "rollout_buffer_class"):
        if config.hyperparams.get(key):
            what = f"{key} is for one policy, and each team has its own."
            yield Problem(config.where(key), what, f"Remove it, {otherwise}", code="conflict")


def unequal_actions_are_masked(config: RunConfig, source: EnvSource, facts: EnvFacts) -> Iterator[Problem]:
    if not facts.agents or config.algorithm.masks:
        return
    roster = roster_of(*facts.agents)
    for sharing in getattr(roster, "by_team", {None: roster}).values():
        if unequal_choices(sharing.action_spaces.values()):
            sizes = ", ".join(f"{agent} {space}" for agent, space in sharing.action_spaces.items())
            what = f"the agents have unequal actions ({sizes}), and {config.algo} cannot mask what one lacks."
            yield Problem(
                "--algo", what, f"Use --algo {config.algorithm.masked_twin}.", code="unequal-actions"
            )


RULES_OF_PLAY = (opponents_have_seats, opponents_exist)
"""These hold for a saved run too."""
RULES = (*RULES_OF_PLAY, learner_takes_the_teams, unequal_actions_are_masked)
