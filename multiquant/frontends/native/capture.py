"""Imports a native model as a graph and its state."""

import contextlib
import dataclasses
import functools
import threading
import warnings
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ..._base import Error, InvalidType, InvalidValue, quote_names, rng, trees
from ...backend_api import Array, Importer, backend_of, framework_of, selection, to_numpy
from ...ir.graph import Graph
from ...ir.model import Model
from ...nn import state
from ...nn.module import RUNTIME
from ...passes.generalize import CannotTake, Mismatch
from ...simulate.graph_model import GraphModel
from ..dropped import warn_of_dropped
from ..example import Example
from ..inventory import Inventory
from ..size_watch import SizeWatch
from ..sizes.batch import batch_dependence
from ..sizes.search import general_graph
from ..tracer import Trace, merged
from .assemble import assemble, refuse_missing
from .check import EXACT, ROUGH, check, evaluate
from .recorder import batch_axes
from .session import RANDOM_DRAWS, Session, as_tree

_INSTEAD = "Use mq.quantize_layers(model), which needs no graph."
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
        probes = _Probes(importer, Inventory(model, importer.is_buffer, example), inputs)
        with _parameters_kept(probes.inventory):
            trace, graph = probes.general_graph()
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
            raise InvalidValue(f"Cannot trace this model: it changes its variable {quote_names(changed)}. {_INSTEAD}")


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


