"""The `Probe`, which a process of its own hosts. It plays one env, and notes what that does."""

import copy
import statistics
import time
import warnings
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import gymnasium as gym
import numpy as np
import psutil

from vecmask.backends.contract import READING_MASK, STEPPING, Backend, BackendConfig, MaskWarning, StepBatch
from vecmask.backends.factory import make_backend
from vecmask.config.fingerprints import Fingerprint, changes_between
from vecmask.config.plan import Carryover, EnvSource, InstanceSource
from vecmask.config.run_config import RunConfig
from vecmask.config.value_types import names_solutions
from vecmask.envs.adapting import SpaceAdapter
from vecmask.envs.agents import PettingZooToGym, spaces_of
from vecmask.envs.recipe import UnexpectedApi
from vecmask.envs.roster import UnlikeAgents
from vecmask.envs.shapes import InvalidObservation
from vecmask.envs.wrappers import has_attr
from vecmask.errors import (
    ConfigError,
    MaskError,
    Problem,
    VecmaskError,
    WorkerError,
    counted,
    with_source_line,
)
from vecmask.masks.discovery import KNOWN_NAMES, agree
from vecmask.masks.options import NO_MASKS, MaskOptions
from vecmask.nested import take
from vecmask.play.benchmark import Benchmark
from vecmask.preflight.findings import EnvFacts, endings_in
from vecmask.preflight.probing.checked_env import (
    CheckedEnv,
    CheckedRecipe,
    EnvApiError,
    check_observation,
    check_reward,
    out_of_bounds,
)
from vecmask.preflight.probing.openings import SEED, SHORT_OPENING, Opening, Trace, are_alike, look_the_same
from vecmask.preflight.probing.tries import EvaluationProbe
from vecmask.seeds import all_draws_seeded

MAX_STEPS = 176
PLAY_SECONDS = 0.4
_ROWS_CHECKED = 16
_CPU_TICK_SECONDS = 1 / 64
_WAIT_SECONDS = 300e-6
"""A step that waits less than this gains less from a process of its own than the process costs."""


class Timing(NamedTuple):
    """The seconds of one step."""

    wall: float
    cpu: float


