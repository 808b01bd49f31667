"""`vecmask.train` and `vecmask.tune`, and `launch`, where they meet the command.

All take the same steps: `read_request` turns flags into a request, `check` runs preflight on it, and `launch`
carries it out. A single run goes on in `training/trainer.py`.
"""

import os
import signal
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, overload

from vecmask.api.checks import Checked, check
from vecmask.api.claims import claimed
from vecmask.api.process_state import process_state_kept
from vecmask.config.plan import Plan
from vecmask.config.references import Factory, Values, as_json
from vecmask.config.request import Request, read_request
from vecmask.display.output import say
from vecmask.display.plan_view import show_finished, show_plan, show_remarks
from vecmask.envs.live import name_env
from vecmask.errors import VecmaskError
from vecmask.redaction import without_passwords
from vecmask.training.signals import StopSignals

if TYPE_CHECKING:
    from vecmask.api.sweeps_and_studies import StudyResult
    from vecmask.run.run import Run


@overload
def train(algo: str, env: str | Factory, *, dry_run: Literal[True], **flags: Any) -> dict[str, Any]: ...
@overload
def train(algo: str, env: str | Factory, *, seeds: Iterable[int], **flags: Any) -> "list[Run]": ...
@overload
def train(
    algo: str, env: str | Factory, *, grid: Mapping[str, Sequence[Any]], **flags: Any
) -> "list[Run]": ...
@overload
def train(algo: str, env: str | Factory, **flags: Any) -> "Run": ...


def train(
    algo: str,
    env: str | Factory,
    *,
    params: Mapping[str, Any] | None = None,
    n_timesteps: float | None = None,
    log_folder: str | os.PathLike[str] = "logs",
    **flags: Any,
) -> Any:
    """Train an agent as `vecmask train` does, with the same checks, output and run folder.

    A mistake raises `ConfigError` before anything is written. If training fails or is interrupted, what was
    learnt is saved, and then that error or `KeyboardInterrupt` is raised. `resume=True` goes on from there.

    :param algo: such as `ppo_mask`
    :param env: an id, an import path, an env's class, or a function that makes an env
    :param params: settings over the entry's, by their YAML keys. Classes, rules and callbacks go as they are.
    :param n_timesteps: in place of the entry's
    :param log_folder: where runs are kept
    :param flags: any other flag of the command, as in `seed=1`, `name="wide"` or `env_kwargs={"size": 9}`
    :return: the `Run`. With `seeds` or `grid`, a list of them, the best combination's first. With `dry_run`,
        what `--json` prints.

    Example::

        run = vecmask.train("ppo_mask", "Taxi-v4", n_timesteps=2048, params={"gamma": 0.95}, name="short")
        agent = run.load()
    """
    return _call(algo, env, params=params, n_timesteps=n_timesteps, log_folder=log_folder, **flags)


def tune(
    algo: str,
    env: str | Factory,
    *,
    params: Mapping[str, Any] | None = None,
    n_timesteps: float | None = None,
    log_folder: str | os.PathLike[str] = "logs",
    **flags: Any,
) -> "StudyResult":
    """Search for good settings, as `vecmask train -optimize` does. It raises as `train` does.

    :param algo: such as `ppo_mask`
    :param env: as for `train`
    :param params: settings that no trial varies, and under `search` the space, in place of the algorithm's
    :param n_timesteps: of each trial
    :param log_folder: where the study is kept
    :param flags: any other flag of the command, as in `n_trials=20`, `n_jobs=4` or `study_name="taxi"`

    Example::

        search = {"gamma": [0.9, 0.99], "others": "keep"}
        study = vecmask.tune("ppo_mask", "Taxi-v4", params={"search": search}, n_timesteps=512, n_trials=2)
        run = vecmask.train("ppo_mask", "Taxi-v4", params=study.best_params, n_timesteps=2048)
    """
    flags["optimize_hyperparameters"] = True
    return _call(algo, env, params=params, n_timesteps=n_timesteps, log_folder=log_folder, **flags)


