"""The probe's dealings with the mask: find it, settle its format, and play by it."""

from dataclasses import replace
from typing import Any

import gymnasium as gym
import numpy as np

from vecmask.config.run_config import RunConfig
from vecmask.errors import Problem
from vecmask.masks import discovery
from vecmask.masks.options import MaskOptions
from vecmask.masks.reader import EmptyMask, MaskReader, mask_error
from vecmask.masks.sources import layers, owner_of
from vecmask.preflight.facts import EnvFacts

_FAULTS = (*discovery.MASK_FAULTS, EmptyMask, discovery.SurveyFailed)


class TrialMasks:
    """A fault is noted in the facts, not raised: it matters only to an algorithm that uses masks."""

    def __init__(self, env: gym.Env, config: RunConfig, facts: EnvFacts) -> None:
        self._env, self._facts, self._needed = env, facts, config.algorithm.masks
        self._options = MaskOptions.of(config)
        self._formats: frozenset[str] = frozenset()
        self._reader: MaskReader | None = None
        self._rng = np.random.default_rng(0)
        discovery.prepare(env, self._options)

    @property
    def is_usable(self) -> bool:
        return self._reader is not None

    def survey(self, obs: Any, info: dict[str, Any]) -> None:
        if self._options.kind == "batch":
            self._facts.mask = self._options.label  # It needs a VecEnv, so the model check tries it.
            return
        try:
            finding = discovery.survey(self._env, self._options, obs, info)
        except discovery.SurveyFailed as fault:
            self._fail(fault, 0, 0)
            return
        except Exception:
            if self._needed:
                raise
            return
        self._facts.mask, self._formats = finding.label, finding.formats
        if self._options.kind == "auto":
            self._options = replace(self._options, source=finding.label)

    def settle_format(self, seed: int) -> int:
        """Returns the most steps that this can have taken."""
        if not self._formats:
            return 0
        is_ambiguous = len(self._formats) > 1
        try:
            found = (
                discovery.probe_format(self._env, self._options, seed) if is_ambiguous else min(self._formats)
            )
        except _FAULTS as fault:
            self._fail(fault, 0, 0)
        else:
            self._facts.mask_format = found
            self._reader = MaskReader(self._env, replace(self._options, format=found))
            self._warn_of_action_wrappers()
        return discovery.FORMAT_PROBE_STEPS * is_ambiguous

    def pick_action(self, obs: Any, info: dict[str, Any], step: int, episode_step: int) -> Any:
        """A legal action. None if the episode must end here, or if no action is known to be safe."""
        if self._reader is not None:
            try:
                flags = self._reader.read(obs, info)
                return self._reader.layout.sample(np.frombuffer(flags, bool), self._rng)
            except _FAULTS as fault:
                if isinstance(fault, EmptyMask) and self._options.on_empty == "end_episode" and episode_step:
                    return None
                self._fail(fault, step, episode_step)
        if not self._needed:
            return self._env.action_space.sample()
        if self._facts.mask == "none" and not self._facts.mask_fault:
            self._look_in_a_step()
        return None

    def note_truncation(self, obs: Any, info: dict[str, Any]) -> None:
        if self._reader is not None and self._reader.read_final(obs, info) is None:
            self._facts.has_final_masks = False

    def _look_in_a_step(self) -> None:
        try:
            info = self._env.step(self._env.action_space.sample())[-1]
            key = next(name for name in discovery.KNOWN_NAMES if name in info)
        except Exception:
            return
        self._facts.mask_fault = (
            f"info[{key!r}] comes with step() but not with reset(), so the first action has no mask. "
            "Put it in the info of reset() too."
        )

    def _fail(self, fault: Exception, step: int, episode_step: int) -> None:
        label = getattr(fault, "label", self._options.label)
        self._facts.mask_fault = str(mask_error(fault, label, 0, step, episode_step))
        self._reader = None

    def _warn_of_action_wrappers(self) -> None:
        owner = owner_of(self._env, self._options.name) if self._options.kind == "env" else None
        for layer in layers(self._env) if owner is not None and self._needed else ():
            if layer is owner:
                return
            if isinstance(layer, gym.ActionWrapper):
                what = f"{type(layer).__name__} changes actions, above the mask {self._facts.mask}."
                fix = "If it renumbers them, give the wrapper an action_masks() of its own."
                self._facts.warnings.append(Problem("env_wrapper", what, fix))
