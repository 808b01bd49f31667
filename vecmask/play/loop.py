"""`play`, and below it the one loop that steps envs outside training.

`play` deals the instances out to the envs in rounds. A round begins with a reset of them all, and most plays
need only one. In it a `Stepper` has the player act, and a `_Tally` turns the steps into episodes.
"""

import math
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from enum import Enum, auto
from itertools import count
from typing import Any, NamedTuple

import numpy as np
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    VecEnv,
    VecMonitor,
    is_vecenv_wrapped,
    unwrap_vec_normalize,
)

from vecmask.backends.contract import RolloutActor
from vecmask.backends.vector_library import VectorisedBackend
from vecmask.envs import wrappers
from vecmask.envs.infos import (
    GAME_RESULT,
    MAX_EPISODE_STEPS,
    NO_TRANSITION,
    START,
    envs_own,
    metrics_in,
    success_in,
    valid_rows,
)
from vecmask.envs.players import Memory, Player, PlayerActor
from vecmask.envs.shapes import signature
from vecmask.envs.wrappers import LIFE_ATTRIBUTES
from vecmask.errors import ConfigError, Problem, VecmaskError
from vecmask.masks.layout import MaskLayout
from vecmask.nested import Obs, take
from vecmask.play.episodes import Episode, Evaluation, Instances
from vecmask.seeds import global_generators_seeded
from vecmask.vec.adapter import BackendVecEnv
from vecmask.vec.follower import UNTIL_CLOSED, following, needs_each_step, pipeline_of
from vecmask.vec.masker import mask_getter, masking_layer


class Parallelism(Enum):
    """Which of a stack's envs play. The others stand still."""

    ALL = auto()
    ONE_PER_PROCESS = auto()
    """For envs that draw from a generator which all in a process share."""
    ONE = auto()
    """The episodes come one after another, as in a plain loop. For whatever carries state through them."""


def play(
    player: Player,
    venv: VecEnv,
    instances: Instances,
    *,
    metrics: Sequence[str] = (),
    on_step: Callable[[Evaluation], None] | None = None,
    parallelism: Parallelism = Parallelism.ALL,
    before_reset: Callable[[], None] | None = None,
    max_steps: float = math.inf,
    count_if_cut_off: int | None = None,
    keeps_actions: bool = False,
) -> Evaluation:
    """Play these instances, and return their episodes.

    :param on_step: is called after each step with the result so far
    :param before_reset: is called before each reset of all the envs, which follows a lost worker too
    :param max_steps: stop after so many steps of the batch. Seeded instances then count only up to the first
        that has not ended, since all that have ended would favour the short ones.
    :param count_if_cut_off: once an episode has had to be cut off, play only so many of the instances
    :param keeps_actions: each episode gets its `actions` and its last `info`
    """
    if player.may_keep_state:
        parallelism = Parallelism.ONE
    dealer = _Dealer(venv, instances, parallelism)
    result = Evaluation()
    n_steps = 0

    def play_round(round_: Round) -> None:
        nonlocal n_steps
        stepper = Stepper(player, venv, round_)
        tally = _Tally(stepper, metrics, keeps_actions)
        with closing(stepper.steps()) as steps:
            for step in steps:
                n_steps += 1
                if dealer.has_lost_a_worker():
                    return
                result.illegal_actions += step.n_illegal
                result.episodes += map(dealer.take, tally.add(step))
                result.steps_under_way = tally.oldest_length()
                is_cut_off = result.steps_under_way >= MAX_EPISODE_STEPS
                if is_cut_off:
                    result.episodes += map(dealer.take, tally.cut_off())
                    dealer.keep_first(count_if_cut_off or instances.count)
                if on_step is not None:
                    on_step(result)
                if is_cut_off or n_steps >= max_steps or step.waits_for_a_reset:
                    return
                if step.finished and round_.is_resting.all():
                    return

    with ExitStack() as stack:
        if instances.is_seeded:
            stack.enter_context(global_generators_seeded(instances.seeds[0]))
        while dealer.has_episodes_left() and n_steps < max_steps:
            if before_reset is not None:
                before_reset()
            with dealer.next_round() as round_:
                play_round(round_)
    if instances.is_seeded:
        result.episodes = dealer.in_order(result.episodes)
    return result


