"""Tidying a graph that has just been traced."""

import dataclasses

from ..ir.graph import needed_nodes
from ..ir.model import Model


def simplify(model: Model) -> Model:
    """Drop the nodes that no output needs, and turn a quantizer node on a layer's weight into its `weight_quant`."""
    graph, nodes = model.graph, []
    by_name, activations = graph.by_name(), graph.activations()
    for node in graph.nodes:
        weight = by_name.get(str(node.inputs[1])) if node.operation.is_layer else None
        if weight is not None and weight.quantizer and weight.name not in activations:
            inputs = (node.inputs[0], weight.inputs[0], *node.inputs[2:])
            node = dataclasses.replace(node, inputs=inputs, weight_quant=weight.quantizer)
        nodes.append(node)
    return model.with_graph(nodes=tuple(needed_nodes(nodes, graph.outputs)))
