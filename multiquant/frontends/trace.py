"""From a model and an example to a graph model."""

import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np

from .. import nn
from .._base import Error, InvalidType, InvalidValue
from ..backend_api import Array, selection
from ..ir.model import Model
from ..nn import state, turns
from ..nn.module import RUNTIME
from ..ops.picking import NeedsWholeNumbers
from ..passes.generalize import Mismatch
from ..passes.merge_patterns import merge_patterns
from ..passes.recognizing import recognize
from ..passes.simplify import simplify
from ..simulate.graph_model import GraphModel
from ..simulate.scopes import Holder
from .dropped import warn_of_dropped
from .example import Example, read_example
from .inventory import Inventory
from .naming import portable
from .sizes.neutral import neutral_batch_dependence, neutral_graph
from .tracer import Trace, Tracer, merged

_NATIVE_BASES = ("Module", "Layer", "Cell")


def trace(model: Any, example: Any) -> GraphModel:
    """Trace `model` into an equivalent graph model, which has copies of the variables under the same names.

    Args:
        model: An `mq.nn` model, or a native model of the backend, which keeps its layout, such as NCHW.
        example: An input array, a tuple of them, or a dict of them that is passed as keywords, all batch first.
            A native model's graph is checked on it.
            The graph accepts any batch size, and other sizes too unless `forward` hard-codes them.
    """
    if not isinstance(model, GraphModel) and isinstance(model, RUNTIME.MODULE_TYPE):
        for path, module in state.modules(model).items():
            if isinstance(module, GraphModel) and module._config is not None:
                raise InvalidValue(
                    f"Cannot trace the quantized model at {path!r} as a part of another. "
                    "Call mq.quantize on the whole, which quantizes that part afresh."
                )
    return build(capture(model, example), like=model)


def build(data: Model, like: Any) -> GraphModel:
    """Build a `GraphModel` on the same device, and with the same training or eval modes, as the model `like`."""
    built = GraphModel(data)
    if (variable := state.first_variable(like)) is not None:
        RUNTIME.move(built, variable)
    training = getattr(like, "training", False)  # a Keras model has no mode of its own
    built.train(training)
    originals = {portable(path): module for path, module in state.modules(like).items()}
    for path, module in state.modules(built).items():
        source = originals[path] if path in originals else built._member(tuple(path.split(".")[:-1]))
        if getattr(source, "training", training) != getattr(module, "training", None):
            RUNTIME.set_training(module, getattr(source, "training", training))
        if path in originals and isinstance(module, Holder):
            module._note_settings(source)
    return built


def capture(model: Any, example: Any) -> Model:
    _check_framework(model)
    state.check_model(model)
    captured = _as_recorded(model, read_example(model, example))
    return captured if captured.config is not None else recognize(captured)


def _as_recorded(model: Any, example: Example) -> Model:
    if not isinstance(model, nn.Module):
        return _capture_native(model, example)
    try:
        return _capture_neutral(model, example)
    except Error:
        if all(isinstance(module, nn.Module) for module in state.modules(model).values()):
            raise
    return _capture_native(model, example)  # the model calls native layers


def _check_framework(model: Any) -> None:
    packages = {base.__module__.partition(".")[0] for base in type(model).__mro__ if base.__name__ in _NATIVE_BASES}
    owner = "tensorflow" if "keras" in packages else next(iter(packages.intersection(selection.FRAMEWORKS)), None)
    if owner not in (None, selection.backend()):
        raise InvalidType(
            f"{type(model).__name__} is a {owner} model, but the backend is {selection.backend()}. Set "
            f"MULTIQUANT_BACKEND={owner} to trace it; what mq.save then writes loads on any backend."
        )


@turns.alone
def _capture_native(model: Any, example: Example) -> Model:
    from .native.capture import capture_native  # few programs need it

    return example.named(merge_patterns(simplify(capture_native(model, example))))


@turns.alone
def _capture_neutral(model: Any, example: Example) -> Model:
    try:
        return _capture_with(model, example, _inputs(model, example))
    except NeedsWholeNumbers:
        return _capture_with(model, example, _inputs(model, example, keeps_integers=True))


def _capture_with(model: Any, example: Example, inputs: list[Array]) -> Model:
    state.build_pending(model, lambda: example.passed_to(model, inputs))
    inventory = Inventory(model, example=example)
    if isinstance(model, GraphModel):
        model._check_inputs(inputs)
        warn_of_dropped(state.modules(model), [], stacklevel=7)
        return model._as_data()

    first = _trace_at(model, inventory, inputs, batch=2, training=False)
    traces = [first, _second_trace(model, inventory, inputs, first)]
    first, graph = neutral_graph(inventory, traces)
    warn_of_dropped(inventory.modules, neutral_batch_dependence(inventory, traces), stacklevel=7)
    data = simplify(inventory.with_quantizers(graph, first.values))
    return example.named(data.with_graph(frozen=state.frozen(model), held=state.held(model)))


def _inputs(model: Any, example: Example, keeps_integers: bool = False) -> list[Array]:
    arrays = example.arrays
    if not isinstance(model, GraphModel) and not example.keywords:
        try:
            inspect.signature(model.forward).bind(*arrays)
        except TypeError as error:
            raise InvalidValue(
                f"The example has {len(arrays)} input(s), which {type(model).__name__}.forward does not take "
                f"({error}). Give a tuple with one array for each input."
            ) from None
    looks_up = any(isinstance(module, (nn.Embedding, GraphModel)) for module in state.modules(model).values())

    def dtype_for(array: Array) -> str:
        is_index = (looks_up or keeps_integers) and array.dtype.kind in "iu" and array.dtype != np.uint8
        return "bool" if array.dtype == bool else "int64" if is_index else "float32"

    return [array[:1].astype(dtype_for(array)) for array in arrays]


def _trace_at(model: Any, inventory: Inventory, inputs: Sequence[Array], batch: int, training: bool) -> Trace:
    with state.mode(model, training):
        return Tracer(inventory).run(model, [np.zeros((batch, *x.shape[1:]), x.dtype) for x in inputs])


def _second_trace(model: Any, inventory: Inventory, inputs: Sequence[Array], first: Trace) -> Trace:
    """Trace again with another batch size and in training mode, and raise if the graph differs from the first."""
    try:
        second = _trace_at(model, inventory, inputs, batch=5, training=True)
        merged([first, second])
        return second
    except Mismatch as mismatch:
        node = mismatch.node
    module = inventory.modules.get(node.module if node else "", model)
    place = f"{type(module).__name__}.forward" + (f" (at {node.name!r})" if node else "")
    for training, problem in (
        (False, "differently at each call, as with NumPy's random numbers. Use nn.Dropout, or constants"),
        (True, "one thing in training mode and another in eval mode. Leave that to layers such as nn.Dropout"),
    ):
        try:
            merged([first, _trace_at(model, inventory, inputs, batch=2, training=training)])
        except Mismatch:
            raise InvalidValue(f"Cannot trace {place}: it computes {problem}.") from None
    raise InvalidValue(
        f"Cannot trace {place}: it builds the batch size in, which has to stay free. "
        "Use the batch size only in ops.reshape; ops.mean and ops.zeros_like need none."
    )
