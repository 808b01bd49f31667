"""A Gymnasium vector env as an `Engine`, in each of its autoreset modes."""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode

from vecmask.envs.batches.engine import Engine, Rows, Step, unbatch
from vecmask.envs.nested import put, take
from vecmask.envs.seeding import small_seed
from vecmask.errors import ConfigError, Problem, WorkerError


class NativeEngine(Engine):
    """:param obeys_reset_mask: `reset(options={"reset_mask": ...})` is known to reset only those envs"""

    def __init__(self, env: gym.vector.VectorEnv, name: str, obeys_reset_mask: bool = False) -> None:
        self.env, self.name, self.n_envs, self.render_mode = env, name, env.num_envs, env.render_mode
        self.observation_space, self.action_space = env.single_observation_space, env.single_action_space
        try:
            self.mode = AutoresetMode(env.metadata.get("autoreset_mode"))
        except ValueError:
            what = f"{name} does not say how it ends an episode, and a guess would corrupt the transitions."
            raise ConfigError(
                Problem("--env", what, 'Set metadata["autoreset_mode"] to an AutoresetMode.')
            ) from None
        self.shows_final_state = self.mode != AutoresetMode.SAME_STEP
        self.spends_a_step_on_resets = self.mode == AutoresetMode.NEXT_STEP and not obeys_reset_mask
        self._first_rows = Rows(None, [])

    def _rows(self, obs: Any, info: dict[str, Any]) -> Rows:
        # Copied: an env may write each step into the same arrays.
        return Rows(take(obs, slice(None)), unbatch(info, self.n_envs))

    def reset(self, seeds: Sequence[int] | None = None, options: dict[str, Any] | None = None) -> Rows:
        seed = None if seeds is None else small_seed(seeds[0])
        return self._rows(*self.env.reset(seed=seed, **{"options": options} if options else {}))

    def step(self, actions: np.ndarray, ids: np.ndarray) -> Step:
        obs, rewards, terminated, truncated, info = self.env.step(np.asarray(actions))
        terminated, truncated = np.array(terminated, dtype=bool), np.array(truncated, dtype=bool)
        rows, dones = self._rows(obs, info), terminated | truncated
        if self.mode == AutoresetMode.SAME_STEP and dones.any():
            self._first_rows = Rows(take(rows.obs, slice(None)), list(rows.infos))
            for index in dones.nonzero()[0].tolist():
                first_info = rows.infos[index]
                if first_info.get("final_obs") is None:
                    what = "it ended an episode in same-step mode with no info['final_obs']"
                    raise WorkerError(f"env {index}: {what}. Put the final observation there.", index, what)
                put(rows.obs, index, first_info.pop("final_obs"))
                rows.infos[index] = dict(first_info.pop("final_info", None) or {})
            for live in rows.infos:
                live.pop("final_obs", None)
                live.pop("final_info", None)
        return Step(rows, np.asarray(rewards), terminated, truncated, np.asarray(rewards), dones)

    def restart(self, ids: np.ndarray) -> Rows | None:
        if self.mode == AutoresetMode.SAME_STEP:
            return _some(self._first_rows, ids)
        return None if self.spends_a_step_on_resets and len(ids) < self.n_envs else self.abandon(ids)

    def abandon(self, ids: np.ndarray) -> Rows:
        if len(ids) == self.n_envs:
            return _some(self.reset(), ids)
        return _some(self.reset(options={"reset_mask": np.isin(np.arange(self.n_envs), ids)}), ids)

    def each_env(self, name: str) -> Any:
        try:
            return super().each_env(name)
        except AttributeError:
            # SyncVectorEnv holds real envs, and calls their methods.
            if not all(
                env.has_wrapper_attr(name) for env in getattr(self.env.unwrapped, "envs", None) or [gym.Env()]
            ):
                raise
            return list(self.env.unwrapped.call(name))

    def render(self, ids: Sequence[int]) -> list[Any]:
        frames = self.env.render()
        return [None if frames is None else frames[index] for index in ids]


def _some(rows: Rows, ids: np.ndarray) -> Rows:
    return Rows(take(rows.obs, ids), [rows.infos[index] for index in ids.tolist()])


class AleEngine(NativeEngine):
    """ale-py's `AtariVectorEnv`, made with no clipping and no episodic life.

    Both are done here. Its own would hide the score, and start the whole game again after each life.
    """

    def __init__(self, env: gym.vector.VectorEnv, name: str, episodic_life: bool, reward_clip: bool) -> None:
        super().__init__(env, name)
        self._episodic_life, self._reward_clip = episodic_life, reward_clip

    def _rows(self, obs: Any, info: dict[str, Any]) -> Rows:
        self._lives = info["lives"].copy()
        return super()._rows(obs, info)

    def step(self, actions: np.ndarray, ids: np.ndarray) -> Step:
        before, step = self._lives, super().step(actions, ids)
        lost_a_life = self._episodic_life & (self._lives > 0) & (self._lives < before) & ~step.game_over
        if lost_a_life.any() and not step.game_over.any():
            self._first_rows = Rows(step.rows.obs, [dict(info) for info in step.rows.infos])
        rewards = np.sign(step.rewards) if self._reward_clip else step.rewards
        return step._replace(rewards=rewards, terminated=step.terminated | lost_a_life)
