"""Turning more precise specs for some nodes into overrides that take effect."""

import glob
from collections.abc import Mapping

from ..ir.graph import Graph
from ..ir.names import scopes_of
from ..ops.record import Scale
from .branches import Branches

Overrides = dict[str, dict[str, str]]


def as_overrides(graph: Graph, specs: Mapping[str, Mapping[str, str]]) -> Overrides:
    """`specs` maps a node's name to a spec for each role."""
    found, branches = {name: dict(roles) for name, roles in specs.items()}, Branches(graph)
    for name, roles in specs.items():
        if "activations" in roles:  # or a concatenation would round the values coarsely again
            for later in branches.requantizers_after(name):
                found.setdefault(later, {}).setdefault("activations", roles["activations"])
    # A softmax inside a layer keeps its spec, which a runtime may require, and the layer's override would change.
    kept = {
        node.name: {"activations": str(graph.quantizers[node.output_quant].spec)}
        for node in graph.main_nodes
        if node.operation.scale is Scale.PROBABILITY and node.output_quant and node.name not in found
        if any("activations" in found.get(scope, ()) for scope in scopes_of(node.module))
    }
    return {glob.escape(name): roles for name, roles in (found | kept).items()}
