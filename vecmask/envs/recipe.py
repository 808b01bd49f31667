"""Make one env, the same way in the probe, the trainer and any worker."""

import importlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import gymnasium as gym

from vecmask.config.plan import EnvSource
from vecmask.config.references import Component, Ref, load_refs
from vecmask.config.run_config import RunConfig
from vecmask.envs.monitor import EpisodeMonitor
from vecmask.envs.seeding import seed_global_generators


@dataclass(frozen=True)
class EnvRecipe:
    """The env, then the monitor, then `env_wrapper`: the zoo's order, so scores are the env's own."""

    source: EnvSource
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    wrappers: tuple[Component, ...] = ()
    monitor_kwargs: Mapping[str, Any] = field(default_factory=dict)
    render_mode: str | None = None

    @classmethod
    def of(cls, config: RunConfig, source: EnvSource, evaluating: bool = False) -> "EnvRecipe":
        kwargs = (evaluating and config.eval_env_kwargs) or config.get("env_kwargs", {})
        monitor_kwargs = config.get("monitor_kwargs", {})
        if not monitor_kwargs and ("panda_gym" in source.entry_point or source.target == "parking-v0"):
            monitor_kwargs = {"info_keywords": ("is_success",)}
        return cls(source, kwargs, config.get("env_wrapper", ()), monitor_kwargs)

    def make(self, seed: int | None = None, monitor_file: Path | None = None) -> gym.Env:
        if seed is not None:
            seed_global_generators(seed)
        env = self.wrap(self.make_bare(), monitor_file)
        env.action_space.seed(seed)
        return env

    def make_bare(self) -> gym.Env:
        for module in self.source.modules:
            importlib.import_module(module)
        # Before the env: importing the zoo's wrappers replaces Gymnasium's TimeLimit for later envs only.
        load_refs([wrapper.target for wrapper in self.wrappers])
        if self.render_mode is not None and "render_mode" not in self.kwargs:
            try:
                return self._construct(render_mode=self.render_mode)
            except TypeError as error:
                if "render_mode" not in str(error):
                    raise
        return self._construct()

    def _construct(self, **extra: Any) -> gym.Env:
        kwargs = load_refs(dict(self.kwargs)) | extra
        if not self.source.is_path:
            # By its spec, as in the zoo: the id would earn each older version a deprecation warning.
            return gym.make(gym.spec(self.source.target), **kwargs)
        env = Ref(self.source.target).load()(**kwargs)
        if isinstance(env, gym.vector.VectorEnv):
            raise TypeError("it returned a whole batch of envs, which needs --vec-env native")
        if not isinstance(env, gym.Env):
            raise TypeError(f"it returned a {type(env).__name__}, which does not subclass gymnasium.Env")
        return env

    def wrap(self, env: gym.Env, monitor_file: Path | None = None) -> gym.Env:
        # Appending: a run's folder starts empty, and a resumed run or a rebuilt worker must add to its file.
        env = EpisodeMonitor(env, monitor_file, **{**self.monitor_kwargs, "override_existing": False})
        for wrapper in self.wrappers:
            env = wrapper.build(env)
        return env
