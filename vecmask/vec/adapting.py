"""Give SB3 the spaces of a `SpaceAdapter`."""

from stable_baselines3.common.vec_env import VecEnv

from vecmask.envs.adapting import SpaceAdapter
from vecmask.envs.preprocessing import Adapt
from vecmask.vec.keys import VecMapObservation


def adapting_spaces(venv: VecEnv, keeps_boxes: bool = False) -> VecEnv:
    """`venv` itself, unless a space needs adapting."""
    adapter = SpaceAdapter(venv.observation_space, venv.action_space, keeps_boxes)
    if not any(adapter.notes()):
        return venv
    return VecMapObservation(venv, adapter.observation_space, Adapt(adapter), adapter.action_space)
