"""The log-probability and the entropy of each action distribution, and their gradients at the net's output z.

Each function adds to `statistics[LOG_PROB]` and `statistics[ENTROPY]`, writes d log p / dz into `scores`,
and replaces z by dH / dz.
"""

import math

import numpy as np

from vecmask.kernels.arguments import (
    BERNOULLI,
    CATEGORICAL,
    STATE_DEPENDENT,
    ActorCritic,
    Distribution,
    Floats,
    Ints,
    Matrix,
    Rollout,
)
from vecmask.kernels.source.intrinsics import matrix
from vecmask.kernels.source.jit import kernel
from vecmask.kernels.source.layers import exp, sigmoid
from vecmask.kernels.source.linear_algebra import HALF, ONE, ZERO, add_to, dot, fill

LOG_PROB, ENTROPY, D_LOG_PROB, _TOP, _TOTAL, _OWN_ENTROPY, _TAKEN = range(7)
"""The rows of `statistics`."""

_LEAST_VARIANCE = np.float32(1e-6)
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
    variances: Matrix,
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
        elif distribution.kind == STATE_DEPENDENT:
            _state_dependent(outputs, output_scores, statistics, rows.size, variances[dimension])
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


# gSDE (Raffin et al., 2021, https://arxiv.org/abs/2005.05719): the noise is h W, with W drawn from N(0, S^2)


@kernel
def work_out_variances(policy: ActorCritic, n: int) -> None:
    """v = h^2 S^2, where h is the input of the actor's last layer in `n` columns, and S = exp(log_std)."""
    squares, variances, log_std = policy.squares, policy.variances, policy.distribution.log_std
    hidden = matrix(policy.actor.traces[-2].outputs, squares.shape[0], n)
    for i in range(variances.shape[0]):
        fill(variances[i], _LEAST_VARIANCE)
    for k in range(squares.shape[0]):
        for j in range(n):
            squares[k, j] = hidden[k, j] * hidden[k, j]
        for i in range(variances.shape[0]):
            weight = exp(log_std[k * variances.shape[0] + i]) ** 2
            for j in range(n):
                variances[i, j] += weight * squares[k, j]


@kernel
def _state_dependent(z: Matrix, scores: Matrix, statistics: Matrix, n: int, variances: Floats) -> None:
    """A Gaussian with a variance for each row. No gradient goes from that into the net."""
    for j in range(n):
        error, c = statistics[_TAKEN, j] - z[0, j], HALF * math.log(variances[j]) + _LOG_ROOT_2_PI
        statistics[LOG_PROB, j] -= HALF * error * error / variances[j] + c
        statistics[ENTROPY, j] += HALF + c
        z[0, j], scores[0, j] = ZERO, error / variances[j]


@kernel
def add_gradient_of_variances(policy: ActorCritic, scores: Matrix, d_entropy: np.float32, n: int) -> None:
    """d log p / dv = (score^2 - 1 / v) / 2,  dH / dv = 1 / (2 v),  dv / d log_std = 2 h^2 S^2"""
    d_log_prob, slopes, n_actions = policy.statistics[D_LOG_PROB], policy.statistics[_TOP], scores.shape[0]
    for i in range(n_actions):
        for j in range(n):
            slopes[j] = (
                d_log_prob[j] * scores[i, j] ** 2 + (d_entropy - d_log_prob[j]) / policy.variances[i, j]
            )
        for k in range(policy.squares.shape[0]):
            weight = exp(policy.distribution.log_std[k * n_actions + i]) ** 2
            policy.d_log_std[k * n_actions + i] += weight * dot(slopes[:n], policy.squares[k])
