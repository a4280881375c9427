"""The ways in which runtimes round an accumulator times a multiplier, on any backend's tensors.

Whole numbers are held in float64, and each product is split so that it stays below 2^53.
"""

from typing import Any

import numpy as np

from ..backend_api import Array, Function, Tensor, backend_of
from .arithmetic import FLOAT32_WHOLE, Device, clipped, wide
from .program import Step

# The first of the two roundings of "twice" drops this many bits.
HIGH_BITS = 31


def floor(x: Tensor) -> Tensor:
    return backend_of(x).unary("floor", x)


def ties_away(x: Tensor) -> Tensor:
    b = backend_of(x)
    whole = floor(b.unary("abs", x) + 0.5)
    return b.where(x < 0.0, -whole, whole)


def product_ties_up(x: Tensor, multiplier: Tensor, power: Any = 2.0**HIGH_BITS, digit: float = 2.0**16) -> Tensor:
    """x * multiplier / power, rounded with ties upwards. The multiplier is split at `digit`."""
    high = floor(multiplier * (1 / digit))
    carry = floor((x * (multiplier - high * digit) + power * 0.5) * (1 / digit))
    return floor((x * high + carry) * (digit / power))


def twice(device: Device, multiplier: Any, shift: Any) -> Function:
    """gemmlowp's: drop up to 31 bits with ties upwards, and then the others with ties away from zero."""
    left, right = np.maximum(np.subtract(HIGH_BITS, shift), 0), np.maximum(np.subtract(shift, HIGH_BITS), 0)
    factor, gain, unit = (device.constant(x, "float64") for x in (multiplier, 2.0**left, 2.0**-right))
    shifts_left = bool(np.any(left))
    return lambda x: ties_away(product_ties_up(x * gain if shifts_left else x, factor) * unit)


def _up(device: Device, multiplier: Array, shift: Array) -> Function:
    """For multipliers of 16 bits, and accumulators of up to 44."""
    factor, power = (device.constant(x, "float64") for x in (multiplier, 2.0**shift))
    return lambda x: product_ties_up(x, factor, power, 2.0**8)


def in_float32(device: Device, factor: Any, zero_point: float = 0.0) -> Function:
    """Some kernels add the stored zero point before they round, which decides where ties go."""
    factor = device.constant(factor)

    def run(x: Tensor) -> Tensor:
        b = backend_of(x)
        y = b.cast(x, "float32") * factor
        return b.unary("round", y + zero_point) - zero_point if zero_point else b.unary("round", y)

    return run


def as_result(x: Tensor, span: tuple[int, int]) -> Tensor:
    return clipped(backend_of(x).cast(x, "float32"), *span)


def requantizer(device: Device, step: Step, span: tuple[int, int], bias: Any) -> Function:
    """A function from sums to clipped codes."""
    rounding, arrays = step.attrs["rounding"], step.arrays
    if rounding == "float32":
        scale = in_float32(device, arrays["factor"], float(step.attrs.get("stored_zero_point", 0)))
    else:
        scale = {"twice": twice, "up": _up}[rounding](device, arrays["multiplier"], arrays["shift"])
    # A float32 sum of two exact numbers is their exact sum, rounded as the runtime rounds it.
    is_narrow = rounding == "float32" and np.abs(bias).max() <= FLOAT32_WHOLE
    narrow_bias, wide_bias = device.constant(bias), device.constant(bias, "float64")

    def run(x: Tensor) -> Tensor:
        stays_narrow = is_narrow and backend_of(x).dtype(x) == "float32"
        return as_result(scale(x + narrow_bias if stays_narrow else wide(x) + wide_bias), span)

    return run
