"""Noticing a mask of the other kind. Frameworks tell booleans from scores by their dtype, which tracing has fixed."""

import warnings
from collections.abc import Sequence

from .. import ops
from .._base import InvalidValue
from ..backend_api import Tensor, backend_of, is_float
from ..ops.record import Scale
from .graph import Graph

_MASK, _BIAS = 3, 4  # among the operands of attention


def check_masks(graph: Graph, inputs: Sequence[Tensor]) -> None:
    for node, given in zip(graph.inputs, inputs, strict=True):
        x = backend_of(given).asarray(given)
        dtype, name = backend_of(x).dtype(x), node.keyword or node.name
        has_floats_for_booleans = node.dtype == "bool" and is_float(dtype) and 0 not in x.shape
        if has_floats_for_booleans and (masks := _sources(graph, _MASK)):
            # As scores, zeros hide nothing. As booleans, they would hide every key.
            least = float(ops.min(x))
            if least < 0 or (node.name in masks and float(ops.max(x)) == 0):
                raise InvalidValue(
                    f"{name!r} was traced as a mask of booleans, but holds scores such as {least:g}. "
                    "Pass booleans, as in the example."
                )
        if has_floats_for_booleans and float(ops.max(ops.where(x != ops.round(x), 1.0, 0.0))):
            warnings.warn(
                f"{name!r} was traced as booleans, but holds fractions. Wherever the model converts it, the graph "
                "reads them as true. Trace again with floats in the example.",
                stacklevel=1,
            )
        if node.dtype != "bool" and dtype == "bool" and node.name in _sources(graph, _BIAS):
            raise InvalidValue(
                f"{name!r} was traced as scores that attention adds, but holds booleans. "
                "Pass scores, or quantize again with booleans in the example."
            )


def _sources(graph: Graph, operand: int) -> set[str]:
    """The values that become this operand of attention by being rearranged."""
    found: set[str] = set()
    for node in reversed(graph.nodes):
        if node.inputs and node.operation.attends:
            found.update(x for x in node.inputs[operand : operand + 1] if isinstance(x, str))
        elif node.inputs and node.name in found and node.operation.scale is Scale.KEEP:
            found.add(str(node.inputs[0]))
    return found
