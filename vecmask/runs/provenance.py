"""Which code a run came from: the user's git commit, and the version of the env's package."""

import importlib.util
import json
import re
import subprocess
import sys
from contextlib import suppress
from importlib import metadata
from itertools import chain
from pathlib import Path
from typing import Any

from vecmask.config.algorithms import ALGORITHMS
from vecmask.config.plan import EnvSource, Plan
from vecmask.config.references import package_of
from vecmask.config.run_config import RunConfig

_GIT_SECONDS = 20
_INSTALLED = {"site-packages", "dist-packages"}


def provenance(plan: Plan, before: dict[str, Any] | None) -> dict[str, Any]:
    """The keys for run.json. A resumed run keeps its `code`, and lists each change in `resumed_code`."""
    package, source = _home_of(plan.env)
    code = (plan.git_state or git_state(plan)) | _package_version(package, source)
    if before is None:
        return {"code": code}
    later = before.get("resumed_code", [])
    return {} if code == [before.get("code"), *later][-1] else {"resumed_code": [*later, code]}


def _home_of(env: EnvSource) -> tuple[str, Path | None]:
    """The top package of the env's class or factory, and its file or folder. It imports nothing."""
    paths = (env.target if env.is_path else env.entry_point, *reversed(env.modules))
    names = (name for name in map(package_of, paths) if name not in sys.stdlib_module_names)  # A partial's.
    package = next(filter(None, names), "")
    if module := sys.modules.get(package):
        places = [getattr(module, "__file__", None), *getattr(module, "__path__", ())]
    elif package and (spec := importlib.util.find_spec(package)):
        places = [spec.origin, *(spec.submodule_search_locations or ())]
    else:
        places = []
    return package, next((Path(place).resolve() for place in places if place), None)


def _git(folder: Path, *words: str) -> str | None:
    """None if there is no git, or it has no answer."""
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


def git_state(plan: Plan) -> dict[str, Any]:
    config, (_, source) = plan.config, _home_of(plan.env)
    folders = [Path(config.cwd)]
    # A repository around an installed package is that of pyenv or Homebrew, say, and not the package's.
    if source and _INSTALLED.isdisjoint(source.parts):
        folders.insert(0, source if source.is_dir() else source.parent)
    root = next(filter(None, (_git(folder, "rev-parse", "--show-toplevel") for folder in folders)), None)
    commit = _git(Path(root), "rev-parse", "--verify", "HEAD") if root else None
    dirty = _is_dirty(Path(root), config) if root and commit else None
    return {"git_repository": root, "git_commit": commit, "git_dirty": dirty}


def _is_dirty(root: Path, config: RunConfig) -> bool | None:
    """Whether a tracked file has changed, or there is code that git does not track. Results are neither."""
    code = ["*.py"]
    conf_file = Path(config.cwd, config.conf_file or "").resolve()
    if conf_file.is_file() and conf_file.is_relative_to(root):
        code.append(f":(literal){conf_file.relative_to(root).as_posix()}")
    changed = _git(root, "status", "--porcelain", "-z", "--no-renames", "--untracked-files=no")
    untracked = _git(root, "ls-files", "-z", "--others", "--exclude-standard", "--", *code)
    if changed is None or untracked is None:
        return None
    names = [*(line[3:] for line in changed.split("\0")), *untracked.split("\0")]
    # Not the whole log folder, which may be the repository itself.
    results = [Path(config.log_folder, algo).resolve() for algo in ALGORITHMS]
    return any(
        _INSTALLED.isdisjoint(Path(name).parts) and not any(map((root / name).is_relative_to, results))
        for name in filter(None, names)
    )


def _package_version(package: str, source: Path | None) -> dict[str, Any]:
    """By the distribution that installed it, or else by its `__version__`."""
    if source is not None:
        named = metadata.distributions(name=package)
        for one in chain(named, (one for one in metadata.distributions() if _provides(one, package))):
            if _is_editable(one) or source.is_relative_to(Path(str(one.locate_file(""))).resolve()):
                return {"env_package": one.name, "env_version": one.version}
    version = getattr(sys.modules.get(package), "__version__", None)
    return {"env_package": package or None, "env_version": None if version is None else str(version)}


def _provides(distribution: metadata.Distribution, package: str) -> bool:
    """As `metadata.packages_distributions` would say, which takes seconds to list the files of torch."""
    if top_level := distribution.read_text("top_level.txt"):
        return package in top_level.split()
    return bool(re.search(rf"(?m)^{re.escape(package)}(/|\.py,)", distribution.read_text("RECORD") or ""))


def _is_editable(distribution: metadata.Distribution) -> bool:
    origin = json.loads(distribution.read_text("direct_url.json") or "{}")
    return bool(origin.get("dir_info", {}).get("editable"))
