"""A torch policy's layers and its Adam, as views that the kernels read and write.

The second half decides whether the kernels would compute what torch does. Anything of the user's own
means no.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from itertools import chain
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from sb3_contrib import ppo_mask, tqc
from stable_baselines3 import dqn, ppo, sac, td3
from stable_baselines3.common.policies import BasePolicy, ContinuousCritic
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor, MlpExtractor
from stable_baselines3.dqn.policies import QNetwork
from torch import nn

from vecmask.algos.internals import forward_tables, has_hooks, step_tables, training_marks
from vecmask.errors import ConfigError, Problem
from vecmask.kernels import arguments
from vecmask.kernels.actor import Features
from vecmask.kernels.arguments import Adam, Layer, Net, Parameter
from vecmask.nested import parts
from vecmask.policies.scaling import RunningScale

ACTIVATIONS = {
    nn.Tanh: arguments.TANH,
    nn.ReLU: arguments.RELU,
    nn.LeakyReLU: arguments.RELU,
    nn.ELU: arguments.ELU,
    nn.SiLU: arguments.SILU,
    nn.GELU: arguments.GELU,
}
_STATE = ("step", "exp_avg", "exp_avg_sq")


def features_of(space: spaces.Space, normalize_images: bool) -> Features:
    images = [key for key, part in parts(space).items() if normalize_images and is_image_space(part)]
    return Features(space, images)


def is_plain_mlp(modules: Sequence[nn.Module]) -> bool:
    """Whether they go Linear, activation, Linear, ..., Linear."""
    types = list(map(type, modules))
    return len(types) % 2 == 1 and set(types[::2]) == {nn.Linear} and set(types[1::2]) <= ACTIVATIONS.keys()


def joins(mlp: Sequence[nn.Module], n_in: int, n_out: int) -> bool:
    """Whether the shapes lead from `n_in` to `n_out`. The kernels check no index."""
    for weights, bias in (linear.parameters() for linear in mlp[::2]):
        if weights.shape != (*bias.shape, n_in):
            return False
        n_in = len(bias)
    return n_in == n_out


def layer_of(linear: nn.Module, activation: nn.Module | None) -> Layer:
    return Layer(
        weights=view_of(linear.weight),
        bias=np.zeros(0, np.float32) if linear.bias is None else view_of(linear.bias),
        activation=arguments.IDENTITY if activation is None else ACTIVATIONS[type(activation)],
        alpha=getattr(activation, "negative_slope", getattr(activation, "alpha", 0.0)),
    )


def layers_of(mlp: Sequence[nn.Module]) -> list[Layer]:
    return list(map(layer_of, mlp[::2], [*mlp[1::2], None]))


def view_of(tensor: object) -> np.ndarray:
    assert isinstance(tensor, torch.Tensor)
    return tensor.detach().numpy()


def gradients_of(mlp: Sequence[nn.Module], net: Net) -> Iterator[tuple[torch.Tensor, np.ndarray]]:
    """Yield each tensor of the MLP, with the array that `net` puts its gradient in."""
    for linear, trace in zip(mlp[::2], net.traces, strict=True):
        yield from zip(linear.parameters(), (trace.d_weights, trace.d_bias), strict=True)


def only_its_gradient(tensor: torch.Tensor, gradient: np.ndarray) -> Parameter:
    """Return a parameter for the second half of a minibatch, whose gradient is added to the first's."""
    unused = dict.fromkeys(("values", *_STATE), np.zeros(0, np.float32))
    return Parameter(gradient=gradient.reshape(-1), **unused)


class FusedAdam:
    """After a kernel's steps, the optimizer's state and each `.grad` are as torch's own would leave them."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer = optimizer
        self.settings = Adam(lr=0, beta1=0, beta2=0, eps=0, weight_decay=0, is_decoupled=0, max_grad_norm=0)
        self._last_settings: tuple[float, ...] = ()
        self._bound: list[tuple[torch.Tensor, torch.Tensor, Parameter]] = []
        self._addresses: list[int] | None = None

    def bind(self, tensor: torch.Tensor, gradient: np.ndarray) -> Parameter:
        later = dict.fromkeys(_STATE, np.zeros(0, np.float32))
        parameter = Parameter(values=view_of(tensor).reshape(-1), gradient=gradient.reshape(-1), **later)
        self._bound.append((tensor, torch.from_numpy(gradient), parameter))
        self._addresses = None
        return parameter

    def prepare(self, max_grad_norm: float) -> None:
        """Take up what a schedule, a callback or `load_state_dict` has changed since the last steps."""
        group = self._optimizer.param_groups[0]
        decay = group["weight_decay"], group["decoupled_weight_decay"]
        settings = (group["lr"], *group["betas"], group["eps"], *decay, max_grad_norm)
        if settings != self._last_settings:
            self._last_settings = tuple(map(float, settings))
            for name, value in zip(Adam.fields, self._last_settings, strict=True):
                setattr(self.settings, name, value)
        if self._addresses_of_state() != self._addresses:
            for tensor, _, parameter in self._bound:
                _view_state(self._optimizer.state[tensor], tensor, parameter)
            self._addresses = self._addresses_of_state()
        for tensor, gradient, _ in self._bound:
            if tensor.grad is not gradient:
                tensor.grad = gradient

    def _addresses_of_state(self) -> list[int]:
        tensors = chain.from_iterable(map(dict.values, self._optimizer.state.values()))
        return list(map(torch.Tensor.data_ptr, tensors))

    def arrays(self) -> list[np.ndarray]:
        """Return all that a step changes."""
        return [getattr(parameter, name) for _, _, parameter in self._bound for name in ("values", *_STATE)]

    def drop_unused_state(self) -> None:
        """Torch has none before its first step."""
        for tensor, _, parameter in self._bound:
            if not parameter.step[0]:
                del self._optimizer.state[tensor]


def _view_state(state: dict[str, torch.Tensor], tensor: torch.Tensor, parameter: Parameter) -> None:
    """Point `parameter` at the optimizer's state for `tensor`, which is made if there is none yet."""
    if not state:
        state.update(
            step=torch.zeros(()), exp_avg=torch.zeros_like(tensor), exp_avg_sq=torch.zeros_like(tensor)
        )
    if not state["exp_avg"].shape == state["exp_avg_sq"].shape == tensor.shape:
        what = "its state is for weights of another shape."
        raise ConfigError(Problem("optimizer", what, "Clear policy.optimizer.state.", code="stale-optimizer"))
    for name in _STATE:
        state[name] = state[name].to(torch.float32).contiguous()
        setattr(parameter, name, view_of(state[name]).reshape(-1))


