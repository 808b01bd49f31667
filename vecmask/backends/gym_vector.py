"""`--vec-env native`: an env's own Gymnasium vector implementation, in each of its autoreset modes."""

import inspect
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import load_env_creator
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array

from vecmask.backends.base import BackendConfig, Info
from vecmask.backends.library import ZOO_ATARI, default_threads, library_kwargs, unbatch
from vecmask.backends.vectorised import RawStep, Rows, VectorisedBackend
from vecmask.config.algorithms import ABLE_TO_SKIP
from vecmask.config.plan import EnvSource
from vecmask.config.references import Factory
from vecmask.config.run_config import RunConfig
from vecmask.envs import attributes, registry
from vecmask.envs.old_gym import refuse_old_spaces
from vecmask.envs.shapes import check_fit
from vecmask.envs.wrappers import layers
from vecmask.errors import ConfigError, Problem, WorkerError
from vecmask.nested import Obs, put, take
from vecmask.seeds import small_seed

_CALIBRATION_STEPS = 20


class GymVectorBackend(VectorisedBackend):
    has_invalid_rows = True
    seeds_each_env = False

    def __init__(self, env: gym.vector.VectorEnv, config: BackendConfig) -> None:
        self.env, self.name, self.render_mode = env, config.recipe.source.target, env.render_mode
        try:
            self._mode = AutoresetMode(env.metadata.get("autoreset_mode"))
        except ValueError:
            what = f"{self.name} does not say how it ends an episode, and a guess would corrupt transitions."
            fix = 'Set metadata["autoreset_mode"] to an AutoresetMode.'
            raise ConfigError(Problem("--env", what, fix)) from None
        self.shows_final_state = self._mode != AutoresetMode.SAME_STEP
        self._trust_reset_mask(config.recipe.source.obeys_reset_mask)
        self._first_rows = Rows(None, [])
        spaces = env.single_observation_space, env.single_action_space
        refuse_old_spaces(*spaces)
        self._batch_space = batch_space(spaces[0], env.num_envs)
        super().__init__(env.num_envs, spaces, config.masks, **self._options(config))

    @classmethod
    def from_config(cls, config: BackendConfig) -> "GymVectorBackend":
        source, n_envs, kwargs = config.recipe.source, config.n_envs, library_kwargs(config)
        config.recipe.import_modules()
        if source.is_atari:
            return AleBackend(config, ZOO_ATARI | default_threads(n_envs) | kwargs)
        make: Any = source.load() if source.is_path else gym.spec(source.target).vector_entry_point
        takes = inspect.signature(load_env_creator(make) if isinstance(make, str) else make).parameters
        wanted = {"autoreset_mode": AutoresetMode.SAME_STEP, "render_mode": config.recipe.render_mode}
        kwargs = {key: value for key, value in wanted.items() if key in takes and value} | kwargs
        env = make(num_envs=n_envs, **kwargs) if source.is_path else _make_vec(config, kwargs)
        if not isinstance(env, gym.vector.VectorEnv) or env.num_envs != n_envs:
            what = f"{source.target}(num_envs={n_envs}) gave {env}, not a Gymnasium VectorEnv of that size."
            raise ConfigError(Problem("--env", what, "For a single env, use --vec-env subproc."))
        return cls(env, config)

    @classmethod
    def find_env(cls, name: str, gym_packages: Sequence[str], factory: Factory | None = None) -> EnvSource:
        source = registry.find_env(name, gym_packages, factory)
        if not source.is_multi_agent and (source.is_path or gym.registry[source.target].vector_entry_point):
            return replace(source, api="native")
        game = re.split("NoFrameskip|Deterministic|-", name)[0]
        fix = f"Use ALE/{game}-v5." if source.is_atari else "Use --vec-env subproc."
        raise ConfigError(Problem("--vec-env", f"{name} has no vector implementation of its own.", fix))

    def _rows(self, obs: Obs, info: Info) -> Rows:
        check_fit(obs, self._batch_space)
        # Copied: an env may write each step into the same arrays.
        return Rows(take(obs, slice(None)), unbatch(info, self.num_envs))

    def _reset_all(self, seeds: Sequence[int] | None, options: Info | None) -> Rows:
        seed = None if seeds is None else small_seed(seeds[0])
        return self._rows(*self.env.reset(seed=seed, **{"options": options} if options else {}))

    def _reset_live(self, ids: np.ndarray) -> Rows:
        if len(ids) == self.num_envs:
            return _some(self._reset_all(None, None), ids)
        if not self.obeys_reset_mask:
            raise ValueError("it is not known to obey reset_mask, so its envs cannot be reset apart")
        return _some(self._reset_all(None, {"reset_mask": np.isin(self._all, ids)}), ids)

    def _next_episodes(self, ids: np.ndarray) -> Rows | None:
        if self._mode == AutoresetMode.SAME_STEP:
            return _some(self._first_rows, ids)
        return None if self.resets_cost_a_step and len(ids) < self.num_envs else self._reset_live(ids)

    def _step(self, actions: np.ndarray, ids: np.ndarray) -> RawStep:
        if not np.array_equal(ids, self._all):
            raise ValueError("a Gymnasium vector env steps all its envs together")
        obs, rewards, terminated, truncated, info = self.env.step(self._batched(actions))
        terminated, truncated = np.array(terminated, dtype=bool), np.array(truncated, dtype=bool)
        rows, dones = self._rows(obs, info), terminated | truncated
        if self._mode == AutoresetMode.SAME_STEP and dones.any():
            self._first_rows = Rows(take(rows.obs, slice(None)), list(rows.infos))
            for index, own in enumerate(self._first_rows.infos):
                final_obs, final_info = own.pop("final_obs", None), own.pop("final_info", None)
                if dones[index] and final_obs is None:
                    what = "it ended an episode in same-step mode with no info['final_obs']"
                    raise WorkerError(f"env {index}: {what}. Put the final observation there.", index, what)
                if dones[index]:
                    check_fit(final_obs, self.observation_space)
                    put(rows.obs, index, final_obs)
                    rows.infos[index] = dict(final_info or {})
        return RawStep(rows, np.asarray(rewards), terminated, truncated, np.asarray(rewards), dones)

    def _batched(self, actions: np.ndarray) -> Any:
        """Gymnasium takes a Tuple or Dict of batches, where the contract has a Tuple or Dict for each env."""
        if self.action_space.shape is not None:
            return actions
        out: Any = create_empty_array(self.action_space, self.num_envs)
        return concatenate(self.action_space, actions, out)

    def _layers(self) -> list[Any]:
        found = super()._layers()
        single_envs = getattr(self.env.unwrapped, "envs", None)  # SyncVectorEnv holds real envs.
        if isinstance(single_envs, Sequence) and single_envs:
            found.extend(layers(single_envs[0]))
        return found

    def _for_each_env(self, name: str) -> Any:
        # SyncVectorEnv holds real envs, and calls their methods.
        envs = None if attributes.has_attr(self.env, name) else getattr(self.env.unwrapped, "envs", None)
        if envs and all(env.has_wrapper_attr(name) for env in envs):
            return list(self.env.unwrapped.call(name))
        return super()._for_each_env(name)

    def _render(self, ids: Sequence[int]) -> list[Any]:
        frames = self.env.render()
        return [None if frames is None else frames[index] for index in ids]

    def _trust_reset_mask(self, obeys: bool) -> None:
        self.obeys_reset_mask = bool(obeys)
        self.resets_cost_a_step = self._mode != AutoresetMode.SAME_STEP and not obeys

    def calibrate(self) -> None:
        """See whether env 1 stays where it has got to while env 0 is reset. Without proof, it does not."""
        if self._mode == AutoresetMode.SAME_STEP:
            return
        start = now = take(self.obs, 1)
        self.autoreset = False
        for _ in range(_CALIBRATION_STEPS):
            now = take(self.step_randomly(self.masks()).obs, 1)
            if self._finished.any() or not data_equivalence(now, start, exact=True):
                break
        self.autoreset = True
        with suppress(Exception):
            after = take(self._reset_all(None, {"reset_mask": self._all == 0}).obs, 1)
            has_moved = not data_equivalence(now, start, exact=True)
            self._trust_reset_mask(has_moved and data_equivalence(after, now, exact=True))
        self.reset()

    def check(self, config: RunConfig) -> Iterator[Problem]:
        if self.obeys_reset_mask:
            return
        if config.get("on_empty_mask") == "end_episode":
            what = "on_empty_mask: end_episode must reset single envs, and this batch is not known to."
            yield Problem(config.where("on_empty_mask"), what, "End the episode in the env.")
        way_out = "Give it a same-step mode, have it obey reset_mask, or use --vec-env subproc."
        if self._mode == AutoresetMode.DISABLED and max(config.n_envs, config.n_eval_envs) > 1:
            what = f"{config.env} never resets by itself, and ignores reset_mask."
            yield Problem("--vec-env", what, way_out)
        elif self.resets_cost_a_step and config.n_envs > 1 and not config.skips_invalid_rows:
            what = (
                f"{config.env} resets on the next step and ignores reset_mask, so each episode leaves a "
                f"made-up transition, and {config.learner_name} would learn from it."
            )
            yield Problem("--vec-env", what, f"{ABLE_TO_SKIP} leave those out. {way_out}")


