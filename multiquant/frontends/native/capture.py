"""Imports a native model as a graph and its state."""

import contextlib
import functools
import threading
import warnings
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ..._base import Error, InvalidType, InvalidValue, quote_names, rng, trees
from ...backend_api import Array, Importer, backend_of, framework_of, selection, to_numpy
from ...ir.graph import Graph
from ...ir.model import Model
from ...nn import state
from ...nn.module import RUNTIME
from ...simulate.graph_model import GraphModel
from ..dropped import warn_of_dropped
from ..example import Example
from ..inventory import Inventory
from .check import EXACT, ROUGH, check, evaluate
from .overwriting import overwritten
from .probes import INSTEAD, Probes
from .session import as_tree

# An import patches the framework and the model. Two at once would restore each other's patches as the originals.
_IMPORTING = threading.RLock()


def capture_native(model: Any, example: Example) -> Model:
    importer: Importer = selection.part("importer")
    if type(importer) is Importer:
        raise InvalidType(
            f"Cannot trace the native {type(model).__name__}, because the {selection.backend()} backend has no "
            "importer. Write the model with mq.nn."
        )
    for path in (path for path, module in state.modules(model).items() if isinstance(module, GraphModel)):
        raise InvalidValue(
            f"Cannot trace the graph model at {path!r} as a part of a native model. Put the model that "
            "it was traced from in its place."
        )
    for path, module in state.modules(model).items():
        if problem := importer.refusal(module):
            raise InvalidValue(f"Cannot trace {path or type(module).__name__!r}: {problem}.")
    inputs = [_two_samples(x) for x in example.arrays]
    with _IMPORTING, _buffers_kept(model, importer):
        before = _checksums(model, importer)
        expected, at_ends = _reference(model, importer, example, inputs)  # first, since it builds lazy layers
        changed = [name for name, now in _checksums(model, importer).items() if before.get(name, now) != now]
        probes = Probes(importer, Inventory(model, importer.is_buffer, example), inputs)
        with _parameters_kept(probes.inventory):
            trace, graph = probes.general_graph()
        run = functools.partial(_reference, model, importer, example, inputs)
        if names := _built_in(graph, probes.inventory, importer, expected, run):
            what = f"its dependence on one or more of {quote_names(names, 3)}, which became constants"
            probes.dropped[f"{what} and so neither train nor load"] = None
    inventory = probes.inventory
    is_exact = probes.lowest_precision == "float32" and not graph.quantizers and "gpu" not in RUNTIME.devices()
    given = [x.astype(node.dtype) for x, node in zip(inputs, graph.inputs, strict=True)]
    found = evaluate(graph, trace.values, inventory.quantizers, given)
    check(found, expected, EXACT if is_exact else ROUGH, probes.label)
    warn_of_dropped(inventory.modules, [*probes.dropped, *at_ends], stacklevel=7)
    if changed:
        warnings.warn(
            f"{type(model).__name__} changed its own {quote_names(changed)} when tracing ran it on two samples, and "
            "both it and its graph keep the new values. If it initializes itself from its first batch, build it "
            "again and call it on a real batch before you trace or quantize it.",
            stacklevel=7,
        )

    values = trace.values | {name: np.array(rng.new_stream(), np.int64) for name in trace.counters}
    return inventory.with_quantizers(graph, values)


def _two_samples(x: Array) -> Array:
    """The example's first sample and one that differs, since an example of zeros would hide most faults."""
    is_bytes = x.dtype == np.uint8
    x = x.astype(np.float32, copy=False) if x.dtype.kind == "f" or is_bytes else x
    if len(x) == 0:
        raise InvalidValue("The example has no samples. Pass x[:1].")
    x = x[[0, min(1, len(x) - 1)]]
    if x.dtype.kind == "f" and np.array_equal(x[0], x[1]):
        noise, are_pixels = (
            np.random.default_rng(0).random(x.shape[1:]),
            is_bytes or (x.max(initial=0) > 1 and not (x % 1).any()),
        )
        x[1] = np.floor((x[1] + noise * x.max(initial=2)) / 2) if are_pixels else (x[1] + noise) / 2
    return x


