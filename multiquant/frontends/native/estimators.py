"""`mq.quant` functions inside a native model, in a form that has both their gradient and integer steps.

The value comes from plain arithmetic, which files can hold. The function itself is only the surrogate.
"""

from typing import Any

import numpy as np

from ... import ops
from ...backend_api import Function, Tensor
from ..symbol import Symbol
from .recorder import Recorder


def _along(values: Any, x: Symbol, axis: int | None) -> Any:
    if axis is None or np.prod(getattr(values, "shape", ())) == 1:
        return ops.reshape(values, ()) if isinstance(values, Symbol) else np.float32(np.ravel(values)[0])
    return ops.reshape(values, (-1,) + (1,) * (x.ndim - axis % x.ndim - 1))


def _clipped(x: Tensor, low: float, high: float) -> Tensor:
    """Not `ops.clip`, which would change the names that released models have for later nodes."""
    return ops.where(x < low, low, ops.where(x > high, high, x))


def _fake_quant(x: Symbol, scale: Any, zero_point: Any, *, qmin: int, qmax: int, axis: int | None) -> Tensor:
    scale, zero_point = _along(scale, x, axis), _along(zero_point, x, axis)
    codes = _clipped(ops.round(x * (np.float32(1) / scale)) + zero_point, float(qmin), float(qmax))
    return (codes - zero_point) * scale


def _dorefa_activation(x: Symbol, *, bits: int) -> Tensor:
    steps = 2.0**bits - 1
    return ops.round(_clipped(x, 0.0, 1.0) * steps) / steps


def _dorefa_weight(x: Symbol, *, bits: int) -> Tensor:
    return _dorefa_activation(x * 0.5 + 0.5, bits=bits) * 2.0 - 1.0


_VALUES: dict[str, Function] = {
    "fake_quant": _fake_quant,
    "dorefa_activation": _dorefa_activation,
    "dorefa_weight": _dorefa_weight,
}


def record_deployable(recorder: Recorder, op: str, operands: tuple[Any, ...], attrs: dict[str, Any]) -> Symbol:
    is_binary = op == "dorefa_weight" and attrs["bits"] == 1
    if op not in _VALUES or is_binary or not isinstance(operands[0], Symbol):
        return recorder.record(op, operands, attrs)
    return ops.straight_through(_VALUES[op](*operands, **attrs), recorder.record(op, operands, attrs))
