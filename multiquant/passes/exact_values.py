"""Values that lose their meaning when they are rounded: row numbers, and markers that a model tests for."""

from collections.abc import Iterator

import numpy as np

from ..backend_api import is_float
from ..ir.graph import Graph, Node
from ..ir.model import Model
from ..ops.record import ELEMENTWISE


def _ignores_a_scale(user: Node) -> bool:
    """Whether the node only compares its input, or only takes its shape for zeros."""
    op = user.operation
    return op.compares or op.counts_places or (op.makes_zeros and op.axes is ELEMENTWISE and not op.clamp)


def indices(graph: Graph, may_be_compared: bool = True) -> set[str]:
    """The values that are used only to compute embedding indices, and perhaps in comparisons, as for a padding mask."""
    users, found, only_compared = graph.users(), set[str](), set[str]()
    for node in reversed(graph.nodes):
        uses = users[node.name]
        if may_be_compared:
            uses = [x for x in uses if not x or x.name in found or not (_ignores_a_scale(x) or x.name in only_compared)]
        if not uses and node.keeps_grid:
            only_compared.add(node.name)
        if uses and all(
            x
            and (
                (x.name in found and not x.operation.ranks) or (x.operation.takes_indices and x.inputs[0] == node.name)
            )
            for x in uses
        ):
            found.add(node.name)
    return found


def compared_indices(graph: Graph) -> set[str]:
    """The float indices that have no quantizer, but had one in release 0.1.0 because they are also compared."""
    names = indices(graph) - indices(graph, may_be_compared=False)
    return {x.name for x in graph.nodes if x.name in names and is_float(x.dtype) and not x.keeps_grid}


def spoilt_by_rounding(model: Model) -> Iterator[tuple[str, str]]:
    """For each node whose measured range rounds values that must be exact: its name, and what needs them exact."""
    graph = model.graph
    nodes = {node.result: node for node in graph.main_nodes}
    for user in graph.nodes:
        for operand, need in _needs(model, user, nodes):
            for source in _origins(nodes, operand):
                scheme = graph.quantizers[str(source.output_quant)].scheme
                if scheme and scheme.is_affine and scheme.rule != "fixed":
                    yield source.name, need


def _origins(nodes: dict[str, Node], name: object) -> list[Node]:
    """The last nodes that round what the value is computed from."""
    found, pending, seen = [], [name], {name}
    for item in pending:
        node = nodes.get(str(item))
        if node is None or not is_float(node.dtype) or node.quantizer:
            continue
        if node.output_quant and not (node.rounding == "kept" and node.passes_on):
            found.append(node)
        else:
            pending += [x for x in node.inputs if x not in seen]
            seen.update(node.inputs)
    return found


def _needs(model: Model, user: Node, nodes: dict[str, Node]) -> Iterator[tuple[object, str]]:
    if user.operation.takes_indices:
        yield user.inputs[0], f"{user.name!r} takes them as indices"
    if user.operation.compares and user.attrs["relation"] in ("==", "!="):
        for operand, other in (user.inputs, user.inputs[::-1]):
            constant = np.ravel(model.values.get(other, ()) if isinstance(other, str) else other or 0)
            if not constant.size:
                continue
            # Every range has 0, and that of a mask ends at 1.
            exact = (0, 1) if all(source.is_input for source in _origins(nodes, operand)) else (0,)
            if len(markers := constant[np.isfinite(constant) & ~np.isin(constant, exact)]):
                yield operand, f"{user.name!r} tests whether they equal {markers[0]:g}"
