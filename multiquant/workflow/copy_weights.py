"""`mq.copy_weights`: moving weights between a model and its graph model."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from .._base import InvalidType
from ..backend_api import Array, Variable, selection, to_numpy
from ..frontends.counterparts import Counterparts
from ..nn import refined_state, state
from ..passes.blocks import without_narrowing
from ..simulate.graph_model import GraphModel


def copy_weights(source: Any, destination: Any) -> Any:
    """Copy the weights and statistics of a model into its graph model, or back, changing layouts as needed.

    One argument is a graph model, from `trace`, `quantize` or `load`. The other is a native or `mq.nn` model that is
    built as the traced one was. The quantizers that a config placed keep their ranges, so calibrate a quantized model
    after copying into it. Codes that `refine` chose for the earlier weights are dropped.
    If any variable cannot be copied, this raises and changes nothing.

    Returns:
        `destination`.
    """
    state.check_model(source)
    state.check_model(destination)
    into_graph = isinstance(destination, GraphModel)
    if into_graph == isinstance(source, GraphModel):
        got = "two graph models" if into_graph else f"a {type(source).__name__} and a {type(destination).__name__}"
        raise InvalidType(
            f"copy_weights takes a graph model from mq.trace, mq.quantize or mq.load, and the model that it was made "
            f"from, but got {got}. Pass both without any wrapper. Between two models of one kind, use "
            "mq.load_state_dict(destination, mq.state_dict(source))."
        )
    graph_model, model = (destination, source) if into_graph else (source, destination)
    data = without_narrowing(graph_model._as_data())
    counterparts = Counterparts(data, model)
    if into_graph:
        ours = {name: variable for names, variable in state.named_variables(graph_model) for name in names}
        writes = [(ours[p.name], p.layout.to_graph(p.value, data.values[p.name].shape)) for p in counterparts.pairs]
        gains = [ours[str(node.inputs[1])] for node in graph_model._graph.nodes if node.operation.narrows]
        writes += [(gain, np.ones(gain.shape, np.float32)) for gain in gains]
    else:
        writes = [(pair.variable, pair.layout.to_native(data.values[pair.name])) for pair in counterparts.pairs]
    with _written(writes):
        counterparts.check_constants()  # only now does a native destination have the buffers that count
    # Offsets that did not come with the weights were chosen for the earlier ones.
    written, modules = {id(variable) for variable, _ in writes}, state.modules(destination)
    refined_state.clear(modules, lambda quantizer: id(quantizer.weight_offset) not in written)
    selection.part("tools").state_loaded(modules)
    refined_state.warn_if_from_codes(state.modules(source), "the copied weights are rounded", stacklevel=2)
    return destination


@contextlib.contextmanager
def _written(writes: Sequence[tuple[Variable, Array]]) -> Iterator[None]:
    """Write the variables, and restore them if that fails or the block raises."""
    before = [to_numpy(variable) for variable, _ in writes]
    try:
        for variable, array in writes:
            state.write(variable, array)
        yield
    except BaseException:
        for (variable, _), array in zip(writes, before, strict=True):
            state.write(variable, array)
        raise
