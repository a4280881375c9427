"""Recognising a checkpoint's graph as the form that a model had before some of its nodes were merged or added."""

import dataclasses
from typing import Any

from ..ir.graph import Graph, needed_nodes
from ..ir.model import Model
from .merge_patterns import merge_patterns
from .placement import remove_quantizers

# The scope of the nodes that zero attention under a key mask that is all false. Release 0.1.0 did not write them.
UNSEEN = "unseen_keys"


def older_form(current: Graph, saved: Graph) -> Graph | None:
    """`current` with the nodes and quantizers of `saved`, or None unless only such changes tell them apart."""
    moved, count = current.moved_quantizers(), len(current.nodes)
    current = current if _without_zeroing(saved) is not saved else _without_zeroing(current)
    is_older = len(saved.nodes) > len(current.nodes) or len(current.nodes) < count
    kept = {moved.get(path, path): info for path, info in saved.quantizers.items() if moved.get(path, path)}
    if not is_older or kept != current.quantizers or _essence(saved) != _essence(current):
        return None
    # The example's sizes may have changed since the file was saved.
    shapes = {name: node.shape for node in current.nodes for name in (node.name, *node.former_names)}
    nodes = tuple(dataclasses.replace(node, shape=shapes.get(node.name, node.shape)) for node in saved.nodes)
    return dataclasses.replace(current, nodes=nodes, outputs=saved.outputs, quantizers=saved.quantizers)


def _without_zeroing(graph: Graph) -> Graph:
    added = [node for node in graph.nodes if node.module.rpartition(".")[2] == UNSEEN]
    if not added:
        return graph
    source: dict[Any, Any] = {node.name: node.inputs[1] for node in added if len(node.inputs) == 3}
    nodes = [dataclasses.replace(node, inputs=tuple(source.get(x, x) for x in node.inputs)) for node in graph.nodes]
    outputs, own = tuple(source.get(x, x) for x in graph.outputs), {f"{node.name}.output_quant" for node in added}
    quantizers = {path: info for path, info in graph.quantizers.items() if path not in own}
    return dataclasses.replace(graph, nodes=tuple(needed_nodes(nodes, outputs)), outputs=outputs, quantizers=quantizers)


def _essence(graph: Graph) -> tuple[Any, ...]:
    merged = merge_patterns(remove_quantizers(Model(graph, {}))).graph
    nodes = [dataclasses.replace(node, shape=(), former_names=()) for node in merged.nodes]
    carried = [node.rounding == "stored" for node in graph.inputs]
    return repr(nodes), merged.outputs, carried, graph.freeze_bn_delay
