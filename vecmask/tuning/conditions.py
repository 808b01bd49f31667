"""What a study's trials have in common. Scores that were earned under other conditions are not mixed in."""

from collections.abc import Collection, Iterator

import optuna
from optuna.trial import TrialState

from vecmask.config.backends import is_vectorised, resets_as_one
from vecmask.config.differences import leaves
from vecmask.config.references import Values, as_json
from vecmask.config.run_config import REWARD, Objective, RunConfig
from vecmask.errors import ConfigError, Problem, shown
from vecmask.redaction import without_passwords
from vecmask.runs.identity import Identity, changes_in, describe_changes
from vecmask.runs.record import first_model
from vecmask.seeds import Stream

_TASK = ("algo", "env", "vec_env")
_ONLY_NOTED = ("n_timesteps", "--eval-episodes")
"""The same task, measured at another length."""
_OF_SCORING = ("n_timesteps", "objective", "eval_", "--eval-", "--n-eval-")
"""The beginnings of the paths that say when and how a model is scored, and not how it learns."""


def conditions_of(config: RunConfig) -> Values:
    """As the study's attributes. The model of `-i` goes by its content, since machines differ in paths."""
    start = first_model(config.trained_agent)
    conditions = {
        "algo": config.algo,
        "env": config.env,
        "vec_env": config.vec_env if is_vectorised(config.vec_env) else "auto",
        "n_timesteps": config.n_timesteps,
        "objective": str(config.objective),
        "eval_seed": config.get("eval_seed", 0),
        "entry": config.without(
            "objective", "eval_seed", "eval_episodes", "metrics", "baselines"
        ).hyperparams,
        "flags": {
            "-i": f"a model with SHA-256 {start['sha256'][:16]}" if start else None,
            "--eval-env-kwargs": config.eval_env_kwargs,
            "--eval-episodes": config.eval_episodes,
        },
    }
    if resets_as_one(config.vec_env):
        conditions["--n-eval-envs"] = config.n_eval_envs
    return without_passwords(as_json(conditions))


def purpose_of(study: optuna.Study) -> Stream:
    """Return the set of instances that ranks a study's trials. An early one keeps the set that it had."""
    return Stream[study.user_attrs.get("instances", Stream.HELD_OUT.name)]


def join(study: optuna.Study, config: RunConfig, identity: Identity) -> list[str]:
    """Record this command's conditions, or refuse them. Returns notes. Call it under the storage's lock.

    A setting may change if no score depends on it: every trial that counts has drawn a value of its own.
    """
    ours, known, name = conditions_of(config), without_passwords(study.user_attrs), study.study_name
    trials = study.get_trials(deepcopy=False)
    counted = [trial for trial in trials if trial.value is not None or trial.state == TrialState.RUNNING]
    drawn = [trial.user_attrs.get("settings", {}) for trial in counted]
    notes, problems = [], []
    # The zoo's studies and those of 0.1.0 rank by reward. No study can change its direction.
    direction = study.directions[0].name[:3].lower()
    fixed = _TASK if direction == config.objective.direction else (*_TASK, "objective")
    edited = changes_in(study.user_attrs.get("fingerprints", {}), identity) if counted else {}
    for path, then, now in _differences({"objective": str(Objective(direction, REWARD))} | known, ours):
        edited.pop(path.partition(".")[0], None)  # The setting itself speaks for it.
        if path not in fixed and all(any(_is_within(path, key) for key in one) for one in drawn):
            continue
        what = _difference(name, path, then, now)
        if path in _ONLY_NOTED:
            notes.append(f"Scores will not be comparable: {what}")
        else:
            fix = "Its scores would not be comparable. Put it back, or give this study a name of its own."
            problems.append(Problem(_place(path, config, "--study-name"), what, fix))
    if edited:
        changes = describe_changes(edited)
        what = f"since the trials of the study {name}, there are changes in {'; '.join(changes)}."
        if config.accept_changes:
            notes.append(f"Scores may not be comparable: {what} --confirm retrains the best trials alike.")
            change = {"trials": len(trials), "changed": changes}
            ours["accepted_changes"] = [*known.get("accepted_changes", ()), change]
        else:
            fix = "Give this study a name of its own. If the env was only mended, add --accept-changes."
            problems.append(Problem("--study-name", what, fix))
    if problems:
        raise ConfigError(*problems)
    ours["fingerprints"] = identity
    if not counted:
        ours["instances"] = Stream.TRIALS.name
    if counted and (unknown := [key for key in ("entry", "flags") if key not in known]):
        missing = "its settings" if "entry" in unknown else ", ".join(ours["flags"])
        notes.append(f"The study has no record of {missing}, and from now on keeps to this command's.")
    if counted and "entry" in known and "eval_seed" not in known:
        notes.append(
            "The study's earlier trials were each scored on instances of their own. --confirm evens that out."
        )
    if counted:  # The lengths stay those of the first scores.
        ours["n_timesteps"] = known.get("n_timesteps", ours["n_timesteps"])
        ours["flags"] = known.get("flags", ours["flags"])
    stored = study.user_attrs
    # An earlier release may have stored a secret, and then its command has that too.
    ours["command"] = stored["command"] if stored.get("command") and stored == known else config.command
    for key, value in ours.items():
        if stored.get(key) != value:
            study.set_user_attr(key, value)
    return notes


def departures(study: optuna.Study, config: RunConfig, drawn: Collection[str]) -> Iterator[Problem]:
    """For `--trial-id`: where the run would train otherwise than the trial did, which drew those paths."""
    for path, then, now in _differences(without_passwords(study.user_attrs), conditions_of(config)):
        if not path.startswith(_OF_SCORING) and not any(_is_within(path, key) for key in drawn):
            fix = "--trial-id brings only what the trial drew. To repeat it, give the study's other settings."
            yield Problem(
                _place(path, config, "--trial-id"), _difference(study.study_name, path, then, now), fix
            )


def _difference(name: str, path: str, then: object, now: object) -> str:
    return f"the study {name} has {path} {_spell(then)}, and this command {_spell(now)}."


def _differences(known: Values, ours: Values) -> Iterator[tuple[str, object, object]]:
    """Among what the study has a record of: one of the zoo's has none."""
    recorded = [key for key in ours if key in known]
    then, now = (_by_path({key: side[key] for key in recorded}) for side in (known, ours))
    for path in sorted(then.keys() | now.keys()):
        if then.get(path) != now.get(path):
            yield path, then.get(path), now.get(path)


def _by_path(attributes: Values) -> Values:
    entry = {key: value for key, value in attributes.get("entry", {}).items() if key != "search"}
    entry.pop("n_timesteps", None)
    rest = {key: value for key, value in attributes.items() if key not in ("entry", "flags")}
    return dict(leaves(entry)) | attributes.get("flags", {}) | rest


def _is_within(path: str, key: str) -> bool:
    return f"{path}.".startswith(f"{key}.")


def _place(path: str, config: RunConfig, otherwise: str) -> str:
    key = path.partition(".")[0]
    return config.where(key) if key in config.settings else path if path[0] == "-" else otherwise


def _spell(value: object) -> str:
    return "unset" if value is None else shown(value)
