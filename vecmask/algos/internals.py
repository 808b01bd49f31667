"""The private members of torch and SB3 that no subclass of ours inherits. A test fails when one changes."""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.buffers import RolloutBuffer
from torch import nn

HOOK_TABLES = {
    nn.Module: ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"),
    nn.Parameter: ("_backward_hooks", "_post_accumulate_grad_hooks"),
    torch.optim.Optimizer: ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks"),
}
COUNTERS = ("num_timesteps", "_episode_num", "ep_info_buffer", "ep_success_buffer")
ON_STEP = "_on_step"
"""The method that a callback overrides."""
STEPS_AT_START = "_num_timesteps_at_start"
RAW_OBSERVATIONS = "_last_original_obs"
"""An on-policy model has them only if it has trained under a `VecNormalize`."""
STATS_WINDOW_SIZE = "_stats_window_size"
"""The attribute that holds the argument `stats_window_size`."""
_KEEP_DYNAMO_OUT, _MARK = ("add_param_group", "state_dict", "load_state_dict"), "__dynamo_disable"


def has_hooks(owner: object) -> bool:
    names = next(names for cls, names in HOOK_TABLES.items() if isinstance(owner, cls))
    return any(getattr(owner, name) for name in names)


def forward_tables(module: nn.Module) -> list[dict]:
    """The live dicts that decide what a module computes: its children, parameters and forward hooks."""
    return [module._modules, module._parameters, module._forward_hooks, module._forward_pre_hooks]


@contextmanager
def without_dynamo() -> Iterator[None]:
    """Make, save or load an optimizer without torch's compiler, whose import takes two seconds.

    Those methods import it only to tell it to keep out of them, and look first for a mark that they have.
    """
    methods = [inspect.unwrap(getattr(torch.optim.Optimizer, name)) for name in _KEEP_DYNAMO_OUT]
    unmarked = [] if "torch._dynamo" in sys.modules else [one for one in methods if _MARK not in vars(one)]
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
    """What `buffer.get` gives, for rows of the caller's choice."""
    if not buffer.generator_ready:
        next(iter(buffer.get(1)))  # Has the buffer flatten its arrays.
    return map(buffer._get_samples, rows())


def progress_remaining(model: BaseAlgorithm) -> float:
    """From 1 to 0 over `learn`. At a rollout's end, SB3 has not yet brought its own figure up to date."""
    return 1.0 - model.num_timesteps / model._total_timesteps if model._total_timesteps else 1.0


def keep_counters(model: BaseAlgorithm) -> Callable[[], None]:
    """A function that puts back the step and episode counts, once `learn` has reset them."""
    counters = {name: getattr(model, name) for name in COUNTERS}

    def restore() -> None:
        vars(model).update(counters)
        model._num_timesteps_at_start = model.num_timesteps
        model._update_current_progress_remaining(model.num_timesteps, model._total_timesteps)

    return restore
