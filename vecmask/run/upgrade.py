"""All that vecmask knows of what earlier releases and the RL Zoo have stored.

Each function takes something as it was read, and returns it as today's vecmask would have written it. So
the rest of the package knows one format, and no old file is changed by being opened.

To change run.json: raise `FORMAT_VERSION`, and add a step from the format before to `upgrade`.
"""

import csv
import json
import pickle
import re
import zipfile
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from vecmask.config.fingerprints import ADDRESS
from vecmask.config.references import Values
from vecmask.config.run_config import REWARD, Objective
from vecmask.errors import ConfigError, Problem
from vecmask.run.files import Note, read_settings_file, reading, steps_in
from vecmask.run.folder import RunFolder
from vecmask.run.logs import read_episodes
from vecmask.seeds import Stream

FORMAT_VERSION = 2

Record = dict[str, Any]
"""The contents of run.json, or a part of them. docs/reference.md lists the keys."""


def upgrade(stored: Record | None, folder: RunFolder, note: Note) -> Record:
    """Return a run's record in today's format.

    :param stored: the contents of its run.json, or None for a folder that `is_foreign`
    """
    if stored is None:
        return _from_the_zoo(folder, note)
    version = stored["format_version"]
    if version > FORMAT_VERSION:
        what = f"has format_version {version}, and this vecmask reads up to {FORMAT_VERSION}."
        raise ConfigError(Problem(str(folder.record), what, "Upgrade vecmask.", code="newer-format"))
    if version < 2:
        stored = _from_format_1(stored, folder)
    return stored


def is_foreign(folder: RunFolder) -> bool:
    """Return whether a run has never had a run.json: it is the zoo's, or a script's that used SB3 alone.

    One of ours that has lost that file shows by a flag in args.yml which the zoo lacks.
    """
    if folder.record.exists():
        return False
    with suppress(ConfigError):
        return "checkpoint_seconds" not in read_settings_file(folder.flags_file)
    return True


def _defaults() -> Record:
    """Return the keys that format 2 always has, with what it means that an older record lacks one."""
    return {
        "seconds": 0.0,
        "time": {},
        "legal_share": None,
        "started_from": None,
        "fingerprints": {},
        "pickled_settings": [],
        "versions": {"vecmask": None},
        "code": None,
    }


def _plan_defaults(folder: RunFolder) -> Record:
    return {
        "algo": folder.path.absolute().parent.name,
        "env": folder.env_name,
        "env_kind": "gym",
        "env_stacks_frames": False,
        "entry": None,
        "agents": None,
        "slots_per_env": 1,
        "eval_opponents": [],
        "past_reason": "",
        "is_cooperative": False,
        "perfect_information": False,
        "mixes": False,
        "worker_per_env": False,
        "has_one_mask_source": True,
        "observation_shapes": [],
        "adapts_spaces": False,
        # The zoo and 0.1.0 adapted no Box, and a model keeps the spaces that it was made for.
        "keeps_boxes": True,
        "learner": None,
        "evaluation": None,
        "resume_from": None,
    }


# Format 1 was written by 0.1.0 and after it, so a record of that format may lack keys.