# Whether the kernels would compute what torch does

_STOCK_POLICIES = [
    cls
    for algo in (ppo, ppo_mask, dqn, sac, td3, tqc)
    for cls in (algo.MlpPolicy, algo.CnnPolicy, algo.MultiInputPolicy)
]
_PLAIN_MODULES = (
    *(FlattenExtractor, CombinedExtractor, MlpExtractor, QNetwork, RunningScale),
    *(sac.policies.Actor, td3.policies.Actor, tqc.policies.Actor, tqc.policies.Critic, ContinuousCritic),
    *(nn.ModuleDict, nn.ModuleList, nn.Sequential, nn.Flatten, nn.Linear, *ACTIVATIONS),
)


def unsupported_reasons(
    policy: BasePolicy,
    trained: Mapping[Any, torch.optim.Optimizer],
    parent: type | None = None,
    needs_biases: bool = True,
) -> Iterator[str]:
    """Yield each reason why `policy` needs torch.

    :param trained: each part of it that an optimizer updates, with that optimizer
    :param parent: the class of ours that the kernels stand for. By default they stand for the stock ones.
    """
    if not _computes_as(type(policy), parent):
        yield f"the policy is a {type(policy).__name__}"
    for module in policy.modules():
        if module is not policy and type(module) not in _PLAIN_MODULES:
            yield f"the policy has a {type(module).__name__}"
        elif has_hooks(module) or is_patched(module):
            yield f"a {type(module).__name__} of the policy has a hook or a replaced method"
        elif isinstance(module, nn.Linear) and module.bias is None and needs_biases:
            yield "a layer has no bias"
        elif isinstance(module, nn.GELU) and module.approximate != "none":
            yield "GELU is approximated"
    for weights in policy.parameters():
        if not weights.is_contiguous():
            yield "some weights are not contiguous"
        if weights.device.type != "cpu" or weights.dtype != torch.float32:
            yield f"the weights are {str(weights.dtype).removeprefix('torch.')} on {weights.device}"
    for part, optimizer in trained.items():
        if any(not weights.requires_grad or has_hooks(weights) for weights in part.parameters()):
            yield "some weights are frozen, or have a hook"
        yield from optimizer_reasons(optimizer, list(part.parameters()))


def _computes_as(cls: type, parent: type | None) -> bool:
    """A subclass of ours does if it overrides no more than the constructor, whose work is checked apart."""
    if parent is None:
        return cls in _STOCK_POLICIES
    added = set(cls.__mro__) - set(parent.__mro__)
    return all(_methods_of(parent).isdisjoint(vars(base)) for base in added)


@cache
def _methods_of(cls: type) -> set[str]:
    return {"__call__", *(name for name in dir(cls) if not name.startswith(("__", "_abc")))}


def optimizer_reasons(optimizer: torch.optim.Optimizer, parameters: list[nn.Parameter]) -> Iterator[str]:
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
        self._policy = policy
        self._optimizers: list[tuple[nn.Module, Any]] = [
            (module, module.optimizer) for module in policy.modules() if "optimizer" in vars(module)
        ]
        self._tables = [table for module in policy.modules() for table in forward_tables(module)]
        self._tables += [table for _, optimizer in self._optimizers for table in step_tables(optimizer)]
        self._attributes = [vars(policy), *(vars(optimizer) for _, optimizer in self._optimizers)]
        self._parameters = list(policy.parameters())
        self._taken = self._take()

    def _take(self) -> list[int]:
        return [
            *map(id, chain.from_iterable(map(dict.values, filter(None, self._tables)))),
            *map(len, self._attributes),  # A replaced method is one more.
            *map(torch.Tensor.data_ptr, self._parameters),
            *training_marks(self._parameters),
        ]

    def matches(self, policy: BasePolicy) -> bool:
        has_them = all(module.optimizer is optimizer for module, optimizer in self._optimizers)
        return policy is self._policy and has_them and self._take() == self._taken
