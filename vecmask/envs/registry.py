"""Find what `--env` names, importing only the packages that it calls for.

It may be a path, or an id in one of three registries: Gymnasium's, PettingZoo's, or that of `gym`, the
package that Gymnasium has replaced. What is particular to the last two is at the end.
"""

import importlib
import importlib.util
import inspect
import os
import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, load_env_creator

from vecmask.config.plan import EnvSource
from vecmask.config.references import MAIN, Factory, Ref, as_json, package_of
from vecmask.errors import ConfigError, Problem, did_you_mean, missing_extra, with_source_line
from vecmask.nested import leaves

_HIGHWAY = "highway|merge|roundabout|parking|intersection|racetrack|two-way|u-turn|exit|lane-keeping"

# The packages that the zoo imports unasked: the ids that each registers, its module, and its name for pip.
_ZOO_PACKAGES = (
    (r"NoVel-v\d+$", "rl_zoo3.import_envs", "rl-zoo3"),
    (r"Bullet", "pybullet_envs_gymnasium", "pybullet_envs_gymnasium"),
    (r"^Panda", "panda_gym", "panda-gym"),
    (r"^(MiniGrid|BabyAI)-", "minigrid", "minigrid"),
    (rf"^({_HIGHWAY})-", "highway_env", "highway-env"),
    (r"^mpe/", "mpe2", "mpe2"),
    (r"^donkey-", "gym_donkeycar", "gym_donkeycar"),
    (r"^RocketLander-", "rocket_lander_gym", "rocket_lander_gym"),
    (r"^ALE/|NoFrameskip-|Deterministic-", "ale_py", "ale-py opencv-python"),
    (r"^[A-Z][A-Za-z]+(-ram)?-v[04]$", "ale_py", ""),
    (r"", "custom_envs", ""),
)

_PETTINGZOO_NAMESPACES = re.compile(r"(atari|butterfly|classic|mpe|sisl)/")

OPEN_SPIEL = "open_spiel/"
_OPEN_SPIEL_GAME = "vecmask.envs.open_spiel:OpenSpielGame"

_NAME_A_FACTORY = "Name an env class, or a function that returns an env."


def find_env(name: str, gym_packages: Sequence[str] = (), factory: Factory | None = None) -> EnvSource:
    """Return the source of an env, or raise a ConfigError that says what may have been meant.

    :param name: an id of Gymnasium's or PettingZoo's, `module:id`, or the path of a class or factory
    :param factory: what the name stands for, if that cannot be imported
    """
    modules = list(gym_packages)
    _import_all(modules, "--gym-packages")
    if factory is not None:
        return _by_factory(name, factory, modules)
    if name.startswith(f"{MAIN}:"):
        raise ConfigError(_only_in_its_program(name.partition(":")[2]))
    if name.startswith(OPEN_SPIEL):
        return _open_spiel_game(name, modules)
    if name not in gym.registry and ":" in name:
        module, _, inside = name.partition(":")
        _import_all([module], "--env")
        is_an_id = inside in gym.registry or inside in known_games() or old_spec(inside) is not None
        if not is_an_id or hasattr(importlib.import_module(module), inside):
            return _by_path(name, modules)
        name = inside
        modules.append(module)

    zoo_modules, missing_package = _import_zoo_packages(name)
    modules += zoo_modules
    if name in gym.registry:
        return _by_id(name, modules)
    if old_spec(name):
        return EnvSource(name, modules=tuple(modules))
    if re.fullmatch(r"\w+(\.\w+)+", name) and importlib.util.find_spec(package_of(name)):
        _import_all([name.rpartition(".")[0]], "--env")
        return _by_path(name, modules)
    game = _find_game(name, modules)
    if game is None:
        what = f"{name} is not a registered env."
        raise ConfigError(Problem("--env", what, _advice(name, missing_package), code="unknown-env"))
    return game


def _import_zoo_packages(env_id: str) -> tuple[list[str], str]:
    """Import the packages that may register this id.

    Returns the modules that a worker has to import too, and pip's name for a package that is missing, or "".
    """
    modules = []
    missing_package = ""
    for pattern, module, package in _ZOO_PACKAGES:
        if not re.search(pattern, env_id):
            continue
        if module in sys.modules:
            # It has registered its ids here, but a worker starts afresh.
            if module != "ale_py" or "ale_py" in str(gym.registry.get(env_id)):
                modules.append(module)
        elif env_id in gym.registry:
            continue
        elif importlib.util.find_spec(module.partition(".")[0]) is None:
            missing_package = missing_package or package
        else:
            _import_all([module], "--env")
            modules.append(module)
    return modules, missing_package


