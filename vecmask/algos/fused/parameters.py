"""Torch's layers and its Adam, as views that the kernels read and write."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from torch import nn

from vecmask.errors import ConfigError, Problem
from vecmask.kernels import arguments
from vecmask.kernels.actor import Features
from vecmask.kernels.arguments import Adam, Layer, Net, Parameter
from vecmask.nested import parts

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
    return Features(
        space, [key for key, part in parts(space).items() if normalize_images and is_image_space(part)]
    )


def is_plain_mlp(modules: Sequence[nn.Module]) -> bool:
    """Linear, activation, Linear, ..., Linear."""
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
        weights=_view(linear.weight),
        bias=np.zeros(0, np.float32) if linear.bias is None else _view(linear.bias),
        activation=arguments.IDENTITY if activation is None else ACTIVATIONS[type(activation)],
        alpha=getattr(activation, "negative_slope", getattr(activation, "alpha", 0.0)),
    )


def layers_of(mlp: Sequence[nn.Module]) -> list[Layer]:
    return list(map(layer_of, mlp[::2], [*mlp[1::2], None]))


def _view(tensor: object) -> np.ndarray:
    assert isinstance(tensor, torch.Tensor)
    return tensor.detach().numpy()


def gradients_of(mlp: Sequence[nn.Module], net: Net) -> Iterator[tuple[torch.Tensor, np.ndarray]]:
    """Each tensor of the MLP, with the array that `net` puts its gradient in."""
    for linear, trace in zip(mlp[::2], net.traces, strict=True):
        yield from zip(linear.parameters(), (trace.d_weights, trace.d_bias), strict=True)


class FusedAdam:
    """After a kernel's steps, the optimizer's state and each `.grad` are as torch's own would leave them."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer = optimizer
        self.settings = Adam(lr=0, beta1=0, beta2=0, eps=0, weight_decay=0, is_decoupled=0, max_grad_norm=0)
        self._last_settings: tuple[float, ...] = ()
        self._bound: list[tuple[torch.Tensor, torch.Tensor, Parameter, list[int]]] = []

    def bind(self, tensor: torch.Tensor, gradient: np.ndarray) -> Parameter:
        later = dict.fromkeys(_STATE, np.zeros(0, np.float32))
        parameter = Parameter(values=_view(tensor).reshape(-1), gradient=gradient.reshape(-1), **later)
        self._bound.append((tensor, torch.from_numpy(gradient), parameter, []))
        return parameter

    def prepare(self, max_grad_norm: float) -> None:
        """Take up what a schedule, a callback or `load_state_dict` has changed since the last steps."""
        group = self._optimizer.param_groups[0]
        decay = group["weight_decay"], group["decoupled_weight_decay"]
        if (
            settings := (group["lr"], *group["betas"], group["eps"], *decay, max_grad_norm)
        ) != self._last_settings:
            self._last_settings = tuple(map(float, settings))
            for name, value in zip(Adam.fields, self._last_settings, strict=True):
                setattr(self.settings, name, value)
        for tensor, gradient, parameter, addresses in self._bound:
            if not (state := self._optimizer.state[tensor]):
                state.update(
                    zip(
                        _STATE,
                        (torch.zeros(()), torch.zeros_like(tensor), torch.zeros_like(tensor)),
                        strict=True,
                    )
                )
            if (found := [state[name].data_ptr() for name in _STATE]) != addresses:
                if not state["exp_avg"].shape == state["exp_avg_sq"].shape == tensor.shape:
                    what = "its state is for weights of another shape."
                    raise ConfigError(Problem("optimizer", what, "Clear policy.optimizer.state."))
                for name in _STATE:
                    state[name] = state[name].to(torch.float32).contiguous()
                    setattr(parameter, name, _view(state[name]).reshape(-1))
                addresses[:] = found
            if tensor.grad is not gradient:
                tensor.grad = gradient

    def arrays(self) -> list[np.ndarray]:
        """All that a step changes."""
        return [
            getattr(parameter, name) for _, _, parameter, _ in self._bound for name in ("values", *_STATE)
        ]

    def drop_unused_state(self) -> None:
        """Torch has none before its first step."""
        for tensor, _, parameter, addresses in self._bound:
            if not parameter.step[0]:
                del self._optimizer.state[tensor], addresses[:]
