"""Statistics that are accumulated batch by batch, in constant memory."""

import numpy as np

from ..backend_api import Array
from ..quant.codes import Grid
from ..quant.elements import places_of, values_of

_BINS = 96


class ActivationHistogram:
    """The distribution of a quantizer's inputs: a histogram, the fraction that is clipped, and the codes in use.

    Attributes:
        edges: The bin edges, which span the range and the first batch. Later outliers count in the end bins.
        range: The quantizer's widest range over all channels, or None if the range is dynamic.
    """

    def __init__(self, grid: Grid | None) -> None:
        self.grid = grid if grid is not None and grid.scale.size else None
        self.counts: Array = np.zeros(_BINS, np.int64)
        self.edges: Array | None = None
        self.range: tuple[float, float] | None = None
        self._clipped, self._codes = 0, set[int]()
        if self.grid is not None:
            scheme, scale, zero_point = self.grid.scheme, self.grid.scale, self.grid.zero_point
            self.range = (
                float(np.min((scheme.qmin - zero_point) * scale)),
                float(np.max((scheme.qmax - zero_point) * scale)),
            )

    def add(self, x: Array) -> None:
        finite = np.isfinite(x)
        values = x[finite].astype(np.float64)
        if self.edges is None:
            low, high = self.range or (0.0, 0.0)
            low, high = values.min(initial=low), values.max(initial=high)
            self.edges = np.linspace(low, high if high > low else low + 1, _BINS + 1)
        self.counts += np.histogram(np.clip(values, self.edges[0], self.edges[-1]), _BINS, tuple(self.edges[[0, -1]]))[
            0
        ]
        if (grid := self.grid) is not None and (element := grid.scheme.element) is not None:
            steps = (x / grid.scale)[finite]
            self._clipped += int((np.abs(steps) > element.reach).sum())
            self._codes.update(np.unique(places_of(element, steps)).tolist())
        elif grid is not None:
            with np.errstate(all="ignore"):
                codes = grid.codes(np.where(finite, x, 0).astype(np.float32))
                # A value more than half a step from its code has been clipped.
                self._clipped += int((np.abs(x / grid.scale + grid.zero_point - codes) > 0.501)[finite].sum())
            self._codes.update((np.flatnonzero(np.bincount(codes[finite] - grid.scheme.qmin))).tolist())

    @property
    def clipped(self) -> float | None:
        return None if self.grid is None or self.grid.is_binary else self._clipped / max(int(self.counts.sum()), 1)

    @property
    def levels(self) -> tuple[int, int] | None:
        """How many codes are in use, and how many there are."""
        if self.grid is None:
            return None
        if self.grid.scheme.element is not None:
            return len(self._codes), len(values_of(self.grid.scheme.element))
        return len(self._codes), 2 if self.grid.is_binary else self.grid.scheme.qmax - self.grid.scheme.qmin + 1
