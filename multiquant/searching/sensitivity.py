"""How much error each layer's weights would add to the model's outputs, at each width.

Rounding a part of a layer at every width tells how its own error grows. A few forward passes, with that layer rounded
and all else in float, tell how much of its error reaches the outputs.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..accuracy.isolation import float_plan, outputs_from, start
from ..accuracy.noise import OutputNoise
from ..backend_api import Array
from ..inference.predict import native
from ..ir.weights import WeightUse
from ..ptq.verdict import with_logits
from ..quant.scheme import Scheme
from ..refining.graph_sweep import GraphSweep
from ..refining.layer_problem import LayerProblem
from ..refining.rounding import Rounding, Weight, weight_error, without_samples
from ..refining.rows import ungrouped
from ..refining.samples import Split
from ..simulate.cursor import Cursor
from ..simulate.graph_model import GraphModel
from ..simulate.plan import make_plan
from .options import Options

_PROBED_BITS = (3, 4, 5)
_BROKEN = 1e6  # the error that counts for outputs that are not finite


def noise_power(expected: Sequence[Sequence[Array]], found: Sequence[Sequence[Array]]) -> float:
    """Of the worst output, as a share of its power. Both have the outputs of each batch."""
    noise = OutputNoise()
    for pair in zip(expected, found, strict=True):
        noise.add(*pair)
    return 0.0 if noise.decibels is None else min(10 ** (-max(noise.decibels, -100) / 10), _BROKEN)


class Sensitivity:
    """Errors are those of a final softmax's input, if there is one. The model has to be in eval mode."""

    def __init__(self, model: GraphModel, split: Split) -> None:
        self._model, self._split = model, split
        self._plan = float_plan(with_logits(model._graph))
        self.sweep = GraphSweep(model, split, self._plan)

    @functools.cached_property
    def _expected(self) -> list[list[Array]]:
        return [outputs_from(start(self._model, self._plan, native(self._model, x))) for x in self._split.held_out]

    def of_model(self, model: GraphModel) -> float:
        """The error of another quantized form of the model, on the held-out samples."""
        plan = make_plan(with_logits(model._graph))
        found = [outputs_from(start(model, plan, native(model, x))) for x in self._split.held_out]
        return noise_power(self._expected, found)

    def of_layers(self, options: Options, on_weight: Callable[[str], None]) -> list[Array]:
        """For each of the layers, its error with each of the specs."""
        wanted, errors = {path for layer in options.layers for path in layer.paths}, {}
        for path, cursors in self.sweep.float_positions():
            if path in wanted:
                errors[path] = self._of_weight(path, cursors, options.schemes)
            on_weight(self.sweep.uses[path][0].node.name)
        return [np.sum([errors[path] for path in layer.paths], 0) for layer in options.layers]

    def _of_weight(self, path: str, cursors: Sequence[Cursor], schemes: Sequence[Scheme]) -> Array:
        weight = self.sweep.weight(path)
        fitted, held_out = self.sweep.rows(path, weight, cursors, cursors)
        if fitted is None:
            rounded: Callable[[Scheme], Rounding] = functools.partial(without_samples, weight)
            own = [weight_error(weight, rounded(scheme)) for scheme in schemes]
        else:
            problem = LayerProblem.of(weight, fitted, held_out or fitted)
            rounded, own = (
                problem.quickly_rounded,
                [problem.part.error(problem.part.quickly_rounded(x)) for x in schemes],
            )
        gains = []
        for scheme, error in zip(schemes, own, strict=True):
            if scheme.bits in _PROBED_BITS and error > 0:
                replace = functools.partial(self._operands, weight, rounded(scheme))
                found = [
                    _outputs(cursor, self.sweep.uses[path], replace) for cursor in cursors[len(self._split.fitted) :]
                ]
                gains.append(noise_power(self._expected, found) / error)
        # More bits never do worse, whatever a small sample says.
        return np.minimum.accumulate(np.nan_to_num(own, posinf=_BROKEN)) * (np.mean(gains) if gains else 0.0)

    def _operands(self, weight: Weight, rounding: Rounding, use: WeightUse, given: tuple[Any, ...]) -> tuple[Any, ...]:
        """A node's operands, with the rounded weight and its corrected bias."""
        operands, gain = list(given), np.where(weight.inner == 0, 0, 1 / weight.inner).astype(np.float32)
        operands[use.index] = native(self._model, ungrouped(rounding.values(), weight.values.shape) * gain)
        if weight.has_bias:
            at, offset = len(use.node.operation.weights) + 1, native(self._model, rounding.bias_offset(weight))
            operands[at] = offset if operands[at] is None else operands[at] + offset
        return tuple(operands)


def _outputs(cursor: Cursor, uses: Sequence[WeightUse], replace: Callable[[WeightUse, Any], Any]) -> list[Array]:
    for use in uses:
        cursor = cursor.before(use.node.name)
        cursor = cursor.step(replace(use, cursor.operands()))
    return outputs_from(cursor)
