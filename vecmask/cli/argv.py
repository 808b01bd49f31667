"""The words of a command line: how commands declare their flags, and how typer is made to read them.

The zoo's users rely on argparse's habits: a flag may be abbreviated, and may take several values.
"""

import re
from collections.abc import Callable, Collection, Sequence
from decimal import Decimal
from typing import Any

import typer
from typer.core import TyperCommand, TyperGroup, TyperOption

from vecmask.errors import ConfigError, Problem, did_you_mean, shown

FAILED, REFUSED = 1, 2
"""Exit codes."""

_FLAGS_OF_THE_ZOO = {
    "train": (
        "--help --algo --env --tensorboard-log --trained-agent --truncate-last-trajectory --n-timesteps "
        "--num-threads --log-interval --eval-freq --optimization-log-path --eval-episodes --n-eval-envs "
        "--save-freq --save-replay-buffer --log-folder --seed --vec-env --device --n-trials "
        "--max-total-trials --optimize-hyperparameters --no-optim-plots --n-jobs --sampler --pruner "
        "--n-startup-trials --n-evaluations --storage --study-name --trial-id --verbose --gym-packages "
        "--env-kwargs --eval-env-kwargs --hyperparams --conf-file --uuid --track --wandb-project-name "
        "--wandb-entity --wandb-group --progress --wandb-tags"
    ).split(),
    "enjoy": (
        "--help --env --folder --algo --n-timesteps --num-threads --n-envs --exp-id --verbose --no-render "
        "--deterministic --device --load-best --load-checkpoint --load-last-checkpoint --stochastic "
        "--norm-reward --seed --reward-log --gym-packages --env-kwargs --custom-objects --progress"
    ).split(),
}
"""An abbreviation that works in the zoo means the same here, even if it fits a flag of ours too."""


def panel(title: str) -> Callable[..., Any]:
    """Return a maker of options that `--help` shows together. One whose default is an int takes 1e5 too."""

    def option(default: object, text: str, *names: str, **settings: Any) -> Any:
        if type(default) is int:
            settings = WHOLE | settings
        return typer.Option(default, *names, help=text, rich_help_panel=title, **settings)

    return option


class Untyped(int):
    """A flag's default, where it matters that the user has not typed that same number."""


def _parse_int(text: str | int) -> int:
    if isinstance(text, Untyped):
        return text
    try:
        number = Decimal(text)
        if number.adjusted() < 19 and number == number.to_integral_value():
            return int(number)
    except ArithmeticError:
        pass
    raise typer.BadParameter(f"{text!r} is not a whole number. Write it as 100000, 100_000 or 1e5.")


def _parse_bool(text: str | bool) -> bool:
    return str(text).lower() not in ("false", "no", "0", "")


WHOLE: dict = {"parser": _parse_int, "metavar": "N"}
TRUTH: dict = {"parser": _parse_bool, "metavar": "BOOL"}
PAIRS: dict = {"metavar": "KEY:VALUE..."}


class Commands(TyperGroup):
    """`vecmask` itself."""

    def get_params(self, ctx: Any) -> list[Any]:
        return _plain_switches(super().get_params(ctx))


class ArgparseLike(TyperCommand):
    """A command that reads its words as argparse would."""

    def get_params(self, ctx: Any) -> list[Any]:
        return _plain_switches(super().get_params(ctx))

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        preferred = _FLAGS_OF_THE_ZOO.get(self.name or "", ())
        return super().parse_args(ctx, _spelled_out(args, self.get_params(ctx), preferred))


def _plain_switches(params: list[Any]) -> list[Any]:
    """A switch takes no value, so `--help` shows no type beside it."""
    for param in params:
        if getattr(param, "is_flag", False):
            param.metavar = ""
    return params


def _spelled_out(words: Sequence[str], params: Sequence[Any], preferred: Collection[str]) -> list[str]:
    """Return the words with each flag's whole name, repeated before each of its several values."""
    options = {name: param for param in params for name in param.opts if name.startswith("-")}
    takes_arguments = any(param.param_type_name == "argument" for param in params)
    result: list[str] = []
    problems: list[Problem] = []

    def place_arguments(arguments: list[str], where: str, fix: str) -> None:
        if takes_arguments:
            result.extend(arguments)
        elif arguments:
            what = f"{shown(arguments[0])} is one value too many."
            problems.append(Problem(where, what, fix, code="too-many-values"))

    leading, groups = _grouped(words)
    place_arguments(leading, "argv", "Put a flag before it, or remove it.")
    for word, following in groups:
        try:
            name, attached = _resolve(word, options, preferred)
        except ConfigError as error:
            problems += error.problems
            continue
        values = [*attached, *following]
        if options[name].is_flag:
            result.append(name)
            place_arguments(values, name, "Put a flag before it, or remove it.")
        elif not values:
            fix = f"If that starts with a dash, write {name}=VALUE."
            problems.append(Problem(name, "needs a value.", fix, code="missing-value"))
        elif options[name].multiple:
            for value in values:
                result += [name, value]
        else:
            result += [name, values[0]]
            place_arguments(values[1:], name, "Quote a value that has spaces in it.")
    if problems:
        raise ConfigError(*problems)
    return result


def _grouped(words: Sequence[str]) -> tuple[list[str], list[tuple[str, list[str]]]]:
    """Return the words before the first flag, and each flag with the words that follow it."""
    leading: list[str] = []
    groups: list[tuple[str, list[str]]] = []
    for word in words:
        if re.match(r"--?[^\W\d]", word) and " " not in word.partition("=")[0]:
            groups.append((word, []))
        elif groups:
            groups[-1][1].append(word)
        else:
            leading.append(word)
    return leading, groups


def _resolve(word: str, options: dict[str, TyperOption], preferred: Collection[str]) -> tuple[str, list[str]]:
    """Return the flag that a word stands for, and the value that is joined to it, if any."""
    prefix, equals, value = word.partition("=")
    attached = [value] if equals else []
    if prefix in options:
        return prefix, attached
    matches = [name for name in options if name.startswith(prefix)]
    matches = [name for name in matches if name in preferred] or matches
    if len({id(options[name]) for name in matches}) == 1:
        return matches[0], attached
    if matches:
        what = f"could be {' or '.join(matches)}."
        raise ConfigError(Problem(prefix, what, "Spell it out.", code="ambiguous-flag"))
    near = did_you_mean(prefix.replace("_", "-"), options)
    if word[:2] in options and not options[word[:2]].is_flag and not near:
        return word[:2], [word[2:]]  # As in -n1000.
    what = "is not a flag of this command."
    raise ConfigError(Problem(prefix, what, near or "See --help.", code="unknown-flag"))
