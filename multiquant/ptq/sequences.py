"""Calibration samples for a model that takes one frame at a time: each frame, with the state that leads up to it."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from .._base import InvalidValue, checks, quote_names
from ..accuracy.isolation import float_plan, outputs_from, start
from ..backend_api import Array
from ..inference.batches import Batches
from ..inference.predict import evaluating, native
from ..ir.graph import Node
from ..simulate.graph_model import GraphModel


def samples_for(model: Any, inputs: Any, batch_size: int, time_axis: Any) -> Batches:
    frames = inputs if time_axis is None else _Frames(model, inputs, batch_size, checks.whole(time_axis, "time_axis"))
    return Batches(model, frames, batch_size, labelled=False, what="inputs", keywords=True)


class _Frames:
    """The state starts as zeros, and comes from the float model."""

    def __init__(self, model: Any, inputs: Any, batch_size: int, axis: int) -> None:
        if not isinstance(model, GraphModel) or not model._graph.carried:
            raise InvalidValue(
                "time_axis is for a model that is called once for each time step, but this one has no record of a "
                "state. Quantize it with state=, as in state={'input_1': 'output_1'}, or leave time_axis out."
            )
        self._model, self._axis, self._carried = model, axis, model._graph.carried
        self._fed = [node for node in model._graph.inputs if node.name not in self._carried]
        what = f"inputs (with time_axis, only {quote_names(node.name for node in self._fed)}, and not the state)"
        self._sequences = Batches(model, inputs, batch_size, labelled=False, what=what, count=len(self._fed))

    def __iter__(self) -> Iterator[tuple[Array, ...]]:
        model, nodes, plan = self._model, self._model._graph.inputs, float_plan(self._model._graph)
        for sequences, _ in self._sequences:
            states: Any = (node for node in nodes if node.name in self._carried)
            now = {node.name: np.zeros((len(sequences[0]), *node.shape[1:]), node.dtype) for node in states}
            for time in range(self._length(sequences)):
                now |= {node.name: self._frame(node, x, time) for node, x in zip(self._fed, sequences, strict=True)}
                yield (inputs := tuple(now[node.name] for node in nodes))
                with evaluating(model), np.errstate(all="ignore"):
                    outputs = outputs_from(start(model, plan, native(model, inputs)))
                now |= {name: outputs[index] for name, index in self._carried.items()}

    def _length(self, sequences: tuple[Array, ...]) -> int:
        for node, x in zip(self._fed, sequences, strict=True):
            has_time = x.ndim == len(node.shape) + 1 or (
                x.ndim == len(node.shape) and node.shape[self._axis :][:1] == (1,)
            )
            if not has_time or self._axis >= x.ndim or x.shape[self._axis] != sequences[0].shape[self._axis]:
                raise InvalidValue(
                    f"With time_axis={self._axis}, {node.name!r} has shape {x.shape}, but the model takes frames of "
                    f"shape {node.shape}. Stack the frames along axis {self._axis}, as many for each input."
                )
        return sequences[0].shape[self._axis]

    def _frame(self, node: Node, x: Array, time: int) -> Array:
        return x.take([time] if x.ndim == len(node.shape) else time, self._axis)
