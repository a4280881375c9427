"""Taking away the quantizers that a config placed."""

import dataclasses

from ..ir.graph import COUNTER
from ..ir.model import Model
from ..ir.names import scopes_of
from .blocks import without_narrowing


def remove_quantizers(model: Model) -> Model:
    """The float graph, with only the quantizers that its author placed."""
    model = without_narrowing(model)
    graph = model.graph
    kept = {path: info for path, info in graph.quantizers.items() if info.user_placed}
    nodes = tuple(
        dataclasses.replace(
            node,
            fused=(),
            weight_quant=node.weight_quant if node.weight_quant in kept else None,
            output_quant=None,
            rounding=None,
            inner_quant={},
        )
        for node in graph.nodes
    )
    dropped = graph.quantizers.keys() - kept

    def stays(name: str) -> bool:
        return dropped.isdisjoint(scopes_of(name))

    frozen, held = tuple(filter(stays, graph.frozen)), tuple(filter(stays, graph.held))
    return Model(
        dataclasses.replace(
            graph,
            nodes=nodes,
            quantizers=kept,
            frozen=frozen,
            held=held,
            freeze_bn_delay=None,
            target=None,
            carried=None,
        ),
        {name: value for name, value in model.values.items() if name != COUNTER and stays(name)},
        {path: module for path, module in model.custom_quantizers.items() if path in kept},
    )
