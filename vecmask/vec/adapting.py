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


class VecAdaptedForModel(VecMapObservation):
    """The layer that a model adds by itself, and so must make up for in `predict`."""

    def __init__(self, venv: VecEnv, adapter: SpaceAdapter) -> None:
        super().__init__(venv, adapter.observation_space, Adapt(adapter), adapter.action_space)
        self.space_adapter = adapter


def adapted_for_model(venv: VecEnv) -> VecEnv:
    """`venv` itself, unless SB3 would refuse its spaces or ignore their `start`."""
    adapter = SpaceAdapter(venv.observation_space, venv.action_space, keeps_boxes=True)
    return VecAdaptedForModel(venv, adapter) if any(adapter.notes()) else venv
