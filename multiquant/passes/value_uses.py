"""What a graph's values are used for, where that changes how they are quantized."""

from collections import defaultdict
from collections.abc import Callable, Mapping

from ..backend_api.contract import Array
from ..ir.graph import Graph, Node
from ..ir.names import moves

# A constant this large, added before a softmax, is there to switch scores off.
_MASKING = 1000.0


class ValueUses:
    """Sets of node names.

    Attributes:
        edges: Values that come into the model, or leave it unchanged.
        final: Values that do nothing but leave it.
        indices: Values that only look up rows, and must stay whole whatever their dtype.
        requantized: Values that go only to quantizers which the model's author wrote.
        masked: Scores on their way to a softmax, with huge negative values that no grid could hold.
    """

    def __init__(self, graph: Graph, values: Mapping[str, Array]) -> None:
        self._graph, self._users = graph, graph.users()
        self.edges = self._edges()
        self.final = self._only_for(lambda user, name: user is None, moves)
        self.indices = self._only_for(
            lambda user, name: user is not None and user.op == "embedding" and user.inputs[0] == name, lambda user: True
        )
        self.requantized = self._only_for(lambda user, name: user is not None and user.op == "quantize", moves)
        self.requantized -= self._inputs_of_several_quantizers()
        self.masked = self._masked(values)

    def _only_for(self, is_goal: Callable[[Node | None, str], bool], passes: Callable[[Node], bool]) -> set[str]:
        """The values whose every use is a goal, directly or through nodes that pass them on."""
        found: set[str] = set()
        for node in reversed(self._graph.nodes):
            users = self._users[node.name]
            if users and all(
                is_goal(user, node.name) or (user and passes(user) and user.name in found) for user in users
            ):
                found.add(node.name)
        return found

    def _inputs_of_several_quantizers(self) -> set[str]:
        """An input arrives as one tensor of codes, so it needs a grid of its own to serve these."""
        reached: dict[str, set[str]] = defaultdict(set)
        for node in reversed(self._graph.nodes):
            paths = {node.attrs["quantizer"]} if node.op == "quantize" else reached[node.name] if moves(node) else set()
            if paths:
                reached[str(node.inputs[0])] |= paths
        return {node.name for node in self._graph.inputs if len(reached[node.name]) > 1}

    def _edges(self) -> set[str]:
        nodes, found = self._graph.by_name(), {node.name for node in self._graph.inputs}
        for name in self._graph.outputs:
            while name in nodes:
                found.add(name)
                name = str(nodes[name].inputs[0]) if moves(nodes[name]) or nodes[name].op == "avg_pool2d" else ""
        return found

    def _masked(self, values: Mapping[str, Array]) -> set[str]:
        scores = self._only_for(
            lambda user, name: user is not None and user.op in ("softmax", "log_softmax"),
            lambda user: moves(user) or user.op in ("add", "subtract", "where"),
        )

        def is_huge(operand: object) -> bool:
            if isinstance(operand, str):
                return operand in self._graph.state and bool((abs(values[operand]) >= _MASKING).any())
            return isinstance(operand, (int, float)) and abs(operand) >= _MASKING

        found: set[str] = set()
        for node in self._graph.nodes:
            masks = node.op in ("add", "subtract", "multiply", "where") and any(map(is_huge, node.inputs))
            if node.name in scores and (masks or found.intersection(node.inputs)):
                found.add(node.name)
        return found
