"""The nodes of a transformer's blocks that LiteRT computes in float. Dense layers there still multiply bytes."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from ...backend_api import is_float
from ...integer.program import Step
from ...ir.operations import OPERATIONS
from ...ir.resolved import ResolvedNode, refuse
from ...ops.layers import norm_factor
from ...quant.codes import Weights
from ..catalog import MOST_TFLITE_AXES, most_tflite_axes
from . import in_float, layers, masks, moves, native, operations, products, remarks
from .in_float import binary, reduced
from .writer import TensorRef, TensorType, Writer, broadcast

_HIDDEN = -1e30
# Takes (writer, node, the result's type), and gives the result.
Rule = Callable[[Writer, ResolvedNode, TensorType], TensorRef]


def add_node(writer: Writer, node: ResolvedNode) -> None:
    writer.scope, writer.node, name = node.name, node.name, node.results[0]
    if any(_find(writer, x) is None for x in node.sources):  # an earlier node has been refused
        return
    if len(node.shape) > most_tflite_axes(node.op):
        refuse(f"has more than {MOST_TFLITE_AXES} axes. Merge some by ops.reshape")
    rule = RULES.get(node.op) or refuse(f"is a {node.op} of floats, which is not written. Give it and its input 8 bits")
    y = rule(writer, node, _type(writer, name, node.dtype))
    for member in node.fused:
        low, high = member.operation.clamp or (None, None)
        y = _normalized(writer, y, member.operands, member.attrs) if low is None else _clipped(writer, y, low, high)
    value = writer.values.get(name)
    if value is not None and value.scale is not None:
        writer.remark(remarks.IN_FLOAT)
        y = operations.clamped(writer, writer.add("QUANTIZE", [y], operations.type_of(writer, value, node.name)), value)
    writer.tensors[name if value is None else value.name] = y


def _type(writer: Writer, name: str, dtype: str = "float32") -> TensorType:
    stored = "float32" if is_float(dtype) else "bool" if dtype == "bool" else "int32"
    return TensorType(tuple(trial[name] for trial in writer.sizes.trials), stored)


def _find(writer: Writer, name: str) -> TensorRef | None:
    return writer.tensors.get(writer.values[name].name if name in writer.values else name)


def _tensor(writer: Writer, operand: Any, dtype: str = "float32") -> TensorRef:
    x = _find(writer, operand) if isinstance(operand, str) else None
    if x is None:
        return writer.constant(operand, dtype)
    if x.type.scale is not None:
        if x.index not in writer.dequantized:
            writer.dequantized[x.index] = writer.add("DEQUANTIZE", [x], TensorType(x.type.trials, "float32"))
        x = writer.dequantized[x.index]
    return x if x.type.dtype == dtype else writer.add("CAST", [x], TensorType(x.type.trials, dtype))


def _clipped(writer: Writer, x: TensorRef, low: Any, high: Any) -> TensorRef:
    for op, end in (("Maximum", low), ("Minimum", high)):
        x = (
            x
            if end is None or (isinstance(end, float) and np.isinf(end))
            else binary(writer, op, x, _tensor(writer, end))
        )
    return x


def _normalized(writer: Writer, x: TensorRef, state: tuple[Any, ...], attrs: dict[str, Any]) -> TensorRef:
    gamma, beta, mean, variance = state
    factor = norm_factor(gamma, variance, attrs["eps"])
    return binary(writer, "Add", binary(writer, "Mul", x, factor), beta - mean * factor)


def _parameters(writer: Writer, node: ResolvedNode, keeps_codes: bool) -> tuple[Any, layers.Parameters]:
    """A layer's weights, and a function that adds them in the operator's layout, with the bias."""
    _, weights, bias = node.operands
    if isinstance(weights, str) or isinstance(bias, str):
        refuse("has weights that depend on the input. Export to ONNX")
    if not isinstance(weights, Weights):
        bias = np.zeros(weights.shape[-1]) if bias is None else bias
        return weights, lambda values, axis: [writer.constant(x, "float32") for x in (values, bias)]

    def add(codes: Any, axis: int) -> list[TensorRef]:
        scale = np.broadcast_to(weights.scale, codes.shape[axis])
        x = writer.constant(codes, "int8", scale, axis=axis)
        x = x if keeps_codes else writer.add("DEQUANTIZE", [x], TensorType(x.type.trials, "float32"), version=5)
        return [x, writer.constant(weights.float_bias, "float32")]

    return weights.centred, add


def _linear(writer: Writer, node: ResolvedNode, type_: TensorType) -> TensorRef:
    """With int8 weights and a float input, the runtime measures each row's range and multiplies bytes."""
    is_dynamic = node.operands[0] in writer.dynamic and isinstance(node.operands[1], Weights)
    weights, add = _parameters(writer, node, is_dynamic)
    inputs = [_tensor(writer, node.operands[0]), *add(weights.T, 0)]
    options = {"keepNumDims": len(type_.shape) != 2, "asymmetricQuantizeInputs": is_dynamic}
    return writer.add("FULLY_CONNECTED", inputs, type_, "FullyConnected", 12 if is_dynamic else 5, **options)


