"""The steps of a TFLite target's program. Each is one of the runtime's own operators."""

import dataclasses
import functools
import math
from typing import Any

import numpy as np

from ...backend_api import Array
from ...integer.program import Step
from ...ir.resolved import refuse
from . import layers, loops, moves, operations, products, remarks
from .operations import Rule, requantizing
from .writer import TensorRef, TensorType, Writer

_FUNCTIONS = {
    "sigmoid": "LOGISTIC",
    "hardswish": "HARD_SWISH",
    "leaky_relu": "LEAKY_RELU",
    "tanh": "TANH",
    "abs": "ABS",
}
_FLOAT_FUNCTIONS = _FUNCTIONS | {
    name: name.upper() for name in ("gelu", "exp", "log", "sqrt", "sign", "round", "floor", "sin", "cos")
}


def _parameters(writer: Writer, step: Step, x: TensorRef, packs: bool) -> layers.Parameters:
    scale, bias = step._hints["weight_scale"], step.arrays["bias"].ravel()
    scale = scale if np.ptp(scale) else scale[:1]

    def add(codes: Array, axis: int) -> list[TensorRef]:
        weights = writer.constant(codes, "int4" if packs else "int8", scale, axis=axis if scale.size > 1 else 0)
        return [weights, writer.constant(bias, bias.dtype.name, scale * np.float32(x.type.scale))]

    return add


def _packs(writer: Writer, step: Step, x: TensorRef) -> bool:
    codes, scheme, node = (
        step.arrays["weight"],
        step._hints["scheme"],
        writer.graph_nodes[writer.nodes[step.node].graph_name],
    )
    packed = writer.target.packs if writer.target else frozenset()
    packs = x.type.dtype == "int8" and writer.storage.is_packed(node, codes.shape, scheme)
    if packs and step.op == "linear":
        has_one_scale = not np.ptp(step._hints["weight_scale"])  # a folded BatchNorm may give it several
        packs = (has_one_scale or ("linear", "channel") in packed) and layers.fits_int4_kernels(
            codes, step.arrays["bias"]
        )
    if not packs and scheme.bits <= 4 and packed:
        needs_one_scale = (
            step.op == "linear" and scheme.granularity == "channel" and ("linear", "channel") not in packed
        )
        writer.remark(remarks.UNPACKED_BY_CHANNEL if needs_one_scale else remarks.UNPACKED)
    return packs


def _dense(writer: Writer, step: Step, x: TensorRef, type_: TensorType, activation: int) -> TensorRef:
    parameters = _parameters(writer, step, x, _packs(writer, step, x))
    type_ = type_.reshaped(lambda shape: (*shape[:-1], step.arrays["weight"].shape[-1]))  # for a layer inside a norm
    return layers.fully_connected(writer, x, type_, parameters(step.arrays["weight"].T, 0), activation)


def _conv(writer: Writer, step: Step, x: TensorRef, type_: TensorType, activation: int) -> TensorRef:
    parameters = _parameters(writer, step, x, _packs(writer, step, x))
    return layers.convolution(writer, step, x, type_, step.arrays["weight"], parameters, activation)


def _scale(writer: Writer, step: Step, x: TensorRef, type_: TensorType, activation: int) -> TensorRef:
    codes, arrays = step.arrays["weight"], {"bias": step.arrays["bias"]}
    tail = type_.shape[len(type_.shape) - max(codes.ndim, 1) :]
    if None in tail:
        refuse("has a constant along an axis of free size. Fix that size in shapes=")
    codes, scale, arrays["bias"] = (
        np.broadcast_to(np.reshape(a, codes.shape), tail).ravel()
        for a in (codes, step._hints["weight_scale"], arrays["bias"])
    )
    spread = Step(step.name, step.op, (), (), {}, arrays, step.node, {"weight_scale": scale})
    return layers.by_channel(writer, x, type_, codes, _parameters(writer, spread, x, packs=False), activation)


def _prelu(writer: Writer, step: Step, x: TensorRef, type_: TensorType, activation: int) -> TensorRef:
    codes, zero_point = step.arrays["weight"], int(step.arrays["weight_zero_point"])
    codes = np.atleast_1d(codes.reshape(np.trim_zeros(np.array(codes.shape, int) - 1, "f") + 1))
    return writer.add("PRELU", [x, writer.constant(codes, "int8", step._hints["weight_scale"], zero_point)], type_)


def _loop(writer: Writer, step: Step, x: TensorRef, *state: TensorRef, type_: TensorType) -> TensorRef:
    rules = FLOAT_RULES if writer.in_float else RULES
    return loops.loop(
        writer, step, x, *state, type_=type_, add_step=functools.partial(operations.add_step, rules=rules)
    )


def _add(writer: Writer, step: Step, *inputs: TensorRef, type_: TensorType, activation: int) -> TensorRef:
    op = "Sub" if step.attrs["sign"] < 0 else "Add"
    return writer.add(op.upper(), inputs, type_, op, fusedActivationFunction=activation, potScaleInt16=False)


def _convert(writer: Writer, step: Step, x: TensorRef, type_: TensorType, activation: int) -> TensorRef:
    if x.type.scale is None:  # whole numbers
        if writer.in_float:
            return writer.add("CAST", [x], type_)
        x = moves.reshaped_like(writer, TensorRef(x.index, dataclasses.replace(x.type, scale=1.0)), x)
    return TensorRef(x.index, type_) if writer.in_float else writer.add("QUANTIZE", [x], type_)


