"""The ONNX form of each graph operation."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ...backend_api import is_float
from ...ir.operations import OPERATIONS
from ...ir.resolved import ResolvedNode, Unsupported
from ...ops.layers import norm_factor
from ...ops.record import Scale
from ...quant.codes import Weights
from . import attention, layers, moves
from .operands import common_order, tensor
from .recurrent import add_recurrent
from .rounding import moved, pair, rounded
from .writer import TensorRef, Writer, channels_first, natural

_END = 2**63 - 1
Rule = Callable[[Writer, ResolvedNode], TensorRef]


def add_node(writer: Writer, node: ResolvedNode) -> None:
    """Add a node by its rule, which returns the float result. A rule for several results stores them all itself."""
    if writer.target is not None and node.op in writer.target.kept_in_float:
        node = _behind_barriers(writer, node)
    y = RULES[node.op](writer, node)
    writer.in_float8.update(name for name, x in zip(node.results, node.grids, strict=True) if x and x.scheme.element)
    writer.values[node.results[0]] = y if node.op in _ROUND_THEMSELVES else _finish(writer, node, y)


def _barrier(writer: Writer, x: TensorRef) -> TensorRef:
    """A leaky ReLU of slope 1, which changes nothing."""
    return TensorRef(writer.add("LeakyRelu", x.name, alpha=1.0), x.order, x.dtype)


def _behind_barriers(writer: Writer, node: ResolvedNode) -> ResolvedNode:
    copies = {name: writer.name("hidden") for name in node.sources if is_float(writer.values[name].dtype)}
    for name, copy in copies.items():
        writer.values[copy] = _barrier(writer, writer.values[name])
    return dataclasses.replace(
        node, operands=tuple(copies.get(x, x) if isinstance(x, str) else x for x in node.operands)
    )


def _finish(writer: Writer, node: ResolvedNode, y: TensorRef) -> TensorRef:
    """Add the ops that are fused into the node, and round its result."""
    grid, limits = node.grids[0], None
    if grid is not None and y.grid is grid and not node.only_moves and _has_kernel(writer, node):
        return y  # its rule has finished it
    for member in node.fused:
        if member.operation.clamp is None:
            y = _normalized(writer, y, member.operands, member.attrs["eps"])
        elif grid is not None and grid.is_static_per_tensor and not grid.is_binary:
            limits = node.limits(grid)
        else:
            ends = filter(math.isfinite, member.operation.clamp)
            y = dataclasses.replace(y, name=writer.add("Clip", y.name, *map(writer.constant, ends)))
    if writer.target is not None and writer.target.kept_in_float and any(isinstance(x, Weights) for x in node.operands):
        # OpenVINO moves a layer's scales on into the ops that read its float result, and gets some of those wrong.
        y = _barrier(writer, y) if grid is None or not writer.target.activations.takes(grid.scheme) else y
    if grid is None or y.grid is grid:
        return y
    sources = [writer.values[x].grid if isinstance(x, str) else None for x in node.operands]
    if node.only_moves and all(source is grid for source in sources) and not node.attrs.get("constant_values"):
        return dataclasses.replace(y, name=pair(writer, y.name, grid), grid=grid)
    if node.operation.has_bias:
        return rounded(writer, y, grid, limits, explicitly=not layers.runs_in_integers(writer, node))
    # These ops often produce exact ties, which ONNX Runtime's fused kernels would round differently.
    has_ties = node.op in ("sign", "round", "floor") or (grid.scheme.pow2 and node.op in ("add", "multiply"))
    if writer.target is not None and node.op in ("add", "multiply", "mean") and node.name in writer.steps:
        # Where the program does not follow the runtime's kernel, as at scales that overflow it, it must not be used.
        has_ties = not _has_kernel(writer, node) and (has_ties or len(node.sources) == len(node.operands))
    return rounded(
        writer, y, grid, limits, explicitly=has_ties or (node.only_moves and node.operation.scale is not Scale.JOIN)
    )


def _has_kernel(writer: Writer, node: ResolvedNode) -> bool:
    """Whether the target's program has the arithmetic of the runtime's integer kernel for this node."""
    return node.name in writer.steps and "rounding" in writer.steps[node.name].attrs


def _normalized(writer: Writer, x: TensorRef, state: tuple[Any, ...], eps: float) -> TensorRef:
    gamma, beta, mean, variance = state
    factor = norm_factor(gamma, variance, eps)
    scaled = writer.add("Mul", tensor(writer, x, x.order), tensor(writer, factor, x.order))
    return TensorRef(writer.add("Add", scaled, tensor(writer, beta - mean * factor, x.order)), x.order, "float32")


def _first(writer: Writer, node: ResolvedNode) -> TensorRef:
    return writer.values[node.sources[0]]


def _operands(writer: Writer, node: ResolvedNode, dtypes: list[str] | None = None) -> tuple[list[str], tuple[int, ...]]:
    operands = node.operands
    order = common_order(writer, operands, len(node.shape))
    pairs = zip(operands, dtypes or [node.dtype] * len(operands), strict=True)
    return ["" if x is None else tensor(writer, x, order, dtype) for x, dtype in pairs], order


def _elementwise(make: str | Callable[..., str]) -> Rule:
    def convert(writer: Writer, node: ResolvedNode) -> TensorRef:
        inputs, order = _operands(writer, node)
        return TensorRef(
            writer.add(make, *inputs) if isinstance(make, str) else make(writer, *inputs), order, node.dtype
        )

    return convert


def _clip(writer: Writer, x: str, low: str, high: str) -> str:
    x = writer.add("Max", x, low) if low else x
    return writer.add("Min", x, high) if high else writer.add("Identity", x)


def _log(writer: Writer, node: ResolvedNode) -> TensorRef:
    (x,), order = _operands(writer, node)
    if writer.target is not None and node.name in writer.steps:  # OpenVINO gives -inf the highest code
        x = writer.add("Max", x, writer.constant(np.finfo(np.float32).tiny))
    return TensorRef(writer.add("Log", x), order, node.dtype)


def _leaky_relu(writer: Writer, node: ResolvedNode) -> TensorRef:
    inputs, order = _operands(writer, node)
    return TensorRef(writer.add("LeakyRelu", *inputs, alpha=float(node.attrs["slope"])), order, node.dtype)


def _compare(writer: Writer, node: ResolvedNode) -> TensorRef:
    dtypes = [writer.values[x].dtype if isinstance(x, str) else np.asarray(x).dtype.name for x in node.operands]
    inputs, order = _operands(writer, node, ["float32" if any(map(is_float, dtypes)) else "int64"] * 2)
    relation = node.attrs["relation"]
    name = writer.add({"<": "Less", "<=": "LessOrEqual"}.get(relation, "Equal"), *inputs)
    return TensorRef(writer.add("Not", name) if relation == "!=" else name, order, "bool")


def _where(writer: Writer, node: ResolvedNode) -> TensorRef:
    dtype = "int64" if node.dtype == "bool" else node.dtype
    inputs, order = _operands(writer, node, ["bool", dtype, dtype])
    name = writer.add("Where", *inputs)
    return TensorRef(name if dtype == node.dtype else writer.cast(name, "bool"), order, node.dtype)


def _concat(writer: Writer, node: ResolvedNode) -> TensorRef:
    inputs, order = _operands(writer, node)
    axis = order.index(node.attrs["axis"] % len(order))
    return TensorRef(writer.add("Concat", *inputs, axis=axis), order, node.dtype)


def _transpose(writer: Writer, node: ResolvedNode) -> TensorRef:
    x = _first(writer, node)
    return dataclasses.replace(x, order=tuple(node.attrs["axes"].index(axis) for axis in x.order))


def _reshape(writer: Writer, node: ResolvedNode) -> TensorRef:
    shape = [0 if size is None else size for size in node.attrs.get("shape", (None, -1))]
    x = TensorRef(tensor(writer, node.sources[0], None, node.dtype), (), node.dtype)
    is_static, target = _first(writer, node).grid is not None, moves.shape_from(writer, x.name, shape)
    name = writer.add("Reshape", x.name, target) if is_static else moved(writer, x, "Reshape", target)
    return TensorRef(name, natural(len(shape)), node.dtype)


def _slice(writer: Writer, node: ResolvedNode) -> TensorRef:
    x, index = _first(writer, node), node.attrs["index"]
    items = [item for item in index if item is not None]
    cuts = [
        (item, item + 1 or _END, x.order.index(axis), 1)
        if isinstance(item, int)
        else (item[0] or 0, _END if item[1] is None else item[1], x.order.index(axis), item[2] or 1)
        for axis, item in enumerate(items)
        if item != (None, None, None)
    ]
    name, order = x.name, x.order
    if cuts:
        name = writer.add("Slice", name, *map(writer.integers, zip(*cuts, strict=True)))
    if dropped := [axis for axis, item in enumerate(items) if isinstance(item, int)]:
        name = writer.add("Squeeze", name, writer.integers([order.index(axis) for axis in dropped]))
        order = _without(order, dropped)
    if added := [axis for axis, item in enumerate(x for x in index if not isinstance(x, int)) if item is None]:
        name = writer.add("Unsqueeze", name, writer.integers(range(len(order), len(order) + len(added))))
        kept = [axis for axis in range(len(order) + len(added)) if axis not in added]
        order = (*(kept[axis] for axis in order), *added)
    return x if name == x.name else TensorRef(name, order, x.dtype)


def _without(order: tuple[int, ...], dropped: list[int]) -> tuple[int, ...]:
    return tuple(axis - sum(other < axis for other in dropped) for axis in order if axis not in dropped)


def _pad(writer: Writer, node: ResolvedNode) -> TensorRef:
    x, attrs = _first(writer, node), node.attrs
    widths = [attrs["pad_width"][axis][side] for side in (0, 1) for axis in x.order]
    has_bytes = x.grid is not None and x.grid.scheme.bits <= 8
    if writer.target is not None and has_bytes and node.grids == (x.grid,) and not attrs["constant_values"]:
        codes, scale, zero_point = writer.codes[x.name]  # the runtime would leave a Pad of floats in float
        name = writer.dequantized(writer.add("Pad", codes, writer.integers(widths), zero_point), scale, zero_point)
        return dataclasses.replace(x, name=name)
    name = writer.add("Pad", x.name, writer.integers(widths), writer.constant(attrs["constant_values"], x.dtype))
    return TensorRef(name, x.order, x.dtype)


def _roll(writer: Writer, node: ResolvedNode) -> TensorRef:
    x = _first(writer, node)
    axis = x.order.index(node.attrs["axis"])
    size = moves.size_of(writer, x.name, axis)
    places = moves.counted(writer, size)
    places = writer.add("Mod", writer.add("Sub", places, writer.integers(node.attrs["shift"])), size)
    return TensorRef(writer.add("Gather", x.name, places, axis=axis), x.order, x.dtype)


def _upsample(writer: Writer, node: ResolvedNode) -> TensorRef:
    x, factors = _first(writer, node), (1, *node.attrs["factor"], 1)
    scales = writer.constant([factors[axis] for axis in x.order])
    name = writer.add("Resize", tensor(writer, x, x.order), "", scales, mode="nearest")
    return TensorRef(name if x.dtype == "float32" else writer.cast(name, x.dtype), x.order, x.dtype)


def _resize(writer: Writer, node: ResolvedNode) -> TensorRef:
    # All four axes are spelled out, since ONNX Runtime's layout optimizer breaks a Resize that has `axes`.
    x, size = tensor(writer, node.operands[0], channels_first(4)), node.attrs["size"]
    if len(node.operands) > 1:
        like = writer.values[node.operands[1]]
        sizes = writer.add(
            "Gather", writer.add("Shape", like.name), writer.integers(list(map(like.order.index, (1, 2))))
        )
        target = ["", writer.add("Concat", writer.sizes_of(x, 0, 2), sizes, axis=0)]
    elif size is None:
        target = [writer.constant((1, 1, *node.attrs["factor"]))]
    else:
        target = ["", writer.add("Concat", writer.sizes_of(x, 0, 2), writer.integers(size), axis=0)]
    options = {"mode": "linear", "coordinate_transformation_mode": node.attrs["coordinates"]}
    if node.op == "resize_cubic":
        like_keras = node.attrs["like_keras"]
        options |= {"mode": "cubic", "cubic_coeff_a": -0.5 if like_keras else -0.75, "exclude_outside": int(like_keras)}
    name = writer.add("Resize", x, "", *target, **options)
    return TensorRef(name, channels_first(4), "float32")


def _zeros_like(writer: Writer, node: ResolvedNode) -> TensorRef:
    x = _first(writer, node)
    return TensorRef(writer.add("Expand", writer.constant(0, x.dtype), writer.add("Shape", x.name)), x.order, x.dtype)


def _reduce(writer: Writer, node: ResolvedNode) -> TensorRef:
    x, axes, keepdims = _first(writer, node), list(node.attrs["axis"]), node.attrs["keepdims"]
    if _has_kernel(writer, node):
        order = channels_first(len(x.order))
        y = _finish(writer, node, TensorRef(writer.add("GlobalAveragePool", tensor(writer, x, order)), order, x.dtype))
        return (
            y if keepdims else TensorRef(moved(writer, y, "Reshape", writer.integers([0, -1])), (0, 1), y.dtype, y.grid)
        )
    source, dtype = tensor(writer, x, x.order, node.dtype), node.dtype
    places, order = (
        writer.integers([x.order.index(axis) for axis in axes]),
        x.order if keepdims else _without(x.order, axes),
    )
    is_spatial = len(x.order) == 4 and x.order == channels_first(4) and sorted(axes) == [1, 2]
    if node.op == "mean" and is_spatial and keepdims:
        return TensorRef(writer.add("GlobalAveragePool", source), order, dtype)
    op = f"Reduce{node.op.capitalize()}"
    return TensorRef(writer.add(op, source, places, keepdims=int(keepdims), noop_with_empty_axes=1), order, dtype)


def _softmax(writer: Writer, node: ResolvedNode) -> TensorRef:
    x, op = _first(writer, node), "Softmax" if node.op == "softmax" else "LogSoftmax"
    name = writer.add(op, tensor(writer, x, x.order), axis=x.order.index(node.attrs["axis"]))
    if node.shape[node.attrs["axis"]] == 1:  # before 1.32, ONNX Runtime's fused kernel gives 0 for a single score
        name = writer.add("Min", name, writer.constant(np.float32(1)))
    return TensorRef(name, x.order, "float32")


def _cumsum(writer: Writer, node: ResolvedNode) -> TensorRef:
    x = _first(writer, node)
    axis = writer.integers(x.order.index(node.attrs["axis"]))
    return TensorRef(writer.add("CumSum", tensor(writer, x, x.order, node.dtype), axis), x.order, node.dtype)


def _argmax(writer: Writer, node: ResolvedNode) -> TensorRef:
    x, axis, keepdims = _first(writer, node), node.attrs["axis"], node.attrs["keepdims"]
    name = writer.add("ArgMax", tensor(writer, x, x.order), axis=x.order.index(axis), keepdims=int(keepdims))
    return TensorRef(name, x.order if keepdims else _without(x.order, [axis]), "int64")


def _divide(writer: Writer, node: ResolvedNode) -> TensorRef:
    (x, divisor), order = _operands(writer, node)
    grid = writer.values[node.operands[1]].grid if isinstance(node.operands[1], str) else None
    if grid is not None and node.name in writer.steps:  # 0 / 0 is then 0, as in the integer program
        divisor = writer.add("Add", divisor, writer.constant(grid.scale * 2.0**-40))
    return TensorRef(writer.add("Div", x, divisor), order, node.dtype)


def _normalize(writer: Writer, node: ResolvedNode) -> TensorRef:
    order = _first(writer, node).order
    x, axes = tensor(writer, node.sources[0], order), writer.integers([order.index(i) for i in node.attrs["axis"]])
    length = writer.add("Sqrt", writer.add("ReduceSum", writer.add("Mul", x, x), axes, noop_with_empty_axes=1))
    length = writer.add("Max", length, writer.constant(max(node.attrs["eps"], np.finfo(np.float32).tiny)))
    return TensorRef(writer.add("Div", x, length), order, "float32")


def _group_norm(writer: Writer, node: ResolvedNode) -> TensorRef:
    (source, gain, offset), groups, order = node.operands, node.attrs["groups"], channels_first(len(node.shape))
    x, state = tensor(writer, source, order), [writer.constant(np.full(groups, value)) for value in (1, 0)]
    rows = writer.add("Reshape", x, writer.integers([0, groups, -1]))
    rows = writer.add("InstanceNormalization", rows, *state, epsilon=float(node.attrs["eps"]))
    y = writer.add("Mul", writer.add("Reshape", rows, writer.add("Shape", x)), tensor(writer, gain, order))
    return TensorRef(y if offset is None else writer.add("Add", y, tensor(writer, offset, order)), order, "float32")


def _in_natural_order(op: str, **names: str) -> Rule:
    def convert(writer: Writer, node: ResolvedNode) -> TensorRef:
        inputs = [tensor(writer, x, None, node.dtype) for x in node.operands if x is not None]
        attributes = {theirs: node.attrs[ours] for theirs, ours in names.items()}
        return TensorRef(writer.add(op, *inputs, **attributes), natural(len(node.shape)), node.dtype)

    return convert


_SAME_NAME: tuple[str, ...] = ("relu", "gelu", "sigmoid", "tanh", "exp", "sqrt", "abs", "sign", "round", "floor", "add")
_SAME_NAME += ("sin", "cos", "erf")
_RENAMED = {
    "hardswish": "HardSwish",
    "subtract": "Sub",
    "prelu": "PRelu",
    "power": "Pow",
    "negative": "Neg",
    "maximum": "Max",
    "minimum": "Min",
    "logical_and": "And",
    "logical_or": "Or",
    "logical_not": "Not",
}
_QUANT_FUNCTIONS = (
    *("fake_quant", "fake_quant_min_max", "binary", "ternary"),
    *("dorefa_weight", "dorefa_activation", "stochastic_round"),
)
_USE_A_QUANTIZER = "of a computed value. Use an nn.Quantizer, or leave the rounding to the config"
_ROUND_THEMSELVES = ("linear", "lstm", "gru")
RULES: dict[str, Rule] = {
    **{name: Unsupported(f"is mq.quant.{name} {_USE_A_QUANTIZER}") for name in _QUANT_FUNCTIONS},
    **{name: _first for name, op in OPERATIONS.items() if op.is_identity},
    **{name: _elementwise(name.capitalize()) for name in _SAME_NAME},
    **{name: _elementwise(op) for name, op in _RENAMED.items()},
    "relu6": _elementwise(lambda writer, x: writer.add("Clip", x, writer.constant(0), writer.constant(6))),
    "silu": _elementwise(lambda writer, x: writer.add("Mul", x, writer.add("Sigmoid", x))),
    "straight_through": _elementwise(lambda writer, value, *surrogate: value),
    "multiply": lambda writer, node: _elementwise("And" if node.dtype == "bool" else "Mul")(writer, node),
    "clip": _elementwise(_clip),
    "leaky_relu": _leaky_relu,
    "log": _log,
    "compare": _compare,
    "where": _where,
    "concat": _concat,
    "transpose": _transpose,
    **dict.fromkeys(("reshape", "flatten"), _reshape),
    "slice": _slice,
    "pad": _pad,
    "roll": _roll,
    "upsample": _upsample,
    **dict.fromkeys(("resize", "resize_cubic"), _resize),
    "resize_nearest": moves.resize_nearest,
    **dict.fromkeys(("depth_to_space", "space_to_depth"), moves.blocks),
    "channel_shuffle": moves.channel_shuffle,
    "flip": moves.flip,
    **dict.fromkeys(("take", "take_along"), moves.take),
    "divide": _divide,
    "cumsum": _cumsum,
    "argmax": _argmax,
    "normalize": _normalize,
    "group_norm": _group_norm,
    **dict.fromkeys(("conv_transpose1d", "conv_transpose2d"), layers.conv_transpose),
    "zeros_like": _zeros_like,
    **dict.fromkeys(("sum", "mean", "min", "max"), _reduce),
    **dict.fromkeys(("softmax", "log_softmax"), _softmax),
    **{
        op: getattr(attention, op)
        for op in ("attention", "masked_softmax", "matmul", "rms_norm", "narrow", "positions", "reshape_along")
    },
    "layer_norm": _in_natural_order("LayerNormalization", epsilon="eps"),
    "batch_norm": lambda w, node: _normalized(w, _first(w, node), node.operands[1:], node.attrs["eps"]),
    **dict.fromkeys(("conv1d", "conv2d"), layers.conv),
    **dict.fromkeys(("max_pool2d", "avg_pool2d"), layers.pool),
    "embedding": layers.embedding,
    "linear": lambda writer, node: layers.linear(writer, node, functools.partial(_finish, writer, node)),
    **dict.fromkeys(("lstm", "gru"), add_recurrent),
}
