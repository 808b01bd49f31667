"""Make the Plan from the settings and the probe's facts, and see that there is room for it.

The Plan says where the envs run, which mask they carry and who picks the actions. The room is memory for the
buffers, open files for the workers and, on a cluster, a CPU for each of them.
"""

import math
import sys
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil

from vecmask.backends.cluster import Cluster, Connection, Cpus, count_cpus, is_connected, joined_address
from vecmask.backends.cores import cgroup_folders, default_workers, share_of_cores, usable_cores
from vecmask.backends.rollouts import Conditions
from vecmask.config.algorithms import ALGORITHMS
from vecmask.config.backends import BACKENDS, is_remote, resets_as_one
from vecmask.config.entries import hides_nothing
from vecmask.config.flags import StudyConfig
from vecmask.config.plan import EnvSource, InstanceSource, Plan
from vecmask.config.references import Component, load_refs
from vecmask.config.run_config import RunConfig
from vecmask.config.settings import SELF
from vecmask.errors import ConfigError, Problem
from vecmask.masks.layout import MASKABLE_SPACES, MaskLayout
from vecmask.play.verdicts import FEWEST_FOR_A_VERDICT
from vecmask.preflight.findings import EnvFacts, Repair
from vecmask.preflight.fit import normalises_observations
from vecmask.preflight.game_rules import why_not_live

FINAL_EPISODES = 100
_FINAL_SECONDS = 40.0
"""What a final score may take for each player, on one core."""

_CGROUP_FILES = (
    ("memory.max", "memory.current", ("active_file", "inactive_file")),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")),
)
"""For each version of cgroups: the file of the limit, that of the usage, and the caches in `memory.stat`."""

_FILES_PER_WORKER = 5
"""Its mailbox, the mapping of that, a pipe for rollouts, and two that tell when either side has ended."""
_OTHER_FILES = 16


def make_plan(config: RunConfig, source: EnvSource, facts: EnvFacts, cpus: int | None = None) -> Plan:
    """Return the Plan of a new run, a trial or a saved run. Giving each env a worker is among its `repairs`.

    :param cpus: on a cluster, how many workers there is room for
    """
    if source.has_opponents and facts.was_ambiguous:  # The opponents read masks under any algorithm.
        config = config.with_values({"action_mask_format": facts.mask_format})
    mask = config.params.action_mask
    if not callable(mask):
        mask = facts.mask
    instance_source = facts.instance_source
    if facts.imports.draws and instance_source == InstanceSource.SEED:
        instance_source = InstanceSource.SEED_AND_ENV
    plan = Plan(
        config,
        source,
        agents=facts.agents,
        own_spaces=facts.own_spaces,
        observation_shapes=tuple(
            tuple(map(int, part.shape or ())) for part in facts.observation_parts.values()
        ),
        env_mask=(mask, facts.mask_format),
        has_time_limit=facts.has_time_limit,
        instance_source=instance_source,
        carryover=facts.carryover,
        shares_draws=facts.shares_draws,
        is_cooperative=bool(facts.is_cooperative),
        lives_alone=bool(facts.lives_alone),
        final_episodes=_final_episodes(config, facts),
    )
    if source.is_multi_agent:
        plan = _with_the_game(plan, facts)
    if config.algorithm.masks:
        plan = replace(plan, action_mask=mask, action_mask_format=facts.mask_format)
    plan = _with_backend(plan, facts, cpus)
    return _with_evaluation_envs(plan, cpus)


def _with_the_game(plan: Plan, facts: EnvFacts) -> Plan:
    """Say what the game hides, whether that calls for a mixed strategy, and what `self` comes to."""
    config = plan.config
    if plan.env.shares_policy:  # Its agents move at once.
        return replace(plan, mixes=bool(config.params.teams) and not plan.is_cooperative)
    is_open = hides_nothing(config, facts.says_it_is_open)
    seems_open = facts.seems_open and "perfect_information" not in config.settings
    return replace(
        plan,
        has_perfect_information=is_open,
        mixes=not (is_open or seems_open or plan.is_cooperative),
        past_reason=why_not_live(config) if SELF in config.opponents() else "",
    )


