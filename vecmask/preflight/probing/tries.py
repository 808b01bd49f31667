"""The probe's last part: try the user's instances and rules on its env, and look for their metrics."""

import copy
import math
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from itertools import cycle
from typing import Any

import gymnasium as gym

from vecmask.backends.contract import Actions, Backend, StepBatch
from vecmask.config.fingerprints import Survey
from vecmask.config.references import Ref
from vecmask.config.run_config import RunConfig
from vecmask.config.settings import RANDOM
from vecmask.envs.aec import AECToGym
from vecmask.envs.players import Player, PlayerActor, Rule, as_player
from vecmask.errors import ConfigError, Problem, RuleError, VecmaskError, shown, with_source_line
from vecmask.nested import take
from vecmask.preflight.findings import EnvFacts, WholeEpisodes, endings_in, times_given
from vecmask.preflight.probing import games
from vecmask.preflight.probing.checked_env import EnvApiError
from vecmask.preflight.probing.openings import SEED, look_the_same
from vecmask.seeds import Stream, generator_for

RULE_MOVES = 8
SECONDS = 0.4
"""For the options, for each rule and for the metrics. One option and two moves are always tried."""

_ENOUGH_EPISODES = 100
_SEEDS_COMPARED = 4
_POSITIONS = 100

_EPISODES_FOR_GROUPS = 8
_LONGEST_FOR_GROUPS = 1_000
"""Beyond so many steps, one number at an episode's end says too little of each, and `auto` takes a critic."""
_SECONDS_FOR_GROUPS = 10.0
_SURELY_ENDLESS = 20_000