class Round(NamedTuple):
    """What each slot is to play, from one reset of all the envs on.

    :param seeds: of each slot's coming episodes; none if they are not seeded
    :param is_resting: true for the slots that have no episode left. It changes as they are played.
    """

    seeds: Sequence[Sequence[int]]
    is_resting: np.ndarray


class _Dealer:
    """Deals the episodes out to the envs that play. A round resets all, so those under way start again."""

    def __init__(self, venv: VecEnv, instances: Instances, parallelism: Parallelism) -> None:
        self._venv = venv
        self._instances = instances
        self._count = instances.count
        self._slots = slots_per_env(venv)
        bottom = venv.unwrapped
        self._backend = bottom.backend if isinstance(bottom, BackendVecEnv) else None
        n_envs = venv.num_envs // self._slots
        playing = self._envs_that_play(n_envs, parallelism)
        self._left = [range(0)] * n_envs
        """The numbers of the episodes that each env has yet to play."""
        for first, index in enumerate(playing):
            self._left[index] = range(first, instances.count, len(playing))
        self._ended: list[int] = []
        self._restarts: Sequence[Any] = getattr(bottom, "restarts", ())
        self._n_restarts = len(self._restarts)
        self._failures = Counter[int]()

    def _envs_that_play(self, n_envs: int, parallelism: Parallelism) -> list[int]:
        backend = self._backend
        if backend is not None and self._instances.options and not backend.seeds_each_env:
            return [0]  # With one reset for the batch, all its envs get env 0's options.
        if parallelism == Parallelism.ALL:
            return list(range(n_envs))
        if parallelism == Parallelism.ONE_PER_PROCESS and backend is not None:
            return [envs[0] for envs in backend.envs_by_process]
        return [0]

    def has_episodes_left(self) -> bool:
        return any(self._left)

    def keep_first(self, count: int) -> None:
        """Give up all but the first so many episodes. It takes effect with the next round."""
        self._count = min(self._count, count)
        self._left = [range(left.start, min(left.stop, count), left.step) for left in self._left]

    @contextmanager
    def next_round(self) -> Iterator[Round]:
        """Have the envs' coming resets start the episodes that are left."""
        backend = self._backend
        counts = [len(left) for left in self._left]
        if not self._instances.is_seeded:
            yield self._round([[]] * len(counts), counts)
            return
        mask_getter(self._venv)  # Finding the mask may take resets of its own.
        if backend is not None and backend.takes_queues:
            queues = [[self._reset_arguments(episode) for episode in left] for left in self._left]
            backend.queue_resets(queues)
            try:
                yield self._round(queues, counts)
            finally:
                with suppress(VecmaskError):  # What has failed is being raised already.
                    backend.queue_resets(())
        else:  # Only a reset of them all takes seeds, so each env plays one episode in a round.
            firsts = [self._reset_arguments(left[0] if left else 0) for left in self._left]
            bottom = self._venv.unwrapped
            bottom._seeds = [first["seed"] for first in firsts]  # `seed` gives only consecutive ones.
            bottom.set_options([first.get("options", {}) for first in firsts])
            yield self._round([[first] for first in firsts], [min(count, 1) for count in counts])

    def _reset_arguments(self, episode: int) -> dict[str, Any]:
        arguments = self._instances[episode]
        # An instance that has ended a worker twice gives way to another, or it would end them all.
        arguments["seed"] += max(self._failures[episode] - 1, 0)
        return arguments

    def _round(self, queues: list[list[dict[str, Any]]], counts: list[int]) -> Round:
        self._left_in_round = counts
        self._is_resting = np.repeat(np.equal(counts, 0), self._slots)
        seeds = []
        for queue in queues:
            seeds += [[arguments["seed"] for arguments in queue]] * self._slots
        return Round(seeds, self._is_resting)

    def take(self, episode: Episode) -> Episode:
        """Count an episode that has ended, and return it with its seed."""
        index = episode.env_index
        self._left_in_round[index] -= 1
        if self._left_in_round[index] == 0:
            self._is_resting[index * self._slots : (index + 1) * self._slots] = True
        number = self._left[index][0]
        self._left[index] = self._left[index][1:]
        self._ended.append(number)
        if self._instances.is_seeded:
            return replace(episode, **self._reset_arguments(number))
        return episode

    def has_lost_a_worker(self) -> bool:
        """Return whether a worker has just been rebuilt, and so knows nothing of its instances."""
        if len(self._restarts) == self._n_restarts or not self._instances.is_seeded:
            return False
        self._n_restarts = len(self._restarts)
        index = self._restarts[-1].env_index
        if index is not None and self._left[index]:
            self._failures[self._left[index][0]] += 1
        return True

    def in_order(self, episodes: list[Episode]) -> list[Episode]:
        """Sort the episodes that were taken by their instances, up to the first instance that has none."""
        first_missing = min((left[0] for left in self._left if left), default=self._count)
        return [episodes[place] for place in np.argsort(self._ended)[:first_missing]]


