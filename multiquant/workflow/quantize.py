"""`mq.quantize`: preparing a float model for QAT or PTQ."""

import warnings
from collections.abc import Mapping
from typing import Any

from .._base import AccuracyWarning, InvalidType, InvalidValue, quote_names
from ..config.apply import warn_of_idle_overrides, with_config
from ..config.config import Config, given_to, rules_of
from ..frontends.trace import build, capture
from ..ir.graph import Graph, numbered
from ..ir.names import names_of
from ..nn import refined_state
from ..nn.state import modules
from ..passes.exact_values import spoilt_by_rounding
from ..passes.float_graph import remove_quantizers
from ..passes.recognizing import recognize
from ..simulate.graph_model import GraphModel


def quantize(
    model: Any, config: Config | None = None, *, example: Any, state: Mapping[str, str] | None = None
) -> GraphModel:
    """Prepare a model for QAT or PTQ: trace it, fold BatchNorm, and insert quantizers where a runtime would quantize.

    The result is a new model in the same mode (eval for a Keras model), with copies of the weights.
    Quantizers that the model's author placed are kept. Quantizers from an earlier config are replaced.

    Args:
        model: An `mq.nn` model, or a native model of the backend's framework.
        example: An input array, a tuple of them, or a dict of them that is passed as keywords. Each has the batch
            first, and the layout that the model takes.
        state: For a model that is called once for each time step, maps each recurrent state input to the output
            that feeds it, as in {"input_1": "output_1"}. The two then share one quantizer.
    """
    config = given_to("quantize", config)
    traced = recognize(remove_quantizers(capture(model, example)))
    placed = with_config(traced, config, _carried(traced.graph, {} if state is None else state))
    outputs = [numbered("output", index) for index in range(len(traced.graph.outputs))]
    placed = placed.with_graph(carried={start: outputs.index(end) for start, end in (state or {}).items()} or None)
    names, layers = names_of(placed.graph), [node for node in placed.graph.nodes if node.operation.weights]
    warn_of_idle_overrides(rules_of(config), (x for node in layers for y in (node.name, *node.fused) for x in names[y]))
    if spoilt := dict(spoilt_by_rounding(placed)):
        first, need = next(iter(spoilt.items()))
        overrides = {name: {"activations": "float"} for name in spoilt}
        warnings.warn(
            f"The values of {first!r} are rounded, but {need}, which needs them exact. Add overrides={overrides} to "
            "the config, or give the model such values or their mask as an integer or boolean input of its own.",
            AccuracyWarning,
            stacklevel=2,
        )
    refined_state.warn_if_from_codes(modules(model), "its rounded weights are quantized again", stacklevel=2)
    return build(placed, like=model)


def _carried(graph: Graph, state: Mapping[str, str]) -> dict[str, str]:
    if not isinstance(state, Mapping):
        raise InvalidType(f"state must be a dict such as {{'input_1': 'output_1'}}, but got {state!r:.80}.")
    nodes, inputs = graph.by_name(), [node.name for node in graph.inputs]
    outputs = {numbered("output", index): name for index, name in enumerate(graph.outputs) if name in nodes}
    for start, end in state.items():
        if start not in inputs or end not in outputs:
            raise InvalidValue(
                f"state maps {start!r} to {end!r}, but must map one of the inputs ({quote_names(inputs)}) "
                f"to one of the outputs ({quote_names(outputs)})."
            )
        if nodes[start].shape != nodes[outputs[end]].shape:
            raise InvalidValue(
                f"{end!r} has shape {nodes[outputs[end]].shape}, so it cannot be fed back into {start!r}, "
                f"which has shape {nodes[start].shape}. Check the order of the inputs and outputs."
            )
    return {start: outputs[end] for start, end in state.items()}