class _Probes:
    """Runs the model in both modes and at several input sizes, to find which sizes a graph can leave free."""

    def __init__(self, importer: Importer, inventory: Inventory, inputs: Sequence[Array]) -> None:
        self.inventory, self._importer, self._inputs = inventory, importer, inputs
        self.label, self.lowest_precision = "", "float32"
        self.dropped: dict[str, None] = {}
        self._batch_axes: dict[int, int] = {}
        self._made_shapes: list[Any] = []

    def general_graph(self) -> tuple[Trace, Graph]:
        first, training = self._run(2, False), False
        made_shapes, in_eval = self._made_shapes, first
        with contextlib.suppress(Error):
            trained, trained_shapes = self._run(2, True), self._made_shapes
            is_alike = _without_dropout(trained.graph) == _without_dropout(first.graph)
            training = is_alike and _have_same_constants(trained, first) and self._ignores_its_draws(first)
            first, made_shapes = (trained, trained_shapes) if training else (first, made_shapes)
        if not training:
            self.dropped["what it computes only in training mode, other than its dropout and BatchNorm layers"] = None
        second = self._run(3, training)
        self._batch_axes = batch_axes(made_shapes, self._made_shapes)
        if self._batch_axes:
            first, second = self._run(2, training), self._run(3, training)
            in_eval = self._run(2, False) if training else first
        try:
            merged([first, second])
        except Mismatch as mismatch:
            where = f" (at {mismatch.node.name!r})" if mismatch.node else ""
            raise InvalidValue(
                f"Cannot trace {self.label}{where}: it computes differently at each call, or builds the batch size "
                f"in, which has to stay free. {_INSTEAD}"
            ) from None
        firsts = {False: in_eval, training: first}
        lacking = batch_dependence(firsts, lambda mode, batch, watch: self._run(batch, mode, None, watch))
        self.dropped |= dict.fromkeys(lacking)
        first, graph = general_graph([first, second], functools.partial(self._run, 2, training))
        hides_gradients = type(self._importer).call_with_gradients is not Importer.call_with_gradients
        if hides_gradients and not self._run_with_gradients(training=True):
            self._run_with_gradients(training=False)
        if names := self._built_in_buffers(in_eval):
            what = f"scalar buffers as state (among {quote_names(names, 3)}), so no state dict can change them"
            self.dropped[what] = None
        return first, graph

    def _ignores_its_draws(self, in_eval: Trace) -> bool:
        """A model that skips layers at random often skips none, so it is given the least and the largest draws."""
        draws = (0.0, 1 - 2**-24) if RANDOM_DRAWS in self.dropped else ()
        graphs = (self._run(2, True, draw=draw).graph for draw in draws)
        return all(_without_dropout(graph) == _without_dropout(in_eval.graph) for graph in graphs)

    def _built_in_buffers(self, in_eval: Trace) -> list[str]:
        """The scalar buffers that the graph lacks, if it has built the value of any into its nodes."""
        before = {
            name: to_numpy(self.inventory.variables[name])
            for name, info in self.inventory.state.items()
            if info.buffer and not info.shape and info.dtype in ("float32", "bool") and name not in in_eval.graph.state
        }
        if not before:
            return []
        try:
            for name, value in before.items():
                other = ~value if value.dtype == bool else np.abs(value) * 2 + 1
                state.write(self.inventory.variables[name], np.asarray(other))
            is_same = _without_dropout(self._run(2, False).graph) == _without_dropout(in_eval.graph)
        except Error:
            is_same = False
        finally:
            for name, value in before.items():
                state.write(self.inventory.variables[name], value)
        return [] if is_same else list(before)

    def _run_with_gradients(self, training: bool) -> bool:
        """Note what the model does to its gradients, and tell whether it ran to the end. No graph is made of it."""
        session = Session(self._importer, self.inventory, self._batch_axes, training)
        try:
            with state.mode(self.inventory.modules[""], training), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                session.run([np.zeros_like(x) for x in self._inputs], with_gradients=True)
        except Exception:
            return False
        finally:
            self.dropped |= session.dropped
        return True

    def _run(
        self,
        batch: int,
        training: bool,
        shapes: Sequence[Any] | None = None,
        watch: SizeWatch | None = None,
        draw: float | None = None,
    ) -> Trace:
        shapes = shapes or [x.shape[1:] for x in self._inputs]
        zeros = [np.zeros((batch, *shape), x.dtype) for shape, x in zip(shapes, self._inputs, strict=True)]
        session, model = Session(self._importer, self.inventory, self._batch_axes, training), self.inventory.modules[""]
        self.label, self._made_shapes = session.recorder.place(), session.recorder.made_shapes
        session.recorder.watch, session.forced_draw = watch, draw
        try:
            with state.mode(model, training), warnings.catch_warnings():
                warnings.simplefilter("ignore")  # the run on the example has shown them
                result = session.run(zeros)
        except Exception as error:
            if session.refusal is not None:
                raise session.refusal from None
            refuse_missing(session.recorder, session.recorder.nodes.values())
            when = "while it is followed" if batch == 2 else f"on a batch of {batch}, whose size has to stay free"
            raise CannotTake(
                f"Cannot trace {self.label}: it fails {when}. {_INSTEAD} Its error: {str(error).strip()}"
            ) from error
        self.lowest_precision = session.lowest_precision
        self.dropped |= session.dropped
        made = {name: node.shape for name, node in session.recorder.nodes.items()}
        return dataclasses.replace(assemble(session, self.inventory, result), shapes=made)


def _without_dropout(graph: Graph) -> list[Any]:
    """What a graph computes in eval mode, in a form that can be compared with another graph's."""
    places: dict[Any, Any] = {}
    steps: list[Any] = []
    for node in graph.nodes:
        operands = [places.get(item, item) if isinstance(item, str) else repr(item) for item in node.inputs]
        places[node.name] = operands[0] if node.operation.state == "counter" else len(steps)
        steps += [] if node.operation.state == "counter" else [(node.op, operands, node.attrs)]
    return [*steps, [places.get(name, name) for name in graph.outputs]]


def _have_same_constants(one: Trace, other: Trace) -> bool:
    """The dropout of a constant gives a constant, which only its values tell from that of eval mode."""
    pairs = ((x, other.values.get(name, x)) for name, x in one.values.items())
    return all(x is y or np.array_equal(x, y, equal_nan=x.dtype.kind == "f") for x, y in pairs)
