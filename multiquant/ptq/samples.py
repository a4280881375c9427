"""Choosing the few calibration samples on which a model is compared with its float self."""

from typing import Any, NamedTuple

import numpy as np

from .._base import trees
from ..backend_api import Array, to_numpy
from ..inference.batches import Batch, select, size_of

# One sample in 16 is taken, but more where they are small, up to this many input values.
_ONE_IN, _FEWEST, _MOST, _CHEAP_VALUES = 16, 4, 32, 2**13
_WATCHED_OUTPUTS = 2
# A sample is an outlier if an input of it is this many times as large as in nine samples out of ten.
_OUTLYING, _USUAL_SHARE = 16, 0.9


class Outliers(NamedTuple):
    """The samples that are far too large in input number `input`. `worst` is the position of the largest."""

    input: int
    number: int
    worst: int
    peak: float
    usual: float

    def describe(self, name: str) -> str:
        return (
            f"{self.number} of the samples stretch the ranges: in sample {self.worst}, "
            f"{name} reaches {self.peak:.3g}, and most stay within {self.usual:.3g}."
        )


def sample_count(total: int, batch: Batch) -> int:
    values = sum(x[:1].size for x in trees.leaves(batch[0]) if isinstance(x, np.ndarray) and x.ndim)
    return min(total, _MOST, max(_FEWEST, total // _ONE_IN, _CHEAP_VALUES // max(values, 1)))


def evenly(total: int, count: int) -> Array:
    return np.arange(count) * total // count


class Samples:
    """Keeps some of the samples, spread over all batches, and those with the most extreme outputs.

    Without the latter, a detector of rare events might be judged on background alone. Outliers are left out,
    because their outputs would hide the error of all others.
    """

    def __init__(self) -> None:
        self._spread: list[Batch] = []
        self._extremes: dict[tuple[int, int], tuple[float, Batch]] = {}
        self._total, self._stride = 0, 1
        self._peaks: list[Array] = []

    def add(self, batch: Batch, outputs: Any) -> None:
        size = size_of(batch)
        for row in range(size):
            if (self._total + row) % self._stride == 0:
                self._spread.append(select(batch, [row]))
                if len(self._spread) > 2 * _MOST:
                    self._spread, self._stride = self._spread[::2], 2 * self._stride
        self._total += size
        self._peaks.append(_peaks(batch[0]))
        for index, y in enumerate(map(to_numpy, trees.leaves(outputs)[:_WATCHED_OUTPUTS])):
            if y.dtype.kind == "f" and y.size and y.shape[:1] == (size,):
                rows = y.reshape(size, -1)
                for sign, ends in ((1, rows.max(1)), (-1, -rows.min(1))):
                    ends = np.nan_to_num(ends, nan=np.inf)
                    if (index, sign) not in self._extremes or ends.max() > self._extremes[index, sign][0]:
                        self._extremes[index, sign] = ends.max(), select(batch, [ends.argmax()])

    @property
    def is_empty(self) -> bool:
        return self._total == 0

    def _usual(self) -> Array:
        usual = np.array([_usual_peak(column) for column in np.concatenate(self._peaks).T])
        return np.where(usual > 0, usual, np.inf)

    def outliers(self) -> Outliers | None:
        if self.is_empty:
            return None
        peaks, usual = np.concatenate(self._peaks), self._usual()
        row, index = map(int, np.unravel_index((peaks / usual).argmax(), peaks.shape))
        number = int(np.sum(peaks[:, index] > _OUTLYING * usual[index]))
        return Outliers(index, number, row, float(peaks[row, index]), float(usual[index])) if number else None

    def inputs(self) -> tuple[Array, ...]:
        """One batch. Samples of other sizes than the first are left out."""
        rows = [batch[0] for _, batch in self._extremes.values()]
        count = min(len(self._spread), max(sample_count(self._total, self._spread[0]) - len(rows), 1))
        rows += [self._spread[index][0] for index in evenly(len(self._spread), count)]
        limit = _OUTLYING * self._usual()
        rows = [row for row in rows if not (_peaks(row) > limit).any()] or rows
        alike = [row for row in rows if [x.shape for x in row] == [x.shape for x in rows[0]]]
        return tuple(map(np.concatenate, zip(*alike, strict=True)))


def _usual_peak(peaks: Array) -> float:
    """One largest value that many samples share is a marker, such as -999 for "missing", and is not usual."""
    others = peaks[peaks != peaks.max()]
    return float(np.quantile(others if 2 * len(others) >= len(peaks) else peaks, _USUAL_SHARE, method="lower"))


def has_plain_samples(batch: Batch) -> bool:
    """Whether the inputs are a flat tuple of arrays with a row for each sample, which is what `Samples` takes."""
    inputs, rows = batch[0], (size_of(batch),)
    return isinstance(inputs, tuple) and all(isinstance(x, np.ndarray) and x.shape[:1] == rows for x in inputs)


def _peaks(inputs: Any) -> Array:
    """The largest magnitude of each sample, with a column for each input. It is 0 for indices."""
    rows = [x.reshape(len(x), -1) if x.dtype.kind == "f" else np.zeros((len(x), 1)) for x in inputs]
    return np.stack([np.maximum(x.max(1, initial=0), -x.min(1, initial=0)) for x in rows], 1)
