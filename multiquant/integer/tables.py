"""Look-up tables. They are built on the host in float64, since each backend has its own `exp` and `tanh`."""

import numpy as np

from ..backend_api.contract import Array, Function
from ..quant.codes import Grid
from .builder import scale_of
from .program import Value

# What a softmax's table holds for exp(0). float32 has every whole number up to here.
SOFTMAX_ONE = 2**24


def table_of(function: Function, x: Value, grid: Grid, result: Value) -> Array | None:
    """The result's code for each code of `x`, from its lowest; None if the function gives NaN for one."""
    steps = np.arange(x.qmin, x.qmax + 1, dtype=np.float32) - x.zero_point
    values = function((steps * np.float32(scale_of(x))).astype(np.float64))
    if np.isnan(values).any():
        return None
    return np.clip(grid.codes(values.astype(np.float32)), result.qmin, result.qmax).astype(result.dtype)
