"""What preflight finds: the facts that the probe learns of an env, and the report that the stages fill in."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple, TypeVar

import gymnasium as gym

from vecmask.backends.contract import StepBatch
from vecmask.config.fingerprints import Place
from vecmask.config.plan import Carryover, InstanceSource, Plan
from vecmask.config.references import as_json
from vecmask.config.run_config import RunConfig
from vecmask.envs.infos import FINAL_FRAME, GAME_RESULT, NO_TRANSITION, as_number
from vecmask.envs.live import ModuleState
from vecmask.errors import ConfigError, Problem
from vecmask.masks.layout import MaskLayout
from vecmask.masks.options import MaskOptions
from vecmask.nested import parts

T = TypeVar("T")

Repair = tuple[RunConfig, Problem] | None
"""What a repair returns: the new config and what to tell the user, or None if nothing was wrong."""

_KEYS_THAT_WE_ADD = ("episode", FINAL_FRAME, GAME_RESULT, NO_TRANSITION)


class Ending(NamedTuple):
    """The end of an episode.

    :param info: the env's own keys, each with its number, or else with what it holds, in words
    """

    info: dict[str, float | str]
    terminated: bool
    length: int = 0
    reward: float = 0.0


def endings_in(batch: StepBatch) -> Iterator[Ending]:
    """Yield the ends of episodes in one step.

    As in an evaluation, a lost life is no end, and the first agent's info stands for a parallel env's.
    """
    for slot in batch.final_obs:
        info = batch.infos[slot]
        if "episode" in info:
            keys = [key for key in info if isinstance(key, str) and key not in _KEYS_THAT_WE_ADD]
            values = {key: _number_or_description(info[key]) for key in keys}
            episode = info["episode"]
            yield Ending(values, bool(batch.terminated[slot]), int(episode["l"]), float(episode["r"]))


def _number_or_description(value: object) -> float | str:
    number = as_number(value)
    # None and NaN are how an env says that this episode has no such number.
    if not math.isnan(number) or value is None or str(value) == "nan":
        return number
    shape = getattr(value, "shape", ())
    if shape:
        return f"an array of shape {tuple(shape)}"
    return f"a {type(value).__name__}"


@dataclass
class ImportFacts:
    """How the user's modules, as this process has them, differ from a new import.

    :param state: the values that the caller has set, for the workers
    :param volatile: the names of the values that are new at each import, such as a time or a free port
    :param draws: whether one of those is no time, and so may be a part of the env's instances
    :param caches: the names of the dicts that are empty at import, and that the env's own code fills
    :param unsendable: for each value that the caller has set and pickle cannot take, the reason
    """

    state: ModuleState | None = None
    volatile: set[str] = field(default_factory=set)
    draws: bool = False
    caches: set[str] = field(default_factory=set)
    unsendable: dict[Place, str] = field(default_factory=dict)


@dataclass
class WholeEpisodes:
    """What groups need to know of the training env. An evaluation's may have other arguments.

    :param are_short: a few episodes of random play were short enough for groups to be the default
    :param endless_after: the steps after which an episode was given up, or 0
    :param has_shaped_rewards: the rewards that the learner gets do not add up to the env's own
    :param draws_as_it_is_made: an env that is made under another seed plays one seed differently
    """

    endings: list[Ending] = field(default_factory=list)
    are_short: bool = False
    endless_after: int = 0
    has_shaped_rewards: bool = False
    instance_source: InstanceSource = InstanceSource.SEED
    ignores_seed: bool = False
    draws_as_it_is_made: bool = False


@dataclass
class EnvFacts:
    """What the probe has learnt of an env. The spaces are those that a policy sees."""

    # What kind of env it is
    observation_space: gym.Space
    action_space: gym.Space
    observation: Any = None
    """A real one, or None if the env gave no sound one."""
    own_spaces: tuple[Any, ...] | None = None
    """The arguments of the `SpaceAdapter`, where a space is adapted."""
    agents: tuple[Any, ...] | None = None
    """The arguments of a PettingZoo env's `roster_of`."""
    slots_per_env: int = 1
    """The agents of one env that share the policy."""
    is_cooperative: bool | None = None
    """Whether all the players of a game earn the same. None if that is unknown."""
    rivals: list[tuple[Any, Any]] = field(default_factory=list)
    """The pairs of a parallel env's agents whose rewards oppose each other."""
    unlike_agents: Problem | None = None
    """Why one policy cannot play all the agents. Nothing but `agents` is then known."""
    says_it_is_open: bool = False
    """Whether a game's own type says that it hides nothing."""
    seems_open: bool = False
    """Whether it says so, or else has shown neither chance nor a hidden move."""
    positions: list[tuple[Any, Any]] = field(default_factory=list)
    """Some observations with their masks, for a policy that `reads_positions`."""
    other_api: str = ""
    """PettingZoo's API, if a factory has turned out to make such an env."""
    takes_env_wrappers: bool = True
    """Whether it is a single Gymnasium env."""
    frames_are_stacked: bool = False
    """Whether the env has applied `frame_stack` itself."""
    obeys_reset_mask: bool = False
    has_compute_reward: bool = False

    # Its mask
    mask: str = "none"
    """The source's label, or "none"."""
    mask_format: str = "auto"
    was_ambiguous: bool = False
    """Whether only playing has shown the mask's format."""
    mask_fault: Problem | None = None
    """Why a mask that the env publishes cannot be used. It matters only to an algorithm that uses masks."""
    has_final_masks: bool = True
    """Whether the source can give the mask of a truncated episode's last observation."""

    # Its episodes
    has_time_limit: bool = False
    episode_steps: int | None = None
    """The time limit, or else the longest episode that the probe saw."""
    episode_seconds: float = math.inf
    """About how long an episode takes the slowest player that was tried."""
    endings: list[Ending] = field(default_factory=list)
    """The ends of the episodes that the probe played at random."""
    whole_episodes: WholeEpisodes | None = None
    """None unless the env has been tried for groups."""

    # What decides an instance
    ignores_seed: bool = False
    """Whether two resets with one seed went different ways."""
    ignores_options: bool = False
    """Whether the options of the test instances that were tried on it changed nothing."""
    instance_source: InstanceSource = InstanceSource.SEED
    carryover: Carryover = field(default_factory=Carryover)
    shares_draws: bool = False
    """Whether a step draws from a generator that all the envs of a process share."""

    # Where it can run. Each of these is a reason, in words, or is empty.
    own_process: str = ""
    """Why each env needs a process to itself."""
    waits: str = ""
    """Why a process for each env would pay."""
    uneven: str = ""
    """How a few steps take much of the time."""
    lives_alone: str = ""
    """Why no second env can be open, even in another process."""

    # Its code and its files
    imports: ImportFacts = field(default_factory=ImportFacts)
    unstable: set[str] = field(default_factory=set)
    """The names in a fingerprint that say nothing, since they change by themselves."""
    writable_files: dict[str, str] = field(default_factory=dict)

    # What to tell the user
    problems: list[Problem] = field(default_factory=list)
    warnings: list[Problem] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def has_faults(self) -> bool:
        return bool(self.problems or self.mask_fault or self.unlike_agents)

    @property
    def has_dependent_masks(self) -> bool:
        return MaskOptions(self.mask, self.mask_format).is_dependent

    @property
    def masks_are_asked_for(self) -> bool:
        if not self.has_dependent_masks:
            return False  # Its actions may have no layout.
        return MaskOptions(self.mask, self.mask_format).is_asked(MaskLayout(self.action_space))

    @property
    def observation_parts(self) -> dict[str | None, gym.Space]:
        """The parts of a Dict by their keys. Any other space is one part, under None."""
        if isinstance(self.observation_space, gym.spaces.Dict):
            return parts(self.observation_space)
        return {None: self.observation_space}


