"""Find what `--env` names, importing only the packages that it calls for."""

import importlib
import importlib.util
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path

import gymnasium as gym

from vecmask.config.plan import EnvSource
from vecmask.config.references import MAIN, Factory, Ref, package_of
from vecmask.envs.old_gym import old_spec
from vecmask.envs.pettingzoo.registry import api_of, find_game, known_games
from vecmask.errors import ConfigError, Problem, did_you_mean, with_source_line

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


def find_env(name: str, gym_packages: Sequence[str] = (), factory: Factory | None = None) -> EnvSource:
    """`name` is an id of Gymnasium's or PettingZoo's, `module:id`, or the path of a class or factory.

    :param factory: what the name stands for, if that cannot be imported
    """
    modules = list(gym_packages)
    if problems := [problem for module in modules if (problem := _import(module, "--gym-packages"))]:
        raise ConfigError(*problems)
    if factory is not None:
        return _by_factory(name, factory, modules)
    if name.startswith(f"{MAIN}:"):
        raise ConfigError(_only_in_its_program(name.partition(":")[2]))
    if name not in gym.registry and ":" in name:
        module, _, inside = name.partition(":")
        if problem := _import(module, "--env"):
            raise ConfigError(problem)
        is_an_id = inside in (*gym.registry, *known_games()) or old_spec(inside)
        if not is_an_id or hasattr(importlib.import_module(module), inside):
            return _by_path(name, modules)
        name, modules = inside, [*modules, module]
    install = ""
    for pattern, module, package in _ZOO_PACKAGES:
        if not re.search(pattern, name):
            continue
        if module in sys.modules:
            # It has registered its ids here, but a worker starts afresh.
            if module != "ale_py" or "ale_py" in str(gym.registry.get(name)):
                modules.append(module)
        elif name in gym.registry:
            continue
        elif importlib.util.find_spec(module.partition(".")[0]) is None:
            install = install or package
        elif problem := _import(module, "--env"):
            raise ConfigError(problem)
        else:
            modules.append(module)
    if name in gym.registry:
        entry_point = gym.registry[name].entry_point
        if not isinstance(entry_point, str):
            entry_point = f"{getattr(entry_point, '__module__', '')}:{getattr(entry_point, '__name__', '')}"
        api = "native" if gym.registry[name].entry_point is None else "gym"
        return EnvSource(name, modules=tuple(modules), entry_point=entry_point, api=api)
    if old_spec(name):
        return EnvSource(name, modules=tuple(modules))
    if re.fullmatch(r"\w+(\.\w+)+", name) and importlib.util.find_spec(package_of(name)):
        if problem := _import(name.rpartition(".")[0], "--env"):
            raise ConfigError(problem)
        return _by_path(name, modules)
    if game := find_game(name, modules):
        return game
    raise ConfigError(Problem("--env", f"{name} is not a registered env.", _advice(name, install)))


def _advice(name: str, install: str) -> str:
    if install:
        return f"Its package is missing: pip install {install}"
    stem = re.sub(r"-v\d+$", "", name).lower()
    known = [*gym.registry, *known_games()]
    bases = {env_id: env_id.lower().rpartition("-v")[0] for env_id in known}
    in_a_namespace = [env_id for env_id, base in bases.items() if base.endswith(f"/{stem}")]
    if versions := [env_id for env_id, base in bases.items() if base == stem] or in_a_namespace:
        return f"Did you mean {versions[-1]}?"
    otherwise = "Name the module that registers it with --gym-packages, or give a path: my_pkg.envs:Shop."
    return did_you_mean(name, known, otherwise) + " For an id of EnvPool's, add --vec-env envpool."


def _by_path(path: str, modules: list[str]) -> EnvSource:
    try:
        target = Ref(path).load()
    except (AttributeError, ImportError, ValueError):
        module, name = re.split(r":|\.(?=\w+$)", path, maxsplit=1)
        known = [*dir(importlib.import_module(module)), *gym.registry]
        otherwise = "Name an env class, or a function that returns an env."
        if homes := _modules_that_define(name, module):
            fix = f"Did you mean {homes[0]}:{name}?"
        else:
            fix = did_you_mean(name, known, otherwise)
        raise ConfigError(Problem("--env", f"{module} has no {name}.", fix)) from None
    if not callable(target):
        what = f"{path} is a {type(target).__name__}, which cannot be called."
        raise ConfigError(Problem("--env", what, "Name an env class, or a function that returns an env."))
    return _by_factory(path, target, modules)


def _modules_that_define(name: str, package: str) -> list[str]:
    """By their source, since importing a module may do anything."""
    definition = re.compile(rf"^(class|def) {re.escape(name)}\b".encode(), re.MULTILINE)
    return [
        ".".join((package, *file.relative_to(folder).with_suffix("").parts)).removesuffix(".__init__")
        for folder in getattr(sys.modules.get(package), "__path__", ())
        for file in sorted(Path(folder).rglob("*.py"))
        if os.access(file, os.R_OK) and definition.search(file.read_bytes())
    ]


def _only_in_its_program(name: str) -> Problem:
    what = f"{name} was defined in a notebook or a script, from which it cannot be imported."
    fix = f"Use the run from Python, or put {name} in a module and name that: --env my_envs:{name}."
    return Problem("--env", what, fix)


def _by_factory(path: str, target: Factory, modules: list[str]) -> EnvSource:
    is_vector = isinstance(target, type) and issubclass(target, gym.vector.VectorEnv)
    return EnvSource(path, True, tuple(modules), api="native" if is_vector else api_of(target) or "gym")


def _import(module: str, flag: str) -> Problem | None:
    try:
        importlib.import_module(module)
    except (Exception, SystemExit) as error:
        missing = error.name or "" if isinstance(error, ModuleNotFoundError) else ""
        if f"{module}.".startswith(f"{missing}.") or module[:1] == ".":
            fix = "Install it, or run from the folder that holds it. Write a module as my_pkg.envs."
        else:
            fix = (
                f"Install the package that has {missing}, which it imports." if missing else "Fix the module."
            )
        return Problem(flag, f"{module} cannot be imported: {with_source_line(error)}", fix)
    return None
