"""Write api.md from the docstrings of the public names: python -m docs.api

A docstring has its text, then `:param name:` lines, then `Example::` and an indented block.
"""

import inspect
import re
import textwrap
from pathlib import Path
from typing import NamedTuple

import vecmask
from vecmask.algos.agent import Agent, State
from vecmask.api.sweeps_and_studies import StudyResult
from vecmask.errors import Problem
from vecmask.play.episodes import Episode, Evaluation
from vecmask.play.solutions import Solution

PAGE = Path(__file__).with_name("api.md")
EXPORTED = {name: getattr(vecmask, name) for name in sorted(vecmask.__all__, key=str.lower)}
RETURNED = {cls.__name__: cls for cls in (Agent, State, Solution, Evaluation, Episode, StudyResult, Problem)}
INTRODUCTION = """# Python API

<!-- fmt:off -->

`python -m docs.api` writes this page from the docstrings. The examples assume:

```python
import gymnasium as gym
import vecmask
```"""


class Docstring(NamedTuple):
    text: str
    params: dict[str, str]
    example: str


def parse(item):
    body, _, example = inspect.cleandoc(item.__doc__ or "").partition("Example::\n")
    if body.startswith(f"{getattr(item, '__name__', '')}("):
        body = ""  # The signature, which a dataclass or a NamedTuple has in the place of a docstring.
    field = re.compile(r"^:(?:param +\**(\w+)|returns?):(.*(?:\n +\S.*)*)\n?", re.MULTILINE)
    params = {name or "return": " ".join(text.split()) for name, text in field.findall(body)}
    return Docstring(field.sub("", body).strip(), params, textwrap.dedent(example).strip())


def _is_ours(item):
    return item.__module__.partition(".")[0] == "vecmask"


def parameters(item):
    """Those of a function or a constructor. One that is not written in vecmask shows only as `...`."""
    if inspect.isclass(item):
        owner = next(cls for cls in item.__mro__ if {"__init__", "__new__"} & set(vars(cls)))
        if not _is_ours(owner):
            return None
    found = inspect.signature(item).parameters.values()
    return [one.replace(annotation=one.empty) for one in found if one.name not in ("self", "cls")]


def own_parameters(item):
    """The named parameters, less those that a base class from another library explains."""
    bases = [cls for cls in getattr(item, "__mro__", ()) if not _is_ours(cls)]
    inherited = {name for cls in bases for name in inspect.signature(cls.__init__).parameters}
    named = [one for one in parameters(item) or () if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)]
    return [one.name for one in named if one.name not in inherited]


def _signature(name, item):
    found = parameters(item)
    text = name + ("(...)" if found is None else str(inspect.Signature(found)))
    text = re.sub(r"<(?:class '([\w.]+)'|function (\S+) at \w+)>", lambda match: match[1] or match[2], text)
    return _code(
        textwrap.fill(text.replace("<factory>", "..."), 110, subsequent_indent="    ", break_long_words=False)
    )


def _code(text):
    return f"```python\n{text}\n```"


def _blocks(name, item):
    text, params, example = parse(item)
    if not isinstance(item, property):
        yield _signature(name, item)
    yield text
    yield "\n".join(f"- `{key}`: {meaning}" for key, meaning in params.items())
    yield example and _code(example)


def _section(name, item):
    yield f"### {name}"
    yield from _blocks(f"vecmask.{name}" if name in EXPORTED else name, item)
    if not inspect.isclass(item):
        return
    for key, member in vars(item).items():
        member = getattr(member, "__func__", member)
        is_documented = (inspect.isfunction(member) or isinstance(member, property)) and member.__doc__
        if is_documented and key[0] != "_" and ":meta private:" not in member.__doc__:
            yield f"#### {name}.{key}"
            yield from _blocks(key, member)


def page():
    blocks = [INTRODUCTION]
    for title, items in (("In `vecmask`", EXPORTED), ("What those return", RETURNED)):
        blocks += [f"## {title}", ", ".join(f"[`{name}`](#{name.lower()})" for name in items)]
        blocks += [block for name, item in items.items() for block in _section(name, item)]
    return "\n\n".join(filter(None, blocks)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
