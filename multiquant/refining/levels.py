"""The values that each weight of a layer can take."""

import dataclasses
import math

import numpy as np

from ..backend_api import Array, Shape
from ..quant import elements, grids, ranges, statistics
from ..quant.formats import FORMATS
from ..quant.scheme import Scheme, scale_shape
from ..quant.state import stored_grid
from .rows import by_group, ungrouped

# By how much the range from the least to the greatest weight may shrink.
_SHRINKS = tuple(2.0 ** (-step / 5) for step in range(20))
# A wider range costs a float format little, and may put the largest weights where its values are denser.
_FLOAT_FACTORS = tuple(2.0 ** (-step / 5) for step in range(-5, 11))


@dataclasses.dataclass(frozen=True)
class Levels:
    """`scale` and `zero_point` are (groups, blocks, outputs), where a block is a run of inputs that share a scale.

    Attributes:
        block_of: The block of each input.
    """

    scheme: Scheme
    scale: Array
    zero_point: Array
    block_of: Array

    @classmethod
    def of(cls, scheme: Scheme, scale: Array, zero_point: Array, shape: Shape, groups: int) -> "Levels":
        """From a quantizer's scale and zero point for a weight of `shape`."""
        inputs = np.arange(np.prod(shape[:-1], dtype=int))
        block_of = inputs // scheme.group_size if scheme.granularity == "group" else inputs * 0
        scale, zero_point, _ = np.broadcast_arrays(scale, zero_point, np.empty(shape[-1]))
        return cls(scheme, by_group(scale, groups), by_group(zero_point, groups), block_of)

    def for_quantizer(self, shape: Shape) -> tuple[Array, Array]:
        """The scale and the zero point, as a quantizer of a weight of `shape` stores them."""
        wanted = scale_shape(self.scheme, shape)
        scale, zero_point = (ungrouped(x, wanted) if wanted else x[0, 0, 0] for x in (self.scale, self.zero_point))
        return np.asarray(scale), np.asarray(zero_point)

    @property
    def can_rescale(self) -> bool:
        return self.scheme.range_update != "fixed"

    @property
    def are_powers_of_two(self) -> bool:
        return self.scheme.pow2 or self.scheme.block_scale == "pow2"

    def scaled(self, factor: Array | float) -> "Levels":
        scale = grids.usable_scale(self.scheme, np.asarray(self.scale * factor, np.float32))
        if self.scheme.block_scale == "e4m3":  # the largest stays, since the tensor's own scale follows from it
            top = self.scale.max()
            unit = top / np.float32(elements.E4M3.largest)
            scale = np.where(self.scale == top, top, np.minimum(unit * grids.block_factors(scale, unit), top))
        return dataclasses.replace(self, scale=scale)

    def per_input(self, x: Array) -> Array:
        return x if x.shape[1] == 1 else x[:, self.block_of]

    def limits(self) -> tuple[Array, Array]:
        """The lowest and the highest code, minus the zero point."""
        return self.scheme.qmin - self.zero_point, self.scheme.qmax - self.zero_point

    def round(self, steps: Array, low: Array, high: Array) -> Array:
        """The nearest codes to values that are in units of the scale. It overwrites `steps`."""
        if self.scheme.element is not None:
            return elements.snapped(self.scheme.element, steps)
        if FORMATS[self.scheme.format].weight_spacing == 2:
            steps = 2 * np.floor(steps / 2) + 1
        return np.minimum(np.maximum(np.rint(steps, out=steps), low, out=steps), high, out=steps)

    def nearest(self, weight: Array) -> Array:
        return self.round(weight / self.per_input(self.scale), *map(self.per_input, self.limits()))

    def values(self, codes: Array) -> Array:
        return codes * self.per_input(self.scale)

    def summed(self, x: Array) -> Array:
        """Sum (groups, inputs, outputs) over all that shares a scale."""
        if self.scale.shape[1] > 1:
            return np.add.reduceat(x, np.arange(0, x.shape[1], self.scheme.group_size), 1)
        return x.sum(None if self.scheme.granularity == "tensor" else 1, keepdims=True)


def least_error_levels(scheme: Scheme, weight: Array, energy: Array, importance: Array) -> Levels:
    """The levels on which nearest rounding gives the least squared error.

    Args:
        weight: With outputs last.
        energy, importance: The weights of errors by input, (groups, inputs, 1), and by output, (groups, 1, outputs).
    """
    if scheme.range_update == "fixed":
        return Levels.of(scheme, *stored_grid(scheme, {}), weight.shape, len(energy))
    blocks = statistics.as_blocks(weight, scheme.granularity, scheme.group_size)
    low, high = (statistics.per_scale(x, weight, scheme.granularity) for x in statistics.finite_range(blocks)[:2])
    if scheme.is_affine:  # so that training can revive a channel of zeros
        low, high = ranges.fill_dead(low, high)
    widest = Levels.of(scheme, *grids.grid_of(scheme, low, high), weight.shape, len(energy))
    grouped, best, least = by_group(weight, len(energy)), widest.scale, np.full(widest.scale.shape, np.inf)
    unit = np.maximum(widest.per_input(widest.scale), np.finfo(np.float32).tiny)
    weighting = np.sqrt(energy * importance) if scheme.granularity == "tensor" else np.sqrt(energy)
    factors = _SHRINKS if scheme.element is None else _FLOAT_FACTORS
    for shrink in (factor for factor in factors if math.log2(factor).is_integer() or not widest.are_powers_of_two):
        levels = widest.scaled(shrink)
        error = levels.values(levels.nearest(grouped))
        error -= grouped
        error /= unit
        error *= weighting
        total = levels.summed(np.square(error, out=error))
        if shrink < 1 and np.all(total > 2 * least):
            break
        best, least = np.where(total < least, levels.scale, best), np.minimum(total, least)
    return dataclasses.replace(widest, scale=best)
