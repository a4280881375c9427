"""Affine fake quantization with a given scale and zero point. Every intN and uintN quantizer uses it."""

from typing import Any

import numpy as np

from .._base import InvalidValue, checks
from ..backend_api import Array, Shape, Tensor, backend_of, framework_of, record, recorded, static
from ..ops import attributes
from ..ops.arguments import as_float, differ, one_axis, show
from ..ops.noise import uniform
from ..ops.record import Op

_WIDEST_CODE = 2**31


def fake_quant(
    x: Tensor, scale: Tensor, zero_point: Tensor, qmin: int, qmax: int, *, axis: int | None = None
) -> Tensor:
    """Fake-quantize `x`: quantize it to integer codes, and dequantize the codes back to floats.

    Formula: q = rint(x * (1 / scale)) + zero_point, with ties to even;
        y = (clip(q, qmin, qmax) - zero_point) * scale. NaN stays NaN.
    Gradient: dy/dx is 1 where qmin <= q <= qmax, and 0 elsewhere. dy/dscale is
        q - zero_point - x / scale there, and clip(q) - zero_point elsewhere.
    Papers: Jacob et al. 2018, arXiv:1712.05877; Esser et al. 2020, arXiv:1902.08153.

    Args:
        axis: For per-channel quantization, the axis that `scale` and `zero_point` run along.
    """
    if recorded(x, scale, zero_point):
        return record("fake_quant", x, scale, zero_point, qmin=qmin, qmax=qmax, axis=axis)
    _check_codes(qmin, qmax)
    b = backend_of(x, scale, zero_point)
    learn = framework_of(scale) != ""
    x = as_float(b.asarray(x, scale))
    values = b.cast(x, "float32")
    scale = _along(b.cast(b.asarray(scale, values), "float32"), values, axis, "scale")
    zero_point = _along(b.cast(b.asarray(zero_point, values), "float32"), values, axis, "zero_point")
    if b.is_concrete(scale) and b.is_concrete(zero_point):
        _check_grid(b.to_numpy(scale), b.to_numpy(zero_point), qmin, qmax)
    y = round_to_grid(values, scale, b.stop_gradient(zero_point), None, float(qmin), float(qmax), learn)
    return b.cast(y, b.dtype(x))


@static
def _check_codes(qmin: int, qmax: int) -> None:
    checks.whole(qmin, "qmin", -_WIDEST_CODE, _WIDEST_CODE)
    checks.whole(qmax, f"With qmin={qmin}, qmax", qmin + 1, _WIDEST_CODE)


def _check_grid(scale: Array, zero_point: Array, qmin: int, qmax: int) -> None:
    wrong = scale[~((scale >= np.finfo(np.float32).tiny) & (scale < np.inf))]
    if wrong.size:
        raise InvalidValue(f"fake_quant got the scale {wrong[0]}. A scale must be finite and above 0.")
    wrong = zero_point[~((zero_point >= qmin) & (zero_point <= qmax) & (zero_point == np.rint(zero_point)))]
    if wrong.size:
        raise InvalidValue(
            f"fake_quant got the zero_point {wrong[0]:g}. It must be a whole number from {qmin} to {qmax}."
        )


def _along(values: Tensor, x: Tensor, axis: int | None, name: str) -> Tensor:
    b = backend_of(x)
    return b.reshape(values, _broadcast_shape(b.shape(values), b.shape(x), axis, name))


@static
def _broadcast_shape(given: Shape, shape: Shape, axis: int | None, name: str) -> Shape:
    axis = None if axis is None else one_axis(axis, len(shape), "fake_quant")
    if all([size == 1 for size in given]):
        return ()
    if axis is None:
        raise InvalidValue(f"fake_quant got a {name} of shape {show(given)}. Say with axis= what it runs along.")
    if len(given) != 1 or differ(given[0], shape[axis]):
        raise InvalidValue(
            f"fake_quant got a {name} of shape {show(given)} for axis {axis} of shape {show(shape)}. "
            "Give one value, or one for each index of that axis."
        )
    return given + (1,) * (len(shape) - axis - 1)


