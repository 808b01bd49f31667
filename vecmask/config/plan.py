"""What will happen. Nothing is written to disk before a Plan exists."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

from vecmask.config.run_config import RunConfig
from vecmask.errors import Problem


@dataclass(frozen=True)
class EnvSource:
    """Where an env comes from.

    :param target: a Gymnasium id, or the import path of a class or factory
    :param modules: what each process must import first
    :param entry_point: the registry's, which tells the env's family
    """

    target: str
    is_path: bool = False
    modules: tuple[str, ...] = ()
    entry_point: str = ""

    @property
    def is_atari(self) -> bool:
        return "AtariEnv" in self.entry_point

    @property
    def plays_deterministically(self) -> bool:
        """As in the zoo: on Atari and MiniGrid a greedy policy gets stuck, so actions are sampled."""
        return not (self.is_atari or "minigrid" in self.entry_point)


@dataclass(frozen=True)
class Plan:
    """A `RunConfig` that has passed preflight, with its repairs made and every "auto" decided.

    :param n_workers: 0 where the envs run in the trainer's process
    :param worker_per_env: no two envs may share a process, in evaluation either
    :param learner: "fused", "torch" or "stock"
    :param resume_from: the folder of the run to go on with
    """

    config: RunConfig
    env: EnvSource
    vec_env: str = "dummy"
    n_workers: int = 0
    worker_per_env: bool = False
    action_mask: str | Callable[..., Any] = "none"
    action_mask_format: str = "auto"
    learner: str = "stock"
    learner_reason: str = ""
    device: str = "cpu"
    threads: int = 1
    resume_from: str | None = None
    repairs: tuple[Problem, ...] = ()
    warnings: tuple[Problem, ...] = ()
    notes: tuple[str, ...] = ()

    @property
    def n_envs(self) -> int:
        return self.config.n_envs

    @property
    def policy(self) -> str:
        policy = self.config.get("policy")
        return getattr(policy, "__name__", str(policy))

    def as_json(self) -> dict[str, Any]:
        mask = self.action_mask
        return {
            "algo": self.config.algo,
            "env": self.config.env,
            "entry": self.config.entry,
            "n_timesteps": self.config.n_timesteps,
            "vec_env": self.vec_env,
            "n_envs": self.n_envs,
            "n_workers": self.n_workers,
            "worker_per_env": self.worker_per_env,
            "action_mask": mask if isinstance(mask, str) else f"fn:{getattr(mask, '__name__', mask)}",
            "action_mask_format": self.action_mask_format,
            "policy": self.policy,
            "learner": self.learner,
            "learner_reason": self.learner_reason,
            "device": self.device,
            "threads": self.threads,
            "resume_from": self.resume_from,
            "repairs": [asdict(repair) for repair in self.repairs],
            "warnings": [asdict(warning) for warning in self.warnings],
            "notes": list(self.notes),
        }
