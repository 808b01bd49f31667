"""Read and write YAML: safely, within limits, and keeping the line of every key.

A file reads the same however it was saved, and a syntax error is explained in its author's terms.
"""

import json
import re
from collections import OrderedDict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from yaml.composer import Composer
from yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from vecmask.config.expressions import MAX_DEPTH, MAX_VALUES
from vecmask.config.fingerprints import stable_repr
from vecmask.config.references import Ref
from vecmask.errors import ConfigError, Problem, one_line

MAX_FILE_BYTES = 256 * 1024
MAX_STORED_DEPTH = 96
"""For a file that vecmask or the zoo wrote. Such a file may have any size, as a `.py` config's values may."""
STORED_MARK = "# Written by vecmask, so the limits on a config's size do not apply.\n"

_TAG = "tag:yaml.org,2002:"
# YAML 1.1, which PyYAML follows, reads `3e-4` as text.
_EXPONENT = (f"{_TAG}float", re.compile(r"^[-+]?(\d[\d_]*\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+0123456789."))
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


class LocatedDict(dict):
    """A mapping with the line of each key, and the problems that were found at its keys."""

    def __init__(self) -> None:
        super().__init__()
        self.lines: dict[object, int] = {}
        self.problems: list[tuple[object, Problem]] = []


@dataclass(eq=False)
class Opaque:
    """A Python object in a file that the zoo wrote. Rebuilding it would run code."""

    tag: str

    def __repr__(self) -> str:
        return f"!!{self.tag}"


def load_file(path: Path, name: str | None = None, stored: bool = False) -> Any:
    """Return the file's data, with `LocatedDict` for each mapping.

    :param name: what messages call the file
    :param stored: a program wrote it, so it may have any size, and has no typing slips to forgive
    """
    text = _read_text(path, stored)
    name = name or str(path)
    stored = stored or STORED_MARK in text
    try:
        data = _parse(text, name, stored)
        if stored or not (isinstance(data, dict) and any(isinstance(entry, str) for entry in data.values())):
            return data
    except yaml.YAMLError:
        pass
    if not stored:  # The slip may be `policy:MlpPolicy`, as the command line spells it.
        text = _KEY_WITHOUT_SPACE.sub(r"\1 ", text)
    try:
        return _parse(text, name, stored)
    except yaml.YAMLError as error:
        raise ConfigError(_syntax_problem(error, text, name)) from None


def _read_text(path: Path, stored: bool = False) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
            stored = stored or STORED_MARK.strip().encode() in data
            if stored:
                data += file.read()
    except OSError as error:
        what = f"cannot be read: {error.strerror}."
        raise ConfigError(Problem(str(path), what, "Check the path.", code="unreadable-file")) from None
    if len(data) > MAX_FILE_BYTES and not stored:
        what = f"is larger than the limit of {MAX_FILE_BYTES // 1024} KiB for a config."
        fix = "Keep data in a file of its own, and pass its path."
        raise ConfigError(Problem(str(path), what, fix, code="too-large"))
    encoding = json.detect_encoding(data)
    text = re.sub(r"\r\n?", "\n", data.decode(encoding, errors="replace")).rstrip("\x1a\0")
    # A comment in an old code page harms nothing. A value in one could be any of several letters.
    for number, line in enumerate(text.split("\n"), start=1):
        if "\ufffd" in _without_comment(line):
            what = f"is not valid {encoding.removesuffix('-sig').upper()} text."
            fix = "Save the file as UTF-8."
            raise ConfigError(Problem(f"{path}:{number}", what, fix, code="wrong-encoding"))
    return text


def _parse(text: str, name: str, stored: bool) -> Any:
    loader = _Loader(text, name, stored)
    if not loader.check_node():
        return None
    node: Any = loader.get_node()
    if loader.check_node():
        where = loader.place(loader.peek_event())
        what = "starts a second YAML document."
        raise ConfigError(Problem(where, what, "Remove this `---`.", code="invalid-yaml"))
    try:
        return loader.construct_document(node)
    except (ValueError, TypeError, KeyError, AttributeError, IndexError) as error:
        # PyYAML lets these through for a value that does not fit its tag, such as `!!float many`.
        culprit = [node, *loader.recursive_objects][-1]
        what = f"has a value that does not fit its type: {one_line(error)}."
        problem = Problem(loader.place(culprit), what, "Fix it, or quote it.", code="invalid-yaml")
        raise ConfigError(problem) from None


# libyaml parses ten times as fast. Its events are still composed in Python, where the limits can be checked.
_BASES: Any = (Composer, yaml.CSafeLoader) if yaml.__with_libyaml__ else (yaml.SafeLoader,)


