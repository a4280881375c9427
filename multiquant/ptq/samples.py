"""Choosing the few calibration samples on which a model is compared with its float self."""

import zlib
from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from .._base import trees
from ..backend_api import Array, to_numpy
from ..inference.batches import Batch, select, size_of

# One sample in 16 is taken, but more where they are small, up to this many input values.
_ONE_IN, _FEWEST, _MOST, _CHEAP_VALUES = 16, 4, 32, 2**13
_WATCHED_OUTPUTS, _KEPT_SIZES = 2, 3
# A sample is an outlier if an input of it is this many times as large as in nine samples out of ten.
_OUTLYING, _USUAL_SHARE = 16, 0.9
# It is faint if it is as many times smaller. That needs enough values, since one alone is often near 0.
_SHARE_OF_FAINT, _FEWEST_VALUES = 1 / 8, 4
# Smaller still, it is silence. Sound in -1..1 among 16-bit samples stays above this.
_SILENT = 2**-18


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


class Faint(NamedTuple):
    """Some of the samples that are far smaller than the usual ones, whose outputs would hide their error."""

    inputs: tuple[Array, ...]
    number: int
    peak: float
    usual: float


def sample_count(total: int, batch: Batch) -> int:
    values = sum(x[:1].size for x in trees.leaves(batch[0]) if isinstance(x, np.ndarray) and x.ndim)
    return min(total, _MOST, max(_FEWEST, total // _ONE_IN, _CHEAP_VALUES // max(values, 1)))


def evenly(total: int, count: int) -> Array:
    return np.arange(count) * total // count


class Samples:
    """Keeps the samples with the least checksums, which no order changes, and those with the most extreme outputs.

    Without the latter, a detector of rare events might be judged on background alone. Outliers are left out,
    because their outputs would hide the error of all others.
    """

    def __init__(self) -> None:
        self._pools: dict[Any, dict[int, Batch]] = {}  # by the samples' shapes
        self._counts = Counter[Any]()  # likewise
        self._copies = Counter[int]()  # by checksum
        self._extremes: dict[tuple[int, int], tuple[float, Batch]] = {}
        self._total = 0
        self._peaks: list[Array] = []

    def add(self, batch: Batch, outputs: Any) -> None:
        size = size_of(batch)
        self._keep_some(batch)
        self._total += size
        self._peaks.append(_peaks(batch[0]))
        for index, y in enumerate(map(to_numpy, trees.leaves(outputs)[:_WATCHED_OUTPUTS])):
            if y.dtype.kind == "f" and y.size and y.shape[:1] == (size,):
                rows = y.reshape(size, -1)
                for sign, ends in ((1, rows.max(1)), (-1, -rows.min(1))):
                    ends = np.nan_to_num(ends, nan=np.inf)
                    if (index, sign) not in self._extremes or ends.max() > self._extremes[index, sign][0]:
                        self._extremes[index, sign] = ends.max(), select(batch, [ends.argmax()])

    def _keep_some(self, batch: Batch) -> None:
        """Only samples of one size can be judged together, so each of the most common sizes has a pool."""
        shapes, new = _shapes(batch[0]), {}
        self._counts[shapes] += size_of(batch)
        for row in range(size_of(batch)):
            self._copies[checksum := _checksum(batch[0], row)] += 1
            new[hash((checksum, self._copies[checksum]))] = row
        kept = self._pools.get(shapes, {})
        keys = sorted({*kept, *new})[: 2 * _MOST]
        self._pools[shapes] = {key: kept.get(key) or select(batch, [new[key]]) for key in keys}
        if len(self._pools) > _KEPT_SIZES:
            del self._pools[min(self._pools, key=self._rank)]

    def _rank(self, shapes: Any) -> tuple[int, Any]:
        return self._counts[shapes], shapes

    def _kept(self) -> list[Batch]:
        """A size whose pool was dropped and begun again may be the most common, yet have too few samples left."""
        shapes = max(self._pools, key=lambda shapes: (min(len(self._pools[shapes]), _MOST), self._rank(shapes)))
        return list(self._pools[shapes].values())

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
        """One batch. Samples of other sizes than the most common are left out."""
        kept = self._kept()
        rows = [batch[0] for _, batch in self._extremes.values() if _shapes(batch[0]) == _shapes(kept[0][0])]
        rows += [batch[0] for batch in kept[: max(sample_count(self._total, kept[0]) - len(rows), 1)]]
        limit = _OUTLYING * self._usual()
        return _joined([row for row in rows if not (_peaks(row) > limit).any()] or rows)

    def faint(self) -> Faint | None:
        if self.is_empty:
            return None
        peaks, kept = np.concatenate(self._peaks), self._kept()
        for index, usual in enumerate(self._usual()):
            least, limit, column = usual * _SILENT, usual / _OUTLYING, peaks[:, index]
            found = column[(column > least) & (column < limit)]
            is_judged = np.isfinite(usual) and kept[0][0][index].size >= _FEWEST_VALUES
            if is_judged and len(found) >= max(_SHARE_OF_FAINT * self._total, _FEWEST):
                rows = [inputs for inputs, _ in kept if least < _peaks(inputs)[0, index] < limit]
                if rows := rows[: sample_count(self._total, kept[0])]:
                    return Faint(_joined(rows), len(found), float(found.max()), float(usual))
        return None


def _checksum(inputs: Any, row: int) -> int:
    found = 0
    for x in inputs:
        found = zlib.crc32(x[row].tobytes(), found)
    return found


def _shapes(inputs: Any) -> tuple[tuple[int, ...], ...]:
    return tuple(x.shape[1:] for x in inputs)


def _joined(rows: list[Any]) -> tuple[Array, ...]:
    return tuple(map(np.concatenate, zip(*rows, strict=True)))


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
