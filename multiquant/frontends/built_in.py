"""Telling a graph's variables from the constants that tracing computed."""

import math
import re
from typing import Any

from ..ir.graph import Graph


def is_made_by_tracing(graph: Graph, name: str) -> bool:
    info = graph.state[name]
    return info.buffer and info.native is None and bool(re.search(r"(^|\.)(constant|draws)(_[0-9]+)?$", name))


def operands_of_state(graph: Graph, kind: str) -> set[Any]:
    return {operand for node in graph.nodes if node.operation.state == kind for operand in node.inputs[1:]}


def statistics_like_constants(graph: Graph) -> set[str]:
    """The BatchNorm statistics from which a constant may have been computed, since it has their size."""
    sizes = {name: math.prod(info.shape) for name, info in graph.state.items() if info.buffer and info.shape}
    made = {size for name, size in sizes.items() if is_made_by_tracing(graph, name)}
    return {name for name in operands_of_state(graph, "statistics") if sizes.get(name) in made}
