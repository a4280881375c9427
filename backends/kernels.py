"""Fused CPU kernels on NumPy views, for the frameworks that do not fuse operations themselves.

Each repeats a composed definition in multiquant.quant in one pass over memory, and conformance
holds it to the same bits.
"""

import math
from typing import Any

import numpy as np
from numba import njit

from multiquant.contract import Array

# Rows are made at least this long, so that a loop over few channels still vectorises.
_ROW = 512
_NO_DRAW = -1


def _kernel(function: Any) -> Any:
    options = {"nogil": True, "error_model": "numpy"}
    try:
        return njit(cache=True, **options)(function)
    except RuntimeError:  # no writable folder for the cache
        return njit(**options)(function)


@njit(inline="always")
def _mix(h: Any) -> Any:
    for _ in range(2):
        h = np.uint32(np.uint32(h ^ (h >> np.uint32(16))) * np.uint32(0x45D9F3B))
    return np.uint32(h ^ (h >> np.uint32(16)))


@njit(inline="always")
def _whole(v: Any, stochastic: bool, position: Any) -> Any:
    if not stochastic:
        return np.rint(v)
    u = np.float32(np.int32(_mix(np.uint32(position)) >> np.uint32(8))) * np.float32(2.0**-24)
    low = np.floor(v)
    return low + (np.float32(1) if u < v - low else np.float32(0))


@njit(inline="always")
def _clip(q: Any, low: Any, high: Any) -> Any:
    q = low if q < low else q
    return high if q > high else q


@njit(inline="always")
def _quantize_row(
    x: Any, scale: Any, inverse: Any, zero: Any, qmin: Any, qmax: Any, stochastic: bool, start: Any, y: Any, inside: Any
) -> None:
    for i in range(x.size):
        q = _whole(x[i] * inverse[i], stochastic, start + np.uint32(i)) + zero[i]
        code = _clip(q, qmin, qmax)
        y[i] = (code - zero[i]) * scale[i]
        inside[i] = code == q


@njit(inline="always")
def _tile(values: Any, row: Any) -> None:
    for start in range(0, row.size, values.size):
        for i in range(values.size):
            row[start + i] = values[i]


