"""The one masked loop outside training, and the evaluation that deals instances out to it."""

import math
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, nullcontext, suppress
from dataclasses import replace
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv, VecMonitor, is_vecenv_wrapped, unwrap_vec_normalize

from vecmask.envs.info_keys import GAME_RESULT, NO_TRANSITION, START, valid_rows
from vecmask.envs.metrics import metrics_in, success_in
from vecmask.envs.shapes import signature
from vecmask.errors import VecmaskError
from vecmask.evaluation.instances import Instances
from vecmask.evaluation.players import Player, Round, RuleSeat, Seat, loses_lives, seat, slots_per_env
from vecmask.evaluation.results import Episode, Evaluation
from vecmask.masks.layout import MaskLayout
from vecmask.nested import Obs, take
from vecmask.seeds import global_generators_seeded
from vecmask.vec.adapter import BackendVecEnv
from vecmask.vec.masker import mask_getter

MAX_EPISODE_STEPS = 100_000
"""In an env with no time limit, a greedy policy can go round in circles for ever."""


class Parallelism(Enum):
    """Which of a stack's envs play. The others stand still."""

    ALL = auto()
    ONE_PER_PROCESS = auto()
    """For envs that draw from a generator which all in a process share."""
    ONE = auto()
    """The episodes come one after another, as in a plain loop. For whatever carries state through them."""


def play_episodes(
    player: Player,
    venv: VecEnv,
    episodes: Instances | int,
    deterministic: bool = True,
    metrics: Sequence[str] = (),
    on_step: Callable[[Evaluation], None] | None = None,
    parallelism: Parallelism = Parallelism.ALL,
    prepare_envs: Callable[[], None] = lambda: None,
) -> Evaluation:
    """Play these instances, or so many episodes as the envs' own generators give.

    :param prepare_envs: is called before each reset of them all, which follows a lost worker too
    """
    instances = episodes if isinstance(episodes, Instances) else None
    count = episodes.count if isinstance(episodes, Instances) else episodes
    # Workers that run ahead play an unknown number of episodes, which only a seed makes harmless.
    place, result = seat(player, venv, deterministic, may_run_ahead=instances is not None), Evaluation()
    if isinstance(place, RuleSeat) and place.rule is not None and place.rule.may_keep_state:
        parallelism = Parallelism.ONE
    queues = _EpisodeQueues(place.venv, count, instances, parallelism)
    with global_generators_seeded(instances.seeds[0]) if instances else nullcontext():
        while len(result.episodes) < count:
            prepare_envs()
            with queues.start_round() as round_, closing(play(place, metrics, round_)) as steps:
                for ended, illegal, age in steps:
                    result.steps_under_way = age
                    if queues.has_lost_a_worker():
                        break
                    result.illegal_actions += len(illegal)
                    result.episodes += map(queues.take, ended)
                    if on_step is not None:
                        on_step(result)
                    if ended and round_.is_resting.all():
                        break
    if instances:
        result.episodes = [result.episodes[place] for place in np.argsort(queues.order)]
    return result


class _EpisodeQueues:
    """Deals the episodes out to the envs that play. A round resets all, so those under way start again.

    :ivar order: the episodes that have ended
    """

    def __init__(
        self, venv: VecEnv, count: int, instances: Instances | None, parallelism: Parallelism
    ) -> None:
        self._venv, self._instances, self._slots = venv, instances, slots_per_env(venv)
        bottom, n_envs = venv.unwrapped, venv.num_envs // self._slots
        self._backend = bottom.backend if isinstance(bottom, BackendVecEnv) else None
        if instances and instances.options and self._backend and not self._backend.seeds_each_env:
            parallelism = Parallelism.ONE  # With one reset for the batch, all its envs get env 0's options.
        playing = list(range(n_envs))
        if parallelism == Parallelism.ONE_PER_PROCESS and self._backend:
            playing = [envs[0] for envs in self._backend.envs_by_process]
        elif parallelism != Parallelism.ALL:
            playing = [0]
        self._left: list[deque[int]] = [deque() for _ in range(n_envs)]
        for episode in range(count):
            self._left[playing[episode % len(playing)]].append(episode)
        self._restarts: Sequence[Any] = getattr(bottom, "restarts", ())
        self._n_restarts, self._failures = len(self._restarts), Counter[int]()
        self.order: list[int] = []

    def _arguments(self, episode: int) -> dict[str, Any]:
        """An instance that has ended a worker twice gives way to another, or it would end them all."""
        assert self._instances is not None
        arguments = self._instances[episode]
        return arguments | {"seed": arguments["seed"] + max(self._failures[episode] - 1, 0)}

    @contextmanager
    def start_round(self) -> Iterator[Round]:
        backend, bottom = self._backend, self._venv.unwrapped
        if self._instances is None:
            yield self._round([[]] * len(self._left), list(map(len, self._left)))
            return
        mask_getter(self._venv)  # Finding the mask may take resets of its own.
        if backend is not None and backend.queue_resets(()):
            queues = [list(map(self._arguments, episodes)) for episodes in self._left]
            backend.queue_resets(queues)
            try:
                yield self._round(queues, list(map(len, queues)))
            finally:
                with suppress(VecmaskError):  # What has failed is being raised already.
                    backend.queue_resets(())
        else:  # Only a reset of them all takes seeds, so each env plays one episode in a round.
            firsts = [self._arguments(episodes[0] if episodes else 0) for episodes in self._left]
            bottom._seeds = [first["seed"] for first in firsts]  # `seed` gives only consecutive ones.
            bottom.set_options([first.get("options", {}) for first in firsts])
            yield self._round([[first] for first in firsts], [min(len(left), 1) for left in self._left])

    def _round(self, queues: list[list[dict[str, Any]]], counts: list[int]) -> Round:
        self._left_in_round = counts
        self._is_resting = np.repeat(np.equal(counts, 0), self._slots)
        seeds = [[arguments["seed"] for arguments in queue] for queue in queues for _ in range(self._slots)]
        return Round(seeds, self._is_resting)

    def take(self, episode: Episode) -> Episode:
        """Count an episode that has ended, and return it with its seed."""
        index = episode.env_index
        self._left_in_round[index] -= 1
        if not self._left_in_round[index]:
            self._is_resting[index * self._slots : (index + 1) * self._slots] = True
        self.order.append(self._left[index].popleft())
        return replace(episode, seed=self._arguments(self.order[-1])["seed"]) if self._instances else episode

    def has_lost_a_worker(self) -> bool:
        """A rebuilt one knows nothing of its instances."""
        if len(self._restarts) == self._n_restarts or self._instances is None:
            return False
        self._n_restarts, index = len(self._restarts), self._restarts[-1].env_index
        if index is not None and self._left[index]:
            self._failures[self._left[index][0]] += 1
        return True


