"""The one masked loop outside training, and the evaluation that deals instances out to it."""

import math
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, nullcontext, suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv, VecMonitor, is_vecenv_wrapped, unwrap_vec_normalize

from vecmask.envs.info_keys import GAME_RESULT, NO_TRANSITION, valid_rows
from vecmask.envs.metrics import metrics_in, success_in
from vecmask.envs.seeding import global_generators_seeded
from vecmask.errors import VecmaskError
from vecmask.evaluation.instances import Instances
from vecmask.evaluation.players import Player, Seat, seat
from vecmask.evaluation.results import Episode, Evaluation
from vecmask.masks.layout import MaskLayout
from vecmask.vec.adapter import BackendVecEnv
from vecmask.vec.masker import mask_getter

MAX_EPISODE_STEPS = 100_000
"""In an env with no time limit, a greedy policy can go round in circles for ever."""


def play_episodes(
    player: Player,
    venv: VecEnv,
    episodes: Instances | int,
    deterministic: bool = True,
    metrics: Sequence[str] = (),
    on_step: Callable[[Evaluation], None] | None = None,
) -> Evaluation:
    """Play these instances, or so many episodes as the envs' own generators give."""
    instances = episodes if isinstance(episodes, Instances) else None
    count = episodes.count if isinstance(episodes, Instances) else episodes
    # Workers that run ahead play an unknown number of episodes, which only a seed makes harmless.
    place, result = seat(player, venv, deterministic, may_run_ahead=instances is not None), Evaluation()
    queues = _EpisodeQueues(place.venv, count, instances)
    with global_generators_seeded(instances.seeds[0]) if instances else nullcontext():
        while len(result.episodes) < count:
            with queues.start_round() as slot_seeds, closing(play(place, metrics, slot_seeds)) as steps:
                for ended, illegal, age in steps:
                    result.steps_under_way = age
                    if queues.has_lost_a_worker():
                        break
                    result.illegal_actions += sum(1 for index in illegal if queues.remaining[index])
                    result.episodes += filter(None, map(queues.take, ended))
                    if on_step is not None:
                        on_step(result)
                    if ended and not any(queues.remaining):
                        break
    if instances:
        result.episodes = [result.episodes[place] for place in np.argsort(queues.order)]
    return result


class _EpisodeQueues:
    """Episode i goes to env i % n. A round resets all the envs, and so starts those under way again.

    :ivar remaining: for each env, the episodes that it has yet to end in this round
    :ivar order: the episodes that have ended
    """

    def __init__(self, venv: VecEnv, count: int, instances: Instances | None) -> None:
        self._venv, self._instances, self._slots = venv, instances, _slots_per_env(venv)
        n_envs = venv.num_envs // self._slots
        bottom = venv.unwrapped
        shares_a_reset = isinstance(bottom, BackendVecEnv) and not bottom.backend.seeds_each_env
        # With one reset for the batch, all its envs get env 0's options.
        n_used = 1 if shares_a_reset and instances and instances.options else n_envs
        self._left = [list(range(index, count, n_used)) if index < n_used else [] for index in range(n_envs)]
        self._restarts: Sequence[Any] = getattr(venv.unwrapped, "restarts", ())
        self._n_restarts, self._failures = len(self._restarts), Counter[int]()
        self.remaining: list[int] = []
        self.order: list[int] = []

    def _arguments(self, episode: int) -> dict[str, Any]:
        """An instance that has ended a worker twice gives way to another, or it would end them all."""
        assert self._instances is not None
        arguments = self._instances[episode]
        return arguments | {"seed": arguments["seed"] + max(self._failures[episode] - 1, 0)}

    @contextmanager
    def start_round(self) -> Iterator[list[list[Any]]]:
        """Gives the seeds of each slot's coming episodes."""
        bottom, self.remaining = self._venv.unwrapped, list(map(len, self._left))
        if self._instances is None:
            yield [[]] * bottom.num_envs
            return
        queues = [list(map(self._arguments, episodes or [0])) for episodes in self._left]
        slot_seeds = [[(one["seed"], at) for one in queue] for queue in queues for at in range(self._slots)]
        mask_getter(self._venv)  # Finding the mask may take resets of its own.
        if isinstance(bottom, BackendVecEnv) and bottom.backend.queue_resets(queues):
            try:
                yield slot_seeds
            finally:
                with suppress(VecmaskError):  # What has failed is being raised already.
                    bottom.backend.queue_resets(())
        else:  # Only a reset of them all takes seeds, so each env plays one episode in a round.
            self.remaining = [min(count, 1) for count in self.remaining]
            bottom._seeds = [queue[0]["seed"] for queue in queues]  # `seed` gives only consecutive ones.
            bottom.set_options([queue[0].get("options", {}) for queue in queues])
            yield slot_seeds

    def take(self, episode: Episode) -> Episode | None:
        """None for one that an env has played after its share."""
        if not self.remaining[index := episode.env_index]:
            return None
        self.remaining[index] -= 1
        self.order.append(self._left[index].pop(0))
        return replace(episode, seed=self._arguments(self.order[-1])["seed"]) if self._instances else episode

    def has_lost_a_worker(self) -> bool:
        """A rebuilt one knows nothing of its instances."""
        if len(self._restarts) == self._n_restarts or self._instances is None:
            return False
        self._n_restarts, index = len(self._restarts), self._restarts[-1].env_index
        self._failures.update(self._left[index][:1] if index is not None else ())
        return True


