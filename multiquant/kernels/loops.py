"""The loops over whole tensors, which are passed flattened.

Each loop's first arguments are its first task, the task after its last, and `Tiling.sizes`. Within a task, the
parameters of each channel are repeated along a row, so that a loop over few channels still vectorises.

`codes` is (qmin, qmax). `bounds` is (low, high) of a ReLU that comes before the rounding, with NaN for no bound.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import float32
from numba.extending import intrinsic

from .compiling import inlined
from .openmp import parallel_loop

NO_DRAW = -1


@inlined
def _rows(sizes: Any, task: int) -> tuple[int, int, int]:
    """A task's block, its first row, and the row after its last."""
    repeats, _, size, _, length, parts = sizes
    block, part = divmod(task, parts)
    rows = repeats * -(-size // length)
    return block, part * rows // parts, (part + 1) * rows // parts


@inlined
def _span(sizes: Any, block: int, row: int) -> tuple[int, int]:
    _, blocks, size, _, length, _ = sizes
    repeat, within = divmod(row, -(-size // length))
    origin = (repeat * blocks + block) * size
    return origin + within * length, origin + min((within + 1) * length, size)


@inlined
def _tile(values: Any, row: Any) -> None:
    if values.size == 1:
        row[:] = values[0]
        return
    for start in range(0, row.size, values.size):
        for i in range(values.size):
            row[start + i] = values[i]


@inlined
def _three_rows(length: int) -> Any:
    return np.empty(length, np.float32), np.empty(length, np.float32), np.empty(length, np.float32)


@inlined
def _tile_grid(scales: Any, zeros: Any, scale: Any, inverse: Any, zero: Any) -> None:
    _tile(scales, scale)
    _tile(zeros, zero)
    for i in range(scale.size):
        inverse[i] = np.float32(1) / scale[i]


@inlined
def _drain(row: Any, sums: Any) -> None:
    """Add a tiled row up into `sums`, and clear it."""
    for start in range(0, row.size, sums.size):
        for i in range(sums.size):
            sums[i] += row[start + i]
    row[:] = 0


@inlined
def _mix(h: Any) -> Any:
    for _ in range(2):
        h = np.uint32(np.uint32(h ^ (h >> np.uint32(16))) * np.uint32(0x45D9F3B))
    return np.uint32(h ^ (h >> np.uint32(16)))


@inlined
def _whole(v: Any, stochastic: bool, position: Any) -> Any:
    if not stochastic:
        return np.rint(v)
    u = np.float32(np.int32(_mix(np.uint32(position)) >> np.uint32(8))) * np.float32(2.0**-24)
    low = np.floor(v)
    return low + (np.float32(1) if u < v - low else np.float32(0))


@inlined
def _clip(q: Any, low: Any, high: Any) -> Any:
    q = low if q < low else q
    return high if q > high else q


def _instruction(name: str) -> Any:
    def build(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        kind = ir.FunctionType(ir.FloatType(), [ir.FloatType()] * 2)
        return builder.call(builder.module.declare_intrinsic(name, [ir.FloatType()], kind), operands)

    return intrinsic(lambda context, a, b: (float32(float32, float32), build))


# Python's min and max, or a selection, would become a masked store, which takes four times as long on AMD's cores.
_least, _greatest = _instruction("llvm.minnum"), _instruction("llvm.maxnum")


@inlined
def _join_extremes(low: Any, high: Any, inner: int) -> None:
    """Reduce tiled rows by halves, until their first `inner` places hold each channel's extremes."""
    tiles = low.size // inner
    while tiles > 1:
        kept = tiles - tiles // 2
        lows, highs = low[kept * inner : tiles * inner], high[kept * inner : tiles * inner]
        for i in range(lows.size):
            low[i], high[i] = _least(low[i], lows[i]), _greatest(high[i], highs[i])
        tiles = kept


@inlined
def _slope(whole: Any, v: Any, q: Any, code: Any, zero: Any) -> Any:
    slope = whole - v if code == q else code - zero
    return slope if slope == slope else np.float32(0)


@inlined
def _round_row(x: Any, grid: Any, codes: Any, bounds: Any, stochastic: bool, start: Any, y: Any, inside: Any) -> None:
    scale, inverse, zero = grid
    for i in range(x.size):
        value = x[i]
        q = _whole(_clip(value, bounds[0], bounds[1]) * inverse[i], stochastic, start + np.uint32(i)) + zero[i]
        code = _clip(q, codes[0], codes[1])
        y[i] = (code - zero[i]) * scale[i]
        inside[i] = (code == q) & ~((value <= bounds[0]) | (value >= bounds[1]))


@parallel_loop
def round_values(
    first: int, last: int, sizes: Any, scales: Any, zeros: Any, codes: Any, bounds: Any, draw: int,
    x: Any, y: Any, inside: Any,
) -> None:  # fmt: skip
    scale, inverse, zero = _three_rows(sizes[4])
    key = _mix(np.uint32(draw))
    for task in range(first, last):
        block, first_row, last_row = _rows(sizes, task)
        _tile_grid(scales[block], zeros[block], scale, inverse, zero)
        for row in range(first_row, last_row):
            start, stop = _span(sizes, block, row)
            part, out, mask, position = x[start:stop], y[start:stop], inside[start:stop], np.uint32(key + start)
            # Two calls, so that each loop is compiled without the other's work.
            if draw == NO_DRAW:
                _round_row(part, (scale, inverse, zero), codes, bounds, False, position, out, mask)
            else:
                _round_row(part, (scale, inverse, zero), codes, bounds, True, position, out, mask)


@parallel_loop
def mask_gradient(first: int, last: int, sizes: Any, grad: Any, inside: Any, out: Any) -> None:
    tasks = sizes[1] * sizes[5]
    start, stop = first * grad.size // tasks, last * grad.size // tasks
    incoming, mask, part = grad[start:stop], inside[start:stop], out[start:stop]
    for i in range(part.size):
        value = incoming[i]
        part[i] = value if mask[i] else np.float32(0)


@inlined
def _slope_row(
    grad: Any, x: Any, inverse: Any, zero: Any, codes: Any, bounds: Any, stochastic: bool, start: Any, sums: Any
) -> None:
    for i in range(x.size):
        v = _clip(x[i], bounds[0], bounds[1]) * inverse[i]
        whole = _whole(v, stochastic, start + np.uint32(i))
        q = whole + zero[i]
        sums[i] += grad[i] * _slope(whole, v, q, _clip(q, codes[0], codes[1]), zero[i])


@parallel_loop
def scale_gradient(
    first: int, last: int, sizes: Any, scales: Any, zeros: Any, codes: Any, bounds: Any, draw: int,
    grad: Any, x: Any, out: Any,
) -> None:  # fmt: skip
    scale, inverse, zero = _three_rows(sizes[4])
    sums = np.zeros(sizes[4])
    key = _mix(np.uint32(draw))
    for task in range(first, last):
        block, first_row, last_row = _rows(sizes, task)
        _tile_grid(scales[block], zeros[block], scale, inverse, zero)
        for row in range(first_row, last_row):
            start, stop = _span(sizes, block, row)
            part, incoming, position = x[start:stop], grad[start:stop], np.uint32(key + start)
            if draw == NO_DRAW:
                _slope_row(incoming, part, inverse, zero, codes, bounds, False, position, sums)
            else:
                _slope_row(incoming, part, inverse, zero, codes, bounds, True, position, sums)
        _drain(sums, out[task])


@parallel_loop
def finite_range(first: int, last: int, sizes: Any, bounds: Any, x: Any, out: Any) -> None:
    """For each task, find the range of the finite values (widened to include 0), and whether there were any."""
    inner, length = sizes[3], sizes[4]
    low, high = np.empty(length, np.float32), np.empty(length, np.float32)
    for task in range(first, last):
        block, first_row, last_row = _rows(sizes, task)
        low[:], high[:] = np.inf, -np.inf
        for row in range(first_row, last_row):
            start, stop = _span(sizes, block, row)
            part = x[start:stop]
            for i in range(part.size):
                value = _clip(part[i], bounds[0], bounds[1])
                value += value - value  # an infinity becomes NaN, which _least and _greatest ignore
                low[i], high[i] = _least(low[i], value), _greatest(high[i], value)
        _join_extremes(low, high, inner)
        for i in range(inner):
            out[task, 0, i], out[task, 1, i], out[task, 2, i] = min(low[i], 0), max(high[i], 0), low[i] <= high[i]


@parallel_loop
def moments(first: int, last: int, sizes: Any, origins: Any, x: Any, out: Any) -> None:
    """For each task, find the sums of x - origin and of its square, and the minimum and maximum of x."""
    inner, length = sizes[3], sizes[4]
    origin, low, high = _three_rows(length)
    sums, squares = np.zeros(length), np.zeros(length)
    for task in range(first, last):
        block, first_row, last_row = _rows(sizes, task)
        _tile(origins[block], origin)
        _tile(origins[block], low)
        _tile(origins[block], high)
        for row in range(first_row, last_row):
            start, stop = _span(sizes, block, row)
            part = x[start:stop]
            for i in range(part.size):
                value = part[i]
                offset = np.float64(value - origin[i])
                sums[i] += offset
                squares[i] += offset * offset
                low[i], high[i] = _least(low[i], value), _greatest(high[i], value)
        _drain(sums, out[task, 0])
        _drain(squares, out[task, 1])
        _join_extremes(low, high, inner)
        for i in range(inner):
            out[task, 2, i], out[task, 3, i] = low[i], high[i]


@inlined
def _tile_three(values: Any, block: int, rows: Any) -> None:
    _tile(values[0, block], rows[0])
    _tile(values[1, block], rows[1])
    _tile(values[2, block], rows[2])


@parallel_loop
def normalize_and_round(
    first: int, last: int, sizes: Any, norm: Any, scale: Any, zero: Any, codes: Any, bounds: Any, x: Any, y: Any
) -> None:
    """`norm` stacks the means, factors and biases. A scale of 0 skips the rounding, to initialise a learned step."""
    inverse = np.float32(1) / scale
    mean, factor, bias = _three_rows(sizes[4])
    for task in range(first, last):
        block, first_row, last_row = _rows(sizes, task)
        _tile_three(norm, block, (mean, factor, bias))
        for row in range(first_row, last_row):
            start, stop = _span(sizes, block, row)
            part, out = x[start:stop], y[start:stop]
            for i in range(part.size):
                value = _clip((part[i] - mean[i]) * factor[i] + bias[i], bounds[0], bounds[1])
                rounded = (_clip(np.rint(value * inverse) + zero, codes[0], codes[1]) - zero) * scale
                out[i] = value if scale == 0 else rounded


@parallel_loop
def normalized_gradient(
    first: int, last: int, sizes: Any, norm: Any, scale: Any, zero: Any, codes: Any, bounds: Any,
    grad: Any, x: Any, passed: Any, out: Any,
) -> None:  # fmt: skip
    """Fill `passed` with the gradient that reaches the normalised values.

    For each task, `out` gets that gradient's sum, the sum of its product with x - mean, and the scale's gradient.
    """
    inverse = np.float32(1) / scale
    mean, factor, bias = _three_rows(sizes[4])
    sums, products, slopes = _three_rows(sizes[4])
    sums[:], products[:], slopes[:] = 0, 0, 0
    for task in range(first, last):
        block, first_row, last_row = _rows(sizes, task)
        _tile_three(norm, block, (mean, factor, bias))
        for row in range(first_row, last_row):
            start, stop = _span(sizes, block, row)
            part, incoming, outgoing = x[start:stop], grad[start:stop], passed[start:stop]
            for i in range(part.size):
                centred, g = part[i] - mean[i], incoming[i]
                value = centred * factor[i] + bias[i]
                v = _clip(value, bounds[0], bounds[1]) * inverse
                whole = np.rint(v)
                q = whole + zero
                code = _clip(q, codes[0], codes[1])
                passes = (code == q) & ~((value <= bounds[0]) | (value >= bounds[1]))
                kept = g if passes else np.float32(0)
                outgoing[i] = kept
                sums[i] += kept
                products[i] += kept * centred
                slopes[i] += g * _slope(whole, v, q, code, zero)
            if row == last_row - 1 or row % 256 == 255:  # often enough that float32 loses little
                _drain(sums, out[task, 0])
                _drain(products, out[task, 1])
                _drain(slopes, out[task, 2])


@parallel_loop
def norm_input_gradient(first: int, last: int, sizes: Any, norm: Any, terms: Any, x: Any, passed: Any) -> None:
    """Turn `passed` into passed * terms[0] + (x - mean) * terms[1] + terms[2]."""
    own, along, common = _three_rows(sizes[4])
    mean = np.empty(sizes[4], np.float32)
    for task in range(first, last):
        block, first_row, last_row = _rows(sizes, task)
        _tile_three(terms, block, (own, along, common))
        _tile(norm[0, block], mean)
        for row in range(first_row, last_row):
            start, stop = _span(sizes, block, row)
            part, out = x[start:stop], passed[start:stop]
            for i in range(part.size):
                out[i] = out[i] * own[i] + (part[i] - mean[i]) * along[i] + common[i]


@parallel_loop
def scale_and_round(
    first: int, last: int, sizes: Any, biases: Any, factors: Any, low: float, high: float, x: Any, y: Any
) -> None:
    bias, factor = np.empty(sizes[4]), np.empty(sizes[4])
    _tile(biases, bias)
    _tile(factors, factor)
    for row in range(_rows(sizes, first)[1], _rows(sizes, last - 1)[2]):
        start, stop = _span(sizes, 0, row)
        part, out = x[start:stop], y[start:stop]
        for i in range(part.size):
            out[i] = _clip(np.rint((part[i] + bias[i]) * factor[i]), low, high)


@parallel_loop
def draw_mask(first: int, last: int, sizes: Any, draw: int, p: Any, mask: Any) -> None:
    offset = _mix(np.uint32(draw))
    for row in range(_rows(sizes, first)[1], _rows(sizes, last - 1)[2]):
        start, stop = _span(sizes, 0, row)
        out = mask[start:stop]
        for i in range(out.size):
            out[i] = (
                np.float32(np.int32(_mix(np.uint32(start + i + offset)) >> np.uint32(8))) * np.float32(2.0**-24) >= p
            )
