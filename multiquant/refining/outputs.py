"""A model's distance from its float self on the held-out samples."""

import functools
import math
from collections.abc import Sequence
from typing import Any

from .._base import trees
from ..accuracy.decisions import with_scores
from ..accuracy.isolation import float_plan, start
from ..accuracy.noise import OutputNoise
from ..backend_api import Array, backend_of, to_numpy
from ..inference.batches import Inputs, is_array
from ..inference.predict import native, run
from ..ptq.layers_check import approximating_quantizers
from ..ptq.ranges import unrounded
from ..simulate.graph_model import GraphModel
from ..simulate.plan import Plan, make_plan

# Of an output with more values than this in all, such as a language model's, a part is compared.
_MOST_VALUES = 2**24


class FloatOutputs:
    """The model has to be in eval mode."""

    def __init__(self, model: Any, batches: Sequence[Inputs]) -> None:
        self._model, self._batches = model, batches
        self._run = functools.partial(run, model)
        if isinstance(model, GraphModel):
            graph = with_scores(model._graph)
            if graph.outputs != model._graph.outputs:
                self._run = functools.partial(_outputs_of, model, make_plan(graph))
            plan = float_plan(graph)
            self._expected = [self._arrays(_outputs_of(model, plan, inputs)) for inputs in batches]
        else:
            with unrounded(approximating_quantizers(model)):
                self._expected = [self._arrays(run(model, inputs)) for inputs in batches]

    def _arrays(self, outputs: Any) -> list[Array]:
        flat = [backend_of(y).reshape(y, (-1,)) for y in trees.leaves(outputs) if is_array(y)]
        # An odd stride, so that it meets every class.
        return [to_numpy(y[:: y.shape[0] * len(self._batches) // _MOST_VALUES | 1]) for y in flat]

    def decibels(self) -> float:
        """The lowest SQNR of any output of the model as it is now."""
        noise = OutputNoise()
        for inputs, expected in zip(self._batches, self._expected, strict=True):
            found = self._arrays(self._run(inputs))
            # Outputs whose shapes depend on the values, such as detections, cannot be compared.
            if [y.shape for y in found] == [y.shape for y in expected]:
                noise.add(expected, found)
        return math.inf if noise.decibels is None else noise.decibels


def _outputs_of(model: GraphModel, plan: Plan, inputs: Inputs) -> Any:
    return model._pack(start(model, plan, native(model, inputs)).outputs())
