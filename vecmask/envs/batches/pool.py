"""EnvPool as an `Engine`."""

import re
import secrets
import warnings
from collections.abc import Iterator, Sequence
from functools import reduce
from operator import getitem
from typing import Any

import numpy as np
from gymnasium import spaces

from vecmask.envs.batches.engine import Engine, Rows, Step, unbatch
from vecmask.envs.seeding import small_seed
from vecmask.errors import ConfigError, Problem, did_you_mean, missing_extra, one_line

ZOO_ATARI = {"episodic_life": True, "reward_clip": True}
_OURS_TO_SET = ("num_envs", "batch_size", "env_seed")


def family_of(env_id: str) -> str:
    """The module of EnvPool that has this id, such as `envpool.atari`."""
    if problems := list(missing_extra("--vec-env envpool", "envpool", "envpool")):
        raise ConfigError(*problems)
    import envpool

    specs = envpool.registration.registry.specs
    if env_id in specs:
        return specs[env_id][0]
    game = re.sub(r"^ALE/|(NoFrameskip|Deterministic)?-v\d+$", "", env_id)
    near = did_you_mean(
        f"{game}-v5" if f"{game}-v5" in specs else env_id, specs, "See envpool.list_all_envs()."
    )
    raise ConfigError(
        Problem("--env", f"EnvPool has no {env_id}.", f"{near} For Gymnasium's envs, use --vec-env subproc.")
    )


def _leaves(
    space: spaces.Space, path: tuple[str, ...] = ()
) -> Iterator[tuple[tuple[str, ...], spaces.Space]]:
    if isinstance(space, spaces.Dict):
        for key, part in space.spaces.items():
            yield from _leaves(part, (*path, key))
    elif isinstance(space, spaces.Discrete) and space.start:
        yield path, spaces.Box(int(space.start), int(space.start + space.n - 1), (1,), np.int32)
    elif isinstance(space, spaces.Box) and not space.shape:
        yield path, spaces.Box(space.low[None], space.high[None], dtype=space.dtype)
    else:
        yield path, space


class PoolEngine(Engine):
    """Observations are put in a form that SB3 takes: nested keys are joined with `_`, and a scalar or a
    Discrete that does not start at 0 becomes a Box of one value."""

    hides_late_terminations = True

    def __init__(self, env_id: str, n_envs: int, seed: int | None, kwargs: dict[str, Any]) -> None:
        self._is_atari = family_of(env_id) == "envpool.atari"
        if ours := [key for key in _OURS_TO_SET if key in kwargs]:
            what = f"{ours[0]} is set by vecmask, which steps all the envs together."
            raise ConfigError(Problem("env_kwargs", what, "Remove it, and use n_envs and the seed."))
        self.name, self.n_envs, self.render_mode = env_id, n_envs, kwargs.get("render_mode")
        self._kwargs = (ZOO_ATARI if self._is_atari else {}) | kwargs
        self._make([(secrets.randbits(30) if seed is None else seed) + rank for rank in range(n_envs)])
        self.action_space = self.env.action_space
        self._parts = list(_leaves(self.env.observation_space))
        named = {"_".join(path): part for path, part in self._parts}
        self.observation_space = named[""] if "" in named else spaces.Dict(named)
        self.time_limit: int = self.env.config["max_episode_steps"]

    def _make(self, seeds: Sequence[int]) -> None:
        """EnvPool takes seeds only when it is made."""
        import envpool

        self.seeds, self._is_unplayed = list(seeds), True
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*precision lowered")
                if envpool.make_spec(self.name, **self._kwargs).config.max_num_players > 1:
                    what = f"{self.name} has several players, and the EnvPool backend drives one."
                    raise ConfigError(
                        Problem("--env", what, "Use PettingZoo's version of the game, which has self-play.")
                    )
                own_seeds = [small_seed(seed) for seed in seeds]
                self.env = envpool.make_gymnasium(
                    self.name, num_envs=self.n_envs, env_seed=own_seeds, **self._kwargs
                )
                self.env.observation_space, self.env.action_space  # noqa: B018
        except ConfigError:
            raise
        except Exception as error:
            fix = f"envpool.make_spec({self.name!r}).config shows the arguments that it takes."
            what = f"EnvPool cannot make {self.name}: {one_line(error)[:300]}."
            raise ConfigError(Problem("env_kwargs", what, fix)) from error

    def _rows(self, obs: Any, info: dict[str, Any]) -> Rows:
        count, named = len(info["env_id"]), {}
        for path, space in self._parts:
            value = reduce(getitem, path, obs).astype(space.dtype, copy=False)
            named["_".join(path)] = value.reshape(count, *(space.shape or ()))
        return Rows(
            named.get("", named),
            unbatch({key: info[key] for key in info if key not in ("players", "env_id")}, count),
        )

    def reset(self, seeds: Sequence[int] | None = None, options: dict[str, Any] | None = None) -> Rows:
        if options:
            raise ConfigError(
                Problem("set_options", "EnvPool's reset takes no options.", "Pass them as its arguments.")
            )
        if seeds is not None and not (self._is_unplayed and list(seeds) == self.seeds):
            self.env.close()
            self._make(seeds)
        return self.abandon(np.arange(self.n_envs))

    def step(self, actions: np.ndarray, ids: np.ndarray) -> Step:
        obs, rewards, terminated, truncated, info = self._step(np.asarray(actions), ids)
        if not self._is_atari:
            return Step(
                self._rows(obs, info), rewards, terminated, truncated, rewards, terminated | truncated
            )
        is_over = info["terminated"] != 0
        return Step(
            self._rows(obs, info),
            rewards,
            terminated | is_over,
            truncated,
            info["reward"],
            is_over | truncated,
        )

    def _step(self, actions: np.ndarray, ids: np.ndarray) -> Any:
        from envpool.python.envpool import EnvPoolMixin

        actions = actions.reshape(-1, *(self.action_space.shape or ()))
        if self.render_mode is not None:
            return self.env.step(actions, ids)
        # Jumanji's tasks override `recv` to keep each row for a later render, which costs more than the step.
        self.env.send(actions, ids)
        return EnvPoolMixin.recv(self.env)

    def restart(self, ids: np.ndarray) -> Rows:
        """By a step whose action EnvPool drops. Its `reset` would start a new Atari game after a life."""
        obs, *_, info = self._step(np.zeros((len(ids), *(self.action_space.shape or ()))), ids)
        return self._rows(obs, info)

    def abandon(self, ids: np.ndarray) -> Rows:
        self._is_unplayed = False
        return self._rows(*self.env.reset(ids.astype(np.int32)))

    def render(self, ids: Sequence[int]) -> list[Any]:
        if self.render_mode == "human":
            return [self.env.render(ids[0])] * len(ids)
        return list(self.env.render(np.array(ids)))
