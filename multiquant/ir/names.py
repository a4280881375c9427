"""The names by which users address a graph's nodes."""

from .graph import Graph, numbered


def join(path: str, name: str) -> str:
    return f"{path}.{name}" if path and name else path or name


def scopes_of(path: str) -> list[str]:
    """A dotted path and those of its parents, outermost first."""
    parts = path.split(".") if path else []
    return [".".join(parts[: depth + 1]) for depth in range(len(parts))]


def names_of(graph: Graph) -> dict[str, list[str]]:
    """For each node, every name that an override can select it by.

    These are the current and former names of the node and of the node that it repeats, the paths of the enclosing
    modules, and the names of the model outputs that it produces.
    """
    nodes, users, found = graph.by_name(), graph.users(), {}
    for node in graph.nodes:
        first = nodes.get(node.repeats or "", node)
        found[node.name] = [node.name, first.name, *node.former_names, *first.former_names, *scopes_of(node.module)]
        found[node.name] += filter(None, [node.keyword])
    for index, name in enumerate(graph.outputs):
        while name in nodes:  # walk back through nodes that only pass values on
            found[name].append(numbered("output", index))
            source = str(nodes[name].inputs[0]) if nodes[name].passes_on else ""
            name = source if len(users[source]) == 1 else ""
    return found


def place_of(path: str) -> str:
    """The name of the node or layer that has the quantizer at `path`, for messages."""
    owner, _, slot = path.rpartition(".")
    if slot == "input_quant":
        return f"the input of {owner!r}" if owner else "the input"
    return repr(owner if slot.endswith("_quant") and owner else path) if path else "the input"
