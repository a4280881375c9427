"""Fixed-point multipliers and shifts for requantization, and accumulator bounds that rule out overflow."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..backend_api import Array

# At this factor, a difference of one code already saturates every output range, so larger ones change nothing.
_SATURATING = 2.0**20
_PRODUCT_BITS = 61


def fixed_point(
    factors: Sequence[Any],
    bounds: Sequence[Any],
    offset: Any = 0.0,
    *,
    most_shift: int,
    bits: int = 31,
    divides: bool = False,
) -> tuple[Array, Array, Array]:
    """Integers m[i], b and n, so that (sum(x[i] * m[i]) + b) / 2^n is sum(x[i] * factors[i]) + offset.

    The arguments broadcast, and each element has a shift of its own. No multiplier has more than `bits`
    bits, the sum fits int64 while |x[i]| <= bounds[i], and a power of two gives the smallest multipliers.

    Args:
        divides: Whether the sum is also divided by a number, so that a large factor need not saturate the output.
    """
    *parts, offset = (x.astype(np.float64) for x in np.broadcast_arrays(*factors, offset, *bounds)[: len(factors) + 1])
    real, limits = np.stack(parts), np.stack([np.broadcast_to(x, offset.shape) for x in bounds]).astype(np.float64)
    largest, total = np.abs(real).max(0), (np.abs(real) * limits).sum(0)
    most = 2.0 ** (bits - 1) if divides or len(factors) > 1 else _SATURATING  # several terms can cancel
    excess = np.maximum(1.0, np.maximum(largest / most, total / 2.0 ** (_PRODUCT_BITS - 2)))
    excess = 2.0 ** np.ceil(np.log2(excess))
    real, largest, total = real / excess, largest / excess, total / excess
    offset = np.clip(offset / excess, -total - _SATURATING, total + _SATURATING)
    shift = np.minimum(bits - np.frexp(largest * (1 + 2.0**-bits))[1], _PRODUCT_BITS - np.frexp(total + abs(offset))[1])
    shift = np.clip(shift, 0, most_shift).astype(np.int64)
    multipliers, addend = (np.rint(np.ldexp(x, shift)).astype(np.int64) for x in (real, offset))
    ones = np.bitwise_or.reduce(multipliers, 0) | addend | (1 << shift)
    zeros = np.frexp(ones & -ones)[1] - 1
    multipliers = multipliers >> zeros
    dtype = np.int64 if bits > 31 and np.abs(multipliers).max(initial=0) >= 2**31 else np.int32
    return multipliers.astype(dtype), np.asarray(addend >> zeros), np.asarray(shift - zeros, np.int32)


def capped(factors: Sequence[Any], bounds: Sequence[int], offset: Any, codes: int) -> tuple[list[Array], Array]:
    """Smaller factors and an offset that give the same sum, wherever it is within `codes` of 0, and its sign elsewhere.

    A huge factor saturates the output for all inputs but one. Scaling the whole sum down would lose that one's result.
    """
    factors = list(factors)
    for index, (factor, bound) in enumerate(zip(factors, bounds, strict=True)):
        reach = codes + sum(np.abs(factors[i]) * bounds[i] for i in range(len(bounds)) if i != index)
        is_huge = np.abs(factor) > 2 * reach
        if np.any(is_huge):
            root = np.clip(np.rint(-offset / np.where(is_huge, factor, 1)), -bound - 1, bound + 1)
            factors[index] = np.where(is_huge, np.sign(factor) * 2 * reach, factor)
            offset = np.where(is_huge, np.clip(offset + root * factor, -reach, reach) - root * factors[index], offset)
    return factors, offset


def sum_bound(weights: Array, low: int, high: int) -> Array:
    """For each output channel, the largest magnitude of any partial sum of x * weights, with low <= x <= high."""
    rows = weights.reshape(-1, weights.shape[-1])
    above = np.maximum(rows, 0).sum(0, np.int64)
    below = above - rows.sum(0, np.int64)
    low, high = max(-low, 0), max(high, 0)
    return np.maximum(high * above + low * below, high * below + low * above)
