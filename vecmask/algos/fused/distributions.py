"""The action distributions: how to sample them, and the gradients of their log-probability and entropy.

`pick` takes the net's output as `(batch, width)`. `evaluate` and `gradient` take everything as
`(width, batch)`, where NumPy reduces over the actions fastest.
"""

import math
from typing import Protocol

import numpy as np
import torch

from vecmask.masks.layout import MaskLayout
from vecmask.policies.masking import ILLEGAL_LOGIT

Masks = np.ndarray | None

_NEVER = np.array(-np.inf, np.float32)
_ILLEGAL_LOGIT = np.array(ILLEGAL_LOGIT, np.float32)


class Distribution(Protocol):
    def noise(self, *shape: int) -> np.ndarray:
        """What `pick` needs in order to sample. From torch's generator, as stock's samples are."""

    def pick(self, output: np.ndarray, masks: Masks, noise: np.ndarray | None) -> np.ndarray:
        """Samples, or without noise the modes."""

    def evaluate(self, output: np.ndarray, illegal: Masks, actions: np.ndarray) -> tuple[np.ndarray, float]:
        """Each action's log-probability, and the sum of the entropies. It may overwrite `output`."""

    def gradient(self, d_log_prob: np.ndarray, d_entropy: float) -> np.ndarray:
        """The loss's gradient at the last `evaluate`'s output, given those at its two results."""


def _uniform(*shape: int) -> np.ndarray:
    """Never 0 or 1, so that its logarithms are finite."""
    return torch.rand(shape, dtype=torch.float32).numpy().clip(1e-20)


class Categorical:
    """One softmax for each dimension of the action, over its legal values."""

    def __init__(self, layout: MaskLayout) -> None:
        sizes = np.array(layout.sizes)
        self._single = len(sizes) == 1
        self._starts = sizes.cumsum() - sizes
        self._dimension_of = np.repeat(np.arange(len(sizes)), sizes)
        # Each dimension's columns, padded with its last. `argmax` takes the first of equals.
        self._columns = self._starts[:, None] + np.minimum(np.arange(sizes.max()), sizes[:, None] - 1)
        self._offsets = np.zeros((1, 0), np.intp)

    def noise(self, *shape: int) -> np.ndarray:
        """argmax(logits + Gumbel noise) is a sample of softmax(logits)."""
        return -np.log(-np.log(_uniform(*shape)))

    def pick(self, output: np.ndarray, masks: Masks, noise: np.ndarray | None) -> np.ndarray:
        scores = output if noise is None else output + noise
        if masks is not None:
            scores = np.where(masks, scores, _NEVER)
        return (scores if self._single else scores[:, self._columns]).argmax(-1)

    def _over_each_dimension(self, operation: np.ufunc, values: np.ndarray) -> np.ndarray:
        if self._single:
            return operation.reduce(values)
        return operation.reduceat(values, self._starts).take(self._dimension_of, 0)

    def evaluate(self, output: np.ndarray, illegal: Masks, actions: np.ndarray) -> tuple[np.ndarray, float]:
        """log p = z - logsumexp(z),  H = -sum(p log p)"""
        log_p, batch = output, output.shape[1]
        if illegal is not None:
            np.copyto(log_p, _ILLEGAL_LOGIT, where=illegal)
        log_p -= self._over_each_dimension(np.maximum, log_p)
        p = np.exp(log_p)
        total = self._over_each_dimension(np.add, p)
        p /= total
        log_p -= np.log(total)
        if self._offsets.shape[1] != batch:
            self._offsets = self._starts[:, None] * batch + np.arange(batch)
        self._p, self._log_p, self._taken = p, log_p, actions * batch + self._offsets
        log_probs = log_p.take(self._taken)
        entropy = -float(p.ravel().dot(log_p.ravel()))
        return log_probs[0] if self._single else np.add.reduce(log_probs), entropy

    def gradient(self, d_log_prob: np.ndarray, d_entropy: float) -> np.ndarray:
        """d log p(a) / dz = onehot(a) - p,  dH / dz = -p (log p + H)"""
        p, weight = self._p, -d_log_prob
        if d_entropy:
            weight = weight - d_entropy * (self._log_p - self._over_each_dimension(np.add, p * self._log_p))
        p *= weight
        p.ravel()[self._taken] += d_log_prob
        return p


class Bernoulli:
    """One logit for each bit: MultiBinary actions without masks."""

    def noise(self, *shape: int) -> np.ndarray:
        """z + logistic noise is above 0 with probability sigmoid(z)."""
        uniform = _uniform(*shape)
        return np.log(uniform) - np.log1p(-uniform)

    def pick(self, output: np.ndarray, masks: Masks, noise: np.ndarray | None) -> np.ndarray:
        return ((output if noise is None else output + noise) > 0).astype(np.float32)

    def evaluate(self, output: np.ndarray, illegal: Masks, actions: np.ndarray) -> tuple[np.ndarray, float]:
        """log p(a) = a z - softplus(z),  H = softplus(z) - z sigmoid(z)"""
        softplus = np.logaddexp(0, output)
        self._z, self._p, self._actions = output, np.exp(output - softplus), actions
        return np.add.reduce(actions * output - softplus), float((softplus - output * self._p).sum())

    def gradient(self, d_log_prob: np.ndarray, d_entropy: float) -> np.ndarray:
        """d log p(a) / dz = a - p,  dH / dz = -z p (1 - p)"""
        d_output = (self._actions - self._p) * d_log_prob
        if d_entropy:
            d_output -= d_entropy * self._z * self._p * (1 - self._p)
        return d_output


class Gaussian:
    """The net gives the mean. `log_std` is a parameter, whose gradient goes into `d_log_std`."""

    def __init__(self, log_std: np.ndarray, d_log_std: np.ndarray | None = None) -> None:
        self._log_std, self._d_log_std = log_std, d_log_std

    def noise(self, *shape: int) -> np.ndarray:
        return torch.randn(shape, dtype=torch.float32).numpy()

    def pick(self, output: np.ndarray, masks: Masks, noise: np.ndarray | None) -> np.ndarray:
        return output if noise is None else output + noise * np.exp(self._log_std)

    def evaluate(self, output: np.ndarray, illegal: Masks, actions: np.ndarray) -> tuple[np.ndarray, float]:
        """log p(a) = -u^2 / 2 - c,  H = 1 / 2 + c,  with u = (a - mean) / std and c = log(std sqrt(2 pi))"""
        width, batch = output.shape
        self._std = np.exp(self._log_std)[:, None]
        self._u = (actions - output) / self._std
        self._squares = np.square(self._u)
        log_scale = sum(self._log_std.tolist()) + width * 0.5 * math.log(2 * math.pi)
        return -0.5 * np.add.reduce(self._squares) - log_scale, batch * (0.5 * width + log_scale)

    def gradient(self, d_log_prob: np.ndarray, d_entropy: float) -> np.ndarray:
        """d log p / d mean = u / std,  d log p / d log_std = u^2 - 1,  dH / d log_std = 1"""
        np.add((self._squares - 1).dot(d_log_prob), d_entropy * len(d_log_prob), self._d_log_std)
        return self._u / self._std * d_log_prob
