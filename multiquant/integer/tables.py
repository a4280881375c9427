"""Look-up tables. They are built on the host in float64, since each backend has its own `exp` and `tanh`."""

import numpy as np

from ..backend_api import Array, Function
from ..ir.resolved import refuse
from ..quant.codes import Grid
from .program import Value

# The softmax table's entry for exp(0). float32 represents every integer up to this exactly.
SOFTMAX_ONE = 2**24


def table_of(function: Function, x: Value, grid: Grid, result: Value, seen: Array | None = None) -> Array | None:
    """A look-up table with the output code for each code of `x`, lowest first; None if `function` gives any NaN.

    If the codes that `x` can have are known, they are `seen`, and a NaN for another code does no harm.
    """
    if x.scale is None:
        refuse("is a function of whole numbers, which have no scale. Convert them to floats first")
    steps = np.arange(x.qmin, x.qmax + 1, dtype=np.float32) - x.zero_point
    values = function((steps * np.float32(x.scale)).astype(np.float64))
    if np.isnan(values if seen is None else values[seen.astype(np.int64) - x.qmin]).any():
        return None
    values = np.where(np.isnan(values), 0, values)
    return np.clip(grid.codes(values.astype(np.float32)), result.qmin, result.qmax).astype(result.dtype)
