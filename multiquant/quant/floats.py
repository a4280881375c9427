"""Fake quantization to a small float type or a table, with a given scale."""

import numpy as np

from ..backend_api import Array, Tensor, backend_of, framework_of
from ..ops.noise import uniform
from .elements import Element


def power_below(x: Tensor, least: float) -> Tensor:
    """The largest power of two that is at most |x|, or `least`, another power, if that is more. Anything for NaN."""
    b = backend_of(x)
    found = b.power_below(x, least)
    if found is not None:
        return found
    # Adding and subtracting x * 2^53 rounds x up to the next power of two, or gives 0 if x already is one.
    wide = b.cast(b.unary("abs", x), "float64")
    shifted = b.optimization_barrier(wide * 2.0**53)
    above = b.optimization_barrier(shifted + wide) - shifted
    found = b.cast(b.where(above == 0.0, wide, above * 0.5), "float32")
    return b.where(found > least, found, b.asarray(least, x))


def nearest(element: Element, steps: Tensor, draw: Tensor) -> Tensor:
    """Round values that are in units of the scale. They saturate, ties go to the even mantissa, and NaN stays NaN.

    Args:
        draw: The random counter for stochastic rounding, or None to round to nearest.
    """
    b = backend_of(steps)
    top = b.asarray(element.largest, steps)
    steps = b.where(steps > top, top, b.where(steps < -top, -top, steps))
    if len(element.table) > 0:
        return _from_table(element, steps, draw)
    step = power_below(steps, element.least_step / element.relative_step) * element.relative_step
    count = steps / step  # exact, as the step is a power of two
    if draw is None:
        return b.unary("round", count) * step
    whole = b.unary("floor", count)
    return (whole + b.cast(uniform(steps, draw) < count - whole, "float32")) * step


def _from_table(element: Element, steps: Tensor, draw: Tensor) -> Tensor:
    if draw is None:
        return _past(steps, element.thresholds, element.table)
    low, gap = _past(steps, element.table[1:-1], element.table), _past(steps, element.table[1:-1], element.gaps)
    b, high = backend_of(steps), _past(steps, element.table[1:-1], element.table[1:])
    return b.where(uniform(steps, draw) < b.divide(steps - low, gap), high, low)


def _past(x: Tensor, thresholds: tuple[float, ...], results: tuple[float, ...]) -> Tensor:
    """`results[i]` where `x` is above i of the rising thresholds, and NaN for NaN."""
    b = backend_of(x)
    y = b.where(b.unary("isnan", x), x, b.asarray(results[0], x))
    for i in range(len(thresholds)):
        y = b.where(x > thresholds[i], b.asarray(results[i + 1], x), y)
    return y


def round_to_element(
    element: Element, x: Tensor, scale: Tensor, inverse: Tensor, draw: Tensor, gradient: str
) -> Tensor:
    """`nearest(x * inverse) * scale`, for float32 tensors that broadcast.

    Args:
        gradient: "all" passes it to every value, "inside" to those that are not clipped, and "learned" to those and
            to the scale.
    """
    b = backend_of(x)
    if framework_of(x) == "":
        return _on_arrays(element, x, scale, inverse, draw)
    if gradient != "learned" and b.fuses(x):
        y = b.fused_float_quant(element, x, scale, inverse, draw, gradient == "inside")
        if y is not None:
            return y
    return composed_float_quant(element, x, scale, inverse, draw, gradient)


@np.errstate(all="ignore")
def _on_arrays(element: Element, x: Array, scale: Array, inverse: Array, draw: Tensor) -> Array:
    return values_and_mask(element, x, scale, inverse, draw)[0]


def composed_float_quant(
    element: Element, x: Tensor, scale: Tensor, inverse: Tensor, draw: Tensor, gradient: str
) -> Tensor:
    """`round_to_element` from primitive ops. Compilers fuse this form, and the hand-written kernels must match it."""
    b = backend_of(x)
    plain_x, inverse, zero = b.stop_gradient(x), b.stop_gradient(inverse), b.asarray(0.0, x)
    y, inside = values_and_mask(element, plain_x, b.stop_gradient(scale), inverse, draw)
    surrogate = x if gradient == "all" else b.where(inside, x, zero)
    if gradient == "learned":
        slope = (y - b.where(inside, plain_x, zero)) * inverse
        surrogate = surrogate + scale * b.where(b.unary("isnan", slope), zero, slope)
    return b.straight_through(y, surrogate)


def values_and_mask(element: Element, x: Tensor, scale: Tensor, inverse: Tensor, draw: Tensor) -> tuple[Tensor, Tensor]:
    """The fake-quantized values, and a mask of those that were not clipped."""
    b = backend_of(x)
    steps = b.optimization_barrier(b.optimization_barrier(x) * inverse)
    values = b.optimization_barrier(nearest(element, steps, draw))
    return b.optimization_barrier(values * scale), b.unary("abs", steps) <= element.reach