def _by_id(env_id: str, modules: list[str]) -> EnvSource:
    entry_point = gym.registry[env_id].entry_point
    api = "native" if entry_point is None else "gym"
    if not isinstance(entry_point, str):
        entry_point = f"{getattr(entry_point, '__module__', '')}:{getattr(entry_point, '__name__', '')}"
    return EnvSource(env_id, modules=tuple(modules), entry_point=entry_point, api=api)


def _by_path(path: str, modules: list[str]) -> EnvSource:
    try:
        target = Ref(path).load()
    except (AttributeError, ImportError, ValueError):
        raise ConfigError(_not_in_its_module(path)) from None
    if not callable(target):
        what = f"{path} is a {type(target).__name__}, which cannot be called."
        raise ConfigError(Problem("--env", what, _NAME_A_FACTORY, code="invalid-value"))
    return _by_factory(path, target, modules)


def _by_factory(path: str, factory: Factory, modules: list[str]) -> EnvSource:
    if isinstance(factory, type) and issubclass(factory, gym.vector.VectorEnv):
        api = "native"
    else:
        api = api_of(factory) or "gym"
    return EnvSource(path, is_path=True, modules=tuple(modules), api=api)


# What to say when it is not found


def _import_all(modules: Sequence[str], flag: str) -> None:
    """Import the modules, and raise a ConfigError with a problem for each that fails."""
    problems = []
    for module in modules:
        try:
            importlib.import_module(module)
        except (Exception, SystemExit) as error:
            what = f"{module} cannot be imported: {with_source_line(error)}"
            problems.append(Problem(flag, what, _import_advice(module, error), code="cannot-import"))
    if problems:
        raise ConfigError(*problems)


def _import_advice(module: str, error: BaseException) -> str:
    missing = ""
    if isinstance(error, ModuleNotFoundError) and error.name:
        missing = error.name
    if f"{module}.".startswith(f"{missing}.") or module.startswith("."):
        return "Install it, or run from the folder that holds it. Write a module as my_pkg.envs."
    if missing:
        return f"Install the package that has {missing}, which it imports."
    return "Fix the module."


def _advice(env_id: str, missing_package: str) -> str:
    if missing_package:
        return f"Its package is missing: pip install {missing_package}"
    stem = re.sub(r"-v\d+$", "", env_id).lower()
    known = [*gym.registry, *known_games()]
    stems = {other: other.lower().rpartition("-v")[0] for other in known}
    versions = [other for other, other_stem in stems.items() if other_stem == stem]
    if not versions:
        versions = [other for other, other_stem in stems.items() if other_stem.endswith(f"/{stem}")]
    if versions:
        return f"Did you mean {versions[-1]}?"
    otherwise = "Name the module that registers it with --gym-packages, or give a path: my_pkg.envs:Shop."
    return did_you_mean(env_id, known, otherwise) + " For an id of EnvPool's, add --vec-env envpool."


def _not_in_its_module(path: str) -> Problem:
    module, name = re.split(r":|\.(?=\w+$)", path, maxsplit=1)
    known = [*dir(importlib.import_module(module)), *gym.registry]
    fix = did_you_mean(name, known, _NAME_A_FACTORY)
    homes = _modules_that_define(name, module)
    if homes:
        fix = f"Did you mean {homes[0]}:{name}?"
    return Problem("--env", f"{module} has no {name}.", fix, code="unknown-env")


def _modules_that_define(name: str, package: str) -> list[str]:
    """Search the source of a package's modules for a definition, since importing one may do anything."""
    definition = re.compile(rf"^(class|def) {re.escape(name)}\b".encode(), re.MULTILINE)
    modules = []
    for folder in getattr(sys.modules.get(package), "__path__", ()):
        for file in sorted(Path(folder).rglob("*.py")):
            if os.access(file, os.R_OK) and definition.search(file.read_bytes()):
                parts = file.relative_to(folder).with_suffix("").parts
                modules.append(".".join((package, *parts)).removesuffix(".__init__"))
    return modules


def _only_in_its_program(name: str) -> Problem:
    what = f"{name} was defined in a notebook or a script, from which it cannot be imported."
    fix = f"Use the run from Python, or put {name} in a module and name that: --env my_envs:{name}."
    return Problem("--env", what, fix, code="cannot-import")


# PettingZoo


def _find_game(env_id: str, modules: list[str]) -> EnvSource | None:
    """Look an id up in PettingZoo. One that both its APIs have is played in parallel, but a classic game."""
    problems = list(missing_extra("--env", "pettingzoo", "multiagent"))
    if problems:
        if _PETTINGZOO_NAMESPACES.match(env_id):
            raise ConfigError(*problems)
        return None
    import pettingzoo

    apis = ["parallel", "aec"]
    if env_id.startswith("classic/"):
        apis = ["aec"]
    for api in apis:
        with suppress(Exception):  # It has an error class for each way in which an id can be unknown.
            spec = pettingzoo.spec(api, env_id)
            return EnvSource(spec.id, modules=tuple(modules), entry_point=as_json(spec.entry_point), api=api)
    return None


