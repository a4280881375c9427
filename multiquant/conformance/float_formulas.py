"""The float formats from their definitions: values from bit fields, and rounding by looking for the neighbours."""

import numpy as np

from ..backend_api import Array
from .formulas import F


def _from_bits(exponent_bits: int, mantissa_bits: int, reserved: int) -> Array:
    """`reserved` counts the highest bit patterns, which stand for infinity or NaN."""
    exponent, mantissa = np.divmod(np.arange(2 ** (exponent_bits + mantissa_bits) - reserved), 2**mantissa_bits)
    bias = 2 ** (exponent_bits - 1) - 1
    positive = ((exponent > 0) + mantissa / 2**mantissa_bits) * 2.0 ** (np.maximum(exponent, 1) - bias)
    return np.concatenate([-positive[:0:-1], positive]).astype(F)


_NF4 = [-10000, -6962, -5251, -3949, -2844, -1848, -911, 0, 796, 1609, 2461, 3379, 4407, 5626, 7230, 10000]
ELEMENTS = {
    "fp8e4m3": _from_bits(4, 3, 1),
    "fp8e5m2": _from_bits(5, 2, 4),
    "fp6e2m3": _from_bits(2, 3, 0),
    "fp4e2m1": _from_bits(2, 1, 0),
    "int8": np.arange(-127, 128, dtype=F) / 64,
    "nf4": (np.array(_NF4) / 10000).astype(F),
}
MX = {"mxfp8": "fp8e4m3", "mxfp6": "fp6e2m3", "mxfp4": "fp4e2m1", "mxint8": "int8"}


def rounded(name: str, x: Array, chance: Array | None = None) -> Array:
    """Ties go to the even bit pattern, or in NF4 down. With `chance`, rounding is stochastic."""
    values = ELEMENTS[name]
    v = np.clip(x, values[0], values[-1])
    lower = np.clip(np.searchsorted(values, v, "right") - 1, 0, len(values) - 2)
    low, high = values[lower], values[lower + 1]
    if chance is None:
        beyond = 2 * v.astype(np.float64) - low - high
        goes_up = (beyond > 0) | ((beyond == 0) & (name != "nf4") & ((lower - len(values) // 2) % 2 == 1))
    else:
        goes_up = chance < (v - low) / (high - low)
    return np.where(np.isnan(x), x, np.where(goes_up, high, low))


def scaled(name: str, x: Array, scale: Array | np.float32, chance: Array | None = None) -> tuple[Array, Array]:
    """The values, and where their gradient passes: up to half a step past the largest value."""
    values, steps = ELEMENTS[name], x * (F(1) / scale)
    return rounded(name, steps, chance) * scale, np.abs(steps) <= values[-1] + (values[-1] - values[-2]) / 2


def in_blocks(name: str, x: Array, chance: Array | None = None) -> Array:
    """MX or NVFP4, with blocks along the rows of a matrix."""
    starts = np.arange(0, x.shape[1], 32 if name in MX else 16)
    peaks = np.maximum.reduceat(np.where(np.isfinite(x), np.abs(x), 0), starts, 1)
    peaks = peaks.repeat(np.diff([*starts, x.shape[1]]), 1)
    if name in MX:
        exponents = np.frexp(peaks)[1] - np.frexp(ELEMENTS[MX[name]][-1])[1]
        return scaled(MX[name], x, np.where(peaks > 0, 2.0**exponents, 2.0**-117).astype(F), chance)[0]
    unit = peaks.max() / F(448 * 6)
    factors = rounded("fp8e4m3", np.maximum(peaks / F(6) / unit, F(2**-6)))
    return rounded("fp4e2m1", x * (F(1) / unit / factors), chance) * (unit * factors)
