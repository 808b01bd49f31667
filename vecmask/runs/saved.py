"""Open a finished run, ours or the zoo's."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from vecmask.config.algorithms import ALGORITHMS
from vecmask.config.backends import is_vectorised
from vecmask.config.conversion import Written
from vecmask.config.run_config import RunConfig
from vecmask.config.settings import RUN_TYPES
from vecmask.errors import ConfigError, Problem, did_you_mean, not_one_of
from vecmask.runs.damage import read_pickle
from vecmask.runs.folder import RunFolder, folder_name
from vecmask.runs.record import OBJECTS_FILE, read_record, read_settings_file, read_zoo_files

_ENV_KEYS = set(RUN_TYPES) - {"callback", "n_timesteps", "search"}


def find_run(log_folder: str, algo: str, env: str, exp_id: int = 0) -> RunFolder:
    """As in the zoo, `exp_id` 0 is the latest run, and a negative one the algorithm's folder itself."""
    if exp_id < 0:
        return RunFolder(Path(log_folder, algo), folder_name(env))
    runs = RunFolder.all_of(log_folder, algo, env)
    if chosen := [run for run in runs if exp_id in (0, run.number)]:
        return chosen[-1]
    if runs:
        numbers = ", ".join(str(run.number) for run in runs)
        what = f"there is no run {exp_id} of {algo} on {env}."
        raise ConfigError(Problem("--exp-id", what, f"Use one of {numbers}."))
    found = Path(log_folder).glob("*/*_*")
    others = [f"--algo {path.parts[-2]} --env {path.name.rpartition('_')[0]}" for path in found]
    otherwise = "Train one, or name the folder that train.py wrote to."
    fix = did_you_mean(f"--algo {algo} --env {env}", others, otherwise)
    if RunFolder.all_of("logs", algo, env):
        fix = "There is one in logs: pass -f logs."
    elif "rl-trained-agents" in log_folder or log_folder == "logs":  # Where enjoy looks by itself.
        download = f"python -m rl_zoo3.load_from_hub --algo {algo} --env {env} -f {log_folder} -orga sb3"
        fix += f" To get the zoo's own: {download}"
    raise ConfigError(Problem("-f", f"{log_folder} has no run of {algo} on {env}.", fix))


def find_model(
    folder: RunFolder, best: bool = False, checkpoint: int | None = None, last: bool = False
) -> Path:
    checkpoints = folder.checkpoints()
    if best:
        path = folder.best_model
    elif checkpoint is not None or last:
        matches = [path for steps, path in checkpoints if checkpoint in (None, steps)]
        path = matches[0] if matches else folder.path / f"rl_model_{checkpoint or '*'}_steps.zip"
    else:
        path = folder.final_model
    if path.is_file():
        return path
    options = [f"--load-checkpoint {steps}" for steps, _ in checkpoints[:3]]
    options += ["--load-best"] * folder.best_model.exists() + ["no --load flag"] * folder.final_model.exists()
    fix = f"The run has models for: {', '.join(options)}." if options else "The run has saved no model yet."
    raise ConfigError(Problem(str(path), "does not exist.", fix))


def is_bare_model(folder: RunFolder) -> bool:
    """Whether it is no run at all, but a model that was put where the zoo's `--exp-id -1` looks."""
    return not (folder.number or folder.params.exists() or folder.record.exists())


@dataclass(frozen=True)
class SavedRun:
    """`config` has the settings that shape the env and its stack. The model's file has the others."""

    folder: RunFolder
    config: RunConfig
    recorded_plan: dict[str, Any]

    @classmethod
    def open(cls, folder: RunFolder, algo: str, env: str) -> "SavedRun":
        record = read_record(folder) or {}
        args, values = ({}, {}) if is_bare_model(folder) else read_zoo_files(folder, record)
        if record.get("pickled_settings") or (folder.params / OBJECTS_FILE).exists():
            values |= read_pickle(folder.params / OBJECTS_FILE)
        if args.get("env_kwargs") and not record:
            values["env_kwargs"] = args["env_kwargs"]
        where = str(folder.params / "config.yml")
        settings = {key: Written(value, where) for key, value in values.items() if key in _ENV_KEYS}
        # `--env Shop` finds the folder of `my_pkg.envs:Shop`, and the run knows the rest.
        trained_on = str(args.get("env", env))
        env = trained_on if env == folder_name(trained_on) else env
        config = RunConfig(algo, env, settings, where, gym_packages=tuple(args.get("gym_packages") or ()))
        if config.invalid_settings:
            raise ConfigError(*config.invalid_settings)
        return cls(folder, replace(config, learner=args.get("learner", "auto")), record.get("plan", {}))

    @classmethod
    def at(cls, path: Path) -> tuple["SavedRun", Path]:
        """The run that a folder or a model's file belongs to, and that model or the final one."""
        path = path.absolute()  # Unpickling imports the user's modules, which may change the working folder.
        homes = [path] if path.is_dir() else path.parents[:2] if path.is_file() else []
        folders = map(RunFolder.at, homes)
        folder = next((one for one in folders if one.record.exists() or any(one.params.glob("*.yml"))), None)
        if folder is None:
            fix = "Give a folder such as logs/ppo_mask/Taxi-v4_1, or a model in it."
            what = "is not a run's folder: it has no <env>/args.yml." if path.exists() else "does not exist."
            raise ConfigError(Problem(str(path), what, fix))
        args = read_settings_file(folder.params / "args.yml", ("algo", "env"))
        if str(args["algo"]) not in ALGORITHMS:
            raise ConfigError(not_one_of(str(folder.params / "args.yml"), args["algo"], ALGORITHMS))
        run = cls.open(folder, args["algo"], str(args["env"]))
        if path.is_dir() and not folder.final_model.exists():
            models = folder.best_model, *(file for _, file in folder.checkpoints())
            others = [model.name for model in models if model.exists()]
            fix = f"Give the path of {others[0]} in it." if others else "Let it train first."
            raise ConfigError(Problem(str(path), f"has no final model, {folder.final_model.name}.", fix))
        return run, folder.final_model if path.is_dir() else path

    def config_to_play(
        self, n_envs: int, env_kwargs: dict[str, Any], gym_packages: Sequence[str]
    ) -> RunConfig:
        """`env_kwargs` add to the run's, and `gym_packages` take the place of its own."""
        config, plan, trained_on = self.config, self.recorded_plan, self.recorded_plan.get("vec_env")
        if env_kwargs:
            env_kwargs = config.get("env_kwargs", {}) | env_kwargs
            config = config.with_values({"env_kwargs": env_kwargs}, "--env-kwargs")
        # Agents each find their own source, unless the run was only warned that two of them disagree.
        was_warned = "Name the right one with action_mask." in str(plan.get("warnings"))
        if plan.get("action_mask", "none") != "none" and (was_warned or not plan.get("agents")):
            settled = [
                key for key in ("action_mask", "action_mask_format") if config.get(key, "auto") == "auto"
            ]
            config = config.with_values({key: plan[key] for key in settled}, str(self.folder.record))
        # Workers only where the env needs them: a window is best opened by this process.
        vec_env = "auto" if self.recorded_plan.get("worker_per_env") else "dummy"
        return replace(
            config.with_values({"n_envs": n_envs}),
            vec_env=trained_on if trained_on and is_vectorised(trained_on) else vec_env,
            gym_packages=tuple(gym_packages) or config.gym_packages,
            keeps_boxes=plan.get("keeps_boxes", True),
            eval_freq=-1,
        )
