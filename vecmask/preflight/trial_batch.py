"""The probe of an env that its own library vectorises, and the rules that only such an env has."""

import time
import warnings
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import AutoresetMode

from vecmask.config.algorithms import ABLE_TO_SKIP
from vecmask.config.plan import EnvSource
from vecmask.config.run_config import RunConfig
from vecmask.envs.batches.batch import Batch
from vecmask.envs.batches.native import NativeEngine
from vecmask.envs.batches.recipe import ATARI_WRAPPER_ARGUMENTS, is_atari_wrapper, make_engine
from vecmask.envs.nested import take
from vecmask.envs.recipe import EnvRecipe
from vecmask.errors import ConfigError, MaskError, Problem
from vecmask.masks.layout import MaskLayout
from vecmask.masks.options import MaskOptions
from vecmask.preflight import env_api
from vecmask.preflight.facts import EnvFacts
from vecmask.preflight.trial_env import MAX_STEPS, PLAY_SECONDS, cannot_be_made, placed

_ENVS = 2


def batch_has_no_single_envs(config: RunConfig, source: EnvSource) -> Iterator[Problem]:
    for wrapper in config.get("env_wrapper", ()):
        if not (
            source.is_atari
            and is_atari_wrapper(wrapper)
            and set(wrapper.kwargs) <= set(ATARI_WRAPPER_ARGUMENTS)
        ):
            what = f"env_wrapper: {wrapper.target} wraps one env, and {source.kind} has only the whole batch."
            yield Problem(config.where("env_wrapper"), what, "Use a vec_env_wrapper, or --vec-env subproc.")


class TrialBatch:
    def __init__(self, config: RunConfig, source: EnvSource, evaluating: bool) -> None:
        self._config, self._recipe = config, EnvRecipe.of(config, source, evaluating)
        self._rng = np.random.default_rng(0)

    def begin(self) -> EnvFacts:
        warnings.simplefilter("ignore")
        config = self._config
        if problems := list(batch_has_no_single_envs(config, self._recipe.source)):
            raise ConfigError(*problems)
        try:
            engine = self._engine = make_engine(self._recipe, _ENVS, 0, config.get("frame_stack"), 1)
        except ConfigError:
            raise
        except Exception as error:
            raise cannot_be_made(config, error) from None
        facts = self._facts = EnvFacts(engine.observation_space, engine.action_space)
        facts.frames_are_stacked = self._recipe.source.stacks_its_frames
        facts.has_compute_reward = hasattr(engine.env.unwrapped, "compute_reward")
        facts.episode_steps = getattr(engine.env.unwrapped, "max_episode_steps", None)
        self._masks = MaskOptions.of(config)
        if self._masks.kind == "batch":
            facts.mask, self._masks = self._masks.label, MaskOptions("none")
        return facts

    def play(self) -> EnvFacts:
        facts = self._facts
        try:
            try:
                self._try()
            except MaskError as error:
                facts.mask_fault, self._masks = str(error), MaskOptions("none")
                if not self._config.algorithm.masks:
                    self._try()
        except ConfigError as error:
            facts.problems += error.problems
        except env_api.BrokenApi as broken:
            facts.problems.append(Problem("--env", broken.what, broken.fix))
        except Exception as error:
            facts.problems.append(
                Problem("--env", f"{self._config.env} raised {placed(error)}", "Fix the env.")
            )
        return facts

    def _try(self) -> None:
        facts, engine = self._facts, self._engine
        first, batch = self._start().obs, self._start()
        facts.observation = take(batch.obs, 0)
        env_api.check_observation("reset", facts.observation, facts.observation_space)
        if not env_api.same(first, batch.obs):
            what = f"{self._config.env} ignores its seed: two resets with one seed went different ways."
            facts.warnings.append(Problem("--env", what, "Its runs cannot be repeated."))
        if batch.decoder is not None:
            facts.mask, facts.mask_format = batch.decoder.label, batch.decoder.options.format
        elif facts.mask != "none":
            return  # Only the model check can ask a function of the batch what is legal.
        if isinstance(engine, NativeEngine) and engine.mode != AutoresetMode.SAME_STEP:
            facts.obeys_reset_mask = self._obeys_reset_mask(batch)
            engine.spends_a_step_on_resets = not facts.obeys_reset_mask
            batch = self._start()
        facts.problems += self._episode_ends_can_be_right()
        deadline = time.monotonic() + PLAY_SECONDS
        for _ in range(0 if facts.problems else MAX_STEPS // 2):
            rewards, *_ = batch.step(self._actions(batch), batch.ids)
            env_api.check_form("step", (None, rewards[0], False, False, {}))
            env_api.check_observation("step", take(batch.obs, 0), facts.observation_space)
            if time.monotonic() > deadline:
                break

    def _start(self) -> Batch:
        batch = Batch(self._engine, self._masks)
        batch.reset(range(1, _ENVS + 1))
        return batch

    def _actions(self, batch: Batch) -> np.ndarray:
        space = self._engine.action_space
        if batch.decoder is None:
            space.seed(int(self._rng.integers(2**31)))
            return np.stack([space.sample() for _ in batch.ids])
        return np.stack([MaskLayout(space).sample(mask, self._rng) for mask in batch.decoder.masks])

    def _obeys_reset_mask(self, batch: Batch) -> bool:
        """Whether env 1 stays where it has got to while env 0 is reset. Without proof, it does not."""
        engine, start = self._engine, take(batch.obs, 1)
        batch.autoreset = False
        for _ in range(MAX_STEPS // 10):
            batch.step(self._actions(batch), batch.ids)
            if batch.finished.any() or not _equal(take(batch.obs, 1), start):
                break
        with suppress(Exception):
            after: Any = engine.reset(options={"reset_mask": np.array([True, False])}).obs
            return not _equal(take(batch.obs, 1), start) and _equal(take(after, 1), take(batch.obs, 1))
        return False

    def _episode_ends_can_be_right(self) -> Iterator[Problem]:
        config, engine, facts = self._config, self._engine, self._facts
        if not isinstance(engine, NativeEngine):
            return
        facts.has_final_masks = engine.shows_final_state or not facts.mask.startswith("env:")
        way_out = "Give it a same-step mode, have it obey reset_mask, or use --vec-env subproc."
        if config.get("on_empty_mask") == "end_episode" and not facts.obeys_reset_mask:
            what = (
                "on_empty_mask: end_episode must reset single envs, and this batch is not known to do that."
            )
            yield Problem(config.where("on_empty_mask"), what, "End the episode in the env.")
        if not engine.spends_a_step_on_resets or max(config.n_envs, config.n_eval_envs) == 1:
            return
        if engine.mode == AutoresetMode.DISABLED:
            yield Problem(
                "--vec-env", f"{config.env} never resets by itself, and ignores reset_mask.", way_out
            )
        elif config.n_envs > 1 and not config.skips_invalid_rows:
            what = (
                f"{config.env} resets on the next step and ignores reset_mask, so each episode leaves a "
                f"made-up transition, and {config.learner_name} would learn from it."
            )
            yield Problem("--vec-env", what, f"{ABLE_TO_SKIP} leave those out. {way_out}")

    def try_a_second(self) -> str:
        return ""

    def close(self) -> None:
        with suppress(Exception):
            self._engine.env.close()


def _equal(first: Any, second: Any) -> bool:
    return data_equivalence(first, second, exact=True)
