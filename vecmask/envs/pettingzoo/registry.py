"""Find and make PettingZoo envs."""

import importlib.util
import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from vecmask.config.plan import EnvSource
from vecmask.config.references import as_json
from vecmask.errors import ConfigError, missing_extra

_NAMESPACES = re.compile(r"(atari|butterfly|classic|mpe|sisl)/")


def find_game(name: str, modules: list[str]) -> EnvSource | None:
    """An id that both registries have is played in parallel, but for the classic games."""
    if problems := list(missing_extra("--env", "pettingzoo", "multiagent")):
        if _NAMESPACES.match(name):
            raise ConfigError(*problems)
        return None
    import pettingzoo

    for api in ("aec",) if name.startswith("classic/") else ("parallel", "aec"):
        with suppress(Exception):  # It has an error class for each way in which an id can be unknown.
            spec = pettingzoo.spec(api, name)
            return EnvSource(spec.id, modules=tuple(modules), entry_point=as_json(spec.entry_point), api=api)
    return None


def known_games() -> list[str]:
    pettingzoo = sys.modules.get("pettingzoo")
    return [*pettingzoo.aec_registry, *pettingzoo.parallel_registry] if pettingzoo else []


def api_of(env: Any) -> str | None:
    """Of an env or its class: "aec", "parallel", or None if it is not PettingZoo's."""
    pettingzoo, cls = sys.modules.get("pettingzoo"), env if isinstance(env, type) else type(env)
    if pettingzoo is None:
        return None
    if issubclass(cls, pettingzoo.AECEnv):
        return "aec"
    return "parallel" if issubclass(cls, pettingzoo.ParallelEnv) else None


def make_game(source: EnvSource, kwargs: dict[str, Any]) -> Any:
    import pettingzoo

    roms = importlib.util.find_spec("ale_py") if source.target.startswith("atari/") else None
    if roms is not None and roms.origin is not None:
        kwargs = {"auto_rom_install_path": str(Path(roms.origin).parent)} | kwargs
    return pettingzoo.make(source.api, source.target, **kwargs)
