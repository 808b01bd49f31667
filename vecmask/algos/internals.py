"""How the learners drive torch and SB3 from below: private members, threads and the processor's flags.

The private members here are those that no subclass of ours inherits. A test fails when one changes.
"""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.torch_layers import NatureCNN
from torch import nn
from torch.distributions import Distribution

from vecmask.backends.cores import usable_cores

HOOK_TABLES = {
    nn.Module: ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"),
    nn.Parameter: ("_backward_hooks", "_post_accumulate_grad_hooks"),
    torch.optim.Optimizer: ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks"),
}
_MARKS = attrgetter("requires_grad", *HOOK_TABLES[nn.Parameter])
COUNTERS = ("num_timesteps", "_episode_num", "ep_info_buffer", "ep_success_buffer")
ON_STEP = "_on_step"
"""The method that a callback overrides."""
STEPS_AT_START = "_num_timesteps_at_start"
RAW_OBSERVATIONS = "_last_original_obs"
"""An on-policy model has them only if it has trained under a `VecNormalize`."""
STATS_WINDOW_SIZE = "_stats_window_size"
"""The attribute that holds the argument `stats_window_size`."""
_KEEP_DYNAMO_OUT = ("add_param_group", "state_dict", "load_state_dict")
_MARK = "__dynamo_disable"
_WORK_FOR_A_THREAD = 1.5e7
_MOST_THREADS = 8


def has_hooks(owner: object) -> bool:
    names = next(names for cls, names in HOOK_TABLES.items() if isinstance(owner, cls))
    return any(getattr(owner, name) for name in names)


def training_marks(parameters: list[nn.Parameter]) -> list[bool]:
    """Return for each whether it is trained and whether it has hooks, in a few microseconds."""
    return list(map(bool, chain.from_iterable(map(_MARKS, parameters))))


def step_tables(optimizer: torch.optim.Optimizer) -> list[dict]:
    """Return the live dicts of an optimizer's hooks."""
    return [getattr(optimizer, name, {}) for name in HOOK_TABLES[torch.optim.Optimizer]]


def forward_tables(module: nn.Module) -> list[dict]:
    """Return the live dicts that decide what a module computes: children, parameters and forward hooks."""
    return [module._modules, module._parameters, module._forward_hooks, module._forward_pre_hooks]


@contextmanager
def without_dynamo() -> Iterator[None]:
    """Make, save or load an optimizer without torch's compiler, whose import takes two seconds.

    Those methods import it only to tell it to keep out of them, and look first for a mark that they have.
    """
    methods = [inspect.unwrap(getattr(torch.optim.Optimizer, name)) for name in _KEEP_DYNAMO_OUT]
    unmarked = []
    if "torch._dynamo" not in sys.modules:
        unmarked = [method for method in methods if _MARK not in vars(method)]
    for method in unmarked:
        setattr(method, _MARK, method)
    try:
        yield
    finally:
        for method in unmarked:
            delattr(method, _MARK)


def distributions_validate() -> bool:
    return torch.distributions.Distribution._validate_args


def minibatches(buffer: RolloutBuffer, rows: Callable[[], list[np.ndarray]]) -> Iterator[tuple]:
    """Return what `buffer.get` gives, for rows of the caller's choice."""
    if not buffer.generator_ready:
        next(iter(buffer.get(1)))  # Has the buffer flatten its arrays.
    return map(buffer._get_samples, rows())


def hindsight_goals(buffer: HerReplayBuffer, steps: np.ndarray, envs: np.ndarray) -> np.ndarray:
    """Return a goal for each of these rows, by the buffer's strategy."""
    return buffer._sample_goals(steps, envs)


def progress_remaining(model: BaseAlgorithm) -> float:
    """Return the share of `learn` that is left. At a rollout's end, SB3's own figure is not up to date."""
    if not model._total_timesteps:
        return 1.0
    return 1.0 - model.num_timesteps / model._total_timesteps


def keep_counters(model: BaseAlgorithm) -> Callable[[], None]:
    """Return a function that puts back the step and episode counts, once `learn` has reset them."""
    counters = {name: getattr(model, name) for name in COUNTERS}

    def restore() -> None:
        vars(model).update(counters)
        model._num_timesteps_at_start = model.num_timesteps
        model._update_current_progress_remaining(model.num_timesteps, model._total_timesteps)

    return restore


# The processor


def threads_worth_using(weights: int, rows: int) -> int:
    """On a small minibatch threads gain nothing, and on a busy machine they cost up to fourteenfold."""
    wanted = min(int(weights * rows / _WORK_FOR_A_THREAD), _MOST_THREADS)
    if wanted <= 1:
        return 1
    return min(wanted, usable_cores())


@contextmanager
def denormals_as_zero() -> Iterator[None]:
    """Flush them in this thread. Adam's moments for a rare input decay into denormals, which are slow."""
    was_flushing = sys.float_info.min / 2 == 0  # Not in NumPy, which `np.seterr` may make raise.
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(was_flushing)


@contextmanager
def lean_torch(optimizer: torch.optim.Optimizer | None = None) -> Iterator[None]:
    """Spare torch two costs: distributions that check their arguments, and Adam tensor by tensor."""
    groups = []
    if type(optimizer) is torch.optim.Adam:
        groups = [group for group in optimizer.param_groups if _can_fuse(group)]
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


@contextmanager
def channels_last(policy: nn.Module) -> Iterator[None]:
    """Lay images out as a CPU's convolutions want them. A CNN of the user's may rely on the usual layout."""

    def laid_out(module: nn.Module, inputs: tuple[torch.Tensor]) -> torch.Tensor:
        (images,) = inputs
        return images.contiguous(memory_format=torch.channels_last) if images.is_cpu else images

    with ExitStack() as hooks:
        for module in policy.modules():
            if type(module) is NatureCNN:
                hooks.enter_context(module.register_forward_pre_hook(laid_out))
        yield


def _can_fuse(group: dict[str, Any]) -> bool:
    if group.get("fused") is not None or group["foreach"] or group["differentiable"]:
        return False
    return all(
        weights.is_cpu and weights.is_floating_point() and weights.is_contiguous()
        for weights in group["params"]
    )
