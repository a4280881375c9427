"""The names by which users address a graph's nodes."""

from .graph import Graph, Node, numbered
from .operations import OPERATIONS


def join(path: str, name: str) -> str:
    return f"{path}.{name}" if path and name else path or name


def moves(node: Node) -> bool:
    """Whether the node's values all lie on its first input's grid."""
    return OPERATIONS[node.op].kind == "moves" and node.attrs.get("constant_values", 0) == 0


def passes_on(node: Node) -> bool:
    """Whether the node's values are those of its first input's only result."""
    return moves(node) and node.op != "item"


def scopes_of(path: str) -> list[str]:
    """A dotted path and those of its parents, outermost first."""
    parts = path.split(".") if path else []
    return [".".join(parts[: depth + 1]) for depth in range(len(parts))]


def names_of(graph: Graph) -> dict[str, list[str]]:
    """For each node: its own name, that of the node it repeats, its modules' paths, and its outputs' names."""
    found = {node.name: [node.name, node.repeats or node.name, *scopes_of(node.module)] for node in graph.nodes}
    nodes, users = graph.by_name(), graph.users()
    for index, name in enumerate(graph.outputs):
        while name in nodes:  # back to the node whose values these are
            found[name].append(numbered("output", index))
            source = str(nodes[name].inputs[0]) if passes_on(nodes[name]) else ""
            name = source if len(users[source]) == 1 else ""
    return found
