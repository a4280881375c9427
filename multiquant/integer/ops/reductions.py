"""Sums, averages and softmax."""

import dataclasses
import functools
import math
from typing import Any

import numpy as np

from ... import ops
from ...backend_api import Array, Function, Tensor, is_float, to_numpy
from ...ir.resolved import ResolvedNode, refuse
from ...ops import layers
from ...ops.attending import with_blind_rows
from ...ops.resizing import interpolate, size_from
from ..arithmetic import FLOAT32_WHOLE, Product, wide
from ..builder import Builder, Lowering, scale_of
from ..context import Context, Kernel, Record, span_of
from ..multipliers import fixed_point
from ..program import Value
from ..roots import LOG_BITS, logarithm
from ..tables import SOFTMAX_ONE
from .masks import lower_whole_cumsum, mask_of

# The multiplier is the inverse of this step, and has to fit int32.
_FINEST_PROBABILITY = 2.0**-30
_MOST_LOG = 32 << LOG_BITS


def lower_average(builder: Builder, node: ResolvedNode) -> None:
    result, x = builder.result(node), builder.source(node.operands[0])
    # The number of values is known only at run time, so the multiplier leaves room for millions.
    ratio = scale_of(x) / scale_of(result)
    (multiplier,), _, shift = fixed_point([ratio], [x._max_offset], most_shift=36, bits=23, divides=True)
    builder.add(
        node.name, node.op, [x, *builder.others(node)], result, node.attrs, {"multiplier": multiplier, "shift": shift}
    )


def _lower_cumsum(builder: Builder, node: ResolvedNode) -> None:
    (lower_average if is_float(node.dtype) else lower_whole_cumsum)(builder, node)


def _reduction_kernel(context: Context, averages: bool) -> Function:
    requantize, reach = context.requantizer([0], divides=True), context.inputs[0]._max_offset

    def run(record: Record | None, x: Tensor) -> Tensor:
        count = math.prod(x.shape[axis] for axis in context.attrs["axis"])
        context.check_count(count, reach)
        sums = ops.sum(x if count * reach <= FLOAT32_WHOLE else wide(x), **context.attrs)
        if record is not None:
            record["accumulator"] = np.asarray(sums, np.int64)
        return requantize(sums, divisor=context.device.constant(count if averages else 1, "int64"))

    return run


def _cumsum_kernel(context: Context) -> Function:
    requantize, axis = context.requantizer([0], divides=True), context.attrs["axis"]

    def run(record: Record | None, x: Tensor) -> Tensor:
        context.check_count(x.shape[axis], context.inputs[0]._max_offset)
        sums = ops.cumsum(wide(x), axis)
        if record is not None:
            record["accumulator"] = sums.astype(np.int64)
        return requantize(sums)

    return run


def window_sums(context: Context) -> Function:
    """A function that gives the sum of each window of an average pool, and its number of values."""
    size, stride, padding = (context.attrs[key] for key in ("size", "stride", "padding"))

    def convolve(x: Tensor, ones: Tensor) -> Tensor:
        return layers.conv(
            x, ones, stride=stride, padding=padding, dilation=(1, 1), groups=ones.shape[-1], layer=context.layer
        )

    @functools.cache
    def product(channels: int) -> Product:
        ones = np.ones((*size, 1, channels), np.int32)
        return Product(context.device, convolve, ones, *span_of(context.inputs[0]), groups=0)

    def run(x: Tensor) -> tuple[Tensor, Any]:
        counts = math.prod(size)
        if padding == "same":
            counts = convolve(np.ones((1, *x.shape[1:3], 1), np.float32), np.ones((*size, 1, 1), np.float32))
        return product(x.shape[-1])(x), counts

    return run


def _avg_pool_kernel(context: Context) -> Function:
    sum_up, requantize = window_sums(context), context.requantizer([0], divides=True)

    def run(record: Record | None, x: Tensor) -> Tensor:
        sums, counts = sum_up(x)
        if record is not None:
            record["accumulator"] = sums.astype(np.int64)
        return requantize(sums, divisor=context.device.constant(counts, "int64"))

    return run


def _resize_kernel(context: Context) -> Function:
    size, factor, coordinates = (context.attrs[key] for key in ("size", "factor", "coordinates"))
    requantize = context.requantizer([0], divides=True)

    def run(record: Record | None, x: Tensor, like: Tensor = None) -> Tensor:
        sums, divisor = interpolate(wide(x), size_from(like, size), factor, coordinates, False)
        context.check_count(int(divisor), context.inputs[0]._max_offset)
        if record is not None:
            record["accumulator"] = sums.astype(np.int64)
        return requantize(sums, divisor=divisor)

    return run


