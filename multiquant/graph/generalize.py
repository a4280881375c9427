"""Merging traces of several input sizes into one graph that serves them all.

Nothing follows sizes through `forward`. It is simply traced again at another size, and whatever
differs must be something that a graph can leave open: the sizes of a reshape.
"""

import dataclasses
from collections.abc import Sequence

from ..dispatch import is_float
from ..ir.channels import channel_axes
from ..ir.graph import Graph, Node


class Mismatch(Exception):
    def __init__(self, node: Node | None) -> None:
        self.node = node


def larger_shapes(graph: Graph, odd: int) -> list[tuple[int, ...]]:
    """For one sample of each input: twice the image size or sequence length, plus `odd`."""
    shapes, channels = [], channel_axes(graph)
    for node in graph.inputs:
        kept = channels[node.name] if is_float(node.dtype) else None
        sizes = enumerate((size or 1 for size in node.shape[1:]), 1)
        shapes.append(tuple(size if axis == kept else 2 * size + odd for axis, size in sizes))
    return shapes


def merge(traces: Sequence[Graph]) -> Graph:
    """The first two traces differ in batch size, which gives the nodes' shapes their free axes."""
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
            if node.op != "reshape":
                raise Mismatch(node)
            attrs = {"shape": _open_shape(versions, [sizes[str(node.inputs[0])] for sizes in shapes])}
        shape = tuple(a if a == b else None for a, b in zip(node.shape, versions[1].shape, strict=True))
        nodes.append(dataclasses.replace(node, attrs=attrs, shape=shape))
    if len({(len(trace.nodes), trace.outputs, trace.packing) for trace in traces}) > 1:
        longest = max(traces, key=lambda trace: len(trace.nodes)).nodes
        raise Mismatch(longest[len(nodes)] if len(longest) > len(nodes) else None)
    return dataclasses.replace(traces[0], nodes=tuple(nodes))


def _open_shape(versions: Sequence[Node], sources: Sequence[tuple[int | None, ...]]) -> tuple[int | None, ...]:
    """For each axis: None to keep the input's size, a number, or -1 for what is left."""
    wanted = versions[0].attrs["shape"]
    sizes: list[int | None] = []
    for axis, found in enumerate(zip(*(node.shape for node in versions), strict=True)):
        kept = all(source[axis : axis + 1] == (size,) for source, size in zip(sources, found, strict=True))
        sizes.append(found[0] if len(set(found)) == 1 else None if kept else -1)
    if sizes.count(-1) > 1:
        raise Mismatch(versions[0])
    if -1 in wanted and -1 not in sizes:
        sizes[wanted.index(-1)] = -1
    return tuple(sizes)
