"""What a study's trials have in common. Scores that were earned under other conditions are not mixed in."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

import optuna
from optuna.trial import TrialState

from vecmask.config.backends import is_vectorised, resets_as_one
from vecmask.config.declarations import Tag
from vecmask.config.differences import values_by_path
from vecmask.config.references import Values, as_json
from vecmask.config.run_config import RunConfig
from vecmask.config.settings import keys_with
from vecmask.errors import ConfigError, Problem, shown
from vecmask.redaction import without_passwords
from vecmask.run.identity import Identity, changes_in, describe_changes
from vecmask.run.record import first_model
from vecmask.run.upgrade import notes_on_older_study, upgrade_study
from vecmask.seeds import Stream

_TASK = ("algo", "env", "vec_env")
_LENGTHS = ("n_timesteps", "--eval-episodes")
"""A change in these is only noted: it is the same task, measured at another length."""
_STORED_APART = ("objective", "eval_seed", "eval_episodes")
"""The settings that the study's attributes have outside `entry`, with their defaults filled in."""
_SCORING_FLAGS = ("--eval-env-kwargs", "--eval-episodes", "--n-eval-envs")


def conditions_of(config: RunConfig) -> Values:
    """Return a command's conditions, as the study's attributes have them."""
    start = first_model(config.trained_agent)
    trained_agent = None
    if start is not None:  # By its content, since machines differ in paths.
        trained_agent = f"a model with SHA-256 {start['sha256'][:16]}"
    conditions = {
        "algo": config.algo,
        "env": config.env,
        "vec_env": config.vec_env if is_vectorised(config.vec_env) else "auto",
        "n_timesteps": config.n_timesteps,
        "objective": str(config.objective),
        "eval_seed": config.params.eval_seed,
        "entry": config.without(*_STORED_APART, *keys_with(Tag.ONLY_REPORTS)).hyperparams,
        "flags": {
            "-i": trained_agent,
            "--eval-env-kwargs": config.eval_env_kwargs,
            "--eval-episodes": config.eval_episodes,
        },
    }
    if resets_as_one(config.vec_env):
        conditions["--n-eval-envs"] = config.n_eval_envs
    return without_passwords(as_json(conditions))


def purpose_of(study: optuna.Study) -> Stream:
    """Return the set of instances that ranks a study's trials."""
    return Stream[_recorded(study)["instances"]]


def join(study: optuna.Study, config: RunConfig, identity: Identity, trial_seeds: int = 1) -> list[str]:
    """Record this command's conditions and return notes, or refuse them. Call it under the storage's lock."""
    stored = study.user_attrs
    trials = study.get_trials(deepcopy=False)
    scored = [trial for trial in trials if trial.value is not None or trial.state == TrialState.RUNNING]
    drawn = [trial.user_attrs.get("settings", {}) for trial in scored]
    recorded = _recorded(study)
    ours = conditions_of(config)
    ours["--trial-seeds"] = trial_seeds
    differences = _differences(recorded, ours)
    notes, problems = _judge(differences, study, config, drawn)

    edited = {}
    if scored:
        edited = changes_in(stored.get("fingerprints", {}), identity)
    for difference in differences:
        edited.pop(difference.key, None)  # The setting itself speaks for it.
    if edited:
        changes = describe_changes(edited)
        what = f"since the trials of the study {study.study_name}, there are changes in {'; '.join(changes)}."
        if config.accept_changes:
            notes.append(f"Scores may not be comparable: {what} --confirm retrains the best trials alike.")
            change = {"trials": len(trials), "changed": changes}
            ours["accepted_changes"] = [*recorded.get("accepted_changes", ()), change]
        else:
            fix = "Give this study a name of its own. If the env was only mended, add --accept-changes."
            problems.append(Problem("--study-name", what, fix, code="code-changed"))
    if problems:
        raise ConfigError(*problems)

    ours["fingerprints"] = identity
    if scored:
        notes += notes_on_older_study(stored, ours["flags"])
        # The lengths stay those of the first scores.
        ours["n_timesteps"] = recorded.get("n_timesteps", ours["n_timesteps"])
        ours["flags"] = recorded.get("flags", ours["flags"])
    else:
        ours["instances"] = Stream.TRIALS.name
    # The first command stays, unless an earlier release stored a secret, which that command then has too.
    if not stored.get("command") or stored != without_passwords(stored):
        ours["command"] = config.command
    for key, value in ours.items():
        if stored.get(key) != value:
            study.set_user_attr(key, value)
    return notes


