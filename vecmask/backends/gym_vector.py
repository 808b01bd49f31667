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

from vecmask.backends.contract import BackendConfig, Info
from vecmask.backends.vector_library import (
    ZOO_ATARI,
    RawStep,
    Rows,
    VectorisedBackend,
    default_threads,
    library_kwargs,
    unbatch,
)
from vecmask.config.algorithms import ABLE_TO_SKIP
from vecmask.config.plan import EnvSource
from vecmask.config.references import Factory
from vecmask.config.run_config import RunConfig
from vecmask.envs import registry
from vecmask.envs.shapes import check_fit
from vecmask.envs.wrappers import has_attr, layers
from vecmask.errors import ConfigError, Problem, WorkerError
from vecmask.nested import Obs, put, take
from vecmask.seeds import small_seed

_CALIBRATION_STEPS = 20


class GymVectorBackend(VectorisedBackend):
    """A Gymnasium `VectorEnv`, made to reset a finished env in the same step wherever it can."""

    has_invalid_rows = True
    seeds_each_env = False

    def __init__(self, env: gym.vector.VectorEnv, config: BackendConfig) -> None:
        self.env = env
        self.name = config.recipe.source.target
        self.render_mode = env.render_mode
        try:
            self._mode = AutoresetMode(env.metadata.get("autoreset_mode"))
        except ValueError:
            what = f"{self.name} does not say how it ends an episode, and a guess would corrupt transitions."
            fix = 'Set metadata["autoreset_mode"] to an AutoresetMode.'
            raise ConfigError(Problem("--env", what, fix, code="autoreset-mode")) from None
        self.shows_final_state = self._mode != AutoresetMode.SAME_STEP
        self._trust_reset_mask(config.recipe.source.obeys_reset_mask)
        self._first_rows = Rows(None, [])
        """In same-step mode, the last step as the library gave it, with the new episodes' first rows."""
        spaces = env.single_observation_space, env.single_action_space
        registry.refuse_old_spaces(*spaces)
        self._batch_space = batch_space(spaces[0], env.num_envs)
        super().__init__(env.num_envs, spaces, config.masks, **self._options(config))

    @classmethod
    def from_config(cls, config: BackendConfig) -> "GymVectorBackend":
        source = config.recipe.source
        n_envs = config.n_envs
        kwargs = library_kwargs(config)
        config.recipe.import_modules()
        if source.is_atari:
            return AleBackend(config, ZOO_ATARI | default_threads(n_envs) | kwargs)
        if source.is_path:
            factory = source.load()
            env = factory(num_envs=n_envs, **_preferred_kwargs(factory, config) | kwargs)
        else:
            entry_point = gym.spec(source.target).vector_entry_point
            env = _make_vec(config, _preferred_kwargs(entry_point, config) | kwargs)
        if not isinstance(env, gym.vector.VectorEnv) or env.num_envs != n_envs:
            what = f"{source.target}(num_envs={n_envs}) gave {env}, not a Gymnasium VectorEnv of that size."
            fix = "For a single env, use --vec-env subproc."
            raise ConfigError(Problem("--env", what, fix, code="wrong-backend"))
        return cls(env, config)

    @classmethod
    def find_env(cls, name: str, gym_packages: Sequence[str], factory: Factory | None = None) -> EnvSource:
        source = registry.find_env(name, gym_packages, factory)
        spec = gym.registry.get(source.target)  # It has none for an id of the old gym's.
        is_registered_as_a_batch = spec is not None and spec.vector_entry_point is not None
        if not source.is_multi_agent and (source.is_path or is_registered_as_a_batch):
            return replace(source, api="native")
        what = f"{name} has no vector implementation of its own."
        fix = "Use --vec-env subproc."
        if source.is_atari:
            game = re.split("NoFrameskip|Deterministic|-", name)[0]
            fix = f"Use ALE/{game}-v5."
        raise ConfigError(Problem("--vec-env", what, fix, code="wrong-backend"))

    def _rows(self, obs: Obs, info: Info) -> Rows:
        check_fit(obs, self._batch_space)
        # Copied: an env may write each step into the same arrays.
        return Rows(take(obs, slice(None)), unbatch(info, self.num_envs))

    def _reset_all(self, seeds: Sequence[int] | None, options: Info | None) -> Rows:
        arguments: Info = {"seed": None}
        if seeds is not None:
            arguments["seed"] = small_seed(seeds[0])
        if options:
            arguments["options"] = options
        return self._rows(*self.env.reset(**arguments))

    def _reset_live(self, ids: np.ndarray) -> Rows:
        if len(ids) == self.num_envs:
            return _rows_of(ids, self._reset_all(None, None))
        if not self.obeys_reset_mask:
            raise ValueError("it is not known to obey reset_mask, so its envs cannot be reset apart")
        return _rows_of(ids, self._reset_all(None, {"reset_mask": np.isin(self._all, ids)}))

    def _next_episodes(self, ids: np.ndarray) -> Rows | None:
        if self._mode == AutoresetMode.SAME_STEP:
            return _rows_of(ids, self._first_rows)
        if self.resets_cost_a_step and len(ids) < self.num_envs:
            return None
        return self._reset_live(ids)

    def _step(self, actions: np.ndarray, ids: np.ndarray) -> RawStep:
        if not np.array_equal(ids, self._all):
            raise ValueError("a Gymnasium vector env steps all its envs together")
        obs, rewards, terminated, truncated, info = self.env.step(self._batched(actions))
        rewards = np.asarray(rewards)
        terminated = np.array(terminated, dtype=bool)
        truncated = np.array(truncated, dtype=bool)
        dones = terminated | truncated
        rows = self._rows(obs, info)
        if self._mode == AutoresetMode.SAME_STEP and dones.any():
            self._first_rows = Rows(take(rows.obs, slice(None)), list(rows.infos))
            self._put_back_final_steps(rows, dones)
        return RawStep(rows, rewards, terminated, truncated, rewards, dones)

    def _put_back_final_steps(self, rows: Rows, dones: np.ndarray) -> None:
        """Move each final observation and info from the info, where same-step mode has it, into the rows."""
        for index, info in enumerate(self._first_rows.infos):
            final_obs = info.pop("final_obs", None)
            final_info = info.pop("final_info", None)
            if not dones[index]:
                continue
            if final_obs is None:
                what = "it ended an episode in same-step mode with no info['final_obs']"
                raise WorkerError(f"env {index}: {what}. Put the final observation there.", index, what)
            check_fit(final_obs, self.observation_space)
            put(rows.obs, index, final_obs)
            rows.infos[index] = dict(final_info or {})

    def _batched(self, actions: np.ndarray) -> Any:
        """Turn a Tuple or Dict for each env into the Tuple or Dict of batches that Gymnasium takes."""
        if self.action_space.shape is not None:
            return actions
        out: Any = create_empty_array(self.action_space, self.num_envs)
        return concatenate(self.action_space, actions, out)

    def _layers(self) -> list[Any]:
        objects = super()._layers()
        single_envs = getattr(self.env.unwrapped, "envs", None)  # SyncVectorEnv holds real envs.
        if isinstance(single_envs, Sequence) and single_envs:
            objects.extend(layers(single_envs[0]))
        return objects

    def _for_each_env(self, name: str) -> Any:
        if not has_attr(self.env, name):
            single_envs = getattr(self.env.unwrapped, "envs", None)
            if single_envs and all(env.has_wrapper_attr(name) for env in single_envs):
                return list(self.env.unwrapped.call(name))
        return super()._for_each_env(name)

    def _render(self, ids: Sequence[int]) -> list[Any]:
        frames = self.env.render()
        if frames is None:
            return [None] * len(ids)
        return [frames[index] for index in ids]

    def _trust_reset_mask(self, obeys: bool) -> None:
        self.obeys_reset_mask = bool(obeys)
        self.resets_cost_a_step = self._mode != AutoresetMode.SAME_STEP and not obeys

    def calibrate(self) -> None:
        """See whether env 1 stays where it has got to while env 0 is reset. Without proof, it does not."""
        if self._mode == AutoresetMode.SAME_STEP:
            return
        start = take(self.obs, 1)
        self.autoreset = False
        for _ in range(_CALIBRATION_STEPS):
            before = take(self.step_randomly(self.masks()).obs, 1)
            if self._finished.any() or not data_equivalence(before, start, exact=True):
                break
        self.autoreset = True
        with suppress(Exception):
            after = take(self._reset_all(None, {"reset_mask": self._all == 0}).obs, 1)
            has_moved = not data_equivalence(before, start, exact=True)
            self._trust_reset_mask(has_moved and data_equivalence(after, before, exact=True))
        self.reset()

    def check(self, config: RunConfig) -> Iterator[Problem]:
        if self.obeys_reset_mask:
            return
        if config.params.on_empty_mask == "end_episode":
            what = "on_empty_mask: end_episode must reset single envs, and this batch is not known to."
            fix = "End the episode in the env."
            yield Problem(config.where("on_empty_mask"), what, fix, code="needs-single-envs")
        way_out = "Give it a same-step mode, have it obey reset_mask, or use --vec-env subproc."
        if self._mode == AutoresetMode.DISABLED and max(config.n_envs, config.n_eval_envs) > 1:
            what = f"{config.env} never resets by itself, and ignores reset_mask."
            yield Problem("--vec-env", what, way_out, code="ignores-reset-mask")
        elif self.resets_cost_a_step and config.n_envs > 1 and not config.skips_invalid_rows:
            what = (
                f"{config.env} resets on the next step and ignores reset_mask, so each episode leaves a "
                f"made-up transition, and {config.learner_name} would learn from it."
            )
            fix = f"{ABLE_TO_SKIP} leave those out. {way_out}"
            yield Problem("--vec-env", what, fix, code="needs-our-learner")


