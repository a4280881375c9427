"""Recognising a checkpoint's graph as the form that a model had before some of its nodes were merged or added."""

import dataclasses
from typing import Any

from ..ir.graph import Graph
from ..ir.model import Model
from .float_graph import remove_quantizers
from .mask_factors import former_quantizers
from .merge_patterns import merge_patterns
from .unseen_keys import without_zeroing


def older_form(current: Graph, saved: Graph) -> Graph | None:
    """`current` with the nodes and quantizers of `saved`, or None unless only such changes tell them apart."""
    moved, count = former_quantizers(current), len(current.nodes)
    current = current if without_zeroing(saved) is not saved else without_zeroing(current)
    is_older = len(saved.nodes) > len(current.nodes) or len(current.nodes) < count
    is_older |= not moved.keys().isdisjoint(saved.quantizers.keys() - current.quantizers.keys())
    kept = {moved.get(path, path): info for path, info in saved.quantizers.items() if moved.get(path, path)}
    if not is_older or kept != current.quantizers or _essence(saved) != _essence(current):
        return None
    # The example's sizes may have changed since the file was saved.
    shapes = {name: node.shape for node in current.nodes for name in (node.name, *node.former_names)}
    nodes = tuple(dataclasses.replace(node, shape=shapes.get(node.name, node.shape)) for node in saved.nodes)
    return dataclasses.replace(
        current, nodes=nodes, outputs=saved.outputs, quantizers=saved.quantizers, revision=saved.revision
    )


def _essence(graph: Graph) -> tuple[Any, ...]:
    merged = merge_patterns(remove_quantizers(Model(graph, {}))).graph
    nodes = [dataclasses.replace(node, shape=(), former_names=()) for node in merged.nodes]
    carried = [node.rounding == "stored" for node in graph.inputs]
    return repr(nodes), merged.outputs, carried, graph.freeze_bn_delay
