"""LayerNorm, RMSNorm, group norm and L2 normalization, on one integer reciprocal square root."""

import math
from typing import Any

import numpy as np

from ... import ops
from ..._base import InvalidValue
from ...backend_api import Array, Function, Tensor, backend_of, to_numpy
from ...ir.resolved import ResolvedNode, refuse
from ...ops.layers import check_input
from ..arithmetic import FLOAT64_WHOLE, clipped, wide
from ..builder import Builder, Lowering, scale_of
from ..context import Context, Kernel, Record
from ..multipliers import fixed_point
from ..roots import nearest_quotient, reciprocal_root

# The fractional bits of a centred code, of a code before L2 normalization, and of a normalized value.
CENTRED_BITS, LENGTH_BITS, NORMAL_BITS = 14, 4, 20
_MOST_NORMAL, _MOST_EPS, _MOST_COUNT = 2**31, 2.0**60, 2**28


def _add_norm(builder: Builder, node: ResolvedNode, eps: float, gain: Any, offset: Any) -> None:
    """`eps` is what is added to the variance, in its units."""
    result, x = builder.result(node), builder.source(node.operands[0])
    builder.check_finite(gain, offset)
    # An eps that does not fit dwarfs the variance, so the gain can make up for a smaller one.
    gain = np.asarray(gain, np.float64) * math.sqrt(min(_MOST_EPS / max(eps, 1), 1))
    unit = scale_of(result)
    (multiplier,), addend, shift = fixed_point(
        [gain / 2**NORMAL_BITS / unit], [_MOST_NORMAL], np.asarray(offset, np.float64) / unit, most_shift=56
    )
    arrays = {"multiplier": multiplier, "offset": addend, "shift": shift}
    attrs = node.attrs | {"eps": max(round(min(eps, _MOST_EPS)), 1)}
    builder.add(node.name, node.op, [x], result, attrs, arrays, {"eps": node.attrs["eps"]})


def gain_and_offset(node: ResolvedNode) -> tuple[Any, Any]:
    _, gain, offset, *_ = *node.operands, None
    if isinstance(gain, str) or isinstance(offset, str):
        refuse("has a gain or an offset that depends on the input. Apply those after the norm")
    return gain, 0.0 if offset is None else offset


def _lower_by_variance(builder: Builder, node: ResolvedNode) -> None:
    state = gain_and_offset(node)
    eps = node.attrs["eps"] / (scale_of(builder.source(node.operands[0])) / 2**CENTRED_BITS) ** 2
    _add_norm(builder, node, eps, *state)


def _lower_normalize(builder: Builder, node: ResolvedNode) -> None:
    length = node.attrs["eps"] / (scale_of(builder.source(node.operands[0])) / 2**LENGTH_BITS)
    _add_norm(builder, node, length**2, 1.0, 0.0)


def _sums(context: Context, x: Tensor, axes: tuple[int, ...]) -> tuple[int, Array, Array]:
    """The number of values, their sum and the sum of their squares."""
    count = math.prod(x.shape[axis] for axis in axes)
    if not 0 < count <= min(FLOAT64_WHOLE // context.inputs[0]._max_offset ** 2, _MOST_COUNT):
        raise InvalidValue(f"{context.layer} cannot normalize {count} values at once. Use another input size.")
    first, second = (to_numpy(ops.sum(terms, axes, keepdims=True)).astype(np.int64) for terms in (x, x * x))
    return count, first, second


def _scaling(context: Context) -> Function:
    """A function of deviations, their variances and the result's shape, that gives the codes."""
    requantize = context.requantizer([_MOST_NORMAL], offset=context.arrays["offset"])

    def run(record: Record | None, deviations: Tensor, variances: Array, shape: tuple[int, ...]) -> Tensor:
        b, (multiplier, shift) = backend_of(deviations), reciprocal_root(variances)
        factor = context.device.constant(np.ldexp(multiplier, NORMAL_BITS - shift), "float64")
        normal = b.reshape(clipped(b.unary("round", deviations * factor), -_MOST_NORMAL, _MOST_NORMAL), shape)
        if record is not None:
            record["accumulator"] = normal.astype(np.int64)
        return requantize(normal)

    return run


def _moments(count: int, total: Array, squares: Array) -> tuple[Array, Array]:
    """The mean and the variance. The mean's whole part is taken out first, which keeps a small variance exact."""
    centre = nearest_quotient(total, count)
    fraction = nearest_quotient((total - count * centre) << CENTRED_BITS, count)
    whole, rest = np.divmod(squares - centre * (2 * total - count * centre), count)
    variance = (whole << 2 * CENTRED_BITS) + (rest << 2 * CENTRED_BITS) // count - fraction**2
    return (centre << CENTRED_BITS) + fraction, np.maximum(variance, 0)


def _by_variance_kernel(context: Context) -> Function:
    scale, groups, channels = _scaling(context), context.attrs.get("groups"), context.result.shape[-1] or 1

    def run(record: Record | None, x: Tensor) -> Tensor:
        shape = tuple(x.shape)
        check_input(shape, None, channels, context.layer)
        x = ops.reshape(wide(x), (shape[0], math.prod(shape[1:-1]), groups, channels // groups)) if groups else wide(x)
        count, total, squares = _sums(context, x, (1, 3) if groups else (x.ndim - 1,))
        mean, variance = _moments(count, total * (context.step.op != "rms_norm"), squares)
        deviations = x * 2.0**CENTRED_BITS - context.device.constant(mean, "float64")
        return scale(record, deviations, variance + context.attrs["eps"], shape)

    return run


def _normalize_kernel(context: Context) -> Function:
    scale = _scaling(context)

    def run(record: Record | None, x: Tensor) -> Tensor:
        squares = _sums(context, wide(x), context.attrs["axis"])[2] << 2 * LENGTH_BITS
        return scale(record, wide(x) * 2.0**LENGTH_BITS, np.maximum(squares, context.attrs["eps"]), tuple(x.shape))

    return run


_BY_VARIANCE = ("group_norm", "layer_norm", "rms_norm")
LOWERINGS: dict[str, Lowering] = dict.fromkeys(_BY_VARIANCE, _lower_by_variance) | {"normalize": _lower_normalize}
KERNELS: dict[str, Kernel] = dict.fromkeys(_BY_VARIANCE, _by_variance_kernel) | {"normalize": _normalize_kernel}
