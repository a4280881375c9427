"""Computing a grid, which is a scale and a zero point, from a range. Training and deployment share this code."""

from ..backend_api import Tensor, backend_of
from .scheme import Scheme

# The product of two such scales, and its reciprocal, are still normal float32 numbers.
SCALE_FLOOR = 2.0**-60


def larger(a: Tensor, b: Tensor) -> Tensor:
    return backend_of(a).where(a > b, a, b)


def grid_of(scheme: Scheme, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
    """The scale and zero point, both float32, for a range that includes 0."""
    b = backend_of(low)
    top = b.asarray(float(scheme.qmax), low)
    if scheme.has_zero_point:
        scale = b.divide(high - low, b.asarray(float(scheme.qmax - scheme.qmin), low))
    elif scheme.qmin < -scheme.qmax:
        scale = larger(b.divide(low, b.asarray(float(scheme.qmin), low)), b.divide(high, top))
    else:
        scale = b.divide(larger(-low, high), top)
    scale = usable_scale(scheme, scale)
    if not scheme.has_zero_point:
        return scale, b.zeros_like(scale)
    zero_point = b.unary("round", b.divide(-low, scale)) + float(scheme.qmin)
    return scale, b.where(zero_point > top, top, zero_point)


def usable_scale(scheme: Scheme, scale: Tensor) -> Tensor:
    """Clamp a scale so that every code has a finite value, and round it up to a power of two for `pow2`."""
    b = backend_of(scale)
    ceiling = b.asarray(2.0 ** (127 - scheme.bits), scale)
    scale = larger(scale, b.asarray(SCALE_FLOOR, scale))  # also replaces NaN
    scale = b.where(scale > ceiling, ceiling, scale)
    return _next_power_of_two(scale) if scheme.pow2 else scale


def _next_power_of_two(x: Tensor) -> Tensor:
    # log2 is inexact at powers of two. Instead, adding and subtracting x * 2^53 rounds x up to the next power of two,
    # or gives 0 if x already is one.
    b = backend_of(x)
    wide = b.cast(x, "float64")
    shifted = b.optimization_barrier(wide * 2.0**53)
    power = b.cast(b.optimization_barrier(shifted + wide) - shifted, "float32")
    return b.where(power == 0.0, x, power)


def bias_code_limit(input_bits: int, weight_bits: int) -> float:
    """The largest bias code: half the range of an int32 accumulator, or above 8 bits, 2^46 in an int64 one."""
    return 2.0**30 if max(input_bits, weight_bits) <= 8 else 2.0**46
