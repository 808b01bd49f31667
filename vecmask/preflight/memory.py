"""Whether the buffers that a run will fill fit in the memory that it may use."""

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import psutil

from vecmask.backends.cores import cgroup_folders
from vecmask.config.run_config import RunConfig
from vecmask.errors import Problem
from vecmask.masks.layout import MASKABLE_SPACES, MaskLayout
from vecmask.preflight.facts import EnvFacts

_CGROUP_FILES = (
    ("memory.max", "memory.current", ("active_file", "inactive_file")),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")),
)


def available_bytes(root: Path = Path("/sys/fs/cgroup"), own: Path = Path("/proc/self/cgroup")) -> int:
    """The machine's free memory, or what a container's limit leaves, whichever is less."""
    room = [psutil.virtual_memory().available]
    for folder in cgroup_folders("memory", root, own):
        for limit_file, usage_file, caches in _CGROUP_FILES:
            try:
                room.append(int((folder / limit_file).read_text()))
                usage = int((folder / usage_file).read_text())
                stats = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                # The kernel drops the cache of files, recently used or not, before it kills.
                room.append(room[-1] - usage + sum(int(stats.get(cache, 0)) for cache in caches))
            except (OSError, ValueError):  # The other version of cgroups, or "max".
                continue
    return min(room)


def size(count: float) -> str:
    power = min(int(math.log(max(count, 1), 1000)), 4)
    return f"{count / 1000**power:,.{min(power, 1)}f} {['B', 'kB', 'MB', 'GB', 'TB'][power]}"


def row_bytes(config: RunConfig, facts: EnvFacts) -> dict[str, int]:
    """What one step of one env takes in the algorithm's buffer, part by part."""
    parts = [part for part in facts.observation_parts.values() if part.shape is not None]
    obs = sum(math.prod(part.shape or ()) * np.dtype(part.dtype).itemsize for part in parts)
    obs *= 1 if facts.frames_are_stacked else config.get("frame_stack", 1)
    row = {"observation": obs}
    if config.algorithm.off_policy and not config.get("optimize_memory_usage"):
        row["next observation"] = obs
    if config.algorithm.masks and isinstance(facts.action_space, MASKABLE_SPACES):
        row["mask"] = (1 if config.algorithm.stock is None else 4) * MaskLayout(facts.action_space).width
    if config.algorithm.recurrent:
        net = config.get("policy_kwargs", {})
        row["LSTM states"] = 16 * net.get("lstm_hidden_size", 256) * net.get("n_lstm_layers", 1)
    return row | {"the rest": 4 * math.prod(facts.action_space.shape or ()) + 24}


def buffers_fit(config: RunConfig, facts: EnvFacts) -> Iterator[Problem]:
    """Only the part that is filled counts: the system backs an array's pages when they are written."""
    if config.algorithm.off_policy and config.get("replay_buffer_class") and not config.uses_her:
        return  # A buffer of the user's own may compress, or write to disk.
    if config.algorithm.off_policy:
        key, name, rows = "buffer_size", "replay", min(config.get("buffer_size"), config.n_timesteps)
    elif config.algorithm.takes("n_steps"):
        key, name, rows = "n_steps", "rollout", config.get("n_steps") * config.n_slots
    else:
        return
    row, available = row_bytes(config, facts), available_bytes()
    if (needed := rows * sum(row.values())) > available:
        terms = " + ".join(f"{size(count)} {part}" for part, count in row.items())
        fits = int(0.8 * available / sum(row.values()) / (config.n_slots if key == "n_steps" else 1))
        yield Problem(
            config.where(key),
            f"{config.spell(key)}: the {name} buffer will fill {rows:,} steps x ({terms}) = {size(needed)} "
            f"of memory, and {size(available)} is available.",
            f"{key}:{fits} would fit.",
        )
