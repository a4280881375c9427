"""TensorLayer's tensor functions. Statistics are per tensor, and ignore NaN and infinities."""

import math
from typing import Any

from ... import ops
from ..._base import checks
from ...backend_api import Tensor, backend_of, static, traced
from ...ops.arguments import as_float
from ...ops.elementwise import clip_gradient
from ...ops.operators import add, divide, multiply

_FLOAT_BITS = 32


@static
def steps_of(bits: int, name: str) -> float:
    return float(2 ** checks.whole(bits, name, 1, _FLOAT_BITS) - 1)


def _float(x: Tensor) -> Tensor:
    return x if traced(x) else as_float(x)


def _shielded(x: Tensor) -> Tensor:
    return x if traced(x) else backend_of(x).optimization_barrier(x)


def _round_to_steps(x: Tensor, steps: float) -> Tensor:
    return divide(ops.round(_shielded(x) * steps), steps)


def _mean_where(x: Tensor, counted: Tensor) -> Tensor:
    number = ops.maximum(ops.sum(ops.where(counted, 1.0, 0.0)), 1.0)
    return ops.sum(divide(ops.where(counted, x, 0.0), number))  # divided first, so that the sum cannot overflow


def _mean_magnitude(x: Tensor) -> Tensor:
    magnitude = ops.abs(ops.stop_gradient(x))
    return _mean_where(magnitude, magnitude < math.inf)


def quantize(x: Tensor) -> Tensor:
    """sign(x), with sign(0) = 0. The gradient is the incoming one, clipped to -1..1."""
    return ops.straight_through(ops.sign(x), clip_gradient(x))


def cabs(x: Tensor) -> Tensor:
    """min(1, |x|)."""
    magnitude = ops.abs(x)
    return ops.where(magnitude >= 1.0, 1.0, magnitude)


def quantize_active(x: Tensor, bitA: int) -> Tensor:
    """rint(x * n) / n with n = 2^bitA - 1, unclipped, with a straight-through gradient. bitA=32 returns x."""
    steps = steps_of(bitA, "bitA")
    return x if bitA == _FLOAT_BITS else ops.straight_through(_round_to_steps(_float(x), steps), x)


def quantize_weight(x: Tensor, bitW: int, force_quantization: bool = False) -> Tensor:
    """DoReFa weight quantization, as in `mq.quant.dorefa_weight`.

    bitW=1 gives sign(x) * mean(|x|), with a straight-through gradient. bitW=32 returns x, unless `force_quantization`.
    """
    steps = steps_of(bitW, "bitW")
    if bitW == _FLOAT_BITS and not force_quantization:
        return x
    x = _float(x)
    if bitW == 1:
        return ops.straight_through(ops.sign(x) * _mean_magnitude(x), x)
    y = _round_to_steps(ops.clip(_shielded(x) * 0.5 + 0.5, 0.0, 1.0), steps) * 2.0 - 1.0
    return ops.straight_through(y, ops.where(ops.abs(x) <= 1.0, x, 0.0))


def _round_between_extremes(x: Tensor, bits: int, name: str) -> Tensor:
    steps = steps_of(bits, name)
    if bits == _FLOAT_BITS or (not traced(x) and 0 in tuple(_float(x).shape)):
        return x
    plain = ops.stop_gradient(_float(x))
    finite = ops.abs(plain) < math.inf
    low, high = ops.min(ops.where(finite, plain, math.inf)), ops.max(ops.where(finite, plain, -math.inf))
    step = divide(high - low, steps)
    usable = (step > 0.0) & (step < math.inf)
    low, step = ops.where(usable, low, 0.0), ops.where(usable, step, 1.0)
    y = _shielded(ops.round(divide(_shielded(plain - low), step)) * step) + low
    return ops.straight_through(ops.where(usable, y, plain), x)


def quantize_active_overflow(x: Tensor, bitA: int) -> Tensor:
    """Round to 2^bitA evenly spaced values from min(x) to max(x), with a straight-through gradient.

    A constant tensor is returned unchanged.
    """
    return _round_between_extremes(x, bitA, "bitA")


def quantize_weight_overflow(x: Tensor, bitW: int) -> Tensor:
    """The same as `quantize_active_overflow`."""
    return _round_between_extremes(x, bitW, "bitW")


def ternary_operation(x: Tensor) -> Tensor:
    """sign(x) where |x| >= 0.7 * mean(|x|), and 0 elsewhere, with a straight-through gradient."""
    return ops.straight_through(ops.where(ops.abs(x) < 0.7 * _mean_magnitude(x), 0.0, ops.sign(x)), x)


def compute_alpha(x: Tensor) -> Tensor:
    """The mean of the |x| above 0.7 * mean(|x|), or 0 if there are none."""
    magnitude = ops.abs(x)
    return _mean_where(magnitude, (magnitude > 0.7 * _mean_magnitude(x)) & (magnitude < math.inf))


def w_fold(w: Tensor, gama: Tensor, var: Tensor, epsilon: float) -> Tensor:
    """gama * w / sqrt(var + epsilon), along the last axis."""
    return divide(multiply(gama, w), ops.sqrt(add(var, epsilon)))


def bias_fold(beta: Tensor, gama: Tensor, mean: Tensor, var: Tensor, epsilon: float) -> Tensor:
    """beta - gama * mean / sqrt(var + epsilon)."""
    return add(beta, -w_fold(mean, gama, var, epsilon))


def flatten_reshape(variable: Tensor, name: str = "flatten") -> Tensor:
    """Reshape to (batch, rest). `name` is unused."""
    return ops.flatten(variable)


def mean_var_with_update(
    update_moving_mean: Any, update_moving_variance: Any, mean: Tensor, variance: Tensor
) -> tuple[Tensor, Tensor]:
    """Call both updates, and return (mean, variance). An update that is not callable is taken to have run already."""
    for update in (update_moving_mean, update_moving_variance):
        if callable(update):
            update()
    return mean, variance