class AleBackend(GymVectorBackend):
    """ale-py's `AtariVectorEnv`, with reward clipping and episodic life done here.

    Its own would hide the score, and start the whole game again after each life.
    """

    def __init__(self, config: BackendConfig, kwargs: Info) -> None:
        self._episodic_life = kwargs.pop("episodic_life")
        self._clips_rewards = kwargs.get("reward_clipping", kwargs.pop("reward_clip"))
        if "frame_skip" in kwargs:
            kwargs["frameskip"] = kwargs.pop("frame_skip")
        ours = {"autoreset_mode": AutoresetMode.SAME_STEP, "reward_clipping": False, "batch_size": 0}
        super().__init__(_make_vec(config, kwargs | ours), config)

    def _rows(self, obs: Obs, info: Info) -> Rows:
        self._lives = info["lives"].copy()
        return super()._rows(obs, info)

    def _step(self, actions: np.ndarray, ids: np.ndarray) -> RawStep:
        before = self._lives
        step = super()._step(actions, ids)
        lost_a_life = self._episodic_life & (self._lives > 0) & (self._lives < before) & ~step.game_over
        if lost_a_life.any() and not step.game_over.any():
            self._first_rows = Rows(step.rows.obs, [dict(info) for info in step.rows.infos])
        rewards = step.rewards
        if self._clips_rewards:
            rewards = np.sign(rewards)
        return step._replace(rewards=rewards, terminated=step.terminated | lost_a_life)


def _preferred_kwargs(make: Any, config: BackendConfig) -> Info:
    """Return same-step mode and the run's render mode, as far as a constructor takes them."""
    if isinstance(make, str):
        make = load_env_creator(make)
    parameters = inspect.signature(make).parameters
    wanted = {"autoreset_mode": AutoresetMode.SAME_STEP, "render_mode": config.recipe.render_mode}
    return {key: value for key, value in wanted.items() if key in parameters and value}


def _make_vec(config: BackendConfig, kwargs: Info) -> gym.vector.VectorEnv:
    return gym.make_vec(gym.spec(config.recipe.source.target), config.n_envs, "vector_entry_point", **kwargs)


def _rows_of(ids: np.ndarray, rows: Rows) -> Rows:
    return Rows(take(rows.obs, ids), [rows.infos[index] for index in ids.tolist()])