def _final_episodes(config: RunConfig, facts: EnvFacts) -> int:
    """Return 100 where they are cheap, or else enough for a verdict where those are."""
    if config.params.final_episodes:
        return config.params.final_episodes
    only_ranks = config.is_trial and not config.gives_verdict
    if not (only_ranks or config.params.eval_options):
        for count in (FINAL_EPISODES, FEWEST_FOR_A_VERDICT):
            if count * facts.episode_seconds <= _FINAL_SECONDS:
                return max(count, config.eval_episodes)
    return config.eval_episodes


def _with_backend(plan: Plan, facts: EnvFacts, cpus: int | None) -> Plan:
    config = plan.config
    if plan.env.is_vectorised:
        return replace(plan, vec_env=plan.env.api)
    named = BACKENDS.get(config.vec_env)
    if named is None:
        worker_backend = "subproc"
        wants_workers = _workers_are_asked_for(config) or _workers_pay(plan)
    elif named.has_workers:
        worker_backend = config.vec_env
        wants_workers = True
    else:
        worker_backend = "subproc"
        wants_workers = False
        plan = replace(plan, vec_env=config.vec_env)
    n_envs = _envs_side_by_side(config)

    reason = facts.own_process
    layout_is_open = (named is None or named.has_workers) and config.n_workers is None and cpus is None
    if not reason and layout_is_open and max(n_envs, config.n_eval_envs) > 1:
        reason = facts.waits
    if reason:
        fix = "Each env gets a worker process of its own, in evaluation too."
        repair = Problem("--env", f"In {config.env}, {reason}.", fix, code="worker-per-env")
        return replace(plan, vec_env=worker_backend, n_workers=n_envs, worker_per_env=True, repairs=(repair,))
    if wants_workers:
        n_workers = min(config.n_workers or default_workers(n_envs, cpus), n_envs)
        return replace(plan, vec_env=worker_backend, n_workers=n_workers)
    return plan


def _envs_side_by_side(config: RunConfig) -> int:
    """ARS trains on one env. Its candidates play in processes that it starts itself."""
    return 1 if config.algorithm.population else config.n_envs


def _workers_are_asked_for(config: RunConfig) -> bool:
    return (
        bool(config.n_workers or config.step_timeout or config.max_restarts) or config.rollouts == "workers"
    )


def _workers_pay(plan: Plan) -> bool:
    if _envs_side_by_side(plan.config) == 1 or not (plan.config.algorithm.masks or plan.env.is_multi_agent):
        return False
    # A job with one core of a busy machine would only take turns with its workers.
    return share_of_cores() != 1


def _with_evaluation_envs(plan: Plan, cpus: int | None) -> Plan:
    """Give evaluations an env for each worker, so that no core is idle."""
    config = plan.config
    if "n_eval_envs" not in config.left_open:
        return plan
    if plan.worker_per_env or config.params.rank_kwarg:
        return plan  # Envs that need a process or a rank each may be scarce.
    if resets_as_one(plan.vec_env) and config.params.eval_options:
        return plan  # Only a batch of one can give each episode options of its own.
    count = min(plan.n_workers, cpus or usable_cores())
    if plan.env.is_vectorised:
        count = config.n_envs
    return replace(plan, config=replace(config, n_eval_envs=max(min(count, config.eval_episodes), 1)))


# Who picks the actions. `Conditions` decides, from what the settings tell.


def workers_can_act(config: RunConfig) -> Iterator[Problem]:
    """Yield what rules out `--rollouts workers` before any env is made."""
    if config.rollouts == "workers":
        conditions = Conditions(list(_obstacles_in(config)), uses_sde=_uses_sde(config))
        yield from map(_refusal_of_the_flag, conditions.obstacles())