def _conv(writer: Writer, node: ResolvedNode, type_: TensorType) -> TensorRef:
    x = _tensor(writer, node.operands[0])
    return layers.convolution(writer, _step(node), x, type_, *_parameters(writer, node, False), 0)


def _embedding(writer: Writer, node: ResolvedNode, type_: TensorType) -> TensorRef:
    indices, weights = _tensor(writer, node.operands[0], "int32"), node.operands[1]
    if not isinstance(weights, Weights):
        return writer.add("GATHER", [_tensor(writer, weights), indices], type_, "Gather", 1)
    codes = dataclasses.replace(type_, dtype="int8", scale=1.0)
    rows = writer.add("GATHER", [writer.constant(weights.centred, "int8", 1.0), indices], codes, "Gather")
    return binary(writer, "Mul", writer.add("DEQUANTIZE", [rows], type_), weights.scale)


def _narrow(writer: Writer, node: ResolvedNode, type_: TensorType) -> TensorRef:
    x, gain, grid = _tensor(writer, node.operands[0]), node.operands[1], node.grids[0]
    if grid is not None and not grid.is_static_per_tensor:
        writer.dynamic.add(node.results[0])
    return x if (gain == 1).all() else binary(writer, "Mul", x, gain)


def _row_norm(writer: Writer, node: ResolvedNode, type_: TensorType) -> TensorRef:
    (x, gain, *offset), last = (
        (_tensor(writer, item) for item in node.operands if item is not None),
        (len(node.shape) - 1,),
    )
    x = binary(writer, "Sub", x, reduced(writer, "MEAN", x, last)) if node.op == "layer_norm" else x
    squares = binary(
        writer, "Add", reduced(writer, "MEAN", binary(writer, "Mul", x, x), last), max(node.attrs["eps"], in_float.TINY)
    )
    y = binary(writer, "Mul", binary(writer, "Mul", x, writer.add("RSQRT", [squares], squares.type)), gain)
    return functools.reduce(functools.partial(binary, writer, "Add"), offset, y)


def _softmax(writer: Writer, x: TensorRef, axis: int, op: str = "Softmax") -> TensorRef:
    order = list(range(len(x.type.shape)))
    order[axis], order[-1] = order[-1], order[axis]
    x = moves.transposed(writer, x, order)
    y = (
        writer.add("SOFTMAX", [x], x.type, op, 1, beta=1.0)
        if op == "Softmax"
        else writer.add("LOG_SOFTMAX", [x], x.type, op)
    )
    return moves.transposed(writer, y, order)


