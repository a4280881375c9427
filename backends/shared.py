"""Small pieces that several backends need."""

import copy
import importlib.util
from collections.abc import Callable
from typing import Any

import numpy as np

from multiquant._base.silence import silenced as silenced
from multiquant.backend_api.contract import Array
from multiquant.backend_api.dispatch import is_float, numeric_array, static

# Without numba, the composed operations run instead.
HAS_KERNELS = importlib.util.find_spec("numba") is not None


@static
def number_dtype(value: float, like: str | None) -> str:
    """The dtype that a Python number takes beside a tensor of dtype `like`."""
    if isinstance(value, bool):
        return "bool"
    if like is not None and (is_float(like) or (isinstance(value, int) and like in ("int32", "int64"))):
        return like
    return "int64" if isinstance(value, int) else "float32"


def plain_array(value: Any) -> Array:
    """An operand that is no tensor, in a dtype that every framework computes with."""
    array = numeric_array(value, "An operand")
    return array.astype(np.int64) if array.dtype.kind == "u" and array.itemsize > 1 else array


def copy_module(module: Any, memo: dict[int, Any], copy_variable: Callable[[Any], Any]) -> Any:
    """A deep copy of what a module's author set, on a freshly made native base."""
    kind: Any = type(module)
    twin = kind.__new__(kind)
    memo[id(module)] = twin
    twin._reset()
    for name, value in module._authored().items():
        if id(value) not in memo and (variable := copy_variable(value)) is not None:
            memo[id(value)] = variable
        twin._attach(name, copy.deepcopy(value, memo))
    twin._set_training(module.training)
    return twin
