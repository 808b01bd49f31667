"""Make one env, the same way in the probe, the trainer and any worker."""

import importlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import gymnasium as gym

from vecmask.config.plan import EnvSource
from vecmask.config.references import Component, Ref, load_refs
from vecmask.config.run_config import RunConfig
from vecmask.envs.final_frame import KeepsFinalFrame
from vecmask.envs.monitor import EpisodeMonitor
from vecmask.envs.pettingzoo.aec import RANDOM, AECToGym, Opponent
from vecmask.envs.pettingzoo.parallel import ParallelToGym
from vecmask.envs.pettingzoo.registry import kind_of, make_game
from vecmask.envs.seeding import seed_global_generators
from vecmask.masks.options import MaskOptions


class OtherKind(TypeError):
    """A factory, whose kind nobody could tell from its name, has made a PettingZoo env."""

    def __init__(self, kind: str) -> None:
        super().__init__(kind)
        self.kind = kind


@dataclass(frozen=True)
class EnvRecipe:
    """The env, then the monitor, then `env_wrapper`: the zoo's order, so scores are the env's own.

    For PettingZoo the wrappers go on the game itself, and the last four fields apply.
    """

    source: EnvSource
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    wrappers: tuple[Component, ...] = ()
    monitor_kwargs: Mapping[str, Any] = field(default_factory=dict)
    render_mode: str | None = None
    masks: MaskOptions = field(default_factory=MaskOptions)
    identity: bool = False
    opponents: tuple[str | Opponent, ...] = (RANDOM,)
    evaluating: bool = False

    @classmethod
    def of(cls, config: RunConfig, source: EnvSource, evaluating: bool = False) -> "EnvRecipe":
        kwargs = (evaluating and config.eval_env_kwargs) or config.get("env_kwargs", {})
        monitor_kwargs = config.get("monitor_kwargs", {})
        if not monitor_kwargs and ("panda_gym" in source.entry_point or source.target == "parking-v0"):
            monitor_kwargs = {"info_keywords": ("is_success",)}
        wrappers, identity = config.get("env_wrapper", ()), config.get("agent_identity", False)
        masks = MaskOptions.of(config)
        return cls(source, kwargs, wrappers, monitor_kwargs, None, masks, identity, evaluating=evaluating)

    def make(self, seed: int | None = None, monitor_file: Path | None = None) -> gym.Env:
        if seed is not None:
            seed_global_generators(seed)
        if self.source.kind == "parallel":
            env: gym.Env = ParallelToGym(self._make_game, self.masks, True, monitor_file)
        else:
            env = self.wrap(self.make_bare(), monitor_file)
            env.action_space.seed(seed)
        return KeepsFinalFrame(env) if self.render_mode == env.render_mode == "rgb_array" else env

    def make_bare(self) -> gym.Env:
        if self.source.kind == "aec":
            # The opponents obey masks even if the learner does not.
            masks = replace(self.masks, source="auto") if self.masks.kind == "none" else self.masks
            return AECToGym(self._make_game(), masks, self.opponents, self.identity, self.evaluating)
        env = self._make_rendering()
        if kind := kind_of(env):
            raise OtherKind(kind)
        if isinstance(env, gym.vector.VectorEnv):
            raise TypeError("it returned a whole batch of envs, which needs --vec-env native")
        if not isinstance(env, gym.Env):
            raise TypeError(f"it returned a {type(env).__name__}, which does not subclass gymnasium.Env")
        return env

    def _make_game(self) -> Any:
        return self._with_wrappers(self._make_rendering())

    def _make_rendering(self) -> Any:
        for module in self.source.modules:
            importlib.import_module(module)
        # Before the env: importing the zoo's wrappers replaces Gymnasium's TimeLimit for later envs only.
        load_refs([wrapper.target for wrapper in self.wrappers])
        if self.render_mode == "rgb_array" or (self.render_mode and "render_mode" not in self.kwargs):
            try:
                return self._construct(render_mode=self.render_mode)
            except TypeError as error:
                if "render_mode" not in str(error):
                    raise
        return self._construct()

    def _construct(self, **extra: Any) -> Any:
        kwargs = load_refs(dict(self.kwargs)) | extra
        if self.source.is_path:
            return Ref(self.source.target).load()(**kwargs)
        if self.source.is_multi_agent:
            return make_game(self.source, kwargs)
        # By its spec, as in the zoo: the id would earn each older version a deprecation warning.
        return gym.make(gym.spec(self.source.target), **kwargs)

    def wrap(self, env: gym.Env, monitor_file: Path | None = None) -> gym.Env:
        # Appending: a run's folder starts empty, and a resumed run or a rebuilt worker must add to its file.
        env = EpisodeMonitor(env, monitor_file, **{**self.monitor_kwargs, "override_existing": False})
        return env if self.source.is_multi_agent else self._with_wrappers(env)

    def _with_wrappers(self, env: Any) -> Any:
        for wrapper in self.wrappers:
            env = wrapper.build(env)
        return env
