"""Find the entry for an env: in the user's `-conf`, or in our hyperparams/ and then the zoo's."""

import importlib
import importlib.util
import re
import runpy
import traceback
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from vecmask.config.conversion import Written
from vecmask.config.declarations import Tag
from vecmask.config.policies import STOCK, policy_row
from vecmask.config.run_config import RunConfig
from vecmask.config.settings import SETTINGS, run_keys_without
from vecmask.config.yaml_files import LocatedDict, load_file, look_alike_in, plain
from vecmask.errors import ConfigError, Problem, did_you_mean, one_line, shown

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
    """A file or a module of entries, by env."""

    name: str
    entries: Mapping
    shipped: bool = False

    def place(self, mapping: Mapping, key: object) -> str:
        if isinstance(mapping, LocatedDict):
            return f"{self.name}:{mapping.lines[key]}"
        return self.name


def shipped_folders() -> dict[str, Path]:
    """Return our folder of entries and the zoo's, by their names in messages. The zoo is not imported."""
    folders = {"hyperparams": _hyperparams_of(Path(__file__).resolve().parent.parent)}
    zoo = importlib.util.find_spec("rl_zoo3")
    if zoo is not None and zoo.origin is not None:
        folders["rl_zoo3/hyperparams"] = _hyperparams_of(Path(zoo.origin).parent)
    return folders


def _hyperparams_of(package: Path) -> Path:
    """A wheel has the folder inside its package, and a checkout beside it."""
    if (package / "hyperparams").is_dir():
        return package / "hyperparams"
    return package.parent / "hyperparams"


def find_entry(
    algo: str, names: Sequence[str], conf_file: str | None = None, atari: bool = False, prefix: str = ""
) -> Entry:
    """Return the entry under one of the env's `names`; else `atari`, another version's, or `default`.

    :param prefix: such as `envpool/`, which marks the entries for one backend's env of that id
    """
    sources = [_user_source(conf_file)] if conf_file else list(_shipped_sources(algo))
    env = names[0]
    candidates = [prefix + env, *names]
    if atari:
        candidates.append("atari")
    for name in candidates:
        for source in sources:
            if name in source.entries:
                return _entry(source, name)
    for source in sources:
        other = _nearest_version(env, source.entries)
        if other:
            return _entry(source, other, f"{env} has no entry, so that of {other} is used.")

    near = ""
    if conf_file:
        near = did_you_mean(env, map(str, sources[0].entries))
    note = f"{env} has no entry, so default is used. {near}" if near else ""
    for source in sources:
        if "default" in source.entries:
            return _entry(source, "default", note)

    if not conf_file:
        what = f"no hyperparameters for {algo} are installed."
        fix = "Run `pip install rl-zoo3`, or pass -conf."
        raise ConfigError(Problem("--algo", what, fix, code="no-entry"))
    keys = [str(key) for key in sources[0].entries]
    if any(key in SETTINGS for key in keys):
        fix = f"Put the line `{env}:` above the settings, and indent them."
    else:
        fix = look_alike_in("".join(keys)) or near or "Add one, or one named default."
    raise ConfigError(
        Problem(conf_file, f"has no entry for {env}, only {shown(keys)}.", fix, code="no-entry")
    )


def for_its_policy(entry: Entry, algo: str, policy: object, is_stock: bool) -> Entry:
    """Return the entry with its policy's own defaults, and without what we tuned for another policy.

    :param policy: the one that a flag has named, if any
    """
    is_ours = is_shipped(entry.file)
    tuned_for = STOCK.defaults
    if "policy" in entry.settings:
        tuned_for = policy_row(entry.settings["policy"].value).defaults
    if policy:
        wanted = policy_row(policy).defaults
    elif is_ours and is_stock:
        wanted = STOCK.defaults
    else:
        wanted = tuned_for

    is_for_another = is_ours and wanted != tuned_for
    if wanted == STOCK.defaults and not is_for_another:
        return entry
    sources = (source for source in _shipped_sources(algo) if {wanted, tuned_for} <= set(source.entries))
    source = next(sources, None)
    if source is None:  # The algorithm has no such policy, as preflight will say.
        return entry
    defaults = _entry(source, wanted)
    if not is_for_another:
        return replace(entry, settings=defaults.settings | entry.settings)
    if entry.name == "default":
        return defaults
    carried_over = run_keys_without(Tag.TUNED_FOR_POLICY)
    of_the_env = {key: written for key, written in entry.settings.items() if key in carried_over}
    note = f"The entry {entry.name} is tuned for another policy, so {defaults.name} is used for the learner."
    return replace(entry, settings=defaults.settings | of_the_env, note=note)


