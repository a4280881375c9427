"""Runs a native model in both modes and at several sizes, to find what its graph can leave free."""

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..._base import Error, InvalidValue, quote_names
from ...backend_api import Array, Importer
from ...ir.graph import Graph
from ...nn import state
from ...passes.generalize import CannotTake, Mismatch
from ..built_in import operands_of_state, statistics_like_constants
from ..inventory import Inventory
from ..size_watch import SizeWatch
from ..sizes.batch import batch_dependence
from ..sizes.search import general_graph
from ..tracer import Trace, merged
from .assemble import assemble, refuse_missing
from .overwriting import overwritten
from .recorder import batch_axes
from .session import RANDOM_DRAWS, Session

INSTEAD = "Use mq.quantize_layers(model), which needs no graph."


class Probes:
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
                f"in, which has to stay free. {INSTEAD}"
            ) from None
        firsts = {False: in_eval, training: first}
        lacking = batch_dependence(firsts, lambda mode, batch, watch: self._run(batch, mode, None, watch))
        self.dropped |= dict.fromkeys(lacking)
        first, graph = general_graph([first, second], functools.partial(self._run, 2, training))
        hides_gradients = type(self._importer).call_with_gradients is not Importer.call_with_gradients
        if hides_gradients and not self._run_with_gradients(training=True):
            self._run_with_gradients(training=False)
        self._note_built_in_buffers(in_eval)
        return first, graph

    def _ignores_its_draws(self, in_eval: Trace) -> bool:
        """A model that skips layers at random often skips none, so it is given the least and the largest draws."""
        draws = (0.0, 1 - 2**-24) if RANDOM_DRAWS in self.dropped else ()
        graphs = (self._run(2, True, draw=draw).graph for draw in draws)
        return all(_without_dropout(graph) == _without_dropout(in_eval.graph) for graph in graphs)

    def _note_built_in_buffers(self, in_eval: Trace) -> None:
        """Change the buffers, and see what else changes in a trace."""
        graph, statistics = in_eval.graph, operands_of_state(in_eval.graph, "statistics")
        buffers = {name: info for name, info in self.inventory.state.items() if info.buffer}
        others = [
            name
            for name, info in buffers.items()
            if (info.dtype == "float32" and name not in statistics) or (info.dtype == "bool" and not info.shape)
            if info.shape or name not in graph.state
        ]
        if others and not self._is_same_with_other(
            others, lambda x: _without_dropout(x.graph) == _without_dropout(graph)
        ):
            what = f"scalar buffers or single numbers from buffers as state (among {quote_names(others, 3)})"
            self.dropped[f"{what}, so no state dict can change them"] = None
        names = sorted(buffers.keys() & statistics_like_constants(graph))
        if names and not self._is_same_with_other(names, lambda x: _have_same_constants(x, in_eval)):
            what = f"what it computes from BatchNorm's statistics (among {quote_names(names, 3)})"
            self.dropped[f"{what}, which becomes a constant"] = None

    def _is_same_with_other(self, names: Sequence[str], is_same: Callable[[Trace], bool]) -> bool:
        with overwritten(self._importer, {name: self.inventory.variables[name] for name in names}, _other_value):
            try:
                return is_same(self._run(2, False))
            except Error:
                return False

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
                f"Cannot trace {self.label}: it fails {when}. {INSTEAD} Its error: {str(error).strip()}"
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


def _other_value(value: Array) -> Array:
    """An array keeps its zeros, so that a mask stays the same mask."""
    return ~value if value.dtype == bool else value * 1.5 if value.size > 1 else np.abs(value) * 2 + 1


def _have_same_constants(one: Trace, other: Trace) -> bool:
    """The dropout of a constant gives a constant, which only its values tell from that of eval mode."""
    pairs = ((x, other.values.get(name, x)) for name, x in one.values.items())
    return all(x is y or np.array_equal(x, y, equal_nan=x.dtype.kind == "f") for x, y in pairs)