@dataclass
class EvaluationProbe:
    """Adds what it finds to `facts`.

    :param env: the backend's one env. A library's batch has none.
    :param tick: called before each move of a rule, which so has the whole step timeout
    :param step_seconds: how long the env's usual step takes
    """

    config: RunConfig
    backend: Backend
    env: gym.Env | None
    facts: EnvFacts
    tick: Callable[[], None]
    step_seconds: float

    @property
    def _can_play(self) -> bool:
        """Whether the probe can step. It cannot where only a function of the batch knows what is legal."""
        is_masked = self.config.algorithm.masks or self.facts.mask != "none"
        return not is_masked or self.backend.masks() is not None

    def _reset(self, options: Mapping[str, Any] | None = None) -> StepBatch:
        count = self.backend.num_envs
        return self.backend.reset(range(SEED, SEED + count), [copy.deepcopy(dict(options or {}))] * count)

    @property
    def _game(self) -> AECToGym | None:
        """The env, if it is a turn-based game that the probe can play."""
        if self.env is not None and isinstance(self.env.unwrapped, AECToGym) and self._can_play:
            return self.env.unwrapped
        return None

    def _refuse(self, key: str, what: str, fix: str, code: str) -> None:
        self.facts.problems.append(Problem(self.config.where(key), f"{key}: {what}", fix, code=code))

    def takes_the_options(self) -> bool:
        """Reset the env with each of `eval_options`, and return whether none failed."""
        listed = self.config.params.eval_options
        if not listed:
            return True
        deadline = time.monotonic() + SECONDS
        plain = self._reset().obs
        changes_something = False
        for number, options in enumerate(listed, 1):
            try:
                if not look_the_same(plain, self._reset(options).obs):
                    changes_something = True
            except ConfigError as error:  # The backend's own refusal.
                fix = "Use eval_seed, or --vec-env subproc."
                self._refuse("eval_options", error.problems[0].what, fix, "options-refused")
                return False
            except (VecmaskError, EnvApiError) as error:
                cause = getattr(error, "what", None) or with_source_line(error.__cause__ or error)
                what = f"number {number}, {shown(options)}, fails in reset(): {cause}"
                self._refuse("eval_options", what, "Fix that instance, or the env's reset().", "options-fail")
                return False
            if number < len(listed) and time.monotonic() > deadline:
                self.facts.notes.append(f"The probe tried the first {number} of {len(listed)} eval_options.")
                break
        if not changes_something:
            note = "eval_options changed no first observation. Does reset() read its options?"
            self.facts.notes.append(note)
        return True

    def try_baselines(self) -> None:
        """Play a few moves with each rule, and add the time that it thinks to an episode's."""
        listed = self.config.params.eval_options
        baselines = self.config.params.baselines
        if baselines and not (listed or self.facts.ignores_seed) and self._has_one_instance():
            self.facts.notes.append(
                "The seed changed nothing in the probe. If the env has a single instance, none is held out, "
                "and a comparison speaks of that one alone. To compare on many, draw one in reset()."
            )
        options = listed[0] if listed else None
        seconds = self.facts.episode_seconds
        length = self._episode_length
        for baseline in baselines:
            if baseline == RANDOM:
                continue
            timings = self.try_rule("baselines", baseline, options)
            if timings and timings[0] > SECONDS:  # It may only have imported something.
                timings = self.try_rule("baselines", baseline, options)
            if timings:
                # A planner thinks at an episode's first move alone.
                thinking = timings[0] + statistics.median(timings[1:] or timings) * (length - 1)
                self.facts.episode_seconds = max(self.facts.episode_seconds, seconds + thinking)

    def try_opponents(self, evaluating: bool) -> list[str]:
        """Return the evaluation's opponents that keep state. In training, each game then gets a process."""
        trains_with = () if evaluating else self.config.opponents()
        scored_with = self.config.opponents(evaluating=True)
        stateful = [name for name in dict.fromkeys([*trains_with, *scored_with]) if self._keeps_state(name)]
        for name in stateful:
            if name in trains_with:
                self.facts.own_process = f"the opponent {name} keeps state between its moves"
        return [name for name in stateful if name in scored_with]

    def _keeps_state(self, opponent: str) -> bool:
        """Return whether a few moves of this opponent change anything that it can reach."""
        rule = Rule.named(opponent, self.config.cwd)
        if not self.facts.agents or rule is None or any(rule.problems("opponent")):
            return False
        player = as_player(rule.function)
        game = self._game
        if self.config.params.teams or not player.may_keep_state:  # It may not fit the other teams' seats.
            return player.may_keep_state
        if game is None:
            return False
        before = Survey(rule.function).fingerprint
        with suppress(VecmaskError), ExitStack() as undo:  # The run reports a rule's fault.
            game.arrange(None, player)
            undo.callback(game.arrange, None)
            batch = self._reset()
            deadline = time.monotonic() + SECONDS
            for _ in range(RULE_MOVES):
                batch = self.backend.step_randomly(batch.masks)
                if Survey(rule.function).fingerprint != before:
                    return True
                if time.monotonic() > deadline:
                    break
        return False

    def try_the_game(self) -> None:
        """Find how the agents' rewards relate, and whether a turn-based game hides anything."""
        if self._game is not None:
            games.try_who_cooperates(self.backend, self.facts)
            games.try_what_it_shows(self._game, self.facts)
        elif self.backend.slots_per_env > 1 and self.facts.agents and self._can_play:
            games.try_rewards(self.backend, list(self.facts.agents[0]), self.facts)

    def note_positions(self) -> None:
        """Keep some observations of random play, with their masks."""
        rng = generator_for(Stream.RANDOM_PLAY, SEED)
        batch = self._reset()
        while batch.masks is not None and len(self.facts.positions) < _POSITIONS:
            self.facts.positions.append((take(batch.obs, 0), batch.masks[0]))
            self.backend.send(self.backend.random_actions(batch.masks, rng))
            batch = self.backend.recv()

    def _has_one_instance(self) -> bool:
        """Return whether the first moves go alike under several seeds. A game varies by its players."""
        if self.env is None or self.facts.agents or not self._can_play:
            return False
        moves: list[Actions] = []
        first = []
        deadline = time.monotonic() + SECONDS
        for seen in self._opening(SEED, moves):
            first.append(seen)
            if time.monotonic() > deadline:
                break
        others = (self._opening(SEED + offset, moves) for offset in range(1, _SEEDS_COMPARED))
        return all(all(map(look_the_same, first, other)) for other in others)

    def _opening(self, seed: int, moves: list[Actions]) -> Iterator[tuple]:
        """Yield what the env shows as `moves` are made. Where they run out, random ones are added."""
        batch = self.backend.reset([seed])
        for index in range(RULE_MOVES):
            yield batch.obs, batch.rewards, batch.masks
            if index == len(moves):
                moves.append(self.backend.random_actions(batch.masks))
            self.backend.send(moves[index])
            batch = self.backend.recv()

    def try_rule(
        self, key: str, function: Callable[..., Any] | Ref, options: Mapping[str, Any] | None = None
    ) -> list[float]:
        """Play a few moves with a rule, and return the seconds that it took for each.

        It is seated as in `play`, but on the bare backend: a VecEnv would load torch into the probe. Where
        teams have spaces of their own, its first moves wait for the run's start.
        """
        player = self._usable_player(key, function)
        if player is None or not self._can_play or self.config.has_a_policy_for_each_team:
            return []
        backend = self.backend
        deadline = time.monotonic() + SECONDS
        batch = self._reset(options)
        actor = PlayerActor(player, backend.action_space, [[]] * backend.num_slots)
        actor.begin(range(backend.num_slots), [self.env] * backend.num_slots)
        timings = []
        for move in range(RULE_MOVES):
            self.tick()
            began = time.perf_counter()
            try:
                actions = actor.act(move, batch.obs, backend.next_masks() or batch.masks, None)[1]
            except RuleError as error:
                self._refuse(key, f"at move {move + 1}, {error}", "Fix the rule, or remove it.", "rule-fails")
                return []
            timings.append(time.perf_counter() - began)
            backend.send(actions)
            batch = backend.recv()
            if batch.reset_infos:  # The next episode would lack the options.
                break
            if move > 0 and time.monotonic() > deadline:
                break
        return timings

    def _usable_player(self, key: str, function: Callable[..., Any] | Ref) -> Player | None:
        """Return the player, or refuse it and return None."""
        problem = next(Rule(function).problems(key), None)
        if problem is not None:
            self._refuse(key, problem.what, problem.fix, problem.code)
            return None
        player = as_player(function)
        if player.needs_env and self.env is None:
            what = f"{player.name} takes `env`, and --vec-env {self.config.vec_env} has no single envs."
            fix = "Let it choose from the observation alone, or use --vec-env subproc."
            self._refuse(key, what, fix, "env-out-of-reach")
            return None
        return player

    def play_whole_episodes(self, is_evaluated: bool) -> None:
        """Play on until each metric has shown, which only some episodes may have, and one has been timed."""
        facts = self.facts
        listed = self.config.params.eval_options if is_evaluated else ()
        if not self._can_play:
            facts.episode_seconds = 0.0
            return
        if listed:
            facts.endings = []  # Only the user's own instances are scored, and they may have more to report.
        began = time.monotonic()

        def is_done() -> bool:
            are_seen = all(times_given(name, facts) for name in self.config.metrics)
            is_timed = bool(facts.endings) or not is_evaluated
            if (are_seen and is_timed) or len(facts.endings) >= _ENOUGH_EPISODES:
                return True
            return time.monotonic() - began > SECONDS

        instances = cycle(listed or [{}])
        batch = None
        while not is_done():
            if batch is None or (listed and batch.reset_infos):
                batch = self._reset(next(instances))
            batch = self.backend.step_randomly(batch.masks)
            facts.endings += endings_in(batch)
        if facts.endings or facts.episode_steps:
            facts.episode_seconds = self._episode_length * self.step_seconds

    def play_for_groups(self) -> WholeEpisodes:
        """Play a few episodes at random. Steps decide when that ends, so that a busy machine finds the same.

        Only an env that is slow meets the limit in seconds. Whether its episodes end then stays unknown.
        """
        played = WholeEpisodes()
        if not self._can_play:
            return played
        longest = _LONGEST_FOR_GROUPS if self.config.group_size is None else _SURELY_ENDLESS
        rng = generator_for(Stream.RANDOM_PLAY, SEED)
        deadline = time.monotonic() + _SECONDS_FOR_GROUPS
        batch = self._reset()
        length = n_steps = 0
        total = size = 0.0
        while length < longest and time.monotonic() < deadline:
            self.backend.send(self.backend.random_actions(batch.masks, rng))
            batch = self.backend.recv()
            length += 1
            n_steps += 1
            total += float(batch.rewards[0])
            size += abs(float(batch.rewards[0]))
            if "episode" not in batch.infos[0]:
                continue
            ending = next(endings_in(batch))
            played.endings.append(ending)
            if self.config.params.env_wrapper and not math.isclose(total, ending.reward, abs_tol=1e-4 * size):
                played.has_shaped_rewards = True
            length = 0
            total = size = 0.0
            if len(played.endings) == _EPISODES_FOR_GROUPS or n_steps > 2 * _LONGEST_FOR_GROUPS:
                break
        played.are_short = bool(played.endings) and length < _LONGEST_FOR_GROUPS
        if length >= _SURELY_ENDLESS and not (played.endings or self.facts.has_time_limit):
            played.endless_after = length
        return played

    @property
    def _episode_length(self) -> float:
        lengths = [ending.length for ending in self.facts.endings]
        if lengths:
            return statistics.fmean(lengths)
        return self.facts.episode_steps or 1
