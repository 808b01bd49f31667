"""Which code a run came from: the user's git commit, and the version of the env's package."""

import importlib.util
import json
import re
import subprocess
import sys
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

from vecmask.config.algorithms import ALGORITHMS
from vecmask.config.plan import EnvSource, Plan
from vecmask.config.references import package_of
from vecmask.config.run_config import RunConfig

_GIT_SECONDS = 20
_INSTALLED = {"site-packages", "dist-packages"}


def code_of(plan: Plan) -> dict[str, Any]:
    """Return `code` for run.json. What cannot be known is None."""
    return (plan.git_state or git_state(plan)) | _package_version(_top_package(plan.env))


def _top_package(env: EnvSource) -> str:
    """Return the top package of the env's class or factory, or "" if it has none."""
    maker = env.target if env.is_path else env.entry_point
    for path in (maker, *reversed(env.modules)):
        package = package_of(path)
        if package and package not in sys.stdlib_module_names:  # That of a partial is functools.
            return package
    return ""


def _source_of(package: str) -> Path | None:
    """Return a package's file or folder, without importing it."""
    if not package:
        return None
    module = sys.modules.get(package)
    if module is not None:
        places = [getattr(module, "__file__", None), *getattr(module, "__path__", ())]
    else:
        spec = importlib.util.find_spec(package)
        if spec is None:
            return None
        places = [spec.origin, *(spec.submodule_search_locations or ())]
    return next((Path(place).resolve() for place in places if place), None)


def git_state(plan: Plan) -> dict[str, Any]:
    """Return the repository of the env's source, or else of the working folder, and its state."""
    state: dict[str, Any] = {"git_repository": None, "git_commit": None, "git_dirty": None}
    folders = [Path(plan.config.cwd)]
    source = _source_of(_top_package(plan.env))
    # A repository around an installed package is that of pyenv or Homebrew, say, and not the package's.
    if source and _INSTALLED.isdisjoint(source.parts):
        folders.insert(0, source if source.is_dir() else source.parent)
    for folder in folders:
        root = _git(folder, "rev-parse", "--show-toplevel")
        if root:
            state["git_repository"] = root
            state["git_commit"] = _git(Path(root), "rev-parse", "--verify", "HEAD")
            if state["git_commit"]:
                state["git_dirty"] = _is_dirty(Path(root), plan.config)
            break
    return state


def _git(folder: Path, *words: str) -> str | None:
    """Return what git prints, or None if there is no git or it has no answer."""
    with suppress(OSError, subprocess.SubprocessError):
        return subprocess.run(
            ["git", "--no-optional-locks", "-C", str(folder), *words],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            check=True,
            timeout=_GIT_SECONDS,
            encoding="utf-8",
            errors="surrogateescape",
        ).stdout.removesuffix("\n")
    return None


def _is_dirty(root: Path, config: RunConfig) -> bool | None:
    """Return whether a tracked file has changed, or git does not track some code. Results are neither."""
    code = ["*.py"]
    conf_file = Path(config.cwd, config.conf_file or "").resolve()
    if conf_file.is_file() and conf_file.is_relative_to(root):
        code.append(f":(literal){conf_file.relative_to(root).as_posix()}")
    changed = _git(root, "status", "--porcelain", "-z", "--no-renames", "--untracked-files=no")
    untracked = _git(root, "ls-files", "-z", "--others", "--exclude-standard", "--", *code)
    if changed is None or untracked is None:
        return None
    names = [line[3:] for line in changed.split("\0")] + untracked.split("\0")
    # Not the whole log folder, which may be the repository itself.
    results = [Path(config.log_folder, algo).resolve() for algo in ALGORITHMS]
    for name in filter(None, names):
        is_a_result = any((root / name).is_relative_to(folder) for folder in results)
        if not is_a_result and _INSTALLED.isdisjoint(Path(name).parts):
            return True
    return False


def _package_version(package: str) -> dict[str, Any]:
    """Go by the distribution that installed the package, or else by its `__version__`."""
    source = _source_of(package)
    distribution = None if source is None else _distribution_of(package, source)
    if distribution is not None:
        return {"env_package": distribution.name, "env_version": distribution.version}
    version = getattr(sys.modules.get(package), "__version__", None)
    if version is not None:
        version = str(version)
    return {"env_package": package or None, "env_version": version}


def _distribution_of(package: str, source: Path) -> metadata.Distribution | None:
    """Do as `metadata.packages_distributions` does, which takes seconds to list the files of torch."""
    resolved = cache(Path.resolve)  # Nearly all share one home.

    def may_have_installed(distribution: metadata.Distribution) -> bool:
        home = resolved(Path(str(distribution.locate_file(""))))
        return source.is_relative_to(home) or _is_editable(distribution)

    for distribution in metadata.distributions(name=package):
        if may_have_installed(distribution):
            return distribution
    for distribution in metadata.distributions():
        if may_have_installed(distribution) and _lists(distribution, package):
            return distribution
    return None


def _lists(distribution: metadata.Distribution, package: str) -> bool:
    top_level = distribution.read_text("top_level.txt")
    if top_level:
        return package in top_level.split()
    return bool(re.search(rf"(?m)^{re.escape(package)}(/|\.py,)", distribution.read_text("RECORD") or ""))


def _is_editable(distribution: metadata.Distribution) -> bool:
    origin = json.loads(distribution.read_text("direct_url.json") or "{}")
    return bool(origin.get("dir_info", {}).get("editable"))
