"""Simplifying operations while they are recorded, which includes converting NCHW to NHWC.

A channels-first convolution arrives as transpose, convolution, transpose back. Here each later operation is
moved in front of the transpose that made its input, and two transposes in a row become one or none. So only
the transposes at a network's ends are left with a user, and a layer stays next to its BatchNorm and ReLU.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ... import ops
from ...backend_api import Function, Shape
from ...ir.operations import OPERATIONS
from ...ops.operators import WHOLE_AXIS
from ...ops.record import ELEMENTWISE, Scale
from ..symbol import Symbol
from .nodes import NodeList
from .shuffles import as_shuffle

Order = tuple[int, ...]


def rewritten(r: NodeList, op: str, operands: tuple[Any, ...], attrs: dict[str, Any]) -> Any:
    """Record a simpler equivalent of the op and return its result, or return None if there is none."""
    simpler = _simplified(r, op, operands, attrs)
    return _before_transpose(r, op, operands, attrs) if simpler is None else simpler


def _simplified(r: NodeList, op: str, operands: tuple[Any, ...], attrs: dict[str, Any]) -> Any:
    if OPERATIONS[op].axes is ELEMENTWISE:
        narrow = [r.before_broadcast.get(x.name, x) if isinstance(x, Symbol) else x for x in operands]
        if any(a is not b for a, b in zip(narrow, operands, strict=True)) and _shape(narrow) == _shape(operands):
            return r.record(op, tuple(narrow), attrs)
        if OPERATIONS[op].commutes and not getattr(operands[0], "from_input", False):
            operands = operands[::-1]
        if not isinstance(operands[0], Symbol) or operands[0].value.dtype.kind != "f":
            return None
    return _RULES[op](r, *operands, **attrs) if op in _RULES else None


def _before_transpose(r: NodeList, op: str, operands: tuple[Any, ...], attrs: dict[str, Any]) -> Symbol | None:
    record = OPERATIONS[op]
    if record.is_masked:
        return None
    mixes = record.axes is ELEMENTWISE or record.scale is Scale.JOIN
    ndim = max(x.ndim for x in operands if isinstance(x, Symbol))
    found = (_source(r, x)[1] for x in operands[: None if mixes else 1] if getattr(x, "from_input", False))
    order = next((order for order in found if order[:1] == (0,) and (len(order) == ndim or not mixes)), None)
    if order is None or (moved := record.axes.before_transpose(attrs, order)) is None:
        return None
    if mixes:
        operands = tuple(_into(r, x, order) for x in operands)
        y = _simplified(r, op, operands, dict(moved))
        y = r.emit(op, operands, dict(moved)) if y is None else y
    else:
        y = r.record(op, (_source(r, operands[0])[0], *operands[1:]), dict(moved))
    gone = record.axes.dropped(moved)
    return _transpose(r, y, tuple(axis - sum(other < axis for other in gone) for axis in order if axis not in gone))


def _source(r: NodeList, x: Any) -> tuple[Any, Order]:
    """If `x` is the result of a transpose, returns that transpose's input and axes; otherwise (x, ())."""
    node = r.maker(x, "transpose")
    return (x, ()) if node is None else (r.operands(node)[0], node.attrs["axes"])


def _moves_nothing(shape: Shape, axes: Order) -> bool:
    order = [axis for axis in axes if shape[axis] != 1]
    return order == sorted(order)


def _transpose(r: NodeList, x: Symbol, axes: Order) -> Symbol:
    x, earlier = _source(r, x)
    axes = tuple(earlier[axis] for axis in axes) if earlier else axes
    if axes == tuple(range(x.ndim)):
        return x
    return r.emit_once("transpose", x, axes=axes)


def _into(r: NodeList, x: Any, axes: Order) -> Any:
    """Apply the inverse of a transpose by `axes` to an operand."""
    if not isinstance(x, Symbol) or x.ndim == 0:
        return x
    shape, inverse = (1,) * (len(axes) - x.ndim) + x.shape, tuple(np.argsort(axes).tolist())
    if _moves_nothing(shape, inverse) and (not x.from_input or r.maker(x, "reshape")):
        return _reshape(r, x, tuple(shape[axis] for axis in inverse))
    return _transpose(r, _reshape(r, x, shape), inverse)


