"""Where a forward pass spends its time."""

import functools
import json
import os
import time
from typing import Any

from .._base import atomic
from ..backend_api import Function, Tensor
from ..inference.batches import Batches
from ..inference.predict import run
from ..ir.names import join
from ..nn import quantizer_factory, state
from ..nn.module import RUNTIME
from ..nn.quantizer import Quantizer
from ..simulate.graph_model import GraphModel
from ..simulate.watching import Watcher, state_restored, watching


def profile(model: Any, inputs: Any, path: str | os.PathLike[str]) -> None:
    """Time the forward pass on each batch, eagerly and in the model's mode, and write a Chrome trace.

    Events have the category "batch", "module", "node" or "quantizer", and nest in that order. A first
    pass warms up and is not timed. The model's state is restored afterwards.

    Args:
        inputs: Sample inputs, in the form that `predict` takes.
        path: A .json file, which Perfetto and chrome://tracing open.
    """
    state.check_model(model)
    target, clock = atomic.check_writable(path), _Clock(model)
    with state_restored(model), RUNTIME.no_gradients(), watching(model, clock):
        for index, (batch, _) in enumerate(Batches(model, inputs, 128, labelled=False, what="inputs", keywords=True)):
            forward = functools.partial(run, model, batch)
            if index == 0:
                forward()
                clock.events.clear()
            clock.timed("batch", f"batch {index}", forward)
    atomic.write(target, json.dumps({"traceEvents": clock.events, "displayTimeUnit": "ms"}).encode())


class _Clock(Watcher):
    def __init__(self, model: Any) -> None:
        self.events: list[dict[str, Any]] = []
        self._custom_quantizers, self._origin = quantizer_factory.quantizers(model), time.perf_counter_ns()
        self._graph, self._node_start = "", 0.0

    def _now(self) -> float:
        RUNTIME.wait()
        return (time.perf_counter_ns() - self._origin) // 1000

    def _add(self, category: str, name: str, start: float) -> float:
        end = self._now()
        self.events.append(
            {"name": name, "cat": category, "ph": "X", "ts": start, "dur": end - start, "pid": 0, "tid": 0}
        )
        return end

    def timed(self, category: str, name: str, work: Function) -> Any:
        start = self._now()
        result = work()
        self._add(category, name, start)
        return result

    def module(self, path: str, module: Any, forward: Function, arguments: Any) -> Any:
        if isinstance(module, Quantizer):
            return forward()
        start = self._now()
        if isinstance(module, GraphModel):
            self._graph, self._node_start = path, start
        result = forward()
        self._add("quantizer" if path in self._custom_quantizers else "module", path or "model", start)
        return result

    def quantizer(self, path: str, quantize: Function) -> Any:
        return self.timed("quantizer", path, quantize)

    def finished(self, node: str, y: Tensor) -> None:
        self._node_start = self._add("node", join(self._graph, node), self._node_start)