class Probe:
    """The tries that `probe_env` asks for, in their order. Each returns the facts so far.

    A fault of the mask is kept apart from the others, since it matters only to an algorithm that uses masks.
    """

    _backend: Backend
    _adapter: SpaceAdapter
    _facts: EnvFacts
    _first_batch: StepBatch
    busy_with: memoryview
    """The worker's counter. It changes at each call into the env, which so has the whole step timeout."""

    def __init__(self, config: RunConfig, source: EnvSource, evaluating: bool) -> None:
        self._config = config
        self._recipe = replace(
            CheckedRecipe.of(config, source, evaluating),
            on_call=self._tick,
            may_be_nonfinite=config.params.allow_nonfinite_obs,
        )
        self._env: CheckedEnv | None = None
        self._steps = 0
        self._last_action = ""
        self._step_seconds = 0.0
        self._repeatable_trace: Trace | None = None
        self._second: Opening | None = None

    def _tick(self) -> None:
        self.busy_with[0] += 1

    # Making the env

    def make(self) -> EnvFacts:
        # Training will give the env's warnings. Here they would only come twice.
        warnings.simplefilter("ignore")
        source = self._recipe.source
        masks = self._recipe.masks
        if masks.origin == "batch":
            masks = NO_MASKS
        try:
            backend = self._make_backend(masks)
        except UnexpectedApi as unexpected:
            return EnvFacts(gym.Space(), gym.Space(), other_api=unexpected.args[0])
        except UnlikeAgents as unlike:
            agents = spaces_of(self._recipe.make_game())
            return EnvFacts(gym.Space(), gym.Space(), agents=agents, unlike_agents=unlike.problems[0])
        self._backend = backend
        self._adapter = SpaceAdapter(
            backend.observation_space, backend.action_space, self._config.keeps_boxes
        )
        (has_compute_reward,) = backend.call(has_attr, [0], "compute_reward")
        time_limit = backend.attribute("max_episode_steps")
        self._facts = EnvFacts(
            self._adapter.observation_space,
            self._adapter.action_space,
            slots_per_env=backend.slots_per_env,
            takes_env_wrappers=source.api == "gym",
            frames_are_stacked=source.stacks_its_frames,
            has_compute_reward=has_compute_reward,
            has_time_limit=bool(time_limit),
            episode_steps=time_limit,
            notes=[*backend.notes, *self._adapter.notes()],
        )
        if any(self._adapter.notes()):
            self._facts.own_spaces = self._adapter.arguments
        if self._recipe.made:
            self._env = self._recipe.made[0]
            if isinstance(self._env.unwrapped, PettingZooToGym):
                self._facts.agents = self._env.unwrapped.roster_arguments
        return self._facts

    def _make_backend(self, masks: MaskOptions, rank: int = 0, seed: int = SEED) -> Backend:
        """Make one env in this process or, to see how they share a batch, two of a library's own."""
        config = self._config
        recipe = self._recipe.at_rank(rank)
        wanted = BackendConfig(recipe, 1, seed, masks, frame_stack=config.params.frame_stack)
        try:
            with recipe.making(), all_draws_seeded(seed):
                if recipe.source.is_vectorised:
                    return make_backend(recipe.source.api, replace(wanted, n_envs=2))
                return make_backend("dummy", wanted)
        except ConfigError as error:
            # The recipe names a setting by its key, and only the config knows that setting's place.
            places = {key: config.where(key) for key in config.settings}
            if recipe.evaluating:
                places["env_kwargs"] = config.where_eval_env_kwargs
            placed = [replace(fault, where=places.get(fault.where, fault.where)) for fault in error.problems]
            raise type(error)(*placed) from None

    # The first reset, which settles the mask

    def reset(self) -> EnvFacts:
        backend = self._backend
        facts = self._facts
        with self._noting_faults(), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", MaskWarning)
            batch = self._first_batch = backend.reset(range(SEED, SEED + backend.num_envs))
            facts.observation = take(self._adapter.observation(batch.obs), 0)
            self._steps = backend.format_steps
            doubts = [str(warning.message) for warning in caught if warning.category is MaskWarning]
            self._note_the_mask(doubts)
            self._check_batch("reset", batch, batch.valid)
        if facts.mask_fault and facts.mask == "none":
            with suppress(Exception):
                facts.mask = agree(backend.mask_findings()).label
        return facts

    def _note_the_mask(self, doubts: list[str]) -> None:
        """Note the source and the format that the backend has settled on, and what speaks against them."""
        facts = self._facts
        asked = self._recipe.masks
        settled = self._backend.mask_options
        facts.was_ambiguous = self._backend.format_steps > 0
        facts.mask = settled.label
        facts.mask_format = settled.format
        if asked.origin == "batch":
            facts.mask = asked.label
        if self._first_batch.masks is None:
            facts.mask_format = asked.format
        if self._config.algorithm.masks:
            facts.warnings += [Problem("--env", doubt, code="doubtful-mask") for doubt in doubts]
            if self._env is not None:
                facts.warnings += self._env.wrappers_above(settled)

    @property
    def _knows_legal_actions(self) -> bool:
        return self._first_batch.masks is not None or not self._config.algorithm.masks

    # Random play

    def play(self) -> EnvFacts:
        backend = self._backend
        facts = self._facts
        if not self._knows_legal_actions:
            if facts.mask == "none":
                self._look_for_a_mask_in_a_step()
            return facts  # The model check tries a function of the batch.
        timings: list[Timing] = []
        with self._noting_faults():
            backend.calibrate()
            if not any(backend.check(self._config)):
                for timing in self._checked_steps():
                    timings.append(timing)
        facts.problems += backend.check(self._config)
        if self._env is not None:
            facts.warnings += self._env.warnings
        facts.obeys_reset_mask = backend.obeys_reset_mask
        if not backend.has_final_masks:
            facts.has_final_masks = False
        if timings and not facts.problems:
            self._step_seconds = statistics.median(timing.wall for timing in timings)
            facts.waits = _waiting(timings)
            facts.uneven = _unevenness([timing.wall for timing in timings[1:]], self._step_seconds)
        return facts

    def _look_for_a_mask_in_a_step(self) -> None:
        with suppress(Exception):
            info = self._backend.step_randomly(None).infos[0]
            key = next(name for name in KNOWN_NAMES if name in info)
            what = f"info[{key!r}] comes with step() but not with reset(), so the first action has no mask."
            fix = "Put it in the info of reset() too."
            self._facts.mask_fault = Problem("--env", what, fix, code="no-mask-at-reset")

    def _checked_steps(self) -> Iterator[Timing]:
        """Play at random for a short time, check each step, and yield how long it took."""
        backend = self._backend
        facts = self._facts
        process = psutil.Process()
        switches = process.num_ctx_switches()
        episode_starts = [self._steps]
        deadline = time.monotonic() + PLAY_SECONDS
        while self._steps < MAX_STEPS // backend.num_envs and time.monotonic() < deadline:
            batch, timing = self._timed_step()
            before, switches = switches, process.num_ctx_switches()
            # A step that never slept, and lost its core to other work, was not slow by its own doing.
            if switches.involuntary > before.involuntary and switches.voluntary == before.voluntary:
                timing = Timing(timing.cpu, timing.cpu)
            yield timing
            self._check_batch("step", batch, batch.valid & ~(batch.terminated | batch.truncated))
            facts.endings += endings_in(batch)
            if 0 in batch.reset_infos:
                episode_starts.append(self._steps)
            cut_off = np.flatnonzero(batch.valid & batch.truncated & ~batch.terminated).tolist()
            if batch.masks is not None and any(slot not in batch.final_masks for slot in cut_off):
                facts.has_final_masks = False
        if len(episode_starts) > 1 and not facts.episode_steps:
            facts.episode_steps = int(np.diff([*episode_starts, self._steps]).max())

    def _timed_step(self) -> tuple[StepBatch, Timing]:
        backend = self._backend
        actions = backend.random_actions(backend.masks())
        self._steps += 1
        if backend.num_slots == 1:
            self._last_action = f"{actions[0]}"
        began = Timing(time.perf_counter(), time.process_time())
        backend.send(actions)
        batch = backend.recv()
        return batch, Timing(time.perf_counter() - began.wall, time.process_time() - began.cpu)

    def _check_batch(self, method: str, batch: StepBatch, is_live: np.ndarray) -> None:
        space = self._backend.observation_space
        remarks = self._facts.warnings
        check_reward(batch.rewards.sum())
        for slot in np.flatnonzero(is_live)[:_ROWS_CHECKED]:
            obs = take(batch.obs, slot)
            check_observation(method, obs, space, self._recipe.may_be_nonfinite)
            if any(remark.code == "out-of-bounds" for remark in remarks):
                continue
            what = out_of_bounds(obs, space)
            if what:
                fix = "Widen observation_space, or clip the observation."
                remarks.append(Problem("--env", what, fix, code="out-of-bounds"))

    # What evaluations need

    def try_evaluation(self, is_evaluated: bool) -> EnvFacts:
        """Try the env's seeding, the user's rules and instances, and whether anything outlasts a reset.

        :param is_evaluated: evaluations play this env, and not one with other arguments
        """
        config = self._config
        facts = self._facts
        self._last_action = ""
        tries = EvaluationProbe(config, self._backend, self._env, facts, self._tick, self._step_seconds)
        before = self._lasting_state()
        self._check_seeding()
        with self._noting_faults():
            teacher = config.params.imitate
            if teacher and not (self._recipe.evaluating or names_solutions(teacher)):
                tries.try_rule("imitate", teacher)
            stateful_opponents = tries.try_opponents(self._recipe.evaluating)
            tries.try_the_game()
            if config.policy_row.reads_positions:
                tries.note_positions()
            if is_evaluated and not tries.takes_the_options():
                return facts
            if is_evaluated or config.eval_freq <= 0:
                tries.play_whole_episodes(is_evaluated)
            if is_evaluated:
                tries.try_baselines()
            in_env, in_process = map(changes_between, before, self._lasting_state())
            facts.carryover = Carryover(tuple(in_env), (*in_process, *stateful_opponents))
        return facts

    @cached_property
    def _opening(self) -> Opening:
        return Opening(self._backend, self._env, self._config, self._knows_legal_actions)

    def _lasting_state(self) -> tuple[Fingerprint, Fingerprint]:
        if self._env is not None:
            with suppress(Exception):  # Another try reports it.
                return self._opening.lasting_state()
        return {}, {}

    def trace(self, watches_draws: bool = False) -> Trace | None:
        """Return the opening of an evaluation's instance. None if it fails, which a later try reports."""
        with suppress(Exception):
            return self._opening.trace(watches_draws=watches_draws)
        return None

    def _check_seeding(self) -> None:
        facts = self._facts
        first = self.trace(watches_draws=True)
        second = self.trace()
        if first is None or second is None:
            return
        if are_alike(first, second):
            self._repeatable_trace = first
        else:
            facts.instance_source = InstanceSource.CHANCE  # Unless new envs turn out to start alike.
        facts.shares_draws = self._opening.shared_draws
        with suppress(Exception):
            by_reset_alone = [self._opening.trace(is_seeded=False, n_steps=SHORT_OPENING) for _ in range(2)]
            facts.ignores_seed = self._repeatable_trace is None or not are_alike(*by_reset_alone)
        if facts.ignores_seed:
            what = f"{self._config.env} ignores its seed: two resets with one seed went different ways."
            fix = "Its runs cannot be repeated."
            if self._env is not None and not facts.agents:
                fix = "Call super().reset(seed=seed), draw from self.np_random, and reset all that it keeps."
            facts.warnings.append(Problem("--env", what, fix, code="seed-ignored"))

    def try_whole_episodes(self) -> EnvFacts:
        """Play a few episodes to their ends, for groups."""
        tries = EvaluationProbe(self._config, self._backend, self._env, self._facts, self._tick, 0.0)
        with self._noting_faults():
            self._facts.whole_episodes = tries.play_for_groups()
        return self._facts

    # The user's benchmark

    def try_test_instances(self) -> dict[str, EnvFacts]:
        """Return the spaces and the problems of each batch's env, by its last or its faulty instance."""
        benchmark = Benchmark.of(self._config)
        assert benchmark is not None
        recipe = self._recipe
        tried = {}
        for batch in benchmark.batches:
            self._recipe = replace(recipe, kwargs={**recipe.kwargs, **batch.env_kwargs}, made=[])
            name = batch.named[0].name
            try:
                facts = self.make()
            except ConfigError as error:
                tried[name] = EnvFacts(gym.Space(), gym.Space(), problems=list(error.problems))
                continue
            with closing(self._backend), self._noting_faults():
                count = self._backend.num_envs
                seeds = [SEED] * count
                plain = None
                if batch.options:
                    with suppress(VecmaskError, EnvApiError):  # The env may need its options.
                        plain = self._backend.reset(seeds).obs
                facts.ignores_options = plain is not None
                for instance in batch.named:
                    name = instance.name
                    first = self._backend.reset(seeds, [copy.deepcopy(dict(instance.options))] * count)
                    facts.ignores_options = facts.ignores_options and look_the_same(plain, first.obs)
            tried[name] = facts
        return tried

    # A second env in the same process

    def try_a_second_env(self) -> EnvFacts:
        """See whether two envs can share a process, and whether one seed gives both the same instance."""
        facts = self._facts
        trace = self._repeatable_trace
        if self._env is not None:
            reason = self._opening.why_not_two(trace, self._make_second)
            facts.shares_draws = self._opening.shared_draws
            if reason:
                facts.own_process = reason
                return facts
        with suppress(Exception):
            second = self._second or self._make_second()
            if trace is not None and not are_alike(trace, second.trace()):
                facts.instance_source = InstanceSource.SEED_AND_ENV
            if trace is not None and self._env is not None and facts.whole_episodes is not None:
                second.backend.close()  # Training makes each env under a seed of its own.
                third = self._make_second(SEED + 1)
                third.backend.reset()  # Settling its masks may take several, and would use up the instance.
                facts.whole_episodes.draws_as_it_is_made = not are_alike(trace, third.trace())
        return facts

    def _make_second(self, seed: int = SEED) -> Opening:
        backend = self._make_backend(self._backend.mask_options, rank=1, seed=seed)
        env = None
        if self._env is not None:
            env = self._recipe.made[-1]
        self._second = Opening(backend, env, self._config, self._knows_legal_actions)
        return self._second

    def close(self) -> None:
        if self._second is not None:
            with suppress(Exception):
                self._second.backend.close()
        with suppress(Exception):
            self._backend.close()

    # Faults

    @contextmanager
    def _noting_faults(self) -> Iterator[None]:
        """Add the error that ends the block to the facts, as a problem or as the mask's fault."""
        facts = self._facts
        reads_masks = self._backend.mask_options.origin != "none"
        try:
            yield
        except ConfigError as error:
            facts.problems += error.problems
        except (EnvApiError, MaskError, WorkerError) as error:
            is_of_the_mask = isinstance(error, MaskError) or getattr(error, "doing", "") == READING_MASK
            if is_of_the_mask and reads_masks:
                facts.mask_fault = self._problem_of(error)
            else:
                facts.problems.append(self._problem_of(error))

    def _problem_of(self, error: EnvApiError | MaskError | WorkerError) -> Problem:
        if isinstance(error, EnvApiError):
            what = error.what
            if self._steps:
                what = f"at step {self._steps}, {what}"
            return Problem("--env", what, error.fix, code=error.code)
        if isinstance(error, MaskError):
            return Problem("--env", str(error).removesuffix(error.fix).strip(), error.fix, code="bad-mask")

        cause = error.__cause__ or error
        if isinstance(cause, InvalidObservation):
            return Problem("--env", error.cause, cause.fix, code="bad-observation")
        doing = error.doing
        if doing == STEPPING:
            doing = f"step({self._last_action})"
        what = f"after {counted(self._steps, 'step')}, {doing} raised {with_source_line(cause)}"
        fix = "Fix the env."
        if self._env is not None:
            fix = self._env.advice_on(cause)
        return Problem("--env", what, fix, code="env-raised")


def _waiting(timings: list[Timing]) -> str:
    """Say how long a step waits, if that is most of its time. Otherwise return nothing."""
    wall = statistics.median(timing.wall for timing in timings)
    cpu_times = [timing.cpu for timing in timings]
    # Windows counts CPU time in ticks, so most of a busy env's steps seem to take none.
    cpu = max(statistics.median(cpu_times), (sum(cpu_times) + _CPU_TICK_SECONDS) / len(cpu_times))
    if wall - cpu > max(cpu, _WAIT_SECONDS):
        return f"a step waits {(wall - cpu) * 1e3:.1f} ms and computes {cpu * 1e3:.1f} ms"
    return ""


def _unevenness(seconds: list[float], median: float) -> str:
    """Say how a few steps take much of the time, if they do. One or two may be the machine's doing."""
    slow = [duration for duration in seconds if duration > max(4 * median, 1e-3)]
    if len(slow) < 3 or sum(slow) < sum(seconds) / 3:
        return ""
    typical = f"{statistics.median(slow) * 1e3:.1f} ms where most take {median * 1e3:.1f} ms"
    return f"{len(slow) / len(seconds):.0%} of the env's steps take {typical}"
