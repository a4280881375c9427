"""GELU, SiLU and hard swish, which exporters write as several operators in many orders. Their values tell them."""

from typing import Any

import numpy as np

from ... import ops
from ...backend_api import Array, Tensor
from ...ops.record import ELEMENTWISE
from ..native.recorder import Recorder
from ..symbol import Symbol

_POINTS = np.concatenate([np.linspace(-12, 12, 193), [-1e4, -100, 100, 1e4]]).astype(np.float32)
_MOST_DEPTH = 6


def as_activation(y: Symbol) -> Tensor:
    """One node in place of the product `y`, if that is one of the three functions of an earlier value. Else `y`."""
    r: Any = y.tracer
    if (moved := r.maker(y, "transpose")) is not None:
        found = as_activation(inner := r.operands(moved)[0])
        return y if found is inner else ops.transpose(found, moved.attrs["axes"])
    for x in _factors(r, y, 3) if y.value.dtype.kind == "f" else ():
        values = _values(r, y, x, _MOST_DEPTH) if x.shape == y.shape else None
        for function in (ops.gelu, ops.silu, ops.hardswish):
            if values is not None and np.allclose(values, function(_POINTS), rtol=2e-6, atol=2e-6):
                return function(x)
    return y


def _factors(r: Recorder, y: Symbol, depth: int) -> list[Symbol]:
    node = r.maker(y, "multiply") if depth else None
    own = [x for x in r.operands(node) if isinstance(x, Symbol)] if node else []
    return [*own, *(inner for x in own for inner in _factors(r, x, depth - 1))]


def _values(r: Recorder, y: Any, x: Symbol, depth: int) -> Array | None:
    """Those of `y` where `x` is `_POINTS`, or None if it depends on more than `x` and numbers."""
    if y is x:
        return _POINTS
    node = r.nodes.get(y.name) if depth else None
    if node is None or node.is_input or node.operation.axes is not ELEMENTWISE:
        return None
    given = r.operands(node)
    operands = [_values(r, item, x, depth - 1) if isinstance(item, Symbol) else item for item in given]
    is_known = all(new is not None or old is None for new, old in zip(operands, given, strict=True))
    return node.operation.run(*operands, **node.attrs) if is_known else None
