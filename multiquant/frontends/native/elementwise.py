"""The frameworks' elementwise functions, expressed in graph operations."""

import math
import operator
from typing import Any

import numpy as np

from ... import ops
from ...backend_api import Function, Tensor
from .recorder import Missing

# Beyond this, the tanh form of GELU is x or 0 to within 5e-6. Clipping keeps the cubic term's range small.
_GELU_LIMIT = 4.5


def leaky_relu(x: Tensor, slope: Any = 0.01) -> Tensor:
    if isinstance(slope, (int, float)) and 0 <= slope <= 1:
        return ops.maximum(x, x * slope)
    return ops.relu(x) + ops.minimum(x, 0.0) * slope


def prelu(x: Tensor, slopes: Tensor) -> Tensor:
    """PReLU, with one slope per channel on axis 1, or a single slope."""
    return leaky_relu(x, ops.reshape(slopes, (-1,) + (1,) * (x.ndim - 2)))


def elu(x: Tensor, alpha: float = 1.0, scale: float = 1.0, input_scale: float = 1.0) -> Tensor:
    return (ops.relu(x) + (ops.exp(ops.minimum(x, 0.0) * input_scale) - 1.0) * alpha) * scale


def selu(x: Tensor) -> Tensor:
    return elu(x, 1.6732632423543772, 1.0507009873554805)


def softplus(x: Tensor) -> Tensor:
    return ops.relu(x) + ops.log(ops.exp(-ops.abs(x)) + 1.0)


def hardsigmoid(x: Tensor) -> Tensor:
    return ops.relu6(x + 3.0) * (1 / 6)


def gelu(x: Tensor, approximate: bool) -> Tensor:
    if not approximate:
        return ops.gelu(x)
    near, factor = ops.clip(x, -_GELU_LIMIT, _GELU_LIMIT), 2 * math.sqrt(2 / math.pi)
    return x * ops.sigmoid(near * (near * near * (0.044715 * factor) + factor))


def cast(x: Tensor, kind: str) -> Tensor:
    """Cast to the NumPy dtype kind "f", "i" or "b". A graph has only one dtype of each kind."""
    have = x.value.dtype.kind
    if have == kind:
        return x
    if kind == "b":
        return x != 0
    if have == "b":
        return ops.where(x, 1.0, 0.0) if kind == "f" else ops.where(x, 1, 0)
    if kind == "i":
        raise Missing("to integers")
    return x * 1.0


def identity(x: Tensor, *ignored: Any, **also_ignored: Any) -> Tensor:
    return x


def dropout(x: Tensor, p: float) -> Tensor:
    return x.record("dropout", (x, x.tracer.counter()), {"p": float(p)}) if p > 0 else x


_SAME_NAME = (ops.relu, ops.relu6, ops.silu, ops.sigmoid, ops.tanh, ops.exp, ops.log, ops.sqrt, ops.abs, ops.sign)

# Functions that have the same name in all three frameworks, ignoring case and underscores (see `key`).
COMMON: dict[str, Function] = {
    **{function.__name__: function for function in (*_SAME_NAME, ops.floor, ops.round, ops.maximum, ops.minimum)},
    "add": lambda a, b, alpha=1: a + b * alpha if alpha != 1 else a + b,
    "sub": lambda a, b, alpha=1: a - b * alpha if alpha != 1 else a - b,
    "mul": operator.mul,
    "div": operator.truediv,
    "realdiv": operator.truediv,
    "pow": operator.pow,
    "neg": operator.neg,
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1.0 / x,
    "rsqrt": lambda x: 1.0 / ops.sqrt(x),
    "log1p": lambda x: ops.log(x + 1.0),
    "ceil": lambda x: -ops.floor(-x),
    "squareddifference": lambda a, b: (a - b) ** 2,
    "greater": operator.gt,
    "greaterequal": operator.ge,
    "less": operator.lt,
    "lessequal": operator.le,
    "equal": operator.eq,
    "notequal": operator.ne,
    "logicaland": lambda a, b: (a != 0) & (b != 0) if _is_not_mask(a, b) else a & b,
    "logicalor": lambda a, b: (a != 0) | (b != 0) if _is_not_mask(a, b) else a | b,
    "logicalnot": lambda x: x == 0 if _is_not_mask(x) else ~x,
    "maskedfill": lambda x, mask, value: ops.where(mask, value, x),
    "zeroslike": lambda x, *rest, **options: ops.zeros_like(x),
    "oneslike": lambda x, *rest, **options: ops.zeros_like(x) + 1,
    "stopgradient": ops.stop_gradient,
    "identity": identity,
    "hardswish": ops.hardswish,
    "hardsigmoid": hardsigmoid,
    "leakyrelu": leaky_relu,
    "prelu": prelu,
    "elu": elu,
    "selu": selu,
    "softplus": softplus,
    "softsign": lambda x: x / (ops.abs(x) + 1.0),
    "mish": lambda x: x * ops.tanh(softplus(x)),
}


def _is_not_mask(*operands: Any) -> bool:
    return any(np.asarray(getattr(x, "value", x)).dtype != bool for x in operands)


def key(name: str) -> str:
    return name.lower().replace("_", "")
