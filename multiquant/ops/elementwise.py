"""Elementwise operations."""

import math

from .._base import checks
from ..backend_api import Tensor, backend_of, record, recorded, static, traced
from . import attributes
from .arguments import as_float, as_pair, check_broadcast, check_same_shape
from .record import ELEMENTWISE, Op, Pattern, Scale


def _unary(name: str, x: Tensor) -> Tensor:
    if traced(x):
        return record(name, x)
    return backend_of(x).unary(name, as_float(x))


def relu(x: Tensor) -> Tensor:
    """max(x, 0)."""
    return record("relu", x) if recorded(x) else _unary("relu", x)


def relu6(x: Tensor) -> Tensor:
    """min(max(x, 0), 6)."""
    return _unary("relu6", x)


def leaky_relu(x: Tensor, slope: float = 0.01) -> Tensor:
    """x where x > 0, and slope * x elsewhere. The gradient at 0 is `slope`, as in torch."""
    slope = _checked_slope(slope)
    if traced(x):
        return record("leaky_relu", x, slope=slope)
    x = as_float(x)
    return backend_of(x).where(x > 0.0, x, x * slope)


@static
def _checked_slope(slope: float) -> float:
    return checks.real(slope, "The slope of ops.leaky_relu", -math.inf)


def prelu(x: Tensor, weight: Tensor) -> Tensor:
    """x where x > 0, and weight * x elsewhere. The weight broadcasts to the shape of `x`."""
    if traced(x, weight):
        return record("prelu", x, weight)
    x, weight = as_pair(as_float(x), weight)
    b = backend_of(x)
    check_broadcast(b.shape(x), b.shape(weight), "PReLU, for its input and its slopes,")
    return b.where(x > 0.0, x, x * weight)


def gelu(x: Tensor) -> Tensor:
    """x * (1 + erf(x / sqrt(2))) / 2."""
    fused = None if recorded(x) else backend_of(x).gelu(as_float(x))
    return _unary("gelu", x) if fused is None else fused


def silu(x: Tensor) -> Tensor:
    """x * sigmoid(x)."""
    return _unary("silu", x)


def hardswish(x: Tensor) -> Tensor:
    """x * relu6(x + 3) / 6."""
    if traced(x):
        return record("hardswish", x)
    x = as_float(x)
    return x * relu6(x + 3.0) / 6.0


def sigmoid(x: Tensor) -> Tensor:
    """1 / (1 + exp(-x))."""
    return _unary("sigmoid", x)


def tanh(x: Tensor) -> Tensor:
    """The hyperbolic tangent."""
    return _unary("tanh", x)


def exp(x: Tensor) -> Tensor:
    """e to the power of x."""
    return _unary("exp", x)


def log(x: Tensor) -> Tensor:
    """The natural logarithm."""
    return _unary("log", x)


def sin(x: Tensor) -> Tensor:
    """The sine."""
    return _unary("sin", x)


def cos(x: Tensor) -> Tensor:
    """The cosine."""
    return _unary("cos", x)


def erf(x: Tensor) -> Tensor:
    return _unary("erf", x)


def sqrt(x: Tensor) -> Tensor:
    """The square root."""
    return _unary("sqrt", x)


def abs(x: Tensor) -> Tensor:
    """The absolute value."""
    return _unary("abs", x)


def sign(x: Tensor) -> Tensor:
    """-1, 0 or 1. The gradient is 0."""
    return record("sign", x) if recorded(x) else _unary("sign", x)


def round(x: Tensor) -> Tensor:
    """Round to the nearest integer, with ties to even. The gradient is 0; see `straight_through` to keep one."""
    return _unary("round", x)


def floor(x: Tensor) -> Tensor:
    """Round down to an integer. The gradient is 0."""
    return _unary("floor", x)