class Step(NamedTuple):
    """What came of one step of all the envs.

    :param finished: the envs whose instance is over. A lost life or an absent agent ends no instance.
    :param n_illegal: how many actions the masks forbade, in the envs that are not resting
    """

    actions: np.ndarray
    obs: Obs
    rewards: np.ndarray
    dones: np.ndarray
    infos: list[dict[str, Any]]
    finished: list[int]
    n_illegal: int

    @property
    def waits_for_a_reset(self) -> bool:
        """Whether no env goes on by itself, as with EnvPool's when they have no autoreset."""
        if not self.infos[0].get(NO_TRANSITION):
            return False
        return bool(self.dones.all()) and not any(valid_rows(self.infos))


class Stepper:
    """Resets the envs, and steps them with a player's actions: in the workers where it can, and else here.

    A model plays on top of the stack. Any other player plays below the layers that prepare observations for
    a model, and above any that makes the masks. An env's first slot stands for its episode.

    :ivar venv: the layer that is stepped
    :ivar first_obs: what its reset gave
    """

    def __init__(self, player: Player, venv: VecEnv, round_: Round) -> None:
        self.player = player
        self.round = round_
        self._players_layer = venv if player.sees_preprocessed else masking_layer(venv)
        self.venv = self._layer_to_step(venv)
        self._slots = slots_per_env(venv)
        # The envs are asked before their reset, since any call makes a backend read its masks again.
        self.is_monitored = is_vecenv_wrapped(self.venv, VecMonitor) or all(venv.env_is_wrapped(Monitor))
        self._loses_lives = _loses_lives(venv)
        self.first_obs = self.venv.reset()
        self._batch_move = player.batch_move(self._players_layer)
        self._get_masks = mask_getter(venv)
        self._layout = MaskLayout(self._players_layer.action_space) if self._get_masks else None

    def steps(self) -> Generator[Step]:
        """Yield step after step, until it is closed."""
        actor = self._actor_for_workers()
        if actor is None:
            return self._steps_here()
        return self._steps_in_workers(actor)

    def _actor_for_workers(self) -> RolloutActor | None:
        player = self.player
        if not player.plays_in_workers:
            # Workers that run ahead play an unknown number of episodes, which only seeds make harmless.
            is_seeded = any(self.round.seeds)
            return player.compiled_actor(self._players_layer, self.first_obs) if is_seeded else None
        if self._batch_move is not None or any(needs_each_step(self._players_layer)):
            return None
        if self._loses_lives and player.memory != Memory.NONE:
            return None  # A worker cannot tell a lost life from the start of an instance.
        return self._player_actor()

    def _player_actor(self) -> PlayerActor:
        resting = np.flatnonzero(self.round.is_resting).tolist()
        space = self._players_layer.action_space
        return PlayerActor(self.player, space, self.round.seeds, self._slots, resting)

    def _steps_in_workers(self, actor: RolloutActor) -> Generator[Step]:
        with following(self._players_layer, actor, UNTIL_CLOSED) as follower:
            while True:
                masks = self._get_masks() if self._get_masks else None
                if self.venv is self._players_layer:
                    actions, obs, rewards, dones, infos = follower.step()
                    n_illegal = self._inspect(masks, actions)
                else:  # The layers above may be the user's own, which take a step only from the one below.
                    actions = follower.hand_over()
                    n_illegal = self._inspect(masks, actions)
                    obs, rewards, dones, infos = self._step(actions)
                yield Step(actions, obs, rewards, dones, infos, self._finished(dones, infos), n_illegal)

    def _steps_here(self) -> Generator[Step]:
        act = self._actions_here()
        obs = self.first_obs
        dones = np.ones(self.venv.num_envs, dtype=bool)
        finished: list[int] = []
        while True:
            masks = self._get_masks() if self._get_masks else None
            actions = act(self._as_the_player_sees(obs), masks, dones, finished)
            n_illegal = self._inspect(masks, actions)  # Masks that are asked for hold only until the step.
            obs, rewards, dones, infos = self._step(actions)
            finished = self._finished(dones, infos)
            yield Step(actions, obs, rewards, dones, infos, finished, n_illegal)

    def _actions_here(self) -> Callable[[Obs, Any, np.ndarray, list[int]], np.ndarray]:
        """Return what gives the actions for observations and masks, given the last step's endings."""
        batch_move = self._batch_move
        if batch_move is not None:
            return lambda obs, masks, dones, finished: batch_move(obs, masks, dones)
        actor = self._player_actor()
        actor.begin(range(self.venv.num_envs), self._envs())
        step_numbers = count()

        def act(obs: Obs, masks: Any, dones: np.ndarray, finished: list[int]) -> np.ndarray:
            starts = None
            if finished:
                starts = np.isin(np.arange(len(dones)) // self._slots, finished)
                actor.rest(np.flatnonzero(starts & self.round.is_resting).tolist())
            if self.player.memory == Memory.LIFE:
                actor.forget(np.flatnonzero(dones).tolist())
            return actor.act(next(step_numbers), obs, masks, starts)[1]

        return act

    def _envs(self) -> list[Any]:
        """Return the env of each slot, for a player that needs it."""
        player = self.player
        bottom = self.venv.unwrapped
        if not player.needs_env:
            return [None] * bottom.num_envs
        if isinstance(bottom, BackendVecEnv):
            if isinstance(bottom.backend, VectorisedBackend):
                what = f"it takes `env`, and {bottom.backend.name} is a whole batch with no single envs."
                fix = "Let it choose from the observation alone."
                raise ConfigError(Problem(player.name, what, fix, code="env-out-of-reach"))
            are_here = not bottom.backend.has_workers
        else:
            are_here = isinstance(bottom, DummyVecEnv)
        if not are_here:
            reason = next(needs_each_step(self._players_layer), "it does not play in their workers")
            what = f"it takes `env`, and cannot get at the envs: {reason}."
            fix = "Use --vec-env dummy, or a MaskedDummyVecEnv."
            raise ConfigError(Problem(player.name, what, fix, code="env-out-of-reach"))
        if isinstance(bottom, DummyVecEnv):
            return bottom.envs
        assert isinstance(bottom, BackendVecEnv)
        envs = bottom.backend.call(wrappers.itself, range(bottom.backend.num_envs), "")
        return [env for env in envs for _ in range(self._slots)]

    def _finished(self, dones: np.ndarray, infos: list[dict[str, Any]]) -> list[int]:
        slots = self._slots
        ended = dones[::slots].nonzero()[0].tolist()
        if not (ended and self.is_monitored and self._loses_lives):
            return ended
        return [
            index
            for index in ended
            if "episode" in infos[index * slots] or _was_cut_short(infos[index * slots], slots)
        ]

    # Imitation changes these, to record the steps as the top of the stack has them.

    def _layer_to_step(self, venv: VecEnv) -> VecEnv:
        return self._players_layer

    def _as_the_player_sees(self, obs: Obs) -> Obs:
        return obs

    def _inspect(self, masks: Any, actions: np.ndarray) -> int:
        """Return how many of the player's actions are illegal."""
        if self._layout is None or masks is None:
            return 0
        return int(np.count_nonzero(~(self._layout.allows(masks, actions) | self.round.is_resting)))

    def _step(self, actions: np.ndarray) -> tuple[Obs, np.ndarray, np.ndarray, list[dict[str, Any]]]:
        return self.venv.step(actions)


class _Tally:
    """Follows the episodes that are under way in a round. Nothing is told of the envs that are resting."""

    def __init__(self, stepper: Stepper, metrics: Sequence[str], keeps_actions: bool) -> None:
        self._venv = stepper.venv
        self._metrics = metrics
        self._is_monitored = stepper.is_monitored
        self._normalizer = unwrap_vec_normalize(self._venv)
        self._slots = slots_per_env(self._venv)
        self._is_resting = stepper.round.is_resting[:: self._slots]
        n_envs = len(self._is_resting)
        self._n_steps = 0
        self._returns = np.zeros(n_envs)
        self._began = np.zeros(n_envs, int)
        self._oldest_began: int | None = 0
        self._starts = [self._start_of(stepper.first_obs, index) for index in range(n_envs)]
        self._pipeline = pipeline_of(self._venv) if keeps_actions else None
        self._actions: list[list[Any]] = [[] for _ in range(n_envs)]

    def add(self, step: Step) -> list[Episode]:
        """Take in a step, and return the episodes that it has ended."""
        rewards = self._normalizer.get_original_reward() if self._normalizer else step.rewards
        self._returns += rewards[:: self._slots]
        self._n_steps += 1
        if self._pipeline is not None:
            actions = self._pipeline.actions(step.actions)
            for index in np.flatnonzero(~self._is_resting).tolist():
                self._actions[index].append(take(actions, index))
        ended = []
        for index in step.finished:
            info = step.infos[index * self._slots]
            # The next episode stands in for one that a rebuilt worker has cut short.
            if not (self._is_resting[index] or _was_cut_short(info, self._slots)):
                ended.append(self._episode(index, info))
            self._returns[index] = 0.0
            self._actions[index] = []
            self._began[index] = self._n_steps
            self._starts[index] = self._start_of(step.obs, index)
            self._oldest_began = None
        return ended

    def oldest_length(self) -> int:
        """Return the length so far of the oldest episode that is under way."""
        if self._oldest_began is None:
            self._oldest_began = int(self._began.min(initial=self._n_steps, where=~self._is_resting))
        return self._n_steps - self._oldest_began

    def cut_off(self) -> list[Episode]:
        """Return the oldest episodes as they stand."""
        unknown = dict.fromkeys(self._metrics, math.nan)
        episodes = []
        for index in np.flatnonzero((self._began == self._oldest_began) & ~self._is_resting).tolist():
            episode = Episode(index, float(self._returns[index]), MAX_EPISODE_STEPS, cut_off=True)
            episodes.append(replace(episode, metrics=unknown, start=self._starts[index]))
        return episodes

    def _episode(self, index: int, info: dict[str, Any]) -> Episode:
        """Return an episode with the monitor's reward and length, which are the env's own, if it has one."""
        reward = float(self._returns[index])
        length = int(self._n_steps - self._began[index])
        if self._is_monitored and info.get("episode") is not None:
            reward = _monitored_reward(info["episode"], reward)
            length = int(info["episode"]["l"])
        episode = Episode(
            index,
            reward,
            length,
            success_in(info),
            metrics=metrics_in(info, self._metrics),
            start=self._starts[index],
            **info.get(GAME_RESULT, {}),
        )
        if self._pipeline is None:
            return episode
        return replace(episode, actions=self._actions[index], info=envs_own(info))

    def _start_of(self, obs: Obs, index: int) -> float:
        """Return the `start` of the episode that an env has just begun, from below any model's layers."""
        bottom = self._venv.unwrapped
        first_slot = index * self._slots
        if isinstance(bottom, BackendVecEnv):
            if START in bottom.reset_infos[first_slot]:
                return bottom.reset_infos[first_slot][START]
            obs = bottom.last_obs
        return signature(take(obs, slice(first_slot, first_slot + self._slots)))


def _monitored_reward(monitored: Mapping[str, Any], summed: float) -> float:
    reward = float(monitored["r"])
    # SB3's Monitor rounds to six decimals. The sum is of float32 rewards, and so right to about six digits.
    was_rounded = reward == round(summed, 6) and not math.isclose(reward, summed, rel_tol=1e-6)
    return summed if was_rounded else reward


def _was_cut_short(info: dict[str, Any], slots: int) -> bool:
    """Return whether an episode has ended only because its worker was rebuilt."""
    return slots == 1 and bool(info.get(NO_TRANSITION)) and "episode" not in info


def slots_per_env(venv: VecEnv) -> int:
    """Return 1, or where agents share a policy, their number."""
    return getattr(venv.unwrapped, "slots_per_env", 1)


def _loses_lives(venv: VecEnv) -> bool:
    """Return whether an episode of the stack may end while its game goes on, as at a lost life in Atari."""
    bottom = venv.unwrapped
    if not isinstance(bottom, BackendVecEnv):
        return any(map(venv.has_attr, LIFE_ATTRIBUTES))
    return bottom.backend.counts_episodes or any(bottom.backend.call(wrappers.loses_lives, [0], ""))