def round_to_grid(
    x: Tensor, scale: Tensor, zero_point: Tensor, draw: Tensor, qmin: float, qmax: float, learn: bool
) -> Tensor:
    """`fake_quant` without its checks, for float32 tensors that broadcast.

    Args:
        draw: The random counter for stochastic rounding, or None to round to nearest.
        learn: Whether the scale needs its gradient.
    """
    b = backend_of(x)
    if b.fuses(x):
        return b.fused_fake_quant(x, scale, zero_point, draw, qmin, qmax, learn)
    if framework_of(x) == "":
        return _on_arrays(x, scale, zero_point, draw, qmin, qmax)
    return composed_fake_quant(x, scale, zero_point, draw, qmin, qmax, learn)


@np.errstate(all="ignore")
def _on_arrays(x: Array, scale: Array, zero_point: Array, draw: Any, qmin: float, qmax: float) -> Array:
    """Arrays need no gradient. They overflow without a warning, as the frameworks' tensors do."""
    return values_and_mask(x, scale, reciprocal(scale), zero_point, draw, qmin, qmax)[0]


def composed_fake_quant(
    x: Tensor, scale: Tensor, zero_point: Tensor, draw: Tensor, qmin: float, qmax: float, learn: bool
) -> Tensor:
    """Fake quantization from primitive ops. Compilers fuse this form, and the hand-written kernels must match it."""
    b = backend_of(x)
    plain_x, plain_scale = b.stop_gradient(x), b.stop_gradient(scale)
    inverse = reciprocal(plain_scale)
    y, inside = values_and_mask(plain_x, plain_scale, inverse, zero_point, draw, qmin, qmax)
    surrogate = b.where(inside, x, b.asarray(0.0, x))
    if learn:
        surrogate = surrogate + scale * scale_slope(plain_x, inverse, zero_point, draw, qmin, qmax)
    return b.straight_through(y, surrogate)


def reciprocal(scale: Tensor) -> Tensor:
    b = backend_of(scale)
    return b.divide(b.asarray(1.0, scale), scale)


def _codes(x: Tensor, inverse: Tensor, zero_point: Tensor, draw: Tensor, qmin: float, qmax: float) -> Any:
    b = backend_of(x)
    steps = b.optimization_barrier(b.optimization_barrier(x) * inverse)  # x / scale differs near ties
    if draw is None:
        whole = b.unary("round", steps)
    else:
        whole = b.unary("floor", steps)
        whole = whole + b.cast(uniform(x, draw) < steps - whole, "float32")
    q = whole + zero_point
    codes = b.where(q < qmin, b.asarray(qmin, x), b.where(q > qmax, b.asarray(qmax, x), q))
    return codes, codes == q, whole - steps


def values_and_mask(
    x: Tensor, scale: Tensor, inverse: Tensor, zero_point: Tensor, draw: Tensor, qmin: float, qmax: float
) -> tuple[Tensor, Tensor]:
    """The fake-quantized values, and a mask of those that were not clipped.

    `inverse` is `reciprocal(scale)`. If it were computed here, a compiler would recompute it for every value.
    """
    codes, inside, _ = _codes(x, inverse, zero_point, draw, qmin, qmax)
    return backend_of(x).optimization_barrier((codes - zero_point) * scale), inside


def nearest_values(x: Tensor, scale: Tensor, zero_point: Tensor, qmin: float, qmax: float) -> Tensor:
    return values_and_mask(x, scale, reciprocal(scale), zero_point, None, qmin, qmax)[0]


def scale_slope(x: Tensor, inverse: Tensor, zero_point: Tensor, draw: Tensor, qmin: float, qmax: float) -> Tensor:
    """dy/dscale for each value; 0 for NaN, which must not reach the scale."""
    b = backend_of(x)
    codes, inside, error = _codes(x, inverse, zero_point, draw, qmin, qmax)
    slope = b.where(inside, error, codes - zero_point)
    return b.where(b.unary("isnan", slope), b.asarray(0.0, x), slope)


def _infer(x: Array, scale: Array, zero_point: Array, *, qmin: int, qmax: int, axis: int | None) -> tuple[Shape, Any]:
    """Placeholders are no valid scales or zero points, so only their shapes are checked."""
    _check_codes(qmin, qmax)
    for name, values in (("scale", scale), ("zero_point", zero_point)):
        _broadcast_shape(np.shape(values), np.shape(x), axis, name)
    return np.shape(x), np.float32


_ATTRS = {"qmin": attributes.number, "qmax": attributes.number, "axis": attributes.optional(attributes.axis)}
RECORDS = (Op("fake_quant", fake_quant, attrs=_ATTRS, is_estimator=True, infer=_infer),)
