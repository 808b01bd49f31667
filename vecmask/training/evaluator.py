"""Score players on a Plan's evaluation envs: a run's model and baselines, or the entrants of a comparison."""

import secrets
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from vecmask.backends.contract import Backend
from vecmask.config.plan import InstanceSource, Plan
from vecmask.config.run_config import Objective
from vecmask.envs.lineup import TeamPlayer
from vecmask.envs.players import Player, Rule, as_player
from vecmask.envs.roster import TeamSpaces, roster_of
from vecmask.errors import MaskError, counted
from vecmask.play import loop
from vecmask.play.benchmark import Batch, Benchmark
from vecmask.play.comparison import Comparison
from vecmask.play.episodes import Evaluation, Instances
from vecmask.play.loop import Parallelism
from vecmask.play.search import Search
from vecmask.play.verdicts import Scores
from vecmask.seeds import Stream, global_generators_kept
from vecmask.training.listener import ProgressListener, Throttle
from vecmask.training.opponents import copies_of, is_scored_with_copies, opponents_of
from vecmask.training.signals import StopSignals
from vecmask.vec.masker import mask_getter
from vecmask.vec.stack import build_stack, open_backend

_ENDLESS_SECONDS = 3.0
_ENDLESS_STEPS = 100

Staging = Callable[[VecEnv], AbstractContextManager[VecEnv]]
"""Readies the stack for one player, and gives the one to play on."""


class EvaluationEnvs:
    """The envs that players are scored on. All who play here meet the same instances, where that can be.

    They carry the env's mask whatever the algorithm does, so that a model's illegal actions are counted.

    :param env_seed: for what the envs draw as they are made
    """

    def __init__(self, plan: Plan, n_envs: int, env_seed: int) -> None:
        self.plan = plan.with_env_mask()
        self.env_seed = env_seed
        self._n_envs = n_envs
        if plan.instance_source == InstanceSource.ORDER or plan.carryover.in_process:
            # Only a new process starts a module's or a class's count again.
            vec_env = plan.vec_env if plan.n_workers else "subproc"
            self.plan = replace(self.plan, vec_env=vec_env, n_workers=1)
            self._n_envs = 1
        self._masked = self.plan
        self._backend: Backend | None = None
        self._token = ""
        self._has_played = False
        self._is_afresh = False

    @classmethod
    def for_batch(cls, plan: Plan, batch: Batch, most_envs: int) -> "EvaluationEnvs":
        """Return the envs for one batch of a benchmark. A single one is not worth the start of a worker."""
        config = plan.config
        n_envs = min(most_envs, batch.count)
        needs_workers = plan.worker_per_env or config.step_timeout or config.max_restarts
        if n_envs == 1 and plan.vec_env == "subproc" and not needs_workers:
            plan = replace(plan, vec_env="dummy", n_workers=0)
        return cls(replace(plan, config=config.evaluating_with(batch.env_kwargs)), n_envs, batch.env_seed)

    @property
    def backend(self) -> Backend:
        """The envs, which are made when they are first needed."""
        if self._backend is None:
            plan = self.plan
            config = plan.config
            with global_generators_kept():
                self._backend = open_backend(
                    plan,
                    self._n_envs,
                    self.env_seed,
                    evaluating=True,
                    makes_envs_alike=True,
                    render_mode="rgb_array" if config.video else None,
                    opponents=opponents_of(plan, evaluating=True),
                )
            self._token = secrets.token_hex(8)
            self._has_played = False
        return self._backend

    def rewind(self, is_compared: bool) -> None:
        """Ready the envs for a play. Envs that remember the last one are closed, and made anew.

        :param is_compared: the score will stand beside another player's. Otherwise a mere count of episodes
            is no reason to pay for new envs.
        """
        walks_through_data = self.plan.instance_source == InstanceSource.ORDER
        self._is_afresh = walks_through_data or (is_compared and bool(self.plan.carryover))
        if self._has_played and self._is_afresh:
            self.close()
        self.backend  # noqa: B018
        self._has_played = True

    def stop_counting(self) -> None:
        """Do without the env's mask, until `count_again`."""
        self.close()
        self.plan = replace(self._masked, action_mask="none", action_mask_format="auto")

    def count_again(self) -> None:
        if self.plan is not self._masked:
            self.close()
            self.plan = self._masked

    @property
    def parallelism(self) -> Parallelism:
        plan = self.plan
        if self._is_afresh:
            return Parallelism.ONE
        for name in plan.opponents(evaluating=True):
            rule = Rule.named(name, plan.config.cwd)
            if rule is not None and as_player(rule.function).may_keep_state:
                return Parallelism.ONE
        if plan.shares_draws:
            return Parallelism.ONE_PER_PROCESS
        return Parallelism.ALL

    def scores_of(self, evaluation: Evaluation, instances: Instances) -> Scores:
        """Return the scores of the play that has just ended."""
        origin = ""
        if self.plan.instance_source == InstanceSource.SEED_AND_ENV:
            origin = self._token
        elif self.plan.instance_source == InstanceSource.CHANCE:
            origin = secrets.token_hex(8)
        return Scores.of(evaluation, len(instances.options), origin)

    def close(self) -> None:
        backend, self._backend = self._backend, None
        if backend is not None:
            backend.close()