def _slots_per_env(venv: VecEnv) -> int:
    """Where agents share a policy, an env's first slot stands for its episode."""
    return getattr(venv.unwrapped, "slots_per_env", 1)


class Step(NamedTuple):
    """The episodes that ended, the envs that got an illegal action, and the oldest live episode's length."""

    ended: list[Episode]
    illegal: list[int]
    age: int


def play(
    place: Seat, metrics: Sequence[str] = (), slot_seeds: list[list[Any]] | None = None
) -> Generator[Step]:
    """Reset the envs, and step them until an episode is cut off, or all of them wait for a reset."""
    venv = place.venv
    vec_normalize, slots = unwrap_vec_normalize(venv), _slots_per_env(venv)
    monitored = is_vecenv_wrapped(venv, VecMonitor) or all(venv.env_is_wrapped(Monitor))
    obs, starts, get_masks = venv.reset(), np.ones(venv.num_envs, dtype=bool), mask_getter(venv)
    layout = MaskLayout(venv.action_space) if get_masks else None
    returns = np.zeros(venv.num_envs // slots)
    began = [0] * len(returns)
    step = oldest = 0
    is_new = starts.copy()

    with place.acting(obs, slot_seeds or [[]] * venv.num_envs) as act:
        while step - oldest < MAX_EPISODE_STEPS:
            masks = get_masks() if get_masks else None
            actions = act(obs, masks, starts, is_new)
            is_new = np.zeros_like(is_new)
            ended, illegal = [], []
            if layout and masks is not None:
                illegal = ((~layout.allows(masks, actions)).nonzero()[0] // slots).tolist()
            obs, rewards, starts, infos = venv.step(actions)
            returns += (vec_normalize.get_original_reward() if vec_normalize else rewards)[::slots]
            step += 1
            for index in starts[::slots].nonzero()[0].tolist():
                info = infos[index * slots]
                if slots == 1 and info.get(NO_TRANSITION) and "episode" not in info:
                    pass  # Its worker was rebuilt, say. The next episode stands in for this one.
                elif monitored and "episode" not in info:
                    continue  # A lost life or an absent agent, in a game that goes on.
                else:
                    score = info["episode"] if monitored else {"r": returns[index], "l": step - began[index]}
                    ended.append(_episode(index, score, info, metrics))
                returns[index], began[index] = 0.0, step
                oldest = min(began)
                is_new[index * slots : (index + 1) * slots] = True
            yield Step(ended, illegal, step - oldest)
            if infos[0].get(NO_TRANSITION) and starts.all() and not any(valid_rows(infos)):
                return  # As EnvPool's envs do without autoreset.
    stuck, unknown = [i for i, start in enumerate(began) if start == oldest], dict.fromkeys(metrics, math.nan)
    cut_off = [Episode(i, float(returns[i]), MAX_EPISODE_STEPS, cut_off=True, metrics=unknown) for i in stuck]
    yield Step(cut_off, [], 0)


def _episode(
    index: int, score: Mapping[str, Any], info: Mapping[str, Any], metrics: Sequence[str]
) -> Episode:
    found = {"metrics": metrics_in(info, metrics), **info.get(GAME_RESULT, {})}
    return Episode(index, float(score["r"]), int(score["l"]), success_in(info), **found)