def _built_in(
    graph: Graph, inventory: Inventory, importer: Importer, expected: Any, run: Callable[[], Any]
) -> list[str]:
    """The parameters that no node reads, if the model's outputs do depend on them: it has read one unwatched."""
    read = {*graph.outputs, *(operand for node in graph.nodes for operand in node.inputs)}
    unread = {x: inventory.variables[x] for x, info in graph.state.items() if not info.buffer and x not in read}
    with overwritten(importer, unread, lambda value: np.abs(value) * 2 + 1) as names:
        if not names:
            return []
        try:
            pairs = zip(trees.leaves(run()[0]), trees.leaves(expected), strict=True)
            is_same = all(
                np.allclose(a, b, 0, EXACT * np.abs(b[np.isfinite(b)]).max(initial=0), True) for a, b in pairs
            )
        except Error:
            is_same = False
    run()  # the model may keep what it last computed from them, as weight_norm does
    return [] if is_same else names


def _checksums(model: Any, importer: Importer) -> dict[str, int]:
    """Of the parameters, to notice a change without holding a copy of them all."""
    found = {}
    for path, module in state.modules(model).items():
        for name, variable in RUNTIME.members(module)[0].items():
            if not importer.is_buffer(module, variable):
                with contextlib.suppress(RuntimeError, ValueError):  # it has no value yet
                    found[f"{path}.{name}".lstrip(".")] = zlib.crc32(np.ascontiguousarray(to_numpy(variable)).data)
    return found


@contextlib.contextmanager
def _buffers_kept(model: Any, importer: Importer) -> Iterator[None]:
    """Restore the model's buffers, which running it may change."""
    before = []
    for module in state.modules(model).values():
        for variable in RUNTIME.members(module)[0].values():
            if importer.is_buffer(module, variable):
                with contextlib.suppress(RuntimeError, ValueError):  # it has no value yet
                    before.append((variable, to_numpy(variable)))
    try:
        yield
    finally:
        for variable, value in before:
            if not np.array_equal(to_numpy(variable), value, equal_nan=True):
                state.write(variable, value)


@contextlib.contextmanager
def _parameters_kept(inventory: Inventory) -> Iterator[None]:
    """Restore any parameter that a forward wrote unnoticed, since it now holds placeholder values, and refuse."""
    before = {
        name: to_numpy(variable) if backend_of(variable).dtype(variable) == "float64" else inventory.values[name]
        for name, variable in inventory.variables.items()
        if not inventory.state[name].buffer
    }
    try:
        yield
    finally:
        changed = [name for name, x in before.items() if not _holds(inventory.variables[name], x)]
        for name in changed:
            state.write(inventory.variables[name], before[name])
        if changed:
            raise InvalidValue(f"Cannot trace this model: it changes its variable {quote_names(changed)}. {INSTEAD}")


def _holds(variable: Any, value: Array) -> bool:
    now = to_numpy(variable)
    return np.array_equal(now, value) or np.array_equal(now, value, equal_nan=True)  # the first is quicker


def _reference(model: Any, importer: Importer, example: Example, inputs: Sequence[Array]) -> tuple[Any, list[str]]:
    """The model's outputs as arrays, and what a graph loses of its inputs and outputs."""
    try:
        with state.mode(model, False):
            result = importer.call(model, example.given([importer.tensor(model, x) for x in inputs]), False)
            arrays = trees.map_leaves(lambda x: to_numpy(x) if framework_of(x) else x, as_tree(result))
            return arrays, importer.dropped_at_ends(model, trees.leaves(as_tree(result)), bool(example.keywords))
    except Exception as error:
        shapes = ", ".join(f"{x.dtype} {x.shape}" for x in inputs)
        raise InvalidValue(
            f"{type(model).__name__} itself fails on a batch of two like the example ({shapes}). Give one array for "
            f"each input, with the batch first and in the layout that the model takes. Its error: {str(error).strip()}"
        ) from error
