"""`Cell.to_float`, on which the amp levels O2 and O3 are built, casts the operands of every operator.

That would put ranges, scales and statistics in half precision. So the library's own modules switch it
off, and cast only the operands of matrix products and convolutions, as torch's autocast does.
"""

import threading
from typing import Any

from multiquant.backend_api import Tensor

from .framework import ms

FLAGS = {"fp16": ms.float16, "bf16": ms.bfloat16, "fp32": ms.float32}
OFF = ms._c_expression.MixedPrecisionType.NOTSET


class _Current(threading.local):
    dtype: Any = None


current = _Current()


def operands(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    dtype = current.dtype
    return (a, b) if dtype is None or not a.is_floating_point() else (a.astype(dtype), b.astype(dtype))