def _reshape(r: NodeList, x: Symbol, shape: Shape) -> Symbol:
    if (shuffled := as_shuffle(r, x, shape)) is not None:
        return shuffled
    if (earlier := r.maker(x, "reshape", "flatten")) is not None:
        x = r.operands(earlier)[0]
    if shape == x.shape:
        return x
    source, axes = _source(r, x)
    if axes and x.from_input and axes == _channels_first(x.ndim) and shape[:2] == x.shape[:2]:
        # Only the spatial axes change, so the reshape can be done with the channels last.
        return _transpose(r, _reshape(r, source, (shape[0], *shape[2:], shape[1])), _channels_first(len(shape)))
    if axes and _moves_nothing(source.shape, axes):
        return _reshape(r, source, shape)
    if x.from_input and x.ndim > 2 and shape == (x.shape[0], math.prod(x.shape[1:])):
        return r.emit_once("flatten", x)
    return r.emit_once("reshape", x, shape=shape)


def _channels_first(ndim: int) -> Order:
    return (0, ndim - 1, *range(1, ndim - 1))


def _is_number(value: Any, number: float | None = None) -> bool:
    return isinstance(value, (int, float)) and (number is None or value == number)


def _shape(operands: Sequence[Any]) -> Shape:
    return np.broadcast_shapes(*(x.shape for x in operands if isinstance(x, Symbol)))


def _add(r: NodeList, y: Symbol, bias: Any) -> Symbol | None:
    """Drop an addition of 0, or merge a bias that the framework adds separately into the preceding layer."""
    if _is_number(bias, 0):
        return y
    layer = r.maker(y, *_BIASED_LAYERS)
    if layer is None or layer.inputs[2] is not None or r.calls[y.name] is not r.stack[-1]:
        return None
    if not isinstance(bias, Symbol) or bias.from_input or bias.ndim > y.ndim:
        return None
    if bias.shape != (1,) * (bias.ndim - 1) + y.shape[-1:]:
        return None
    return r.emit(layer.op, (*r.operands(layer)[:2], _reshape(r, bias, y.shape[-1:])), layer.attrs)


def _clip(r: NodeList, x: Symbol, low: Any, high: Any = None) -> Symbol | None:
    if not _is_number(low, 0):
        return None
    return ops.relu(x) if high is None else ops.relu6(x) if _is_number(high, 6) else None


def _matmul(r: NodeList, a: Symbol, b: Symbol) -> Symbol | None:
    if not a.from_input or b.from_input or b.ndim > 2:
        return None
    return r.record("linear", (a, b, None), {}) if b.ndim == 2 else (a @ b[:, None])[..., 0]


_BIASED_LAYERS = [name for name, op in OPERATIONS.items() if op.is_layer and op.has_bias]
# Each rule returns a simpler form of its op, or None. Elementwise ops get here only with a float first operand.
_RULES: dict[str, Function] = {
    "transpose": _transpose,
    "reshape": lambda r, x, shape: _reshape(r, x, ops.reshape(x.value, shape).shape),
    "flatten": lambda r, x: _reshape(r, x, ops.flatten(x.value).shape),
    "slice": lambda r, x, index: x if all(item == WHOLE_AXIS for item in index) else None,
    "concat": lambda r, x, *others, axis: None if others else x,
    "pad": lambda r, x, pad_width, constant_values: None if np.any(pad_width) else x,
    "matmul": _matmul,
    "add": _add,
    "subtract": lambda r, x, other: x if _is_number(other, 0) else None,
    "multiply": lambda r, x, other: x if _is_number(other, 1) else None,
    "divide": lambda r, x, other: x * (1 / other) if _is_number(other) and other else None,
    "power": lambda r, x, other: x if _is_number(other, 1) else x * x if _is_number(other, 2) else None,
    "maximum": _clip,
    "clip": _clip,
}
