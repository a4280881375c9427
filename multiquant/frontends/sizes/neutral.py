"""The search for sizes, for an `mq.nn` model."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..._base import Error
from ...ir.graph import Graph
from ...ir.size_limits import WrongSize
from ...nn import state
from ...passes.generalize import CannotTake
from ..inventory import Inventory
from ..size_watch import SizeWatch
from ..tracer import Trace, Tracer, merged
from .batch import batch_dependence
from .search import general_graph


def neutral_graph(inventory: Inventory, traces: Sequence[Trace]) -> tuple[Trace, Graph]:
    """As `general_graph`. A model that never looks at a size is right at all of them."""
    trace_at = functools.partial(_trace_at, inventory, traces[0], False, 2)
    return general_graph(traces, trace_at) if traces[0].read_sizes else (traces[0], merged(traces))


def neutral_batch_dependence(inventory: Inventory, traces: Sequence[Trace]) -> list[str]:
    """The first of the example's `traces` is of a batch of two, and serves for both modes."""
    shapes = [node.shape[1:] for node in traces[0].graph.inputs]

    def trace(training: bool, batch: int, watch: SizeWatch | None) -> Trace:
        return _trace_at(inventory, traces[0], training, batch, shapes, watch)

    reads_sizes = any(item.read_sizes for item in traces)
    return batch_dependence(dict.fromkeys((False, True), traces[0]), trace) if reads_sizes else []


def _trace_at(
    inventory: Inventory, like: Trace, training: bool, batch: int, shapes: Sequence[Any], watch: SizeWatch | None
) -> Trace:
    model = inventory.modules[""]
    inputs = [np.zeros((batch, *shape), node.dtype) for shape, node in zip(shapes, like.graph.inputs, strict=True)]
    try:
        with state.mode(model, training):
            return Tracer(inventory, watch).run(model, inputs)
    except WrongSize:
        raise  # from a graph model inside this one, whose limits this graph has to inherit
    except Error as error:
        raise CannotTake(error) from error
