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


def layer_pairs(graph: Graph) -> Iterator[LayerPair]:
    users = graph.users()

    def only_user(name: str) -> Node | None:
        return users[name][0] if len(users[name]) == 1 else None

    def is_own(name: str | float | None) -> bool:
        """Whether this is a parameter with one reader. A constant has no place in the model that was traced."""
        info = graph.state.get(str(name))
        return name is None or (info is not None and not info.buffer and len(users[str(name)]) == 1)

    def is_free(path: str | None) -> bool:
        """Whether a quantizer's range would follow a change of its tensor."""
        info = graph.quantizers.get(path or "")
        scheme = info and not info.user_placed and info.scheme
        return info is None or bool(scheme and scheme.is_affine and scheme.range_update != "fixed")

    def is_layer(node: Node) -> bool:
        op = node.operation
        return op.is_layer and op.has_bias and is_own(node.inputs[1]) and is_free(node.weight_quant)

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
    return not node.quantizer and (pools or op.is_identity or op.clamp == (0, math.inf))
