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


class RunningObserver:
    """Updates a running range (last, ema or minmax) with each batch, starting from an empty state."""

    def __init__(self, scheme: Scheme, shape: tuple[int, ...]) -> None:
        self._scheme = scheme
        start = state.initial_state(scheme, shape, delay=0)
        self._state = start["min"], start["max"], start["seen"]

    def add(self, x: Array) -> None:
        self._state = ranges.advance(self._scheme, self._state, ranges.measure(self._scheme, x))

    def result(self) -> dict[str, Array]:
        low, high, seen = self._state
        if not seen.any():
            return {}
        # The average counts as fully warmed up, so that training goes on from it without a jump.
        return state.state_for_range(self._scheme, low, high, np.asarray(seen > 0))


class HistogramObserver:
    """Collects a histogram of all batches, and finds the range from it (percentile, mse or learned)."""

    def __init__(self, scheme: Scheme, shape: tuple[int, ...]) -> None:
        self._scheme, self._shape = scheme, shape
        self._channels = shape[0] if shape else 1
        self._bins: Array = np.empty(0, np.int64)
        self._counts: Array = np.empty(0)
        self._sums: Array = np.empty(0)

    def add(self, x: Array) -> None:
        rows = np.ascontiguousarray(x, np.float32).reshape(-1, self._channels)
        bins = (rows.view(np.uint32) >> _DROPPED_BITS) + (np.arange(self._channels) << _KEPT_BITS)
        finite = np.isfinite(rows)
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


def observer_for(scheme: Scheme, shape: tuple[int, ...]) -> RunningObserver | HistogramObserver:
    return (RunningObserver if scheme.range_update == "running" else HistogramObserver)(scheme, shape)
