"""Observers for calibration. Each finds a range from a stream of NumPy batches, in bounded memory.

An observer's `result` is the quantizer's new state, which is empty if the data had no finite value.
"""

import numpy as np

from ..backend_api import Array
from . import ranges, state, weight_ranges
from .scheme import Scheme

# A histogram bin holds the floats with the same sign, exponent and top 10 mantissa bits. A bin is therefore at most
# 0.1% as wide as its values, and no rebinning is needed when the range grows.
_DROPPED_BITS = 13
_KEPT_BITS = 32 - _DROPPED_BITS
_BARELY_SEEN = 2.0**-14


class ActivationObserver:
    """Finds a range that depends on the values alone, and not on their order or their batches.

    Attributes:
        has_finite, has_other: Whether it has seen any finite value, and any NaN or infinity.
    """

    def __init__(self, scheme: Scheme, shape: tuple[int, ...]) -> None:
        self._scheme, self._shape = scheme, shape
        self._channels = shape[0] if shape else 1
        self.has_finite = self.has_other = False

    def add(self, x: Array) -> None:
        raise NotImplementedError

    def result(self) -> dict[str, Array]:
        raise NotImplementedError

    def _finite(self, rows: Array) -> Array:
        finite = np.isfinite(rows)
        self.has_finite, self.has_other = self.has_finite or bool(finite.any()), self.has_other or not finite.all()
        return finite

    def _running_state(self, low: Array, high: Array, seen: Array) -> dict[str, Array]:
        """A moving average counts as fully warmed up, so that training goes on from the range without a jump.

        A range of zeros, as a new branch has, counts for almost nothing. It would clip all that the branch learns.
        """
        ends = (np.where(seen, x, start) for x, start in ((low, -ranges.START), (high, ranges.START)))
        low, high = (x.astype(np.float32).reshape(self._shape) for x in ends)
        warmth = seen.reshape(self._shape) * np.where(high > low, 1.0, _BARELY_SEEN)
        return state.state_for_range(self._scheme, low, high, warmth) if seen.any() else {}


class ExtremesObserver(ActivationObserver):
    """Finds the minimum and maximum (last, ema or minmax)."""

    def __init__(self, scheme: Scheme, shape: tuple[int, ...]) -> None:
        super().__init__(scheme, shape)
        self._low: Array = np.full(self._channels, np.inf)
        self._high: Array = -self._low

    def add(self, x: Array) -> None:
        axes = tuple(range(x.ndim - len(self._shape)))
        low, high = x.min(axes, initial=np.inf), x.max(axes, initial=-np.inf)
        if x.size and not self._finite(np.stack([low, high])).all():
            finite = self._finite(x)
            low, high = x.min(axes, initial=np.inf, where=finite), x.max(axes, initial=-np.inf, where=finite)
        self._low, self._high = np.minimum(self._low, low), np.maximum(self._high, high)

    def result(self) -> dict[str, Array]:
        low, high = np.minimum(self._low, 0) + 0.0, np.maximum(self._high, 0) + 0.0  # adding 0 removes a zero's sign
        return self._running_state(low, high, self._low <= self._high)


class MagnitudeObserver(ActivationObserver):
    """Finds the mean magnitude, which is the scale of binary activations."""

    def __init__(self, scheme: Scheme, shape: tuple[int, ...]) -> None:
        super().__init__(scheme, shape)
        self._sums, self._counts = np.zeros(self._channels), np.zeros(self._channels)

    def add(self, x: Array) -> None:
        rows = x.reshape(-1, self._channels)
        finite = self._finite(rows)
        self._sums += np.abs(rows).sum(0, np.float64, where=finite)
        self._counts += finite.sum(0)

    def result(self) -> dict[str, Array]:
        mean = self._sums / np.maximum(self._counts, 1)
        return self._running_state(-mean, mean, self._counts > 0)


class HistogramObserver(ActivationObserver):
    """Collects a histogram of all batches, and finds the range from it (percentile, mse or learned)."""

    def __init__(self, scheme: Scheme, shape: tuple[int, ...]) -> None:
        super().__init__(scheme, shape)
        self._bins: Array = np.empty(0, np.int64)
        self._counts: Array = np.empty(0)
        self._sums: Array = np.empty(0)

    def add(self, x: Array) -> None:
        rows = np.ascontiguousarray(x, np.float32).reshape(-1, self._channels)
        bins = (rows.view(np.uint32) >> _DROPPED_BITS) + (np.arange(self._channels) << _KEPT_BITS)
        finite = self._finite(rows)
        bins = bins[finite]
        values: Array = rows[finite]
        counts: Array = np.ones(values.size)
        if self._channels == 1:  # few enough bins to count without sorting
            counts, values = np.bincount(bins), np.bincount(bins, values)
            bins = np.flatnonzero(counts)
            counts, values = counts[bins], values[bins]
        self._bins, where = np.unique(np.concatenate([self._bins, bins]), return_inverse=True)
        self._counts = np.bincount(where, np.concatenate([self._counts, counts]))
        self._sums = np.bincount(where, np.concatenate([self._sums, values]))

    def result(self) -> dict[str, Array]:
        if not self._bins.size:
            return {}
        edges = np.searchsorted(self._bins, np.arange(1, self._channels) << _KEPT_BITS)
        channels = zip(np.split(self._sums / self._counts, edges), np.split(self._counts, edges), strict=True)
        ends = np.array([self._range(values, counts) for values, counts in channels], np.float32)
        low, high = ranges.fill_dead(ends[:, 0].reshape(self._shape), ends[:, 1].reshape(self._shape))
        return state.state_for_range(self._scheme, low, high, state.SETTLED if ends.any() else state.ONLY_ZEROS)

    def _range(self, values: Array, counts: Array) -> tuple[float, float]:
        measure = ranges.RULES[self._scheme.rule].from_histogram
        assert measure is not None
        return measure(self._scheme, values, counts) if values.size else (0.0, 0.0)


class WeightObserver:
    """Measures the range of a weight. Only the last tensor added counts."""

    def __init__(self, scheme: Scheme) -> None:
        self._scheme = scheme
        self._result: dict[str, Array] = {}

    def add(self, x: Array) -> None:
        low, high, _ = weight_ranges.measure(self._scheme, x)
        if self._scheme.range_update == "learned":
            low, high = ranges.fill_dead(low, high)
        seen = state.SETTLED if (high > low).any() else state.ONLY_ZEROS
        self._result = state.state_for_range(self._scheme, low, high, seen)

    def result(self) -> dict[str, Array]:
        return self._result


def observer_for(scheme: Scheme, shape: tuple[int, ...]) -> ActivationObserver:
    if scheme.range_update != "running":
        return HistogramObserver(scheme, shape)
    return (ExtremesObserver if scheme.is_affine else MagnitudeObserver)(scheme, shape)