class _Loader(*_BASES):  # type: ignore[misc]
    """A safe loader that keeps to the limits, and notes the lines of keys and the slips at them."""

    def __init__(self, text: str, name: str, stored: bool) -> None:
        _BASES[-1].__init__(self, text)
        Composer.__init__(self)
        self.file_name = name
        self._max_depth = MAX_DEPTH
        self._max_values = MAX_VALUES
        if stored:
            self._max_depth = MAX_STORED_DEPTH
            # Only aliases can make more values than there are characters.
            self._max_values = max(MAX_VALUES, len(text))
        self._depth = 0
        self._extent: dict[int, tuple[int, int]] = {}
        self._repeats: dict[int, list[tuple[object, Problem]]] = {}

    def place(self, node: Node | yaml.Event) -> str:
        return f"{self.file_name}:{node.start_mark.line + 1}"  # type: ignore[union-attr]

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Measure each node as it would be with its aliases expanded, without expanding them."""
        event = self.peek_event()
        if self._depth >= self._max_depth:
            raise ConfigError(_too_deep(self.place(event), self._max_depth))
        self._depth += 1
        node: Any = super().compose_node(parent, index)
        self._depth -= 1
        if not isinstance(event, yaml.AliasEvent):
            parts = [self._extent[id(child)] for child in _children(node)]
            self._extent[id(node)] = 1 + sum(n for n, _ in parts), 1 + max((d for _, d in parts), default=0)
            if isinstance(node, MappingNode):
                self._note_repeats(node)
        if id(node) not in self._extent:
            what = "has an alias inside its own anchor."
            raise ConfigError(Problem(self.place(event), what, "Remove it.", code="invalid-yaml"))
        n_values, depth = self._extent[id(node)]
        if self._depth + depth > self._max_depth:
            raise ConfigError(_too_deep(self.place(event), self._max_depth))
        if n_values > self._max_values:
            what = f"has more than the limit of {self._max_values:,} values once its aliases are expanded."
            fix = "Use fewer aliases of aliases."
            raise ConfigError(Problem(self.place(event), what, fix, code="too-large"))
        return node

    def _note_repeats(self, node: MappingNode) -> None:
        """Note each key that stands twice. This comes before merging, which repeats keys on purpose."""
        repeats = self._repeats.setdefault(id(node), [])
        first_lines: dict[str, int] = {}
        for key, value in node.value:
            if key.tag == f"{_TAG}merge":
                for merged in _items(value):
                    repeats.extend(self._repeats.get(id(merged), []))
            elif isinstance(key, ScalarNode):
                if key.value in first_lines:
                    what = f"{key.value} is a duplicate key: line {first_lines[key.value]} has it too."
                    problem = Problem(self.place(key), what, "Keep one.", code="given-twice")
                    repeats.append((key.value, problem))
                first_lines.setdefault(key.value, key.start_mark.line + 1)

    def construct_located(self, node: MappingNode) -> LocatedDict:
        mapping = LocatedDict()
        mapping.update(self.construct_mapping(node, deep=True))
        mapping.problems += self._repeats[id(node)]
        for key_node, value in node.value:
            key = self.construct_object(key_node)
            mapping.lines[key] = key_node.start_mark.line + 1
            for item in _items(value):
                reading = _surprising_number(item)
                if reading:
                    what = f"{key}: {item.value} is ambiguous: YAML reads it as {reading}."
                    fix = "Write it plainly, or quote it."
                    problem = Problem(self.place(item), what, fix, code="ambiguous-value")
                    mapping.problems.append((key, problem))
        return mapping

    def construct_python(self, suffix: str, node: Any) -> Any:
        """Read a tag of the zoo's config.yml and args.yml. Nothing is imported or called."""
        if suffix == "tuple":
            return tuple(self.construct_sequence(node, deep=True))
        if suffix == "object/apply:collections.OrderedDict":
            return dict(*self.construct_sequence(node, deep=True))
        if suffix.startswith("name:"):
            return Ref(suffix.removeprefix("name:"))
        return Opaque(f"python/{suffix}")


_Loader.add_implicit_resolver(*_EXPONENT)
_Loader.add_constructor(f"{_TAG}map", _Loader.construct_located)
_Loader.add_multi_constructor(f"{_TAG}python/", _Loader.construct_python)


def _children(node: Node) -> list[Node]:
    if isinstance(node, MappingNode):
        return [child for pair in node.value for child in pair]
    if isinstance(node, SequenceNode):
        return node.value
    return []


