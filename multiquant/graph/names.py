"""The names by which users address a graph's nodes."""

import re
from collections import Counter
from collections.abc import Container, Mapping

from ..ir.graph import COUNTER, Graph, Node, StateInfo, numbered
from ..ir.operations import OPERATIONS
from ..nn.reserved import RESERVED
from ..nn.state import join


class NewNames:
    """Gives each node and constant of one graph a name that no other, no variable and no other module has."""

    def __init__(self, state: Mapping[str, StateInfo], modules: Container[str]) -> None:
        self._taken = {*state, *(alias for info in state.values() for alias in info.aliases)}
        self._modules, self._uses = modules, Counter[str]()

    def for_input(self) -> str:
        self._uses["input"] += 1
        name = numbered("input", self._uses["input"] - 1)
        self._taken.add(name)
        return name

    def for_op(self, path: str, op: str) -> str:
        name = join(path, op)
        if name in self._modules:
            self._uses[name] = max(self._uses[name], 1)  # the plain name is that module's
        return self.for_layer(name)

    def for_layer(self, path: str) -> str:
        if re.fullmatch(r"input(_[0-9]+)?", path):
            path += "_module"  # the plain name is an input's
        while True:
            name = numbered(path, self._uses[path])
            self._uses[path] += 1
            if name not in self._taken and (name == path or name not in self._modules):
                self._taken.add(name)
                return name


def portable(path: str) -> str:
    """A part of a path that one of the frameworks keeps for itself gets an underscore."""
    return ".".join(part + "_" if part in RESERVED or part == COUNTER else part for part in path.split("."))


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