def where(condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """`x` where `condition` holds, and `y` elsewhere."""
    if traced(condition, x, y):
        return record("where", condition, x, y)
    b = backend_of(condition, x, y)
    condition = b.cast(b.asarray(condition, x), "bool")
    x, y = as_pair(x, y, condition)
    check_broadcast(b.shape(x), b.shape(y), "ops.where")
    check_broadcast(b.shape(condition), b.shape(x), "ops.where")
    check_broadcast(b.shape(condition), b.shape(y), "ops.where")
    return b.where(condition, x, y)


def _extreme(name: str, x: Tensor, y: Tensor) -> Tensor:
    # Built from `where`, because the frameworks' own ops disagree on NaN and on the gradient at a tie.
    if recorded(x, y):
        return record(name, x, y)
    x, y = as_pair(x, y)
    b = backend_of(x)
    check_broadcast(b.shape(x), b.shape(y), "ops." + name)
    if b.dtype(x) in ("int32", "int64"):
        return b.where(x > y if name == "maximum" else x < y, x, y)
    wins = (x > y if name == "maximum" else x < y) | b.unary("isnan", x)
    return b.where(x == y, x * 0.5 + y * 0.5, b.where(wins, x, y))


def maximum(x: Tensor, y: Tensor) -> Tensor:
    """The elementwise maximum. NaN propagates, and a tie splits the gradient equally."""
    return _extreme("maximum", x, y)


def minimum(x: Tensor, y: Tensor) -> Tensor:
    """The elementwise minimum. NaN propagates, and a tie splits the gradient equally."""
    return _extreme("minimum", x, y)


def clip(x: Tensor, min: Tensor = None, max: Tensor = None) -> Tensor:
    """Limit values to min..max; either may be None. NaN stays NaN.

    The gradient goes to `x` inside the bounds, ends included, and to the bound outside them.
    """
    if traced(x, min, max):
        return record("clip", x, min, max)
    b = backend_of(x, min, max)
    x = b.asarray(x)
    if min is not None:
        x, low = as_pair(x, min)
        check_broadcast(b.shape(x), b.shape(low), "ops.clip")
        x = b.where(x < low, low, x)
    if max is not None:
        x, high = as_pair(x, max)
        check_broadcast(b.shape(x), b.shape(high), "ops.clip")
        x = b.where(x > high, high, x)
    return x


def stop_gradient(x: Tensor) -> Tensor:
    """The same values, without a gradient."""
    if traced(x):
        return record("stop_gradient", x)
    b = backend_of(x)
    return b.stop_gradient(b.asarray(x))


def straight_through(value: Tensor, surrogate: Tensor) -> Tensor:
    """The straight-through estimator: returns exactly `value`, and sends the gradient to `surrogate` instead."""
    if recorded(value, surrogate):
        return record("straight_through", value, surrogate)
    value, surrogate = as_pair(value, surrogate)
    b = backend_of(value)
    check_same_shape(b.shape(value), b.shape(surrogate), "ops.straight_through")
    return b.straight_through(value, surrogate)


def clip_gradient(x: Tensor) -> Tensor:
    """Returns `x` unchanged, and clips its gradient to -1..1 in the backward pass."""
    if recorded(x):
        return record("clip_gradient", x)
    return backend_of(x).clip_gradient(as_float(x))


_LEAKY_FORMS = (
    Pattern(("maximum", "x", ("multiply", "x", "slope")), lambda slope: -math.inf < slope <= 1),
    Pattern(("minimum", "x", ("multiply", "x", "slope")), lambda slope: 1 <= slope < math.inf),
    Pattern(("add", ("relu", "x"), ("multiply", ("minimum", "x", 0), "slope")), lambda slope: math.isfinite(slope)),
)
_PRELU_FORMS = (
    Pattern(("add", ("relu", "x"), ("multiply", ("minimum", "x", 0), "weight"))),
    Pattern(("add", ("relu", "x"), ("multiply", ("negative", "weight"), ("relu", ("negative", "x"))))),
)
RECORDS = (
    Op("relu", relu, Scale.KEEP, ELEMENTWISE, clamp=(0, math.inf), makes_zeros=True),
    Op("relu6", relu6, Scale.NEW, ELEMENTWISE, clamp=(0, 6)),
    Op("leaky_relu", leaky_relu, Scale.NEW, ELEMENTWISE, {"slope": attributes.finite()}, patterns=_LEAKY_FORMS),
    Op("prelu", prelu, Scale.NEW, ELEMENTWISE, patterns=_PRELU_FORMS),
    Op("gelu", gelu, Scale.NEW, ELEMENTWISE),
    Op("silu", silu, Scale.NEW, ELEMENTWISE),
    Op("hardswish", hardswish, Scale.NEW, ELEMENTWISE),
    Op("sigmoid", sigmoid, Scale.NEW, ELEMENTWISE),
    Op("tanh", tanh, Scale.NEW, ELEMENTWISE),
    Op("exp", exp, Scale.NEW, ELEMENTWISE),
    Op("log", log, Scale.NEW, ELEMENTWISE),
    Op("sin", sin, Scale.NEW, ELEMENTWISE),
    Op("cos", cos, Scale.NEW, ELEMENTWISE),
    Op("erf", erf, Scale.NEW, ELEMENTWISE),
    Op("sqrt", sqrt, Scale.NEW, ELEMENTWISE),
    Op("abs", abs, Scale.NEW, ELEMENTWISE),
    Op("sign", sign, Scale.NEW, ELEMENTWISE),
    Op("round", round, Scale.NEW, ELEMENTWISE),
    Op("floor", floor, Scale.NEW, ELEMENTWISE),
    Op("where", where, Scale.NEW, ELEMENTWISE, mask="carries"),
    Op("maximum", maximum, Scale.NEW, ELEMENTWISE, commutes=True),
    Op("minimum", minimum, Scale.NEW, ELEMENTWISE, commutes=True),
    Op("clip", clip, Scale.NEW, ELEMENTWISE),
    Op("stop_gradient", stop_gradient, Scale.KEEP, ELEMENTWISE, is_identity=True),
    Op("clip_gradient", clip_gradient, Scale.KEEP, is_identity=True),
    Op("straight_through", straight_through, is_identity=True, is_estimator=True),
)
