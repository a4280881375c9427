"""Lossless arithmetic on codes: they are widened from float32 to float64, computed on, and rounded back."""

import math
from typing import Any

import numpy as np

from .. import ops
from .._base import InvalidValue, checks
from ..backend_api import Function, Tensor, Traced, backend_of, framework_of, is_float, numeric_array, to_numpy
from .value_checks import is_eager, refuse_if

EXACT_BITS = 24  # float32 holds every integer up to 2^24
_MOST_BITS = 64
_REACH = 126
_POWERS = np.ldexp(np.float32(1), np.arange(-_REACH, _REACH + 1))


def width(bits: Any, name: str = "value_bits") -> int:
    return checks.whole(bits, name, minimum=0, maximum=_MOST_BITS)


def as_tensor(value: Any, what: str) -> Tensor:
    """A tensor of `value`'s own framework, or a NumPy array."""
    if isinstance(value, Traced):
        value.refuse("it makes fixed-point tensors, which a graph cannot hold. Use the model without tracing it")
    if framework_of(value):
        return backend_of(value).asarray(value)
    return numeric_array(value, what)


def as_float32(value: Any, what: str) -> Tensor:
    return narrow(as_tensor(value, what))


def whole_numbers(value: Any, what: str) -> Tensor:
    """Check numbers of bits, and return them as float32 without gradient."""
    bits = ops.stop_gradient(as_float32(value, what))
    refuse_if(ops.floor(bits) != bits, what + " must be whole numbers, but got {}.", bits)
    refuse_if(ops.abs(bits) > 2.0 * _REACH, f"{what} must be within ±{2 * _REACH}, but got {{}}.", bits)
    return bits


def together(*tensors: Tensor) -> list[Tensor]:
    """Convert any arrays among the tensors to the framework and device of the others."""
    b = backend_of(*tensors)
    like = next((x for x in tensors if framework_of(x)), None)
    return [b.asarray(x, like) for x in tensors]


def wide(x: Tensor) -> Tensor:
    return backend_of(x).cast(x, "float64")


def narrow(x: Tensor) -> Tensor:
    b = backend_of(x)
    return b.asarray(b.cast(x, "float32"))


def wide_codes(value: Any, what: str) -> Tensor:
    """Codes that a user gave, in float64 without a detour through float32."""
    x = as_tensor(value, what)
    return wide(x) if framework_of(x) else np.asarray(to_numpy(value), np.float64)


def real_numbers(value: Any, what: str) -> Tensor:
    """Floats as float32, the one precision that all backends share, and integers as they are."""
    x = as_tensor(value, what)
    return narrow(x) if is_float(backend_of(x).dtype(x)) else x


def power_of_two(exponent: Tensor) -> Tensor:
    """2^exponent in float64. It is looked up, since no framework's `exp` or `pow` promises exactness."""
    b = backend_of(exponent)
    if b.is_concrete(exponent) and np.all(np.abs(known := to_numpy(exponent)) <= _REACH):  # far fewer operations
        return wide(b.asarray(_POWERS[known.astype(int) + _REACH], exponent))
    low = b.asarray(-2.0 * _REACH, exponent)
    exponent = b.where(exponent > low, exponent, low)  # also in place of NaN
    exponent = b.where(exponent > -low, -low, exponent)
    half = b.unary("floor", exponent * 0.5)
    table = wide(b.asarray(_POWERS, exponent))
    first, second = [b.take(table, b.cast(part + float(_REACH), "int64")) for part in (half, exponent - half)]
    return first * second


def shifted(x: Tensor, bits: Tensor) -> Tensor:
    """x * 2^bits, in float64."""
    x, bits = together(x, bits)
    return wide(x) * power_of_two(bits)


def ceil_log2(x: Tensor) -> Tensor:
    """ceil(log2(x)), which is -inf for 0. It is exact, since the logarithm only finds the nearest power of two."""
    b = backend_of(x)
    if framework_of(x) and b.is_concrete(x):  # for a few numbers without gradient, the host is quicker
        return b.asarray(ceil_log2(to_numpy(x)), x)
    x = b.stop_gradient(x)
    nearest = b.unary("round", b.unary("log", x) * (1 / math.log(2)))
    found = nearest + b.cast(wide(x) > power_of_two(nearest), "float32")
    return b.where(x == 0.0, b.asarray(-math.inf, x), found)


def round_half_up(x: Tensor) -> Tensor:
    return ops.floor(x + 0.5)


def truncate(x: Tensor) -> Tensor:
    return ops.where(x < 0.0, -ops.floor(-x), ops.floor(x))


def saturate(x: Tensor, value_bits: int) -> Tensor:
    b = backend_of(x)
    limit = b.asarray(2.0**value_bits, x)
    return ops.clip(x, -limit, limit - 1.0)


def settle(x: Tensor, value_bits: int, rounding: Function | None = None) -> Tensor:
    """Round and saturate a float64 result to float32 codes, with a straight-through gradient."""
    b = backend_of(x)
    codes = b.stop_gradient(x)
    codes = saturate(codes if rounding is None else rounding(codes), value_bits)
    if value_bits > EXACT_BITS and is_eager(codes):
        _check_exact(np.abs(to_numpy(codes)))
    return b.straight_through(narrow(codes), narrow(x))


def _check_exact(sizes: Any) -> None:
    largest = np.fmax.reduce(sizes, axis=None, initial=0)
    if largest > 2**EXACT_BITS:
        raise InvalidValue(
            f"A fixed-point value reached a magnitude of {largest:.0f}, but its float32 is exact only up to "
            f"2^24 = {2**EXACT_BITS}. Use fewer fractional bits, or downscale the operands first."
        )
