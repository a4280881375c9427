"""The dtypes that numbers and arrays take when a backend's `asarray` turns them into tensors."""

from typing import Any

import numpy as np

from .contract import Array
from .dispatch import is_float, numeric_array, static


@static
def number_dtype(value: float, like: str | None) -> str:
    """The dtype that a Python number takes beside a tensor of dtype `like`."""
    if isinstance(value, bool):
        return "bool"
    if like is not None and (is_float(like) or (isinstance(value, int) and like in ("int32", "int64"))):
        return like
    return "int64" if isinstance(value, int) else "float32"


def plain_array(value: Any) -> Array:
    """Convert an operand that is not a tensor to an array, in a dtype that every framework can compute with."""
    array = numeric_array(value, "An operand")
    return array.astype(np.int64) if array.dtype.kind == "u" and array.itemsize > 1 else array