class Step(NamedTuple):
    """The episodes that ended, the envs that got an illegal action, and the oldest live episode's length."""

    ended: list[Episode]
    illegal: list[int]
    age: int


def play(place: Seat, metrics: Sequence[str] = (), round_: Round | None = None) -> Generator[Step]:
    """Reset the envs, and step them until an episode is cut off, or all of them wait for a reset.

    An env's first slot stands for its episode. Nothing is told of the envs that are resting.
    """
    venv = place.venv
    round_ = round_ or Round.endless(venv.num_envs)
    vec_normalize, slots = unwrap_vec_normalize(venv), slots_per_env(venv)
    monitored = is_vecenv_wrapped(venv, VecMonitor) or all(venv.env_is_wrapped(Monitor))
    may_go_on = monitored and loses_lives(venv)
    obs, starts, get_masks = venv.reset(), np.ones(venv.num_envs, dtype=bool), mask_getter(venv)
    layout = MaskLayout(venv.action_space) if get_masks else None
    is_resting, is_new = round_.is_resting[::slots], starts.copy()
    returns, began = np.zeros(len(is_resting)), np.zeros(len(is_resting), int)
    first_views = [_start_of(venv, obs, index) for index in range(len(is_resting))]
    step = oldest = 0
    with place.acting(obs, round_) as act:
        while step - oldest < MAX_EPISODE_STEPS:
            masks = get_masks() if get_masks else None
            actions = act(obs, masks, starts, is_new)
            is_new = np.zeros_like(is_new)
            ended, illegal = [], []
            if layout and masks is not None:
                is_sound = layout.allows(masks, actions) | round_.is_resting
                illegal = (np.flatnonzero(~is_sound) // slots).tolist()
            obs, rewards, starts, infos = venv.step(actions)
            returns += (vec_normalize.get_original_reward() if vec_normalize else rewards)[::slots]
            step += 1
            for index in starts[::slots].nonzero()[0].tolist():
                info = infos[index * slots]
                was_cut_short = slots == 1 and info.get(NO_TRANSITION) and "episode" not in info
                if may_go_on and "episode" not in info and not was_cut_short:
                    continue  # A lost life or an absent agent, in a game that goes on.
                if not (was_cut_short or is_resting[index]):  # For a rebuilt worker's, the next stands in.
                    score = info.get("episode") if monitored else None
                    reward, length = _score(score, float(returns[index]), int(step - began[index]))
                    found = {"metrics": metrics_in(info, metrics), **info.get(GAME_RESULT, {})}
                    ended.append(
                        Episode(index, reward, length, success_in(info), start=first_views[index], **found)
                    )
                returns[index], began[index], first_views[index] = 0.0, step, _start_of(venv, obs, index)
                is_new[index * slots : (index + 1) * slots] = True
                oldest = int(began.min(initial=step, where=~is_resting))
            yield Step(ended, illegal, step - oldest)
            if ended:  # The caller may have let an env rest.
                oldest = int(began.min(initial=step, where=~is_resting))
            if infos[0].get(NO_TRANSITION) and starts.all() and not any(valid_rows(infos)):
                return  # As EnvPool's envs do without autoreset.
    unknown, cut_off = dict.fromkeys(metrics, math.nan), []
    for index in np.flatnonzero((began == oldest) & ~is_resting).tolist():
        episode = Episode(index, float(returns[index]), MAX_EPISODE_STEPS, cut_off=True, metrics=unknown)
        cut_off.append(replace(episode, start=first_views[index]))
    yield Step(cut_off, [], 0)


def _start_of(venv: VecEnv, obs: Obs, index: int) -> float:
    """Return the `start` of the episode that an env has just begun, from below any model's layers."""
    bottom, slots = venv.unwrapped, slots_per_env(venv)
    if isinstance(bottom, BackendVecEnv):
        obs, reset_info = bottom.last_obs, bottom.reset_infos[index * slots]
        if START in reset_info:
            return reset_info[START]
    return signature(take(obs, slice(index * slots, (index + 1) * slots)))


def _score(monitored: Mapping[str, Any] | None, summed: float, steps: int) -> tuple[float, int]:
    """Return an episode's reward and length: the monitor's, which are the env's own, if there is one."""
    if monitored is None:
        return summed, steps
    reward = float(monitored["r"])
    # SB3's Monitor rounds to six decimals. The sum is of float32 rewards, and so right to about six digits.
    was_rounded = reward == round(summed, 6) and not math.isclose(reward, summed, rel_tol=1e-6)
    return summed if was_rounded else reward, int(monitored["l"])
