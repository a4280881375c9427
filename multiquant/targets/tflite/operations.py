"""The TFLite form of each step of an integer program."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from ...backend_api import Array, Shape
from ...integer.arithmetic import host_device
from ...integer.arithmetics.tflite_limits import is_wide, stored_zero_point
from ...integer.context import Context
from ...integer.ops import KERNELS
from ...integer.program import Step, Value
from ...ir.resolved import Unsupported, refuse
from ..catalog import MOST_TFLITE_AXES, most_tflite_axes
from . import in_float, layers, masks, moves, picking, products
from .writer import TensorRef, TensorType, Writer

_ACTIVATIONS = schema.ActivationFunctionType
_NONE = _ACTIVATIONS.NONE
# The largest allowed ratio of an ADD's input scale to its output scale. Beyond 2^19, LiteRT aborts the process.
_MOST_ADD_RATIO = 2**18
# From about this ratio, XNNPACK leaves an ADD to LiteRT's own kernel, whose result wraps around. Its SUB saturates.
_MOST_XNNPACK_RATIO = 255
_PROBABILITIES = "uint8/fixed(0,0.99609375)"
# A file without a target has no form for these steps, so it is then written as for LiteRT.
ONLY_FOR_A_TARGET = ("lstm", "gru", "prelu", "attention", "masked_softmax", "matmul", "layer_norm", "rms_norm")

# Takes (writer, step, *inputs, type_=the result's type), and gives the result.
Rule = Callable[..., TensorRef]


def _offset(value: Value) -> int:
    """What is added to the codes of `value` in the file."""
    return stored_zero_point(value) - value.zero_point


def type_of(writer: Writer, value: Value, name: str, sources: Sequence[TensorRef] = ()) -> TensorType:
    if value.binary or (value.scale is not None and is_wide(value) and writer.target is None):
        what = "binary activations" if value.binary else "activations of more than 8 bits"
        other = "export to ONNX" if value.binary else "a target such as 'litert', or export to ONNX"
        refuse(f"has {what}. Use {writer.override_hint(name, 'activations', 'uint8')}, or {other}")
    if 0 in value.shape:
        refuse("has no values. Leave it out")
    if len(value.shape) > most_tflite_axes(writer.nodes[name].op if name in writer.nodes else ""):
        refuse(f"has more than {MOST_TFLITE_AXES} axes. Merge some by ops.reshape")
    like = value.name
    while like in writer.shaped_like:
        like = writer.shaped_like[like]
    # A requantization step inserted before a node has no shape in `sizes`, so it takes its input's.
    trials = tuple(trial.get(like) for trial in writer.sizes.trials)
    trials = trials if None not in trials else sources[0].type.trials if sources else ((),)
    return stored_type(value, trials)  # type: ignore[arg-type]


def stored_type(value: Value, trials: tuple[Shape, ...]) -> TensorType:
    if value.scale is None:
        return TensorType(trials, "bool" if value.dtype == "bool" else "int32")
    return TensorType(trials, "int16" if is_wide(value) else "int8", value.scale, stored_zero_point(value))


def clamped(writer: Writer, x: TensorRef, value: Value, known: tuple[int, int] | None = None) -> TensorRef:
    """Clamp `x` to the code range of `value`, where that is narrower than `known`, or else than its dtype."""
    type_, low, high = x.type, value.qmin + _offset(value), value.qmax + _offset(value)
    lowest, highest = known or type_.limits
    for op, end, is_needed in (("MAXIMUM", low, low > lowest), ("MINIMUM", high, high < highest)):
        if is_needed:
            limit = writer.constant(end, type_.dtype, type_.scale, type_.zero_point)
            x = writer.add(op, [x, limit], type_, "MaximumMinimum")
    return x


def add_step(writer: Writer, step: Step, type_: TensorType | None = None, *, rules: Mapping[str, Rule]) -> None:
    value, writer.scope, writer.node = writer.values[step.outputs[0]], step.name, step.node
    inputs = [writer.tensors[name] for name in step.inputs if name in writer.tensors]
    if len(inputs) == len(step.inputs):  # else an earlier node has been refused
        type_ = type_ or type_of(writer, value, step.node, inputs)
        writer.tensors[value.name] = rules[step.op](writer, step, *inputs, type_=type_)


def _fused_activation(writer: Writer, value: Value, type_: TensorType) -> tuple[int, tuple[int, int]]:
    """The activation that clamps most nearly to the code range of `value`, and the range that it leaves."""
    lowest, highest = type_.limits
    six = 6 / type_.scale
    is_clear = abs(six % 1 - 0.5) > 0.01  # kernels round the code of 6 in different ways
    if value.qmin != value.zero_point:
        return _NONE, (lowest, highest)
    if (
        writer.target is not None
        and is_clear
        and type_.zero_point + round(six) == value.qmax + _offset(value) < highest
    ):
        return _ACTIVATIONS.RELU6, (type_.zero_point, type_.zero_point + round(six))
    return _ACTIVATIONS.RELU if type_.zero_point > lowest else _NONE, (type_.zero_point, highest)


def requantizing(write: Rule, fuses_relu: bool = False) -> Rule:
    """Wrap the rule of an operator that can output any code, to clamp its result to the step's code range."""

    def rule(writer: Writer, step: Step, *inputs: TensorRef, type_: TensorType) -> TensorRef:
        value = writer.values[step.outputs[0]]
        activation, known = _fused_activation(writer, value, type_) if fuses_relu else (_NONE, None)
        y = write(writer, step, *inputs, type_=type_, activation=activation)
        return y if writer.in_float else clamped(writer, y, value, known)

    return rule


