"""Find the entry for an env: in the user's `-conf`, or in our hyperparams/ and then the zoo's."""

import importlib
import importlib.util
import re
import runpy
import traceback
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from vecmask.config.algorithms import SET_POLICY
from vecmask.config.settings import RUN_TYPES, SETTING_TYPES, Written, names_set_policy
from vecmask.config.yaml_files import LocatedDict, load_file, plain
from vecmask.config.yaml_text import look_alike_in
from vecmask.errors import ConfigError, Problem, did_you_mean, one_line, shown

_OF_A_POLICY = {"n_timesteps", "n_envs", "normalize", "search"}
_VERSIONED = re.compile(r"(.+)-v(\d+)")


@dataclass(frozen=True)
class Entry:
    """The settings under one env's name in a config file."""

    name: str
    file: str
    settings: dict[str, Written]
    problems: list[Problem] = field(default_factory=list)
    note: str = ""


@dataclass(frozen=True)
class _Source:
    name: str
    entries: Mapping
    shipped: bool = False

    def place(self, mapping: Mapping, key: object) -> str:
        return f"{self.name}:{mapping.lines[key]}" if isinstance(mapping, LocatedDict) else self.name


def shipped_folders() -> dict[str, Path]:
    """Ours and then the zoo's, by what messages call them. Finding the zoo's does not import it."""
    package = Path(__file__).resolve().parent.parent
    in_wheel = package / "hyperparams"
    folders = {"hyperparams": in_wheel if in_wheel.is_dir() else package.parent / "hyperparams"}
    zoo = importlib.util.find_spec("rl_zoo3")
    if zoo is not None and zoo.origin is not None:
        beside = Path(zoo.origin).with_name("hyperparams")
        folders["rl_zoo3/hyperparams"] = beside if beside.is_dir() else beside.parent.with_name("hyperparams")
    return folders


def find_entry(
    algo: str, names: Sequence[str], conf_file: str | None = None, atari: bool = False, prefix: str = ""
) -> Entry:
    """The entry under one of the env's `names`; else `atari`, another version of the env, or `default`.

    :param prefix: such as `envpool/`, which marks the entries for one backend's env of that id
    """
    sources = [_user_source(conf_file)] if conf_file else list(_shipped_sources(algo))
    for name in (prefix + names[0], *names, *(["atari"] if atari else [])):
        for source in sources:
            if name in source.entries:
                return _entry(source, name)
    for source in sources:
        if other := _nearest_version(names[0], source.entries):
            return _entry(source, other, f"{names[0]} has no entry, so that of {other} is used.")
    for source in sources:
        near = "" if source.shipped else did_you_mean(names[0], map(str, source.entries))
        if "default" in source.entries:
            return _entry(source, "default", near and f"{names[0]} has no entry, so default is used. {near}")
    if not conf_file:
        what = f"no hyperparameters for {algo} are installed."
        raise ConfigError(Problem("--algo", what, "Run `pip install rl-zoo3`, or pass -conf."))
    keys = [str(key) for key in sources[0].entries]
    if any(key in SETTING_TYPES for key in keys):
        fix = f"Put the line `{names[0]}:` above the settings, and indent them."
    else:
        fix = look_alike_in("".join(keys)) or near or "Add one, or one named default."
    raise ConfigError(Problem(conf_file, f"has no entry for {names[0]}, only {shown(keys)}.", fix))


def for_its_policy(entry: Entry, algo: str, policy: object, is_stock: bool) -> Entry:
    """`SetPolicy` and its subclasses have their own defaults, and no policy gets what we tuned for another.

    :param policy: the one that a flag has named, if any
    """
    entrys_policy = entry.settings["policy"].value if "policy" in entry.settings else None
    is_ours = is_shipped(entry.file)
    if policy:
        is_for_sets = names_set_policy(policy)
    else:
        is_for_sets = names_set_policy(entrys_policy) and not (is_ours and is_stock)
    is_for_another = is_ours and is_for_sets != names_set_policy(entrys_policy)
    sources = (source for source in _shipped_sources(algo) if SET_POLICY in source.entries)
    if not (is_for_sets or is_for_another) or (source := next(sources, None)) is None:
        return entry
    defaults = _entry(source, SET_POLICY if is_for_sets else "default")
    if not is_for_another:
        return replace(entry, settings=defaults.settings | entry.settings)
    if entry.name == "default":
        return defaults
    of_the_env = {key: one for key, one in entry.settings.items() if key in RUN_TYPES.keys() - _OF_A_POLICY}
    note = f"The entry {entry.name} is tuned for another policy, so {defaults.name} is used for the learner."
    return replace(entry, settings=defaults.settings | of_the_env, note=note)


