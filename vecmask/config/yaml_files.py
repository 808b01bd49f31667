"""Read and write YAML: safely, within limits, and keeping the line of every key."""

import re
from collections import OrderedDict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from yaml.composer import Composer
from yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from vecmask.config.fingerprints import stable_repr
from vecmask.config.limits import MAX_DEPTH, MAX_FILE_BYTES, MAX_STORED_DEPTH, MAX_VALUES, STORED_MARK
from vecmask.config.references import Ref
from vecmask.config.yaml_text import read_text, syntax_problem, too_deep, with_spaces_after_keys
from vecmask.errors import ConfigError, Problem, one_line

_TAG = "tag:yaml.org,2002:"
# YAML 1.1, which PyYAML follows, reads `3e-4` as text.
_EXPONENT = (f"{_TAG}float", re.compile(r"^[-+]?(\d[\d_]*\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+0123456789."))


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


# libyaml parses ten times as fast. Its events are still composed in Python, where the limits can be checked.
_BASES: Any = (Composer, yaml.CSafeLoader) if yaml.__with_libyaml__ else (yaml.SafeLoader,)


class _Loader(*_BASES):  # type: ignore[misc]
    def __init__(self, text: str, name: str, stored: bool) -> None:
        _BASES[-1].__init__(self, text)
        Composer.__init__(self)
        self.file_name = name
        self._max_depth = MAX_STORED_DEPTH if stored else MAX_DEPTH
        # Only aliases can make more values than there are characters.
        self._max_values = max(MAX_VALUES, len(text) * stored)
        self._depth = 0
        self._extent: dict[int, tuple[int, int]] = {}
        self._repeats: dict[int, list[tuple[object, Problem]]] = {}

    def place(self, node: Node | yaml.Event) -> str:
        return f"{self.file_name}:{node.start_mark.line + 1}"  # type: ignore[union-attr]

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Measure each node as it would be with its aliases expanded, without expanding them."""
        event = self.peek_event()
        self._depth += 1
        node = super().compose_node(parent, index) if self._depth <= self._max_depth else None
        self._depth -= 1
        if node is not None and not isinstance(event, yaml.AliasEvent):
            parts = [self._extent[id(child)] for child in _children(node)]
            self._extent[id(node)] = 1 + sum(n for n, _ in parts), 1 + max((d for _, d in parts), default=0)
            if isinstance(node, MappingNode):
                self._note_repeats(node)
        if node is not None and id(node) not in self._extent:
            raise ConfigError(Problem(self.place(event), "has an alias inside its own anchor.", "Remove it."))
        if node is None or self._depth + self._extent[id(node)][1] > self._max_depth:
            raise ConfigError(too_deep(self.place(event), self._max_depth))
        if self._extent[id(node)][0] > self._max_values:
            what = f"has more than the limit of {self._max_values:,} values once its aliases are expanded."
            raise ConfigError(Problem(self.place(event), what, "Use fewer aliases of aliases."))
        return node

    def _note_repeats(self, node: MappingNode) -> None:
        """Done before merging, which repeats keys on purpose."""
        repeats, first_lines = self._repeats.setdefault(id(node), []), dict[str, int]()
        for key, value in node.value:
            if key.tag == f"{_TAG}merge":
                for merged in value.value if isinstance(value, SequenceNode) else [value]:
                    repeats.extend(self._repeats.get(id(merged), []))
            elif isinstance(key, ScalarNode):
                if key.value in first_lines:
                    what = f"{key.value} is a duplicate key: line {first_lines[key.value]} has it too."
                    repeats.append((key.value, Problem(self.place(key), what, "Keep one.")))
                first_lines.setdefault(key.value, key.start_mark.line + 1)

    def construct_located(self, node: MappingNode) -> LocatedDict:
        mapping = LocatedDict()
        mapping.update(self.construct_mapping(node, deep=True))
        mapping.problems += self._repeats[id(node)]
        for key_node, value in node.value:
            key = self.construct_object(key_node)
            mapping.lines[key] = key_node.start_mark.line + 1
            for item in value.value if isinstance(value, SequenceNode) else [value]:
                if reading := _surprising_number(item):
                    what = f"{key}: {item.value} is ambiguous: YAML reads it as {reading}."
                    problem = Problem(self.place(item), what, "Write it plainly, or quote it.")
                    mapping.problems.append((key, problem))
        return mapping

    def construct_python(self, suffix: str, node: Any) -> Any:
        """The tags of the zoo's config.yml and args.yml. Nothing is imported or called."""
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
    return node.value if isinstance(node, SequenceNode) else []


def _surprising_number(node: Node) -> str:
    if node.tag in (f"{_TAG}int", f"{_TAG}float") and ":" in node.value:
        return "a number in base 60"
    return "an octal number" if node.tag == f"{_TAG}int" and re.match(r"[-+]?0+[1-7]\d", node.value) else ""


def load_file(path: Path, name: str | None = None, stored: bool = False) -> Any:
    """The file's data, with `LocatedDict` for each mapping.

    :param name: what messages call the file
    :param stored: a program wrote it, so it may have any size, and has no typing slips to forgive
    """
    text, name = read_text(path, stored), name or str(path)
    stored = stored or STORED_MARK in text
    try:
        data = _parse(text, name, stored)
        if stored or not (isinstance(data, dict) and any(isinstance(entry, str) for entry in data.values())):
            return data
    except yaml.YAMLError:
        pass
    text = text if stored else with_spaces_after_keys(text)
    try:
        return _parse(text, name, stored)
    except yaml.YAMLError as error:
        raise ConfigError(syntax_problem(error, text, name)) from None


def _parse(text: str, name: str, stored: bool) -> Any:
    loader = _Loader(text, name, stored)
    node: Any = loader.get_node() if loader.check_node() else None
    if loader.check_node():
        where = loader.place(loader.peek_event())
        raise ConfigError(Problem(where, "starts a second YAML document.", "Remove this `---`."))
    try:
        return node and loader.construct_document(node)
    except (ValueError, TypeError, KeyError, AttributeError, IndexError) as error:
        # PyYAML lets these through for a value that does not fit its tag, such as `!!float many`.
        culprit = list(loader.recursive_objects)[-1] if loader.recursive_objects else node
        what = f"has a value that does not fit its type: {one_line(error)}."
        raise ConfigError(Problem(loader.place(culprit), what, "Fix it, or quote it.")) from None


def plain(value: Any, problems: list[Problem] | None = None) -> Any:
    """A copy with ordinary dicts. The problems of its mappings are added to `problems`."""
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
        if isinstance(value, type) and value.__module__.isidentifier() | ("." in value.__module__):
            value = Ref(f"{value.__module__}.{value.__qualname__}")
        if isinstance(value, Ref):
            return self.represent_scalar(f"{_TAG}python/name:{value.path.replace(':', '.')}", "")
        return self.represent_str(stable_repr(value))


_Dumper.add_implicit_resolver(*_EXPONENT)
_Dumper.add_representer(tuple, lambda dumper, items: dumper.represent_sequence(f"{_TAG}python/tuple", items))
_Dumper.add_representer(None, _Dumper.represent_object)  # type: ignore[arg-type]


def dump(data: object) -> str:
    """YAML that both `load_file` and the zoo read. An object with no YAML form is written as its repr."""
    text = yaml.dump(data, Dumper=_Dumper, sort_keys=False, width=200)
    return STORED_MARK + text if len(text) > min(MAX_FILE_BYTES, MAX_VALUES) else text
