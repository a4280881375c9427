"""`mq.convert`: from a quantized model to an integer program."""

import warnings
from typing import Any

from .._base import InvalidType, quote_names
from ..integer.lowering import lower
from ..integer.model import IntegerModel
from ..ir.resolved import ResolvedGraph
from ..nn import state, turns
from ..passes.resolve import resolve, waiting_quantizers
from ..simulate.graph_model import GraphModel
from ..simulate.hooks import warn_of_lost_hooks


def convert(model: Any) -> IntegerModel:
    """Convert a quantized model to an integer-only program, which runs on NumPy and matches eval mode bit for bit.

    The program is a snapshot, so later training does not change it. If a node has no integer form, the error names it.
    """
    resolved = resolved_graph(model, "mq.convert")
    return IntegerModel(resolved.graph, lower(resolved))


def resolved_graph(model: Any, call: str) -> ResolvedGraph:
    state.check_model(model)
    if not isinstance(model, GraphModel):
        raise InvalidType(
            f"{call} takes a model with a graph, and this {type(model).__name__} has none. "
            "Pass what mq.quantize(model, example=...) returns, after training or calibrating it."
        )
    with turns.shared(model):
        data = model._as_data()
    resolved = resolve(data)
    warn_of_lost_hooks(model, call, stacklevel=3)
    if waiting := waiting_quantizers(data):
        warnings.warn(
            f"The delay of {quote_names(waiting, 3)} has not passed, so the model has not been trained with that "
            "rounding. Train for longer, or use a shorter delay.",
            stacklevel=3,
        )
    return resolved