def _affine(writer: Writer, step: Step, *inputs: TensorRef, type_: TensorType, activation: int) -> TensorRef:
    if len(inputs) == 1:
        return layers.scaled(writer, step, inputs[0], type_, activation)
    ratio = max(x.type.scale for x in inputs) / type_.scale
    if ratio >= _MOST_ADD_RATIO:
        fix = writer.override_hint(step.name, "activations", "uint8/fixed(0,1)")
        refuse(f"has all but no range, as after seeing only zeros. Calibrate on other data, or use {fix}")
    op = "Sub" if step.arrays["multiplier"][1] < 0 else "Add"
    if op == "Add" and ratio >= _MOST_XNNPACK_RATIO:
        op, inputs = "Sub", (inputs[0], _negated(writer, inputs[1]))
    return writer.add(op.upper(), inputs, type_, op, fusedActivationFunction=activation)


def _negated(writer: Writer, x: TensorRef) -> TensorRef:
    zero = writer.constant(x.type.zero_point, "int8", x.type.scale, x.type.zero_point)
    return writer.add("SUB", [zero, x], dataclasses.replace(x.type, zero_point=-1 - x.type.zero_point), "Sub")


def _multiply(
    writer: Writer, step: Step, a: TensorRef, b: TensorRef, *, type_: TensorType, activation: int
) -> TensorRef:
    version = 3 if a.type.scale * b.type.scale >= type_.scale else 2
    return writer.add("MUL", [a, b], type_, "Mul", version, fusedActivationFunction=activation)


def _reduce(writer: Writer, step: Step, x: TensorRef, *, type_: TensorType, activation: int = _NONE) -> TensorRef:
    op = {"mean": "MEAN", "sum": "SUM", "min": "REDUCE_MIN", "max": "REDUCE_MAX"}[step.op]
    return writer.add(op, [x, writer.constant(step.attrs["axis"])], type_, "Reducer", keepDims=step.attrs["keepdims"])


def _softmax(writer: Writer, step: Step, x: TensorRef, *, type_: TensorType, activation: int) -> TensorRef:
    if (type_.scale, type_.zero_point) not in ((1 / 256, -128), (1 / 32768, 0)):
        fix = writer.override_hint(step.name, "activations", _PROBABILITIES)
        refuse(f"is a softmax whose scale is not 1/256. Use {fix}")
    axes, axis = list(range(len(type_.shape))), step.attrs["axis"]
    axes[axis], axes[-1] = axes[-1], axes[axis]
    is_last = axis == len(axes) - 1
    x = x if is_last else moves.transposed(writer, x, axes)
    y = writer.add("SOFTMAX", [x], dataclasses.replace(type_, trials=x.type.trials), "Softmax", beta=1.0)
    return y if is_last else moves.transposed(writer, y, axes)


def _gather(writer: Writer, codes: Array, indices: TensorRef, type_: TensorType) -> TensorRef:
    return writer.add(
        "GATHER", [writer.constant(codes, type_.dtype, type_.scale, type_.zero_point), indices], type_, "Gather"
    )


