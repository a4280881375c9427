"""The reciprocal square root and the logarithm in integers.

A norm or a softmax needs one for each row, and not for each value, so these run on the host.
"""

import numpy as np

from ..backend_api import Array

# `reciprocal_root` divides this power of two, and `logarithm` gives this many fractional bits.
ROOT_BITS, LOG_BITS = 51, 20


def nearest_quotient(total: Array, divisor: int) -> Array:
    whole, rest = np.divmod(total, divisor)
    return whole + (2 * rest + whole % 2 > divisor)


def _highest_bit(x: Array) -> Array:
    estimate = np.frexp(x.astype(np.float64))[1].astype(np.int64) - 1
    return estimate - (x >> estimate == 0)  # the float may have been rounded up to a power of two


def reciprocal_root(x: Array) -> tuple[Array, Array]:
    """A multiplier of 21 bits and a shift, whose quotient multiplier / 2^shift is 1 / sqrt(x), for 1 <= x < 2^62."""
    pairs = (61 - _highest_bit(x)) // 2
    raised = x << 2 * pairs
    root = np.sqrt(raised.astype(np.float64)).astype(np.int64)
    root = root - (root * root > raised) + ((root + 1) * (root + 1) <= raised)
    return (1 << ROOT_BITS) // root, ROOT_BITS - pairs


def logarithm(x: Array) -> Array:
    """log2(x) with `LOG_BITS` fractional bits, for x >= 1. Each squaring of the leading bits gives one more."""
    result = _highest_bit(x)
    leading = np.where(result > 30, x >> np.maximum(result - 30, 0), x << np.maximum(30 - result, 0))
    for _ in range(LOG_BITS):
        leading = leading * leading >> 30
        result, leading = 2 * result + (leading >> 31), leading >> (leading >> 31)
    return result
