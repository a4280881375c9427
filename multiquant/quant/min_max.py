"""Fake quantization to a min..max range, with the same arithmetic as TensorFlow's fake_quant_with_min_max ops."""

import numpy as np

from .._base import InvalidValue, checks
from ..backend_api import Array, Shape, Tensor, backend_of, record, recorded, static
from ..ops import attributes
from ..ops.arguments import as_float, differ, show
from ..ops.elementwise import clip
from ..ops.record import Op

# A narrower range is treated as 0..0, because 1 / scale could overflow.
_NARROWEST = 2e-34


def fake_quant_min_max(
    x: Tensor, min: Tensor, max: Tensor, *, bits: int = 8, narrow_range: bool = False, per_channel: bool = False
) -> Tensor:
    """Quantize to 2^bits evenly spaced values, after shifting min..max so that 0 is one of them.

    Formula: s = (max - min) / (q1 - q0), with the codes q0 = [narrow_range] to q1 = 2^bits - 1;
        z = round(clip(q0 - min / s, q0, q1)); L = (q0 - z) * s; H = (q1 - z) * s;
        y = the multiple of s nearest to clip(x, L, H), with ties going up. NaN stays NaN.
    Gradient: to x where L <= x <= H, to `min` below that, and to `max` above it.
    Paper: Jacob et al. 2018, arXiv:1712.05877.

    Args:
        per_channel: Whether `min` and `max` have a value for each index of the last axis.
    """
    if recorded(x, min, max):
        return record("fake_quant_min_max", x, min, max, bits=bits, narrow_range=narrow_range, per_channel=per_channel)
    return round_to_range(x, min, max, bits, narrow_range, per_channel, per_channel)


def round_to_range(
    x: Tensor, min: Tensor, max: Tensor, bits: int, narrow_range: bool, per_channel: bool, multiply: bool
) -> Tensor:
    """The body of `fake_quant_min_max`.

    If `multiply` is true, x / s is computed as x * (1 / s), as in TensorFlow's fixed-range and per-channel ops.
    """
    b = backend_of(x, min, max)
    given = as_float(b.asarray(x, min))
    x = b.cast(given, "float32")
    min, max = b.cast(b.asarray(min, x), "float32"), b.cast(b.asarray(max, x), "float32")
    shape = _bounds_shape(b.shape(x), b.shape(min), b.shape(max), bits, per_channel)
    min, max = b.reshape(min, shape), b.reshape(max, shape)
    if b.is_concrete(min) and b.is_concrete(max):
        _check_range(b.to_numpy(min), b.to_numpy(max))

    q0, q1 = 1.0 if narrow_range else 0.0, 2.0**bits - 1.0
    start, end = b.stop_gradient(min), b.stop_gradient(max)
    empty = end - start < _NARROWEST
    width, steps = b.where(empty, b.asarray(1.0, x), end - start), b.asarray(q1 - q0, x)
    scale, inverse = b.divide(width, steps), b.divide(steps, width)
    zero_point = _round_half_up(clip(q0 - b.divide(start, scale), q0, q1))
    low, high = b.optimization_barrier((q0 - zero_point) * scale), b.optimization_barrier((q1 - zero_point) * scale)
    zero_code = b.unary("floor", b.optimization_barrier(-low * inverse) + 0.5)

    shifted = b.optimization_barrier(clip(b.stop_gradient(x), low, high) - low)
    position = b.optimization_barrier(shifted * inverse) if multiply else b.divide(shifted, scale)
    y = b.optimization_barrier(b.unary("floor", b.optimization_barrier(position - zero_code) + 0.5) * scale)
    y = b.where(empty & ~b.unary("isnan", x), b.asarray(0.0, x), y)
    surrogate = b.where((x < low) & ~empty, min, b.where((x > high) & ~empty, max, x))
    return b.cast(b.straight_through(y, surrogate), b.dtype(given))


def _round_half_up(x: Tensor) -> Tensor:
    b = backend_of(x)
    whole = b.unary("floor", x)
    return whole + b.cast(x - whole >= 0.5, "float32")  # floor(x + 0.5) is wrong just below 0.5


@static
def _bounds_shape(shape: Shape, low: Shape, high: Shape, bits: int, per_channel: bool) -> Shape:
    checks.whole(bits, "bits", 2, 16)
    for given in (low, high):
        if per_channel and (len(shape) == 0 or len(given) != 1 or differ(given[0], shape[-1])):
            raise InvalidValue(
                f"With per_channel, min and max need one value for each index of the last axis of "
                f"shape {show(shape)}, but one has shape {show(given)}."
            )
        if not per_channel and any([size != 1 for size in given]):
            raise InvalidValue(f"min or max has shape {show(given)}. Give single numbers, or per_channel=True.")
    return low if per_channel else ()


def _check_range(low: Array, high: Array) -> None:
    valid = np.isfinite(low) & np.isfinite(high) & ((low < high) | ((low == 0) & (high == 0)))
    if not valid.all():
        raise InvalidValue(
            f"fake_quant_min_max got the range {low[~valid][0]:g}..{high[~valid][0]:g}. "
            "Both ends must be finite, with min below max (or both 0)."
        )


def _infer(x: Array, min: Array, max: Array, *, bits: int, narrow_range: bool, per_channel: bool) -> tuple[Shape, str]:
    """Placeholders are no valid range, so only their shapes are checked."""
    _bounds_shape(np.shape(x), np.shape(min), np.shape(max), bits, per_channel)
    return np.shape(x), "float32"


_ATTRS = {"bits": attributes.whole(1, 16), "narrow_range": attributes.flag, "per_channel": attributes.flag}
RECORDS = (Op("fake_quant_min_max", fake_quant_min_max, attrs=_ATTRS, is_estimator=True, infer=_infer),)