def _table(writer: Writer, step: Step, x: TensorRef, *, type_: TensorType) -> TensorRef:
    """A look-up table as a GATHER. TFLite has no table operator, and its single functions fix their output scale."""
    source, result = (writer.values[name] for name in (*step.inputs, *step.outputs))
    plain = TensorType(type_.trials, "int32")
    first = writer.constant(-source.qmin - _offset(source))
    indices = writer.add("ADD", [writer.add("CAST", [x], plain), first], plain, "Add", 1)
    return _gather(writer, step.arrays["table"].astype(np.int32) + _offset(result), indices, type_)


def _embedding(writer: Writer, step: Step, x: TensorRef, *, type_: TensorType) -> TensorRef:
    """An embedding as a GATHER, from a table that is already requantized to the output's scale."""
    kernel = KERNELS[step.op](Context(host_device(), step, writer.values))
    return _gather(writer, kernel(None, np.arange(len(step.arrays["weight"]))) + type_.zero_point, x, type_)


def _pad(writer: Writer, step: Step, x: TensorRef, *, type_: TensorType) -> TensorRef:
    fill = step.attrs["code"] - step.attrs["zero_point"] + type_.zero_point
    return moves.padded(writer, x, step.attrs["pad_width"], fill)


def _extreme(writer: Writer, step: Step, *inputs: TensorRef, type_: TensorType) -> TensorRef:
    return writer.add(step.op.upper(), inputs, type_, "MaximumMinimum")


def _concat(writer: Writer, step: Step, *inputs: TensorRef, type_: TensorType) -> TensorRef:
    return moves.joined(writer, inputs, step.attrs["axis"])


def _constant(writer: Writer, step: Step, *, type_: TensorType) -> TensorRef:
    codes = np.broadcast_to(np.asarray(step.arrays.get("codes", step.attrs.get("code")), np.int64), step.attrs["shape"])
    return writer.constant(codes + _offset(writer.values[step.outputs[0]]), type_.dtype, type_.scale, type_.zero_point)


def _clamp(writer: Writer, step: Step, x: TensorRef, *, type_: TensorType) -> TensorRef:
    if type_.scale is None:
        refuse("changes indices. Do that before the model")
    return clamped(writer, x, writer.values[step.outputs[0]])


RULES: dict[str, Rule] = {
    "linear": requantizing(layers.dense, fuses_relu=True),
    **dict.fromkeys(("conv1d", "conv2d"), requantizing(layers.conv, fuses_relu=True)),
    "affine": requantizing(_affine, fuses_relu=True),
    "multiply": requantizing(_multiply, fuses_relu=True),
    "avg_pool2d": requantizing(layers.pool),
    **dict.fromkeys(("mean", "sum"), requantizing(_reduce)),
    "resize": requantizing(moves.resize),
    "softmax": requantizing(_softmax),
    **dict.fromkeys(ONLY_FOR_A_TARGET, Unsupported("needs the operators of a target")),
    **{
        op: requantizing(getattr(in_float, op)) for op in ("group_norm", "normalize", "divide", "cumsum", "log_softmax")
    },
    **{op: getattr(masks, op) for op in ("compare", "where", "whole", "whole_product", "whole_cumsum")},
    **dict.fromkeys(("logical_and", "logical_or", "logical_not"), masks.logic),
    **{
        op: getattr(picking, op) for op in ("channel_shuffle", "flip", "take", "take_along", "resize_nearest", "argmax")
    },
    **dict.fromkeys(("depth_to_space", "space_to_depth"), picking.blocks),
    **{op: getattr(products, op) for op in ("positions", "reshape_along")},
    "constant": _constant,
    "table": _table,
    "embedding": _embedding,
    "clamp": _clamp,
    "pad": _pad,
    "concat": _concat,
    **dict.fromkeys(("maximum", "minimum"), _extreme),
    **dict.fromkeys(("min", "max"), _reduce),
    **dict.fromkeys(("reshape", "flatten"), moves.reshape),
    "transpose": lambda writer, step, x, type_: moves.transposed(writer, x, step.attrs["axes"]),
    "slice": lambda writer, step, x, type_: moves.sliced(writer, x, step.attrs["index"]),
    "roll": moves.roll,
    "upsample": moves.upsample,
    "max_pool2d": lambda writer, step, x, type_: layers.pool(writer, step, x, type_, _NONE),
}
