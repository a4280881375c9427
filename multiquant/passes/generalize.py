"""Merging traces of several input sizes into one graph that serves them all.

Sizes are not tracked through `forward`. The model is traced again at another size, and the traces may
differ only in attrs that their op can generalize, such as the sizes of a reshape.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from .._base import Error, InvalidValue
from ..backend_api import Array, Shape, is_float
from ..ir.channels import channel_axes
from ..ir.graph import Graph, Node
from ..ir.shapes import placeholder, result_like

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
    cause = None
    for resizes in (odd, even):
        free = None
        for resize in resizes:
            if (shapes := resized_inputs(graph, resize)) == [node.shape[1:] for node in graph.inputs]:
                return graph
            try:
                free = merge_in(shapes)
            except CannotTake:
                pass  # a model may need even sizes; its graph then fails just as clearly on odd ones
            except (Mismatch, Error) as problem:
                # It may still be right at multiples of its stride, as a U-Net is that pads its skip connections.
                free, cause = None, cause or getattr(problem, "node", None)
                break
        if free is not None:
            return _at_another_aspect(graph, free, resizes, merge_in)
    return fixed(graph, cause)


def fixed(graph: Graph, cause: Node | None) -> Graph:
    """The graph for the example's sizes alone. Without a known cause, it is the first node to fail on larger ones."""
    cause = cause or first_failing(graph, resized_inputs(graph, lambda size: 2 * size))
    return dataclasses.replace(graph, fixed_size=True, fixed_by=(cause.module or cause.name) if cause else "")


def first_failing(graph: Graph, shapes: Sequence[Shape]) -> Node | None:
    """The first node that refuses its operands, for inputs with these per-sample shapes."""
    values = {name: placeholder(info.shape, info.dtype) for name, info in graph.state.items()}
    values |= {
        node.name: placeholder((2, *shape), node.dtype) for node, shape in zip(graph.inputs, shapes, strict=True)
    }
    for node in graph.nodes[len(shapes) :]:
        try:
            with np.errstate(all="ignore"):
                operands = [values[x] if isinstance(x, str) else x for x in node.inputs]
                values[node.name] = result_like(node.op, operands, node.attrs)
        except (Error, IndexError, ValueError):
            return node
    return None


def _at_another_aspect(
    graph: Graph, free: Graph, resizes: Sequence[Resize], merge_in: Callable[[list[Shape]], Graph]
) -> Graph:
    """A square example has only been traced at square sizes, where its height and width cannot be told apart."""
    if not any(node.operation.follows_aspect(node.attrs, node.shape) for node in free.nodes):
        return free
    try:
        for stretched in (-1, -2):
            shapes, others = (
                [list(shape) for shape in resized_inputs(graph, resizes[0])],
                resized_inputs(graph, resizes[-1]),
            )
            for shape, other, channels in zip(shapes, others, channel_axes(graph).values(), strict=True):
                for axis in [axis for axis in range(len(shape)) if axis + 1 != channels][stretched:][:1]:
                    shape[axis] = other[axis] if len(resizes) > 1 else resizes[0](shape[axis])
            free = merge_in(list(map(tuple, shapes)))
    except CannotTake:
        pass  # the model takes only this aspect ratio, and its graph then fails just as clearly on others
    except (Mismatch, Error) as problem:
        return fixed(graph, getattr(problem, "node", None))
    return free


def _power_above(size: int) -> int:
    return 2 ** (size + 1).bit_length()


def resized_inputs(graph: Graph, resize: Resize) -> list[Shape]:
    """The inputs' per-sample shapes, with another size on every axis but that of the channels."""
    shapes, channels = [], channel_axes(graph)
    for node in graph.inputs:
        kept = channels[node.name] if is_float(node.dtype) and not _is_signal(graph, node) else None
        sizes = enumerate((size or 1 for size in node.shape[1:]), 1)
        shapes.append(tuple(size if axis == kept else resize(size) for axis, size in sizes))
    return shapes


def _is_signal(graph: Graph, node: Node) -> bool:
    """Whether an input of shape (batch, n) gets an axis of one channel for a convolution, as raw audio does."""
    users, pending = graph.users() if len(node.shape) == 2 else {}, [node]
    for value in pending:
        for user in filter(None, users.get(value.name, ())):
            if "stride" in user.attrs and value.shape[1:] == (node.shape[1], 1):
                return True
            pending += [user] if user.passes_on and node.shape[1] in user.shape else []
    return False


def check_constants(graph: Graph, first: Mapping[str, Array], other: Mapping[str, Array]) -> None:
    for name, value in first.items():
        if not np.array_equal(value, other[name], equal_nan=True):
            raise Mismatch(next((node for node in graph.nodes if name in node.inputs), None))


def merge(traces: Sequence[Graph]) -> Graph:
    """Merge traces into one graph. The first two differ in batch size, which shows the axes that follow the batch."""
    shapes = [{name: info.shape for name, info in g.state.items()} | {n.name: n.shape for n in g.nodes} for g in traces]
    nodes: list[Node] = []
    for versions in zip(*(trace.nodes for trace in traces), strict=False):
        node = versions[0]
        if len({(item.name, item.op, repr(item.inputs), len(item.shape)) for item in versions}) > 1:
            raise Mismatch(node)
        operands = [name for name in node.inputs if name in traces[0].state]
        if any(sizes[name] != shapes[0][name] for sizes in shapes for name in operands):
            raise Mismatch(node)
        if any(repr(item.attrs) != repr(node.attrs) for item in versions):
            node = _general(versions, shapes, nodes)
        shape = tuple(a if a == b else None for a, b in zip(node.shape, versions[1].shape, strict=True))
        nodes.append(dataclasses.replace(node, shape=shape))
    if len({(len(trace.nodes), trace.outputs, trace.packing) for trace in traces}) > 1:
        longest = max(traces, key=lambda trace: len(trace.nodes)).nodes
        raise Mismatch(longest[len(nodes)] if len(longest) > len(nodes) else None)
    return dataclasses.replace(traces[0], nodes=tuple(nodes))


def _general(versions: Sequence[Node], shapes: Sequence[Mapping[str, Shape]], earlier: Sequence[Node]) -> Node:
    """One node for all the versions. `shapes` has those of each trace's values."""
    node, op, results = versions[0], versions[0].operation, [item.shape for item in versions]
    inputs = [sizes.get(str(node.inputs[0]), ()) for sizes in shapes]
    if attrs := op.generalize and op.generalize([item.attrs for item in versions], inputs, results):
        return dataclasses.replace(node, attrs=dict(attrs))
    # A parameter does not follow, since it could then not be computed beforehand. It has no batch axis.
    follows = op.following and results[0][:1] != results[1][:1]
    settings = {repr(item.attrs | dict(op.following)) for item in versions if follows}
    for other in reversed(earlier) if len(settings) == 1 else ():
        found = [sizes[other.name] for sizes in shapes]
        is_image = is_float(other.dtype) and len(other.shape) == 4 and not other.operation.results
        if is_image and [x[1:3] for x in found] == [y[1:3] for y in results]:
            return dataclasses.replace(node, inputs=(*node.inputs, other.name), attrs=node.attrs | dict(op.following))
    raise Mismatch(node)
