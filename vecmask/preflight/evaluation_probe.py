"""The probe's last part: try the user's instances and rules on its env, and look for their metrics."""

import copy
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import gymnasium as gym

from vecmask.backends.base import Actions, Backend, StepBatch
from vecmask.config.references import Ref
from vecmask.config.run_config import RunConfig
from vecmask.envs.rules import RANDOM, Rule
from vecmask.errors import ConfigError, Problem, RuleError, VecmaskError, shown, with_source_line
from vecmask.evaluation.rule_actor import RuleActor
from vecmask.preflight import env_api, metrics
from vecmask.preflight.facts import EnvFacts
from vecmask.preflight.replay import SEED

RULE_MOVES = 8
SECONDS = 0.4
"""For the options, for each rule and for the metrics. One option and one move are always tried."""

_ENOUGH_EPISODES = 100
_SEEDS_COMPARED = 4


@dataclass
class EvaluationProbe:
    """Adds what it finds to `facts`.

    :param env: the backend's one env. A library's batch has none.
    :param tick: called before each move of a rule, which so has the whole step timeout
    """

    config: RunConfig
    backend: Backend
    env: gym.Env | None
    facts: EnvFacts
    tick: Callable[[], None]

    @property
    def _can_play(self) -> bool:
        """Not where only a function of the batch knows which actions are legal."""
        is_masked = self.config.algorithm.masks or self.facts.mask != "none"
        return not is_masked or self.backend.masks() is not None

    def _reset(self, options: Mapping[str, Any] | None = None) -> StepBatch:
        count = self.backend.num_envs
        return self.backend.reset(range(SEED, SEED + count), [copy.deepcopy(dict(options or {}))] * count)

    def _refuse(self, key: str, what: str, fix: str) -> None:
        self.facts.problems.append(Problem(self.config.where(key), f"{key}: {what}", fix))

    def try_instances_and_baselines(self) -> None:
        options = self.config.get("eval_options", ())
        if self.facts.ignores_seed:
            self._try_the_global_generators()
        elif self.config.get("baselines") and not options and self._has_one_instance():
            self.facts.notes.append(
                "The seed changed nothing in the probe. If the env has a single instance, none is held out, "
                "and a comparison speaks of that one alone. To compare on many, draw one in reset()."
            )
        if options and not self._takes(options):
            return
        for player in self.config.get("baselines", ()):
            if player != RANDOM:
                self.try_rule("baselines", player, options[0] if options else None)

    def _try_the_global_generators(self) -> None:
        """An evaluation's queued resets seed those too."""
        if self.backend.queue_resets([[{"seed": SEED}]]):
            with suppress(VecmaskError):
                first = self._reset().obs
                self.facts.follows_global_seed = all(env_api.same(first, self._reset().obs) for _ in range(3))
            self.backend.queue_resets(())

    def _has_one_instance(self) -> bool:
        """Whether the same first moves go the same way under several seeds. A game varies by its players."""
        if self.env is None or self.facts.agents or not self._can_play:
            return False
        moves: list[Actions] = []
        first, deadline = [], time.monotonic() + SECONDS
        for seen in self._opening(SEED, moves):
            first.append(seen)
            if time.monotonic() > deadline:
                break
        others = (self._opening(SEED + offset, moves) for offset in range(1, _SEEDS_COMPARED))
        return all(all(map(env_api.same, first, other)) for other in others)

    def _opening(self, seed: int, moves: list[Actions]) -> Iterator[tuple]:
        """What the env shows as `moves` are made. Where they run out, random ones are added to them."""
        batch = self.backend.reset([seed])
        for index in range(RULE_MOVES):
            yield batch.obs, batch.rewards, batch.masks
            if index == len(moves):
                moves.append(self.backend.random_actions(batch.masks))
            self.backend.send(moves[index])
            batch = self.backend.recv()

    def _takes(self, listed: tuple[Mapping[str, Any], ...]) -> bool:
        deadline, plain, shows = time.monotonic() + SECONDS, self._reset().obs, False
        for number, options in enumerate(listed, 1):
            try:
                shows |= not env_api.same(plain, self._reset(options).obs)
            except ConfigError as error:  # The backend's own refusal.
                self._refuse("eval_options", error.problems[0].what, "Use eval_seed, or --vec-env subproc.")
                return False
            except (VecmaskError, env_api.EnvApiError) as error:
                cause = getattr(error, "what", None) or with_source_line(error.__cause__ or error)
                what = f"number {number}, {shown(options)}, fails in reset(): {cause}"
                self._refuse("eval_options", what, "Fix that instance, or the env's reset().")
                return False
            if number < len(listed) and time.monotonic() > deadline:
                self.facts.notes.append(f"The probe tried the first {number} of {len(listed)} eval_options.")
                break
        if not shows:
            self.facts.notes.append(
                "eval_options changed no first observation. Does reset() read its options?"
            )
        return True

    def try_rule(
        self, key: str, function: Callable[..., Any] | Ref, options: Mapping[str, Any] | None = None
    ) -> None:
        rule = Rule(function)
        if not (self._can_be_called(key, rule) and self._can_play):
            return
        backend, deadline = self.backend, time.monotonic() + SECONDS
        actor, batch = RuleActor(rule, backend.action_space, [[]] * backend.num_slots), self._reset(options)
        actor.begin(range(backend.num_slots), [self.env] * backend.num_slots)
        for move in range(RULE_MOVES):
            self.tick()
            try:
                backend.send(actor.act(move, batch.obs, backend.next_masks() or batch.masks, None)[1])
            except RuleError as error:
                self._refuse(key, f"at move {move + 1}, {error}", "Fix the rule, or remove it.")
                return
            batch = backend.recv()
            if batch.reset_infos or time.monotonic() > deadline:  # The next episode would lack the options.
                return

    def _can_be_called(self, key: str, rule: Rule) -> bool:
        for problem in rule.problems(key):
            self._refuse(key, problem.what, problem.fix)
            return False
        if rule.takes_env and self.env is None:
            what = f"{rule.name} takes `env`, and --vec-env {self.config.vec_env} has no single envs."
            self._refuse(key, what, "Let it choose from the observation alone, or use --vec-env subproc.")
            return False
        return True

    def look_for_metrics(self) -> None:
        """Play on while one has not shown: episodes may be long, or only some of them may have it."""
        facts, deadline = self.facts, time.monotonic() + SECONDS

        def is_done() -> bool:
            are_seen = all(metrics.times_given(name, facts) for name in self.config.metrics)
            return are_seen or len(facts.endings) >= _ENOUGH_EPISODES or time.monotonic() > deadline

        if is_done() or not self._can_play:
            return
        batch = self._reset()
        while not is_done():
            batch = self.backend.step_randomly(batch.masks)
            facts.endings += metrics.endings_in(batch)
