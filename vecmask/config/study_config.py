"""The flags that make many runs of one command: a study, or a sweep over seeds and settings."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class StudyConfig:
    """The command line's flags, under the zoo's names. `storage` may hold a password: no job gets it."""

    optimize_hyperparameters: bool = False
    n_trials: int = 500
    max_total_trials: int | None = None
    sampler: str = "tpe"
    pruner: str = "median"
    n_startup_trials: int = 10
    n_evaluations: int | None = None
    confirm: int = 0

    storage: str | None = field(default=None, repr=False)
    study_name: str | None = None
    trial_id: int | None = None
    optimization_log_path: str | None = None
    no_optim_plots: bool = False

    seeds: tuple[int, ...] = ()
    grid: Mapping[str, Any] = field(default_factory=dict)
    n_jobs: int = 1
    executor: str = "local"
    ray_address: str | None = None
    gpus_per_job: float | None = None

    @property
    def runs_jobs(self) -> bool:
        return self.optimize_hyperparameters or self.is_sweep

    @property
    def is_sweep(self) -> bool:
        """In a study, `seeds` are those of `--confirm`."""
        return bool(self.seeds or self.grid) and not self.optimize_hyperparameters

    def evaluations_in(self, n_timesteps: int) -> int:
        return self.n_evaluations or max(1, n_timesteps // 100_000)
