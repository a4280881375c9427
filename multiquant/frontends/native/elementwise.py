"""The frameworks' elementwise functions, expressed in graph operations."""

import dataclasses
import math
import operator
from typing import Any

import numpy as np

from ... import ops
from ...backend_api import Function, Tensor
from ...ops.elementwise import erf
from ..symbol import Symbol
from .arguments import require
from .recorder import Missing

# Beyond this, the tanh form of GELU is x or 0 to within 5e-6. Clipping keeps the cubic term's range small.
_GELU_LIMIT = 4.5
# From here on, softplus(x) rounds to x in float32.
_SOFTPLUS_LIMIT = 15


def kind_of(x: Any) -> str:
    """The NumPy dtype kind of a symbol, an array or a number."""
    return np.asarray(getattr(x, "value", x)).dtype.kind.replace("u", "i")


def is_flags(x: Any) -> bool:
    """Whether `x` holds only zeros and ones, whatever the input is."""
    if not isinstance(x, Symbol):
        return bool(np.isin(x, (0, 1)).all())
    r: Any = x.tracer
    if (moved := r.maker(x, "reshape", "flatten", "transpose", "slice")) is not None:
        return is_flags(r.operands(moved)[0])
    picked = r.maker(x, "where")
    return kind_of(x) == "b" or (picked is not None and all(map(is_flags, r.operands(picked)[1:])))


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


def softplus(x: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
    scaled = x * beta
    y = (ops.relu(scaled) + ops.log(ops.exp(-ops.abs(scaled)) + 1.0)) / beta
    return y if threshold >= _SOFTPLUS_LIMIT else ops.where(scaled > threshold, x, y)


def hardsigmoid(x: Tensor) -> Tensor:
    return ops.relu6(x + 3.0) * (1 / 6)


def gelu(x: Tensor, approximate: bool) -> Tensor:
    if not approximate:
        return ops.gelu(x)
    near, factor = ops.clip(x, -_GELU_LIMIT, _GELU_LIMIT), 2 * math.sqrt(2 / math.pi)
    return x * ops.sigmoid(near * (near * near * (0.044715 * factor) + factor))


def before_cast(x: Any) -> Any:
    """The whole numbers that `x` was cast from, or else `x`. Keras makes floats of all inputs, tokens too."""
    r: Any = getattr(x, "tracer", None)
    if r is not None and (product := r.maker(x, "multiply")) is not None:
        source, factor = r.operands(product)
        if kind_of(source) == "i" and isinstance(factor, float) and factor == 1:
            return source
    return x


def _comparing(relation: Function) -> Function:
    return lambda a, b: relation(before_cast(a), before_cast(b))


def cast(x: Tensor, kind: str) -> Tensor:
    """Cast to the NumPy dtype kind "f", "i" or "b". A graph has only one dtype of each kind."""
    x = x if kind == "f" else before_cast(x)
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


def filled_like(x: Tensor, value: Any, kind: str | None = None) -> Tensor:
    """The shape of `x`, filled with a value that is converted to `kind`, or else to the kind of `x`."""
    kind = kind or kind_of(x)
    value = value if kind == "f" else int(bool(value) if kind == "b" else value)
    return ops.zeros_like(x) + value if value else ops.zeros_like(x)


def masked_fill(x: Tensor, mask: Tensor, value: Any) -> Tensor:
    return ops.where(mask, int(value) if kind_of(x) == "i" and isinstance(value, float) else value, x)


def rounded(x: Tensor, decimals: int = 0) -> Tensor:
    require("decimals", decimals, 0)
    return ops.round(x)


def truncating_divide(a: Tensor, b: Tensor) -> Tensor:
    """A division that, in its framework, gives integers for integers."""
    if "f" not in (kind_of(a), kind_of(b)):
        raise Missing("of integers")
    return a / b


def as_bytes(x: Tensor) -> Tensor:
    """A cast of one of the model's inputs to uint8, which tells that the input holds whole numbers from 0 to 255."""
    r: Any = x.tracer
    if (node := r.maker(x, "input")) is None or kind_of(x) != "f":
        return cast(x, "i")
    r.nodes[node.name] = dataclasses.replace(node, attrs={"holds_bytes": True})
    return x


def identity(x: Tensor) -> Tensor:
    return x


def dropout(x: Tensor, p: float) -> Tensor:
    return x.record("dropout", (x, x.tracer.counter()), {"p": float(p)}) if p > 0 else x


_SAME_NAME = (ops.relu, ops.relu6, ops.silu, ops.sigmoid, ops.tanh, ops.exp, ops.log, ops.sqrt, ops.abs, ops.sign)

# Functions that have the same name in all three frameworks, ignoring case and underscores (see `key`).
COMMON: dict[str, Function] = {
    **{function.__name__: function for function in (*_SAME_NAME, ops.floor, ops.maximum, ops.minimum)},
    "round": rounded,
    "sin": ops.sin,
    "cos": ops.cos,
    "erf": erf,
    "expm1": lambda x: ops.exp(x) - 1.0,
    "log2": lambda x: ops.log(x) * (1 / math.log(2)),
    "log10": lambda x: ops.log(x) * (1 / math.log(10)),
    "logsigmoid": lambda x: -softplus(-x),
    "celu": lambda x, alpha=1.0: elu(x, alpha, 1.0, 1 / alpha),
    "hardshrink": lambda x, limit=0.5: ops.where(ops.abs(x) > limit, x, 0.0),
    "softshrink": lambda x, limit=0.5: x - ops.clip(x, -limit, limit),
    "threshold": lambda x, limit, value: ops.where(x > limit, x, float(value)),
    "add": lambda a, b, alpha=1: a + b * alpha if alpha != 1 else a + b,
    "sub": lambda a, b, alpha=1: a - b * alpha if alpha != 1 else a - b,
    "mul": operator.mul,
    "div": truncating_divide,
    "realdiv": truncating_divide,
    "pow": operator.pow,
    "neg": operator.neg,
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1.0 / x,
    "rsqrt": lambda x: 1.0 / ops.sqrt(x),
    "log1p": lambda x: ops.log(x + 1.0),
    "ceil": lambda x: -ops.floor(-x),
    "squareddifference": lambda a, b: (a - b) ** 2,
    "greater": _comparing(operator.gt),
    "greaterequal": _comparing(operator.ge),
    "less": _comparing(operator.lt),
    "lessequal": _comparing(operator.le),
    "equal": _comparing(operator.eq),
    "notequal": _comparing(operator.ne),
    "logicaland": lambda a, b: (a != 0) & (b != 0) if _is_not_mask(a, b) else a & b,
    "logicalor": lambda a, b: (a != 0) | (b != 0) if _is_not_mask(a, b) else a | b,
    "logicalnot": lambda x: x == 0 if _is_not_mask(x) else ~x,
    "maskedfill": masked_fill,
    "zeroslike": lambda x, kind=None: filled_like(x, 0, kind),
    "oneslike": lambda x, kind=None: filled_like(x, 1, kind),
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
    return any(kind_of(x) != "b" for x in operands)


def key(name: str) -> str:
    return name.lower().replace("_", "")
