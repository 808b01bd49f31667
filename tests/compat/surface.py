"""Describe what the vecmask on the path offers its users, as plain data."""

import csv
import inspect
import json
import zipfile
from contextlib import closing
from pathlib import Path

import numpy as np
import typer.main
import yaml

import vecmask
from tests import helpers
from tests.games import Shifts
from tests.toys import Doors, doors_of_batch

_MODEL = (
    "__init__ learn predict save load train collect_rollouts get_env set_env get_vec_normalize_env "
    "get_parameters set_parameters set_logger set_random_seed learner policy num_timesteps"
)
_VEC_ENV = (
    "__init__ reset step step_async step_wait close seed set_options render get_images has_attr get_attr "
    "set_attr env_method env_is_wrapped action_masks mask_options num_envs observation_space action_space "
    "reset_infos unwrapped"
)
# What the manual shows, and what SB3 defines for a model and a VecEnv.
MEMBERS = {
    "PPO": _MODEL,
    "MaskablePPO": _MODEL,
    "MaskableRecurrentPPO": _MODEL,
    "MaskableDQN": f"{_MODEL} double_q replay_buffer save_replay_buffer load_replay_buffer",
    "MaskedDummyVecEnv": f"{_VEC_ENV} envs",
    "MaskedSubprocVecEnv": f"{_VEC_ENV} n_workers restarts",
    "EnvPoolVecEnv": f"{_VEC_ENV} step_subset reset_subset",
    "VecActionMasker": f"{_VEC_ENV} venv mask_fn",
    "MultiAgentVecEnv": "__init__ reset step close action_masks observation_space action_space "
    "num_envs possible_agents present",
    "VecmaskError": "args",
    "ConfigError": "__init__ problems",
    "MaskError": "__init__ env_index step",
    "WorkerError": "__init__ env_index cause",
    "Problem": "__init__ where what fix",
    "Agent": "predict model normalizer n_stack takes_masks",
    "State": "frames recurrent",
    "Evaluation": "episodes illegal_actions returns lengths successes by_seat mean_reward std_reward",
    "Episode": "env_index reward length success cut_off seat outcome",
    "mask_options": "label",
}
COMMANDS = ("train", "enjoy", "report", "export")
_JOB = f"--algo ppo_mask -n 64 --eval-freq 32 --eval-episodes 1 -params n_envs:1 {helpers.SMALL}"


def python_names(run):
    """The signature of each public function and method. An attribute has None. `run` stacks frames."""
    with (
        closing(vecmask.MaskedDummyVecEnv([Doors])) as dummy,
        closing(vecmask.MaskedSubprocVecEnv([Doors])) as subproc,
        closing(vecmask.EnvPoolVecEnv("Knapsack-v1", 2)) as pool,
        closing(vecmask.MultiAgentVecEnv([Shifts])) as agents,
    ):
        agent = vecmask.load(run)
        models = {
            name: getattr(vecmask, name)(policy, dummy, policy_kwargs={"net_arch": [8]}, **settings)
            for name, policy, settings in (
                ("PPO", "MlpPolicy", {}),
                ("MaskablePPO", "MlpPolicy", {}),
                ("MaskableRecurrentPPO", "MlpLstmPolicy", {}),
                ("MaskableDQN", "MlpPolicy", {"buffer_size": 9}),
            )
        }
        evaluation = vecmask.evaluate(models["MaskablePPO"], dummy, 1)
        problem = helpers.check("--algo none").problems[0]
        things = models | {
            "MaskedDummyVecEnv": dummy,
            "MaskedSubprocVecEnv": subproc,
            "EnvPoolVecEnv": pool,
            "VecActionMasker": vecmask.VecActionMasker(dummy, doors_of_batch),
            "MultiAgentVecEnv": agents,
            "VecmaskError": vecmask.VecmaskError(""),
            "ConfigError": vecmask.ConfigError(problem),
            "MaskError": vecmask.MaskError(""),
            "WorkerError": vecmask.WorkerError(""),
            "Problem": problem,
            "Agent": agent,
            "State": agent.predict(np.zeros(6), np.ones(5, bool))[1],
            "Evaluation": evaluation,
            "Episode": evaluation.episodes[0],
            "mask_options": dummy.mask_options,
        }
        for venv in (subproc, pool, agents):
            venv.reset()
        found = {name: _spelt(_parameters(getattr(vecmask, name))) for name in ("load", "evaluate")}
        for owner, thing in things.items():
            for name in MEMBERS[owner].split():
                if hasattr(thing, name):
                    found[f"{owner}.{name}"] = _signature(thing, name)
        return found


def _parameters(function):
    return [one for one in inspect.signature(function).parameters.values() if one.name not in ("self", "cls")]


def _signature(thing, name):
    """As a caller sees it: `*args` and `**kwargs` stand for the parameters that they are passed on to."""
    if name == "mask_fn" or not inspect.isroutine(getattr(thing, name)):
        return None
    owners = [owner for owner in type(thing).__mro__ if name in vars(owner)]
    if name == "__init__" and isinstance(thing, vecmask.MultiAgentVecEnv):
        owners = [type(thing), vecmask.MaskedSubprocVecEnv]
    elif name == "env_method" or isinstance(thing, Exception) or "Pool" in type(thing).__name__:
        owners = []  # Their variable arguments go elsewhere.
    found = _parameters(getattr(thing, name))
    for owner in owners[1:]:
        kinds = {one.kind for one in found}
        if inspect.Parameter.VAR_KEYWORD not in kinds or owner is object:
            break
        own = [one for one in found if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)]
        theirs = [one for one in _parameters(getattr(owner, name)) if one.name not in {o.name for o in own}]
        if inspect.Parameter.VAR_POSITIONAL not in kinds:
            theirs = [
                one if one.kind == one.VAR_KEYWORD else one.replace(kind=one.KEYWORD_ONLY)
                for one in theirs
                if one.kind != one.VAR_POSITIONAL
            ]
        found = sorted(own + theirs, key=lambda one: one.kind)
    return _spelt(found)


