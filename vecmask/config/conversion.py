"""Check an entry against an algorithm: convert each value to its setting's type, and name every mistake."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from vecmask.config.algorithms import ALGORITHMS, Algorithm
from vecmask.config.flags import spellings
from vecmask.config.policies import argument_types
from vecmask.config.references import Values, leaves
from vecmask.config.settings import MONITOR_TYPES, NORMALIZE_TYPES, POLICY_TYPES, types_for
from vecmask.config.value_types import InvalidValue, ValueType
from vecmask.config.yaml_files import Opaque, look_alike_in
from vecmask.errors import Problem, did_you_mean, shown

_TAKEN_FOR_SETTINGS = ("seed", "device", "verbose", "tensorboard_log", "eval_freq", "n_eval_envs")
"""The flags that users often put into an entry."""


@dataclass(frozen=True)
class Written:
    """A setting's value as the user wrote it, and its place: `my.yml:7` or `-params`.

    :param overridden: what the entry has, if a flag has replaced it
    """

    value: Any
    where: str
    overridden: "Written | None" = None


def read_settings(
    settings: Mapping[str, Written], algorithm: Algorithm | None
) -> tuple[Values, list[Problem]]:
    """Return the valid values, converted, and a problem for each of the others.

    :param algorithm: None lets the keys of any algorithm pass
    """
    values: Values = {}
    problems: list[Problem] = []
    types = types_for(algorithm)
    for key, written in settings.items():
        if key in types:
            problems += _convert_into(values, key, written, types[key])
        else:
            what = f"{key} is not a parameter of {algorithm.name if algorithm else 'any algorithm'}."
            fix = _fix_for_unknown(key, types, algorithm)
            problems.append(Problem(written.where, what, fix, code="unknown-setting"))

    nested_types = {
        "policy_kwargs": _policy_types(values, algorithm),
        "normalize": NORMALIZE_TYPES,
        "monitor_kwargs": MONITOR_TYPES,
    }
    for key, inner_types in nested_types.items():
        if inner_types is not None and isinstance(values.get(key), dict):
            values[key], mistakes = _read_nested(key, values[key], settings[key].where, inner_types)
            problems += mistakes
    return values, problems


def _read_nested(
    key: str, given: Values, where: str, types: Mapping[str, ValueType]
) -> tuple[Values, list[Problem]]:
    """Return the valid values of a setting that is a mapping, and a problem for each of the others."""
    values: Values = {}
    problems: list[Problem] = []
    for name, value in given.items():
        if name in types:
            problems += _convert_into(values, name, Written(value, where), types[name], f"{key}.")
        else:
            fix = did_you_mean(name, types, f"It takes {', '.join(types)}.")
            problems.append(Problem(where, f"{name} is not a key of {key}.", fix, code="unknown-setting"))
    return values, problems


def _policy_types(values: Values, algorithm: Algorithm | None) -> dict[str, ValueType] | None:
    """Return the types of `policy_kwargs`, or None where only the policy's own constructor can tell."""
    if not values.get("policy_kwargs"):
        return None
    policy = values.get("policy", "")
    stated = argument_types(policy, values["policy_kwargs"])
    if stated is not None:
        return stated
    if algorithm is not None and isinstance(policy, str):
        return {name: POLICY_TYPES[name] for name in algorithm.policy_parameters.split()}
    return None


def _convert_into(
    values: Values, key: str, written: Written, value_type: ValueType, prefix: str = ""
) -> Iterator[Problem]:
    """Put the converted value into `values`, or else yield why it cannot be."""
    for leaf in leaves(written.value):
        if isinstance(leaf, Opaque):
            what = f"{prefix}{key} has the tag {leaf!r}, and YAML is not allowed to run code."
            yield Problem(
                written.where, what, "Write plain values, or use a .py config.", code="code-in-yaml"
            )
            return
    try:
        values[key] = value_type.convert(written.value)
    except InvalidValue as error:
        what = f"{prefix}{key}: {shown(written.value)} is not {value_type.expected}."
        fix = look_alike_in(str(written.value)) or str(error) or "Change it, or leave it out for the default."
        yield Problem(written.where, what, fix, code="invalid-value")


def _fix_for_unknown(key: str, known: Mapping[str, ValueType], algorithm: Algorithm | None) -> str:
    if key in _TAKEN_FOR_SETTINGS:
        return f"Use the flag {spellings(key)[0]}."
    if algorithm and key in algorithm.policy_parameters.split():
        return f'Put it in policy_kwargs: "dict({key}=...)".'
    owners = [name for name, other in ALGORITHMS.items() if key in types_for(other)]
    if owners:
        return f"Remove it: it belongs to {', '.join(owners)}."
    return look_alike_in(key) or did_you_mean(key, known, "Remove it. An env's arguments go in env_kwargs.")