def times_given(name: str, facts: EnvFacts) -> int:
    """Return how many of the probe's episodes have ended with a number under this name."""
    values = [ending.info.get(name) for ending in facts.endings]
    return len([value for value in values if isinstance(value, float) and not math.isnan(value)])


@dataclass
class Report:
    """Preflight's problems, repairs and warnings, and the Plan if there was no problem.

    :param config: as the stages so far have left it
    :param looked_up: the config with its entry's settings, before any repair that depends on the env
    :param facts: what the probe saw, which trials and seeds on the same env need not find out again
    """

    config: RunConfig
    problems: list[Problem] = field(default_factory=list)
    repairs: list[Problem] = field(default_factory=list)
    warnings: list[Problem] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    plan: Plan | None = None
    looked_up: RunConfig | None = None
    facts: EnvFacts | None = None
    env_is_checked: bool = False

    def apply(self, rules: Iterable[Callable[..., Iterable[Problem]]], *facts: object) -> list[Problem]:
        """Return what the rules find. Each is called with the config and `facts`."""
        return [problem for rule in rules for problem in rule(self.config, *facts)]

    def withdraw(self, remarks: list[Problem]) -> None:
        """Take back problems and warnings that a later stage has made untrue."""
        self.problems = [problem for problem in self.problems if problem not in remarks]
        self.warnings = [warning for warning in self.warnings if warning not in remarks]

    def repair(self, repairs: Iterable[Callable[..., Repair]], *facts: object) -> None:
        """Make the repairs one after the other, each on the config that the last has left."""
        for repair in repairs:
            repaired = repair(self.config, *facts)
            if repaired is not None:
                self.config, remark = repaired
                self.repairs.append(remark)

    def attempt(self, stage: Callable[..., T], *args: object) -> T | None:
        """Return the stage's result. If it raises problems, add them to the report and return None."""
        try:
            return stage(*args)
        except ConfigError as error:
            self.problems += error.problems
            return None

    def as_json(self) -> dict[str, Any]:
        return {
            "ok": not self.problems,
            "problems": [asdict(problem) for problem in self.problems],
            "repairs": [asdict(repair) for repair in self.repairs],
            "warnings": [asdict(warning) for warning in self.warnings],
            "plan": self.plan.as_json() if self.plan else None,
            "hyperparams": as_json(self.config.hyperparams),
        }
