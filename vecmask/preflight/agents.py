"""Rules for the settings that only some kinds of env take, most of them PettingZoo's."""

from collections.abc import Iterator
from pathlib import Path

from vecmask.config.plan import EnvSource
from vecmask.config.run_config import RunConfig
from vecmask.envs.pettingzoo.spaces import unequal_choices
from vecmask.envs.rules import Rule
from vecmask.errors import Problem, did_you_mean
from vecmask.preflight.facts import EnvFacts


def settings_fit_the_api(config: RunConfig, source: EnvSource, facts: EnvFacts) -> Iterator[Problem]:
    for key in ("opponent", "eval_opponent"):
        if key in config.settings and not source.has_opponents:
            what = f"{key} is for turn-based games, and {config.env} is not one."
            yield Problem(config.where(key), what, "Remove it, or give the import path of an AEC env.")
    if (name := config.get("rank_kwarg")) and source.is_vectorised:
        what = f"rank_kwarg gives each env an index, and {config.env} is made as one whole batch."
        yield Problem(config.where("rank_kwarg"), what, "Remove it, or use --vec-env subproc.")
    elif name and (name in config.get("env_kwargs", {}) or name in (config.eval_env_kwargs or {})):
        what = f"rank_kwarg sets {name}, and so do the env's kwargs."
        yield Problem(config.where("rank_kwarg"), what, f"Take {name} out of the kwargs.")
    if config.get("agent_identity") and not source.is_multi_agent:
        yield Problem(config.where("agent_identity"), "agent_identity needs a PettingZoo env.", "Remove it.")
    if source.is_multi_agent and str(config.get("action_mask")).startswith("batch:"):
        what = "action_mask: a function of the batch cannot see the opponents' turns or the absent agents."
        fix = "Use fn:pkg.mod.name, which takes the env and the agent."
        yield Problem(config.where("action_mask"), what, fix)
    if source.is_multi_agent and config.algorithm.population:
        what = f"{config.algo} plays whole episodes alone, so it has no place for other agents."
        yield Problem("--algo", what, "Use ppo or ppo_mask.")
    if source.shares_policy and (config.get("monitor_kwargs") or config.uses_her):
        key = "monitor_kwargs" if config.get("monitor_kwargs") else "replay_buffer_class"
        what = f"{key} is about one agent's env, and this one has several."
        yield Problem(config.where(key), what, "Remove it.")


def opponents_exist(config: RunConfig, source: EnvSource, facts: EnvFacts) -> Iterator[Problem]:
    for key in ("opponent", "eval_opponent"):
        for name in config.get(key, ()):
            if name == "self" and key == "eval_opponent" and facts.is_cooperative is False:
                what = (
                    "eval_opponent: the players of this game compete, so a score against itself says nothing."
                )
                yield Problem(config.where(key), what, "Use random, a rule or a saved run.")
            elif rule := Rule.named(name, config.cwd):
                yield from rule.problems(config.where(key))
            elif name not in ("random", "self") and not Path(config.locate(name)).exists():
                otherwise = "Give random, self, a rule such as pkg.rules.greedy, or a run's folder or model."
                fix = did_you_mean(name, ("random", "self"), otherwise)
                yield Problem(config.where(key), f"{key}: {name} does not exist.", fix)


def unequal_actions_are_masked(config: RunConfig, source: EnvSource, facts: EnvFacts) -> Iterator[Problem]:
    if facts.agents and unequal_choices(facts.agents[1].values()) and not config.algorithm.masks:
        sizes = ", ".join(f"{agent} {space}" for agent, space in facts.agents[1].items())
        what = f"the agents have unequal actions ({sizes}), and {config.algo} cannot mask what one lacks."
        yield Problem("--algo", what, f"Use --algo {config.algorithm.masked_twin}.")


RULES_OF_PLAY = (settings_fit_the_api, opponents_exist)
RULES = (*RULES_OF_PLAY, unequal_actions_are_masked)
