"""Read one env's mask, step after step, from a source and in a format that have been settled."""

from collections.abc import Mapping
from typing import Any

import gymnasium as gym

from vecmask.errors import MaskError
from vecmask.masks.decode import DECODERS
from vecmask.masks.layout import MaskLayout
from vecmask.masks.options import MaskOptions
from vecmask.masks.sources import connect


class EmptyMask(Exception):
    """A mask allows no action, or no value of one dimension."""


class MaskDecoder:
    """Decodes masks and applies `on_empty_mask`, as far as that can be done without the env."""

    def __init__(self, layout: MaskLayout, options: MaskOptions) -> None:
        self.layout = layout
        self.options = options
        self._decode = DECODERS[options.format]
        self._one_dimension = len(layout.sizes) == 1

    def decode(self, value: Any) -> bytes:
        """Flags with a legal action among them. Raises InvalidMask or EmptyMask."""
        flags = self._decode(value, self.layout)
        if self._one_dimension and 1 in flags:
            return flags
        empty = self.layout.empty_dimensions(flags)
        if not empty:
            return flags
        if self.options.on_empty != "allow_all":
            raise EmptyMask(self._explain(empty))
        opened = bytearray(flags)
        for low, high in (self.layout.spans[dim] for dim in empty):
            opened[low:high] = b"\1" * (high - low)
        return bytes(opened)

    def _explain(self, empty: list[int]) -> str:
        what = "is all false" if self._one_dimension else f"is all false in dimension {empty[0]}"
        if self.options.on_empty == "end_episode":
            fix = "An episode cannot end before its first step: fix reset(), or set on_empty_mask: allow_all."
        else:
            fix = "End the episode in the env, or set on_empty_mask to end_episode or allow_all."
        return f"{what}; expected at least one legal action in a live episode. {fix}"


class MaskReader(MaskDecoder):
    def __init__(self, env: gym.Env, options: MaskOptions) -> None:
        super().__init__(MaskLayout(env.action_space), options)
        self.fetch = connect(env, options)

    def read(self, obs: Any, info: Mapping[str, Any]) -> bytes:
        return self.decode(self.fetch(obs, info))

    def read_final(self, obs: Any, info: Mapping[str, Any]) -> bytes | None:
        """The mask of an episode's last observation, which may be empty. None if the env has none to give."""
        try:
            return self._decode(self.fetch(obs, info), self.layout)
        except Exception:
            # No action follows, so a correct env need not answer: its mask may look past the end of its data.
            return None


def mask_error(fault: Exception, label: str, env_index: int, step: int, episode_step: int) -> MaskError:
    """Give a fault its place. `step` counts all of the env's steps, `episode_step` those since its reset."""
    if episode_step == 0:
        when = f"step {step} (at reset)"
    else:
        when = f"step {step}" if episode_step == step else f"step {step} (step {episode_step} of its episode)"
    return MaskError(f"env {env_index}, {when}: the mask {label} {fault}".strip(), env_index, step)
