"""From an ONNX file to a graph that takes as many sizes as it is right at, checked against ONNX Runtime."""

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..._base import Error, InvalidValue
from ...backend_api import Array, Shape
from ...ir import validation
from ...ir.graph import Graph
from ...ir.model import Model
from ...ir.shapes import placeholder
from ...passes.generalize import CannotTake, Mismatch
from ...passes.merge_patterns import merge_patterns
from ...passes.recognizing import recognize
from ...passes.simplify import simplify
from ...targets.runtimes.process import RuntimeFailed, opened
from ..example import Example
from ..native.assemble import trace_of
from ..native.check import EXACT, ROUGH, difference, evaluate
from ..native.recorder import Missing, Recorder, batch_axes
from ..size_watch import SizeWatch
from ..sizes.search import general_graph
from ..symbol import ModuleCall, Symbol
from ..tracer import Trace, merged
from . import reading
from .fixed_batch import FixedBatch
from .interpreter import Interpreter, Unreadable, check_ops
from .ports import Port, ports_of
from .program import Body, body_of
from .tidying import tidied
from .variables import Variables

_LARGE_BATCH = 1025


def import_onnx(path: Path, example: Any) -> Model:
    label, proto = repr(str(path)), reading.read(path)
    try:
        with np.errstate(all="ignore"):
            body = tidied(body_of(proto.graph, reading.opset_of(proto)))
    except Exception as error:
        problem = f"an operator {error}" if isinstance(error, Missing) else f"{error!s:.200}"
        raise InvalidValue(
            f"{label} is damaged, or its constants cannot be computed ({problem}). Export it again."
        ) from error
    check_ops(body, label)
    ports = ports_of(proto.graph, body, example, label)
    tracer, oracle = _Tracer(body, ports, label), _Oracle(proto, ports, label)
    if (size := ports[0].declared[0]) is None:
        model = _finished(*tracer.for_any_batch(1), ports)
        oracle.check(model, [2])
    else:
        model = _of_fixed_batch(tracer, oracle, ports, size)
    if example is None and model.graph.fixed_size and any(None in port.declared[1:] for port in ports):
        shapes = ", ".join(str(port.shape[1:]) for port in ports)
        warnings.warn(
            f"The graph of {label} takes only samples of shape {shapes}. For others, pass example=.", stacklevel=3
        )
    return model


def _of_fixed_batch(tracer: "_Tracer", oracle: "_Oracle", ports: list[Port], size: int) -> Model:
    own = tracer.at_own_batch()
    if {port.declared[0] for port in ports} == {size}:
        with contextlib.suppress(Error):
            model = _finished(*tracer.for_any_batch(size), ports)
            oracle.check(model, [size, size])
            return model
    model = _finished(own, dataclasses.replace(own.graph, fixed_size=True), ports)
    oracle.check(model, [None])
    warnings.warn(
        f"{oracle.label} works only on a first axis of size {size}, so its graph does too, and most calls other than "
        "predict will refuse it. Export the model again with a free batch axis first.",
        stacklevel=4,
    )
    return model


def _finished(trace: Trace, graph: Graph, ports: list[Port]) -> Model:
    model = merge_patterns(simplify(Model(graph, trace.values)))
    model = recognize(Example(keywords=tuple(port.name for port in ports)).named(model))
    validation.check(model.graph)
    return model