def with_rollouts(plan: Plan, facts: EnvFacts) -> Plan:
    """Return a Plan that has its learner and its device, with who acts and why."""
    choice = plan.config.rollouts
    conditions = _conditions_of(plan, facts)
    reason = conditions.reason_for_lockstep(choice)
    if choice == "workers":
        if reason:
            raise ConfigError(_refusal_of_the_flag(reason))
        accepted = ["--rollouts workers", *conditions.differences().values()]
        return replace(plan, rollouts="workers", rollouts_reason="; ".join(accepted))
    if reason is None and plan.n_workers:
        return replace(plan, rollouts="workers", rollouts_reason="the same result as in lockstep")

    reason = reason or "the envs run in the trainer's process"  # The flag would give them workers.
    if choice == "lockstep":
        return _in_lockstep(plan, reason, "Leave that flag out.")
    if conditions.obstacles():
        return _in_lockstep(plan, reason, "Unless the env's step is slow, use --vec-env subproc.")
    if facts.uneven and plan.n_envs > 1:
        note = f"{facts.uneven}, and in lockstep every env waits for those. Try --rollouts workers."
        plan = replace(plan, notes=(*plan.notes, note))
    return _in_lockstep(plan, reason, "Try --rollouts workers.")


def _conditions_of(plan: Plan, facts: EnvFacts) -> Conditions:
    config = plan.config
    obstacles = list(_obstacles_in(config))
    if plan.env.is_vectorised:
        obstacles.append(f"{plan.vec_env} has no workers")
    if facts.masks_are_asked_for and config.algorithm.masks:
        obstacles.append("the mask is asked for by dimension")
    updates_statistics = (config.normalize_kwargs or {}).get("training", True)
    return Conditions(
        stack_obstacles=obstacles,
        uses_sde=_uses_sde(config),
        device=plan.device,
        runs_in_torch=plan.learner != "fused",
        has_running_statistics=normalises_observations(config) and updates_statistics,
        callback_reads_steps=any(map(_reads_steps, config.params.callback)),
    )


def _obstacles_in(config: RunConfig) -> Iterator[str]:
    if config.learner == "stock" or not config.algorithm.acts_in_workers:
        able = " and ".join(name for name, row in ALGORITHMS.items() if row.acts_in_workers)
        yield f"only our {able} can, not {config.learner_name}"
    if config.vec_env in BACKENDS and not BACKENDS[config.vec_env].has_workers:
        yield f"--vec-env {config.vec_env} has no workers"
    if config.params.vec_env_wrapper:
        yield "a vec_env_wrapper may change each step"
    if str(config.params.action_mask).startswith("batch:"):
        yield "a batch: mask needs each step of all the envs"


def _uses_sde(config: RunConfig) -> bool:
    return bool(config.hyperparams.get("use_sde"))


def _reads_steps(callback: object) -> bool:
    """A user's callback is not built yet, so its class must tell."""
    if isinstance(callback, Component):
        callback = load_refs(callback.target)
    return getattr(callback, "reads_locals", True)


def _refusal_of_the_flag(reason: str) -> Problem:
    what = f"the workers cannot act by themselves: {reason}."
    return Problem("--rollouts", what, "Leave the flag out.", code="workers-cannot-act")


def _in_lockstep(plan: Plan, reason: str, fix: str) -> Plan:
    if is_remote(plan.vec_env):
        what = (
            f"the run is in lockstep ({reason}). So each step costs a round trip to every worker, "
            "and waits for the slowest."
        )
        warning = Problem(f"--vec-env {plan.vec_env}", what, fix, code="remote-lockstep")
        plan = replace(plan, warnings=(*plan.warnings, warning))
    return replace(plan, rollouts_reason=reason)


# Memory


def buffers_fit(config: RunConfig, facts: EnvFacts) -> Iterator[Problem]:
    """Only the part that is filled counts: the system backs an array's pages when they are written."""
    if config.algorithm.off_policy:
        if config.params.replay_buffer_class and not config.uses_her:
            return  # A buffer of the user's own may compress, or write to disk.
        key = "buffer_size"
        name = "replay"
        rows_per_unit = 1
        rows = min(config.params.buffer_size, config.n_timesteps)
    elif config.algorithm.takes("n_steps"):
        key = "n_steps"
        name = "rollout"
        rows_per_unit = config.n_envs * facts.slots_per_env
        rows = config.params.n_steps * rows_per_unit
    else:
        return
    row = _bytes_of_a_row(config, facts)
    needed = rows * sum(row.values())
    available = available_bytes()
    if needed > available:
        terms = " + ".join(f"{_size(count)} {part}" for part, count in row.items())
        what = (
            f"{config.spell(key)}: the {name} buffer will fill {rows:,} steps x ({terms}) = {_size(needed)} "
            f"of memory, and {_size(available)} is available."
        )
        most = int(0.8 * available / sum(row.values()) / rows_per_unit)
        yield Problem(config.where(key), what, f"{key}:{most} would fit.", code="not-enough-memory")


