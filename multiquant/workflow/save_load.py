"""Saving and loading models."""

import contextlib
import dataclasses
import os
import re
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from .._base import Error, InvalidType, InvalidValue, as_path, quote_names, rng
from ..frontends.files import is_onnx, read_onnx
from ..ir import checkpoint, codec
from ..ir.graph import Graph
from ..ir.model import Model
from ..ir.names import join, scopes_of
from ..nn import layout_guard, layout_marks, older_blocks, state, tied_tables, weight_layouts
from ..nn.layer_adapters import backend_layers
from ..nn.layout_marks import Mark
from ..nn.module import Module
from ..nn.quantizer import Quantizer
from ..passes.older_form import older_form
from ..passes.retraced import as_form_of, is_earlier_trace
from ..quant.spec import Spec, scheme_of
from ..simulate.graph_model import GraphModel
from ..simulate.hooks import warn_of_lost_hooks
from .packing import with_packed_weights


def save(model: Any, path: str | os.PathLike[str], *, packed: bool = False) -> None:
    """Write one safetensors file that any backend can load. It replaces an older file in one step.

    Args:
        packed: Whether to store quantized weights as codes at their real width. The loaded model predicts the same
            bits, but no longer has its float weights.
    """
    state.check_model(model)
    if not isinstance(packed, bool):
        raise InvalidType(f"packed must be True or False, but got {packed!r:.80}.")
    with tied_tables.apart_from_absent_heads(state.modules(model)) as untied, np.errstate(all="ignore"):
        saved, target = snapshot(model), as_path(path)
        checkpoint.write(with_packed_weights(model, saved) if packed else saved, target)
    if untied:
        warnings.warn(
            f"{quote_names(untied)} is rounded by the quantizer of a tied head that this model lacks, so the file "
            "gives it scales of its own. Save the whole model, or evaluate this one again after loading.",
            stacklevel=2,
        )
    if isinstance(model, GraphModel):
        warn_of_lost_hooks(model, "mq.save", stacklevel=2)
        if averaging := [place for place, momentum in model._momenta().items() if momentum is None]:
            warnings.warn(
                f"A file cannot hold momentum=None, so it has the traced momentum for {quote_names(averaging, 3)}. "
                "Set it again after loading.",
                stacklevel=2,
            )


def snapshot(model: Any) -> checkpoint.Checkpoint:
    if not isinstance(model, GraphModel):
        values = state.state_dict(model)
        return checkpoint.Checkpoint(values, _specs(model), order=tuple(values) if _is_native(model) else None)
    data = model._as_data()
    return checkpoint.Checkpoint(data.values, _specs(model), data.graph, data.config)


def _is_native(model: Any) -> bool:
    return not all(isinstance(module, Module) for module in state.modules(model).values())


def _specs(model: Any) -> dict[str, str]:
    return {path: str(module.spec) for path, module in state.modules(model).items() if isinstance(module, Quantizer)}


def load(path: str | os.PathLike[str], *, into: Any = None, example: Any = None) -> Any:
    """Read a file that `save` wrote, or a float ONNX file, on any backend.

    A traced or quantized model comes back by itself, in eval mode, without its source code. Any
    other needs `into`: a model built the same way, which gets the state, keeps its mode and is returned.

    Args:
        example: For an ONNX file, inputs with the sizes that it leaves free: an array, a tuple or a dict.
    """
    if is_onnx(as_path(path)):
        return _from_onnx(as_path(path), into, example)
    if example is not None:
        raise InvalidValue(f"example is for ONNX files, and {str(path)!r} is none. Leave it out.")
    saved, name = checkpoint.read(as_path(path)), repr(str(path))
    if into is not None:
        with in_saved_form(into, saved) as switched, tied_tables.as_saved(state.modules(into), saved.specs):
            restore(into, saved, name)
        if switched:
            warnings.warn(
                f"{name} has other nodes for some operation than this model had. The model now has the file's nodes "
                "and quantizers, and so its results. Make again any optimizer or compiled function that you made "
                "before.",
                stacklevel=2,
            )
        return into
    if saved.graph is None:
        raise InvalidValue(
            f"{name} holds state but no graph. Build the model and call mq.load(path, into=model), "
            "or save mq.trace(model, example) instead."
        )
    if own := [place for place, info in saved.graph.quantizers.items() if info.spec is None]:
        raise InvalidValue(
            f"The model in {name} has custom quantizers ({quote_names(own)}), and a file holds no code. "
            "Build and quantize the model again, and call mq.load(path, into=model)."
        )
    try:
        with rng.unchanged():  # the random streams come from the file
            return GraphModel(Model(saved.graph, saved.state, config=saved.config)).eval()
    except Error as error:
        raise InvalidValue(f"{name} is damaged: {error}") from None


def _from_onnx(path: Path, into: Any, example: Any) -> GraphModel:
    if into is not None:
        raise InvalidValue(f"{str(path)!r} is an ONNX file, which becomes a model of its own. Leave into= out.")
    return GraphModel(read_onnx(path, example)).eval()


