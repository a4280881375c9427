"""Computing a grid, which is a scale and a zero point, from a range. Training and deployment share this code."""

from ..backend_api import Tensor, backend_of
from ..ops.shapes import count
from . import floats
from .elements import E4M3, Element
from .scheme import Scheme

# The product of two such scales, and its reciprocal, are still normal float32 numbers.
SCALE_FLOOR = 2.0**-60
# The least value of an MX block is still a normal number, and frameworks differ on smaller ones.
MX_SCALE_FLOOR = 2.0**-117
LEAST_BLOCK_FACTOR = 2.0**-6  # E4M3's least normal number


def larger(a: Tensor, b: Tensor) -> Tensor:
    return backend_of(a).where(a > b, a, b)


def grid_of(scheme: Scheme, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
    """The scale and zero point, both float32, for a range that includes 0."""
    b = backend_of(low)
    if scheme.element is not None and scheme.block_scale != "":
        return _block_scale(scheme.block_scale, scheme.element, larger(-low, high)), b.zeros_like(low)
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


def _block_scale(kind: str, element: Element, peaks: Tensor) -> Tensor:
    if kind == "pow2":
        return mx_scale(element, peaks)
    unit, factors = two_level_scales(element, peaks)
    return unit * factors


def mx_scale(element: Element, peaks: Tensor) -> Tensor:
    """2^(floor(log2 peak) - emax), where 2^emax is the element's largest power of two."""
    power = floats.power_below(peaks, MX_SCALE_FLOOR * element.top_power)
    return backend_of(peaks).optimization_barrier(power * (1 / element.top_power))


def two_level_scales(element: Element, peaks: Tensor) -> tuple[Tensor, Tensor]:
    """NVFP4's float32 scale for the whole tensor, and its E4M3 factor for each block."""
    b = backend_of(peaks)
    peak = b.reduce("max", b.pad(b.reshape(peaks, (count(b.shape(peaks)),)), ((0, 1),), 0.0), (0,), False)
    unit = larger(b.divide(peak, b.asarray(E4M3.largest * element.largest, peak)), b.asarray(SCALE_FLOOR, peak))
    return unit, block_factors(b.divide(peaks, b.asarray(element.largest, peak)), unit)


def block_factors(scales: Tensor, unit: Tensor) -> Tensor:
    b = backend_of(scales)
    return floats.nearest(E4M3, larger(b.divide(scales, unit), b.asarray(LEAST_BLOCK_FACTOR, unit)), None)


def scale_ceiling(scheme: Scheme) -> float:
    """The largest scale at which all values are finite, and whose reciprocal is a normal number."""
    return 2.0 ** (127 - scheme.bits) if scheme.element is None else 2.0**126 / scheme.element.top_power


def usable_scale(scheme: Scheme, scale: Tensor) -> Tensor:
    """Clamp a scale so that every code has a finite value, and round it up to a power of two for `pow2`."""
    b = backend_of(scale)
    ceiling = b.asarray(scale_ceiling(scheme), scale)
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
