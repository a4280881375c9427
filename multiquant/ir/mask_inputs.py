"""Refusing a mask of the other kind. Frameworks tell booleans from scores by their dtype, which tracing has fixed."""

from collections.abc import Sequence

from .. import ops
from .._base import InvalidValue
from ..backend_api import Tensor, backend_of
from ..ops.record import Scale
from .graph import Graph

_BIAS = 4  # among the operands of attention


def check_masks(graph: Graph, inputs: Sequence[Tensor]) -> None:
    for node, given in zip(graph.inputs, inputs, strict=True):
        x = backend_of(given).asarray(given)
        is_boolean, name = backend_of(x).dtype(x) == "bool", node.keyword or node.name
        if node.dtype == "bool" and not is_boolean and 0 not in x.shape and (least := float(ops.min(x))) < 0:
            raise InvalidValue(
                f"{name!r} was traced as a mask of booleans, but holds scores such as {least:g}. "
                "Pass booleans, as in the example."
            )
        if node.dtype != "bool" and is_boolean and node.name in _biases(graph):
            raise InvalidValue(
                f"{name!r} was traced as scores that attention adds, but holds booleans. "
                "Pass scores, or quantize again with booleans in the example."
            )


def _biases(graph: Graph) -> set[str]:
    """The values that become the bias of attention by being rearranged."""
    found: set[str] = set()
    for node in reversed(graph.nodes):
        if node.inputs and node.operation.attends:
            found.update(x for x in node.inputs[_BIAS : _BIAS + 1] if isinstance(x, str))
        elif node.inputs and node.name in found and node.operation.scale is Scale.KEEP:
            found.add(str(node.inputs[0]))
    return found
