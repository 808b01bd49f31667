"""`vecmask.train` and `vecmask.tune`."""

import os
import signal
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, overload

from vecmask.api.checking import check
from vecmask.api.claims import claimed
from vecmask.api.host import as_a_guest
from vecmask.api.launching import launch
from vecmask.config.references import Factory, Values, as_json
from vecmask.config.request import read_request
from vecmask.envs.live import name_env
from vecmask.errors import VecmaskError
from vecmask.redaction import without_passwords

if TYPE_CHECKING:
    from vecmask.api.runs import Run
    from vecmask.api.studies import StudyResult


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
    if isinstance(env, partial) and not env.args:
        flags, env = _with_env_defaults(flags, env.keywords), env.func  # So that the run records them.
    with as_a_guest():
        name, live = name_env(env)
        flags = {"algo": algo, "env": name} | {key: one for key, one in flags.items() if one is not None}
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


def _with_env_defaults(flags: Values, defaults: Values) -> Values:
    """As in a call of the partial, its keywords hold wherever no others are given."""

    def given(value: Any) -> Values:
        return dict(value) if isinstance(value, Mapping) else {}

    def filled(kwargs: Any) -> Any:
        return defaults | dict(kwargs) if isinstance(kwargs, Mapping) else kwargs

    params, grid = given(flags["params"]), given(flags.get("grid"))
    flags = flags | {"eval_env_kwargs": filled(flags.get("eval_env_kwargs") or None)}
    if isinstance(grid.get("env_kwargs"), list | tuple):
        return flags | {"grid": grid | {"env_kwargs": [filled(one) for one in grid["env_kwargs"]]}}
    varied = grid | given(params.get("search"))
    defaults = {key: value for key, value in defaults.items() if f"env_kwargs.{key}" not in varied}
    if "env_kwargs" in params and not flags.get("env_kwargs"):
        return flags | {"params": params | {"env_kwargs": filled(params["env_kwargs"] or {})}}
    return flags | {"env_kwargs": filled(flags.get("env_kwargs") or {})}


def _as_typed(flags: Mapping[str, Any]) -> str:
    texts = {
        key: os.fspath(one) if isinstance(one, os.PathLike) else as_json(one) for key, one in flags.items()
    }
    function = "tune" if texts.pop("optimize_hyperparameters", False) else "train"
    arguments = ", ".join(f"{key}={value!r}" for key, value in without_passwords(texts).items())
    return f"vecmask.{function}({arguments})"
