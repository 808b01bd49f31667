"""Tell several configs apart by the settings in which they differ."""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence

from vecmask.config.references import as_json
from vecmask.redaction import without_passwords

UNSET = "default"
"""Stands for the value of a setting that another config has, and this one has not."""

_LONGEST_VALUE = 32
_COMPONENT_LISTS = ("env_wrapper", "vec_env_wrapper", "callback")
_MODULE = re.compile(r"(?<![\w./\\-])(?:<?[A-Za-z_]\w*>?[.:])+(?=[A-Z]\w*[a-zA-Z](?![\w./\\-]))")
_FINGERPRINTED = re.compile(r"<(?:function )?\S*?<?(\w+)>?(?: object)? (#\w{4})\w{4}>")


def differences(configs: Sequence[Mapping[str, object]]) -> list[dict[str, str]]:
    """For each config, the text of its value at each path where they are not all the same.

    A nested key goes by its path, as in `env_kwargs.size`. The text is empty where the config has no value.
    """
    flat = [flattened(config) for config in configs]
    paths = sorted({path for own in flat for path in own})
    varied = [path for path in paths if any(own.get(path) != flat[0].get(path) for own in flat)]
    return [{path: own.get(path, "") for path in varied} for own in flat]


def labels(configs: Sequence[Mapping[str, object]]) -> list[str]:
    """For each config, a text such as `gamma 0.9, env_kwargs.size 10`. Empty if they are all the same."""
    return [
        ", ".join(f"{path} {text or UNSET}" for path, text in own.items())
        for own in shortened(differences(configs))
    ]


def brief_labels(configs: Sequence[Mapping[str, object]], longest: int) -> list[str]:
    """As `labels`, less the unset values. Long ones keep a few paths that tell all apart."""
    found = shortened(differences(configs))

    def spelled(paths: Sequence[str]) -> list[str]:
        return [", ".join(f"{path} {own[path]}" for path in sorted(paths) if own[path]) for own in found]

    def told_apart(paths: Sequence[str]) -> int:
        return len({tuple(own[path] for path in paths) for own in found})

    paths, kept = list(found[0]), list[str]()
    if max(map(len, whole := spelled(paths))) <= longest:
        return whole
    while told_apart(kept) < told_apart(paths):
        # Of two that do as well, one that every config has, and then the shorter.
        kept.append(
            max(paths, key=lambda one: (told_apart([*kept, one]), all(own[one] for own in found), -len(one)))
        )
    return [
        short if short == full else full if len(full) <= longest else f"{short}, ...".removeprefix(", ")
        for short, full in zip(spelled(kept), whole, strict=True)
    ]


def shortened(found: Sequence[Mapping[str, str]]) -> list[dict[str, str]]:
    """The result of `differences`, with values that fit a label. Those that differ still do."""
    short = {path: _short_forms({own[path] for own in found}) for path in (found[0] if found else ())}
    return [{path: short[path][text] for path, text in own.items()} for own in found]


def _short_forms(texts: set[str]) -> dict[str, str]:
    """Classes lose their modules, and a lambda is `lambda #3fa9`. What is still long is cut, with a hash."""
    forms = {text: _MODULE.sub("", _FINGERPRINTED.sub(r"\1 \2", text)) for text in texts}
    if len(set(forms.values())) < len(texts):
        forms = {text: text for text in texts}
    for text, form in forms.items():
        if len(form) > _LONGEST_VALUE:
            digest = hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:4]
            kept = _LONGEST_VALUE // 2 - 4
            forms[text] = f"{form[:kept]}...{form[-kept:]}#{digest}"
    return forms


def flattened(config: Mapping[str, object]) -> dict[str, str]:
    """The text of each value, by its path."""
    return {path: spell(value) for path, value in leaves(without_passwords(as_json(config)))}


def leaves(values: Mapping[str, object], prefix: str = "") -> Iterator[tuple[str, object]]:
    """Each value of settings that are JSON data, with its path."""
    for key, value in values.items():
        # No kwargs are as good as none, but an empty `normalize` is on.
        if isinstance(value, dict) and (value or key.endswith("_kwargs")):
            yield from leaves(value, f"{prefix}{key}.")
        elif not prefix and key in _COMPONENT_LISTS and value:
            yield from _components(key, value if isinstance(value, list) else [value])
        elif prefix or value is not None:
            yield prefix + key, value


def _components(key: str, parts: list[object]) -> Iterator[tuple[str, object]]:
    """The wrappers' names, and then each argument under its wrapper's: `env_wrapper.Noisy.scale`."""
    pairs = [
        pair for part in parts for pair in (part.items() if isinstance(part, dict) else [(str(part), None)])
    ]
    yield key, [target for target, _ in pairs]
    names = [re.split("[.:]", target)[-1] for target, _ in pairs]
    for index, (name, (_, kwargs)) in enumerate(zip(names, pairs, strict=True)):
        if kwargs:
            yield from leaves({name if names.count(name) == 1 else str(index): kwargs}, f"{key}.")


def spell(value: object) -> str:
    """JSON data as text, the same for 1e5 and 100000."""
    if isinstance(value, list):
        return f"[{', '.join(map(spell, value))}]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {spell(value[key])}" for key in sorted(value)) + "}"
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e16:
        return str(int(value))
    return value if isinstance(value, str) and value else json.dumps(value)
