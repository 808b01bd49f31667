"""What the probe learnt of an env."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import gymnasium as gym

from vecmask.config.plan import Carryover, InstanceSource
from vecmask.errors import Problem
from vecmask.masks.layout import MaskLayout
from vecmask.masks.options import JOINT_FORMATS
from vecmask.nested import parts
from vecmask.preflight.imports import ImportFacts


class Ending(NamedTuple):
    """The end of an episode.

    :param info: the env's own keys, each with its number, or else with what it holds, in words
    """

    info: dict[str, float | str]
    terminated: bool
    length: int = 0


@dataclass
class EnvFacts:
    """The spaces are those that a policy sees.

    :param observation: a real one, or None if the env gave no sound one
    :param mask: the source's label, or "none"
    :param was_ambiguous: only playing has shown the mask's format
    :param mask_fault: why a mask that the env publishes cannot be used, and the fix
    :param episode_steps: the time limit, or else the longest episode that the probe saw
    :param own_process: why each env needs a process to itself
    :param waits: why a process for each env would pay
    :param uneven: how a few steps take much of the time, if they do
    :param has_final_masks: the source can give the mask of a truncated episode's last observation
    :param frames_are_stacked: the env has applied `frame_stack` itself
    :param agents: for a PettingZoo env, the arguments of its `AgentSpaces`
    :param own_spaces: where a space is adapted, the arguments of the `SpaceAdapter`
    :param takes_env_wrappers: it is a single Gymnasium env
    :param other_api: PettingZoo's API, if a factory has turned out to make such an env
    :param endings: those of the episodes that the probe played at random
    :param ignores_seed: two resets with one seed went different ways
    :param shares_draws: a step draws from a generator that all the envs of a process share
    :param is_cooperative: in a turn-based game, whether all the players earn the same; None if unknown
    :param lives_alone: why no second env can be open, even in another process
    :param episode_seconds: about how long an episode takes the slowest player that was tried
    :param unstable: the names in a fingerprint that say nothing, since they change by themselves
    """

    observation_space: gym.Space
    action_space: gym.Space
    observation: Any = None
    mask: str = "none"
    mask_format: str = "auto"
    was_ambiguous: bool = False
    mask_fault: tuple[str, str] | None = None
    episode_steps: int | None = None
    has_time_limit: bool = False
    has_compute_reward: bool = False
    own_process: str = ""
    waits: str = ""
    uneven: str = ""
    has_final_masks: bool = True
    frames_are_stacked: bool = False
    obeys_reset_mask: bool = False
    agents: tuple[Any, ...] | None = None
    own_spaces: tuple[Any, ...] | None = None
    takes_env_wrappers: bool = True
    other_api: str = ""
    endings: list[Ending] = field(default_factory=list)
    ignores_seed: bool = False
    instance_source: InstanceSource = InstanceSource.SEED
    carryover: Carryover = field(default_factory=Carryover)
    shares_draws: bool = False
    is_cooperative: bool | None = None
    lives_alone: str = ""
    episode_seconds: float = math.inf
    imports: ImportFacts = field(default_factory=ImportFacts)
    unstable: set[str] = field(default_factory=set)
    writable_files: dict[str, str] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)
    warnings: list[Problem] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def has_dependent_masks(self) -> bool:
        return self.mask.startswith("next:") or (self.mask != "none" and self.mask_format in JOINT_FORMATS)

    @property
    def masks_are_asked_for(self) -> bool:
        return self.has_dependent_masks and (
            self.mask.startswith("next:") or not MaskLayout(self.action_space).has_table
        )

    @property
    def observation_parts(self) -> dict[str | None, gym.Space]:
        """The parts of a Dict by their keys. Any other space is one part, under None."""
        space = self.observation_space
        return parts(space) if isinstance(space, gym.spaces.Dict) else {None: space}
