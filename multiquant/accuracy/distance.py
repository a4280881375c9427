"""The distance of any outputs, such as an exported file's, from those of a graph model's float self."""

from collections.abc import Sequence

import numpy as np

from ..backend_api import Array, Tensor
from ..nn import refined_state, state
from ..simulate.cursor import Cursor
from ..simulate.graph_model import GraphModel
from .branches import Branches
from .collapse import Collapse, Collapses
from .decisions import Decisions, with_scores
from .isolation import float_plan, outputs_from, start
from .noise import FAR_OFF, OutputNoise

_MOST_DB = 200.0  # JSON has no infinity


class FloatDistance:
    """Adds up over batches. The model has to be in eval mode."""

    def __init__(self, model: GraphModel, finds_collapses: bool) -> None:
        self._model, self._plan, self._finds_collapses = model, float_plan(model._graph), finds_collapses
        self._branches, self._noise = Branches(with_scores(model._graph)), OutputNoise(by_channel=True)
        self._collapses, self.decisions = Collapses(self._branches), Decisions()

    def add(self, inputs: Sequence[Tensor], outputs: Sequence[Array]) -> None:
        for _, cursor in self._branches.walk(start(self._model, self._plan, inputs)):
            last = cursor
        expected = outputs_from(last)
        self._noise.add(expected, outputs, self._branches.output_masks())
        self.decisions.add(expected, outputs)
        if self._finds_collapses:
            for node, cursor in self._branches.walk(Cursor.start(self._model, inputs)):
                self._collapses.add(node, cursor)

    def harmful_collapses(self) -> list[Collapse]:
        return self._collapses.found(inner_softmaxes=self._noise.relative_error >= FAR_OFF)

    @property
    def decibels(self) -> float | None:
        """None if the model no longer has its float weights."""
        lowest = self._noise.decibels if refined_state.has_float_weights(state.modules(self._model)) else None
        return None if lowest is None else float(np.clip(lowest, -_MOST_DB, _MOST_DB))
