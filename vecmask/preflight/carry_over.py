"""What a config takes over from the run that it resumes, before the two can be compared."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from vecmask import __version__
from vecmask.config.backends import is_vectorised
from vecmask.config.conversion import Written
from vecmask.config.entries import is_shipped
from vecmask.config.run_config import RunConfig
from vecmask.errors import ConfigError
from vecmask.runs.folder import RunFolder
from vecmask.runs.record import Record, read_record, read_zoo_files, resumable_runs


def _records(config: RunConfig, in_sweep: bool = False) -> list[tuple[RunFolder, Record]]:
    """The newest run, if `--resume` would go on with it. In a sweep, the newest unfinished one."""
    runs = resumable_runs(config)
    if config.names_a_run:
        return runs[:1]
    return [run for run in (runs if in_sweep else runs[:1]) if run[1]["status"] != "finished"][:1]


def with_backend_of_its_run(config: RunConfig, in_sweep: bool = False) -> RunConfig:
    """EnvPool's CartPole-v1 is another env than Gymnasium's, so a run that began on one stays on it."""
    with suppress(ConfigError):  # `find_run` reports a record that cannot be read.
        runs = resumable_runs(config)[:1] if in_sweep else _records(config)
        for _, record in runs if config.vec_env == "auto" else ():
            if is_vectorised(record["plan"]["vec_env"]):
                return replace(config, vec_env=record["plan"]["vec_env"])
    return config


def with_spaces_of_its_model(config: RunConfig) -> RunConfig:
    """A model that goes on training keeps the spaces that it was made for."""
    with suppress(ConfigError):
        beside_agent = Path(config.trained_agent).parents[:2] if config.trained_agent else ()
        records = [record for _, record in _records(config)] + [
            read_record(RunFolder.at(home)) for home in beside_agent
        ]
        for record in filter(None, records):
            return replace(config, keeps_boxes=record.get("plan", {}).get("keeps_boxes", True))
    return config


def with_entry_of_its_run(config: RunConfig, in_sweep: bool = False) -> RunConfig:
    """An upgrade may change a shipped entry. A run from before it goes on with the one that it had."""
    with suppress(ConfigError):
        for folder, record in _records(config, in_sweep) if config.conf_file is None else ():
            is_older = record.get("versions", {}).get("vecmask") != __version__
            if not (
                is_older and is_shipped(config.entry or "") and record["plan"].get("entry") == config.entry
            ):
                break
            args, stored = read_zoo_files(folder, record)
            # What flags had set must be given again, as ever.
            flagged = {"n_timesteps", "env_kwargs", *(args.get("hyperparams") or ())}
            flagged |= {path.partition(".")[0] for path in config.grid_point}
            kept = {
                key: item
                for key, item in config.settings.items()
                if key in flagged or not is_shipped(item.where)
            }
            where = str(folder.params / "config.yml")
            then = {key: Written(value, where) for key, value in stored.items() if key not in flagged}
            then["eval_episodes"] = Written(record["config"].get("--eval-episodes"), where)
            return replace(config, settings=then | kept)
    return config
