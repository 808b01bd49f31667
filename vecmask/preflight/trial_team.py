"""The probe of a PettingZoo parallel env."""

import copy
import time
import warnings
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from vecmask.config.plan import EnvSource
from vecmask.config.run_config import RunConfig
from vecmask.envs.pettingzoo.parallel import PRESENT, REWARD, Packing
from vecmask.envs.pettingzoo.spaces import AgentSpaces
from vecmask.envs.recipe import EnvRecipe
from vecmask.errors import ConfigError, Problem, one_line
from vecmask.masks.discovery import SurveyFailed
from vecmask.masks.layout import MaskLayout
from vecmask.masks.options import MaskOptions
from vecmask.masks.reader import mask_error
from vecmask.preflight import env_api
from vecmask.preflight.facts import EnvFacts
from vecmask.preflight.trial_env import MAX_STEPS, PLAY_SECONDS, cannot_be_made, placed, why_it_waits

# Their agents die, but a short trial at random may not show it.
_KNOWN_TO_LOSE_AGENTS = ("knights_archers_zombies", "multiwalker", "warlords", "magent")


class TrialTeam:
    def __init__(self, config: RunConfig, source: EnvSource, evaluating: bool) -> None:
        self._config, self._recipe = config, EnvRecipe.of(config, source, evaluating)
        self._envs: list[Any] = []
        self._rng = np.random.default_rng(0)
        self._steps = 0

    def begin(self) -> EnvFacts:
        warnings.simplefilter("ignore")
        try:
            env: Any = self._recipe.make(0)
            self._envs.append(env)
        except ConfigError:
            raise
        except (Exception, SystemExit) as error:
            raise cannot_be_made(self._config, error) from None
        observations, actions = env.agent_spaces
        self._packing = Packing(observations, actions)
        self._roster = AgentSpaces(observations, actions, self._recipe.identity)
        self._facts = EnvFacts(
            self._roster.observation_space, self._roster.action_space, agents=self._roster.arguments
        )
        if any(name in f"{self._config.env} {env.metadata.get('name')}" for name in _KNOWN_TO_LOSE_AGENTS):
            self._facts.absence = "agents can leave before the episode's end"
        return self._facts

    def play(self) -> EnvFacts:
        facts = self._facts
        try:
            self._play(self._envs[0])
        except SurveyFailed as fault:
            facts.mask_fault = str(mask_error(fault, fault.label, 0, self._steps, self._steps))
            if not self._config.algorithm.masks:  # Training will not read it.
                self.close()
                self._recipe = replace(self._recipe, masks=MaskOptions("none"))
                self.begin()
                return self.play()
        except env_api.BrokenApi as broken:
            facts.problems.append(Problem("--env", f"at step {self._steps}, {broken.what}", broken.fix))
        except (Exception, SystemExit) as error:
            what = f"after {self._steps} steps, {self._config.env} raised {placed(error)}"
            facts.problems.append(Problem("--env", what, "Check it with pettingzoo.test.parallel_api_test."))
        return facts

    def _play(self, env: Any) -> None:
        facts, first = self._facts, self._roster.agents[0]
        once = copy.deepcopy(env.reset(seed=1)[0])
        packed, timings = env.reset(seed=1)[0], []
        if not env_api.same(once, packed):
            what = (
                f"{self._config.env} ignores its seed: two resets with one seed gave different observations."
            )
            facts.warnings.append(Problem("--env", what, "Seed its generator in reset()."))
        self._check("reset", packed)
        facts.observation = self._roster.observation(first, self._packing.observation_of(first, once))
        facts.mask = env.mask_label
        deadline = time.monotonic() + PLAY_SECONDS
        while self._steps < MAX_STEPS and time.monotonic() < deadline:
            action, wall, cpu = self._action(packed), time.perf_counter(), time.process_time()
            packed, _, ended, _, _ = env.step(action)
            timings.append((time.perf_counter() - wall, time.process_time() - cpu))
            self._steps += 1
            env_api.check_form("step", (None, packed["status"][REWARD].sum(), False, False, {}))
            self._check(*("reset", packed := env.reset()[0]) if ended else ("step", packed))
        facts.waits = why_it_waits(timings)

    def _check(self, method: str, packed: dict[str, Any]) -> None:
        packing = self._packing
        for agent, is_present in zip(packing.agents, packed["status"][PRESENT], strict=True):
            if is_present:
                env_api.check_observation(
                    f"for {agent}, {method}",
                    packing.observation_of(agent, packed),
                    packing.observation_spaces[agent],
                )
            else:
                self._facts.absence = f"{agent} is absent for part of an episode"

    def _action(self, packed: dict[str, Any]) -> Any:
        packing, actions = self._packing, {}
        for agent, space in packing.action_spaces.items():
            columns = packing.mask_columns.get(agent)
            actions[agent] = (
                MaskLayout(space).sample(packed["masks"][columns], self._rng) if columns else space.sample()
            )
        return (
            np.concatenate([np.ravel(action) for action in actions.values()])
            if packing.packs_actions
            else actions
        )

    def try_a_second(self) -> str:
        try:
            self._envs.append(self._recipe.make(1))
            self._envs[-1].reset(seed=1)
        except (Exception, SystemExit) as error:
            return f"a second instance in one process raises {one_line(error)}"
        return ""

    def close(self) -> None:
        while self._envs:
            with suppress(Exception):
                self._envs.pop().close()
