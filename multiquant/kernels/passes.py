"""Forward and backward passes over contiguous float32 arrays."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..backend_api import Array, Norm, NumpyInterop
from ..quant.scheme import Scheme
from . import grids, loops
from .tiling import Tiling, by_channel, tiling

_F = np.float32
_NONE = _F(np.nan)
BOUNDS = {"": (_NONE, _NONE), "relu": (_F(0), _NONE), "relu6": (_F(0), _F(6))}
_CODES = slice(2, 4)  # where (qmin, qmax) stand in a rule
_KINDS = {"last": grids.LAST, "ema": grids.EMA, "minmax": grids.MINMAX}


@dataclasses.dataclass
class RoundPass:
    """Fake quantization with known scales. `grid` stacks scales, zero points and the scales' gradient factors."""

    tiles: Tiling
    interop: NumpyInterop
    grid: Array
    codes: tuple[Any, Any]
    scale_shape: tuple[int, ...]
    activation: str = ""
    draw: int = loops.NO_DRAW
    # The shape that the scales were broadcast to, if they were.
    spread_shape: tuple[int, ...] | None = None

    def _run(self, loop: Any, *arrays: Array) -> None:
        settings = self.grid[0], self.grid[1], self.codes, BOUNDS[self.activation], self.draw
        self.tiles.run(self.interop.openmp, loop, *settings, *arrays)

    def forward(self, x: Array) -> tuple[Array, Array]:
        """The output, and the mask of the values whose gradient passes."""
        y, inside = self.interop.empty(x.shape), np.empty(x.shape, np.bool_)
        self._run(loops.round_values, x.ravel(), y.ravel(), inside.ravel())
        return y, inside

    def input_gradient(self, grad: Array, inside: Array) -> Array | None:
        """The masked gradient, or None if the mask is all true and `grad` can be used as it is."""
        if inside.flat[inside.argmin()]:
            return None
        out = self.interop.empty(grad.shape)
        self.tiles.run(self.interop.openmp, loops.mask_gradient, grad.ravel(), inside.ravel(), out.ravel())
        return out

    def scale_gradient(self, grad: Array, x: Array) -> Array:
        sums = np.zeros((self.tiles.tasks, self.tiles.inner))
        self._run(loops.scale_gradient, grad.ravel(), x.ravel(), sums)
        sums = sums.reshape(self.tiles.blocks, self.tiles.parts, -1).sum(1) * self.grid[2]
        if self.spread_shape is not None:
            sizes = (1,) * (len(self.spread_shape) - len(self.scale_shape)) + self.scale_shape
            sums = sums.reshape(self.spread_shape).sum(tuple(axis for axis, size in enumerate(sizes) if size == 1))
        return np.asarray(sums, _F).reshape(self.scale_shape)


def pass_for_scale(
    interop: NumpyInterop, shape: tuple[int, ...], scale: Array, zero_point: Array, draw: Any, qmin: float, qmax: float
) -> RoundPass:
    """The pass for a given scale and zero point, which broadcast against the tensor."""
    sizes = np.broadcast_shapes(scale.shape, zero_point.shape, (1,) * len(shape))
    stop = len(shape)
    while stop > 0 and sizes[stop - 1] > 1:
        stop -= 1
    start = stop
    while start > 0 and sizes[start - 1] == 1:
        start -= 1
    spread_shape, blocks = (*shape[:start], *(1,) * (stop - start), *shape[stop:]), math.prod(shape[:start])
    grid = np.ones((3, *spread_shape), _F)
    grid[0], grid[1] = scale, zero_point
    tiles = tiling(1, blocks, math.prod(shape[start:]), math.prod(shape[stop:]))
    codes, number = (_F(qmin), _F(qmax)), draw_number(draw)
    return RoundPass(tiles, interop, grid.reshape(3, blocks, -1), codes, scale.shape, "", number, spread_shape)


def draw_number(draw: Any) -> int:
    return loops.NO_DRAW if draw is None else int(draw) & 0xFFFFFFFF


@functools.cache
def _rule(scheme: Scheme) -> tuple[Any, ...]:
    return scheme.format == "uint", scheme.pow2, _F(scheme.qmin), _F(scheme.qmax), _F(2.0 ** (127 - scheme.bits))


def _extremes(interop: NumpyInterop, tiles: Tiling, x: Array, activation: str = "") -> Array:
    found = np.zeros((tiles.tasks, 3, tiles.inner), _F)
    tiles.run(interop.openmp, loops.finite_range, BOUNDS[activation], x.ravel(), found)
    return found


def _grid(scheme: Scheme, shape: tuple[int, ...], kept: Sequence[Array], extremes: Array | None) -> Array:
    grid, rule, flat = np.zeros((3, 1, kept[0].size), _F), _rule(scheme), [values.ravel() for values in kept]
    if scheme.range_update == "learned":
        features = math.prod(shape if scheme.for_weights or len(shape) < 2 else shape[1:])
        grids.learned_grid(rule, features, flat[0], flat[1], grid)
    elif scheme.range_update == "per_call":
        grids.present_grid(rule, extremes, *flat, grid)
    else:
        rate = _F(1.0 - scheme.rule_args[0] if scheme.rule == "ema" else 0)
        grids.running_grid(rule, _KINDS[scheme.rule], rate, extremes, *flat, grid)
    return grid


