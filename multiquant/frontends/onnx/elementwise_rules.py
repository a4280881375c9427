"""ONNX's elementwise operators and reductions."""

import functools
import math
import operator
from typing import Any

import numpy as np
import onnx

from ... import ops
from ...backend_api import Function, Tensor
from ..native import elementwise, picking, shapes
from ..native.elementwise import COMMON, kind_of
from ..native.recorder import Missing
from ..symbol import Symbol
from .activations import as_activation
from .call import Call

_TYPES = onnx.TensorProto
KINDS = {
    **dict.fromkeys((_TYPES.FLOAT, _TYPES.DOUBLE), "f"),
    **dict.fromkeys((_TYPES.INT32, _TYPES.INT64), "i"),
    _TYPES.BOOL: "b",
}
HIDING = 1000  # a constant this large is a mask, and nothing to train


def _numbers(*operands: Any) -> list[Any]:
    """An array of one value becomes a number, unless its axes would add to the result's."""
    rank = max(x.ndim for x in operands if isinstance(x, Symbol))
    return [x.item() if isinstance(x, np.ndarray) and x.size == 1 and x.ndim <= rank else x for x in operands]


def _plain(function: Function) -> Function:
    return lambda call, *operands: function(*_numbers(*operands))


def _on_floats(function: Function) -> Function:
    def rule(call: Call, *operands: Any) -> Tensor:
        if kind_of(operands[0]) != "f":
            raise Missing("of integers")
        return function(call, *operands)

    return rule


def _affine(function: Function, role: str) -> Function:
    """A stored vector that is added or multiplied is a bias or a gain, as in a norm that the exporter has split."""

    def rule(call: Call, *operands: Any) -> Tensor:
        def lifted(x: Any) -> Any:
            is_vector = call.is_stored(x) and x.size == max(x.shape, default=1) > 1 and np.abs(x).max() < HIDING
            return call.variable(role, x) if is_vector and not np.isin(x, (0, 1)).all() else x

        return function(*map(lifted, _numbers(*operands)))

    return rule


def _multiply(a: Tensor, b: Tensor) -> Tensor:
    return as_activation(a * b)


def _power(call: Call, x: Tensor, exponent: Tensor) -> Tensor:
    x, exponent = _numbers(x, exponent)
    return x ** (float(exponent) if isinstance(exponent, int) else exponent)


def _clip(call: Call, x: Tensor, low: Tensor = None, high: Tensor = None) -> Tensor:
    if low is None and high is None:
        return x
    x, low, high = _numbers(x, low, high)
    if isinstance(low, (int, float)) and isinstance(high, (int, float)) and low <= high:
        return ops.clip(x, low, high)
    x = x if low is None else ops.maximum(x, low)
    return x if high is None else ops.minimum(x, high)


def _hard_sigmoid(call: Call, x: Tensor) -> Tensor:
    alpha, beta = call.get("alpha", 0.2), call.get("beta", 0.5)
    return (
        elementwise.hardsigmoid(x)
        if (np.float32(1 / 6), 0.5) == (alpha, beta)
        else ops.clip(x * alpha + beta, 0.0, 1.0)
    )


def _shrink(call: Call, x: Tensor) -> Tensor:
    limit, bias = call.get("lambd", 0.5), call.get("bias", 0.0)
    return ops.where(x < -limit, x + bias, ops.where(x > limit, x - bias, 0.0))


def _cast(call: Call, x: Tensor) -> Tensor:
    call.ignore("saturate", "round_mode")  # which are for 8-bit floats
    # A file in half precision is read as float32 throughout.
    kind = "f" if call.get("to") == _TYPES.FLOAT16 else KINDS.get(call.get("to"))
    if kind is None:
        raise Missing(f"to {_TYPES.DataType.Name(call.get('to')).lower()}")
    return elementwise.cast(x, kind)


def _cast_like(call: Call, x: Tensor, like: Tensor) -> Tensor:
    call.ignore("saturate", "round_mode")
    dtype = (like.value if isinstance(like, Symbol) else like).dtype
    if dtype.name not in ("float32", "int32", "int64", "bool"):
        raise Missing(f"to {dtype}")
    return elementwise.cast(x, kind_of(like)) if isinstance(x, Symbol) else x.astype(dtype)


def _dropout(call: Call, x: Tensor, ratio: Tensor = None, training: Tensor = None) -> Tensor:
    call.ignore("seed")
    if training is not None and (isinstance(training, Symbol) or training):
        raise Missing("in training mode (export the model in eval mode)")
    return x


def _reduction(function: Function, alone: Function = lambda x: x) -> Function:
    """`alone` is its result over no axes."""

    def rule(call: Call, x: Tensor, axes: Tensor = None) -> Tensor:
        axes, keepdims = call.get("axes", axes), call.get("keepdims", 1)
        axes = () if axes is None else shapes.whole_numbers(axes)
        if (call.get("noop_with_empty_axes", 0) and not axes) or not x.ndim:
            return alone(x)
        if 0 in x.shape:
            raise Missing("of an empty tensor")
        return function(x, axes or None, keepdims=bool(keepdims))

    return rule


