"""The log-probability and the entropy of each action distribution, and their gradients at the net's output z.

Each function adds to `statistics[LOG_PROB]` and `statistics[ENTROPY]`, writes d log p / dz into `scores`,
and replaces z by dH / dz.
"""

import math

import numpy as np

from vecmask.kernels.arguments import BERNOULLI, CATEGORICAL, Distribution, Ints, Matrix, Rollout
from vecmask.kernels.source.jit import kernel
from vecmask.kernels.source.layers import exp, sigmoid
from vecmask.kernels.source.linear_algebra import HALF, ONE, ZERO, add_to, fill

LOG_PROB, ENTROPY, D_LOG_PROB, _TOP, _TOTAL, _OWN_ENTROPY, _TAKEN = range(7)
"""The rows of `statistics`."""

_ILLEGAL_LOGIT = np.float32(-1e8)
_LOG_ROOT_2_PI = np.float32(0.5 * math.log(2 * math.pi))


@kernel
def evaluate_actions(
    distribution: Distribution,
    rollout: Rollout,
    rows: Ints,
    wanted: Ints,
    z: Matrix,
    scores: Matrix,
    statistics: Matrix,
) -> None:
    """The dimensions of an action are independent, so their log-probabilities and entropies add up."""
    fill(statistics[LOG_PROB], ZERO)
    fill(statistics[ENTROPY], ZERO)
    if rollout.masks.shape[1]:
        for i in range(wanted.size):
            for column in range(rows.size):
                z[i, column] = z[i, column] if rollout.masks[rows[column], wanted[i]] else _ILLEGAL_LOGIT

    first = start = 0
    for dimension in range(distribution.ends.size):
        end, last = distribution.ends[dimension], first
        while last < wanted.size and wanted[last] < end:
            last += 1
        for column in range(rows.size):
            statistics[_TAKEN, column] = rollout.actions[rows[column], dimension]
        outputs, output_scores = z[first:last], scores[first:last]
        if distribution.kind == CATEGORICAL:
            _categorical(outputs, output_scores, statistics, rows.size, wanted[first:last], start)
        elif distribution.kind == BERNOULLI:
            _bernoulli(outputs, output_scores, statistics, rows.size)
        else:
            _gaussian(outputs, output_scores, statistics, rows.size, distribution.log_std[dimension])
        first, start = last, end


@kernel
def _categorical(z: Matrix, scores: Matrix, statistics: Matrix, n: int, outputs: Ints, start: int) -> None:
    """log p = z - logsumexp(z),  H = -sum(p log p)

    d log p(a) / dz = onehot(a) - p,  dH / dz = -p (log p + H)
    """
    top, total, entropy = statistics[_TOP], statistics[_TOTAL], statistics[_OWN_ENTROPY]
    log_prob, taken, p = statistics[LOG_PROB], statistics[_TAKEN], scores
    for j in range(n):
        top[j], total[j], entropy[j] = -np.inf, ZERO, ZERO
    for i in range(outputs.size):
        for j in range(n):
            top[j] = z[i, j] if z[i, j] > top[j] else top[j]
    for i in range(outputs.size):
        for j in range(n):
            z[i, j] -= top[j]
            p[i, j] = exp(z[i, j])
            total[j] += p[i, j]
    for j in range(n):
        top[j], total[j] = math.log(total[j]), ONE / total[j]
    for i in range(outputs.size):
        for j in range(n):
            z[i, j] -= top[j]
            p[i, j] *= total[j]
            entropy[j] -= p[i, j] * z[i, j]
    for i in range(outputs.size):
        choice = np.float32(outputs[i] - start)
        for j in range(n):
            log_p, is_taken = z[i, j], ONE if taken[j] == choice else ZERO
            log_prob[j] += is_taken * log_p
            z[i, j], scores[i, j] = -p[i, j] * (log_p + entropy[j]), is_taken - p[i, j]
    add_to(statistics[ENTROPY][:n], entropy)


@kernel
def _bernoulli(z: Matrix, scores: Matrix, statistics: Matrix, n: int) -> None:
    """log p(a) = a z - softplus(z),  H = softplus(z) - z p

    d log p(a) / dz = a - p,  dH / dz = -z p (1 - p)
    """
    for j in range(n):
        logit, action = z[0, j], statistics[_TAKEN, j]
        p, softplus = sigmoid(logit), max(logit, ZERO) + math.log(ONE + exp(-abs(logit)))
        statistics[LOG_PROB, j] += action * logit - softplus
        statistics[ENTROPY, j] += softplus - logit * p
        z[0, j], scores[0, j] = -logit * p * (ONE - p), action - p


@kernel
def _gaussian(z: Matrix, scores: Matrix, statistics: Matrix, n: int, log_std: np.float32) -> None:
    """log p(a) = -u^2 / 2 - c,  H = 1 / 2 + c,  d log p(a) / dz = u / std

    Here u = (a - z) / std, and c = log(std sqrt(2 pi)).
    """
    per_std, c = exp(-log_std), log_std + _LOG_ROOT_2_PI
    for j in range(n):
        u = (statistics[_TAKEN, j] - z[0, j]) * per_std
        statistics[LOG_PROB, j] -= HALF * u * u + c
        statistics[ENTROPY, j] += HALF + c
        z[0, j], scores[0, j] = ZERO, u * per_std
