"""`--vec-env envpool`: EnvPool's envs, in its threads."""

import re
import secrets
import warnings
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from gymnasium import spaces

from vecmask import nested
from vecmask.backends.contract import BackendConfig, Info
from vecmask.backends.vector_library import (
    ZOO_ATARI,
    RawStep,
    Rows,
    VectorisedBackend,
    default_threads,
    library_kwargs,
    unbatch,
)
from vecmask.config.plan import EnvSource
from vecmask.config.references import Factory
from vecmask.envs.adapting import adapted_note
from vecmask.errors import ConfigError, Problem, did_you_mean, missing_extra, one_line
from vecmask.masks.options import MaskOptions
from vecmask.seeds import small_seed

_OURS_TO_SET = ("num_envs", "batch_size", "env_seed")


class EnvPoolBackend(VectorisedBackend):
    """An EnvPool task, with its observations in a form that SB3 takes.

    Nested keys are joined with `_`. A scalar, or a Discrete that does not start at 0, becomes a Box of one
    value.

    :param kwargs: EnvPool's own arguments
    :param counts_box_actions: give a Box of integers as the MultiDiscrete that it stands for
    """

    hides_late_terminations = True

    def __init__(
        self,
        env_id: str,
        n_envs: int,
        seed: int | None,
        kwargs: Info,
        masks: MaskOptions,
        counts_box_actions: bool = False,
        **options: Any,
    ) -> None:
        self._is_atari = self.find_env(env_id, ()).is_atari
        for key in _OURS_TO_SET:
            if key in kwargs:
                what = f"{key} is set by vecmask, which steps all the envs together."
                fix = "Remove it, and use n_envs and the seed."
                raise ConfigError(Problem("env_kwargs", what, fix, code="reserved-argument"))
        self.name = env_id
        self.render_mode = kwargs.get("render_mode")
        self._kwargs = default_threads(n_envs) | kwargs
        if self._is_atari:
            self._kwargs = ZOO_ATARI | self._kwargs
        if seed is None:
            seed = secrets.randbits(30)
        self._make([seed + rank for rank in range(n_envs)])

        self._leaves = [(path, _for_sb3(leaf)) for path, leaf in nested.leaves(self.env.observation_space)]
        parts = {"_".join(path): leaf for path, leaf in self._leaves}
        observation_space = parts[""] if "" in parts else spaces.Dict(parts)
        action_space = self.env.action_space
        if counts_box_actions and isinstance(action_space, spaces.Box) and action_space.dtype.kind in "iu":
            box = action_space
            action_space = spaces.MultiDiscrete(box.high.astype(int) - box.low + 1, start=box.low)
            self.notes = [adapted_note("actions", box, action_space)]
        super().__init__(n_envs, (observation_space, action_space), masks, **options)

    @classmethod
    def from_config(cls, config: BackendConfig) -> Self:
        recipe = config.recipe
        kwargs = {"render_mode": recipe.render_mode} | library_kwargs(config)
        options = cls._options(config) | {"counts_box_actions": recipe.counts_box_actions}
        return cls(recipe.source.target, config.n_envs, config.seed, kwargs, config.masks, **options)

    @classmethod
    def find_env(cls, name: str, gym_packages: Sequence[str], factory: Factory | None = None) -> EnvSource:
        problems = list(missing_extra("--vec-env envpool", "envpool", "envpool"))
        if problems:
            raise ConfigError(*problems)
        import envpool

        specs = envpool.registration.registry.specs
        if name in specs:
            return EnvSource(name, entry_point=specs[name][0], api="envpool")
        as_atari = re.sub(r"^ALE/|(NoFrameskip|Deterministic)?-v\d+$", "", name) + "-v5"
        meant = as_atari if as_atari in specs else name
        suggestion = did_you_mean(meant, specs, "See envpool.list_all_envs().")
        fix = f"{suggestion} For Gymnasium's envs, use --vec-env subproc."
        raise ConfigError(Problem("--env", f"EnvPool has no {name}.", fix, code="unknown-env"))

    def _make(self, seeds: Sequence[int]) -> None:
        """Make the pool, which is the only time that EnvPool takes seeds."""
        import envpool

        self.seeds = list(seeds)
        self._is_unplayed = True
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*precision lowered")
                if envpool.make_spec(self.name, **self._kwargs).config.max_num_players > 1:
                    what = f"{self.name} has several players, and the EnvPool backend drives one."
                    fix = "Use PettingZoo's version of the game, which has self-play."
                    raise ConfigError(Problem("--env", what, fix, code="wrong-backend"))
                ours = {"num_envs": len(seeds), "env_seed": [small_seed(seed) for seed in seeds]}
                self.env = envpool.make_gymnasium(self.name, **ours, **self._kwargs)
                # The spaces are built at their first use, which may warn or fail.
                self.env.observation_space, self.env.action_space  # noqa: B018
        except ConfigError:
            raise
        except Exception as error:
            what = f"EnvPool cannot make {self.name}: {one_line(error)[:300]}."
            fix = f"envpool.make_spec({self.name!r}).config shows the arguments that it takes."
            raise ConfigError(Problem("env_kwargs", what, fix, code="cannot-make-env")) from error

    def _rows(self, obs: nested.Obs, info: Info) -> Rows:
        count = len(info["env_id"])
        parts = {
            "_".join(path): nested.at(obs, path).astype(leaf.dtype, copy=False).reshape(count, *leaf.shape)
            for path, leaf in self._leaves
        }
        task_info = {key: info[key] for key in info if key not in ("players", "env_id")}
        return Rows(parts.get("", parts), unbatch(task_info, count))

    def _reset_all(self, seeds: Sequence[int] | None, options: Info | None) -> Rows:
        if options:
            what = "EnvPool's reset takes no options."
            raise ConfigError(
                Problem("set_options", what, "Pass them as its arguments.", code="wrong-backend")
            )
        if seeds is not None and not (self._is_unplayed and list(seeds) == self.seeds):
            self.env.close()
            self._make(seeds)
        return self._reset_live(self._all)

    def _reset_live(self, ids: np.ndarray) -> Rows:
        self._is_unplayed = False
        return self._rows(*self.env.reset(ids.astype(np.int32)))

    def _next_episodes(self, ids: np.ndarray) -> Rows:
        # By a step whose action EnvPool drops. Its `reset` would start a new Atari game after a life.
        return self._step(np.zeros((len(ids), *(self.action_space.shape or ()))), ids).rows

    def _step(self, actions: np.ndarray, ids: np.ndarray) -> RawStep:
        from envpool.python.envpool import EnvPoolMixin

        self.env.send(actions.reshape(-1, *(self.action_space.shape or ())), ids)
        if self.render_mode is None:
            # Jumanji's tasks override `recv` to keep each row for a render, which costs more than the step.
            obs, rewards, terminated, truncated, info = EnvPoolMixin.recv(self.env)
        else:
            obs, rewards, terminated, truncated, info = self.env.recv()
        rows = self._rows(obs, info)
        if not self._is_atari:
            return RawStep(rows, rewards, terminated, truncated, rewards, terminated | truncated)
        # `rewards` may be clipped, and `terminated` may be a lost life. The info has the game's own.
        has_lost = info["terminated"] > 0
        return RawStep(rows, rewards, terminated | has_lost, truncated, info["reward"], truncated | has_lost)

    def _render(self, ids: Sequence[int]) -> list[Any]:
        if self.render_mode == "human":
            return [self.env.render(ids[0])] * len(ids)
        return list(self.env.render(np.array(ids)))


def _for_sb3(leaf: spaces.Space) -> Any:
    if isinstance(leaf, spaces.Discrete) and leaf.start:
        return spaces.Box(int(leaf.start), int(leaf.start + leaf.n - 1), (1,), np.int32)
    if isinstance(leaf, spaces.Box) and not leaf.shape:
        return spaces.Box(leaf.low[None], leaf.high[None], dtype=leaf.dtype)
    return leaf
