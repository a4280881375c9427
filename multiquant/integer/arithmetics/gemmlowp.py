"""The fixed-point functions of TFLite's reference kernels, which come from gemmlowp.

A number with k integer bits is a whole number of 2^(k - 31), held in float64. The functions of one tensor are
evaluated here for every code, to make look-up tables.
"""

import math
from typing import Any

import numpy as np

from ...backend_api import Array, Function, Tensor
from ..arithmetic import Device, clipped, host_device
from ..roundings import HIGH_BITS, floor, product_ties_up, ties_away, twice

_ONE = 2.0**31
_INT16 = -(2**15), 2**15 - 1


def quantized_multiplier(real: Any) -> tuple[Array, Array]:
    """A multiplier of 31 bits and a shift, so that multiplier / 2^shift is `real`."""
    fraction, exponent = np.frexp(np.asarray(real, np.float64))
    multiplier = ties_away(np.asarray(fraction * _ONE))
    carries = multiplier == _ONE
    multiplier, shift = np.where(carries, _ONE / 2, multiplier), HIGH_BITS - exponent - carries
    is_zero = shift > 2 * HIGH_BITS
    return np.where(is_zero, 0, multiplier).astype(np.int32), np.where(is_zero, HIGH_BITS, shift).astype(np.int32)


def short_multiplier(real: Any) -> tuple[Array, Array]:
    """`quantized_multiplier`, cut to 15 bits."""
    multiplier, shift = quantized_multiplier(real)
    return np.minimum((np.asarray(multiplier, np.int64) + 2**15) >> 16, _INT16[1]).astype(np.int32), np.asarray(
        shift - 16
    )


def scaled(x: Array, real: Any) -> Array:
    return twice(host_device(), *quantized_multiplier(real))(x)


def _fraction(real: float) -> Array:
    return np.array(round(real * _ONE), np.float64)


def _saturated(x: Array) -> Array:
    return np.clip(x, -_ONE, _ONE - 1)


