"""`Cell.to_float`, on which the amp levels O2 and O3 are built, casts the operands of every operator.

That would put ranges, scales and statistics in half precision. So the library's own modules switch it
off, and cast only the operands of matrix products and convolutions, as torch's autocast does.
"""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

from multiquant.backend_api import Tensor

from ..scoped import temporarily
from .framework import ms

FLAGS = {"fp16": ms.float16, "bf16": ms.bfloat16, "fp32": ms.float32}
OFF = ms._c_expression.MixedPrecisionType.NOTSET


class _Current(threading.local):
    dtype: Any = None


current = _Current()


def operands(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    dtype = current.dtype
    return (a, b) if dtype is None or not a.is_floating_point() else (a.astype(dtype), b.astype(dtype))


@contextlib.contextmanager
def full() -> Iterator[None]:
    """A block without any of amp's casts."""
    amp = ms._c_expression.amp
    amp.push_amp_strategy(amp.AmpLevel.AmpO0, ms.float32, [], [])
    try:
        with temporarily(vars(current), dtype=None):
            yield
    finally:
        amp.pop_amp_strategy()
