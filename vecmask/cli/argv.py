"""argparse's habits, which the zoo's users rely on, rewritten into what typer takes."""

import re
from collections.abc import Sequence
from typing import Any

from typer.core import TyperCommand, TyperGroup, TyperOption

from vecmask.errors import ConfigError, Problem, did_you_mean, shown

# An abbreviation that fits several flags keeps meaning the oldest. The zoo's come before all of these.
_NEWER_FLAGS = (
    "n-workers learner dry-run strict json resume step-timeout max-restarts checkpoint-seconds n-episodes "
    "seeds executor ray-address confirm video opponent rollouts",
    "name grid exp-id gpus-per-job",
    "accept-changes",
)
_AGES = {f"--{name}": age for age, names in enumerate(_NEWER_FLAGS, 1) for name in names.split()}


def _plain_switches(params: list[Any]) -> list[Any]:
    """A switch takes no value, so `--help` shows no type beside it."""
    for param in params:
        if getattr(param, "is_flag", False):
            param.metavar = ""
    return params


class Commands(TyperGroup):
    def get_params(self, ctx: Any) -> list[Any]:
        return _plain_switches(super().get_params(ctx))


class ArgparseLike(TyperCommand):
    def get_params(self, ctx: Any) -> list[Any]:
        return _plain_switches(super().get_params(ctx))

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        return super().parse_args(ctx, rewrite(args, self.get_params(ctx)))


def rewrite(words: Sequence[str], params: Sequence[Any]) -> list[str]:
    """Spell out abbreviations, and repeat a flag before each of its several values."""
    options = {name: param for param in params for name in param.opts if name.startswith("-")}
    takes_arguments = any(param.param_type_name == "argument" for param in params)
    result, problems = [], []
    for word, values in _grouped(words):
        name, attached, problem = _resolve(word, options) if word else ("", [], None)
        if problem:
            problems.append(problem)
            continue
        values = [*attached, *values]
        option = options.get(name)
        count = 0 if option is None or option.is_flag else len(values) if option.multiple else 1
        if option is not None and option.is_flag:
            result.append(name)
        elif option is not None and not values:
            fix = f"If that starts with a dash, write {name}=VALUE."
            problems.append(Problem(name, "needs a value.", fix))
        result += [part for value in values[:count] for part in (name, value)]
        if takes_arguments:
            result += values[count:]
        elif values[count:]:
            fix = "Quote a value that has spaces in it." if count else "Put a flag before it, or remove it."
            problems.append(Problem(name or "argv", f"{shown(values[count])} is one value too many.", fix))
    if problems:
        raise ConfigError(*problems)
    return result


def _grouped(words: Sequence[str]) -> list[tuple[str, list[str]]]:
    groups: list[tuple[str, list[str]]] = [("", [])]
    for word in words:
        if re.match(r"--?[^\W\d]", word) and " " not in word.partition("=")[0]:
            groups.append((word, []))
        else:
            groups[-1][1].append(word)
    return groups


def _resolve(word: str, options: dict[str, TyperOption]) -> tuple[str, list[str], Problem | None]:
    """The flag that a word stands for, and the value that is joined to it."""
    prefix, equals, value = word.partition("=")
    attached = [value] if equals else []
    if prefix in options:
        return prefix, attached, None
    matches = [name for name in options if name.startswith(prefix)]
    oldest = min((_AGES.get(name, 0) for name in matches), default=0)
    matches = [name for name in matches if _AGES.get(name, 0) == oldest]
    if len({id(options[name]) for name in matches}) == 1:
        return matches[0], attached, None
    if matches:
        return "", [], Problem(prefix, f"could be {' or '.join(matches)}.", "Spell it out.")
    near = did_you_mean(prefix.replace("_", "-"), options)
    if word[:2] in options and not options[word[:2]].is_flag and not near:
        return word[:2], [word[2:]], None
    return "", [], Problem(prefix, "is not a flag of this command.", near or "See --help.")
