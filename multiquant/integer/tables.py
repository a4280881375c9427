"""Look-up tables. They are built on the host in float64, since each backend has its own `exp` and `tanh`."""

import numpy as np

from ..backend_api import Array, Function
from ..quant.codes import Grid
from .builder import scale_of
from .program import Value

# The softmax table's entry for exp(0). float32 represents every integer up to this exactly.
SOFTMAX_ONE = 2**24


def table_of(function: Function, x: Value, grid: Grid, result: Value) -> Array | None:
    """A look-up table with the output code for each code of `x`, lowest first; None if `function` gives any NaN."""
    steps = np.arange(x.qmin, x.qmax + 1, dtype=np.float32) - x.zero_point
    values = function((steps * np.float32(scale_of(x))).astype(np.float64))
    if np.isnan(values).any():
        return None
    return np.clip(grid.codes(values.astype(np.float32)), result.qmin, result.qmax).astype(result.dtype)
