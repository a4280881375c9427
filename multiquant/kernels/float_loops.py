"""The loops of the float formats, which repeat `quant/floats.py`. Their first arguments are as in `loops.py`.

`element` is (largest, reach, least step, relative step), and `table` has an `Element`'s table, thresholds and gaps.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import float32, int32
from numba.extending import intrinsic

from .compiling import inlined
from .loops import NO_DRAW, _clip, _mix, _rows, _span, _tile, _whole
from .openmp import parallel_loop

_EXPONENT, _MAGNITUDE, _TWICE_THE_BIAS = np.int32(0x7F800000), np.int32(0x7FFFFFFF), np.int32(0x7F000000)
_BLOCKS_AT_ONCE = 32


def _reinterpreting(signature: Any, kind: Any) -> Any:
    return intrinsic(lambda context, x: (signature, lambda _, builder, __, given: builder.bitcast(given[0], kind)))


_bits, _number = _reinterpreting(int32(float32), ir.IntType(32)), _reinterpreting(float32(int32), ir.FloatType())


@inlined
def _power_below(x: Any) -> Any:
    return _number(np.int32(_bits(x) & _EXPONENT))


@inlined
def _inverse_of_power(x: Any) -> Any:
    return _number(np.int32(_TWICE_THE_BIAS - _bits(x)))


@inlined
def _to_float(v: Any, element: Any, stochastic: bool, position: Any) -> Any:
    v = _clip(v, -element[0], element[0])
    step = _power_below(v) * element[3]
    step = step if step > element[2] else element[2]
    return _whole(v * _inverse_of_power(step), stochastic, position) * step


@inlined
def _float_row(x: Any, scale: Any, inverse: Any, element: Any, stochastic: bool, start: Any, y: Any) -> None:
    for i in range(x.size):
        y[i] = _to_float(x[i] * inverse[i], element, stochastic, start + np.uint32(i)) * scale[i]


@inlined
def _table_row(x: Any, scale: Any, inverse: Any, table: Any, stochastic: bool, start: Any, y: Any) -> None:
    values, thresholds, gaps = table
    for i in range(x.size):
        v = x[i] * inverse[i]
        chance = np.float32(np.int32(_mix(np.uint32(start + np.uint32(i))) >> np.uint32(8))) * np.float32(2.0**-24)
        found = values[0] if v == v else v
        for k in range(15):
            is_above = (v - values[k]) / gaps[k] > chance if stochastic else v > thresholds[k]
            found = values[k + 1] if is_above else found
        y[i] = found * scale[i]


@parallel_loop
def round_floats(
    first: int, last: int, sizes: Any, scales: Any, inverses: Any, element: Any, table: Any, draw: int,
    x: Any, y: Any, inside: Any,
) -> None:  # fmt: skip
    """The mask is left out if `inside` is empty."""
    scale, inverse = np.empty(sizes[4], np.float32), np.empty(sizes[4], np.float32)
    key = _mix(np.uint32(draw))
    for task in range(first, last):
        block, first_row, last_row = _rows(sizes, task)
        _tile(scales[block], scale)
        _tile(inverses[block], inverse)
        for row in range(first_row, last_row):
            start, stop = _span(sizes, block, row)
            part, out, mask, position = x[start:stop], y[start:stop], inside[start:stop], np.uint32(key + start)
            # Separate calls, so that each loop is compiled without the others' work.
            if element[2] == 0 and draw == NO_DRAW:
                _table_row(part, scale, inverse, table, False, position, out)
            elif element[2] == 0:
                _table_row(part, scale, inverse, table, True, position, out)
            elif draw == NO_DRAW:
                _float_row(part, scale, inverse, element, False, position, out)
            else:
                _float_row(part, scale, inverse, element, True, position, out)
            for i in range(mask.size):
                mask[i] = abs(part[i] * inverse[i]) <= element[1]


@inlined
def _mx_scales(x: Any, size: int, per_peak: Any, floor: Any, scale: Any, inverse: Any) -> None:
    """Give each value its block's scale. Magnitudes are compared as whole numbers, since that vectorises."""
    for block in range(x.size // size):
        start, peak = np.uint64(block * size), np.int32(0)
        for i in range(size):
            bits = np.int32(_bits(x[start + np.uint64(i)]) & _MAGNITUDE)
            peak = max(peak, bits if bits < _EXPONENT else np.int32(0))
        found = max(_power_below(_number(peak)) * per_peak, floor)
        other = np.float32(1) / found
        for i in range(size):
            scale[start + np.uint64(i)], inverse[start + np.uint64(i)] = found, other


@parallel_loop
def round_mx_blocks(
    first: int, last: int, sizes: Any, size: int, per_peak: Any, floor: Any, element: Any, draw: int, x: Any, y: Any
) -> None:
    """Each run of `size` values is a block. Its scale is `per_peak` times its leading power of two, or `floor`."""
    tasks, blocks, length = sizes[1] * sizes[5], x.size // size, _BLOCKS_AT_ONCE * size
    scale, inverse = np.empty(length, np.float32), np.empty(length, np.float32)
    key, end = _mix(np.uint32(draw)), last * blocks // tasks * size
    for start in range(first * blocks // tasks * size, end, length):
        part, out = x[start : min(start + length, end)], y[start : min(start + length, end)]
        if size == 32:  # so that the usual loops are unrolled
            _mx_scales(part, 32, per_peak, floor, scale, inverse)
        else:
            _mx_scales(part, size, per_peak, floor, scale, inverse)
        if draw == NO_DRAW:
            _float_row(part, scale, inverse, element, False, key, out)
        else:
            _float_row(part, scale, inverse, element, True, np.uint32(key + start), out)
