"""All that a model needs in order to act, with no torch. It lies in the model's file, as a cache.

Its member of the zip is named by a hash of the code that makes it, and by the checksums of SB3's members. If
either differs, the model is opened in torch, so nothing here is a stored format.
"""

import hashlib
import pickle
import zipfile
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from typing import Any, Self

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from vecmask.envs.pipeline import ClipActions, Normalize
from vecmask.errors import MaskError
from vecmask.items import ItemTable, shapes_in
from vecmask.kernels.actor import GREEDY
from vecmask.masks.given import checked_dependent_masks, checked_masks
from vecmask.masks.layout import MaskLayout
from vecmask.nested import Obs

_SOURCES = (
    *("algos/compiled_model.py", "algos/learner.py", "algos/fused/*.py", "kernels/*.py"),
    *("boards.py", "items.py", "envs/pipeline.py"),
)


@cache
def _digest_of_the_code() -> str:
    package = Path(__file__).parents[1]
    digest = hashlib.sha256(f"{gym.__version__} {np.__version__}".encode())
    for pattern in _SOURCES:
        for file in sorted(package.glob(pattern)):
            digest.update(file.read_text("utf-8").encode())
    return digest.hexdigest()[:20]


def _member_in(archive: zipfile.ZipFile) -> str:
    checksums = [f"{info.CRC:08x}" for info in archive.infolist() if info.filename in ("data", "policy.pth")]
    return f"vecmask/compiled-{_digest_of_the_code()}{''.join(checksums)}.pkl"


def missing_masks(name: str) -> MaskError:
    """Return the error for a model of this class, compiled or not, that is asked to act with no masks."""
    return MaskError(
        f"this {name} was trained with action masks, and would act illegally without: "
        "pass action_masks. SB3's evaluate_policy does not: use vecmask.evaluate."
    )


@dataclass(frozen=True)
class CompiledModel:
    """It answers an `Agent` as a `ModelPlayer` does.

    :param algo: the name of its algorithm
    :param can_sample: otherwise its actor gives only the likeliest action
    :param table: that of a `SetPolicy`, which takes any number of items
    :param normalize: what the `VecNormalize` of its env did to observations when it was saved
    :param was_normalised: an on-policy model has trained under one, whether or not it has that env still
    """

    name: str
    algo: str
    observation_space: spaces.Space
    action_space: spaces.Space
    actor: Any
    can_sample: bool
    takes_masks: bool
    mask_format: str
    dependent_format: str | None
    table: ItemTable | None
    normalize: Normalize | None
    was_normalised: bool
    _spaces_by_shape: dict[Any, spaces.Space] = field(default_factory=dict)

    def add_to(self, archive: zipfile.ZipFile) -> None:
        with suppress(pickle.PicklingError, AttributeError, TypeError):  # A space of a local class, say.
            archive.writestr(_member_in(archive), pickle.dumps(self))

    @classmethod
    def in_archive(cls, archive: zipfile.ZipFile) -> Self | None:
        """Return None unless it has one, of which this process can import every class."""
        with suppress(KeyError, ImportError, AttributeError):
            return pickle.loads(archive.read(_member_in(archive)))
        return None

    def as_batch(self, obs: Obs) -> tuple[Obs, bool] | None:
        return None if self.table is None else self.table.as_batch(obs)

    def masks_for(self, obs: Obs, masks: Any, env_layout: MaskLayout | None) -> Any:
        if self.table is None:
            return checked_masks(masks, self.action_space, env_layout, self.mask_format)
        shapes = obs.shape[1:] if type(obs) is np.ndarray else tuple(shapes_in(obs).items())
        if shapes not in self._spaces_by_shape:  # Making a space takes longer than a decision.
            self._spaces_by_shape[shapes] = self.table.action_space(shapes_in(obs))
        space = self._spaces_by_shape[shapes]
        return checked_dependent_masks(masks, space, env_layout, self.mask_format, self.dependent_format)

    def actions(
        self, obs: Obs, masks: Any, state: Any, starts: np.ndarray, deterministic: bool
    ) -> tuple[np.ndarray, None]:
        """Return a batch's actions, and no state. A sample's seed comes from NumPy's global generator."""
        seed = GREEDY if deterministic else int(np.random.randint(2**62, dtype=np.int64))
        actions = self.actor(obs, masks, seed)
        if self._clip is not None:
            actions = self._clip.actions(actions)
        return actions, None

    @cached_property
    def _clip(self) -> ClipActions | None:
        if not isinstance(self.action_space, spaces.Box):
            return None
        return ClipActions(self.action_space.low, self.action_space.high)