def _masked(writer: Writer, scores: TensorRef, mask: TensorRef, axis: int, unseen: str) -> TensorRef:
    """`mask` holds ones and zeros. Sums and products keep all of it on XNNPACK, which has no selection."""
    while len(mask.type.shape) < len(scores.type.shape):
        mask = moves.expanded(writer, mask, 0)
    sees = None if unseen == "even" else reduced(writer, "REDUCE_MAX", mask, (axis % len(mask.type.shape),))
    hidden = binary(writer, "Sub", mask, sees if unseen == "unmasked" else 1.0)
    weights = _softmax(writer, binary(writer, "Add", scores, binary(writer, "Mul", hidden, -_HIDDEN)), axis)
    return binary(writer, "Mul", weights, sees) if unseen == "zeros" else weights


def _matmul(writer: Writer, node: ResolvedNode, type_: TensorType) -> TensorRef:
    a, b = (_tensor(writer, x) for x in node.operands)
    return products.batch_matmul(writer, a, b, type_, False)


def _attention(writer: Writer, node: ResolvedNode, type_: TensorType) -> TensorRef:
    (q, k, v), attrs = (_tensor(writer, x) for x in node.operands[:3]), node.attrs
    mask, bias = (None if x is None else _tensor(writer, x) for x in node.operands[3:5])
    scores = _type(writer, f"{node.name}:scores")
    y = products.batch_matmul(writer, binary(writer, "Mul", q, attrs["scale"]), k, scores, True)
    y = y if bias is None else binary(writer, "Add", y, bias)
    if attrs["causal"]:
        rows, columns = moves.expanded(writer, products.counted(writer, q, -2), 1), products.counted(writer, k, -2)
        earlier = writer.add("LESS_EQUAL", [columns, rows], _type(writer, f"{node.name}:causal", "bool"))
        earlier = writer.add("CAST", [earlier], _type(writer, f"{node.name}:causal"))
        mask = earlier if mask is None else binary(writer, "Mul", mask, earlier)
    unseen = "even" if node.operands[3] is None else attrs["unseen"]
    weights = _softmax(writer, y, -1) if mask is None else _masked(writer, y, mask, -1, unseen)
    return products.batch_matmul(writer, weights, v, type_, False)


def _step(node: ResolvedNode) -> Step:
    return Step(node.name, node.op, (), node.results, node.attrs, {}, node.name, node.attrs)


def _as_step(rule: operations.Rule) -> Rule:
    """For a rule that does not mind whether it moves codes or floats."""

    def convert(writer: Writer, node: ResolvedNode, type_: TensorType) -> TensorRef:
        first, *others = node.operands
        is_whole = node.operation.picks_by_index or node.op == "reshape_along"
        inputs = [_tensor(writer, x, "int32" if is_whole else "float32") for x in others]
        x = _find(writer, first) if node.operation.counts_places else _tensor(writer, first)
        return rule(writer, _step(node), x, *inputs, type_=type_)

    return convert


def _of_floats(compute: Callable[..., TensorRef]) -> Rule:
    """For a function of (writer, node, *operands)."""
    return lambda writer, node, type_: compute(
        writer, node, *(x if x is None else _tensor(writer, x) for x in node.operands)
    )


def _unary(op: str) -> Rule:
    return _of_floats(lambda writer, node, x: writer.add(op, [x], x.type, version=1))


def _binary(op: str) -> Rule:
    return _of_floats(lambda writer, node, a, b: binary(writer, op, a, b))


def _compare(writer: Writer, node: ResolvedNode, type_: TensorType) -> TensorRef:
    return writer.add(masks.RELATIONS[node.attrs["relation"]], [_tensor(writer, x) for x in node.operands], type_)


def _where(writer: Writer, node: ResolvedNode, type_: TensorType) -> TensorRef:
    dtypes = ("bool", type_.dtype, type_.dtype)
    return writer.add("SELECT_V2", list(map(functools.partial(_tensor, writer), node.operands, dtypes)), type_)


