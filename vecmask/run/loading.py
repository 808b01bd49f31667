"""Open a model's file as an `Agent`, with no env, and with no torch if the file has a compiled form.

The model may be a run's, or a bare file from `model.save()` that lies in no run.
"""

import os
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from vecmask.algos.agent import Agent, Unopened
from vecmask.algos.team_agents import agent_with
from vecmask.config.entries import hides_nothing
from vecmask.config.references import as_json
from vecmask.config.run_config import RunConfig
from vecmask.envs.adapting import SpaceAdapter
from vecmask.envs.roster import roster_of
from vecmask.errors import ConfigError, Problem
from vecmask.masks.options import MaskOptions
from vecmask.run.files import read_pickle
from vecmask.run.models import compiled_model_of, required_vec_normalize, vec_normalize_of
from vecmask.run.run import Run, locate_model

LEAVE_OBSERVATIONS_ALONE = ("VecMonitor", "VecCheckNan", "VecVideoRecorder")


def load(
    run_folder: str | os.PathLike[str],
    device: str = "cpu",
    *,
    algo: str | None = None,
    vec_normalize: str | os.PathLike[str] | None = None,
) -> Agent:
    """Open a trained agent, which applies the run's normalisation and frame stacking itself.

    One that ran on the fused learner acts with no torch, which is loaded only when something else is asked.

    :param run_folder: a run, ours or the zoo's, for its final model; the path of another model in it; or any
        file from `model.save()`, ours or stock
    :param device: where torch keeps the policy
    :param algo: the algorithm of a file that is in no run, where the file cannot tell
    :param vec_normalize: for such a file, the statistics that `VecNormalize.save()` wrote

    Example::

        agent = vecmask.load("logs/ppo_mask/Taxi-v4_1")
        obs, info = gym.make("Taxi-v4").reset(seed=0)
        action, state = agent.predict(obs, action_masks=info["action_mask"])
    """
    statistics = None
    if vec_normalize is not None:
        statistics = Path(vec_normalize).absolute()
    run, path = locate_model(Path(run_folder))
    if run is None:
        return _agent_of_bare_file(path, device, algo, statistics)
    if algo not in (None, run.saved_config.algo):
        what = f"{run_folder} is a run of {run.saved_config.algo}."
        raise ConfigError(Problem("--algo", what, "Leave it out.", code="not-as-trained"))
    if statistics is not None:
        what = f"has no effect: {run_folder} is a run, which has its own."
        raise ConfigError(Problem("--vec-normalize", what, "Leave it out.", code="no-effect"))
    return agent_of_run(run, path, device)


def agent_of_run(run: Run, path: Path, device: str = "cpu") -> Agent:
    """Open one of a run's models, with the preprocessing that the run's files describe."""
    config = run.saved_config
    plan = run.record["plan"]
    statistics = required_vec_normalize(path, run.folder, config)
    n_stack = 1 if plan["env_stacks_frames"] else frames_in(config)
    model: Any = _unopened(config, path, device, statistics)
    normalizer = None
    if model is None:
        model, normalizer = _in_torch(config, path, device, statistics)
    agent_spaces = None
    if plan["agents"]:
        agent_spaces = roster_of(*read_pickle(run.folder.agents_file))
    adapter = None
    if plan["adapts_spaces"]:
        adapter = SpaceAdapter(*read_pickle(run.folder.spaces_file))
    agent = agent_with(model, normalizer, n_stack, agent_spaces, adapter)
    agent.mixes = plan["mixes"] and not (config.params.eval_deterministic or config.algorithm.off_policy)
    for member in getattr(agent, "teams", {}).values():
        member.mixes = agent.mixes
    is_an_open_game = bool(plan["agents"]) and hides_nothing(config)
    agent.search_settings = {
        "objective": config.objective,
        "perfect_information": plan["perfect_information"] or is_an_open_game,
        "is_cooperative": plan["is_cooperative"],
        "masks": MaskOptions.of(config),
    }
    agent.raw_shapes = [tuple(shape) for shape in plan["observation_shapes"]]
    return agent


def _agent_of_bare_file(path: Path, device: str, algo: str | None, vec_normalize: Path | None) -> Agent:
    if algo is None and vec_normalize is None and vec_normalize_of(path, path.stem) is None:
        unopened = _unopened(None, path, device, None)
        if unopened is not None and not unopened.compiled.was_normalised:
            return Agent(unopened)
    from vecmask.run.opening import agent_of_bare_file

    return agent_of_bare_file(path, device, algo, vec_normalize)


def _unopened(config: RunConfig | None, path: Path, device: str, statistics: bytes | None) -> Unopened | None:
    """Return the file's compiled form, if it has one for these statistics, and a way to the rest of it."""
    found = compiled_model_of(path, with_statistics=statistics is not None) if device == "cpu" else None
    if found is None:
        return None
    compiled, content = found
    if statistics is None:
        compiled = replace(compiled, normalize=None)
    # The file itself may be replaced or gone by the time that torch is wanted.
    return Unopened(
        compiled, partial(_in_torch, config or RunConfig(compiled.algo), content, device, statistics)
    )


def _in_torch(
    config: RunConfig, file: Path | bytes, device: str, statistics: bytes | None
) -> tuple[Any, Any]:
    from vecmask.run.opening import model_and_normalizer

    return model_and_normalizer(config, file, device, statistics)


def frames_in(config: RunConfig) -> int:
    """Return how many frames the env stack joins. Refuse a wrapper whose effect only an env could show."""
    count = config.params.frame_stack or 1
    may_normalize = not config.normalizes  # An `Agent` normalises once, and then stacks.
    for wrapper in config.params.vec_env_wrapper:
        name = str(as_json(wrapper.target)).rpartition(".")[2]
        is_plain_stack = name == "VecFrameStack" and set(wrapper.kwargs) == {"n_stack"}
        if is_plain_stack and count == 1 and not config.normalizes:
            count = wrapper.kwargs["n_stack"]
            may_normalize = False
        elif may_normalize and wrapper.is_normalizer:
            may_normalize = False
        elif name not in LEAVE_OBSERVATIONS_ALONE:
            what = f"vec_env_wrapper: {wrapper.target} may change observations, and needs a live VecEnv."
            fix = "Play the run with enjoy, or train with an env_wrapper."
            raise needs_a_vec_env(config.where("vec_env_wrapper"), what, fix)
    return count


def needs_a_vec_env(where: str, what: str, fix: str) -> ConfigError:
    return ConfigError(Problem(where, what, fix, code="needs-vec-env"))
