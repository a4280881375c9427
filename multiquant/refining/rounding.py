"""A layer's weight, and one way to round it."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from ..backend_api import Array
from ..quant import codes as weight_codes
from ..quant import refinement
from ..quant.scheme import Scheme
from .levels import Levels, least_error_levels
from .rows import by_group, ungrouped


@dataclasses.dataclass(frozen=True)
class Weight:
    """A weight as its quantizer sees it, with outputs last.

    Attributes:
        stored: The quantizer's calibrated state.
        inner: The factor between the layer's own weight and `values`, for each output or for all.
        outer: Likewise between `values` and the weight with its BatchNorm folded in.
    """

    values: Array
    scheme: Scheme
    stored: Mapping[str, Array]
    inner: Array
    outer: Array
    has_bias: bool

    def of_outputs(self, outputs: slice) -> "Weight":
        def part(x: Array) -> Array:
            return x[..., outputs] if x.ndim else x

        stored = {name: part(x) for name, x in self.stored.items()}
        return Weight(part(self.values), self.scheme, stored, part(self.inner), part(self.outer), self.has_bias)

    def importance(self, groups: int) -> Array:
        """How much an error in each output counts, as (groups, 1, outputs)."""
        outer = np.broadcast_to(self.outer, self.values.shape[-1:])
        return by_group(np.square(outer / max(outer.max(), np.finfo(np.float32).tiny)), groups)


@dataclasses.dataclass(frozen=True)
class Rounding:
    """`codes` are (groups, inputs, outputs), minus the zero point. `bias` is (groups, 1, outputs), or 0."""

    levels: Levels
    codes: Array
    bias: Array | float = 0.0

    def values(self) -> Array:
        return self.levels.values(self.codes)

    def bias_offset(self, weight: Weight) -> Array:
        """What to add to the layer's own bias."""
        offset = np.broadcast_to(np.ravel(self.bias), weight.values.shape[-1:]) / weight.inner
        return np.where(np.isfinite(offset) & (weight.outer > 0), offset, 0).astype(np.float32)

    def state(self, weight: Weight) -> dict[str, Array]:
        """The variables with which a quantizer rounds the weight in this way."""
        shape = weight.values.shape
        found = refinement.state_for_grid(weight.scheme, *self.levels.for_quantizer(shape))
        found[refinement.WEIGHT_OFFSET] = ungrouped(self.values(), shape) - weight.values
        return found | ({refinement.BIAS_OFFSET: self.bias_offset(weight)} if weight.has_bias else {})


def as_calibrated(weight: Weight, groups: int) -> Rounding:
    scheme, values = weight.scheme, weight.values
    grid = weight_codes.grid_for(scheme, weight.stored, values)
    codes = weight_codes.centred_codes(scheme, weight.stored, values, *grid)
    return Rounding(Levels.of(scheme, *grid, values.shape, groups), by_group(codes, groups))


def without_samples(weight: Weight, scheme: Scheme) -> Rounding:
    """Nearest rounding on the levels of least error, for a weight whose rows cannot make up for each other."""
    values = by_group(weight.values, 1)
    levels = least_error_levels(scheme, weight.values, np.ones_like(values[..., :1]), weight.importance(1))
    return Rounding(levels, levels.nearest(values))


def weight_error(weight: Weight, rounding: Rounding) -> float:
    return float(np.sum(np.square(rounding.values() - by_group(weight.values, 1), dtype=float) * weight.importance(1)))
