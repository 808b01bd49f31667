"""Hold `metrics` and the objective to the last infos of the episodes that the probe played."""

import math
from collections.abc import Iterator

from vecmask.backends.base import StepBatch
from vecmask.config.entries import is_shipped
from vecmask.config.run_config import REWARD, RunConfig
from vecmask.envs.info_keys import FINAL_FRAME, GAME_RESULT, NO_TRANSITION, TRUNCATED
from vecmask.envs.metrics import as_number
from vecmask.errors import Problem, counted, did_you_mean
from vecmask.masks.discovery import KNOWN_NAMES
from vecmask.preflight.facts import Ending, EnvFacts

_OURS = ("episode", FINAL_FRAME, GAME_RESULT, NO_TRANSITION)
_NO_MEASURES = (REWARD, "is_success", TRUNCATED, "elapsed_step", "prob", *KNOWN_NAMES)
"""What is reported anyway, and the bookkeeping of Gymnasium and EnvPool."""

_MOST_SUGGESTED, _MOST_LISTED = 4, 12


def endings_in(batch: StepBatch) -> Iterator[Ending]:
    """As in an evaluation, a lost life is no end, and the first agent's info stands for a parallel env's."""
    for slot in batch.final_obs:
        if "episode" in (info := batch.infos[slot]):
            own = {key: _described(info[key]) for key in info if isinstance(key, str) and key not in _OURS}
            yield Ending(own, bool(batch.terminated[slot]), int(info["episode"]["l"]))


def _described(value: object) -> float | str:
    """None and NaN are how an env says that this episode has no such number."""
    number = as_number(value)
    if not math.isnan(number) or value is None or str(value) == "nan":
        return number
    shape = getattr(value, "shape", ())
    return f"an array of shape {tuple(shape)}" if shape else f"a {type(value).__name__}"


def times_given(name: str, facts: EnvFacts) -> int:
    values = (ending.info.get(name) for ending in facts.endings)
    return sum(isinstance(value, float) and not math.isnan(value) for value in values)


def _keys(facts: EnvFacts) -> list[str]:
    return list(dict.fromkeys(key for ending in facts.endings for key in ending.info))


def _problem(config: RunConfig, name: str, what: str, fix: str) -> Problem:
    key = "objective" if name == config.objective.measure else "metrics"
    return Problem(config.where(key), f"{key}: {what}", fix)


def _can_be_checked(config: RunConfig) -> bool:
    """The probe plays below `vec_env_wrapper`, which may write to the infos."""
    return all(wrapper.is_normalizer for wrapper in config.get("vec_env_wrapper", ()))


def _refusal(config: RunConfig, facts: EnvFacts, name: str) -> Problem | None:
    if not facts.endings or times_given(name, facts) or not _can_be_checked(config):
        return None
    keys, count = _keys(facts), len(facts.endings)
    more = ", ..." if len(keys) > _MOST_LISTED else ""
    found = f"It has {', '.join(keys[:_MOST_LISTED]) or 'no keys'}{more}."
    if name in keys:
        held = next((held for one in facts.endings if isinstance(held := one.info.get(name), str)), None)
        what = f"the last info has {held} under {name!r}, not a number. {found}"
        return _problem(config, name, what, "Put one number there.") if held else None
    near = did_you_mean(name, [REWARD, *(key for key in keys if key not in config.metrics)])
    if len(words := name.replace(",", " ").split()) > 1 and set(words) <= set(keys):
        near = f"Write them as a list: [{', '.join(words)}]"
    if not near and not any(ending.terminated for ending in facts.endings):
        return None  # Random play may never get to the kind of end that has it.
    whose = "the first agent's" if config.slots_per_env > 1 else "the"
    what = f"{name!r} is not in {whose} last info, in {counted(count, 'episode')} of random play. {found}"
    return _problem(config, name, what, near or "Put it there, as NaN where an episode has no such number.")


def metrics_are_numbers(config: RunConfig, facts: EnvFacts) -> Iterator[Problem]:
    return filter(None, (_refusal(config, facts, name) for name in config.metrics))


def metrics_are_given(config: RunConfig, facts: EnvFacts) -> Iterator[Problem]:
    """A metric may come with some episodes only. The objective must come with all."""
    count = len(facts.endings)
    for name in config.metrics if count and _can_be_checked(config) else ():
        given, ranks = times_given(name, facts), name == config.objective.measure
        if given < (count if ranks else 1) and not _refusal(config, facts, name):
            share = f"{count - given} of {counted(count, 'episode')}"
            what = f"{share} of random play ended with no number under {name!r}."
            if ranks:
                what += " An evaluation with such an episode has no score."
            yield _problem(
                config, name, what, "Put it in the last info of every episode, a truncated one too."
            )


def notes(config: RunConfig, facts: EnvFacts) -> Iterator[str]:
    unseen = ", ".join(name for name in config.metrics if not times_given(name, facts))
    if unseen and not facts.endings:
        yield f"No episode ended in the probe, so these metrics are unchecked: {unseen}."
    elif unseen and not _can_be_checked(config):
        yield f"These metrics are unchecked, since they must come from vec_env_wrapper: {unseen}."
    entry = config.entry or ""
    is_tuned_by_us = is_shipped(entry) and not entry.endswith("default")
    if not config.metrics and "metrics" not in config.settings and not is_tuned_by_us:
        own = [key for key in _keys(facts) if key not in _NO_MEASURES and times_given(key, facts)]
        if listed := ", ".join(own[:_MOST_SUGGESTED]):
            yield f"The last info has numbers. To report them, set metrics: [{listed}]"


RULES = (metrics_are_numbers,)
WARNINGS = (metrics_are_given,)