def _operator(writer: Writer, op: str, x: TensorRef, type_: TensorType, attrs: dict[str, Any]) -> TensorRef:
    if op == "LEAKY_RELU":
        return writer.add(op, [x], type_, "LeakyRelu", alpha=attrs["slope"])
    return writer.add(op, [x], type_)


@requantizing
def _function(writer: Writer, step: Step, x: TensorRef, type_: TensorType, activation: int) -> TensorRef:
    return _operator(writer, _FUNCTIONS[step._hints["function"]], x, type_, step._hints)


def _table(writer: Writer, step: Step, x: TensorRef, *, type_: TensorType) -> TensorRef:
    return (_function if "function" in step._hints else operations.RULES["table"])(writer, step, x, type_=type_)


def _float_function(writer: Writer, step: Step, x: TensorRef, *, type_: TensorType) -> TensorRef:
    node = writer.nodes[step.node]
    if "function" not in step._hints and writer.values.get(node.sources[0]) is None:
        refuse("ends a chain of functions, which has no float operator")
    op = _FLOAT_FUNCTIONS.get(step._hints.get("function", node.op)) or refuse("has no float operator")
    return _operator(writer, op, x, type_, node.attrs)


def _avg_pool(writer: Writer, step: Step, x: TensorRef, *, type_: TensorType) -> TensorRef:
    (height, width), padding = step.attrs["size"], step.attrs["padding"]
    if not isinstance(padding, str) and np.any(padding):  # these zeros count, and those of SAME do not
        x = moves.padded(writer, x, ((0, 0), *padding, (0, 0)), x.type.zero_point)
        step = dataclasses.replace(step, attrs=step.attrs | {"padding": "valid"})
    x, options = layers.windows(writer, x, step, (height, width), x.type.zero_point)
    return writer.add("AVERAGE_POOL_2D", [x], type_, "Pool2D", filterHeight=height, filterWidth=width, **options)


def _clamp(writer: Writer, step: Step, x: TensorRef, *, type_: TensorType) -> TensorRef:
    value = writer.values[step.outputs[0]]
    if type_.scale is None or value.qmin != value.zero_point or type_.zero_point == type_.limits[0]:
        return operations.RULES["clamp"](writer, step, x, type_=type_)
    return operations.clamped(writer, writer.add("RELU", [x], type_), value, (type_.zero_point, type_.limits[1]))


def _cut(writer: Writer, x: TensorRef, axis: int, cut: tuple[int | None, ...]) -> TensorRef:
    """Slice one axis of a tensor of fixed shape, as the middle one of three if it has too many."""
    shape, whole = x.type.trials[0], (None, None, None)
    if len(shape) <= ((writer.target and writer.target.most_sliced_axes) or len(shape)):
        return moves.sliced(writer, x, (*[whole] * axis, cut))
    rows = moves.sliced(writer, moves.reshaped(writer, x, (math.prod(shape[:axis]), shape[axis], -1)), (whole, cut))
    return moves.reshaped(writer, rows, (*shape[:axis], -1, *shape[axis + 1 :]))


def _slice(writer: Writer, step: Step, x: TensorRef, *, type_: TensorType) -> TensorRef:
    if writer.target is None or not writer.target.has_fixed_sizes:
        return moves.sliced(writer, x, step.attrs["index"])
    items = [item for item in step.attrs["index"] if item is not None]
    cuts = [(item, item + 1 or None, 1) if isinstance(item, int) else item for item in items]
    if len(x.type.shape) <= (writer.target.most_sliced_axes or len(x.type.shape)):
        x = moves.sliced(writer, x, cuts)
    else:
        for axis, cut in enumerate(cuts):
            x = x if cut == (None, None, None) else _cut(writer, x, axis, cut)
    return x if x.type.shape == type_.shape else moves.reshaped(writer, x, type_.shape)


def _roll(writer: Writer, step: Step, x: TensorRef, *, type_: TensorType) -> TensorRef:
    if writer.target is None or not writer.target.has_fixed_sizes:
        return moves.roll(writer, step, x, type_)
    axis = step.attrs["axis"]
    if not (split := -step.attrs["shift"] % type_.trials[0][axis]):
        return x
    return moves.joined(writer, [_cut(writer, x, axis, cut) for cut in ((split, None, 1), (0, split, 1))], axis)


RULES: dict[str, Rule] = {
    **{op: rule for op, rule in operations.RULES.items() if op != "affine"},
    "linear": requantizing(_dense, fuses_relu=True),
    **dict.fromkeys(("conv1d", "conv2d"), requantizing(_conv, fuses_relu=True)),
    "scale": requantizing(_scale, fuses_relu=True),
    "add": requantizing(_add, fuses_relu=True),
    "convert": requantizing(_convert),
    "prelu": requantizing(_prelu),
    **{op: requantizing(getattr(products, op)) for op in ("matmul", "squares")},
    "loop": _loop,
    "table": _table,
    "avg_pool2d": _avg_pool,
    "clamp": _clamp,
    "slice": _slice,
    "roll": _roll,
}
FLOAT_RULES: dict[str, Rule] = RULES | {"table": _float_function}
