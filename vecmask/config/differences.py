"""Tell several configs apart by the settings in which they differ."""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence

from vecmask.config.declarations import Tag
from vecmask.config.references import as_json
from vecmask.config.settings import keys_with
from vecmask.redaction import without_passwords

UNSET = "default"
"""Stands for the value of a setting that another config has, and this one has not."""

_LONGEST_VALUE = 32
_COMPONENT_LISTS = (*keys_with(Tag.WRAPS), "callback")
_MODULE = re.compile(r"(?<![\w./\\-])(?:<?[A-Za-z_]\w*>?[.:])+(?=[A-Z]\w*[a-zA-Z](?![\w./\\-]))")
_FINGERPRINTED = re.compile(r"<(?:function )?\S*?<?(\w+)>?(?: object)? (#\w{4})\w{4}>")


def differences(configs: Sequence[Mapping[str, object]]) -> list[dict[str, str]]:
    """Return for each config the text of its value at each path where they are not all the same.

    A nested key goes by its path, as in `env_kwargs.size`. The text is empty where the config has no value.
    """
    rows = [flattened(config) for config in configs]
    paths = sorted({path for row in rows for path in row})
    varied = [path for path in paths if len({row.get(path) for row in rows}) > 1]
    return [{path: row.get(path, "") for path in varied} for row in rows]


def labels(configs: Sequence[Mapping[str, object]]) -> list[str]:
    """Return for each config a text such as `gamma 0.9, env_kwargs.size 10`, empty if all are the same."""
    return [
        ", ".join(f"{path} {text or UNSET}" for path, text in row.items())
        for row in shortened(differences(configs))
    ]


def brief_labels(configs: Sequence[Mapping[str, object]], longest: int) -> list[str]:
    """Return `labels` without the unset values. Long ones keep only a few paths that tell all apart."""
    rows = shortened(differences(configs))
    paths = list(rows[0])

    def spelled(chosen: Sequence[str]) -> list[str]:
        return [", ".join(f"{path} {row[path]}" for path in sorted(chosen) if row[path]) for row in rows]

    def told_apart(chosen: Sequence[str]) -> int:
        return len({tuple(row[path] for path in chosen) for row in rows})

    def worth(path: str) -> tuple[int, bool, int]:
        """Of two paths that do as well, one that every config has is better, and then the shorter."""
        return told_apart([*kept, path]), all(row[path] for row in rows), -len(path)

    whole = spelled(paths)
    if max(map(len, whole)) <= longest:
        return whole
    kept: list[str] = []
    while told_apart(kept) < told_apart(paths):
        kept.append(max(paths, key=worth))
    brief = []
    for short, full in zip(spelled(kept), whole, strict=True):
        if short == full or len(full) <= longest:
            brief.append(full)
        else:
            brief.append(f"{short}, ...".removeprefix(", "))
    return brief


def shortened(rows: Sequence[Mapping[str, str]]) -> list[dict[str, str]]:
    """Return the result of `differences` with values that fit a label. Values that differ still do."""
    if not rows:
        return []
    short = {path: _short_forms({row[path] for row in rows}) for path in rows[0]}
    return [{path: short[path][text] for path, text in row.items()} for row in rows]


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
    """Return the text of each value, by its path."""
    return {path: _text_of(value) for path, value in values_by_path(without_passwords(as_json(config)))}


def values_by_path(values: Mapping[str, object], prefix: str = "") -> Iterator[tuple[str, object]]:
    """Yield each value of settings that are JSON data, with its path."""
    for key, value in values.items():
        # No kwargs are as good as none, but an empty `normalize` is on.
        if isinstance(value, dict) and (value or key.endswith("_kwargs")):
            yield from values_by_path(value, f"{prefix}{key}.")
        elif not prefix and key in _COMPONENT_LISTS and value:
            yield from _components(key, value)
        elif prefix or value is not None:
            yield prefix + key, value


def _components(key: str, value: object) -> Iterator[tuple[str, object]]:
    """Yield the wrappers' names, and then each argument under its wrapper's: `env_wrapper.Noisy.scale`."""
    parts = value if isinstance(value, list) else [value]
    pairs: list[tuple[str, object]] = []
    for part in parts:
        if isinstance(part, dict):
            pairs += part.items()
        else:
            pairs.append((str(part), None))
    yield key, [target for target, _ in pairs]
    names = [re.split("[.:]", target)[-1] for target, _ in pairs]
    for index, (name, (_, kwargs)) in enumerate(zip(names, pairs, strict=True)):
        if names.count(name) > 1:
            name = str(index)
        if kwargs:
            yield from values_by_path({name: kwargs}, f"{key}.")


def _text_of(value: object) -> str:
    """Return JSON data as text, the same for 1e5 and 100000."""
    if isinstance(value, list):
        return f"[{', '.join(map(_text_of, value))}]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {_text_of(value[key])}" for key in sorted(value)) + "}"
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e16:
        return str(int(value))
    if isinstance(value, str) and value:
        return value
    return json.dumps(value)