def _from_format_1(stored: Record, folder: RunFolder) -> Record:
    record = _defaults() | stored
    record |= {"format_version": 2, "trained_by": "vecmask"}
    plan = _plan_defaults(folder) | stored["plan"]
    record["plan"] = plan
    if plan["agents"] and plan["env_kind"] == "parallel":
        plan["slots_per_env"] = len(plan["agents"])
    if plan["env_kind"] == "aec":
        plan["eval_opponents"] = _eval_opponents_in(record)
        plan["past_reason"] = "the run began with them"  # It is what `opponent: self` meant.
    # Two sources of a mask that disagreed were only warned of, and then all the agents used the first.
    was_warned = "Name the right one with action_mask." in str(plan.get("warnings"))
    plan["has_one_mask_source"] = was_warned or not plan["agents"]

    # Before there were fingerprints, this hash told two envs of one name apart.
    env_hash = record.pop("functions", {}).get("env")
    if env_hash and not record["fingerprints"]:
        plan["env_function"] = env_hash
    if "started_from" not in stored:
        with suppress(ConfigError):  # Whoever needs that file reports its damage.
            record["started_from"] = _first_model_in(read_settings_file(folder.flags_file))

    flawless = {"illegal_actions": 0, "episodes_without_objective": 0}
    if "baselines" in record:
        baselines = record["baselines"].items()
        record["baselines"] = {name: flawless | {"fingerprint": {}} | scores for name, scores in baselines}
    if "held_out" in record:
        held_out = {"instances": "held-out", "n_episodes": 0, "players": []} | record["held_out"]
        record["held_out"] = held_out | {"players": [flawless | player for player in held_out["players"]]}
    return record


def _eval_opponents_in(record: Record) -> list[Any]:
    recorded = (record["plan"]["evaluation"] or {}).get("opponents")
    stationary = [opponent for opponent in record["config"].get("opponent") or () if opponent != "self"]
    return list(recorded or record["config"].get("eval_opponent") or stationary or ["random"])


def _first_model_in(flags: Values) -> Record | None:
    """Return `started_from` for a run that has only the path of `-i`, and no hash of that model."""
    if not flags.get("trained_agent"):
        return None
    return {"path": flags["trained_agent"], "sha256": None}


# The zoo keeps no record, so one is put together from its settings, its flags and its final model.


def blank_record(folder: RunFolder) -> Record:
    """Return the record of a model of which nothing is known but its folder."""
    without_masks = {"vec_env": "dummy", "action_mask": "none", "action_mask_format": "auto"}
    return _defaults() | {
        "format_version": FORMAT_VERSION,
        "trained_by": "rl_zoo3",
        "status": "unfinished",
        "num_timesteps": 0,
        "seed": -1,
        "plan": _plan_defaults(folder) | without_masks,
        "config": {},
    }


def _from_the_zoo(folder: RunFolder, note: Note) -> Record:
    record = blank_record(folder)
    if folder.params.exists():  # A script that used SB3 alone has left no settings.
        flags = read_settings_file(folder.flags_file, ("algo", "env"))
        record["config"] = _settings_of_the_zoo(folder, flags)
        record["started_from"] = _first_model_in(flags)
        if isinstance(flags.get("seed"), int):
            record["seed"] = flags["seed"]
        for key in ("algo", "env"):
            record["plan"][key] = str(flags[key] or record["plan"][key])
    if folder.final_model.exists():
        _add_end(record, folder, note)
    return record


def _settings_of_the_zoo(folder: RunFolder, flags: Values) -> Record:
    """Return `config`. The zoo's config.yml lacks what `-n` and `--env-kwargs` have changed."""
    settings = read_settings_file(folder.settings_file)
    with reading(folder.flags_file):
        if (flags.get("n_timesteps") or 0) > 0:
            settings["n_timesteps"] = flags["n_timesteps"]
    if flags.get("env_kwargs"):
        settings["env_kwargs"] = flags["env_kwargs"]
    settings["--eval-freq"] = flags.get("eval_freq", 0)
    settings["--eval-env-kwargs"] = flags.get("eval_env_kwargs")
    return settings


def _add_end(record: Record, folder: RunFolder, note: Note) -> None:
    """The zoo records no status, and saves its final model after Ctrl-C too."""
    try:
        steps = steps_in(folder.final_model)
    except ConfigError as error:
        note(f"{error} Until then the run counts as unfinished.")
        return
    total = 0
    with suppress(KeyError, TypeError, ValueError, OverflowError):
        total = int(float(record["config"]["n_timesteps"]))
    record["status"] = "finished" if steps >= total else "interrupted"
    record["num_timesteps"] = steps
    record["seconds"] = float(read_episodes(folder.path, note, last=1).seconds.sum())