def allocate_only_what_is_filled(config: RunConfig, facts: EnvFacts) -> Repair:
    """The system refuses an array that is larger than its memory, even if little of it will be written."""
    if not config.algorithm.off_policy or not config.n_timesteps or config.trained_agent:
        return None
    asked = config.params.buffer_size
    row_bytes = sum(_bytes_of_a_row(config, facts).values())
    if asked * row_bytes <= psutil.virtual_memory().total:
        return None
    # The last round of collecting goes on past n_timesteps.
    steps_past_the_end, unit = config.train_freq
    if unit == "episode":
        steps_past_the_end *= facts.episode_steps or config.n_timesteps
    filled = config.n_timesteps + (steps_past_the_end + 1) * config.n_envs * facts.slots_per_env
    if filled >= asked or filled * row_bytes > available_bytes():
        return None
    what = f"{config.spell('buffer_size')} asks for {_size(asked * row_bytes)}, more than there is."
    fix = f"Lowered to {filled}, which holds the whole run."
    remark = Problem(config.where("buffer_size"), what, fix, code="buffer-lowered")
    return config.with_values({"buffer_size": filled}), remark


def _bytes_of_a_row(config: RunConfig, facts: EnvFacts) -> dict[str, int]:
    """Return what one step of one env takes in the algorithm's buffer, part by part."""
    algorithm = config.algorithm
    observation = 0
    for part in facts.observation_parts.values():
        if part.shape is not None:
            observation += math.prod(part.shape) * np.dtype(part.dtype).itemsize
    if config.params.frame_stack and not facts.frames_are_stacked:
        observation *= config.params.frame_stack
    row = {"observation": observation}
    if algorithm.off_policy and not config.params.optimize_memory_usage:
        row["next observation"] = observation
    if algorithm.masks and isinstance(facts.action_space, MASKABLE_SPACES):
        row["mask"] = MaskLayout(facts.action_space).width
        if algorithm.stock is not None:
            row["mask"] *= 4  # sb3-contrib's buffer keeps each flag as a float.
    if algorithm.recurrent:
        net = config.params.policy_kwargs
        row["LSTM states"] = 16 * net.get("lstm_hidden_size", 256) * net.get("n_lstm_layers", 1)
    row["the rest"] = 4 * math.prod(facts.action_space.shape or ()) + 24
    return row


