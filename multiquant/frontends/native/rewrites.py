"""Simpler forms for operations, found as they are recorded.

A channels-first convolution arrives as transpose, convolution, transpose back. Here each later operation is
moved in front of the transpose that made its input, and two transposes in a row become one or none. So only
the transposes at a network's ends are left with a user, and a layer stays next to its BatchNorm and ReLU.
"""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ... import ops
from ...backend_api.contract import Shape
from ...ir.shapes import BROADCASTING, UNARY, result_like
from ..symbol import Symbol

if TYPE_CHECKING:
    from .recorder import Recorder

Axes = tuple[int, ...]
_NEUTRAL = {"add": 0, "subtract": 0, "multiply": 1, "divide": 1, "power": 1}
_WHOLE = (None, None, None)


def rewritten(r: "Recorder", op: str, operands: tuple[Any, ...], attrs: dict[str, Any]) -> Any:
    """The result by way of other operations, or None if this one is best recorded as it is."""
    if op == "transpose":
        return _transpose(r, operands[0], attrs["axes"])
    if op in ("reshape", "flatten"):
        return _reshape(r, operands[0], result_like(op, [operands[0].value], attrs).shape)
    if op == "slice" and all(item == _WHOLE for item in attrs["index"]):
        return operands[0]
    if op == "concat" and len(operands) == 1:
        return operands[0]
    if op == "pad" and not np.any(attrs["pad_width"]):
        return operands[0]
    if op == "matmul" and operands[0].from_input and not operands[1].from_input and operands[1].ndim == 2:
        return r.record("linear", (*operands, None), {})
    simpler = _elementwise(r, op, operands, attrs) if op in BROADCASTING else None
    return _before_transpose(r, op, operands, attrs) if simpler is None else simpler


def _source(r: "Recorder", x: Any) -> tuple[Any, Axes]:
    """What `x` is a transpose of, and by which axes; or itself and no axes."""
    node = r.maker(x, "transpose")
    return (x, ()) if node is None else (r.operands(node)[0], node.attrs["axes"])


def _moves_nothing(shape: Shape, axes: Axes) -> bool:
    order = [axis for axis in axes if shape[axis] != 1]
    return order == sorted(order)


def _transpose(r: "Recorder", x: Symbol, axes: Axes) -> Symbol:
    x, earlier = _source(r, x)
    axes = tuple(earlier[axis] for axis in axes) if earlier else axes
    if axes == tuple(range(x.ndim)):
        return x
    return r.emit_once("transpose", x, axes=axes)


def _into(r: "Recorder", x: Any, axes: Axes) -> Any:
    """An operand, rearranged so that a transpose by `axes` would give it back."""
    if not isinstance(x, Symbol) or x.ndim == 0:
        return x
    shape, inverse = (1,) * (len(axes) - x.ndim) + x.shape, tuple(np.argsort(axes).tolist())
    if _moves_nothing(shape, inverse) and (not x.from_input or r.maker(x, "reshape")):
        return _reshape(r, x, tuple(shape[axis] for axis in inverse))
    return _transpose(r, _reshape(r, x, shape), inverse)


def _reshape(r: "Recorder", x: Symbol, shape: Shape) -> Symbol:
    if (earlier := r.maker(x, "reshape", "flatten")) is not None:
        x = r.operands(earlier)[0]
    if shape == x.shape:
        return x
    source, axes = _source(r, x)
    if axes and x.from_input and axes == _channels_first(x.ndim) and shape[:2] == x.shape[:2]:
        # Only the axes behind the channels change, which is as easy with the channels last.
        return _transpose(r, _reshape(r, source, (shape[0], *shape[2:], shape[1])), _channels_first(len(shape)))
    if axes and _moves_nothing(source.shape, axes):
        return _reshape(r, source, shape)
    if x.from_input and x.ndim > 2 and shape == (x.shape[0], math.prod(x.shape[1:])):
        return r.emit_once("flatten", x)
    return r.emit_once("reshape", x, shape=shape)


def _channels_first(ndim: int) -> Axes:
    return (0, ndim - 1, *range(1, ndim - 1))


def _is_number(value: Any, number: float | None = None) -> bool:
    return isinstance(value, (int, float)) and (number is None or value == number)