@contextlib.contextmanager
def in_saved_form(model: Any, saved: checkpoint.Checkpoint) -> Iterator[bool]:
    """Switch a graph model to the form that an earlier release saved, unless the block raises. Tells whether it did."""
    older = None
    if isinstance(model, GraphModel) and saved.graph is not None:
        older = older_form(model._graph, saved.graph)
        if older is None and _program(model._graph) != _program(saved.graph):
            is_same = is_earlier_trace(model._as_data(), Model(saved.graph, saved.state, config=saved.config))
            older = as_form_of(model._graph, saved.graph) if is_same else None
    with contextlib.nullcontext() if older is None else model._switched_to(older):
        yield older is not None


def restore(model: Any, saved: checkpoint.Checkpoint, name: str) -> Callable[[str], str]:
    """Load the state. Returns the function that gives the model's path for a saved one."""
    _mark_weights(saved)  # while they have the graph's names
    specs, new_path = _specs(model), _path_in_model(model, saved)
    saved = dataclasses.replace(
        saved,
        state={new_path(key): value for key, value in saved.state.items()},
        specs={new_path(path): spec for path, spec in saved.specs.items()},
    )
    _check_layout(model, saved, name)
    saved_specs = saved.specs if saved.graph is not None else state.under_merged_names(model, saved.specs)
    decomposed = () if saved.graph else tuple(f"{layer}." for layer in state.once_decomposed(model, saved_specs))
    in_blocks = () if saved.graph else older_blocks.changed_quantizers(state.modules(model))
    for path in (path for path in specs | saved_specs if not path.startswith(decomposed) and path not in in_blocks):
        ours, theirs = specs.get(path, "float"), saved_specs.get(path, "float")
        if ours != theirs and not (path in specs and _same_scheme(state.modules(model)[path], theirs)):
            raise InvalidValue(
                f"{name} has '{theirs}' at {path!r}, but this model has '{ours}'. "
                "Build and quantize it as the saved one was, or load the file first and quantize afterwards."
                + f" {layout_guard.THE_WAY}"
                * (isinstance(model, GraphModel) != (saved.graph is not None))
            )
    try:
        if isinstance(model, GraphModel) and saved.graph is not None:
            _check_same_program(model._graph, saved.graph)
        state.load_state_dict(model, saved.state)
    except Error as error:
        raise type(error)(f"Cannot load {name}: {error}") from None
    return new_path


def _check_layout(model: Any, saved: checkpoint.Checkpoint, name: str) -> None:
    if saved.graph is not None and isinstance(model, GraphModel):
        return  # the two graphs are compared
    try:
        layout_guard.check(model, saved.state, may_assume=not isinstance(model, GraphModel))
    except Error as error:
        raise type(error)(f"Cannot load {name}: {error}") from None


def _mark_weights(saved: checkpoint.Checkpoint) -> None:
    if saved.graph is not None:
        is_recorded = weight_layouts.has_record(saved.graph)
        for key in weight_layouts.weights_of(saved.graph).keys() & saved.state.keys():
            layout_marks.put(saved.state[key], Mark.REARRANGED if is_recorded else Mark.OUTPUTS_LAST)


def _path_in_model(model: Any, saved: checkpoint.Checkpoint) -> Callable[[str], str]:
    """A framework may name identical native models differently."""
    if not _is_native(model):
        return str
    # In a file without a graph from version 0.1.0, only the quantizers are in the model's order.
    known = saved.order or (saved.specs if saved.graph is None else saved.graph.state)
    scopes = dict.fromkeys(scope for name in known for scope in scopes_of(name))
    places = {scope: place for place, scope in enumerate(scopes)}
    names = sorted(saved.state, key=lambda name: [places.get(scope, len(places)) for scope in scopes_of(name)])
    renamed = backend_layers().match_names(names, state.variables(model), state.modules_at_all_paths(model), places)

    def new_path(path: str) -> str:  # a quantizer without state is found through its layer
        layer, _, slot = path.rpartition(".")
        return renamed.get(path) or join(renamed.get(layer, layer), slot)

    return new_path


def _same_scheme(quantizer: Quantizer, other: str) -> bool:
    """Specs that differ only in naming a default are the same."""
    return quantizer._scheme == scheme_of(Spec.parse(other), quantizer.role)


def _program(graph: Graph) -> dict[str, Any]:
    """The nodes without the example's shapes, and without the momenta, which may be changed during training."""
    return {
        node.name: codec.encode(dataclasses.replace(node, shape=(), attrs=node.attrs | {"momentum": None}))
        for node in graph.nodes
    }


def _check_same_program(graph: Graph, saved: Graph) -> None:
    nodes, saved_nodes = _program(graph), _program(saved)
    if differing := [name for name in nodes | saved_nodes if nodes.get(name) != saved_nodes.get(name)]:
        has_numbers = any(re.search(r"_[0-9]+\.kernel$", name) for name in (*graph.state, *saved.state))
        cause = "Keras's numbers, as in dense_7, count as a difference, so give the layers names of your own. "
        raise InvalidValue(
            f"its graph differs from this model's at {quote_names(differing)}. {cause * has_numbers}"
            "Build and quantize the model as the saved one was, or load the file without into=."
        )
    if graph.target != saved.target:
        raise InvalidValue(
            f"its target is {saved.target!r}, and this model's is {graph.target!r}. Quantize with the same config."
        )
    delays = [({path: q.delay for path, q in item.quantizers.items()}, item.freeze_bn_delay) for item in (graph, saved)]
    if delays[0] != delays[1]:
        raise InvalidValue("its delay or freeze_bn_delay differs from this model's. Quantize with the same config.")