def with_defaults_for_groups(
    settings: Mapping[str, Written], algo: str, policy: object
) -> dict[str, Written]:
    """Return the settings, with those that are the policy's defaults changed to its defaults in groups."""
    name = policy_row(policy).defaults
    changed = dict(settings)
    for source in _shipped_sources(algo):
        if f"{name} in groups" in source.entries:
            general = _entry(source, name).settings
            for key, written in _entry(source, f"{name} in groups").settings.items():
                if settings.get(key) == general.get(key):
                    changed[key] = written
    return changed


def hides_nothing(config: RunConfig, by_its_type: bool = False) -> bool:
    """Return `perfect_information`. Where the config is silent, OpenSpiel's type or our entry speaks."""
    if "perfect_information" in config.settings:
        return config.params.perfect_information
    return by_its_type or "perfect_information" in find_entry("ppo_mask", [config.env]).settings


def _nearest_version(env: str, entries: Mapping) -> str | None:
    wanted = _VERSIONED.fullmatch(env)
    if wanted is None:
        return None
    versions = {}
    for name in entries:
        match = _VERSIONED.fullmatch(str(name))
        if match and match[1] == wanted[1]:
            versions[int(match[2])] = match[0]
    if not versions:
        return None
    return versions[min(versions, key=lambda version: (abs(version - int(wanted[2])), -version))]


def _entry(source: _Source, name: str, note: str = "") -> Entry:
    values = source.entries[name]
    if not isinstance(values, Mapping):
        what = f"the entry {name} is {shown(values)}, not settings."
        fix = look_alike_in("".join(map(str, source.entries)))
        fix = fix or "Put its `key: value` lines under it, indented."
        raise ConfigError(Problem(source.place(source.entries, name), what, fix, code="not-an-entry"))
    problems = [problem for key, problem in getattr(source.entries, "problems", []) if key == name]
    settings = {
        str(key): Written(item, source.place(values, key)) for key, item in plain(values, problems).items()
    }
    if source.shipped:
        if name == "default" and values.get("policy") == "MlpPolicy":
            # It was written for no env in particular. Preflight picks one that fits this env.
            del settings["policy"]
        return Entry(name, source.name, settings, note=note)
    for key, value in source.entries.items():
        if key in SETTINGS and not isinstance(value, dict | list):
            where = source.place(source.entries, key)
            what = f"{key} is outside every entry, where it has no effect."
            problems.append(Problem(where, what, f"Indent it under {name}.", code="no-effect"))
    return Entry(name, source.name, settings, problems, note)


def is_shipped(place: str) -> bool:
    """Whether an entry's or a setting's place is in a file of ours or of the zoo's."""
    return place.startswith(tuple(f"{label}/" for label in shipped_folders()))


def _shipped_sources(algo: str) -> Iterator[_Source]:
    for label, folder in shipped_folders().items():
        path = folder / f"{algo}.yml"
        name = f"{label}/{algo}.yml"
        if path.is_file():
            yield _Source(name, _as_entries(load_file(path, name), name), shipped=True)


def _user_source(conf_file: str) -> _Source:
    path = Path(conf_file)
    is_yaml = path.suffix.lower() in (".yml", ".yaml", ".json")
    is_module = not is_yaml and path.suffix != ".py" and all(map(str.isidentifier, conf_file.split(".")))
    if not path.is_file() and not is_module:
        siblings = [str(other) for other in path.parent.glob("*.*")]
        fix = did_you_mean(path, siblings, "Give a YAML file, a .py file or a module's name.")
        raise ConfigError(Problem("-conf", f"{conf_file} is not a file.", fix, code="no-such-file"))
    if path.is_file() and path.suffix != ".py":
        return _Source(conf_file, _as_entries(load_file(path), conf_file))
    try:
        variables = vars(importlib.import_module(conf_file)) if is_module else runpy.run_path(conf_file)
    except (Exception, SystemExit) as error:
        what = f"cannot be loaded: {one_line(error)}."
        problem = Problem(_place_of(error, conf_file), what, "Fix it, or -conf.", code="cannot-import")
        raise ConfigError(problem) from None
    if "hyperparams" not in variables:
        fix = 'Define it as {"Env-v0": {"n_timesteps": ...}}.'
        raise ConfigError(Problem(conf_file, "has no variable named hyperparams.", fix, code="no-entry"))
    return _Source(conf_file, _as_entries(variables["hyperparams"], conf_file))


def _place_of(error: BaseException, conf_file: str) -> str:
    """Return the line of a `.py` config that raised, or that has a syntax error."""
    line = getattr(error, "lineno", None)
    for frame in traceback.extract_tb(error.__traceback__):
        if frame.filename == conf_file:
            line = frame.lineno
    return f"{conf_file}:{line}" if line else conf_file


def _as_entries(data: object, name: str) -> Mapping:
    if isinstance(data, Mapping):
        return data
    what = "is empty." if data is None else f"holds {shown(data)}, not entries by env."
    fix = look_alike_in(str(data)) or "Start with a line `Env-v0:`, and indent its settings under it."
    raise ConfigError(Problem(name, what, fix, code="no-entry"))
