"""The step contract. Every kind of env is stepped through a `Backend`, and gives a `StepBatch`."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, Self, TypeAlias

import gymnasium as gym
import numpy as np

from vecmask.backends.cluster import Cluster
from vecmask.config.plan import EnvSource
from vecmask.config.references import Factory
from vecmask.config.run_config import RunConfig
from vecmask.envs import registry
from vecmask.envs.monitor import monitor_file
from vecmask.envs.players import at_random
from vecmask.envs.recipe import EnvRecipe
from vecmask.envs.wrappers import Missing, cpu_seconds, get_attr
from vecmask.errors import ConfigError, Problem, WorkerError
from vecmask.masks.discovery import Finding, agree
from vecmask.masks.forms import NextMasks
from vecmask.masks.options import MaskOptions
from vecmask.nested import Obs
from vecmask.seeds import Stream, generator_for

if TYPE_CHECKING:
    from vecmask.backends.rollouts import Rollout

Info: TypeAlias = dict[str, Any]
Actions: TypeAlias = np.ndarray | Sequence[Any]
EnvFns: TypeAlias = Sequence[Callable[[], gym.Env]]
Spaces: TypeAlias = tuple[gym.Space, gym.Space]
"""An observation space and an action space."""
Seeds: TypeAlias = Sequence[int | None] | None
Options: TypeAlias = Sequence[Info | None] | None

# What a WorkerError's `doing` can be, among others.
STEPPING = "step()"
RESETTING = "reset()"
READING_MASK = "its mask"

MAX_FORMAT_STEPS = 100
"""How long the envs are played to tell flags from a list of legal actions."""


class StepBatch(NamedTuple):
    """One step, with a row for every slot: an env, or one agent of an env. The caller owns all of it.

    An env is reset in the step that ends its episode, so `obs` and `masks` are what to act on next.

    :param masks: bool `(slots, flags)`, or `(slots, *nvec)` for tables, with a legal action in each row.
        None if the envs have no mask.
    :param valid: false where no action was taken, so that the row is no transition and its reward is 0: an
        absent agent, a rebuilt worker's env, an env that was left out. After a reset, true for the slots that
        have just started.
    :param final_obs: by slot, the last observation of each episode that is terminated or truncated
    :param final_masks: by slot, that observation's mask, at a truncation and if the env gives one
    :param infos: the envs' own, with "episode" where a monitor has counted one
    :param reset_infos: by slot, the info that came with a new episode's first observation
    """

    obs: Obs
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    masks: np.ndarray | None
    valid: np.ndarray
    final_obs: dict[int, Obs]
    final_masks: dict[int, np.ndarray]
    infos: list[Info]
    reset_infos: dict[int, Info]


class RolloutActor(Protocol):
    """Picks actions beside the envs. Each worker gets a copy, so it should load no torch."""

    def begin(self, slots: range, envs: Sequence[Any]) -> None:
        """Act for these slots alone. `envs` has the env of each, where it is in this process."""

    def rest(self, slots: Iterable[int]) -> None:
        """Note that these slots have played their last episode. What is picked for them is ignored."""

    def act(
        self, step: int, obs: Obs, masks: np.ndarray | None, starts: np.ndarray | None
    ) -> tuple[Any, Any]:
        """Return the actions to report, and the same as the envs take them.

        The next step may rewrite `obs` and `masks`, so an actor copies what it keeps or hands on.

        :param starts: where an episode has begun since the last call; None if nowhere
        """


@dataclass(frozen=True)
class BackendConfig:
    """What a run asks of its backend.

    :param seed: env i is made with `seed + i`
    :param makes_envs_alike: each is made with `seed`, so that its number changes no instance
    :param monitor_dir: a folder for `<i>.monitor.csv`
    :param frame_stack: for a library that stacks Atari's frames itself
    """

    recipe: EnvRecipe
    n_envs: int
    seed: int
    masks: MaskOptions
    monitor_dir: Path | None = None
    frame_stack: int | None = None
    n_workers: int = 1
    step_timeout: float | None = None
    max_restarts: int = 0
    cluster: Cluster = field(default_factory=Cluster)
    makes_envs_alike: bool = False

    def env_fns(self) -> EnvFns:
        """Return a function for each env, which makes it with its own rank, seed and monitor file."""
        env_fns = []
        for index in range(self.n_envs):
            seed = self.seed if self.makes_envs_alike else self.seed + index
            file = monitor_file(self.monitor_dir, index)
            env_fns.append(partial(self.recipe.at_rank(index).make, seed, file))
        return env_fns


class MaskWarning(UserWarning):
    """Discovery has taken a mask although something speaks against it, or `predict` was given none."""


class Backend(ABC):
    """Steps `num_envs` envs. The spaces are those of one slot, and an env has `slots_per_env` in a row.

    `env_ids` picks some of the envs, and stands for all of them if it is None.
    """

    slots_per_env = 1

    has_workers = False
    """Whether its envs live in other processes, where `rollouts` lets them run ahead."""

    seeds_each_env = True
    """False if a reset takes one seed, and one set of options, for the whole batch."""

    takes_queues = False
    """Whether `queue_resets` can seed each of an env's coming episodes."""

    counts_episodes = False
    """Whether it does a monitor's work itself, with no wrapper on the envs to show for it."""

    has_invalid_rows = False
    """Whether a step of all the envs can give rows that are not valid."""

    has_final_masks = True
    """False if the source is known to have no mask for the last observation of a truncated episode."""

    obeys_reset_mask = False
    """What `calibrate` found out about a Gymnasium vector env."""

    notes: Sequence[str] = ()
    """What the Plan should say about how it presents the envs."""

    restarts: Sequence[WorkerError] = ()
    """The failure behind each worker restart so far."""

    def __init__(
        self, num_envs: int, observation_space: gym.Space, action_space: gym.Space, masks: MaskOptions
    ) -> None:
        self.num_envs = num_envs
        self.num_slots = num_envs * self.slots_per_env
        self.observation_space = observation_space
        self.action_space = action_space
        self.masks_are_settled = masks.origin == "none"
        self.format_steps = 0
        """How many steps it has taken to tell the masks' format."""
        self._all_false = np.zeros(self.num_slots, bool)
        self._all_true = np.ones(self.num_slots, bool)
        self._rng = generator_for(Stream.RANDOM_PLAY, 0)
        self.use_masks(masks)

    @property
    def envs_by_process(self) -> Sequence[range]:
        """The envs that share a process, and so its global generators."""
        return [range(self.num_envs)]

    @classmethod
    def from_config(cls, config: BackendConfig) -> Self:
        """Make the backend for a run. Each that has a row in the table implements this."""
        raise NotImplementedError

    @classmethod
    def find_env(cls, name: str, gym_packages: Sequence[str], factory: Factory | None = None) -> EnvSource:
        """Return what `--env` means on this backend."""
        source = registry.find_env(name, gym_packages, factory)
        if source.is_vectorised:
            what = f"{name} is a whole batch of envs, and this backend steps single ones."
            fix = f"Use --vec-env {source.api}."
            raise ConfigError(Problem("--vec-env", what, fix, code="wrong-backend"))
        return source

    # Stepping

    def reset(
        self, seeds: Seeds = None, options: Options = None, env_ids: np.ndarray | None = None
    ) -> StepBatch:
        """Start new episodes, with a seed and options for each env that is picked.

        The first reset takes in all the envs. It also settles the mask, since one in an info shows no sooner.
        """
        batch = self._reset(seeds, options, env_ids)
        if not self.masks_are_settled:
            needs_another_reset = self._settle_masks(batch)
            if needs_another_reset:
                batch = self._reset(seeds, options, env_ids)
        return batch._replace(masks=self.masks())

    @abstractmethod
    def _reset(self, seeds: Seeds, options: Options, env_ids: np.ndarray | None) -> StepBatch: ...

    def queue_resets(self, queues: Sequence[Sequence[Info]], seeds_all_draws: bool = True) -> None:  # noqa: B027
        """Give each env the arguments of `reset` for its coming episodes, for automatic resets too.

        After its last one an env stands still: its rows repeat, with no reward. A call with no queues ends
        that. It does nothing unless the backend `takes_queues`.

        :param seeds_all_draws: each seed also goes to every generator that the env may draw from, and the
            reset's info gets the `START`. An env that heeds its seed is quicker without.
        """

    @abstractmethod
    def send(self, actions: Actions, env_ids: np.ndarray | None = None) -> None:
        """Start a step, with an action for each slot of the envs that are picked."""

    @abstractmethod
    def recv(self) -> StepBatch:
        """Wait for that step. An env's failure is a WorkerError, and a bad mask a MaskError."""

    def rollouts(self, actor: RolloutActor, n_steps: int, keeps_infos: bool = True) -> Generator["Rollout"]:
        """Yield the steps, several at a time, as workers take `n_steps` with the actor, each at its own pace.

        They are those of `send` and `recv`, and a failure is raised at its step. A `call` in between waits
        until the workers are through. If this is closed early, the envs need a reset.

        :param keeps_infos: without it, infos may be empty but at an episode's end
        """
        raise NotImplementedError

    @abstractmethod
    def close(self) -> None: ...

    def _blank_flags(self, env_ids: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return `terminated`, `truncated` and `valid`, for a step of these envs in which no episode ends."""
        if env_ids is None:
            valid = self._all_true.copy()
        else:
            valid = np.isin(np.arange(self.num_slots) // self.slots_per_env, env_ids)
        return self._all_false.copy(), self._all_false.copy(), valid

    def step_randomly(self, masks: np.ndarray | None) -> StepBatch:
        """Step all the envs once, with `random_actions`."""
        self.send(self.random_actions(masks))
        return self.recv()

    def random_actions(self, masks: np.ndarray | None, rng: np.random.Generator | None = None) -> Actions:
        """Return an action for each slot, drawn evenly from the legal ones."""
        move = at_random(self.action_space, rng or self._rng)
        rows: Any = [None] * self.num_slots
        if masks is not None:
            rows = self.next_masks() or masks
        actions = [move(None, mask) for mask in rows]
        if self.action_space.shape is None:  # In a list, NumPy would take tuples for rows.
            return np.fromiter(actions, object)
        return actions

    # Masks

    def use_masks(self, options: MaskOptions) -> None:
        """From now on, read masks by these options."""
        self.mask_options = options

    @abstractmethod
    def mask_findings(self) -> list[Finding]:
        """Return what discovery has found for each env or agent since the first reset."""

    @abstractmethod
    def masks(self) -> np.ndarray | None:
        """Return a copy of the newest batch's masks, brought up to date if a call has changed the envs."""

    def next_masks(self) -> NextMasks | None:
        """Return the way to ask the envs for masks, if a batch's hold for the first dimension alone."""
        return None

    def _settle_masks(self, batch: StepBatch) -> bool:
        """Fix the source and the format for good. Returns whether that leaves the envs in need of a reset."""
        first_findings = self.mask_findings()
        finding = agree(first_findings)
        while finding.is_ambiguous:
            if batch.masks is None or self.format_steps == MAX_FORMAT_STEPS:
                raise finding.ambiguity().at(0, 0, 0)
            batch = self.step_randomly(batch.masks)
            self.format_steps += 1
            finding = agree(self.mask_findings())
        options = self.mask_options.settled(self.mask_options.source, min(finding.formats, default="flags"))
        if options.origin == "auto":
            for warning in finding.warnings:
                warnings.warn(warning, MaskWarning, stacklevel=4)
        if options.origin == "auto" or finding.label == "none":
            options = replace(options, source=finding.label)
        self.use_masks(options)
        self.masks_are_settled = True
        return options.is_dependent or any(first.is_ambiguous for first in first_findings)

    # Attributes

    @abstractmethod
    def call(self, function: Callable[..., Any], env_ids: Sequence[int], name: str, *args: Any) -> list[Any]:
        """Return `function(env, name, *args)` for each of these envs. `envs.wrappers` has the functions."""

    def attribute(self, name: str, default: Any = None) -> Any:
        """Return an attribute of the first env."""
        (value,) = self.call(get_attr, [0], name)
        if value is Missing:
            return default
        return value

    def cpu_seconds(self) -> np.ndarray:
        """Return the CPU time so far of this process, and of each worker."""
        seconds = [cpu_seconds(None, "")]
        if self.has_workers:
            seconds += self.call(cpu_seconds, [envs[0] for envs in self.envs_by_process], "")
        return np.array(seconds)

    # For the probe

    def calibrate(self) -> None:  # noqa: B027
        """Find out by trying what the library does not tell. It may step and reset the envs."""

    def check(self, config: RunConfig) -> Iterator[Problem]:
        """Yield what this backend cannot do for such a run, by what it has seen of the envs so far."""
        yield from ()
