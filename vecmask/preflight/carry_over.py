"""Going: use `resume.Inheritance`."""

from vecmask.config.run_config import RunConfig
from vecmask.preflight.resume import Inheritance


def with_backend_of_its_run(config: RunConfig, in_sweep: bool = False) -> RunConfig:
    return Inheritance(config, in_sweep).with_backend(config)


def with_spaces_of_its_model(config: RunConfig) -> RunConfig:
    return Inheritance(config).with_spaces(config)


def with_entry_of_its_run(config: RunConfig, in_sweep: bool = False) -> RunConfig:
    return Inheritance(config, in_sweep).with_entry(config)
