"""Running statistics inside a policy, for inputs that `VecNormalize` would scale slot by slot.

Most features become standard scores. One that those would flatten, such as a deadline with 1e9 for "none",
or that float32 cannot resolve, such as a timestamp, follows a rising curve that is fitted to its values.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from vecmask.kernels.set_actor import Curve
from vecmask.kernels.set_arguments import LARGEST

CLIP = 10.0
"""The bound of a scaled feature."""
_STRAIGHT_CLIP = 1e6
"""The same for a linear rule. Only a value that stands for infinity comes near it."""
_KNOTS = 16
_REFIT_AT = 0.15
"""A curve stays until it is off by this much, so that the net's inputs do not move with every sample."""

_FAIR_SPAN = 0.2
"""See `_crowding`. A uniform or normal feature has a span of about 1, and an exponential one of 0.6."""
_REACH = 6
"""A curve rises evenly for so many robust deviations from the median, also where no value has been seen."""

_SAMPLE_ROWS = 1024
_FEWEST_SAMPLE_ROWS = 64
_SAMPLE_VALUES = 2**17
_UPDATES_IN_A_SAMPLE = 16
_BOUND = 1e100
"""The statistics take this for anything larger, infinity too. Its square is finite."""


class RunningScale(nn.Module):
    """Brings each feature on the last axis to order one. It changes only in `update`, never in a rollout.

    What needs float64 is in NumPy and not in buffers, since some devices have no such type.

    :param is_straight: each score is a straight line of its feature, as a linear rule needs
    :ivar curves: by feature. For those, `mean` and `scale` are 0 and 1.
    :ivar moments: the count, the mean and the variance of each feature
    :ivar sample: rows of the last batches, the newest first
    """

    mean: Tensor
    scale: Tensor

    def __init__(self, width: int, is_straight: bool = False) -> None:
        super().__init__()
        self.is_straight = is_straight
        self.clip = _STRAIGHT_CLIP if is_straight else CLIP
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("scale", torch.ones(width))
        self.curves: dict[int, Curve] = {}
        self.moments = np.zeros((3, width))
        self.sample = np.zeros((0, width))

    def forward(self, values: Tensor) -> Tensor:
        inputs = values.float()
        for feature, curve in self.curves.items():
            is_feature = torch.arange(len(self.mean), device=values.device) == feature
            inputs = torch.where(is_feature, _along(curve, values.narrow(-1, feature, 1)), inputs)
        return ((inputs - self.mean).clamp(-LARGEST, LARGEST) * self.scale).clamp(-self.clip, self.clip)

    @np.errstate(all="ignore")
    def update(self, rows: np.ndarray, features: np.ndarray) -> None:
        """Take in those rows that have no NaN, and scale the features with these numbers by them."""
        rounding = np.finfo(rows.dtype).eps
        rows = rows[~np.isnan(rows).any(1)].astype(float).clip(-_BOUND, _BOUND)
        if not rows.size:
            return
        self._add_to_moments(rows)
        self._add_to_sample(rows)
        mean, deviation = self.moments[1, features], np.sqrt(self.moments[2, features])
        # What has never varied has taught the weights nothing, so it stays out when it does, at another size.
        varies = deviation > rounding * abs(mean)
        fits_float32 = (abs(mean) < 1e4 * deviation) & (deviation > 1e-30) & (deviation < 1e30)
        crowding = np.zeros(len(features))
        if not self.is_straight:
            crowding = _crowding(self.sample[:, features], deviation)

        had_curve = np.isin(features, list(self.curves))
        keeps_curve = had_curve & np.isnan(crowding)  # It has been constant of late, which tells nothing new.
        has_curve = keeps_curve | (varies & ((crowding > 0) | ~fits_float32))
        for feature in features[had_curve & ~has_curve].tolist():
            del self.curves[feature]
        for index in np.flatnonzero(has_curve & ~keeps_curve):
            self._fit_curve(int(features[index]), np.nan_to_num(crowding[index]))

        is_standard = varies & ~has_curve
        self.mean[features] = torch.from_numpy(np.where(is_standard, mean, 0)).to(self.mean)
        self.scale[features] = torch.from_numpy(np.where(is_standard, 1 / deviation, 0)).to(self.scale)
        self.scale[features[has_curve]] = 1

    def _add_to_moments(self, rows: np.ndarray) -> None:
        count, mean, variance = self.moments
        from_first = rows - rows[0]  # So a constant has a variance of exactly 0.
        shift = rows[0] - mean + from_first.mean(0)
        share = len(rows) / (count + len(rows))
        variance = (1 - share) * (variance + share * shift**2) + share * from_first.var(0)
        self.moments = np.stack([count + len(rows), mean + share * shift, variance])

    def _add_to_sample(self, rows: np.ndarray) -> None:
        size = int(np.clip(_SAMPLE_VALUES // rows.shape[1], _FEWEST_SAMPLE_ROWS, _SAMPLE_ROWS))
        n_new = max(size - len(self.sample), size // _UPDATES_IN_A_SAMPLE)
        order = np.random.default_rng(int(self.moments[0].max())).permutation(len(rows))
        self.sample = np.concatenate([rows[order[:n_new]], self.sample])[:size]

    def _fit_curve(self, feature: int, crowding: float) -> None:
        """The standard score gives way to a robust one as far as it crowds the values together."""
        _, mean, variance = self.moments[:, feature]
        deviation = np.sqrt(variance)
        if self.is_straight:
            ends = np.array([-self.clip, self.clip])
            self.curves[feature] = Curve(mean + ends * deviation, ends)
            return
        robust = _robust_scores(self.sample[:, feature], deviation)
        values = np.union1d(robust.knots, [mean - CLIP * deviation, mean + CLIP * deviation])
        standard = ((values - mean) / deviation).clip(-CLIP, CLIP)
        heights = (1 - crowding / 2) * standard + crowding * robust.at(values)
        if feature not in self.curves or abs(self.curves[feature].at(values) - heights).max() > _REFIT_AT:
            self.curves[feature] = _with_few_knots(Curve(values, heights))

    def lines(self) -> tuple[np.ndarray, np.ndarray]:
        """Return each feature's slope and the value that scores 0, for a scale that `is_straight`."""
        slopes, zeros = self.scale.cpu().double().numpy(), self.mean.cpu().double().numpy()
        for feature, (knots, heights) in self.curves.items():
            slopes[feature] = np.ptp(heights) / np.ptp(knots)
            zeros[feature] = knots.mean()
        return slopes, zeros

    def get_extra_state(self) -> Tensor:
        """Return the moments, the curves and the sample as one table of integers, which any device holds."""
        curves = np.full((2 * _KNOTS, self.moments.shape[1]), np.nan)
        for feature, (knots, heights) in self.curves.items():
            curves[: len(knots), feature] = knots
            curves[_KNOTS : _KNOTS + len(knots), feature] = heights
        return torch.from_numpy(np.concatenate([self.moments, curves, self.sample]).view(np.int64))

    def set_extra_state(self, state: Tensor) -> None:
        table = state.cpu().numpy().view(float).copy()
        self.moments, knots, heights, self.sample = np.split(table, [3, 3 + _KNOTS, 3 + 2 * _KNOTS])
        self.curves.clear()  # The compiled actor holds this very dict.
        for feature in np.flatnonzero(~np.isnan(knots[0])).tolist():
            is_used = ~np.isnan(knots[:, feature])
            self.curves[feature] = Curve(knots[is_used, feature], heights[is_used, feature])

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        """A file that has only float32 moments has no curves, and so acts by its `mean` and `scale`."""
        if f"{prefix}moments" in state_dict:
            moments = state_dict.pop(f"{prefix}moments").cpu().double().numpy()
            # Those of a feature that was left out may have overflowed, or have rounded its differences away.
            is_sound = np.isfinite(moments).all(0) & (state_dict[f"{prefix}scale"].cpu().numpy() != 0)
            upgraded = RunningScale(moments.shape[1])
            upgraded.moments = np.where(is_sound, moments, 0)
            state_dict[f"{prefix}_extra_state"] = upgraded.get_extra_state()
        super()._load_from_state_dict(state_dict, prefix, *args)


def _along(curve: Curve, values: Tensor) -> Tensor:
    """Return `curve.at` of a column in torch, as a sum of ramps, which ONNX can express."""
    device = "cpu" if values.is_mps else values.device
    starts = torch.tensor(curve.knots[:-1], device=device)
    ends = torch.tensor(curve.knots[1:], device=device)
    rises = torch.tensor(np.diff(curve.heights), device=device)
    within = values.to(device).double().maximum(starts).minimum(ends)
    heights = ((within - starts) / (ends - starts) * rises).sum(-1, keepdim=True) + float(curve.heights[0])
    return heights.float().to(values.device)


def _noise(deviation: Any) -> Any:
    """Return the distance within which values differ only by an env's own rounding."""
    return 1e-12 * np.minimum(deviation, 1)


def _crowding(sample: np.ndarray, deviation: np.ndarray) -> np.ndarray:
    """Rate each column, from 0 where standard scores tell its values apart to 1 where they do not.

    The span is the range of scores that it would have if every gap between its distinct values were as narrow
    as the narrowest quarter. A column with no gap gets NaN.
    """
    gaps = np.diff(np.sort(sample, 0), axis=0, append=np.nan)
    is_gap = gaps > _noise(deviation)
    n_gaps = is_gap.sum(0)
    gaps = np.sort(np.where(is_gap, gaps, np.nan), 0)
    narrow = np.take_along_axis(gaps, n_gaps[None] // 4, 0)[0]
    return np.maximum(1 - narrow * n_gaps / deviation / _FAIR_SPAN, 0)


def _robust_scores(sample: np.ndarray, deviation: float) -> Curve:
    """Average two scores that no outlier moves: a value's rank, and its distance from the median."""
    sample = np.sort(sample)
    firsts = np.flatnonzero(np.diff(sample, prepend=-np.inf) > _noise(deviation))
    values, counts = sample[firsts], np.diff(firsts, append=len(sample))
    if len(values) == 1:
        return Curve(values, np.zeros(1))
    # A step goes by the rarer of its two ends, so that a frequent sentinel leaves the range to the others.
    steps = np.log1p(np.minimum(counts[:-1], counts[1:]))
    ranks = np.append(0, steps.cumsum()) / steps.sum()
    low, median, high = np.interp([0.25, 0.5, 0.75], ranks, values)
    spread = max(min(median - low, high - median) / 0.8, np.spacing(abs(median)))
    knots = np.union1d(values, [median - _REACH * spread, median + _REACH * spread])
    by_rank = (np.interp(knots, values, ranks) - 0.5) * np.sqrt(12)
    by_distance = ((knots - median) / spread).clip(-_REACH, _REACH)
    return Curve(knots, (by_rank + by_distance) / 2)


def _with_few_knots(curve: Curve) -> Curve:
    """From its two ends, add the knot that is missed the most (Douglas and Peucker, 1973)."""
    kept = [0, len(curve.knots) - 1]
    while True:
        simpler = Curve(curve.knots[kept], curve.heights[kept])
        errors = abs(simpler.at(curve.knots) - curve.heights)
        if len(kept) == _KNOTS or errors.max() < 1e-3:
            return simpler
        kept = sorted([*kept, int(errors.argmax())])
