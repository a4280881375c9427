"""Merging traces of several input sizes into one graph that serves them all.

Sizes are not tracked through `forward`. The model is traced again at another size, and the traces may
differ only in attrs that their op can generalize, such as the sizes of a reshape.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from .._base import Error, InvalidValue
from ..backend_api import Array, Shape, is_float
from ..ir.channels import channel_axes
from ..ir.graph import Graph, Node

Resize = Callable[[int], int]


class Mismatch(Exception):
    def __init__(self, node: Node | None) -> None:
        self.node = node


class CannotTake(InvalidValue):
    """The model itself fails on an input."""


def with_free_sizes(graph: Graph, merge_in: Callable[[list[Shape]], Graph]) -> Graph:
    """Generalize a graph to any image size or sequence length, or set `fixed_size` if larger inputs change it.

    Args:
        merge_in: Takes a per-sample shape for each input, traces at those shapes, and merges all traces so far.
    """
    # 2^k - 1 stays odd when halved rounding down, and 2^k + 1 when halved rounding up.
    odd: list[Resize] = [lambda size: _power_above(size) - 1, lambda size: _power_above(size) + 1]
    even: list[Resize] = [lambda size: 2 * size]
    free = None
    for resizes in (odd, even):
        for resize in resizes:
            if (shapes := _resized(graph, resize)) == [node.shape[1:] for node in graph.inputs]:
                return graph
            try:
                free = merge_in(shapes)
            except CannotTake:
                pass  # a model may need even sizes; its graph then fails just as clearly on odd ones
            except (Mismatch, Error):
                return dataclasses.replace(graph, fixed_size=True)
        if free is not None:
            return _at_another_aspect(graph, free, resizes[0], merge_in)
    return dataclasses.replace(graph, fixed_size=True)


def _at_another_aspect(graph: Graph, free: Graph, resize: Resize, merge_in: Callable[[list[Shape]], Graph]) -> Graph:
    """A square example has only been traced at square sizes, where its height and width cannot be told apart."""
    if not any(node.operation.follows_aspect(node.attrs) for node in free.nodes):
        return free
    try:
        for stretched in (-1, -2):
            shapes = [list(shape) for shape in _resized(graph, resize)]
            for shape, channels in zip(shapes, channel_axes(graph).values(), strict=True):
                for axis in [axis for axis in range(len(shape)) if axis + 1 != channels][stretched:][:1]:
                    shape[axis] = resize(shape[axis])
            free = merge_in(list(map(tuple, shapes)))
    except CannotTake:
        pass  # the model takes only this aspect ratio, and its graph then fails just as clearly on others
    except (Mismatch, Error):
        return dataclasses.replace(graph, fixed_size=True)
    return free


def _power_above(size: int) -> int:
    return 2 ** (size + 1).bit_length()


def _resized(graph: Graph, resize: Resize) -> list[Shape]:
    shapes, channels = [], channel_axes(graph)
    for node in graph.inputs:
        kept = channels[node.name] if is_float(node.dtype) else None
        sizes = enumerate((size or 1 for size in node.shape[1:]), 1)
        shapes.append(tuple(size if axis == kept else resize(size) for axis, size in sizes))
    return shapes


def check_constants(graph: Graph, first: Mapping[str, Array], other: Mapping[str, Array]) -> None:
    for name, value in first.items():
        if not np.array_equal(value, other[name], equal_nan=True):
            raise Mismatch(next((node for node in graph.nodes if name in node.inputs), None))


def merge(traces: Sequence[Graph]) -> Graph:
    """Merge traces into one graph. The first two differ in batch size, which shows the axes that follow the batch."""
    shapes = [{name: info.shape for name, info in g.state.items()} | {n.name: n.shape for n in g.nodes} for g in traces]
    nodes = []
    for versions in zip(*(trace.nodes for trace in traces), strict=False):
        node = versions[0]
        if len({(item.name, item.op, repr(item.inputs), len(item.shape)) for item in versions}) > 1:
            raise Mismatch(node)
        operands = [name for name in node.inputs if name in traces[0].state]
        if any(sizes[name] != shapes[0][name] for sizes in shapes for name in operands):
            raise Mismatch(node)
        attrs = node.attrs
        if any(repr(item.attrs) != repr(attrs) for item in versions):
            attrs = _general_attrs(versions, [sizes.get(str(node.inputs[0]), ()) for sizes in shapes])
        shape = tuple(a if a == b else None for a, b in zip(node.shape, versions[1].shape, strict=True))
        nodes.append(dataclasses.replace(node, attrs=attrs, shape=shape))
    if len({(len(trace.nodes), trace.outputs, trace.packing) for trace in traces}) > 1:
        longest = max(traces, key=lambda trace: len(trace.nodes)).nodes
        raise Mismatch(longest[len(nodes)] if len(longest) > len(nodes) else None)
    return dataclasses.replace(traces[0], nodes=tuple(nodes))


def _general_attrs(versions: Sequence[Node], inputs: Sequence[Shape]) -> dict[str, Any]:
    generalize = versions[0].operation.generalize
    attrs = generalize and generalize([node.attrs for node in versions], inputs, [node.shape for node in versions])
    if attrs is None:
        raise Mismatch(versions[0])
    return dict(attrs)
