"""Passes of the float formats over contiguous float32 arrays."""

import dataclasses
import functools
from typing import Any

import numpy as np

from ..backend_api import Array, NumpyInterop
from ..quant.elements import NF4, Element
from ..quant.grids import MX_SCALE_FLOOR
from . import float_loops
from .passes import RoundPass, draw_number, pass_for_scale
from .tiling import tiling

_F = np.float32


@functools.cache
def _numbers(element: Element) -> tuple[Any, ...]:
    return tuple(map(_F, (element.largest, element.reach, element.least_step, element.relative_step)))


@functools.cache
def _table(element: Element) -> tuple[tuple[Any, ...], ...]:
    """Any table will do for a float type, and one of the same length needs no second compilation."""
    source = element if element.table else NF4
    return tuple(tuple(map(_F, part)) for part in (source.table, source.thresholds, source.gaps))


@dataclasses.dataclass
class FloatPass:
    """Like a `RoundPass` without a learned scale. `layout` has the scales' reciprocals in place of zero points."""

    element: Element
    layout: RoundPass
    clips: bool

    def forward(self, x: Array) -> tuple[Array, Array]:
        own, element = self.layout, self.element
        y, inside = own.interop.empty(x.shape), np.empty(x.shape if self.clips else 0, np.bool_)
        settings = own.grid[0], own.grid[1], _numbers(element), _table(element), own.draw
        own.tiles.run(own.interop.openmp, float_loops.round_floats, *settings, x.ravel(), y.ravel(), inside.ravel())
        return y, inside

    def input_gradient(self, grad: Array, inside: Array) -> Array | None:
        return self.layout.input_gradient(grad, inside)


def pass_for_element(
    interop: NumpyInterop,
    element: Element,
    shape: tuple[int, ...],
    scale: Array,
    inverse: Array,
    draw: Any,
    clips: bool,
) -> FloatPass:
    return FloatPass(element, pass_for_scale(interop, shape, scale, inverse, draw, 0.0, 0.0), clips)


def round_mx_blocks(interop: NumpyInterop, element: Element, blocks: Array, draw: Any) -> Array:
    """`blocks` is (blocks, size, 1)."""
    y = interop.empty(blocks.shape)
    settings = blocks.shape[1], _F(1 / element.top_power), _F(MX_SCALE_FLOOR), _numbers(element), draw_number(draw)
    tiling(1, 1, y.size, 1).run(interop.openmp, float_loops.round_mx_blocks, *settings, blocks.ravel(), y.ravel())
    return y
