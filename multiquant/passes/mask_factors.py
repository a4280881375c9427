"""The values that a huge constant turns into an attention mask, as `1 - mask` in `scores + (1 - mask) * -1e4`.

They get no quantizer, since data without padding would give it a range of only zero. Release 0.1.0 gave them one.
"""

from collections.abc import Container

from ..ir.graph import Graph
from .exact_values import compared_indices
from .function_chains import placed_chains


def mask_factors(graph: Graph, products: Container[str]) -> set[str]:
    """The arithmetic on inputs that leads to `products`, which are multiplications by a huge constant."""
    users, from_layers = graph.users(), set[str]()
    for node in graph.nodes:
        if node.operation.is_layer or from_layers.intersection(node.inputs):
            from_layers.add(node.name)
    readers, found = set[str](), set[str]()
    for node in reversed(graph.nodes):
        leads = [user is not None and user.name in readers for user in users[node.name]]
        is_arithmetic = node.keeps_grid or node.operation.mask in ("makes", "carries")
        if node.name in from_layers:
            continue
        if any(leads) and (all(leads) if node.is_input else is_arithmetic):
            found.add(node.name)
            readers.add(node.name)
        elif node.name in products and not any(user and user.operation.mask == "ends" for user in users[node.name]):
            readers.add(node.name)
    return found


def former_quantizers(graph: Graph) -> dict[str, str | None]:
    """For each quantizer that an earlier release placed and this graph lacks: its path now, or None if it is gone."""
    bare = {node.name: node for node in graph.nodes if node.output_quant is None}
    products = {name for name, node in bare.items() if node.operation.mask == "makes"}
    is_masked = graph.quantizers and any(node.operation.mask == "ends" for node in graph.nodes)
    factors = mask_factors(graph, products) & bare.keys() if is_masked else ()
    indices = compared_indices(graph) & bare.keys() if graph.quantizers else ()
    names = {node.result: node.name for node in graph.main_nodes}
    inside = [names[result] for chain in placed_chains(graph) for result in chain.members if names[result] in bare]
    gone = dict.fromkeys(f"{name}.output_quant" for name in (*factors, *indices, *inside))
    return {old: None if new in gone else new for old, new in graph.moved_quantizers().items()} | gone
