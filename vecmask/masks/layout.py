"""How the flags of a mask line up with an action space. The layout is sb3-contrib's."""

from itertools import accumulate, pairwise

import numpy as np
from gymnasium import spaces

MASKABLE_SPACES = (spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
ARRAY_SPACES = (spaces.Box, *MASKABLE_SPACES)


class MaskLayout:
    """One run of flags for each dimension of the action, end to end.

    That makes `n` flags for Discrete, `sum(nvec)` for MultiDiscrete and `2n` for MultiBinary.
    """

    def __init__(self, space: spaces.Space) -> None:
        self.space = space
        if isinstance(space, spaces.Discrete):
            self.sizes, self.starts = [int(space.n)], [int(space.start)]
        elif isinstance(space, spaces.MultiDiscrete):
            self.sizes, self.starts = space.nvec.ravel().tolist(), space.start.ravel().tolist()
        elif isinstance(space, spaces.MultiBinary):
            bits = int(np.prod(space.shape))
            self.sizes, self.starts = [2] * bits, [0] * bits
        else:
            raise TypeError(f"{space} has no mask layout")
        self.width: int = sum(self.sizes)
        self.spans: list[tuple[int, int]] = list(pairwise(accumulate(self.sizes, initial=0)))

    def empty_dimensions(self, flags: bytes) -> list[int]:
        """The dimensions for which a mask, one byte a flag, allows no value."""
        return [dim for dim, (low, high) in enumerate(self.spans) if flags.find(1, low, high) < 0]

    def allows(self, masks: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """For each row of `masks`, whether that row's action is legal."""
        values = np.asarray(actions).reshape(len(masks), -1).astype(np.intp) - self.starts
        in_range = (values >= 0) & (values < self.sizes)
        columns = values * in_range + [low for low, _ in self.spans]
        return (masks[np.arange(len(masks))[:, None], columns] & in_range).all(axis=1)

    def sample(self, mask: np.ndarray, rng: np.random.Generator) -> np.ndarray | np.integer:
        """A legal action, drawn evenly."""
        legal = (mask[low:high].nonzero()[0] for low, high in self.spans)
        values = [choices[rng.integers(len(choices))] for choices in legal]
        return np.add(values, self.starts).astype(self.space.dtype).reshape(self.space.shape or ())[()]