def _exp(x: Array, integer_bits: int) -> Array:
    """exp of x <= 0: a Taylor series around -1/8 for the last quarter, times a constant for each higher bit."""
    times, quarter = product_ties_up, 2 ** (29 - integer_bits)
    rest = x % quarter - quarter
    t = rest * 2**integer_bits + _ONE / 8
    square = times(t, t)
    series = times(ties_away(times(square, square) / 4) + times(square, t), _fraction(1 / 3)) + square
    centre = _fraction(math.exp(-1 / 8))
    result, quarters = centre + times(t + ties_away(series / 2), centre), ((rest - x) // quarter).astype(np.int64)
    for bit in range(integer_bits + 2):
        result = np.where(quarters >> bit & 1, times(result, _fraction(math.exp(-(2.0**bit) / 4))), result)
    return np.where(x == 0, _ONE - 1, result)


def reciprocal(device: Device) -> Function:
    """A function that gives 1 / (1 + x) with one integer bit, for x from 0 to 1, by three of Newton's steps."""
    start, slope = (device.constant(round(real * 2**29), "float64") for real in (48 / 17, -32 / 17))

    def run(x: Tensor) -> Tensor:
        half = floor((x + _ONE) * 0.5)
        y = start + product_ties_up(half, slope)
        for _ in range(3):
            y = y + product_ties_up(y, -product_ties_up(half, y) + 2.0**29) * 4.0
        return y

    return run


def _within_radius(x: Array, scale: float, integer_bits: int) -> tuple[Array, float]:
    """`x` with `integer_bits`, and the distance from 0 beyond which the kernel does not compute that."""
    real = min(scale * 2.0 ** (HIGH_BITS - integer_bits), _ONE - 1)
    radius = math.floor((2**integer_bits - 1) * 2.0 ** (HIGH_BITS - integer_bits - math.frexp(real)[1]))
    return scaled(np.clip(x, -radius, radius), real), radius


def sigmoid(x: Array, scale: float) -> Array:
    """In 256ths."""
    fixed, radius = _within_radius(x, scale, 4)
    upper = _saturated(2 * reciprocal(host_device())(_exp(-np.abs(fixed), 4)))
    y = ties_away(np.select([fixed > 0, fixed < 0], [upper, _ONE - 1 - upper], _ONE / 2) / 2**23)
    return np.select([x <= -radius, x >= radius], [0, 256], y)


def tanh(x: Array, scale: float) -> Array:
    """In 128ths."""
    fixed, radius = _within_radius(x, scale, 4)
    size = _saturated(4 * (reciprocal(host_device())(_exp(-np.abs(fixed), 5)) - 2**29))
    return np.select([x <= -radius, x >= radius], [-128, 128], ties_away(np.sign(fixed) * size / 2**24))


def softmax_table(distances: Array, scale: float) -> Array:
    fixed, radius = _within_radius(-distances, scale, 5)
    return np.where(distances > radius, 0, _exp(fixed, 5)).astype(np.int32)


def hardswish(x: Array, scale: float, result_scale: float) -> Array:
    """In 16-bit arithmetic. `result_scale` has to be above scale / 128."""

    def times(a: Array, b: Array) -> Array:
        return np.floor(a * b / 2**15 + 0.5)

    fine, fine_scale = x * 128, np.float32(scale) / np.float32(128)
    to_result, result_shift = short_multiplier(fine_scale / np.float32(result_scale))
    to_gate, gate_shift = short_multiplier(fine_scale / np.float32(3 / 2**15))
    if (left := 15 - int(gate_shift)) > 0:
        gate = clipped(2 * times(clipped(fine * 2.0 ** (left - 1), *_INT16), to_gate), *_INT16)
    else:
        gate = ties_away(times(fine, to_gate) * 2.0**left)
    gated = np.trunc((gate + 2**15) // 2 * times(fine, to_result) / 2**15)
    return ties_away(gated * 2.0 ** (15 - int(result_shift)))


def _interpolating(function: Function, scale: float, zero_point: int) -> Array:
    """The results for all int16 codes, of a kernel that interpolates between 513 values of a function in -1..1."""
    f32 = np.float32
    low, high = (f32(scale) * f32(code - zero_point) for code in _INT16)
    step, unit = (high - low) / f32(512), f32(2) / f32(65535)
    gain = f32(65536) / (unit * f32(_INT16[1]) - unit * f32(_INT16[0]))
    places = low + np.arange(513, dtype=f32) * step
    ends, middles = (function(x).astype(f32) * gain for x in (places, places[:-1] + step / f32(2)))
    nodes = ties_away(np.asarray(ends, np.float64))
    # Each node is moved so that it and the middle of its segment share the error.
    errors = ties_away(np.float64((ends[1:] + f32(nodes[:-1])) / f32(2))) - ties_away(np.asarray(middles, np.float64))
    nodes = np.clip(nodes - np.append(ties_away(errors / 2), 0), *_INT16)
    index, offset = np.divmod(np.arange(2**16), 128)
    return (nodes[index] + (np.diff(nodes)[index] * offset + 64) // 128).astype(np.int32)


def wide_softmax_tables(distances: Array, scale: float) -> tuple[Array, Array]:
    """exp by the distance from the largest code, and 1 / (1 + x) by x in 65536ths."""
    f32 = np.float32
    powers = _interpolating(lambda x: np.exp(np.asarray(x, np.float64)), float(f32(10) / f32(65535)), _INT16[1])
    places = np.clip(scaled(-distances, scale / (10 / 65535)) + 65535, 0, 65535).astype(np.int64)
    return powers[places], _interpolating(lambda x: 1 / (1 + x), float(f32(1) / f32(65535)), _INT16[0])


def _sigmoid_nodes() -> Array:
    """The sigmoid in 65536ths, at each 24th from 0. Each node shares the error with the middle of its segment."""
    ends, middles = (65536 / (1 + np.exp(-(np.arange(256) + start) / 24)) for start in (0, 0.5))
    return np.append(np.rint(ends[:-1] - ((ends[:-1] + ends[1:]) / 2 - middles[:-1]) / 2), 65535).astype(np.int64)


def wide_sigmoid(x: Array, scale: float, as_tanh: bool) -> Array:
    """In 32768ths. Both functions interpolate in one table, since tanh(x) = 2 sigmoid(2x) - 1."""
    power = round(math.log2(scale))
    if abs(math.log2(scale) - power) < 1e-3 and power + 12 in ((0, 1) if as_tanh else (0,)):
        multiplier, shift = 3 << (power + 12), 0
    else:
        shift = next((n for n in range(31) if scale * 12288 * 2**n > 32767 / 2), 31)
        multiplier = int(scale * 12288 * 2**shift)
    fixed, bits, nodes = (x.astype(np.int64) * multiplier + (1 << shift >> 1)) >> shift, 9 - as_tanh, _sigmoid_nodes()
    index, offset = np.divmod(np.abs(fixed), 1 << bits)
    inside = np.minimum(index, 254)
    y = np.where(
        index > 254, 0xFFFF << 8 if as_tanh else 0x7FFF << 10, (nodes[inside] << bits) + offset * np.diff(nodes)[inside]
    )
    if as_tanh:
        return np.where(fixed >= 0, y - 2**23 + 128, 2**23 - y + 127) >> 8
    return np.where(fixed >= 0, y + 512, 2**25 - y + 511) >> 10
