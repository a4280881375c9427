"""Random numbers from an integer hash: the same on every backend, and fresh under a compiler.

kernels/loops.py repeats `_mix` for its fused pass, and conformance holds the two together.
"""

from ..backend_api.contract import Flag, Tensor
from ..backend_api.dispatch import backend_of, select
from .arguments import as_float
from .shapes import count

_LOW_32_BITS = 0xFFFFFFFF
_MULTIPLIER = 0x45D9F3B


def _mix(h: Tensor) -> Tensor:
    b = backend_of(h)
    h = b.bitwise("and", h, _LOW_32_BITS)
    for _ in range(2):
        h = b.bitwise("and", b.bitwise("xor", h, b.bitwise("shift_right", h, 16)) * _MULTIPLIER, _LOW_32_BITS)
    return b.bitwise("xor", h, b.bitwise("shift_right", h, 16))


def uniform(like: Tensor, draw: Tensor) -> Tensor:
    """Values in [0, 1), in `like`'s shape, for the draw with this int64 number."""
    b = backend_of(like)
    shape = b.shape(like)
    bits = b.bitwise("shift_right", _mix(b.arange(count(shape), like) + _mix(draw)), 8)
    return b.reshape(b.cast(bits, "float32") * 2.0**-24, shape)


def dropout(x: Tensor, draw: Tensor, live: Flag, p: float) -> Tensor:
    x = as_float(x)
    b = backend_of(x)
    kept = x * (1.0 / (1.0 - p) if p < 1.0 else 0.0)
    return select(live, b.where(uniform(x, draw) >= p, kept, b.zeros_like(x)), x)
