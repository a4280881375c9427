"""The nodes whose output quantizer passes the gradient of all values, clipped or not.

A straight-through estimator or a learned bound puts many values at the very ends of their range. A range that lags,
or a zero point that is rounded, leaves those just outside, and they would all lose their gradient.
"""

from collections.abc import Mapping

from ..ir.graph import Graph, Node
from ..passes.function_chains import placed_chains

_BOUNDING = ("clip", "maximum", "minimum", "where")


def unmasked(graph: Graph) -> set[str]:
    nodes, activations = graph.by_name(), graph.activations()
    learned = {name for name, info in graph.state.items() if not info.buffer}
    for node in graph.nodes:
        if node.name not in activations and learned.intersection(node.inputs):
            learned.add(node.name)
    found = {
        node.name
        for node in graph.nodes
        if node.operation.is_estimator
        or _is_written_out_estimator(node, nodes)
        or (node.op in _BOUNDING and learned.intersection(node.inputs))
    }
    if not found:
        return found
    names = {node.result: node.name for node in graph.main_nodes}
    chains = [[names[result] for result in chain.members] for chain in placed_chains(graph)]
    return found | graph.surrogates() | {chain[-1] for chain in chains if found.intersection(chain)}


def _is_written_out_estimator(node: Node, nodes: Mapping[str, Node]) -> bool:
    """As in x + stop_gradient(y - x): a sum with a term that takes away what another adds, but not its gradient."""
    terms = _terms(node.name, nodes) if node.op in ("add", "subtract") else []
    return any((name, -sign, True) in terms for name, sign, is_stopped in terms if not is_stopped)


def _terms(
    name: str, nodes: Mapping[str, Node], sign: int = 1, is_stopped: bool = False, depth: int = 4
) -> list[tuple[str, int, bool]]:
    """A value and the terms of which it is the sum, each with its sign, and whether its gradient is stopped."""
    found, node = [(name, sign, is_stopped)], nodes.get(name)
    if depth and node is not None and node.op in ("add", "subtract", "stop_gradient"):
        signs = (sign, -sign if node.op == "subtract" else sign)
        for operand, own in zip(node.inputs, signs, strict=False):
            if isinstance(operand, str):
                found += _terms(operand, nodes, own, is_stopped or node.op == "stop_gradient", depth - 1)
    return found
