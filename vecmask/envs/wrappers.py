"""Look through an env's stack of wrappers, and add to it."""

from collections.abc import Iterator
from typing import Any

import gymnasium as gym

from vecmask.envs.info_keys import FINAL_FRAME


def layers(env: Any) -> Iterator[Any]:
    """The wrappers of an env or a vector env from the outside in, and then the env."""
    yield env
    while isinstance(env, gym.Wrapper | gym.vector.VectorWrapper):
        env = env.env
        yield env


def owner_of(env: Any, name: str) -> Any:
    """The outermost layer that has the attribute, or None. A property is found without being run."""
    return next((layer for layer in layers(env) if hasattr(type(layer), name) or hasattr(layer, name)), None)


def changes_actions(env: gym.Env) -> bool:
    """Whether a wrapper changes the action space."""
    return any(getattr(layer, "action_space", env.action_space) != env.action_space for layer in layers(env))


def class_path(cls: type) -> str:
    # multiprocessing imports the user's script under another name.
    return f"{cls.__module__.replace('__mp_main__', '__main__')}.{cls.__qualname__}"


class RecordFinalFrame(gym.Wrapper):
    """Puts an episode's last picture in its info, before the automatic reset wipes it out."""

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        if terminated or truncated:
            info = {**info, FINAL_FRAME: self.env.render()}
        return obs, reward, terminated, truncated, info
