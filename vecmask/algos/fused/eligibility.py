"""Whether the kernels would compute what a torch policy does. Anything of the user's own means no."""

from collections.abc import Iterator
from itertools import chain

import torch
from sb3_contrib import ppo_mask
from stable_baselines3 import dqn, ppo
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor, MlpExtractor
from stable_baselines3.dqn.policies import QNetwork
from torch import nn

from vecmask.algos.fused.parameters import ACTIVATIONS
from vecmask.algos.internals import forward_tables, has_hooks
from vecmask.policies.scaling import RunningScale
from vecmask.policies.sets import SetPolicy

_STOCK_POLICIES = [
    cls for algo in (ppo, ppo_mask, dqn) for cls in (algo.MlpPolicy, algo.CnnPolicy, algo.MultiInputPolicy)
]
_SET_POLICY_METHODS = {"__call__", *(name for name in dir(SetPolicy) if not name.startswith(("__", "_abc")))}
_PLAIN_MODULES = (
    *(FlattenExtractor, CombinedExtractor, MlpExtractor, QNetwork, RunningScale),
    *(nn.ModuleDict, nn.ModuleList, nn.Sequential, nn.Flatten, nn.Linear, *ACTIVATIONS),
)


def unsupported_reasons(policy: BasePolicy, trained: nn.Module) -> Iterator[str]:
    """Each reason why `policy` needs torch. `trained` is the part of it that its optimizer updates."""
    if type(policy) not in _STOCK_POLICIES and not _computes_as_set_policy(type(policy)):
        yield f"the policy is a {type(policy).__name__}"
    if getattr(policy, "use_sde", False):
        yield "gSDE is on"
    for module in policy.modules():
        if module is not policy and type(module) not in _PLAIN_MODULES:
            yield f"the policy has a {type(module).__name__}"
        elif has_hooks(module) or is_patched(module):
            yield f"a {type(module).__name__} of the policy has a hook or a replaced method"
        elif isinstance(module, nn.Linear) and module.bias is None and not isinstance(policy, SetPolicy):
            yield "a layer has no bias"
        elif isinstance(module, nn.GELU) and module.approximate != "none":
            yield "GELU is approximated"
    for weights in policy.parameters():
        if not weights.is_contiguous():
            yield "some weights are not contiguous"
        if weights.device.type != "cpu" or weights.dtype != torch.float32:
            yield f"the weights are {str(weights.dtype).removeprefix('torch.')} on {weights.device}"
    if any(not weights.requires_grad or has_hooks(weights) for weights in trained.parameters()):
        yield "some weights are frozen, or have a hook"
    yield from _optimizer_reasons(policy.optimizer, list(trained.parameters()))


def _computes_as_set_policy(cls: type) -> bool:
    """A subclass does if it overrides no more than the constructor. What that builds is checked apart."""
    if not issubclass(cls, SetPolicy):
        return False
    added = set(cls.__mro__) - set(SetPolicy.__mro__)
    return all(_SET_POLICY_METHODS.isdisjoint(vars(base)) for base in added)


def _optimizer_reasons(optimizer: torch.optim.Optimizer, parameters: list[nn.Parameter]) -> Iterator[str]:
    if type(optimizer) not in (torch.optim.Adam, torch.optim.AdamW):
        yield f"the optimizer is {type(optimizer).__name__}"
        return
    group, *others = optimizer.param_groups
    if others or {id(weights) for weights in group["params"]} != set(map(id, parameters)):
        yield "the optimizer does not treat all the weights alike"
    for option in ("amsgrad", "maximize", "differentiable"):
        if group.get(option):
            yield f"Adam's {option} is on"
    if has_hooks(optimizer) or is_patched(optimizer):
        yield "the optimizer has a hook or a scheduler"


def is_patched(instance: object) -> bool:
    """Whether one of its methods has been replaced on the instance itself."""
    return any(callable(getattr(type(instance), name, None)) for name in vars(instance))


class Fingerprint:
    """Notices, in a few microseconds, when views of a policy's weights no longer stand for that policy.

    A change of values needs no noticing: the views share the tensors' memory.
    """

    def __init__(self, policy: BasePolicy) -> None:
        self._policy, self._optimizer = policy, policy.optimizer
        self._tables = [table for module in policy.modules() for table in forward_tables(module)]
        self._parameters = list(policy.parameters())
        self._taken = self._take()

    def _take(self) -> tuple[list[int], list[int]]:
        members = map(id, chain.from_iterable(map(dict.values, filter(None, self._tables))))
        return [*members, len(vars(self._policy))], list(map(torch.Tensor.data_ptr, self._parameters))

    def matches(self, policy: BasePolicy) -> bool:
        return policy is self._policy and policy.optimizer is self._optimizer and self._take() == self._taken