Results = dict[str, tuple[Evaluation, Scores]]
"""What some players have made of the same instances, by name."""


def play_benchmark(
    benchmark: Benchmark, objective: Objective, play: Callable[[Batch], Results]
) -> Comparison:
    """Have the same players play each batch, and join their results."""
    by_batch = [play(batch) for batch in benchmark.batches]
    evaluations = {}
    players = {}
    for name in by_batch[0]:
        evaluations[name] = benchmark.joined([results[name][0] for results in by_batch])
        origin = "".join(results[name][1].origin for results in by_batch)
        players[name] = Scores.of(evaluations[name], len(benchmark.instances), origin)
    return Comparison(players, objective, evaluations=evaluations, benchmark=benchmark)


def play_under(
    plan: Plan,
    player: Player,
    venv: VecEnv,
    instances: Instances,
    rival: Player | None = None,
    **options: Any,
) -> Evaluation:
    """Play with a Plan's metrics and, in a game, from each seat and as each team.

    :param rival: takes the place of the Plan's opponents
    :param options: those of the loop's `play`
    """
    options["metrics"] = plan.config.metrics
    if not plan.env.is_multi_agent:
        return loop.play(player, venv, instances, **options)
    assert plan.agents is not None
    roster = roster_of(*plan.agents)
    is_a_model = player.sees_preprocessed or isinstance(player, Search)
    if rival is not None and rival.may_keep_state:
        options["parallelism"] = Parallelism.ONE

    def play_as(team: str | None) -> Evaluation:
        def arrange() -> None:
            mask_getter(venv)  # Finding the mask takes resets, whose games are nobody's.
            venv.env_method("arrange", team, rival)
            if is_scored_with_copies(plan):
                copies = copies_of(player, venv, plan)
                venv.env_method("add_opponents", copies, len(copies))

        seated = player
        if isinstance(roster, TeamSpaces) and not is_a_model:
            seated = TeamPlayer(player, roster, team)
        return loop.play(seated, venv, instances.from_each_seat(plan), before_reset=arrange, **options)

    teams = plan.teams_scored_apart
    if not teams:
        return play_as(None)
    measure = plan.config.objective.measure
    lead = measure if measure in teams else None
    if lead and not is_a_model:  # A rule is seldom written for both sides.
        teams = (lead,)
    return Evaluation.of_teams({team: play_as(team) for team in teams}, lead)