def _items(node: Node) -> list[Node]:
    """Return the items of a list, or any other node as the only item."""
    if isinstance(node, SequenceNode):
        return node.value
    return [node]


def _surprising_number(node: Node) -> str:
    if node.tag in (f"{_TAG}int", f"{_TAG}float") and ":" in node.value:
        return "a number in base 60"
    if node.tag == f"{_TAG}int" and re.match(r"[-+]?0+[1-7]\d", node.value):
        return "an octal number"
    return ""


def look_alike_in(text: str) -> str:
    """Return a sentence on a character that a word processor or a web page put in place of a plain one."""
    for characters, advice in _LOOK_ALIKES.items():
        for character in text:
            if character in characters:
                return f"It has U+{ord(character):04X}, {advice}."
    return ""


def _too_deep(where: str, limit: int = MAX_DEPTH) -> Problem:
    return Problem(where, f"is nested deeper than the limit of {limit}.", "Flatten it.", code="too-large")


def _syntax_problem(error: yaml.YAMLError, text: str, name: str) -> Problem:
    def problem_at(line_index: int, what: str, fix: str) -> Problem:
        return Problem(f"{name}:{line_index + 1}", what, fix, code="invalid-yaml")

    if not isinstance(error, yaml.MarkedYAMLError):
        index = text.encode().count(b"\n", 0, getattr(error, "position", 0))
        return problem_at(index, "has a control character.", "Remove it, or save the file as UTF-8.")
    marks = [mark.line for mark in (error.problem_mark, error.context_mark) if mark is not None] or [0]
    what = f"is not valid YAML: {error.problem or error.context}."
    before = text[: error.problem_mark.index] if error.problem_mark else ""
    # libyaml looks ahead, and so may meet its own limit on open brackets before the loader meets ours.
    if sum(map(before.count, "[{")) - sum(map(before.count, "]}")) > MAX_DEPTH:
        return _too_deep(f"{name}:{marks[0] + 1}")
    lines = text.split("\n")
    for index in (*marks, max(marks[0] - 1, 0)):
        line = _without_comment(lines[min(index, len(lines) - 1)])
        causes = (fix for pattern, fix in _LIKELY_CAUSES if re.search(pattern, line))
        fix = look_alike_in(line) or next(causes, "")
        if fix:
            return problem_at(index, what, fix)
    # PyYAML says which construct was left open only in words.
    if error.context and re.search("flow|quoted", error.context):
        return problem_at(marks[-1], what, "Close the bracket or the quote that opens here.")
    return problem_at(marks[0], what, "Check the indentation, and the colon after each key.")


def _without_comment(line: str) -> str:
    return re.split(r"(?:^|\s)#", line, maxsplit=1)[0]


def plain(value: Any, problems: list[Problem] | None = None) -> Any:
    """Return a copy with ordinary dicts. The problems of its mappings are added to `problems`."""
    if isinstance(value, LocatedDict) and problems is not None:
        problems.extend(problem for _, problem in value.problems)
    if type(value) in (dict, LocatedDict, OrderedDict):
        return {key: plain(item, problems) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(plain(item, problems) for item in value)
    return value


def is_plain(value: Any) -> bool:
    """Whether `dump` and `load_file` bring the value back."""
    if type(value) is dict:
        return is_plain([*value, *value.values()])
    if type(value) in (list, tuple):
        return all(map(is_plain, value))
    return value is None or type(value) in (bool, int, float, str, Ref)


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True

    def represent_object(self, value: object) -> Node:
        if type(value).__module__ == "numpy" and hasattr(value, "tolist"):
            return self.represent_data(value.tolist())
        if isinstance(value, type) and (value.__module__.isidentifier() or "." in value.__module__):
            value = Ref(f"{value.__module__}.{value.__qualname__}")
        if isinstance(value, Ref):
            return self.represent_scalar(f"{_TAG}python/name:{value.path.replace(':', '.')}", "")
        return self.represent_str(stable_repr(value))


_Dumper.add_implicit_resolver(*_EXPONENT)
_Dumper.add_representer(tuple, lambda dumper, items: dumper.represent_sequence(f"{_TAG}python/tuple", items))
_Dumper.add_representer(None, _Dumper.represent_object)  # type: ignore[arg-type]


def dump(data: object) -> str:
    """Return YAML that `load_file` and the zoo read. An object with no YAML form is written as its repr."""
    text = yaml.dump(data, Dumper=_Dumper, sort_keys=False, width=200)
    if len(text) > min(MAX_FILE_BYTES, MAX_VALUES):
        return STORED_MARK + text
    return text