def _extreme(function: Function, of_flags: Function) -> Function:
    return _reduction(
        lambda x, axes, keepdims: (of_flags if kind_of(x) == "b" else function)(x, axes, keepdims=keepdims)
    )


def _log_sum_exp(x: Tensor, axes: Any, keepdims: bool) -> Tensor:
    shifted = x - ops.max(x, axes, keepdims=True)
    return ops.log(ops.sum(ops.exp(shifted), axes, keepdims=keepdims)) + ops.max(x, axes, keepdims=keepdims)


def _place_of(function: Function) -> Function:
    def rule(call: Call, x: Tensor) -> Tensor:
        axis, keepdims = call.get("axis", 0), call.get("keepdims", 1)
        if call.get("select_last_index", 0):
            return x.shape[axis] - 1 - function(ops.flip(x, axis), axis, keepdims)
        return function(x, axis, keepdims)

    return rule


def _cumsum(call: Call, x: Tensor, axis: Tensor) -> Tensor:
    return shapes.cumsum(x, shapes.whole_numbers(axis)[0], call.get("exclusive", 0), call.get("reverse", 0))


_AS_IN_FRAMEWORKS = (
    "Abs Neg Relu Sigmoid Tanh Exp Log Sin Cos Erf Sqrt Sign Round Floor Ceil Reciprocal HardSwish Softplus Softsign "
    "Mish Sub Div Less Greater Equal Identity"
)


def _softmax(function: Function, call: Call, x: Tensor) -> Tensor:
    """`flattened_from` is from `tidying`: all axes from that one on count as one."""
    first = call.get("flattened_from", -1)
    if first in (-1, x.ndim - 1):
        return function(x, call.get("axis", -1))
    return ops.reshape(function(ops.reshape(x, (*x.shape[:first], math.prod(x.shape[first:]))), -1), x.shape)


RULES: dict[str, Function] = {
    **{name: _plain(COMMON[name.lower()]) for name in _AS_IN_FRAMEWORKS.split()},
    "Add": _affine(operator.add, "bias"),
    "Mul": _affine(_multiply, "weight"),
    "Pow": _on_floats(_power),
    "Sum": _plain(lambda *parts: functools.reduce(operator.add, parts)),
    "Mean": _plain(lambda *parts: functools.reduce(operator.add, parts) / len(parts)),
    "Max": _plain(lambda *parts: functools.reduce(ops.maximum, parts)),
    "Min": _plain(lambda *parts: functools.reduce(ops.minimum, parts)),
    "Clip": _clip,
    "Where": _plain(ops.where),
    "LessOrEqual": _plain(COMMON["lessequal"]),
    "GreaterOrEqual": _plain(COMMON["greaterequal"]),
    "And": _plain(operator.and_),
    "Or": _plain(operator.or_),
    "Xor": _plain(lambda a, b: (a | b) & ~(a & b)),
    "Not": _plain(operator.invert),
    "IsNaN": lambda call, x: x != x,
    "LeakyRelu": lambda call, x: elementwise.leaky_relu(x, call.get("alpha", 0.01)),
    "Elu": lambda call, x: elementwise.elu(x, call.get("alpha", 1.0)),
    "Selu": lambda call, x: elementwise.elu(x, call.get("alpha", 1.67326319), call.get("gamma", 1.05070102)),
    "Celu": lambda call, x: COMMON["celu"](x, call.get("alpha", 1.0)),
    "Gelu": lambda call, x: elementwise.gelu(x, call.require("approximate", "none", "tanh") == "tanh"),
    "Swish": lambda call, x: as_activation(x * ops.sigmoid(x * call.get("alpha", 1.0))),
    "HardSigmoid": _hard_sigmoid,
    "ThresholdedRelu": lambda call, x: ops.where(x > call.get("alpha", 1.0), x, 0.0),
    "Shrink": _on_floats(_shrink),
    "Cast": _cast,
    "CastLike": _cast_like,
    "Dropout": _dropout,
    "Softmax": lambda call, x: _softmax(ops.softmax, call, x),
    "LogSoftmax": lambda call, x: _softmax(ops.log_softmax, call, x),
    "ReduceSum": _reduction(ops.sum),
    "ReduceMean": _on_floats(_reduction(ops.mean)),
    "ReduceMax": _extreme(ops.max, picking.any_of),
    "ReduceMin": _extreme(ops.min, picking.all_of),
    "ReduceL1": _reduction(lambda x, axes, keepdims: shapes.norm(x, 1, axes, keepdims), ops.abs),
    "ReduceL2": _on_floats(_reduction(lambda x, axes, keepdims: shapes.norm(x, 2, axes, keepdims), ops.abs)),
    "ReduceSumSquare": _reduction(lambda x, axes, keepdims: ops.sum(x * x, axes, keepdims=keepdims), lambda x: x * x),
    "ReduceLogSum": _on_floats(
        _reduction(lambda x, axes, keepdims: ops.log(ops.sum(x, axes, keepdims=keepdims)), ops.log)
    ),
    "ReduceLogSumExp": _on_floats(_reduction(_log_sum_exp)),
    "ArgMax": _place_of(picking.argmax),
    "ArgMin": _place_of(picking.argmin),
    "CumSum": _cumsum,
}
