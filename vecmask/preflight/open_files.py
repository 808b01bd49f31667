"""Whether the worker processes fit under the limit of open files."""

import sys
from collections.abc import Iterator

from vecmask.config.backends import is_remote
from vecmask.config.plan import Plan
from vecmask.errors import Problem

_FILES_PER_WORKER = 5
"""Its mailbox, the mapping of that, a pipe for rollouts, and two that tell when either side has ended."""
_OTHER_FILES = 16


def workers_fit(plan: Plan) -> Iterator[Problem]:
    if sys.platform == "win32" or not plan.n_workers or is_remote(plan.vec_env):
        return
    import resource

    config, limit = plan.config, resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    evaluating = config.n_eval_envs if plan.worker_per_env else min(config.n_eval_envs, plan.n_workers)
    n_workers = plan.n_workers + (evaluating if config.eval_freq > 0 else 0)
    needed = _FILES_PER_WORKER * n_workers + _OTHER_FILES
    if 0 <= limit < needed:
        what = f"{n_workers} worker processes need {needed} open files or more, and the limit is {limit}."
        where, fewer = (config.where("n_envs"), "n_envs") if plan.worker_per_env else ("--n-workers",) * 2
        yield Problem(where, what, f"Raise it with `ulimit -n {2 * needed}`, or lower {fewer}.")
