"""The steps for which TFLite has no integer operator. The file computes them in float, between two quantizers."""

import dataclasses
import functools
import math
from collections.abc import Callable

import numpy as np

from ...integer.program import Step
from ...ir.resolved import refuse
from . import moves, remarks
from .writer import TensorRef, TensorType, Writer, broadcast

TINY = float(np.finfo(np.float32).tiny)
# By step op, the part of its rule that is in float.
COMPUTED: dict[str, Callable[..., TensorRef]] = {}


def _between_quantizers(compute: Callable[..., TensorRef]) -> Callable[..., TensorRef]:
    COMPUTED[compute.__name__] = compute

    @functools.wraps(compute)
    def rule(writer: Writer, step: Step, *inputs: TensorRef, type_: TensorType, activation: int) -> TensorRef:
        if writer.in_float:
            return TensorRef(compute(writer, step, *(TensorRef(x.index, _float(x.type)) for x in inputs)).index, type_)
        writer.remark(remarks.IN_FLOAT)
        y = compute(writer, step, *(writer.add("DEQUANTIZE", [x], _float(x.type)) for x in inputs))
        return writer.add("QUANTIZE", [y], type_)

    return rule


def _float(type_: TensorType) -> TensorType:
    return TensorType(type_.trials, "float32")


def binary(writer: Writer, op: str, x: TensorRef, y: object) -> TensorRef:
    y = y if isinstance(y, TensorRef) else writer.constant(y, "float32")
    options = "MaximumMinimum" if op in ("Maximum", "Minimum") else op
    return writer.add(op.upper(), [x, y], broadcast(x.type, y.type), options, 1)


def reduced(writer: Writer, op: str, x: TensorRef, axes: tuple[int, ...]) -> TensorRef:
    type_ = x.type.reshaped(lambda shape: [1 if axis in axes else size for axis, size in enumerate(shape)])
    return writer.add(op, [x, writer.constant(axes)], type_, "Reducer", 1, keepDims=True)


@_between_quantizers
def group_norm(writer: Writer, step: Step, x: TensorRef) -> TensorRef:
    (_, gain, offset), groups = writer.nodes[step.node].operands, step.attrs["groups"]
    width = len(gain) // groups
    split = x.type.reshaped(lambda shape: (shape[0], math.prod(shape[1:-1]), groups, width))
    rows = moves.reshaped_by(writer, x, split, x, [(0, 1, 1), -1, groups, width])
    centred = binary(writer, "Sub", rows, reduced(writer, "MEAN", rows, (1, 3)))
    variance = reduced(writer, "MEAN", binary(writer, "Mul", centred, centred), (1, 3))
    inverse = writer.add("RSQRT", [binary(writer, "Add", variance, max(step._hints["eps"], TINY))], variance.type)
    y = binary(writer, "Mul", centred, binary(writer, "Mul", inverse, gain.reshape(groups, width)))
    return moves.reshaped_like(
        writer, y if offset is None else binary(writer, "Add", y, offset.reshape(groups, width)), x
    )


@_between_quantizers
def normalize(writer: Writer, step: Step, x: TensorRef) -> TensorRef:
    squares = reduced(writer, "SUM", binary(writer, "Mul", x, x), step.attrs["axis"])
    squares = binary(writer, "Maximum", squares, max(step._hints["eps"] ** 2, TINY))
    return binary(writer, "Mul", x, writer.add("RSQRT", [squares], squares.type))


@_between_quantizers
def divide(writer: Writer, step: Step, x: TensorRef, divisor: TensorRef) -> TensorRef:
    # So small a number changes only a divisor of 0, and the limits keep the quantizer from overflowing.
    value = writer.values[step.outputs[0]]
    y = binary(writer, "Div", x, binary(writer, "Add", divisor, (writer.values[step.inputs[1]].scale or 1) * 2.0**-40))
    reach = (value._max_offset + 1) * (value.scale or 1)
    return binary(writer, "Minimum", binary(writer, "Maximum", y, -reach), reach)


@_between_quantizers
def cumsum(writer: Writer, step: Step, x: TensorRef) -> TensorRef:
    return writer.add("CUMSUM", [x, writer.constant(step.attrs["axis"])], x.type, "Cumsum")


def _log_softmax(writer: Writer, step: Step, x: TensorRef, type_: TensorType) -> TensorRef:
    order = list(range(len(type_.shape)))
    order[step.attrs["axis"]], order[-1] = order[-1], order[step.attrs["axis"]]
    x = moves.transposed(writer, x, order)
    y = writer.add("LOG_SOFTMAX", [x], dataclasses.replace(type_, trials=x.type.trials), "LogSoftmax", 2)
    return moves.transposed(writer, y, order)


_float_log_softmax = _between_quantizers(lambda writer, step, x: _log_softmax(writer, step, x, x.type))


def log_softmax(writer: Writer, step: Step, x: TensorRef, *, type_: TensorType, activation: int) -> TensorRef:
    """The integer operator has a fixed range, which serves only a runtime without floats."""
    if writer.has_floats:
        return _float_log_softmax(writer, step, x, type_=type_, activation=activation)
    if (x.type.dtype, type_.dtype, type_.scale, type_.zero_point) != ("int8", "int8", 1 / 16, 127):
        fix = writer.override_hint(step.name, "activations", "uint8/fixed(-15.9375,0)")
        refuse(f"is a log_softmax whose input has over 8 bits, or whose scale is not 1/16. Use {fix}")
    if not 2.0**-25 < x.type.scale < 16:
        refuse(f"has scores in steps of {x.type.scale:.2g}, which the runtime cannot take. Scale them")
    return _log_softmax(writer, step, x, type_)
