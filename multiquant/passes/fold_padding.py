"""Moving zero padding into the convolution that reads it, which saves a runtime a copy of the tensor."""

import dataclasses
from collections import Counter

import numpy as np

from ..ir.resolved import ResolvedGraph, ResolvedNode


def fold_padding(resolved: ResolvedGraph) -> ResolvedGraph:
    reads = Counter([*resolved.graph.outputs, *(name for node in resolved.nodes for name in node.sources)])
    makers = {node.results[0]: node for node in resolved.nodes}
    nodes: dict[str, ResolvedNode] = {}
    for node in resolved.nodes:
        pad = makers.get(node.sources[0]) if _takes_padding(node) else None
        if pad is not None and reads[pad.results[0]] == 1 and _only_adds_zeros(pad, makers):
            own = 0 if node.attrs["padding"] == "valid" else node.attrs["padding"]
            padding = tuple(map(tuple, np.add(pad.attrs["pad_width"][1:-1], own).tolist()))
            operands = (pad.operands[0], *node.operands[1:])
            node = dataclasses.replace(node, operands=operands, attrs=node.attrs | {"padding": padding})
            del nodes[pad.name]
        nodes[node.name] = node
    return ResolvedGraph(resolved.graph, tuple(nodes.values()))


def _takes_padding(node: ResolvedNode) -> bool:
    is_convolution = node.operation.is_layer and "padding" in node.attrs and not node.operation.is_transposed
    return is_convolution and node.attrs["padding"] != "same" and isinstance(node.operands[0], str)


def _only_adds_zeros(pad: ResolvedNode, makers: dict[str, ResolvedNode]) -> bool:
    """Whether a node pads only the spatial axes with zeros, and keeps its input's grid."""
    if "pad_width" not in pad.attrs or pad.attrs["constant_values"] != 0 or pad.sources[0] not in makers:
        return False
    widths, grid = pad.attrs["pad_width"], pad.grids[0]
    keeps_grid = grid is None or (grid is makers[pad.sources[0]].grids[0] and not grid.is_binary)
    return keeps_grid and not np.any([widths[0], widths[-1]])