def departures(study: optuna.Study, config: RunConfig, drawn: Collection[str]) -> Iterator[Problem]:
    """Yield a warning wherever a run with `--trial-id` would train otherwise than the trial did.

    :param drawn: the paths of the settings that the trial drew
    """
    only_score = ("n_timesteps", *_SCORING_FLAGS, *keys_with(Tag.SCORES, Tag.PICKS_ACTIONS))
    fix = "--trial-id brings only what the trial drew. To repeat it, give the study's other settings."
    for difference in _differences(_recorded(study), conditions_of(config)):
        if difference.key not in only_score and not difference.is_among(drawn):
            where = difference.where(config, "--trial-id")
            yield Problem(where, difference.describe(study), fix, code="unlike-the-trial")


class _Difference(NamedTuple):
    """A setting or a flag that the study has recorded with another value than this command's."""

    path: str
    recorded: object
    ours: object

    @property
    def key(self) -> str:
        return self.path.partition(".")[0]

    def is_among(self, paths: Collection[str]) -> bool:
        """Return whether it is one of these settings, or a part of one."""
        return any(f"{self.path}.".startswith(f"{path}.") for path in paths)

    def where(self, config: RunConfig, otherwise: str) -> str:
        if self.key in config.settings:
            return config.where(self.key)
        if self.path.startswith("-"):
            return self.path
        return otherwise

    def describe(self, study: optuna.Study) -> str:
        recorded, ours = _spell(self.recorded), _spell(self.ours)
        return f"the study {study.study_name} has {self.path} {recorded}, and this command {ours}."


def _spell(value: object) -> str:
    return "unset" if value is None else shown(value)


def _direction_of(study: optuna.Study) -> str:
    return study.directions[0].name[:3].lower()


def _recorded(study: optuna.Study) -> Values:
    return upgrade_study(without_passwords(study.user_attrs), _direction_of(study))


def _differences(recorded: Values, ours: Values) -> list[_Difference]:
    """Return the differences among the attributes that the study has: one of the zoo's has none."""
    keys = [key for key in ours if key in recorded]
    then = _by_path({key: recorded[key] for key in keys})
    now = _by_path({key: ours[key] for key in keys})
    return [
        _Difference(path, then.get(path), now.get(path))
        for path in sorted(then.keys() | now.keys())
        if then.get(path) != now.get(path)
    ]


def _by_path(attributes: Values) -> Values:
    rest = dict(attributes)
    entry = {
        key: value for key, value in rest.pop("entry", {}).items() if key not in ("search", "n_timesteps")
    }
    flags = rest.pop("flags", {})
    return dict(values_by_path(entry)) | flags | rest


def _judge(
    differences: list[_Difference], study: optuna.Study, config: RunConfig, drawn: list[Values]
) -> tuple[list[str], list[Problem]]:
    """Return the notes and the problems that these differences give.

    A setting may change if no score depends on it: every trial that counts has drawn a value of its own.

    :param drawn: the settings of each trial that has a score or is about to
    """
    fixed = list(_TASK)
    if _direction_of(study) != config.objective.direction:  # No study can change its direction.
        fixed.append("objective")
    notes, problems = [], []
    for difference in differences:
        if difference.path not in fixed and all(map(difference.is_among, drawn)):
            continue
        what = difference.describe(study)
        if difference.path in _LENGTHS:
            notes.append(f"Scores will not be comparable: {what}")
        else:
            fix = "Its scores would not be comparable. Put it back, or give this study a name of its own."
            problems.append(
                Problem(difference.where(config, "--study-name"), what, fix, code="study-changed")
            )
    return notes, problems
