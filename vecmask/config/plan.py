"""What will happen. Nothing is written to disk before a Plan exists."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from enum import StrEnum
from typing import Any

from vecmask.config.backends import is_vectorised
from vecmask.config.references import Factory, LiveEnv, Ref, as_json
from vecmask.config.run_config import RunConfig, names_in
from vecmask.config.settings import PAST, SELF
from vecmask.errors import Problem


@dataclass(frozen=True)
class EnvSource:
    """Where an env comes from.

    :param target: a Gymnasium id, or the import path of a class or factory
    :param modules: what each process must import first
    :param entry_point: the registry's, which tells the env's family
    :param api: "gym", PettingZoo's "parallel" or "aec", or the name of the backend that vectorises it
    :param obeys_reset_mask: the probe has seen this vector env reset single envs
    """

    target: str
    is_path: bool = False
    modules: tuple[str, ...] = ()
    entry_point: str = ""
    api: str = "gym"
    obeys_reset_mask: bool = False
    live: LiveEnv | None = None

    def load(self) -> Factory:
        """Return the class or the function that a path names."""
        if self.live and self.live.factory:
            return self.live.factory
        return Ref(self.target).load()

    @property
    def is_vectorised(self) -> bool:
        return is_vectorised(self.api)

    @property
    def shares_policy(self) -> bool:
        """Whether several agents act at each step, each in a slot of its own."""
        return self.api == "parallel"

    @property
    def has_opponents(self) -> bool:
        return self.api == "aec"

    @property
    def is_multi_agent(self) -> bool:
        return self.shares_policy or self.has_opponents

    @property
    def stacks_its_frames(self) -> bool:
        return self.is_vectorised and self.is_atari

    @property
    def is_atari(self) -> bool:
        return "AtariEnv" in self.entry_point or self.entry_point == "envpool.atari"

    @property
    def plays_deterministically(self) -> bool:
        """As in the zoo: on Atari and MiniGrid a greedy policy gets stuck, so actions are sampled."""
        return not (self.is_atari or "minigrid" in self.entry_point)


class InstanceSource(StrEnum):
    """What decides which instance an evaluation's episode is."""

    SEED = "seed"
    SEED_AND_ENV = "seed_and_env"
    """Each env also draws something as it is made, from a source that no seed reaches."""
    ORDER = "order"
    """The env walks through its data, and a new one in a new process starts at the same place."""
    CHANCE = "chance"
    """No instance can be played twice."""


@dataclass(frozen=True)
class Carryover:
    """The names of what outlasts a reset, and so could hand one player's history on to the next.

    :param in_env: attributes of the env or a wrapper
    :param in_process: globals and class members, an opponent's too
    """

    in_env: tuple[str, ...] = ()
    in_process: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.in_env or self.in_process)


