"""Finding the pairs of layers between which a channel can be scaled without changing what the model computes."""

import dataclasses
import math
from collections.abc import Iterator

from ..ir.graph import Graph, Node
from ..ops.record import PER_SAMPLE, Scale
from ..quant.scheme import Scheme


@dataclasses.dataclass(frozen=True)
class LayerPair:
    """Two layers, of which the second is the only reader of the first.

    Attributes:
        gains: The variables that scale the outputs of `first`.
        scaled: The names of `first` and of the nodes between the two.
        between: The scheme of the values between them, or None if those are float.
    """

    first: Node
    second: Node
    gains: tuple[str, ...]
    scaled: tuple[str, ...]
    between: Scheme | None


@dataclasses.dataclass(frozen=True)
class SharedInput:
    """Dense layers that are the only readers of a norm or of a `narrow` node, whose variables are the `gains`."""

    layers: tuple[Node, ...]
    gains: tuple[str, ...]
    scheme: Scheme


class _Reach:
    """What may be scaled in a graph."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self.users = graph, graph.users()

    def only_user(self, name: str) -> Node | None:
        return self.users[name][0] if len(self.users[name]) == 1 else None

    def is_own(self, name: str | float | None) -> bool:
        """Whether this is a parameter with one reader. A constant has no place in the model that was traced."""
        info = self._graph.state.get(str(name))
        return name is None or (info is not None and not info.buffer and len(self.users[str(name)]) == 1)

    def is_free(self, path: str | None) -> bool:
        """Whether a quantizer's range would follow a change of its tensor."""
        info = self._graph.quantizers.get(path or "")
        scheme = info and not info.user_placed and info.scheme
        return info is None or bool(
            scheme and scheme.is_affine and not scheme.element and scheme.range_update != "fixed"
        )

    def is_layer(self, node: Node) -> bool:
        op = node.operation
        return op.is_layer and op.has_bias and self.is_own(node.inputs[1]) and self.is_free(node.weight_quant)


def shared_inputs(graph: Graph) -> Iterator[SharedInput]:
    reach = _Reach(graph)

    def readers(name: str) -> list[Node | None]:
        """Through the nodes that keep each channel in its place."""
        return [
            reader
            for user in reach.users[name]
            for reader in (readers(user.name) if user and _keeps_channels(user) else [user])
        ]

    for node in graph.main_nodes:
        op, info = node.operation, graph.quantizers.get(node.output_quant or "")
        can_scale = op.narrows or (op.scales_rows and all(map(reach.is_own, node.inputs[1:])))
        if can_scale and not node.fused and info and info.scheme and reach.is_free(node.output_quant):
            layers = [x for x in readers(node.name) if x and x.operation.is_dense and reach.is_layer(x)]
            if layers == readers(node.name):
                yield SharedInput(tuple(layers), tuple(str(x) for x in node.inputs[1:] if x), info.scheme)


def _keeps_channels(node: Node) -> bool:
    is_last_kept = node.attrs.get("axes", (None,))[-1] == len(node.shape) - 1
    return node.rounding == "kept" and (node.operation.is_identity or is_last_kept)


def layer_pairs(graph: Graph) -> Iterator[LayerPair]:
    reach = _Reach(graph)
    only_user, is_own, is_free, is_layer = reach.only_user, reach.is_own, reach.is_free, reach.is_layer
    for first in filter(is_layer, graph.main_nodes):
        user, gains, path = only_user(first.name), first.inputs[1:], [first]
        if user is not None and user.name in first.fused and user.operation.folds:
            gains = user.inputs[1:3]
            user = only_user(user.name)
        while user is not None and _commutes_with_scaling(user):
            path.append(user)
            user = only_user(user.name)
        if user is None or not is_layer(user):
            continue
        rounded = [node.output_quant for node in path]
        if all(map(is_own, gains)) and all(map(is_free, rounded)):
            between = next((graph.quantizers[name].scheme for name in rounded if name), None)
            yield LayerPair(
                first,
                user,
                tuple(str(name) for name in gains if name is not None),
                tuple(node.name for node in path),
                between,
            )


def _commutes_with_scaling(node: Node) -> bool:
    """Whether scaling a channel by a positive factor before the node is the same as after it."""
    op = node.operation
    pools = op.axes is PER_SAMPLE and op.scale in (Scale.KEEP, Scale.REROUND) and "size" in node.attrs
    return pools or (op.is_identity and node.keeps_grid) or op.clamp == (0, math.inf)
