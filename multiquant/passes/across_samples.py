"""Finding where a graph's result for one sample depends on the other samples of its batch."""

import numpy as np

from ..ir.graph import Graph, Node
from ..ops.record import ALONG_AXIS, Scale


def first_across_samples(graph: Graph) -> Node | None:
    """The first node that is known to combine the entries of the inputs' first axis, whose size is None in a shape."""
    shapes = {node.name: node.shape for node in graph.nodes}
    for node in graph.nodes:
        op, operands = node.operation, [shapes[x] for x in node.inputs if isinstance(x, str) and x in shapes]
        if not any(None in shape for shape in operands) or node.result_index is not None or op.counts_places:
            continue
        if op.inner:  # a recurrent op, on (batch, time, features)
            combines = operands[0][1] is None
        elif op.attends:
            combines = operands[1][-2] is None
        elif op.axes is ALONG_AXIS and op.scale is not Scale.JOIN:
            combines = any(operands[0][axis] is None for axis in np.ravel(node.attrs["axis"]))
        else:  # the axis is used up, or is paired with itself, as in attention
            combines = node.shape.count(None) != 1
        if combines:
            return node
    return None