@dataclass(frozen=True)
class Plan:
    """A `RunConfig` that has passed preflight, with its repairs made and every "auto" decided.

    :param n_workers: 0 where the envs run in the trainer's process
    :param worker_per_env: no two envs may share a process, in evaluation either
    :param learner: "fused", "torch" or "stock"
    :param critic_reason: why `group_size: auto` has come to a critic
    :param rollouts: "workers" or "lockstep"
    :param update_threads: the threads of the fused update. `threads` are torch's and NumPy's.
    :param agents: for a PettingZoo env, the arguments of `roster_of`, for the agents that learn
    :param own_spaces: where a space is adapted, the arguments of the `SpaceAdapter`
    :param observation_shapes: of each part, as the env gives it
    :param env_mask: the source and the format of the env's mask, even if the algorithm uses none
    :param shares_draws: a step draws from a generator that all the envs of a process share
    :param is_cooperative: all the players of its game earn the same
    :param has_perfect_information: its game is known to hide nothing
    :param mixes: its players compete and cannot see all, so a policy that never varies can be exploited
    :param past_reason: why `opponent: self` has come to the learner's snapshots
    :param lives_alone: no second env can be open, even in another process
    :param final_episodes: the episodes of the final score
    :param identity: the fingerprints of its env, its settings and its rules
    :param writable_files: the paths of files that may be the env's own output, by their names in `identity`
    :param accepted_changes: what `--accept-changes` has let pass, in words
    :param git_state: the driver's, for a run on a node, which has the code without its repository
    :param resume_from: the folder of the run to go on with
    :param is_finished: that run has nothing left to do, so the learner was not looked at
    :param only_scores: that run has nothing left to learn, but its final score is to be played again
    """

    config: RunConfig
    env: EnvSource
    vec_env: str = "dummy"
    n_workers: int = 0
    worker_per_env: bool = False
    action_mask: str | Callable[..., Any] = "none"
    action_mask_format: str = "auto"
    learner: str = "stock"
    learner_reason: str = ""
    critic_reason: str = ""
    rollouts: str = "lockstep"
    rollouts_reason: str = ""
    device: str = "cpu"
    threads: int = 1
    update_threads: int | None = None
    agents: tuple[Any, ...] | None = None
    own_spaces: tuple[Any, ...] | None = None
    observation_shapes: tuple[tuple[int, ...], ...] = ()
    env_mask: tuple[str | Callable[..., Any], str] = ("none", "auto")
    has_time_limit: bool = False
    instance_source: InstanceSource = InstanceSource.SEED
    carryover: Carryover = Carryover()
    shares_draws: bool = False
    is_cooperative: bool = False
    has_perfect_information: bool = False
    mixes: bool = False
    past_reason: str = ""
    lives_alone: bool = False
    final_episodes: int = 0
    identity: dict[str, dict[str, str]] = field(default_factory=dict)
    writable_files: dict[str, str] = field(default_factory=dict)
    accepted_changes: tuple[str, ...] = ()
    git_state: dict[str, Any] | None = None
    resume_from: str | None = None
    is_finished: bool = False
    only_scores: bool = False
    repairs: tuple[Problem, ...] = ()
    warnings: tuple[Problem, ...] = ()
    notes: tuple[str, ...] = ()

    @property
    def n_envs(self) -> int:
        return self.config.n_envs

    @property
    def slots_per_env(self) -> int:
        """The agents of one env that share the policy."""
        if self.env.shares_policy and self.agents:
            return len(self.agents[0])
        return 1

    @property
    def n_slots(self) -> int:
        """The rows of each step: one for each agent of each env."""
        return self.n_envs * self.slots_per_env

    @property
    def policy(self) -> str:
        policy = self.config.params.policy
        return getattr(policy, "__name__", str(policy))

    @property
    def suits_a_gpu(self) -> bool:
        """Whether `--device auto` takes one. A small MLP runs faster fused than on any GPU."""
        return self.learner != "fused" and self.config.rollouts != "workers"

    @property
    def baselines(self) -> list[str]:
        return list(self.config.named_baselines)

    @property
    def plays_greedily(self) -> bool:
        """Whether a policy that could sample takes its likeliest action in an evaluation."""
        if self.config.params.eval_deterministic is None:
            return self.env.plays_deterministically and not self.mixes
        return self.config.params.eval_deterministic

    @property
    def evaluates_deterministically(self) -> bool:
        """A Q-learner's samples are only its exploration, and no mixed strategy."""
        if self.mixes and self.config.algorithm.off_policy:
            return self.config.params.eval_deterministic is not False
        return self.plays_greedily

    @property
    def holds_instances_out(self) -> bool:
        """Whether another set of seeds is another set of instances."""
        return self.instance_source != InstanceSource.ORDER

    def opponents_by_team(self, evaluating: bool = False) -> dict[str | None, tuple[str, ...]]:
        """Return who plays the other agents. In an evaluation, "self" is whoever is scored."""
        config = self.config
        if not (self.env.has_opponents or config.params.teams):
            return {}
        opponents = config.opponents_by_team(evaluating)
        if evaluating and self.is_cooperative and not config.params.eval_opponent:
            for team, names in config.opponents_by_team().items():
                if team in opponents and {SELF, PAST} & set(names):
                    opponents[team] = (SELF,)
        if self.past_reason and not evaluating:
            for team, names in opponents.items():
                opponents[team] = tuple(PAST if name == SELF else name for name in names)
        return opponents

    def opponents(self, evaluating: bool = False) -> tuple[str, ...]:
        """Return all of those, of whichever team."""
        return names_in(self.opponents_by_team(evaluating))

    def named_opponents(self, evaluating: bool = False) -> list[str]:
        """Return them as text, each after its team if it has one."""
        named = []
        for team, names in self.opponents_by_team(evaluating).items():
            named += [name if team is None else f"{team}: {name}" for name in as_json(names)]
        return named

    @property
    def plays_every_seat(self) -> bool:
        """Whether the live policy takes several seats of a turn-based game in training."""
        return self.env.has_opponents and SELF in self.opponents()

    @property
    def teams_scored_apart(self) -> tuple[str, ...]:
        """The teams that each meet fixed opponents in a play of their own. None do if one play shows all."""
        teams = self.config.learning_teams
        if len(teams) < 2 or SELF in self.opponents(evaluating=True):
            return ()
        return teams

    def with_env_mask(self) -> "Plan":
        """Return the Plan for rules and random play, which obey masks whatever the algorithm does."""
        if self.config.algorithm.masks or self.action_mask != "none":
            return self
        config = self.config.with_values({"on_empty_mask": "allow_all"})  # Its episodes go on as in training.
        return replace(self, config=config, action_mask=self.env_mask[0], action_mask_format=self.env_mask[1])

    def as_json(self) -> dict[str, Any]:
        """Return the Plan as `--json` prints it and a run's record keeps it."""
        config = self.config
        mask = self.action_mask
        if not isinstance(mask, str):
            mask = f"fn:{getattr(mask, '__name__', mask)}"
        evaluation = {
            "objective": str(config.objective),
            "metrics": list(config.metrics),
            "baselines": self.baselines,
            "n_episodes": config.eval_episodes,
            "final_episodes": self.final_episodes,
            "n_envs": config.n_eval_envs,
            "instance_source": str(self.instance_source),
            "opponents": self.named_opponents(evaluating=True),
            "deterministic": self.evaluates_deterministically,
        }
        return {
            "algo": self.config.algo,
            "env": self.config.env,
            "env_kind": self.env.api,
            "env_stacks_frames": self.env.stacks_its_frames,
            "obeys_reset_mask": self.env.obeys_reset_mask,
            "entry": self.config.entry,
            "n_timesteps": self.config.n_timesteps,
            "vec_env": self.vec_env,
            "n_envs": self.n_envs,
            "agents": [str(agent) for agent in self.agents[0]] if self.agents else None,
            "teams": as_json(config.params.teams) or None,
            "opponents": self.named_opponents(),
            "past_reason": self.past_reason,
            "is_cooperative": self.is_cooperative,
            "perfect_information": self.has_perfect_information,
            "mixes": self.mixes,
            "n_workers": self.n_workers,
            "worker_per_env": self.worker_per_env,
            "action_mask": mask,
            "action_mask_format": self.action_mask_format,
            "observation_shapes": [list(shape) for shape in self.observation_shapes],
            "adapts_spaces": self.own_spaces is not None,
            "keeps_boxes": self.config.keeps_boxes,
            "policy": self.policy,
            "learner": self.learner,
            "learner_reason": self.learner_reason,
            "group_size": config.group_size,
            "critic_reason": self.critic_reason,
            "rollouts": self.rollouts,
            "rollouts_reason": self.rollouts_reason,
            "device": self.device,
            "threads": self.threads,
            "update_threads": self.update_threads,
            "evaluation": evaluation if config.eval_freq > 0 else None,
            "resume_from": self.resume_from,
            **({"is_finished": True} if self.is_finished else {}),
            "repairs": [asdict(repair) for repair in self.repairs],
            "warnings": [asdict(warning) for warning in self.warnings],
            "notes": list(self.notes),
        }
