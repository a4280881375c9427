"""The nodes that zero attention under a key mask that is all false. Release 0.1.0 did not write them."""

import dataclasses
from typing import Any

from ..ir.boundaries import Boundary, with_names
from ..ir.graph import Graph, Node, needed_nodes

# In a scope of their own, they leave the other nodes the names that released checkpoints have.
SCOPE = "unseen_keys"


def zeroes_unseen(node: Node) -> bool:
    """Whether this is the last of them, which picks between the result of attention and zero."""
    return node.module.rpartition(".")[2] == SCOPE and len(node.inputs) == 3


def without_zeroing(graph: Graph) -> Graph:
    source: dict[Any, Any] = {node.name: node.inputs[1] for node in graph.nodes if zeroes_unseen(node)}
    if not source:
        return graph
    nodes = [dataclasses.replace(node, inputs=tuple(source.get(x, x) for x in node.inputs)) for node in graph.nodes]
    outputs, own = tuple(source.get(x, x) for x in graph.outputs), {f"{name}.output_quant" for name in source}
    quantizers = {path: info for path, info in graph.quantizers.items() if path not in own}
    kept = tuple(needed_nodes(nodes, outputs))
    boundaries = _boundaries_among(graph, {node.name for node in kept}, source)
    return dataclasses.replace(graph, nodes=kept, outputs=outputs, quantizers=quantizers, boundaries=boundaries)


def _boundaries_among(graph: Graph, kept: set[str], source: dict[str, str]) -> tuple[Boundary, ...]:
    """The graph's boundaries in terms of the `kept` nodes. `source` has the values that replace removed ones."""
    before, last, activations = {}, "", graph.activations()
    for node in graph.nodes:
        if node.name not in kept:
            before[node.name] = last
        elif node.name in activations:
            last = node.name
    return with_names(graph.boundaries, before, lambda name: source.get(name) if name in before else name)
