"""How the learners use the processor."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch.distributions import Distribution

from vecmask.algos.internals import distributions_validate
from vecmask.backends.cores import usable_cores

_WORK_FOR_A_THREAD = 1.5e7
_MOST_THREADS = 8


def threads_worth_using(weights: int, rows: int) -> int:
    """On a small minibatch threads gain nothing, and on a busy machine they cost up to fourteenfold."""
    wanted = min(int(weights * rows / _WORK_FOR_A_THREAD), _MOST_THREADS)
    return min(wanted, usable_cores()) if wanted > 1 else 1


@contextmanager
def denormals_as_zero() -> Iterator[None]:
    """For this thread. Adam's moments for a rare input decay into denormals, which can be far slower."""
    was_flushing = sys.float_info.min / 2 == 0  # Not in NumPy, which `np.seterr` may make raise.
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(was_flushing)


@contextmanager
def lean_torch(optimizer: torch.optim.Optimizer | None = None) -> Iterator[None]:
    """The same torch, less two costs: distributions that check their arguments, and Adam tensor by tensor."""
    groups = [
        group
        for group in (optimizer.param_groups if type(optimizer) is torch.optim.Adam else ())
        if not (group.get("fused") is not None or group["foreach"] or group["differentiable"])
        and all(
            weights.is_cpu and weights.is_floating_point() and weights.is_contiguous()
            for weights in group["params"]
        )
    ]
    validated = distributions_validate()
    Distribution.set_default_validate_args(False)
    for group in groups:
        group["fused"] = True
    try:
        yield
    finally:
        for group in groups:
            group["fused"] = None
        Distribution.set_default_validate_args(validated)
