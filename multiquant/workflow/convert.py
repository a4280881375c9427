"""`mq.convert`: from a quantized model to an integer program."""

import warnings
from typing import Any

from .._base import InvalidType, quote_names
from ..integer.model import IntegerModel
from ..ir.resolved import ResolvedGraph
from ..nn import state, turns
from ..passes.resolve import resolve, waiting_quantizers
from ..simulate.graph_model import GraphModel
from ..simulate.hooks import warn_of_lost_hooks
from ..targets.catalog import Target, target_named
from ..targets.programs import builder_for, own_target, program_for


def convert(model: Any, *, target: str | None = None) -> IntegerModel:
    """Convert a quantized model to an integer-only program, which runs on NumPy and matches eval mode bit for bit.

    The program is a snapshot, so later training does not change it. If a node has no integer form, the error names it.

    Args:
        target: The runtime whose arithmetic the program has. By default it is the config's. For another one the
            quantizers stay where they are, and a warning says that the results are not eval mode's.
    """
    asked, resolved = target_named(target), resolved_graph(model, "mq.convert")
    own = own_target(resolved.graph)
    program = program_for(resolved, asked or own)
    if text := other_arithmetic(own, asked):
        warnings.warn(text, stacklevel=2)
    return IntegerModel(resolved.graph, program)


def other_arithmetic(own: Target | None, asked: Target | None) -> str | None:
    """A text for the user, if the target that is asked for rounds in another way than eval mode."""
    if asked is None or builder_for(own) is asked.builder:
        return None
    whose = "no target" if own is None else f"the target {own.name!r}"
    return (
        f"The model was quantized for {whose}, and {asked.name!r} rounds in another way, so these results are not "
        f'exactly those of mq.predict. For the same bits, quantize with mq.Config(target="{asked.name}").'
    )


def resolved_graph(model: Any, call: str) -> ResolvedGraph:
    state.check_model(model)
    if not isinstance(model, GraphModel):
        raise InvalidType(
            f"{call} takes a model with a graph, and this {type(model).__name__} has none. "
            "Pass what mq.quantize(model, example=...) returns, after training or calibrating it."
            + ' For a Hugging Face model from quantize_layers, pass target="compressed-tensors".'
            * (call == "mq.export" and hasattr(model, "save_pretrained"))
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