def _open_spiel_game(env_id: str, modules: list[str]) -> EnvSource:
    problems = [
        *missing_extra("--env", "pettingzoo", "multiagent"),
        *missing_extra("--env", "pyspiel", "multiagent"),
    ]
    if problems:
        raise ConfigError(problems[0])
    import pyspiel

    known = [OPEN_SPIEL + name for name in pyspiel.registered_names()]
    if env_id not in known:
        longer = [name for name in known if name.startswith(env_id)]
        fix = did_you_mean(env_id, longer or known, "pyspiel.registered_names() lists them.")
        if "(" in env_id:
            fix = "Give its parameters with --env-kwargs."
        raise ConfigError(
            Problem("--env", f"{env_id} is not a game of OpenSpiel's.", fix, code="unknown-env")
        )
    return EnvSource(env_id, modules=tuple(modules), entry_point=_OPEN_SPIEL_GAME, api="aec")


def known_games() -> list[str]:
    """Return PettingZoo's ids, if it has been imported."""
    pettingzoo = sys.modules.get("pettingzoo")
    if pettingzoo is None:
        return []
    return [*pettingzoo.aec_registry, *pettingzoo.parallel_registry]


def api_of(env: Any) -> str | None:
    """Return the API of a PettingZoo env or its class, "aec" or "parallel", and None for anything else."""
    pettingzoo = sys.modules.get("pettingzoo")
    if pettingzoo is None:
        return None
    cls = env if isinstance(env, type) else type(env)
    if issubclass(cls, pettingzoo.AECEnv):
        return "aec"
    if issubclass(cls, pettingzoo.ParallelEnv):
        return "parallel"
    return None


def make_game(source: EnvSource, kwargs: dict[str, Any]) -> Any:
    """Make a PettingZoo env from its id. An Atari game gets the ROMs that come with ale-py."""
    import pettingzoo

    if source.target.startswith(OPEN_SPIEL):
        return Ref(source.entry_point).load()(source.target.removeprefix(OPEN_SPIEL), **kwargs)
    if source.target.startswith("atari/"):
        ale = importlib.util.find_spec("ale_py")
        if ale is not None and ale.origin is not None:
            kwargs = {"auto_rom_install_path": str(Path(ale.origin).parent)} | kwargs
    return pettingzoo.make(source.api, source.target, **kwargs)


# The old `gym`


def _is_old(value: object, class_name: str) -> bool:
    """Return whether the value is of a class of `gym`'s. Whoever uses that package has imported it."""
    return isinstance(value, getattr(sys.modules.get("gym"), class_name, ()))


def old_spec(env_id: str) -> EnvSpec | None:
    """Return an id of the old package's registry as Gymnasium's spec, with its time limit and arguments."""
    registry = getattr(sys.modules.get("gym.envs.registration"), "registry", {})
    old = getattr(registry, "env_specs", registry).get(env_id)
    if old is None:
        return None

    def make(**kwargs: Any) -> gym.Env:
        entry_point = old.entry_point
        if not callable(entry_point):
            entry_point = load_env_creator(entry_point)
        return through_shimmy(entry_point(**kwargs))

    kwargs = getattr(old, "kwargs", None) or getattr(old, "_kwargs", {})
    return EnvSpec(env_id, make, max_episode_steps=old.max_episode_steps, kwargs=kwargs)


def through_shimmy(env: Any) -> Any:
    """Return an env of the old package as a Gymnasium env, and anything else as it is."""
    if isinstance(env, gym.Env) or not (_is_old(env, "Env") and _is_old(env.action_space, "Space")):
        return env
    import shimmy  # type: ignore[import-untyped]

    # Only what it returns tells its API: from 0.22 on, both kinds may take a seed.
    first = env.reset()
    if isinstance(first, tuple) and len(first) == 2 and isinstance(first[1], dict):
        return shimmy.GymV26CompatibilityV0(env=env)
    if not hasattr(env, "seed"):  # shimmy calls it, and gym 0.26 no longer has a default.
        if "seed" in inspect.signature(env.reset).parameters:
            env.seed = lambda seed: env.reset(seed=seed)
        else:
            env.seed = lambda seed: None
    return shimmy.GymV21CompatibilityV0(env=env)


def refuse_old_spaces(*spaces: Any) -> None:
    for _, space in leaves(spaces):
        if _is_old(space, "Space"):
            what = f"its space {space} comes from the old package gym, not from gymnasium."
            fix = "Build the spaces with `from gymnasium import spaces`."
            raise ConfigError(Problem("--env", what, fix, code="old-gym-space"))