def _spelt(parameters):
    """Such as `a b=1 * c=None **`. What follows `*` or `*args` is taken by keyword only."""
    words = []
    for one in parameters:
        if one.kind == one.KEYWORD_ONLY and not {"*", "*args"} & set(words):
            words.append("*")
        default = "" if one.default is one.empty else f"={one.default!r}".replace(" ", "")
        name = "/" * (one.kind == one.POSITIONAL_ONLY) + one.name
        words.append({one.VAR_POSITIONAL: "*args", one.VAR_KEYWORD: "**"}.get(one.kind, name + default))
    return " ".join(words)


def bases():
    """The classes, other than its private ones, that `isinstance` and `except` know each public class by."""
    return {
        name: " ".join(
            f"{base.__module__.partition('.')[0]}.{base.__name__}"
            for base in getattr(getattr(vecmask, name), "__mro__", ())[1:]
            if base.__module__.startswith(("stable_baselines3", "sb3_contrib"))
            or base in (vecmask.VecmaskError, ValueError, Exception)
        )
        for name in vecmask.__all__
    }


def flags(command):
    """For each spelling of a flag: the values that it takes, and its default."""
    parser = typer.main.get_command(helpers.make_app(command))
    found = {}
    for option in parser.get_params(parser.make_context(command, [], resilient_parsing=True)):
        takes = "none" if getattr(option, "is_flag", False) else "many" if option.multiple else "one"
        default = str(option.default) if isinstance(option.default, Path) else option.default
        for name in (name for name in option.opts if name.startswith("-")):
            found[name] = [takes, default]
    return found


def known_keys(algo, keys, folder, inside=None):
    """Those of `keys` that an entry may have, at its top or inside one of its mappings."""
    entry = dict.fromkeys([*keys, "zzzz"])
    (path := folder / "keys.yml").write_text(
        yaml.safe_dump({"default": {inside: entry} if inside else entry})
    )
    said = {problem.what for problem in helpers.check("--env None-v0 --algo", algo, "-conf", path).problems}
    refusal = next((text for text in said if "zzzz" in text), None)
    assert refusal, (algo, inside, said)
    return [key for key in keys if refusal.replace("zzzz", key) not in said]


def _paths(data, prefix=""):
    """The dotted path of every key."""
    if isinstance(data, list):
        return {path for item in data for path in _paths(item, prefix)}
    items = data.items() if isinstance(data, dict) else ()
    return {path for key, item in items for path in (prefix + key, *_paths(item, f"{prefix}{key}."))}


def _printed(script, *parts):
    done = helpers.run(helpers.ROOT / script, *parts, "--json")
    assert done.stdout, done.stderr
    return _paths(json.loads(done.stdout))


def _columns(path):
    return set(next(csv.reader(path.read_text().splitlines())))


def written_keys(folder, capsys):
    """The keys of what the commands print and write, from new runs in `folder`."""
    game = "--env classic/tictactoe-v3 -f", folder / "game"
    run = helpers.finish(_JOB, "opponent:self normalize:True --vec-env dummy --save-freq 64", *game).path
    goals = "--algo a2c --env Reach-v0 --gym-packages tests.toys -n 10 --eval-freq 5 --vec-env dummy -f"
    goals = helpers.finish(goals, folder / "goals", "-tb", folder / "tb").path
    faulty = "--env tests.toys:Faulty --env-kwargs fault:raise at:250 --vec-env subproc --max-restarts 1 -f"
    failed = helpers.train(_JOB, "-n 640 --eval-freq -1", faulty, folder / "faulty").folder.path
    tune = "--env tests.toys:Doors --vec-env dummy -optimize --n-trials 1 --seed 0 --no-optim-plots -f"
    assert helpers.command(capsys, "train", _JOB, tune, folder / "study")[0] == 0
    assert helpers.command(capsys, "report", run, "-o", folder / "report.csv")[0] == 0
    with zipfile.ZipFile(run / "rl_model_64_steps.zip") as archive:
        members = set(archive.namelist())
    doubtful = "--env Taxi-v4 --dry-run -params n_steps:33 n_envs:1 batch_size:32"
    found = {
        "train --json": _printed("train.py", doubtful),
        "train --json, refused": _printed("train.py", "--algo none"),
        "enjoy --json": _printed("enjoy.py", "--algo ppo_mask", *game, "--no-render --n-episodes 9"),
        "run.json": _paths([helpers.record_of(path) for path in (run, goals, failed)]),
        "args.yml": set(yaml.safe_load(next(run.glob("*/args.yml")).read_text())),
        "evaluations.npz": set(np.load(goals / "evaluations.npz")),
        "a run's files": {path.relative_to(run).as_posix() for path in run.rglob("[!.]*")},
        "a checkpoint's members": members,
        "trials.csv": _columns(next(folder.rglob("trials.csv"))),
        "the report's CSV": _columns(folder / "report.csv"),
    }
    return {name: " ".join(sorted(keys)) for name, keys in found.items()}
