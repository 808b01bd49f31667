"""`--vec-env envpool`: EnvPool's envs, in its threads."""

import re
import secrets
import warnings
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from gymnasium import spaces

from vecmask import nested
from vecmask.backends.base import BackendConfig, Info
from vecmask.backends.library import ZOO_ATARI, default_threads, library_kwargs, unbatch
from vecmask.backends.vectorised import RawStep, Rows, VectorisedBackend
from vecmask.config.plan import EnvSource
from vecmask.config.references import Factory
from vecmask.envs.adapting import adapted_note
from vecmask.errors import ConfigError, Problem, did_you_mean, missing_extra, one_line
from vecmask.masks.options import MaskOptions
from vecmask.seeds import small_seed

_OURS_TO_SET = ("num_envs", "batch_size", "env_seed")


class EnvPoolBackend(VectorisedBackend):
    """Observations are put in a form that SB3 takes: nested keys are joined with `_`, and a scalar or a
    Discrete that does not start at 0 becomes a Box of one value.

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
        if ours := [key for key in _OURS_TO_SET if key in kwargs]:
            what = f"{ours[0]} is set by vecmask, which steps all the envs together."
            raise ConfigError(Problem("env_kwargs", what, "Remove it, and use n_envs and the seed."))
        self.name, self.render_mode = env_id, kwargs.get("render_mode")
        self._kwargs = (ZOO_ATARI if self._is_atari else {}) | default_threads(n_envs) | kwargs
        self._make([(secrets.randbits(30) if seed is None else seed) + rank for rank in range(n_envs)])
        self._leaves = [(path, _for_sb3(leaf)) for path, leaf in nested.leaves(self.env.observation_space)]
        named = {"_".join(path): leaf for path, leaf in self._leaves}
        observation_space = named[""] if "" in named else spaces.Dict(named)
        actions = box = self.env.action_space
        if counts_box_actions and isinstance(box, spaces.Box) and box.dtype.kind in "iu":
            actions = spaces.MultiDiscrete(box.high.astype(int) - box.low + 1, start=box.low)
            self.notes = [adapted_note("actions", box, actions)]
        super().__init__(n_envs, (observation_space, actions), masks, **options)

    @classmethod
    def from_config(cls, config: BackendConfig) -> Self:
        recipe, options = config.recipe, cls._options(config)
        kwargs = {"render_mode": config.recipe.render_mode} | library_kwargs(config)
        options["counts_box_actions"] = recipe.counts_box_actions
        return cls(recipe.source.target, config.n_envs, config.seed, kwargs, config.masks, **options)

    @classmethod
    def find_env(cls, name: str, gym_packages: Sequence[str], factory: Factory | None = None) -> EnvSource:
        if problems := list(missing_extra("--vec-env envpool", "envpool", "envpool")):
            raise ConfigError(*problems)
        import envpool

        if name in (specs := envpool.registration.registry.specs):
            return EnvSource(name, entry_point=specs[name][0], api="envpool")
        atari = re.sub(r"^ALE/|(NoFrameskip|Deterministic)?-v\d+$", "", name) + "-v5"
        near = did_you_mean(atari if atari in specs else name, specs, "See envpool.list_all_envs().")
        fix = f"{near} For Gymnasium's envs, use --vec-env subproc."
        raise ConfigError(Problem("--env", f"EnvPool has no {name}.", fix))

    def _make(self, seeds: Sequence[int]) -> None:
        """EnvPool takes seeds only when it is made."""
        import envpool

        self.seeds, self._is_unplayed = list(seeds), True
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*precision lowered")
                if envpool.make_spec(self.name, **self._kwargs).config.max_num_players > 1:
                    what = f"{self.name} has several players, and the EnvPool backend drives one."
                    fix = "Use PettingZoo's version of the game, which has self-play."
                    raise ConfigError(Problem("--env", what, fix))
                ours = {"num_envs": len(seeds), "env_seed": [small_seed(seed) for seed in seeds]}
                self.env = envpool.make_gymnasium(self.name, **ours, **self._kwargs)
                self.env.observation_space, self.env.action_space  # noqa: B018
        except ConfigError:
            raise
        except Exception as error:
            fix = f"envpool.make_spec({self.name!r}).config shows the arguments that it takes."
            what = f"EnvPool cannot make {self.name}: {one_line(error)[:300]}."
            raise ConfigError(Problem("env_kwargs", what, fix)) from error

    def _rows(self, obs: nested.Obs, info: Info) -> Rows:
        count = len(info["env_id"])
        named = {
            "_".join(path): nested.at(obs, path).astype(leaf.dtype, copy=False).reshape(count, *leaf.shape)
            for path, leaf in self._leaves
        }
        own = {key: info[key] for key in info if key not in ("players", "env_id")}
        return Rows(named.get("", named), unbatch(own, count))

    def _reset_all(self, seeds: Sequence[int] | None, options: Info | None) -> Rows:
        if options:
            what = "EnvPool's reset takes no options."
            raise ConfigError(Problem("set_options", what, "Pass them as its arguments."))
        if seeds is not None and not (self._is_unplayed and list(seeds) == self.seeds):
            self.env.close()
            self._make(seeds)
        return self._reset_live(self._all)

    def _reset_live(self, ids: np.ndarray) -> Rows:
        self._is_unplayed = False
        return self._rows(*self.env.reset(ids.astype(np.int32)))

    def _next_episodes(self, ids: np.ndarray) -> Rows:
        """By a step whose action EnvPool drops. Its `reset` would start a new Atari game after a life."""
        return self._step(np.zeros((len(ids), *(self.action_space.shape or ()))), ids).rows

    def _step(self, actions: np.ndarray, ids: np.ndarray) -> RawStep:
        from envpool.python.envpool import EnvPoolMixin

        self.env.send(actions.reshape(-1, *(self.action_space.shape or ())), ids)
        # Jumanji's tasks override `recv` to keep each row for a later render, which costs more than the step.
        result = EnvPoolMixin.recv(self.env) if self.render_mode is None else self.env.recv()
        obs, rewards, terminated, truncated, info = result
        scores, is_over = (info["reward"], info["terminated"] > 0) if self._is_atari else (rewards, False)
        game_over = truncated | (is_over if self._is_atari else terminated)
        return RawStep(self._rows(obs, info), rewards, terminated | is_over, truncated, scores, game_over)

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
