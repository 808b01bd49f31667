"""SB3's episode ends, masks and episode statistics, over any `Engine`."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from vecmask.backends.base import NO_TRANSITION
from vecmask.envs.batches.engine import Engine, Infos, Rows
from vecmask.envs.episode_log import EpisodeLog
from vecmask.envs.final_frame import FINAL_FRAME
from vecmask.envs.nested import put, take
from vecmask.errors import ConfigError, Problem
from vecmask.masks.batch import BatchDecoder, check_count, find_source
from vecmask.masks.layout import MASKABLE_SPACES, MaskLayout
from vecmask.masks.options import MaskOptions
from vecmask.masks.reader import mask_error
from vecmask.masks.sources import Absent


class Batch:
    """Methods take the ids of some envs, and give a row for each. `obs` and `masks` have those of all."""

    def __init__(
        self,
        engine: Engine,
        masks: MaskOptions,
        autoreset: bool = True,
        monitor_dir: Path | None = None,
        info_keywords: Sequence[str] = (),
    ) -> None:
        if masks.kind in ("fn", "batch"):
            what = f"{masks.label} cannot be given one env: {engine.name} is a whole batch."
            raise ConfigError(Problem("action_mask", what, "Use batch:pkg.mod.name, or VecActionMasker."))
        self.engine, self.autoreset, self.ids = engine, autoreset, np.arange(engine.n_envs)
        self.obs: Any = None
        self.keeps_final_frames = False
        self.reset_infos: Infos = [{} for _ in self.ids]
        self.finished = np.zeros(engine.n_envs, dtype=bool)
        self._are_stuck = np.zeros(engine.n_envs, dtype=bool)
        self.decoder: BatchDecoder | None = None
        self._wanted = masks
        self._steps = 0
        self._returns, self._lengths = np.zeros(engine.n_envs), np.zeros(engine.n_envs, dtype=int)
        files = (monitor_dir and monitor_dir / f"{index}.monitor.csv" for index in self.ids)
        self._logs = [EpisodeLog(file, engine.name, info_keywords) for file in files]

    def reset(self, seeds: Sequence[int] | None = None, options: dict[str, Any] | None = None) -> None:
        rows = self.engine.reset(seeds, options)
        if self.obs is None and isinstance(self.engine.action_space, MASKABLE_SPACES):
            layout = MaskLayout(self.engine.action_space)
            found = find_source(self._wanted, layout, lambda source: self._fetch(source, rows, self.ids))
            self.decoder = None if found.kind == "none" else BatchDecoder(layout, found, len(self.ids))
        self._returns[:] = self._lengths[:] = 0
        self._begin(self.ids, rows)

    def reset_some(self, ids: np.ndarray) -> None:
        """A finished env goes on to its next episode, and any other drops the one that it is in."""
        has_ended = self.finished[ids] & ~self._are_stuck[ids]
        finished, live = ids[has_ended], ids[~has_ended]
        if len(finished) and (rows := self.engine.restart(finished)):
            self._begin(finished, rows)
        if len(live):
            self._returns[live] = self._lengths[live] = 0
            self._begin(live, self.engine.abandon(live))

    def _store(self, ids: np.ndarray, obs: Any) -> None:
        """Never in place, so that `obs` can be handed out with no copy."""
        if ids is self.ids:
            self.obs = obs
        else:
            put(changed := take(self.obs, slice(None)), ids, obs)
            self.obs = changed

    def _begin(self, ids: np.ndarray, rows: Rows) -> None:
        self._store(ids, rows.obs)
        self.finished[ids] = self._are_stuck[ids] = False
        for index, info in zip(ids.tolist(), rows.infos, strict=True):
            self.reset_infos[index] = info
        self._take_masks(rows, ids, np.ones(len(ids), dtype=bool), np.zeros_like(self._lengths))

    def step(self, actions: np.ndarray, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray, Infos]:
        """Rewards, dones and infos. An env that had finished gives a row that is no transition."""
        idle = self.finished[ids]
        if len(ids) and not idle.any():
            return self._step(actions, ids, idle)
        rewards, dones = np.zeros(len(ids), np.float32), np.ones(len(ids), dtype=bool)
        infos = [
            self._void(index) if is_idle else {} for index, is_idle in zip(ids.tolist(), idle, strict=True)
        ]
        moving = np.ones_like(idle) if self.engine.spends_a_step_on_resets else ~idle
        if moving.any():
            stepped = self._step(np.asarray(actions)[moving], ids[moving], idle[moving])
            for row, reward, done, info in zip(moving.nonzero()[0], *stepped, strict=True):
                if not idle[row]:
                    rewards[row], dones[row], infos[row] = reward, done, info
        return rewards, dones, infos

    def _void(self, index: int) -> dict[str, Any]:
        return {
            NO_TRANSITION: True,
            "TimeLimit.truncated": False,
            "terminal_observation": take(self.obs, index),
        }

    def _step(
        self, actions: np.ndarray, ids: np.ndarray, resetting: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, Infos]:
        step = self.engine.step(actions, ids)
        rows, dones, infos = step.rows, step.terminated | step.truncated, step.rows.infos
        self._store(ids, rows.obs)
        self._steps += 1
        self._returns[ids] += step.scores * ~resetting
        self._lengths[ids] += ~resetting
        self.finished[ids] = dones
        for row in resetting.nonzero()[0]:
            self.reset_infos[ids[row]] = dict(infos[row])
        stuck = self._take_masks(rows, ids, ~dones, self._lengths)
        for info in infos:
            info["TimeLimit.truncated"] = False
        if stuck or dones.any():
            is_stuck = np.isin(ids, stuck)
            for row in (dones | is_stuck).nonzero()[0].tolist():
                self._end(int(ids[row]), infos[row], step.game_over[row] or is_stuck[row])
                if step.truncated[row] and not step.terminated[row]:
                    self._truncate(rows, ids, row)
            dones |= is_stuck
            self.finished[stuck] = self._are_stuck[stuck] = True
            if self.autoreset:
                self.reset_some(ids[dones])
        return step.rewards.astype(np.float32), dones, infos

    def _end(self, index: int, info: dict[str, Any], is_over: bool) -> None:
        info["terminal_observation"] = take(self.obs, index)
        if self.keeps_final_frames and index == 0 and self.engine.shows_final_state:
            (info[FINAL_FRAME],) = self.engine.render([0])
        if self.decoder is not None:
            self.decoder.masks[index] = True  # While it stays finished, any action will do.
        if is_over:
            info["episode"] = self._logs[index].record(
                float(self._returns[index]), int(self._lengths[index]), info
            )
            self._returns[index] = self._lengths[index] = 0

    def _truncate(self, rows: Rows, ids: np.ndarray, row: int) -> None:
        info = rows.infos[row]
        info["TimeLimit.truncated"] = True
        if self.decoder is None or (self.decoder.options.kind == "env" and not self.engine.shows_final_state):
            return
        with suppress(Absent):
            mask = self.decoder.final(self._fetch(self.decoder.options, rows, ids, [row])[0])
            if mask is not None and self.engine.hides_late_terminations and not mask.any():
                info["TimeLimit.truncated"] = False
            elif mask is not None:
                info["terminal_action_mask"] = mask

    def _take_masks(self, rows: Rows, ids: np.ndarray, live: np.ndarray, ages: np.ndarray) -> list[int]:
        if self.decoder is None or not live.any():
            return []
        try:
            values = self._fetch(self.decoder.options, rows, ids, live.nonzero()[0].tolist())
        except Absent as fault:
            first = int(ids[live][0])
            raise mask_error(fault, self.decoder.label, first, self._steps, int(ages[first])) from None
        return self.decoder.take(values, ids[live], self._steps, ages)

    def _fetch(self, source: MaskOptions, rows: Rows, ids: np.ndarray, some: list[int] | None = None) -> Any:
        some = list(range(len(ids))) if some is None else some
        try:
            if source.kind == "info":
                return [rows.infos[row][source.name] for row in some]
            if source.kind == "obs":
                return rows.obs[source.name][some]
            everyone = self.engine.each_env(source.name)
        except (KeyError, IndexError, AttributeError):
            raise Absent("is not there for every live env, after both reset() and step().") from None
        check_count(everyone, len(self.ids), source.label, self._steps)
        return (
            everyone[ids[some]] if type(everyone) is np.ndarray else [everyone[index] for index in ids[some]]
        )

    def close(self) -> None:
        for log in self._logs:
            log.close()
        self.engine.env.close()
