"""The scales of a packed file's groups, at the width that `summary` counts for them.

A quantizer stores a range or a step, and computes its scales from that. A reader rebuilds a range that gives the very
same scales.
"""

import math
from collections.abc import Mapping

import numpy as np

from .._base import InvalidValue
from ..backend_api import Array, Shape
from ..quant import elements, grids, refinement, state
from ..quant.scheme import Scheme

SCALES, ZERO_POINTS, PEAK = NAMES = "scales", "zero_points", "peak"
_EXPONENT_BIAS = 127
_MOST_NUDGES = 4


def to_bits(levels: Array, width: int) -> Array:
    """Bytes with `width` bits for each whole number, lowest bit first."""
    if width == 8:
        return levels.astype(np.uint8).ravel()
    bits = np.unpackbits(levels.ravel().astype("<u2").view(np.uint8).reshape(-1, 2), 1, width, "little")
    return np.packbits(bits, bitorder="little")


def from_bits(packed: Array, width: int, shape: Shape) -> Array:
    count = math.prod(shape)
    if packed.dtype != np.uint8 or packed.shape != (-(-count * width // 8),) or min(shape, default=0) < 1:
        raise InvalidValue(f"its packed codes do not fit {width}-bit weights of shape {shape}")
    bits = np.unpackbits(packed, count=count * width, bitorder="little").reshape(count, width)
    parts = np.packbits(bits, 1, "little")
    return (parts.view("<u2") if width > 8 else parts).reshape(shape)


def compact(scheme: Scheme, stored: Mapping[str, Array]) -> dict[str, Array] | None:
    """What can replace the range variables in `stored`, or None if nothing would give the same scales."""
    if scheme.granularity != "group" or scheme.range_update == "fixed":
        return None
    scale, zero_point = state.stored_grid(scheme, stored)
    found = {SCALES: scale}
    if scheme.block_scale == "pow2":
        found[SCALES] = (np.frexp(scale)[1] - 1 + _EXPONENT_BIAS).astype(np.uint8)
    elif scheme.element is not None and scheme.block_scale:
        peaks = np.maximum(-stored["min"], stored["max"])
        factors = grids.two_level_scales(scheme.element, peaks)[1]
        found = {SCALES: elements.places_of(elements.E4M3, factors).astype(np.uint8), PEAK: np.asarray(peaks.max())}
    if scheme.has_zero_point:
        found[ZERO_POINTS] = to_bits(zero_point - scheme.qmin, scheme.bits)
    again = state.stored_grid(scheme, expanded(scheme, found))
    return found if np.array_equal(again[0], scale) and np.array_equal(again[1], zero_point) else None


def expanded(scheme: Scheme, found: Mapping[str, Array]) -> dict[str, Array]:
    """The range variables for what `compact` gave."""
    scale = found[SCALES]
    if scheme.block_scale == "pow2":
        scale = np.ldexp(np.float32(1), scale.astype(np.int32) - _EXPONENT_BIAS)
    elif scheme.block_scale:
        peaks = found[PEAK] * (elements.values_of(elements.E4M3)[scale] / np.float32(elements.E4M3.largest))
        return {"min": -peaks, "max": peaks}
    zero_point = np.zeros_like(scale)
    if scheme.has_zero_point:
        zero_point = from_bits(found[ZERO_POINTS], scheme.bits, scale.shape).astype(np.float32) + scheme.qmin
    variables = refinement.state_for_grid(scheme, scale, zero_point)
    if "max" not in variables:
        return variables
    # The ends have been rounded, so move them by their last bit until the scale is right.
    for _ in range(_MOST_NUDGES):
        error, is_lower = state.stored_grid(scheme, variables)[0] - scale, -variables["min"] > variables["max"]
        # The lowest code of a full range is a power of two, so that end is exact.
        ends = (is_lower, ~is_lower) if scheme.has_zero_point else (scheme.is_symmetric, True)
        for name, may_move in zip(("min", "max"), ends, strict=True):
            end, moves = variables[name], (error != 0) & may_move
            variables[name] = np.where(moves, np.nextafter(end, np.where(error > 0, 0, 2 * end)), end)
    return variables