def _call(algo: str, env: str | Factory, **flags: Any) -> Any:
    if flags["params"] is None:
        flags["params"] = flags.pop("hyperparams", None)  # The long name of -params.
    if isinstance(env, partial) and not env.args:  # Taken apart, so that the run records the keywords.
        flags = _with_env_defaults(flags, env.keywords)
        env = env.func
    with process_state_kept():
        name, live = name_env(env)
        given = {key: value for key, value in flags.items() if value is not None}
        flags = {"algo": algo, "env": name} | given
        request = read_request(flags, live_env=live, command=_as_typed(flags))
        with claimed(check(request)) as checked:
            ending = launch(checked)
    if isinstance(ending.error, SystemExit):
        raise VecmaskError(f"sys.exit({ending.error.code!r}) was called during the run.") from ending.error
    if ending.error is not None:
        raise ending.error
    if ending.signal:
        raise KeyboardInterrupt(f"stopped by {signal.Signals(ending.signal).name}")
    return ending.result


@dataclass(frozen=True)
class Ending:
    """What there is to return, and the signal or the error that cut the work short."""

    result: Any = None
    signal: int | None = None
    error: BaseException | None = None


def launch(checked: Checked) -> Ending:
    """Carry out a request that has been checked, and show how it goes.

    Preflight's problems are raised. Whatever becomes of the training itself is in the `Ending`.
    """
    request = checked.request
    plan = checked.plan
    if plan.is_finished:
        show_finished(plan)
    else:
        if request.config.verbose or request.dry_run:
            show_plan(plan, request)
        show_remarks(plan)
    if request.dry_run:
        if not plan.is_finished:
            say("Ready to train. Nothing was written.", "green")
        return Ending(checked.as_json())
    if not request.study.runs_jobs:
        return _run_one(request, plan)

    from vecmask.api.sweeps_and_studies import run_study, run_sweep

    os.chdir(request.config.cwd)  # Preflight has run the user's code. From here on, only the jobs do.
    if request.study.is_sweep:
        return run_sweep(checked)
    return run_study(checked)


def _run_one(request: Request, plan: Plan) -> Ending:
    from vecmask.run.run import Run

    if plan.is_finished and plan.resume_from:
        return Ending(Run(plan.resume_from))

    from vecmask.display.run_view import Display, show_outcome
    from vecmask.training import trainer

    display = Display(plan.config, request.progress)
    with display.live, StopSignals(may_exit=request.from_shell) as stop:
        outcome = trainer.train(plan, display, stop=stop)
        display.ended(outcome.progress)
    show_outcome(request, plan, outcome)
    if outcome.error is not None:
        return Ending(error=outcome.error)
    assert outcome.folder is not None
    return Ending(Run(outcome.folder.path), outcome.signal)


def _with_env_defaults(flags: Values, defaults: Values) -> Values:
    """Return the flags with a partial's keywords wherever no others are given, as in a call of it.

    A value of the wrong type is left as it is, for preflight to refuse.
    """
    flags = dict(flags)
    params = _as_dict(flags["params"])
    grid = _as_dict(flags.get("grid"))
    flags["eval_env_kwargs"] = _filled(flags.get("eval_env_kwargs") or None, defaults)
    if isinstance(grid.get("env_kwargs"), list | tuple):
        flags["grid"] = grid | {"env_kwargs": [_filled(kwargs, defaults) for kwargs in grid["env_kwargs"]]}
        return flags
    varied = grid | _as_dict(params.get("search"))
    defaults = {key: value for key, value in defaults.items() if f"env_kwargs.{key}" not in varied}
    if "env_kwargs" in params and not flags.get("env_kwargs"):
        flags["params"] = params | {"env_kwargs": _filled(params["env_kwargs"] or {}, defaults)}
    else:
        flags["env_kwargs"] = _filled(flags.get("env_kwargs") or {}, defaults)
    return flags


def _as_dict(value: Any) -> Values:
    return dict(value) if isinstance(value, Mapping) else {}


def _filled(kwargs: Any, defaults: Values) -> Any:
    if isinstance(kwargs, Mapping):
        return defaults | dict(kwargs)
    return kwargs


def _as_typed(flags: Mapping[str, Any]) -> str:
    """Return the call as its caller might have typed it, for command.txt."""
    texts = {}
    for key, value in flags.items():
        if isinstance(value, os.PathLike):
            texts[key] = os.fspath(value)
        else:
            texts[key] = as_json(value)
    function = "tune" if texts.pop("optimize_hyperparameters", False) else "train"
    arguments = ", ".join(f"{key}={value!r}" for key, value in without_passwords(texts).items())
    return f"vecmask.{function}({arguments})"
