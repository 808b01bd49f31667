"""The `key:value` words of `-params`, `--env-kwargs` and `--eval-env-kwargs`."""

import re
from collections.abc import Iterable

from vecmask.config.expressions import Unreadable, evaluate_text
from vecmask.config.references import Ref, Values
from vecmask.errors import Problem, shown
from vecmask.redaction import is_secret, without_passwords

_LOOKS_LIKE_CODE = re.compile(r"""^[\[{("']|^[\w.]+\(""")
_DATE = re.compile(r"\d{4}-\d\d?-\d\d?")
_COMMA_NUMBER = re.compile(r"-?\d{1,3}(,\d{3})+|-?0,\d+")


def read_pairs(words: Iterable[str], flag: str) -> tuple[Values, list[Problem]]:
    values: Values = {}
    problems = []
    for word in words:
        key, colon, text = (part.strip() for part in word.partition(":"))
        if not (key and colon and text) or "=" in key:
            meant = without_passwords(word).replace("=", ":", 1)
            fix = f"Write {meant}." if "=" in word else "Leave no space after the colon: n_envs:4."
            problems.append(Problem(flag, f"{shown(word)} is not key:value.", fix))
            continue
        try:
            value = read_value(text)
        except Unreadable as error:
            fix = "If it has spaces or brackets, quote the whole key:value for the shell."
            problems.append(Problem(flag, f"{key}: {shown(text)} cannot be read: {error}", fix))
            continue
        if key in values and repr(values[key]) != repr(value):
            what = f"{key} is given twice, as {shown(values[key])} and {shown(value)}."
            problems.append(Problem(flag, f"{key} is given twice." if is_secret(key) else what, "Keep one."))
        values[key] = value
    return values, problems


def read_value(text: str) -> object:
    """A Python value where the text spells one, and otherwise the text: `MlpPolicy` needs no quotes."""
    if _DATE.fullmatch(text):
        raise Unreadable(f"it could be a date or a subtraction; write \"'{text}'\" for the text")
    if _COMMA_NUMBER.fullmatch(text):
        raise Unreadable("a comma could join a number or split a list; write 1_000, 0.5 or [1, 2]")
    try:
        value = evaluate_text(text, bare_words=True)
    except Unreadable:
        if _LOOKS_LIKE_CODE.match(text):
            raise
        return text
    is_path = isinstance(value, Ref) and not text.startswith(("np.", "nn.", "th."))
    # To Python, `#` starts a comment and `a,b` is a tuple.
    is_prose = not _LOOKS_LIKE_CODE.match(text) and ("#" in text or re.match(r"[^\W\d]\w*,", text))
    return text if is_path or is_prose else value