def _leaky(writer: Writer, x: TensorRef, slopes: Any) -> TensorRef:
    below = binary(writer, "Mul", binary(writer, "Minimum", x, 0.0), slopes)
    return binary(writer, "Add", binary(writer, "Maximum", x, 0.0), below)


def _pad(writer: Writer, node: ResolvedNode, type_: TensorType) -> TensorRef:
    fill = writer.constant(node.attrs["constant_values"], "float32")
    return writer.add(
        "PADV2", [_tensor(writer, node.operands[0]), writer.constant(node.attrs["pad_width"]), fill], type_
    )


_UNARY = {name: name.upper() for name in ("relu", "relu6", "gelu", "tanh", "exp", "log", "sqrt", "abs", "sin", "cos")}
_UNARY |= {"sigmoid": "LOGISTIC", "hardswish": "HARD_SWISH", "negative": "NEG", "zeros_like": "ZEROS_LIKE"}
_UNARY |= {name: name.upper() for name in ("sign", "round", "floor")}
_BINARY = {
    "add": "Add",
    "subtract": "Sub",
    "multiply": "Mul",
    "divide": "Div",
    "maximum": "Maximum",
    "minimum": "Minimum",
}
_MOVES = (
    "reshape",
    "flatten",
    "transpose",
    "slice",
    "roll",
    "upsample",
    "flip",
    "channel_shuffle",
    "take",
    "take_along",
)
_MOVES += ("depth_to_space", "space_to_depth", "resize_nearest", "reshape_along", "positions", "argmax", "min", "max")  # type: ignore[assignment]
RULES: dict[str, Rule] = {
    **{name: lambda w, node, type_: _tensor(w, node.operands[0]) for name, op in OPERATIONS.items() if op.is_identity},
    **{name: _unary(op) for name, op in _UNARY.items()},
    **{name: _binary(op) for name, op in _BINARY.items()},
    **{name: _as_step(native.RULES[name]) for name in _MOVES},
    **dict.fromkeys(("mean", "sum"), _as_step(native.RULES["max"])),
    **{
        name: _of_floats(lambda w, node, x: in_float.COMPUTED[node.op](w, _step(node), x))
        for name in ("normalize", "cumsum")
    },
    "group_norm": lambda w, node, type_: in_float.COMPUTED[node.op](w, _step(node), _tensor(w, node.operands[0])),
    "power": _of_floats(lambda w, node, a, b: w.add("POW", [a, b], broadcast(a.type, b.type))),
    "silu": _of_floats(lambda w, node, x: binary(w, "Mul", x, w.add("LOGISTIC", [x], x.type, version=1))),
    "leaky_relu": _of_floats(lambda w, node, x: _leaky(w, x, node.attrs["slope"])),
    "prelu": _of_floats(lambda w, node, x, slopes: _leaky(w, x, slopes)),
    "clip": lambda w, node, type_: _clipped(w, _tensor(w, node.operands[0]), *node.operands[1:]),
    "batch_norm": lambda w, node, type_: _normalized(w, _tensor(w, node.operands[0]), node.operands[1:], node.attrs),
    "concat": _of_floats(lambda w, node, *parts: moves.joined(w, parts, node.attrs["axis"] % len(node.shape))),
    "softmax": _of_floats(lambda w, node, x: _softmax(w, x, node.attrs["axis"])),
    "log_softmax": _of_floats(lambda w, node, x: _softmax(w, x, node.attrs["axis"], "LogSoftmax")),
    "masked_softmax": _of_floats(
        lambda w, node, x, mask: _masked(w, x, mask, node.attrs["axis"], node.attrs["unseen"])
    ),
    "matmul": _matmul,
    **dict.fromkeys(("layer_norm", "rms_norm"), _row_norm),
    **dict.fromkeys(("conv1d", "conv2d"), _conv),
    "attention": _attention,
    "compare": _compare,
    "embedding": _embedding,
    "linear": _linear,
    "narrow": _narrow,
    "pad": _pad,
    "where": _where,
}