class Evaluator:
    """Plays on a Plan's own layers over evaluation envs, and tells the listener how that goes.

    :param statistics: those of its `VecNormalize`, pickled
    """

    def __init__(
        self,
        plan: Plan,
        envs: EvaluationEnvs,
        stop: StopSignals,
        listener: ProgressListener,
        statistics: bytes | None = None,
    ) -> None:
        self.plan = plan
        self.envs = envs
        self.stop = stop
        self.listener = listener
        self._statistics = statistics
        self._venv: VecEnv | None = None
        self._backend: Backend | None = None
        self._said: set[str] = set()
        self._longest_episode = 0

    @property
    def venv(self) -> VecEnv:
        """The stack, which is built anew over envs that have been."""
        backend = self.envs.backend
        if self._venv is None or backend is not self._backend:
            plan = replace(
                self.plan.with_env_mask(),
                action_mask=self.envs.plan.action_mask,
                action_mask_format=self.envs.plan.action_mask_format,
            )
            self._venv = build_stack(
                plan,
                backend.num_envs,
                self.envs.env_seed,
                evaluating=True,
                vec_normalize=self._statistics,
                backend=backend,
            )
            self._backend = backend
        return self._venv

    @property
    def restarts(self) -> list[Any]:
        """The failure behind each restart of a worker of the envs that are open."""
        if self._backend is None:
            return []
        return list(self._backend.restarts)

    def close(self) -> None:
        """Close the layers, and the envs."""
        try:
            if self._venv is not None:
                self._venv.close()
        finally:
            self._venv = None
            self.envs.close()

    def play(
        self, name: str, player: Player, instances: Instances, staged: Staging = nullcontext, **limits: Any
    ) -> Evaluation:
        """Play the instances, and note what is amiss with their episodes.

        :param limits: the `rival` of `play_under`, or the `max_steps`, `count_if_cut_off` or
            `keeps_actions` of the loop's `play`
        """
        try:
            return self._play(name, player, instances, staged, limits)
        except MaskError as error:
            is_model = player.sees_preprocessed
            if not is_model or self.plan.config.algorithm.masks or self.plan.baselines:
                raise
            # This model has trained without the mask, so a fault of the mask is no reason to lose it. It must
            # start again, which happens at most once: the fault has ended a step that only some of the envs
            # took, and envs that keep state give the same instances only from their first on. Nor can the
            # backends pass over such faults, since rules play on the same envs and need their masks.
            self.listener.note(f"The illegal actions of {name} are not counted: {error}")
            self.envs.stop_counting()
            return self._play(name, player, instances, staged, limits)

    def _play(
        self, name: str, player: Player, instances: Instances, staged: Staging, limits: dict[str, Any]
    ) -> Evaluation:
        plan = self.plan
        on_step = self._reporter(name, instances.count)
        is_timed = instances.purpose != Stream.EVALUATION
        self.envs.rewind(is_compared=is_timed or bool(plan.baselines))
        with staged(self.venv) as venv:
            if is_timed:
                mask_getter(venv)  # An env's first reset may compile or load something, which is no player's.
                began = self.envs.backend.cpu_seconds()
            limits = limits | {"on_step": on_step, "parallelism": self.envs.parallelism}
            result = play_under(plan, player, venv, instances, **limits)
        if is_timed and result.episodes:
            # A worker that was rebuilt has begun to count anew.
            seconds = (self.envs.backend.cpu_seconds() - began).clip(0).sum() / len(result.episodes)
            result.episodes = [replace(episode, seconds=float(seconds)) for episode in result.episodes]
        self._longest_episode = int(result.lengths.max(initial=self._longest_episode))
        self._check(name, result)
        return result

    def _reporter(self, name: str, total: int) -> Callable[[Evaluation], None]:
        """Return what heeds a stop and tells the listener of the progress, after each step of one play."""
        throttle = Throttle()
        n_ended = 0
        last_end = 0.0

        def on_step(so_far: Evaluation) -> None:
            nonlocal n_ended, last_end
            self.stop.check()
            if not throttle.is_due():
                return
            seconds = throttle.seconds
            if len(so_far.episodes) > n_ended:
                n_ended = len(so_far.episodes)
                last_end = seconds
                self._longest_episode = int(so_far.lengths.max(initial=self._longest_episode))
            self.listener.evaluating(name, n_ended, total, seconds)
            if seconds - last_end > _ENDLESS_SECONDS:
                self._check_age(so_far.steps_under_way)

        return on_step

    def _check_age(self, steps: int) -> None:
        """Warn of an endless episode. A merely slow one has a time limit, or is as long as others were."""
        if not self.plan.has_time_limit and steps > max(2 * self._longest_episode, _ENDLESS_STEPS):
            what = f"An evaluation episode has not ended after {steps:,} steps"
            limit = f"It will be cut off at {loop.MAX_EPISODE_STEPS:,}."
            fix = "If the policy goes round in circles, add a time limit, or set eval_deterministic: false."
            self._say_once("age", f"{what}. {limit} {fix}")

    def _check(self, name: str, result: Evaluation) -> None:
        if any(episode.cut_off for episode in result.episodes):
            limit = f"{loop.MAX_EPISODE_STEPS:,} steps"
            self._say_once("cut off", f"An evaluation episode was cut off at {limit}. Add a time limit.")
        for metric, values in result.metrics.items():
            missing = int(np.isnan(values).sum())
            if missing == 0 or metric in self.plan.teams_scored_apart:
                continue
            share = f"{missing} of {counted(len(values), 'episode')}"
            what = f"{share} of {name} ended with no number under {metric!r}"
            if metric == self.plan.config.objective.measure:
                effect = "Such an evaluation has no score"
            else:
                effect = "Its mean leaves them out"
            fix = "Put it in the last info of every episode, a truncated one too."
            self._say_once(f"metric {metric}", f"{what}. {effect}. {fix}")

    def _say_once(self, topic: str, text: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            self.listener.note(text)
