"""Get a YAML file's text, however it was saved, and explain a syntax error in its author's terms."""

import json
import re
from pathlib import Path

import yaml

from vecmask.config.limits import MAX_DEPTH, MAX_FILE_BYTES, STORED_MARK
from vecmask.errors import ConfigError, Problem

_KEY_WITHOUT_SPACE = re.compile(r"^( +[a-z_]+:)(?=[^\s/\\])", re.MULTILINE)
_LIKELY_CAUSES = (
    (r"^```", "Remove the Markdown fence around the YAML."),
    (r"^ *\t", "Indent with spaces: YAML does not allow tabs."),
    (r"\t", "Replace the tab with a space."),
    (r"^\s*[\w-]+:[^\s]", "Put a space after the colon."),
    (r"^\s*\w+ *=", "Write `key: value`, not `key = value`."),
    (r"\"[^\"]*\\", "In double quotes a backslash is an escape. Use single quotes or forward slashes."),
    (r"^[^#\"']*\w: [^#\"'{\[]*: ", "Quote a value that has a colon and a space in it."),
)
_LOOK_ALIKES = {
    "\u00a0\u2007\u202f\u3000": "a no-break or wide space. Retype it as a plain space",
    "\u200b\u200c\u200d\u2060\ufeff": "an invisible character. Retype the line",
    "\u2018\u2019\u201c\u201d": "a curly quote. Retype it as ' or \"",
    "\u2013\u2014\u2212": "a long dash. Retype it as -",
    "\uff1a": "a full-width colon. Retype it as :",
}


def read_text(path: Path, stored: bool = False) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
            if stored := stored or STORED_MARK.strip().encode() in data:
                data += file.read()
    except OSError as error:
        what = f"cannot be read: {error.strerror}."
        raise ConfigError(Problem(str(path), what, "Check the path.")) from None
    if len(data) > MAX_FILE_BYTES and not stored:
        what = f"is larger than the limit of {MAX_FILE_BYTES // 1024} KiB for a config."
        raise ConfigError(Problem(str(path), what, "Keep data in a file of its own, and pass its path."))
    encoding = json.detect_encoding(data)
    text = re.sub(r"\r\n?", "\n", data.decode(encoding, errors="replace")).rstrip("\x1a\0")
    # A comment in an old code page harms nothing. A value in one could be any of several letters.
    for number, line in enumerate(text.split("\n"), start=1):
        if "\ufffd" in _without_comment(line):
            what = f"is not valid {encoding.removesuffix('-sig').upper()} text."
            raise ConfigError(Problem(f"{path}:{number}", what, "Save the file as UTF-8."))
    return text


def with_spaces_after_keys(text: str) -> str:
    """`policy:MlpPolicy`, as the command line spells it, made into YAML."""
    return _KEY_WITHOUT_SPACE.sub(r"\1 ", text)


def look_alike_in(text: str) -> str:
    """A sentence about a character that a word processor or a web page put in the place of a plain one."""
    for characters, advice in _LOOK_ALIKES.items():
        if found := next((character for character in text if character in characters), None):
            return f"It has U+{ord(found):04X}, {advice}."
    return ""


def too_deep(where: str, limit: int = MAX_DEPTH) -> Problem:
    return Problem(where, f"is nested deeper than the limit of {limit}.", "Flatten it.")


def syntax_problem(error: yaml.YAMLError, text: str, name: str) -> Problem:
    if not isinstance(error, yaml.MarkedYAMLError):
        number = text.encode().count(b"\n", 0, getattr(error, "position", 0))
        fix = "Remove it, or save the file as UTF-8."
        return Problem(f"{name}:{number + 1}", "has a control character.", fix)
    marks = [mark.line for mark in (error.problem_mark, error.context_mark) if mark is not None] or [0]
    what = f"is not valid YAML: {error.problem or error.context}."
    before = text[: error.problem_mark.index if error.problem_mark else 0]
    # libyaml looks ahead, and so may meet its own limit on open brackets before the loader meets ours.
    if sum(map(before.count, "[{")) - sum(map(before.count, "]}")) > MAX_DEPTH:
        return too_deep(f"{name}:{marks[0] + 1}")
    lines = text.split("\n")
    for number in (*marks, max(marks[0] - 1, 0)):
        line = _without_comment(lines[min(number, len(lines) - 1)])
        causes = (fix for pattern, fix in _LIKELY_CAUSES if re.search(pattern, line))
        if fix := look_alike_in(line) or next(causes, ""):
            return Problem(f"{name}:{number + 1}", what, fix)
    # PyYAML says which construct was left open only in words.
    if error.context and re.search("flow|quoted", error.context):
        return Problem(f"{name}:{marks[-1] + 1}", what, "Close the bracket or the quote that opens here.")
    return Problem(f"{name}:{marks[0] + 1}", what, "Check the indentation, and the colon after each key.")


def _without_comment(line: str) -> str:
    return re.split(r"(?:^|\s)#", line, maxsplit=1)[0]
