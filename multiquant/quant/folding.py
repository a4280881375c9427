"""Folding BatchNorm into a layer's weights, and quantizing its bias.

BatchNorm multiplies each output channel by a factor. It is split as factor = inner * outer: the
quantizer sees weight * inner, and outer goes into the final scale. As much as the scale's
granularity allows is outer, because the factor drifts faster than a learned step could follow.
"""

from ..backend_api import Tensor, backend_of
from . import affine
from .grids import SCALE_FLOOR, larger, usable_scale
from .scheme import Scheme


def sees_plain_weights(scheme: Scheme, user_placed: bool) -> bool:
    """Whether the quantizer must see the weights without BatchNorm's factor, which then goes into per-channel scales.

    This is so for a quantizer that the model's author placed, for a fixed range, and for formats that are too coarse to
    carry the factor in their codes.
    """
    return user_placed or not scheme.is_affine or scheme.range_update == "fixed"


def can_fold(scheme: Scheme, user_placed: bool) -> bool:
    if scheme.block_scale != "":  # its scales cannot take any factor
        return False
    return not sees_plain_weights(scheme, user_placed) or (scheme.is_symmetric and not scheme.pow2)


def split_factor(scheme: Scheme, factor: Tensor, plain: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Split BatchNorm's factor. Returns inner (None for 1), |outer|, and a mask of channels whose factor is near 0."""
    b = backend_of(factor)
    factor = b.stop_gradient(factor)
    magnitude, one = b.unary("abs", factor), b.asarray(1.0, factor)
    dead = magnitude < SCALE_FLOOR
    by_tensor = scheme.granularity == "tensor" and not plain
    outer = b.reduce("max", magnitude, (0,), False) if by_tensor else magnitude
    outer = b.where(outer < SCALE_FLOOR, one, outer)
    if scheme.pow2:
        outer = usable_scale(scheme, outer)
    elif scheme.is_symmetric and not by_tensor:
        return None, outer, dead  # the sign goes into the codes
    return b.divide(factor, outer), outer, dead


def folded_bias(bias: Tensor, factor: Tensor, beta: Tensor, mean: Tensor) -> Tensor:
    b = backend_of(factor)
    return beta + b.optimization_barrier((-mean if bias is None else bias - mean) * factor)


def least_scale(scheme: Scheme, bias: Tensor, input_scale: Tensor, limit: float, outer: Tensor) -> Tensor:
    """The smallest weight scale at which the bias codes stay within `limit`."""
    b = backend_of(bias)
    least = b.divide(b.unary("abs", b.stop_gradient(bias)), b.stop_gradient(input_scale) * limit)
    if outer is not None:
        least = b.divide(least, outer)
    if scheme.granularity == "tensor" and (outer is None or outer.ndim == 0):
        return b.reduce("max", least, (0,), False)
    return least


def unless_dead(input_scale: Tensor, value: Tensor, otherwise: Tensor) -> Tensor:
    """`value`, or `otherwise` if the layer's input is all zeros.

    Room for the bias beside so small a scale would round every weight to 0, and cut off the gradient.
    """
    return backend_of(value).where(input_scale > SCALE_FLOOR, value, otherwise)


def accumulator_scale(input_scale: Tensor, weight_scale: Tensor) -> Tensor:
    """The scale of a layer's accumulator: input scale times weight scale, kept finite."""
    b = backend_of(weight_scale)
    step = larger(b.stop_gradient(input_scale * weight_scale), b.asarray(SCALE_FLOOR**2, weight_scale))
    return b.where(step > 2.0**120, b.asarray(2.0**120, step), step)


def quantize_bias(bias: Tensor, input_scale: Tensor, weight_scale: Tensor, limit: float) -> Tensor:
    b, step = backend_of(bias), accumulator_scale(input_scale, weight_scale)
    # Clip at twice the limit: after `least_scale` widens the scale, rounding can put a code just above the limit.
    y = affine.nearest_values(b.stop_gradient(bias), step, b.asarray(0.0, bias), -2 * limit, 2 * limit)
    return b.straight_through(y, bias)
