"""Attention, masked softmax, RMSNorm and positions. They run in float, between the quantizers of their operands."""

from typing import Any

import numpy as np

from ...ir.resolved import ResolvedNode
from . import moves
from .operands import tensor
from .rounding import moved
from .writer import TensorRef, Writer, natural

# Added to a score, it leaves nothing of that score.
_HIDDEN = -1e30


def _rank(writer: Writer, operand: Any) -> int:
    return len(writer.values[operand].order) if isinstance(operand, str) else np.ndim(operand)


def _weights(writer: Writer, scores: str, mask: str, axis: int, unseen: str) -> tuple[str, str | None]:
    """The softmax along an axis counted from the end. With it, for "zeros", 1 or 0 for whether each row sees a key."""
    add, zero = writer.add_once, writer.constant(0)
    sees = None if unseen == "even" else add("ReduceMax", writer.cast_once(mask, "float32"), writer.integers([axis]))
    if sees is not None and unseen == "unmasked":
        mask = add("Or", mask, add("Equal", sees, zero))
    hidden = writer.add("Add", scores, add("Where", mask, zero, writer.constant(_HIDDEN)))
    return writer.add("Softmax", hidden, axis=axis), sees if unseen == "zeros" else None


def _mask(writer: Writer, operand: Any, rank: int) -> str:
    mask, missing = tensor(writer, operand, dtype="bool"), rank - _rank(writer, operand)
    return writer.add_once("Unsqueeze", mask, writer.integers(range(missing))) if missing else mask


def masked_softmax(writer: Writer, node: ResolvedNode) -> TensorRef:
    (x, mask), rank = node.operands, len(node.shape)
    axis = node.attrs["axis"] % rank - rank
    y, sees = _weights(writer, tensor(writer, x), _mask(writer, mask, rank), axis, node.attrs["unseen"])
    return TensorRef(y if sees is None else writer.add("Mul", y, sees), natural(rank), "float32")


def _floats(writer: Writer, operand: Any, order: tuple[int, ...] | None = None) -> str:
    """A factor of a float product. ONNX Runtime would fuse two DequantizeLinears into a product of bytes."""
    name = tensor(writer, operand, order)
    return writer.add("Max", name, writer.constant(-np.inf)) if name in writer.codes else name


def attention(writer: Writer, node: ResolvedNode) -> TensorRef:
    (q, k, v, mask, bias, _), attrs, rank = node.operands, node.attrs, _rank(writer, node.operands[1])
    queries, keys = tensor(writer, q), _floats(writer, k, (*range(rank - 2), rank - 1, rank - 2))
    scores = writer.add("Mul", writer.add("MatMul", queries, keys), writer.constant(attrs["scale"]))
    scores = scores if bias is None else writer.add("Add", scores, tensor(writer, bias))
    seen = None if mask is None else _mask(writer, mask, 1 if _rank(writer, mask) == 0 else _rank(writer, mask))
    if attrs["causal"]:
        rows, columns = (
            moves.counted(writer, writer.add("Squeeze", writer.add("Shape", x, **ends)))
            for x, ends in ((queries, {"start": -2, "end": -1}), (keys, {"start": -1}))
        )
        earlier = writer.add("LessOrEqual", columns, writer.add("Unsqueeze", rows, writer.integers([1])))
        seen = earlier if seen is None else writer.add("And", seen, earlier)
    if seen is None:
        weights, sees = writer.add("Softmax", scores, axis=-1), None
    else:
        weights, sees = _weights(writer, scores, seen, -1, "even" if mask is None else attrs["unseen"])
    y = writer.add("MatMul", weights, tensor(writer, v))
    return TensorRef(y if sees is None else writer.add("Mul", y, sees), natural(len(node.shape)), "float32")


def matmul(writer: Writer, node: ResolvedNode) -> TensorRef:
    first, second = node.operands
    return TensorRef(
        writer.add("MatMul", tensor(writer, first), _floats(writer, second)), natural(len(node.shape)), node.dtype
    )


def rms_norm(writer: Writer, node: ResolvedNode) -> TensorRef:
    """In the form that ONNX Runtime and OpenVINO fuse."""
    add, (x, gain) = writer.add, (tensor(writer, operand) for operand in node.operands)
    squares = add("ReduceMean", add("Pow", x, writer.constant(2)), writer.integers([-1]))
    y = add("Div", x, add("Sqrt", add("Add", squares, writer.constant(node.attrs["eps"]))))
    return TensorRef(add("Mul", y, gain), natural(len(node.shape)), "float32")


def narrow(writer: Writer, node: ResolvedNode) -> TensorRef:
    source, gain = node.operands
    x = tensor(writer, source)
    return TensorRef(
        x if (gain == 1).all() else writer.add("Mul", x, writer.constant(gain)), natural(len(node.shape)), "float32"
    )


def positions(writer: Writer, node: ResolvedNode) -> TensorRef:
    like = writer.values[node.operands[0]]
    places = moves.counted(writer, moves.size_of(writer, like.name, like.order.index(node.attrs["axis"])))
    if node.attrs["pairs"]:
        shifted = writer.add("Add", places, writer.integers(node.attrs["most"] - 1))
        places = writer.add("Sub", shifted, writer.add("Unsqueeze", places, writer.integers([1])))
    return TensorRef(places, natural(len(node.shape)), "int64")


def reshape_along(writer: Writer, node: ResolvedNode) -> TensorRef:
    source, *counters = node.operands
    lengths = (writer.add("Shape", writer.values[name].name) for name in counters)
    sizes = [next(lengths) if size is None else writer.integers([size]) for size in node.attrs["shape"]]
    x = TensorRef(tensor(writer, source, None, node.dtype), (), node.dtype, writer.values[source].grid)
    name = moved(writer, x, "Reshape", writer.add("Concat", *sizes, axis=0))
    return TensorRef(name, natural(len(sizes)), node.dtype, x.grid)