def _nearest_version(env: str, entries: Mapping) -> str | None:
    wanted = _VERSIONED.fullmatch(env)
    if wanted is None:
        return None
    matches = (_VERSIONED.fullmatch(str(name)) for name in entries)
    versions = {int(match[2]): match[0] for match in matches if match and match[1] == wanted[1]}
    return versions[min(versions, key=lambda v: (abs(v - int(wanted[2])), -v))] if versions else None


def _entry(source: _Source, name: str, note: str = "") -> Entry:
    values, where = source.entries[name], source.place(source.entries, name)
    if not isinstance(values, Mapping):
        fix = look_alike_in("".join(map(str, source.entries)))
        fix = fix or "Put its `key: value` lines under it, indented."
        raise ConfigError(Problem(where, f"the entry {name} is {shown(values)}, not settings.", fix))
    problems = [problem for key, problem in getattr(source.entries, "problems", []) if key == name]
    settings = {
        str(key): Written(item, source.place(values, key)) for key, item in plain(values, problems).items()
    }
    for key, value in source.entries.items():
        if key in SETTING_TYPES and not isinstance(value, dict | list):
            what = f"{key} is outside every entry, where it has no effect."
            problems.append(Problem(source.place(source.entries, key), what, f"Indent it under {name}."))
    if source.shipped and name == "default" and values.get("policy") == "MlpPolicy":
        del settings["policy"]  # Written for no env in particular. Preflight picks one that fits this env.
    return Entry(name, source.name, settings, [] if source.shipped else problems, note)


def is_shipped(place: str) -> bool:
    """Whether an entry's or a setting's place is in a file of ours or of the zoo's."""
    return place.startswith(tuple(f"{label}/" for label in shipped_folders()))


def _shipped_sources(algo: str) -> Iterator[_Source]:
    for label, folder in shipped_folders().items():
        path, name = folder / f"{algo}.yml", f"{label}/{algo}.yml"
        if path.is_file():
            yield _Source(name, _as_entries(load_file(path, name), name), shipped=True)


def _user_source(conf_file: str) -> _Source:
    path = Path(conf_file)
    is_yaml = path.suffix.lower() in (".yml", ".yaml", ".json")
    is_module = not is_yaml and path.suffix != ".py" and all(map(str.isidentifier, conf_file.split(".")))
    if not path.is_file() and not is_module:
        siblings = [str(other) for other in path.parent.glob("*.*")]
        fix = did_you_mean(path, siblings, "Give a YAML file, a .py file or a module's name.")
        raise ConfigError(Problem("-conf", f"{conf_file} is not a file.", fix))
    if path.is_file() and path.suffix != ".py":
        return _Source(conf_file, _as_entries(load_file(path), conf_file))
    try:
        variables = vars(importlib.import_module(conf_file)) if is_module else runpy.run_path(conf_file)
    except (Exception, SystemExit) as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == conf_file]
        line = frames[-1].lineno if frames else getattr(error, "lineno", None)
        where = f"{conf_file}:{line}" if line else conf_file
        what = f"cannot be loaded: {one_line(error)}."
        raise ConfigError(Problem(where, what, "Fix it, or -conf.")) from None
    if "hyperparams" not in variables:
        fix = 'Define it as {"Env-v0": {"n_timesteps": ...}}.'
        raise ConfigError(Problem(conf_file, "has no variable named hyperparams.", fix))
    return _Source(conf_file, _as_entries(variables["hyperparams"], conf_file))


def _as_entries(data: object, name: str) -> Mapping:
    if not isinstance(data, Mapping):
        what = "is empty." if data is None else f"holds {shown(data)}, not entries by env."
        fix = look_alike_in(str(data)) or "Start with a line `Env-v0:`, and indent its settings under it."
        raise ConfigError(Problem(name, what, fix))
    return data