class AleBackend(GymVectorBackend):
    """ale-py's `AtariVectorEnv`, with reward clipping and episodic life done here.

    Its own would hide the score, and start the whole game again after each life.
    """

    def __init__(self, config: BackendConfig, kwargs: Info) -> None:
        self._episodic_life, clips = kwargs.pop("episodic_life"), kwargs.pop("reward_clip")
        self._clips_rewards = kwargs.get("reward_clipping", clips)
        if "frame_skip" in kwargs:
            kwargs["frameskip"] = kwargs.pop("frame_skip")
        ours = {"autoreset_mode": AutoresetMode.SAME_STEP, "reward_clipping": False, "batch_size": 0}
        super().__init__(_make_vec(config, kwargs | ours), config)

    def _rows(self, obs: Obs, info: Info) -> Rows:
        self._lives = info["lives"].copy()
        return super()._rows(obs, info)

    def _step(self, actions: np.ndarray, ids: np.ndarray) -> RawStep:
        before, step = self._lives, super()._step(actions, ids)
        lost_a_life = self._episodic_life & (self._lives > 0) & (self._lives < before) & ~step.game_over
        if lost_a_life.any() and not step.game_over.any():
            self._first_rows = Rows(step.rows.obs, [dict(info) for info in step.rows.infos])
        rewards = np.sign(step.rewards) if self._clips_rewards else step.rewards
        return step._replace(rewards=rewards, terminated=step.terminated | lost_a_life)


def _make_vec(config: BackendConfig, kwargs: Info) -> gym.vector.VectorEnv:
    return gym.make_vec(gym.spec(config.recipe.source.target), config.n_envs, "vector_entry_point", **kwargs)


def _some(rows: Rows, ids: np.ndarray) -> Rows:
    return Rows(take(rows.obs, ids), [rows.infos[index] for index in ids.tolist()])
