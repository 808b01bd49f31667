"""Make one env, the same way in the probe, the trainer and any worker."""

import importlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import gymnasium as gym

from vecmask.config.plan import EnvSource
from vecmask.config.references import Component, load_refs
from vecmask.config.run_config import RunConfig
from vecmask.envs import live
from vecmask.envs.aec import AECToGym
from vecmask.envs.lineup import Lineup
from vecmask.envs.monitor import EpisodeMonitor, RecordFinalFrame, relayed
from vecmask.envs.parallel import ParallelToGym
from vecmask.envs.registry import api_of, make_game, old_spec, refuse_old_spaces, through_shimmy
from vecmask.errors import VecmaskError
from vecmask.masks.options import MaskOptions
from vecmask.redaction import remember_secrets
from vecmask.seeds import Stream, all_draws_seeded, seed_for


class UnexpectedApi(VecmaskError):
    """A factory has made a PettingZoo env, which nobody could tell from its name. The argument is the API."""


@dataclass(frozen=True)
class EnvRecipe:
    """All that it takes to make an env, as data that can be sent to a worker.

    The order is the env, the monitor, then `env_wrapper`. That is the zoo's, so scores are the env's own. For
    PettingZoo the wrappers go on the game itself, and `masks` and `lineup` apply.

    :param rank_kwarg: the env's argument that gets `rank`
    :param counts_box_actions: take an EnvPool task's Box of integers for choices
    """

    source: EnvSource
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    wrappers: tuple[Component, ...] = ()
    monitor_kwargs: Mapping[str, Any] = field(default_factory=dict)
    render_mode: str | None = None
    masks: MaskOptions = field(default_factory=MaskOptions)
    lineup: Lineup = field(default_factory=Lineup)
    evaluating: bool = False
    rank_kwarg: str | None = None
    rank: int = 0
    counts_box_actions: bool = False

    @classmethod
    def of(cls, config: RunConfig, source: EnvSource, evaluating: bool = False) -> Self:
        params = config.params
        kwargs = config.env_kwargs(evaluating)
        remember_secrets([dict(kwargs), *(wrapper.kwargs for wrapper in params.env_wrapper)])
        monitor_kwargs = params.monitor_kwargs
        if not monitor_kwargs and ("panda_gym" in source.entry_point or source.target == "parking-v0"):
            monitor_kwargs = {"info_keywords": ("is_success",)}
        rank = config.first_rank
        if evaluating and config.eval_freq > 0:  # These envs live beside training's.
            rank += config.n_training_envs
        takes_choices = "MultiDiscrete" in config.algorithm.actions or "Box" not in config.algorithm.actions
        return cls(
            source,
            kwargs,
            params.env_wrapper,
            monitor_kwargs,
            masks=MaskOptions.of(config),
            lineup=Lineup.of(config),
            evaluating=evaluating,
            rank_kwarg=params.rank_kwarg,
            rank=rank,
            counts_box_actions=takes_choices and not config.keeps_boxes,
        )

    def at_rank(self, offset: int) -> Self:
        return replace(self, rank=self.rank + offset)

    def make(self, seed: int | None = None, monitor_file: Path | None = None) -> gym.Env:
        """Make the env with its monitor and wrappers. The seed decides all that the constructors draw."""
        if seed is None:
            env = self.wrap(self.make_bare(monitor_file), monitor_file)
        else:
            with all_draws_seeded(seed):
                env = self.wrap(self.make_bare(monitor_file), monitor_file)
            env.action_space.seed(seed_for(Stream.ACTION_SPACE, seed))
        if self.render_mode == env.render_mode == "rgb_array":
            return RecordFinalFrame(env)
        return env

    def make_bare(self, monitor_file: Path | None = None) -> gym.Env:
        """Make the env with Gymnasium's API. A parallel env monitors itself, with each agent's return."""
        if self.source.shares_policy:
            return ParallelToGym(self.make_game, self.masks, True, monitor_file, self.lineup)
        if self.source.has_opponents:
            return AECToGym(self.make_game(), self.masks, self.lineup, self.evaluating)
        env = through_shimmy(self._make_rendering())
        api = api_of(env)
        if api is not None:
            raise UnexpectedApi(api)
        if isinstance(env, gym.vector.VectorEnv):
            raise TypeError("it returned a whole batch of envs, which needs --vec-env native")
        if not isinstance(env, gym.Env):
            raise TypeError(f"it returned a {type(env).__name__}, which does not subclass gymnasium.Env")
        refuse_old_spaces(getattr(env, "observation_space", None), getattr(env, "action_space", None))
        return env

    def wrap(self, env: gym.Env, monitor_file: Path | None = None) -> gym.Env:
        """Put the monitor and `env_wrapper` round what `make_bare` has made."""
        if self.source.shares_policy:
            return env
        # Appending: a run's folder starts empty, and a resumed run or a rebuilt worker must add to its file.
        monitor = EpisodeMonitor(env, monitor_file, **{**self.monitor_kwargs, "override_existing": False})
        if self.source.has_opponents:
            return monitor
        return relayed(self._with_wrappers(monitor), monitor)

    def import_modules(self) -> None:
        for module in self.source.modules:
            importlib.import_module(module)
        live.register(self.source.live)

    def make_game(self) -> Any:
        """Make a PettingZoo env under its wrappers."""
        return self._with_wrappers(self._make_rendering())

    def _make_rendering(self) -> Any:
        """Construct the env, with the `render_mode` if it takes one."""
        self.import_modules()
        # Before the env: importing the zoo's wrappers replaces Gymnasium's TimeLimit for later envs only.
        load_refs([wrapper.target for wrapper in self.wrappers])
        if self.render_mode == "rgb_array" or (self.render_mode and "render_mode" not in self.kwargs):
            with suppress(TypeError):  # It takes no render_mode. Any other cause comes up again below.
                return self._construct(render_mode=self.render_mode)
        return self._construct()

    def _construct(self, **extra: Any) -> Any:
        kwargs = load_refs(dict(self.kwargs)) | extra
        if self.rank_kwarg:
            kwargs[self.rank_kwarg] = self.rank
        if self.source.is_path:
            return self.source.load()(**kwargs)
        if self.source.is_multi_agent:
            return make_game(self.source, kwargs)
        target = self.source.target
        # By its spec, as in the zoo: the id would earn each older version a deprecation warning.
        return gym.make(gym.registry.get(target) or old_spec(target) or gym.spec(target), **kwargs)

    def _with_wrappers(self, env: Any) -> Any:
        for wrapper in self.wrappers:
            env = wrapper.build(env)
        return env