@njit(inline="always")
def _row_length(size: int, inner: int) -> int:
    return min(size, inner * max(1, _ROW // inner))


@_kernel
def _forward(x: Any, scales: Any, zeros: Any, qmin: Any, qmax: Any, draw: int, y: Any, inside: Any) -> None:
    outer, size = x.shape
    length = _row_length(size, scales.shape[1])
    scale, inverse, zero = np.empty(length, np.float32), np.empty(length, np.float32), np.empty(length, np.float32)
    key = _mix(np.uint32(draw))
    for block in range(outer):
        _tile(scales[block], scale)
        _tile(zeros[block], zero)
        for i in range(length):
            inverse[i] = np.float32(1) / scale[i]
        for start in range(0, size, length):
            stop = min(start + length, size)
            part, out, mask = x[block, start:stop], y[block, start:stop], inside[block, start:stop]
            position = np.uint32(key + block * size + start)
            # Two calls, so that each loop is compiled without the other's work.
            if draw == _NO_DRAW:
                _quantize_row(part, scale, inverse, zero, qmin, qmax, False, position, out, mask)
            else:
                _quantize_row(part, scale, inverse, zero, qmin, qmax, True, position, out, mask)


@_kernel
def _mask(grad: Any, inside: Any, out: Any) -> None:
    for i in range(grad.size):
        value = grad[i]
        out[i] = value if inside[i] else np.float32(0)


@njit(inline="always")
def _slope_row(
    grad: Any, x: Any, inverse: Any, zero: Any, qmin: Any, qmax: Any, stochastic: bool, start: Any, sums: Any
) -> None:
    for i in range(x.size):
        v = x[i] * inverse[i]
        whole = _whole(v, stochastic, start + np.uint32(i))
        q = whole + zero[i]
        code = _clip(q, qmin, qmax)
        slope = whole - v if code == q else code - zero[i]
        sums[i] += grad[i] * (slope if slope == slope else np.float32(0))


@_kernel
def _scale_gradient(grad: Any, x: Any, scales: Any, zeros: Any, qmin: Any, qmax: Any, draw: int, out: Any) -> None:
    outer, size = x.shape
    inner = scales.shape[1]
    length = _row_length(size, inner)
    inverse, zero, sums = np.empty(length, np.float32), np.empty(length, np.float32), np.empty(length)
    key = _mix(np.uint32(draw))
    for block in range(outer):
        _tile(scales[block], inverse)
        _tile(zeros[block], zero)
        for i in range(length):
            inverse[i] = np.float32(1) / inverse[i]
            sums[i] = 0
        for start in range(0, size, length):
            stop = min(start + length, size)
            part, incoming = x[block, start:stop], grad[block, start:stop]
            position = np.uint32(key + block * size + start)
            if draw == _NO_DRAW:
                _slope_row(incoming, part, inverse, zero, qmin, qmax, False, position, sums)
            else:
                _slope_row(incoming, part, inverse, zero, qmin, qmax, True, position, sums)
        for i in range(length):
            out[block, i % inner] += sums[i]


@njit(inline="always")
def _extremes_row(x: Any, low: Any, high: Any, found: Any) -> None:
    for i in range(x.size):
        finite = abs(x[i]) < np.float32(np.inf)
        value = x[i] if finite else np.float32(0)
        low[i] = min(low[i], value)
        high[i] = max(high[i], value)
        found[i] = max(found[i], np.float32(finite))


@_kernel
def _finite_range(x: Any, inner: int, out: Any) -> None:
    outer, size = x.shape
    length = _row_length(size, inner)
    low, high, found = np.empty(length, np.float32), np.empty(length, np.float32), np.empty(length, np.float32)
    for block in range(outer):
        low[:], high[:], found[:] = 0, 0, 0
        for start in range(0, size, length):
            _extremes_row(x[block, start : start + length], low, high, found)
        for start in range(0, length, inner):
            for i in range(inner):
                out[0, block, i] = min(out[0, block, i], low[start + i])
                out[1, block, i] = max(out[1, block, i], high[start + i])
                out[2, block, i] = max(out[2, block, i], found[start + i])


@_kernel
def _scale_and_round(x: Any, biases: Any, factors: Any, low: float, high: float, y: Any) -> None:
    length = _row_length(x.size, factors.size)
    bias, factor = np.empty(length), np.empty(length)
    _tile(biases, bias)
    _tile(factors, factor)
    for start in range(0, x.size, length):
        part, out = x[start : start + length], y[start : start + length]
        for i in range(part.size):
            out[i] = _clip(np.rint((part[i] + bias[i]) * factor[i]), low, high)


class Grid:
    """A scale and zero point that broadcast against a tensor, laid out for the kernels.

    The tensor is seen as (outer, block, inner), where the grid is constant along `block`.
    """

    def __init__(
        self, shape: tuple[int, ...], scale: Array, zero_point: Array, draw: Array | None, qmin: float, qmax: float
    ) -> None:
        self._scale_shape = scale.shape
        sizes = np.broadcast_shapes(scale.shape, zero_point.shape, (1,) * len(shape))
        stop = len(shape)
        while stop > 0 and sizes[stop - 1] > 1:
            stop -= 1
        start = stop
        while start > 0 and sizes[start - 1] == 1:
            start -= 1
        self._spread = (*shape[:start], *(1,) * (stop - start), *shape[stop:])
        self._outer = math.prod(shape[:start])
        self._arguments = (
            self._lay_out(scale),
            self._lay_out(zero_point),
            np.float32(qmin),
            np.float32(qmax),
            _NO_DRAW if draw is None else int(draw) & 0xFFFFFFFF,
        )

    def _lay_out(self, values: Array) -> Array:
        spread = np.empty(self._spread, np.float32)
        spread[...] = values
        return spread.reshape(self._outer, -1)

    def _rows(self, values: Array) -> Array:
        return values.reshape(self._outer, -1)

    def quantize(self, x: Array, y: Array, inside: Array) -> None:
        """Fill `y`, and `inside` with whether each code needed no clipping. All are contiguous."""
        _forward(self._rows(x), *self._arguments, self._rows(y), self._rows(inside))

    def scale_gradient(self, grad: Array, x: Array) -> Array:
        sums = np.zeros(self._arguments[0].shape)
        _scale_gradient(self._rows(grad), self._rows(x), *self._arguments, sums)
        sizes = (1,) * (len(self._spread) - len(self._scale_shape)) + self._scale_shape
        shared = tuple(axis for axis, size in enumerate(sizes) if size == 1)
        return np.asarray(sums.reshape(self._spread).sum(shared), np.float32).reshape(self._scale_shape)


def mask_gradient(grad: Array, inside: Array, out: Array) -> None:
    _mask(grad.reshape(-1), inside.reshape(-1), out.reshape(-1))


def finite_range(blocks: Array) -> Array:
    """Minima, maxima and whether any value was finite, stacked: (3, outer, 1, inner)."""
    outer, _, inner = blocks.shape
    out = np.zeros((3, outer, inner), np.float32)
    _finite_range(blocks.reshape(outer, -1), inner, out)
    return out[:, :, None]


def scale_and_round(x: Array, bias: Array, factor: Array, low: float, high: float, y: Array) -> None:
    """Fill `y` as `integer.arithmetic.composed_scale_and_round` would. Both are contiguous."""
    bias, factor = (np.array(values, ndmin=1) for values in np.broadcast_arrays(bias, factor))
    _scale_and_round(x.reshape(-1), bias, factor, float(low), float(high), y.reshape(-1))