# The other files. These have no version of their own, and a resumed run may hold those of any release.


def upgrade_settings(settings: Values) -> Values:
    """Take JSON data. The zoo and 0.1.0 wrote a lambda with its address, which differs from run to run."""
    return json.loads(ADDRESS.sub("", json.dumps(settings)))


def upgrade_best_score(score: Record) -> Record:
    """Take the `score` in a best_model.zip. In 0.1.0 the objective was always the reward."""
    return {"objective": score["mean_reward"]} | score


def upgrade_statistics(pickled: bytes, model: zipfile.ZipFile, record: Record) -> bytes:
    """Take a model's pickled `VecNormalize` layers, and add None for one whose statistics were lost.

    Version 0.1.0 resumed a `vec_env_wrapper`'s statistics on top of a new layer, and saved only the top one.
    """
    if "VecNormalize" not in str(record["config"].get("vec_env_wrapper")):
        return pickled
    from vecmask.algos.internals import STEPS_AT_START
    from vecmask.vec.normalizers import RESTORED_IN_PLACE, unpickle_normalizers

    outermost, *inner = unpickle_normalizers(pickled)
    data = json.loads(model.read("data"))
    went_on = data.get(STEPS_AT_START, 0) > 0 or outermost.ret_rms.count > data["num_timesteps"] + 1
    if went_on and not inner and RESTORED_IN_PLACE not in vars(outermost):
        return pickled + pickle.dumps(None)
    return pickled


# Studies.


def upgrade_study_outputs(path: Path, fix: str) -> Record:
    """Return a study.json for a study of 0.1.0, which has only the files that it wrote as it ended."""
    study: Record = dict.fromkeys(("name", "algo", "env", "seed", "total_trials", "best_trial", "score"))
    study |= {"status": "unfinished", "objective": "max", "trials": {}}
    table = path / "trials.csv"
    if not table.exists():
        return study
    with reading(table, fix):
        with table.open(encoding="utf-8", newline="") as file:
            rows = {int(row["number"]): row for row in csv.DictReader(file)}
        trials = Counter(row["state"].lower() for row in rows.values())
        retried = {row["retry_of"] for row in rows.values()}
        if any(row["outcome"] == "interrupted" and row["number"] not in retried for row in rows.values()):
            status = "interrupted"
        elif trials["complete"] or trials["pruned"]:
            status = "finished"
        else:
            status = "failed"
    study |= {"status": status, "trials": trials}
    best = path / "best.yml"
    if not best.exists():
        return study
    with reading(best, fix):
        ((env, entry),) = read_settings_file(best).items()
        study |= {"env": str(env), "objective": entry.get("objective", "max")}
        heading = re.match(r"# Trial (\d+)", best.read_text("utf-8"))
        if heading:
            row = rows[int(heading[1])]
            study |= {"best_trial": int(heading[1]), "score": float(row["confirmed"] or row["value"])}
    return study


def upgrade_study(attributes: Values, direction: str) -> Values:
    """Return a study's user attributes, with what an older study left unsaid.

    The zoo's studies and those of 0.1.0 rank by reward. An early one keeps the set of instances that it had.
    """
    objective = str(Objective(direction, REWARD))
    return {"objective": objective, "instances": Stream.HELD_OUT.name, "--trial-seeds": 1} | attributes


def notes_on_older_study(attributes: Values, flags: Collection[str]) -> list[str]:
    """Return notes on the conditions that a study with scores has no record of.

    :param flags: those that a study records today
    """
    notes = []
    if "entry" not in attributes or "flags" not in attributes:
        missing = ", ".join(flags) if "entry" in attributes else "its settings"
        notes.append(f"The study has no record of {missing}, and from now on keeps to this command's.")
    if "entry" in attributes and "eval_seed" not in attributes:
        notes.append(
            "The study's earlier trials were each scored on instances of their own. --confirm evens that out."
        )
    return notes
