"""The search for sizes, for an `mq.nn` model."""

from collections.abc import Sequence

import numpy as np

from ..._base import Error
from ...backend_api import Shape
from ...ir.graph import Graph
from ...ir.size_limits import WrongSize
from ...nn import state
from ...passes.generalize import CannotTake
from ..inventory import Inventory
from ..size_watch import SizeWatch
from ..tracer import Trace, Tracer, merged
from .search import general_graph


def neutral_graph(inventory: Inventory, traces: Sequence[Trace]) -> Graph:
    """The graph of the example's traces. A model that never looks at a size is right at all of them."""
    model, dtypes = inventory.modules[""], [node.dtype for node in traces[0].graph.inputs]

    def trace_at(shapes: Sequence[Shape], watch: SizeWatch | None) -> Trace:
        inputs = [np.zeros((2, *shape), dtype) for shape, dtype in zip(shapes, dtypes, strict=True)]
        try:
            with state.mode(model, False):
                return Tracer(inventory, watch).run(model, inputs)
        except WrongSize:
            raise  # from a graph model inside this one, whose limits this graph has to inherit
        except Error as error:
            raise CannotTake(error) from error

    return general_graph(traces, trace_at) if traces[0].read_sizes else merged(traces)
