"""Random numbers from an integer hash: identical on every backend, and new at each call of a compiled graph.

kernels/loops.py has a copy of `_mix` for its fused kernel. Conformance tests check that the two agree.
"""

from ..backend_api import Flag, Tensor, backend_of, select
from . import attributes
from .arguments import as_float
from .record import ELEMENTWISE, Op, Scale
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
    """Uniform values in [0, 1), with the shape of `like`. The int64 counter `draw` determines them."""
    b = backend_of(like)
    shape = b.shape(like)
    bits = b.bitwise("shift_right", _mix(b.arange(count(shape), like) + _mix(draw)), 8)
    return b.reshape(b.cast(bits, "float32") * 2.0**-24, shape)


def dropout(x: Tensor, draw: Tensor, live: Flag, p: float) -> Tensor:
    x = as_float(x)
    b = backend_of(x)
    kept = x * (1.0 / (1.0 - p) if p < 1.0 else 0.0)
    stays = b.dropout_mask(x, draw, p)
    return select(live, b.where(uniform(x, draw) >= p if stays is None else stays, kept, b.asarray(0.0, x)), x)


def _dropout_in_eval(x: Tensor, draws: Tensor, *, p: float) -> Tensor:
    return x


_RATE = {"p": attributes.finite(0, 1)}
RECORDS = (Op("dropout", _dropout_in_eval, Scale.KEEP, ELEMENTWISE, _RATE, state="counter", is_identity=True),)
