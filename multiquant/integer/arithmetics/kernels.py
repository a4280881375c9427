"""The kernels of steps that only a runtime's arithmetic has, by their op and their rounding."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ... import ops
from ...backend_api import Array, Function, Tensor, backend_of
from ...ops.attending import with_causal
from ...ops.resizing import new_sizes, size_from
from ..arithmetic import FLOAT32_WHOLE, wide
from ..context import Context, Kernel, Record, span_of
from ..ops.reductions import window_sums
from ..roundings import HIGH_BITS, as_result, floor, in_float32, product_ties_up, ties_away, twice
from . import gemmlowp


def _recorded(record: Record | None, accumulator: Tensor) -> Tensor:
    if record is not None:
        record["accumulator"] = np.asarray(accumulator, np.int64)
    return accumulator


def _scale(context: Context) -> Function:
    """Also converts between widths, where there is neither a weight nor a bias."""
    weight, bias = context.arrays.get("weight", 1), context.arrays.get("bias", 0)
    factor, requantize = context.device.constant(weight), context.requantizer([0], bias=bias)

    def run(record: Record | None, x: Tensor) -> Tensor:
        ops.arguments.check_broadcast(tuple(x.shape), np.shape(weight), repr(context.step.name))
        if record is not None:
            record["accumulator"] = x.astype(np.int64) * weight + bias
        return requantize(wide(x) if context.inputs[0].scale is None else x * factor)

    return run


def _prelu_twice(context: Context) -> Function:
    arrays, slopes = context.arrays, context.device.constant(context.weights(), "float64")
    above, below = (twice(context.device, *pair) for pair in zip(arrays["multiplier"], arrays["shift"], strict=True))

    def run(record: Record | None, x: Tensor) -> Tensor:
        ops.arguments.check_broadcast(tuple(x.shape), arrays["weight"].shape, repr(context.step.name))
        return as_result(ops.where(x < 0.0, below(wide(x) * slopes), above(wide(x))), span_of(context.result))

    return run


def _of_two(context: Context, compute: Function) -> Function:
    def run(record: Record | None, a: Tensor, b: Tensor) -> Tensor:
        ops.arguments.check_broadcast(tuple(a.shape), tuple(b.shape), repr(context.step.name))
        return as_result(compute(record, wide(a), wide(b)), span_of(context.result))

    return run


def _add_twice(context: Context) -> Function:
    device, arrays, gain, sign = context.device, context.arrays, 2.0 ** context.attrs["headroom"], context.attrs["sign"]
    first, second = (
        twice(device, *pair) for pair in zip(arrays["input_multiplier"], arrays["input_shift"], strict=True)
    )
    last = twice(device, arrays["multiplier"], arrays["shift"])
    return _of_two(context, lambda record, a, b: last(_recorded(record, first(a * gain) + second(b * gain) * sign)))


def _add_up(context: Context) -> Function:
    multipliers, unit = context.arrays["multiplier"] * [1, context.attrs["sign"]], 2.0 ** -int(context.arrays["shift"])
    first, second = (context.device.constant(x, "float64") for x in multipliers)
    return _of_two(context, lambda record, a, b: floor(_recorded(record, a * first + b * second) * unit + 0.5))


def _fused(x: Tensor, factor: Tensor, addend: Tensor) -> Tensor:
    """x * factor + addend, rounded once to float32."""
    return wide(backend_of(x).cast(x * factor + addend, "float32"))


def _add_float32(context: Context) -> Function:
    first, second, offset = (
        context.device.constant(x, "float64") for x in (*context.arrays["factor"], context.arrays["offset"])
    )
    zero_a, zero_b, zero = map(float, context.attrs["stored_zero_points"])

    def compute(record: Record | None, a: Tensor, b: Tensor) -> Tensor:
        return backend_of(a).unary("round", _fused(a + zero_a, first, _fused(b + zero_b, second, offset))) - zero

    return _of_two(context, compute)


def _reduction(context: Context, scale_for: Callable[[int], Function]) -> Function:
    """`scale_for` takes the divisor, which is known only at run time."""

    def run(record: Record | None, x: Tensor) -> Tensor:
        count, reach = math.prod(x.shape[axis] for axis in context.attrs["axis"]), context.inputs[0]._max_offset
        context.check_int32(count, reach)
        sums = wide(ops.sum(x if count * reach <= FLOAT32_WHOLE else wide(x), **context.attrs))
        scale = scale_for(count if context.step.op == "mean" else 1)
        return as_result(scale(_recorded(record, sums)), span_of(context.result))

    return run


def _reduction_twice(context: Context) -> Function:
    multiplier, shift = int(context.arrays["multiplier"]), int(context.arrays["shift"])

    def scale_for(count: int) -> Function:
        more = min(count.bit_length() - 1, 32, 2 * HIGH_BITS - shift)
        return twice(context.device, (multiplier << more) // count, shift + more)

    return _reduction(context, scale_for)


def _reduction_float32(context: Context) -> Function:
    factor, divisor = context.arrays["factor"], context.arrays["divisor"]
    device, zero = context.device, context.stored_zero_point
    return _reduction(context, lambda count: in_float32(device, factor / (divisor * np.float32(count)), zero))


def _avg_pool(context: Context) -> Function:
    sum_up, zero = window_sums(context), context.stored_zero_point
    scale = in_float32(context.device, context.arrays["factor"]) if context.rounding == "float32" else None

    def run(record: Record | None, x: Tensor) -> Tensor:
        sums, counts = sum_up(x)
        sums = wide(_recorded(record, sums))
        if scale is not None:
            return as_result(scale(sums), span_of(context.result))
        divisor = context.device.constant(counts, "float64")
        b, total = backend_of(x), sums + divisor * zero
        # The half keeps an inexact quotient off whole numbers.
        size = floor((b.unary("abs", total) + floor(divisor * 0.5) + 0.5) / divisor)
        means = b.where(total < 0.0, -size, size)
        return as_result(means - zero, span_of(context.result))

    return run


def _positions_by_steps(old: int, new: int, coordinates: str) -> tuple[Array, Array, int]:
    """For each new pixel, the old one before it and the weight of the next; and the sum of the two weights."""
    corner = coordinates == "align_corners" and new > 1
    step = (1024 * (old - corner) + (new - corner) // 2) // (new - corner)
    positions = np.arange(new) * step + (step // 2 - 512) * (coordinates == "half_pixel")
    return *np.divmod(np.clip(positions, 0, 1024 * (old - 1)), 1024), 1024


def _positions_in_float32(old: int, new: int, coordinates: str) -> tuple[Array, Array, int]:
    corner = coordinates == "align_corners" and new > 1
    step = np.float32(old - corner) / np.float32(new - corner)
    start = (step - 1) / 2 if coordinates == "half_pixel" else 0
    before, fraction = np.divmod(np.clip(np.arange(new, dtype=np.float32) * step + start, 0, old - 1), 1)
    return before, np.rint(fraction * 2048), 2048


def _resize(context: Context) -> Function:
    size, factor, coordinates = (context.attrs[key] for key in ("size", "factor", "coordinates"))
    zero, constant = context.stored_zero_point, context.device.constant
    positions = _positions_by_steps if context.rounding == "away" else _positions_in_float32

    def along_rows(x: Tensor, new: int) -> tuple[Tensor, int]:
        b, old = backend_of(x), x.shape[0]
        before, share, whole = positions(old, new, coordinates)
        table = b.reshape(x, (old, -1))
        first, second = (b.take(table, constant(rows, "int64")) for rows in (before, np.minimum(before + 1, old - 1)))
        y = first * float(whole) + (second - first) * constant(share[:, None], "float64")
        return b.reshape(y, (new, *x.shape[1:])), whole

    def run(record: Record | None, x: Tensor, like: Tensor = None) -> Tensor:
        b, (rows, columns) = backend_of(x), new_sizes(tuple(x.shape), size_from(like, size), factor)
        y, whole = along_rows(b.transpose(wide(x), (1, 0, 2, 3)), rows)
        y = along_rows(b.transpose(y, (2, 1, 0, 3)), columns)[0]
        y = _recorded(record, b.transpose(y, (1, 2, 0, 3))) * whole**-2
        y = ties_away(y + zero) - zero if context.rounding == "away" else floor(y + 0.5)
        return as_result(y, span_of(context.result))

    return run


def _leading_bit(x: Tensor) -> Tensor:
    """The largest power of two that is not above `x`, which is from 1 to 2^64."""
    b, power = backend_of(x), x * 0.0 + 1.0
    for bits in (32, 16, 8, 4, 2, 1):
        power = b.where(power * 2.0**bits <= x, power * 2.0**bits, power)
    return power


def _softmax(context: Context, normalize: Callable[[Tensor, Any], Tensor]) -> Function:
    lookup, axis = context.lookup("table", 0, 0, "float64"), context.attrs["axis"]

    def run(record: Record | None, x: Tensor) -> Tensor:
        powers = _recorded(record, lookup(ops.max(x, axis, keepdims=True) - x))
        return as_result(normalize(powers, axis), span_of(context.result))

    return run


def _softmax_twice(context: Context) -> Function:
    reciprocal, top = gemmlowp.reciprocal(context.device), context.device.constant(2**31 - 1, "float64")

    def normalize(powers: Tensor, axis: int) -> Tensor:
        b, total = backend_of(powers), ops.sum(ties_away(powers * 2.0**-12), axis, keepdims=True)
        leading = _leading_bit(total)
        inverse = reciprocal((total / leading - 1.0) * 2.0**31) * 2.0
        return ties_away(product_ties_up(powers, b.where(inverse > top, top, inverse)) / (leading * 16.0))

    return _softmax(context, normalize)


def _softmax_up(context: Context) -> Function:
    reciprocal = context.lookup("reciprocals", 2**16, 0, "float64")

    def normalize(powers: Tensor, axis: int) -> Tensor:
        b, total = backend_of(powers), ops.sum(powers, axis, keepdims=True)
        leading = _leading_bit(total)
        place = floor(total / leading * 2.0**16 + 0.5)
        return floor(powers * reciprocal(b.where(place < 2.0**17, place, place - 1.0)) / leading + 0.5)

    return _softmax(context, normalize)


def _squares(context: Context) -> Function:
    requantize = context.requantizer([0])
    return lambda record, x: requantize(_recorded(record, ops.sum(wide(x) * wide(x), -1, keepdims=True)))


# A step that is not listed has its op's usual kernel, whose requantizer follows the rounding.
KERNELS: dict[tuple[str, str | None], Kernel] = {
    ("prelu", "twice"): _prelu_twice,
    ("squares", "up"): _squares,
    ("causal", None): lambda context: lambda record, q, k: with_causal(None, q, k),
    ("convert", "twice"): _scale,
    **{("scale", rounding): _scale for rounding in ("twice", "up", "float32")},
    ("add", "twice"): _add_twice,
    ("add", "up"): _add_up,
    ("add", "float32"): _add_float32,
    **{(op, "twice"): _reduction_twice for op in ("mean", "sum")},
    **{(op, "float32"): _reduction_float32 for op in ("mean", "sum")},
    **{("avg_pool2d", rounding): _avg_pool for rounding in ("away", "float32")},
    **{("resize", rounding): _resize for rounding in ("away", "up")},
    ("softmax", "twice"): _softmax_twice,
    ("softmax", "up"): _softmax_up,
}
