"""Counting how values lie on their quantizer's grid, to notice inputs on another scale and ranges that are stale."""

import math
import warnings
from collections.abc import Iterable

import numpy as np

from .._base import AccuracyWarning
from ..backend_api import Array

# A value counts as clipped if it is beyond an end by this share of the range's width, and by a step.
_MARGIN = 0.05
# Fewer clipped values may be one unusual sample, unless they are beyond an end by the whole width.
FEWEST_CLIPPED = 32
# An input is too small if it has this many nonzero values, all within this share of the range and this many steps of 0.
_FEWEST_SMALL, _SMALL_SHARE, _SMALL_STEPS = 1024, 0.01, 3
_COUNTED_AT_ONCE = 2**13
# Inside a model, a range is too narrow if it clips this share. With fewer steps than these, a good one may.
MOST_CLIPPED_INSIDE, FEWEST_STEPS_INSIDE = 0.25, 127
# A softmax is too flat if it stays within these steps of 0, and rounding adds this share of its power.
FEWEST_PEAK_STEPS, _MOST_PROBABILITY_NOISE = 16, 0.1


def sampling_stride(least: int, length: int) -> int:
    """A stride that shares no factor with `length`, or it would always land on the same few features."""
    stride = max(1, least)
    while math.gcd(stride, length) > 1:
        stride += 1
    return stride


class InputFit:
    """The counts for one input, over all its batches. Zeros are left out: they fit any grid, and fill many images.

    Args:
        scale, zero_point: Scalars, or one for each channel on the last axis.
    """

    _MOST_CLIPPED = 1 / 3  # so that -1..1 in place of 0..1 counts
    _MOST_FAR = 0.05  # of values beyond an end by the whole width, as when one feature has another unit
    _ADVICE = "Scale the inputs as they were scaled in calibration or training, or calibrate on inputs like these."

    def __init__(self, name: str, scale: Array | float, zero_point: Array | int, qmin: int, qmax: int) -> None:
        self._name, self._step = name, np.asarray(scale, np.float64)
        self._low, self._high = (qmin - zero_point) * self._step, (qmax - zero_point) * self._step
        self._margin = self._step * max(1, _MARGIN * (qmax - qmin))
        self._most_clipped = self._MOST_CLIPPED if qmax - qmin >= FEWEST_STEPS_INSIDE else 0.5
        self._most_far = self._MOST_FAR if qmax - qmin >= FEWEST_STEPS_INSIDE else 1.0
        self._nonzero = self._clipped = self._far = 0
        self._least, self._most = math.inf, -math.inf

    def add(self, x: Array) -> None:
        if not x.size or x.shape[x.ndim - self._step.ndim :] != self._step.shape:
            return
        self._least = min(self._least, float(np.fmin.reduce(x, None)))
        self._most = max(self._most, float(np.fmax.reduce(x, None)))
        rows = x.reshape(-1, *self._step.shape)
        stride = sampling_stride(x.size // _COUNTED_AT_ONCE, len(rows))
        rows, weight = rows[::stride], min(stride, len(rows))
        is_clipped = (rows < self._low - self._margin) | (rows > self._high + self._margin)
        self._nonzero += weight * int(np.count_nonzero(rows))
        self._clipped += weight * int(np.count_nonzero(is_clipped))
        width = self._high - self._low
        self._far += weight * int(np.count_nonzero((rows < self._low - width) | (rows > self._high + width)))

    def problem(self) -> str | None:
        if not self._nonzero:
            return None
        low, high = float(self._low.min()), float(self._high.max())
        is_far = max(low - self._least, self._most - high) > high - low
        are_many = self._clipped > self._most_clipped * self._nonzero and (is_far or self._clipped >= FEWEST_CLIPPED)
        if are_many or self._far > max(self._most_far * self._nonzero, FEWEST_CLIPPED):
            what = f"{self._clipped / self._nonzero:.0%} of the nonzero values of {self._name} are clipped"
        elif self._is_too_small(max(-low, high)):
            what = f"The values of {self._name} use less than {_SMALL_SHARE:.0%} of its range"
        else:
            return None
        return (
            f"{what}: they span {self._least:.3g}..{self._most:.3g}, and its quantizer covers {low:.3g}..{high:.3g}. "
            + self._ADVICE
        )

    def _is_too_small(self, reach: float) -> bool:
        small = min(_SMALL_SHARE * reach, _SMALL_STEPS * float(self._step.min()))
        return self._nonzero >= _FEWEST_SMALL and 0 <= max(-self._least, self._most) < small


class InnerFit(InputFit):
    """The counts for a value inside the model. A small one is no fault, since a branch may have nothing to add."""

    _MOST_CLIPPED = _MOST_FAR = MOST_CLIPPED_INSIDE
    _ADVICE = (
        "The range was measured with other weights, or on inputs of another kind or length. Call mq.calibrate on "
        "inputs like these. If training has outgrown the range, end its spec in '/minmax', which never lags."
    )

    def add(self, x: Array) -> None:
        super().add(np.where(np.isfinite(x), x, 0))  # no range would hold a masked score of -inf

    def _is_too_small(self, reach: float) -> bool:
        return False


class ProbabilityFit(InputFit):
    """The rounding of a softmax's result. The longer its axis, the smaller its values."""

    _signal = _error = 0.0

    def add(self, x: Array) -> None:
        x = np.nan_to_num(x.astype(np.float64))
        rounded = np.clip(np.round(x / self._step) * self._step, self._low, self._high)
        self._signal, self._error = self._signal + np.sum(x**2), self._error + np.sum((rounded - x) ** 2)
        self._most = max(self._most, x.max(initial=0))

    def problem(self) -> str | None:
        if self._error <= _MOST_PROBABILITY_NOISE * self._signal or self._most > FEWEST_PEAK_STEPS * self._step.max():
            return None
        return (
            f"The probabilities at {self._name} collapse to a few codes, because none is above {self._most:.3g}. "
            "Give that softmax 'uint16/minmax' in an override, and calibrate on inputs as large as these."
        )


def warn_of_misfit(fits: Iterable[InputFit], otherwise: str | None = None) -> None:
    """Give at most one warning. Call this directly from the function that the user called."""
    if problem := next(filter(None, (fit.problem() for fit in fits)), otherwise):
        warnings.warn(problem, AccuracyWarning, stacklevel=3)