def _elementwise(r: "Recorder", op: str, operands: tuple[Any, ...], attrs: dict[str, Any]) -> Any:
    narrow = [r.before_broadcast.get(x.name, x) if isinstance(x, Symbol) else x for x in operands]
    if any(a is not b for a, b in zip(narrow, operands, strict=True)) and _shape(narrow) == _shape(operands):
        return r.record(op, tuple(narrow), attrs)
    x, other = operands[:2]
    if op in ("add", "multiply", "maximum", "minimum") and not getattr(x, "from_input", False):
        x, other = other, x
    if not isinstance(x, Symbol) or x.value.dtype.kind != "f":
        return None
    if op in _NEUTRAL and _is_number(other, _NEUTRAL[op]):
        return x
    if op == "divide" and _is_number(other) and other:
        return x * (1 / other)
    if op == "power" and _is_number(other, 2):
        return x * x
    if op in ("maximum", "clip") and _is_number(other, 0):
        high = operands[2] if op == "clip" else None
        if high is None or _is_number(high, 6):
            return ops.relu(x) if high is None else ops.relu6(x)
    return _as_bias(r, x, other) if op == "add" else None


def _shape(operands: Sequence[Any]) -> Shape:
    return np.broadcast_shapes(*(x.shape for x in operands if isinstance(x, Symbol)))


def _as_bias(r: "Recorder", y: Symbol, bias: Any) -> Symbol | None:
    """Frameworks add a layer's bias in an operation of its own."""
    layer = r.maker(y, "linear", "conv1d", "conv2d")
    if layer is None or layer.inputs[2] is not None or r.calls[y.name] is not r.stack[-1]:
        return None
    if not isinstance(bias, Symbol) or bias.from_input or bias.ndim > y.ndim:
        return None
    if bias.shape != (1,) * (bias.ndim - 1) + y.shape[-1:]:
        return None
    return r.emit(layer.op, (*r.operands(layer)[:2], _reshape(r, bias, y.shape[-1:])), layer.attrs)


def _before_transpose(r: "Recorder", op: str, operands: tuple[Any, ...], attrs: dict[str, Any]) -> Symbol | None:
    mixes = op in BROADCASTING or op == "concat"
    ndim = max(x.ndim for x in operands if isinstance(x, Symbol))
    found = (_source(r, x)[1] for x in operands[: None if mixes else 1] if getattr(x, "from_input", False))
    axes = next((axes for axes in found if axes[:1] == (0,) and (len(axes) == ndim or not mixes)), None)
    if axes is None or (moved := _moved_attrs(op, attrs, axes)) is None:
        return None
    if mixes:
        operands = tuple(_into(r, x, axes) for x in operands)
        y = _elementwise(r, op, operands, moved) if op in BROADCASTING else None
        y = r.emit(op, operands, moved) if y is None else y
    else:
        y = r.record(op, (_source(r, operands[0])[0], *operands[1:]), moved)
    gone = _axes_gone(op, moved)
    return _transpose(r, y, tuple(axis - sum(other < axis for other in gone) for axis in axes if axis not in gone))


def _moved_attrs(op: str, attrs: dict[str, Any], axes: Axes) -> dict[str, Any] | None:
    """The attrs that do the same in front of a transpose by `axes`, or None if there are none."""
    inverse = np.argsort(axes).tolist()
    if op in UNARY or op in BROADCASTING or op == "dropout":
        return attrs
    if op in ("concat", "softmax", "log_softmax"):
        return {"axis": axes[attrs["axis"]]}
    if op in ("sum", "mean", "min", "max"):
        return attrs | {"axis": tuple(sorted(axes[axis] for axis in attrs["axis"]))}
    if op == "pad":
        return attrs | {"pad_width": tuple(attrs["pad_width"][axis] for axis in inverse)}
    if op == "slice" and None not in attrs["index"]:
        index = attrs["index"] + (_WHOLE,) * len(axes)
        return {"index": tuple(index[axis] for axis in inverse)}
    return None


def _axes_gone(op: str, attrs: dict[str, Any]) -> Axes:
    if op == "slice":
        return tuple(axis for axis, item in enumerate(attrs["index"]) if isinstance(item, int))
    return attrs["axis"] if attrs.get("keepdims") is False else ()