class _Tracer:
    def __init__(self, body: Body, ports: list[Port], label: str) -> None:
        self._body, self._ports, self._label, self._variables = body, ports, label, Variables()
        self._batch_axes: dict[int, int] = {}
        self._own_shapes: dict[str, Shape] | None = None
        self._example: dict[str, Any] = {}
        self._last: Interpreter

    def at_own_batch(self) -> Trace:
        trace = self._run([(port.declared[0] or 1, *port.shape[1:]) for port in self._ports], None, None)
        self._own_shapes = self._last.shapes
        return trace

    def for_any_batch(self, unit: int) -> tuple[Trace, Graph]:
        """`unit` is the file's batch size, or 1 if that is free."""
        trace_at = functools.partial(self._at, unit)
        first, made = trace_at(2), self._last.recorder.made_shapes
        self._example = self._last.arrays
        second = trace_at(3)
        if found := batch_axes(made, self._last.recorder.made_shapes):
            self._batch_axes = found
            first, second = trace_at(2), trace_at(3)
        if self._own_shapes is None:
            self._check_branches()
        try:
            graph = merged([first, second])
        except Mismatch as mismatch:
            where = f" at {mismatch.node.name!r}" if mismatch.node else ""
            raise InvalidValue(
                f"Cannot read {self._label}: it computes with the size of its first axis{where}, and a graph needs a "
                "free batch there. Export the model with the batch first, or with a batch of 1."
            ) from None
        if unit > 1 or not any(None in port.declared[1:] for port in self._ports):
            return first, dataclasses.replace(graph, fixed_size=True)
        return general_graph([first, second], functools.partial(trace_at, 2))

    def _check_branches(self) -> None:
        usual = self._last.branches
        for size in (1, _LARGE_BATCH) if usual else ():
            with contextlib.suppress(Error):  # the branches up to a failure still tell
                self._at(1, size)
            if any(a != b for a, b in zip(usual, self._last.branches, strict=False)):
                raise InvalidValue(
                    f"Cannot read {self._label}: an If takes another branch for a batch of {size} than for one of 2, "
                    "and a graph is the same for all. Export the model with a batch of 1."
                )

    def _at(
        self, unit: int, factor: int, shapes: Sequence[Shape] | None = None, watch: SizeWatch | None = None
    ) -> Trace:
        shapes, own_shapes = shapes or [port.shape[1:] for port in self._ports], self._own_shapes
        if own_shapes is not None and list(shapes) != [port.shape[1:] for port in self._ports]:
            self._run([(unit, *shape) for shape in shapes], None, None)
            own_shapes = self._last.shapes
        fixed_batch = None if own_shapes is None else FixedBatch(own_shapes, unit, factor)
        return self._run([(unit * factor, *shape) for shape in shapes], fixed_batch, watch)

    def _run(self, shapes: Sequence[Shape], fixed_batch: FixedBatch | None, watch: SizeWatch | None) -> Trace:
        r = Recorder(ModuleCall("", self._label, False), self._batch_axes, training=False)
        r.watch, self._last = watch, Interpreter(r, self._variables, self._label, self._example, fixed_batch)
        for port, shape in zip(self._ports, shapes, strict=True):
            attrs = {"holds_bytes": True} if port.file_dtype == np.uint8 else {}
            r.inputs.append(r.add("input", (), attrs, placeholder(shape, port.dtype)))
        pairs = zip(self._ports, r.inputs, strict=True)
        inputs = [x * 1.0 if port.file_dtype.kind == "f" and port.dtype == "int64" else x for port, x in pairs]
        try:
            with np.errstate(all="ignore"):
                outputs = self._last.run(self._body, inputs)
        except CannotTake as error:
            if any(port.given is None and None in port.declared[1:] for port in self._ports):
                raise CannotTake(f"{error} It was tried on made-up sizes, so pass example=.") from error
            raise
        if not all(isinstance(y, Symbol) and y.from_input for y in outputs):
            raise Unreadable(f"Cannot read {self._label}: an output is no tensor that depends on the inputs' values.")
        result = outputs[0] if len(outputs) == 1 else dict(zip(self._body.outputs, outputs, strict=True))
        variables = self._variables
        trace = trace_of(r, variables.values, variables.state, variables.modules, result, keeps_unused=False)[0]
        return dataclasses.replace(trace, shapes={name: node.shape for name, node in r.nodes.items()})


class _Oracle:
    """Runs the file on ONNX Runtime."""

    def __init__(self, proto: Any, ports: list[Port], label: str) -> None:
        self._proto, self._ports, self.label = proto, ports, label
        is_half = any(x.data_type == x.FLOAT16 for x in proto.graph.initializer)
        self._tolerance = ROUGH if is_half or any(port.file_dtype == np.float16 for port in ports) else EXACT
        names = {port.name for port in ports}
        for index in reversed(range(len(proto.graph.input))):  # old exporters list the weights too
            if proto.graph.input[index].name not in names:
                del proto.graph.input[index]

    def check(self, model: Model, batches: Sequence[int | None]) -> None:
        """The graph gets all these batches as one. A size of None is the file's own."""
        parts = [
            [
                port.samples(size or port.declared[0] or 1, seed * len(self._ports) + i)
                for i, port in enumerate(self._ports)
            ]
            for seed, size in enumerate(batches)
        ]
        try:
            with opened("onnx_runtime", self._proto.SerializeToString(), True) as session:
                runs = [
                    session.run([x.astype(p.file_dtype) for x, p in zip(part, self._ports, strict=True)])
                    for part in parts
                ]
        except RuntimeFailed as error:
            warnings.warn(f"The graph of {self.label} has not been checked on ONNX Runtime. {error}", stacklevel=4)
            return
        if len(runs) > 1 and not all(np.ndim(y) for y in runs[0]):
            raise InvalidValue(f"An output of {self.label} has no batch axis.")
        found = evaluate(model.graph, model.values, {}, _joined(parts))
        if problem := difference(found, _joined(runs), self._tolerance):
            raise InvalidValue(
                f"Cannot read {self.label}: on a sample, the graph's {problem}, against ONNX Runtime. If the model "
                "takes only certain values, pass example=. Otherwise, quantize it in the framework that it comes from."
            )


def _joined(parts: Sequence[Sequence[Array]]) -> list[Array]:
    return [np.concatenate(column) if len(column) > 1 else column[0] for column in zip(*parts, strict=True)]
