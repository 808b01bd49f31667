"""Open a run's model as an `Agent`, with no env."""

import pickle
from pathlib import Path

from vecmask.algos.agent import Agent
from vecmask.algos.build import load_to_act
from vecmask.config.references import as_json
from vecmask.config.run_config import RunConfig
from vecmask.envs.pettingzoo.spaces import AgentSpaces
from vecmask.errors import ConfigError, Problem
from vecmask.runs.models import required_vec_normalize
from vecmask.runs.record import AGENTS_FILE
from vecmask.runs.saved import SavedRun

_LEAVE_OBSERVATIONS_ALONE = ("VecMonitor", "VecCheckNan", "VecVideoRecorder")


def load(run_folder: str | Path, device: str = "cpu") -> Agent:
    """The final model of a run, ours or the zoo's. For another of its models, give that file's path."""
    run, path = SavedRun.at(Path(run_folder))
    statistics, agents = required_vec_normalize(path, run.folder, run.config), run.folder.params / AGENTS_FILE
    n_stack = 1 if run.recorded_plan.get("env_stacks_frames") else frames_in(run.config)
    return Agent(
        load_to_act(run.config, path, device),
        pickle.loads(statistics) if statistics else None,
        n_stack,
        AgentSpaces(*pickle.loads(agents.read_bytes())) if agents.exists() else None,
    )


def frames_in(config: RunConfig) -> int:
    """How many frames the env stack joins. Refuses a wrapper whose effect only an env could show."""
    count = config.get("frame_stack", 1)
    for wrapper in config.get("vec_env_wrapper", ()):
        name = str(as_json(wrapper.target)).rpartition(".")[2]
        if (
            name == "VecFrameStack"
            and set(wrapper.kwargs) == {"n_stack"}
            and count == 1
            and not config.get("normalize")
        ):
            count = wrapper.kwargs["n_stack"]
        elif name not in _LEAVE_OBSERVATIONS_ALONE:
            what = (
                f"vec_env_wrapper: {wrapper.target} may change observations, "
                "and cannot be applied without a VecEnv."
            )
            fix = "Play the run with enjoy, or train with an env_wrapper."
            raise ConfigError(Problem(config.where("vec_env_wrapper"), what, fix))
    return count
