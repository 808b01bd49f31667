"""All of a net's weights in one array, so that clipping is one dot product and Adam one pass."""

import math
from typing import Any

import numpy as np
import torch

from vecmask.algos.internals import fused_adam

WEIGHTS, GRADIENTS = 0, 1


class FlatParameters:
    """Four rows: weights, gradients, and Adam's two moments. Layers lay out their own columns."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer = optimizer
        self.size = sum(parameter.numel() for parameter in optimizer.param_groups[0]["params"])
        self._rows = np.zeros((4, self.size), np.float32)
        self._reserved = 0
        self._bound: list[tuple[torch.Tensor, np.ndarray]] = []
        self._gradients = self._rows[GRADIENTS]
        self._steps, self._divisor = np.zeros((2, 1), np.float32)
        rows = [[torch.from_numpy(row)] for row in self._rows]
        self._tensors: Any = (*rows, [], [torch.from_numpy(self._steps)[0]])
        self._divisor_tensor = torch.from_numpy(self._divisor)[0]
        self._settings: dict[str, Any] = {}

    def reserve(self, *shape: int) -> np.ndarray:
        """A view of shape `(4, *shape)`."""
        start, self._reserved = self._reserved, self._reserved + math.prod(shape)
        return self._rows[:, start : self._reserved].reshape(4, *shape)

    def bind(self, parameter: torch.Tensor, view: np.ndarray) -> None:
        self._bound.append((parameter, view))

    def load(self) -> None:
        """Copy in the torch policy's weights, and its optimizer's state and settings."""
        for parameter, view in self._bound:
            state = self._optimizer.state.get(parameter)
            view[WEIGHTS] = parameter.detach().numpy()
            view[2], view[3] = (state["exp_avg"].numpy(), state["exp_avg_sq"].numpy()) if state else (0, 0)
            self._steps[0] = float(state["step"]) if state else 0
        self.load_settings()

    def load_settings(self) -> None:
        group = self._optimizer.param_groups[0]
        self._settings = {
            **{name: float(group[name]) for name in ("lr", "eps", "weight_decay")},
            **dict(zip(("beta1", "beta2"), map(float, group["betas"]), strict=True)),
            **{"amsgrad": False, "maximize": False, "grad_scale": self._divisor_tensor},
        }

    def store(self) -> None:
        """Copy them back, leaving the policy and the optimizer as torch's own steps would have."""
        for parameter, view in self._bound if self._steps[0] else ():
            weights, gradient, first, second = (torch.from_numpy(row.copy()) for row in view)
            parameter.detach().copy_(weights)
            parameter.grad = gradient
            step = torch.tensor(self._steps[0])
            self._optimizer.state[parameter].update(step=step, exp_avg=first, exp_avg_sq=second)

    def share(self) -> None:
        """Make the torch weights views of ours. Only the optimizer's state then waits for `store`."""
        for parameter, view in self._bound:
            parameter.data = torch.from_numpy(view[WEIGHTS])

    def unshare(self) -> None:
        """Give them memory of their own again."""
        for parameter, view in self._bound:
            if parameter.is_cpu and parameter.data_ptr() == view[WEIGHTS].ctypes.data:
                parameter.data = torch.from_numpy(view[WEIGHTS].copy())
            else:
                view[WEIGHTS] = parameter.detach().cpu().numpy()  # Someone has put other weights in.
        self.store()

    def are_finite(self) -> bool:
        return bool(np.isfinite(self._rows[WEIGHTS]).all())

    def step(self, max_grad_norm: float) -> None:
        """g <- g / max(1, |g| / max_grad_norm), then Adam.

        Both by torch's fused kernel: one pass, where NumPy would need a dozen.
        """
        norm = math.sqrt(self._gradients.dot(self._gradients)) + 1e-6
        self._divisor[0] = max(norm / max_grad_norm, 1.0) if max_grad_norm else math.inf
        self._steps[0] += 1
        fused_adam(*self._tensors, **self._settings)