def pass_for_quantizer(
    interop: NumpyInterop, scheme: Scheme, x: Array, kept: Sequence[Array], activation: str = ""
) -> RoundPass:
    """The pass for a quantizer's training call. It updates the range in `kept`."""
    tiles = tiling(1, 1, x.size, kept[0].size)
    extremes = None if scheme.range_update == "learned" else _extremes(interop, tiles, x, activation)
    grid = _grid(scheme, x.shape, kept, extremes)
    return RoundPass(tiles, interop, grid, _rule(scheme)[_CODES], kept[0].shape, activation)


def activated(x: Array, activation: str) -> Array:
    return np.asarray(np.clip(x, 0, 6 if activation == "relu6" else None)) if activation else x


def fold(state: Sequence[Array], eps: float, bias: Array, outer: Array) -> bool:
    return grids.fold(*state, _F(eps), bias, outer)


def round_bias(scheme: Scheme, grid: Array, input_scale: Array, limit: float, outer: Array, bias: Array) -> None:
    grids.round_bias(_rule(scheme), _F(input_scale), _F(limit), outer, bias, grid)


class NormPass:
    """BatchNorm in training mode, a ReLU and a quantizer, in two passes over memory each way.

    Creating one updates the running statistics in `settings.state`, which are arrays.
    """

    def __init__(self, interop: NumpyInterop, x: Array, is_nchw: bool, activation: str, settings: Norm) -> None:
        state, eps, momentum = settings
        self.eps, self.activation, self.is_nchw = eps, activation, is_nchw
        self.grid, self.codes = np.zeros((3, 1, 1), _F), (_F(0), _F(0))
        self._interop, self._tiles, self._samples = interop, by_channel(x.shape, is_nchw), x.size // state[0].size
        tiles, bounds = self._tiles, BOUNDS[activation]
        # Sums are taken from each channel's first value, so that a large mean does not swamp the variance.
        origins = np.ascontiguousarray(x.reshape(tiles.sizes[:3])[0, :, : tiles.inner])
        moments, extremes = np.zeros((tiles.tasks, 4, tiles.inner)), np.zeros((1, 3, 1), _F)
        tiles.run(interop.openmp, loops.moments, origins, x.ravel(), moments)
        self._norm, self._deviations = np.empty((3, *origins.shape), _F), np.empty(origins.size)
        results = self._norm, self._deviations, extremes
        grids.batch_statistics(moments, origins, self._samples, state, eps, _F(momentum), bounds, *results)
        self._extremes = extremes

    def round_by(self, scheme: Scheme, shape: tuple[int, ...], kept: Sequence[Array]) -> None:
        """Set the quantizer that follows the ReLU, and update its range in `kept`."""
        self.grid, self.codes = _grid(scheme, shape, kept, self._extremes), _rule(scheme)[_CODES]

    @property
    def _settings(self) -> tuple[Any, ...]:
        return self._norm, self.grid[0, 0, 0], self.grid[1, 0, 0], self.codes, BOUNDS[self.activation]

    def forward(self, x: Array) -> Array:
        y = self._interop.empty(x.shape)
        self._tiles.run(self._interop.openmp, loops.normalize_and_round, *self._settings, x.ravel(), y.ravel())
        return y

    def gradients(self, grad: Array, x: Array) -> tuple[Array, Array, Array, Array]:
        """The gradients of x, of the BatchNorm's weight and bias, and of a learned step."""
        tiles, out = self._tiles, self._interop.empty(x.shape)
        sums, terms = np.zeros((tiles.tasks, 3, tiles.inner)), np.empty_like(self._norm)
        weight, bias = np.empty(self._deviations.size, _F), np.empty(self._deviations.size, _F)
        tiles.run(
            self._interop.openmp, loops.normalized_gradient, *self._settings, grad.ravel(), x.ravel(), out.ravel(), sums
        )
        slope = grids.norm_gradients(sums, self._norm, self._deviations, self._samples, terms, weight, bias)
        tiles.run(self._interop.openmp, loops.norm_input_gradient, self._norm, terms, x.ravel(), out.ravel())
        return out, weight, bias, np.array(slope * self.grid[2, 0, 0], _F)


def finite_range(interop: NumpyInterop, blocks: Array) -> tuple[Array, Array, Array]:
    """The fused form of `statistics.composed_finite_range`."""
    outer, size, inner = blocks.shape
    tiles = tiling(1, outer, size * inner, inner)
    found = _extremes(interop, tiles, blocks).reshape(outer, tiles.parts, 3, 1, inner)
    return found[:, :, 0].min(1), found[:, :, 1].max(1), found[:, :, 2].max(1) > 0


def scale_and_round(interop: NumpyInterop, x: Array, bias: Array, factor: Array, low: float, high: float) -> Array:
    """The fused form of `integer.arithmetic.composed_scale_and_round`."""
    bias, factor = (np.array(values, ndmin=1).ravel() for values in np.broadcast_arrays(bias, factor))
    y, tiles = interop.empty(x.shape), tiling(1, 1, x.size, factor.size)
    tiles.run(interop.openmp, loops.scale_and_round, bias, factor, float(low), float(high), x.ravel(), y.ravel())
    return y


def dropout_mask(interop: NumpyInterop, shape: Sequence[int], draw: int, p: float) -> Array:
    mask = np.empty(shape, np.bool_)
    tiling(1, 1, mask.size, 1).run(interop.openmp, loops.draw_mask, draw & 0xFFFFFFFF, _F(p), mask.ravel())
    return mask