def _lower_softmax(builder: Builder, node: ResolvedNode) -> None:
    result, x = builder.result(node), _scores(builder, node)
    if scale_of(result) < _FINEST_PROBABILITY:
        refuse(f"has probabilities in steps of {scale_of(result):.2g}, below 2^-30. Give them fewer bits")
    add_softmax(builder, node.name, x, result, node.attrs["axis"])


def _lower_masked_softmax(builder: Builder, node: ResolvedNode) -> None:
    mask = mask_of(builder, f"{node.name}:mask", node.operands[1])
    _lower_softmax(builder, node)
    step = builder.steps[-1]
    attrs = step.attrs | node.attrs | {"input_zero_points": (*step.attrs["input_zero_points"], 0)}
    builder.steps[-1] = dataclasses.replace(step, op=node.op, inputs=(*step.inputs, mask.name), attrs=attrs)


def _scores(builder: Builder, node: ResolvedNode) -> Value:
    if node.sources[0] not in builder.values:
        refuse("takes float scores, as masked ones are. Export to ONNX, which has float")
    return builder.source(node.operands[0])


def _powers(x: Value) -> Array:
    return np.rint(np.exp(-np.arange(x.qmax - x.qmin + 1) * scale_of(x)) * SOFTMAX_ONE).astype(np.int32)


def _lower_log_softmax(builder: Builder, node: ResolvedNode) -> None:
    result, x = builder.result(node), _scores(builder, node)
    factors = [-step / scale_of(result) for step in (scale_of(x), math.log(2) / 2**LOG_BITS)]
    multiplier, _, shift = fixed_point(factors, [x.qmax - x.qmin, _MOST_LOG], most_shift=48)
    arrays = {"table": _powers(x), "multiplier": multiplier, "shift": shift}
    builder.add(node.name, "log_softmax", [x], result, node.attrs, arrays)


def _log_softmax_kernel(context: Context) -> Function:
    lookup, axis = context.lookup("table", 0, 0, "float64"), context.attrs["axis"]
    requantize = context.requantizer([len(context.arrays["table"]), _MOST_LOG], list(context.arrays["multiplier"]))

    def run(record: Record | None, x: Tensor) -> Tensor:
        distances = ops.max(x, axis, keepdims=True) - x
        total = to_numpy(ops.sum(lookup(distances), axis, keepdims=True)).astype(np.int64)
        logs = logarithm(total) - logarithm(np.array(SOFTMAX_ONE))
        return requantize(distances, context.device.constant(logs, "float64"))

    return run


def add_softmax(builder: Builder, name: str, x: Value, result: Value, axis: int) -> Value:
    (multiplier,), _, shift = fixed_point([1 / scale_of(result)], [SOFTMAX_ONE], most_shift=16, divides=True)
    arrays = {"table": _powers(x), "multiplier": multiplier, "shift": shift}
    return builder.add(name, "softmax", [x], result, {"axis": axis}, arrays)


def _softmax_kernel(context: Context) -> Function:
    lookup, axis = context.lookup("table", 0, 0), context.attrs["axis"]
    requantize = context.requantizer([SOFTMAX_ONE], divides=True)
    unseen, lowest = context.attrs.get("unseen"), float(span_of(context.inputs[0])[0])

    def run(record: Record | None, x: Tensor, mask: Tensor = None) -> Tensor:
        if x.shape[axis] * SOFTMAX_ONE << int(context.arrays["shift"]) >= 2**62:
            context.check_count(x.shape[axis], 2**62)
        if mask is not None:
            x = ops.where(with_blind_rows(mask, x, axis, unseen == "unmasked"), x, lowest)
        powers = lookup(ops.max(x, axis, keepdims=True) - x)
        if mask is not None:
            powers = ops.where(with_blind_rows(mask, x, axis, unseen != "zeros"), powers, 0.0)
        if record is not None:
            record["accumulator"] = powers.astype(np.int32)
        return requantize(powers, divisor=ops.clip(ops.sum(wide(powers), axis, keepdims=True), 1.0))

    return run


LOWERINGS: dict[str, Lowering] = {
    **dict.fromkeys(("avg_pool2d", "resize", "mean", "sum"), lower_average),
    "cumsum": _lower_cumsum,
    "log_softmax": _lower_log_softmax,
    "softmax": _lower_softmax,
    "masked_softmax": _lower_masked_softmax,
}
KERNELS: dict[str, Kernel] = {
    "sum": functools.partial(_reduction_kernel, averages=False),
    "mean": functools.partial(_reduction_kernel, averages=True),
    "avg_pool2d": _avg_pool_kernel,
    "resize": _resize_kernel,
    **dict.fromkeys(("softmax", "masked_softmax"), _softmax_kernel),
    "log_softmax": _log_softmax_kernel,
    "cumsum": _cumsum_kernel,
}