def available_bytes(root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> int:
    """Return the machine's free memory, or what a container's limit leaves, whichever is less."""
    room = [psutil.virtual_memory().available]
    for folder in cgroup_folders("memory", root, membership):
        for limit_file, usage_file, caches in _CGROUP_FILES:
            try:
                limit = int((folder / limit_file).read_text())
                room.append(limit)
                usage = int((folder / usage_file).read_text())
                stats = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                # The kernel drops the cache of files, recently used or not, before it kills.
                room.append(limit - usage + sum(int(stats.get(cache, 0)) for cache in caches))
            except (OSError, ValueError):  # The other version of cgroups, or "max".
                continue
    return min(room)


def _size(n_bytes: float) -> str:
    power = min(int(math.log(max(n_bytes, 1), 1000)), 4)
    if power == 0:
        return f"{n_bytes:,.0f} B"
    unit = ("B", "kB", "MB", "GB", "TB")[power]
    return f"{n_bytes / 1000**power:,.1f} {unit}"


# Open files


def workers_fit(plan: Plan) -> Iterator[Problem]:
    """Hold the worker processes, those of evaluations too, to the limit of open files."""
    if sys.platform == "win32" or not plan.n_workers or is_remote(plan.vec_env):
        return
    import resource

    config = plan.config
    n_workers = plan.n_workers
    if config.eval_freq > 0 and plan.worker_per_env:
        n_workers += config.n_eval_envs
    elif config.eval_freq > 0:
        n_workers += min(config.n_eval_envs, plan.n_workers)
    needed = _FILES_PER_WORKER * n_workers + _OTHER_FILES
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    if 0 <= limit < needed:
        where = to_lower = "--n-workers"
        if plan.worker_per_env:
            where = config.where("n_envs")
            to_lower = "n_envs"
        what = f"{n_workers} worker processes need {needed} open files or more, and the limit is {limit}."
        fix = f"Raise it with `ulimit -n {2 * needed}`, or lower {to_lower}."
        yield Problem(where, what, fix, code="too-many-open-files")


# A cluster's CPUs


def cpus_for(config: RunConfig) -> Cpus | None:
    """Return the CPUs of the cluster, or None where the workers share this machine's cores.

    No local Ray is started, and no code is sent.
    """
    if not is_remote(config.vec_env) or not (config.ray_address or is_connected()):
        return None
    with closing(Connection(Cluster(config.ray_address), "--vec-env ray", sends_code=False)) as connection:
        if connection.is_local:
            return None
        return count_cpus()


def address_is_used(address: str | None) -> Iterator[Problem]:
    """A process has one connection to Ray, and the caller may have made it."""
    if not (address and is_connected()):
        return
    joined = joined_address()
    if joined != address:
        what = f"is not used: your program has already joined the Ray at {joined}."
        yield Problem("--ray-address", what, "Leave it out, or call ray.shutdown() first.", code="no-effect")


def workers_have_cpus(plan: Plan, cpus: Cpus | None) -> Iterator[Problem]:
    if cpus is None or plan.n_workers <= cpus.total:
        return
    where = "--n-workers"
    most = f"{cpus.total}"
    if plan.worker_per_env:
        where = plan.config.where("n_envs")
        most = f"n_envs:{cpus.total}"
    fix = "Add nodes."
    if cpus.total:
        fix = f"Add nodes, or lower it to {most}."
    what = f"{plan.n_workers} workers need a CPU each, and the Ray cluster has {cpus.total}."
    yield Problem(where, what, fix, code="not-enough-cpus")


def jobs_leave_cpus(plan: Plan, study: StudyConfig) -> Iterator[Problem]:
    """Ray starts actors one by one, so jobs that do not all fit would each hold CPUs that another awaits."""
    if not study.runs_jobs:
        return
    cpus = cpus_for(plan.config)
    if cpus is None:
        return
    for_learner = plan.threads if study.executor == "ray" else 0
    n_jobs = study.n_jobs
    if n_jobs == -1:
        if for_learner:
            what = "-1 gives all the cluster's CPUs to learners, and none to the workers of --vec-env ray."
            yield Problem("--n-jobs", what, "Give a number.", code="not-enough-cpus")
            return
        n_jobs = usable_cores()
    for_workers = plan.n_workers
    if n_jobs <= 1 and not plan.config.n_workers and not plan.worker_per_env:
        # By default a job takes the CPUs that are free, so one that is alone makes do with any.
        for_workers = 1
    needed = n_jobs * (for_learner + for_workers)
    if needed <= cpus.total:
        return

    each = f"{for_workers} for its workers"
    if for_learner:
        each += f" and {for_learner} for its learner"
    what = f"{n_jobs} at a time would need {needed} CPUs, each {each}, and the Ray cluster has {cpus.total}."
    fixes = ["Add nodes"]
    most_workers = cpus.total // n_jobs - for_learner
    if most_workers > 0 and not plan.worker_per_env:
        fixes.append(f"use --n-workers {most_workers}")
    most_jobs = cpus.total // (for_learner + for_workers)
    if most_jobs:
        fixes.append(f"use --n-jobs {most_jobs}")
    yield Problem("--n-jobs", what, ", or ".join(fixes) + ".", code="not-enough-cpus")
