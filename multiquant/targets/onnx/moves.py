"""Reshapes that follow the input's sizes, and the ops that pick values by their index."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...ir.resolved import ResolvedNode
from ...ops.blocks import rearrangement
from ...ops.resizing import nearest_places
from .operands import tensor
from .rounding import moved
from .writer import TensorRef, Writer, channels_first, natural


def size_of(writer: Writer, x: str, axis: int) -> str:
    return writer.add("Squeeze", writer.sizes_of(x, axis, axis + 1))


def counted(writer: Writer, count: str) -> str:
    return writer.add("Range", writer.integers(0), count, writer.integers(1))


def shape_from(writer: Writer, x: str, terms: Sequence[Any]) -> str:
    """A shape, of which each size is a number, or (axis, times, over) for a multiple or part of a size of `x`."""
    if not any(isinstance(term, tuple) for term in terms):
        return writer.integers(terms)
    axes, times, over = zip(*(term if isinstance(term, tuple) else (0, 0, 1) for term in terms), strict=True)
    sizes = writer.add(
        "Mul", writer.add("Gather", writer.add("Shape", x), writer.integers(axes)), writer.integers(times)
    )
    fixed = writer.integers([0 if isinstance(term, tuple) else term for term in terms])
    return writer.add("Add", writer.add("Div", sizes, writer.integers(over)), fixed)


def _source(writer: Writer, node: ResolvedNode, order: tuple[int, ...] | None = None) -> TensorRef:
    """The first operand, in `order`, or else as it is."""
    operand = node.operands[0]
    x = writer.values[operand] if isinstance(operand, str) else TensorRef("", natural(np.ndim(operand)), node.dtype)
    return TensorRef(tensor(writer, operand, order or x.order, x.dtype), order or x.order, x.dtype, x.grid)


def _then(writer: Writer, x: TensorRef, op: str, *operands: str, **attributes: Any) -> TensorRef:
    return TensorRef(moved(writer, x, op, *operands, **attributes), x.order, x.dtype, x.grid)


def _result(x: TensorRef, order: tuple[int, ...]) -> TensorRef:
    return TensorRef(x.name, order, x.dtype, x.grid)


def blocks(writer: Writer, node: ResolvedNode) -> TensorRef:
    block, order, shape = node.attrs["block"], node.attrs["order"], writer.shape(node.sources[0])
    spreads = node.op == "depth_to_space"
    if spreads and len(block) == 2 and block[0] == block[1] and node.dtype == "float32":
        return _then(writer, _source(writer, node, channels_first(4)), "DepthToSpace", blocksize=block[0], mode=order)
    x, last = _source(writer, node, natural(len(shape))), len(shape) - 1
    area, (down, across) = math.prod(block), (1, *block)[-2:]
    depth, axes = (
        (last, 1, area) if spreads else (last, 1, 1),
        rearrangement(node.op, (1,) * len(shape), block, order)[1],
    )
    if spreads:
        split = [-1, (last - 1, 1, 1), *([depth, down, across] if order == "CRD" else [down, across, depth])]
        result = [*((axis, size, 1) for axis, size in enumerate((1, *block))), depth]
    else:
        split = [-1, down, (last - 1, 1, across), across, depth]
        result = [*((axis, 1, size) for axis, size in enumerate((1, *block))), (last, area, 1)]
    y = _then(writer, _then(writer, x, "Reshape", shape_from(writer, x.name, split)), "Transpose", perm=axes)
    return _then(writer, y, "Reshape", shape_from(writer, x.name, result))


def _along(writer: Writer, x: TensorRef, places: str, axis: int) -> TensorRef:
    return _then(writer, x, "Gather", places, axis=x.order.index(axis))


def flip(writer: Writer, node: ResolvedNode) -> TensorRef:
    x, axis = _source(writer, node), node.attrs["axis"]
    ends = (-1, -(2**63), x.order.index(axis), -1)
    return _then(writer, x, "Slice", *(writer.integers([number]) for number in ends))


def channel_shuffle(writer: Writer, node: ResolvedNode) -> TensorRef:
    x, groups = _source(writer, node), node.attrs["groups"]
    axis = len(x.order) - 1
    places = writer.add(
        "Reshape", counted(writer, size_of(writer, x.name, x.order.index(axis))), writer.integers([groups, -1])
    )
    return _along(writer, x, writer.add("Reshape", writer.add("Transpose", places), writer.integers([-1])), axis)


def take(writer: Writer, node: ResolvedNode) -> TensorRef:
    indices, axis = tensor(writer, node.operands[1], dtype="int64"), node.attrs["axis"]
    x = _source(writer, node, natural(len(_source(writer, node).order)))
    if node.op == "take":
        return _result(_along(writer, x, indices, axis), natural(len(node.shape)))
    ones = writer.integers([1] * (axis + 1))
    spread = writer.add("Expand", indices, writer.add("Concat", ones, writer.sizes_of(x.name, axis + 1, 8), axis=0))
    return _then(writer, x, "GatherElements", spread, axis=axis)


def resize_nearest(writer: Writer, node: ResolvedNode) -> TensorRef:
    """Resize divides by the ratio, which picks other pixels at some sizes. So the file computes the places itself."""
    x, attrs, like = _source(writer, node), node.attrs, writer.values[node.sources[-1]]
    is_free = any(None in sizes[1:] for sizes in writer.sizes.inputs.values())
    for axis in (1, 2):
        if is_free:
            old, new = (size_of(writer, item.name, item.order.index(axis)) for item in (x, like))
            new = writer.add("Mul", new, writer.integers(attrs["factor"][axis - 1])) if attrs["factor"] else new
            new = writer.integers(attrs["size"][axis - 1]) if attrs["size"] else new
            places = _computed_places(writer, old, new, attrs["coordinates"])
        else:
            sizes = (writer.shape(name)[axis] for name in (node.sources[0], node.results[0]))
            places = writer.integers(nearest_places(next(sizes), next(sizes), attrs["coordinates"], np.zeros(0)))
        x = _along(writer, x, places, axis)
    return x


def _computed_places(writer: Writer, old: str, new: str, coordinates: str) -> str:
    add, one = writer.add, writer.constant(1)
    i, n, m = (writer.cast(name, "float32") for name in (counted(writer, new), old, new))
    if coordinates == "align_corners":
        position = add("Mul", i, add("Div", add("Sub", n, one), add("Max", add("Sub", m, one), one)))
        position = add("Add", writer.cast(position, "float64"), writer.constant(0.5, "float64"))
    else:
        position = add("Mul", add("Add", i, writer.constant(0.5 * (coordinates == "half_pixel"))), add("Div", n, m))
    return add("Min", writer.cast(position, "int64"), add("Sub", old, writer.integers(1)))
