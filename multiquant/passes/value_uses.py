"""What a graph's values are used for, where that changes how they are quantized."""

from collections import defaultdict
from collections.abc import Callable

from ..ir.graph import Node, Operand
from ..ir.model import Model
from ..ops.record import Scale
from .exact_values import indices

# A constant this large, added before a softmax, is taken to be an attention mask.
_MASKING = 1000.0


class ValueUses:
    """Sets of node names, classified by how the graph uses each node's value.

    Attributes:
        edges: The model's inputs, and the values that become its outputs without a new scale.
        final: Values that are used only as outputs.
        indices: Embedding indices, which may also be compared. They must not be quantized, whatever their dtype.
        requantized: Values that go only to quantizers which the model's author placed.
        masked: Masked attention scores before a softmax, whose huge negative values no range could cover.
        mask_products: Those of the masked values that are a product with a huge constant.
    """

    def __init__(self, model: Model) -> None:
        self._model, self._graph, self._users = model, model.graph, model.graph.users()
        self.edges = self._edges()
        self.final = self._only_for(lambda user, name: user is None)
        self.indices = indices(self._graph)
        self.requantized = self._only_for(lambda user, name: user and user.quantizer)
        self.requantized -= self._inputs_of_several_quantizers()
        self.masked = self._masked()
        self.mask_products = {
            node.name
            for node in self._graph.nodes
            if node.name in self.masked and node.operation.mask == "makes" and any(map(self._is_huge, node.inputs))
        }

    def _only_for(
        self, is_goal: Callable[[Node | None, str], object], passes: Callable[[Node], bool] = lambda x: x.keeps_grid
    ) -> set[str]:
        """The values whose every use satisfies `is_goal`, directly or through nodes that satisfy `passes`."""
        found: set[str] = set()
        for node in reversed(self._graph.nodes):
            users = self._users[node.name]
            if users and all(
                is_goal(user, node.name) or (user and passes(user) and user.name in found) for user in users
            ):
                found.add(node.name)
        return found

    def _inputs_of_several_quantizers(self) -> set[str]:
        """Inputs that feed several user-placed quantizers. Each arrives as one integer tensor, with one scale."""
        reached: dict[str, set[str]] = defaultdict(set)
        for node in reversed(self._graph.nodes):
            if paths := {node.quantizer} if node.quantizer else reached[node.name] if node.keeps_grid else None:
                reached[str(node.inputs[0])] |= paths
        return {node.name for node in self._graph.inputs if len(reached[node.name]) > 1}

    def _edges(self) -> set[str]:
        nodes, found = self._graph.by_name(), {node.name for node in self._graph.inputs}
        for name in self._graph.outputs:
            while node := nodes.get(name):
                found.add(name)
                op = node.operation
                name = str(node.inputs[0]) if node.keeps_grid or op.scale is Scale.REROUND or op.ranks else ""
        return found

    def _is_huge(self, operand: Operand) -> bool:
        if isinstance(operand, str):
            return operand in self._graph.state and bool((abs(self._model.values[operand]) >= _MASKING).any())
        return operand is not None and abs(operand) >= _MASKING

    def _masked(self) -> set[str]:
        scores = self._only_for(
            lambda user, name: user and user.operation.mask == "ends",
            lambda user: user.keeps_grid or user.operation.mask == "carries",
        )
        found: set[str] = set()
        for node in self._graph.nodes:
            masks = node.operation.mask in ("makes", "carries") and any(map(self._is_huge, node.inputs))
            if node.name in scores and (masks or found.intersection(node.inputs)):
                found.add(node.name)
        return found
