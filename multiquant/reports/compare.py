"""Finding the nodes at which quantization costs accuracy."""

import math
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from .._base import AccuracyWarning, InvalidType, InvalidValue, trees
from ..accuracy.bisection import Span, bisect
from ..accuracy.branches import Branches
from ..accuracy.collapse import Collapses
from ..accuracy.decisions import with_scores
from ..accuracy.isolation import Isolation, Prefixes, float_plan, outputs_from, start
from ..accuracy.noise import Masks, Noise, OutputNoise
from ..backend_api import Array, Tensor, is_float, to_numpy
from ..config.config import Config
from ..frontends.trace import trace
from ..inference.batches import Batches
from ..inference.predict import evaluating, native, refusing_unseen_ranges
from ..ir import signature
from ..ir.graph import states_by_owner
from ..nn import refined_state, state
from ..passes.layer_pairs import layer_pairs
from ..quant.codes import activation_grid
from ..simulate.cursor import Cursor
from ..simulate.graph_model import GraphModel
from ..simulate.plan import Plan, make_plan
from ..workflow.quantize import quantize
from .comparison import Comparison
from .rows import Row, graph_rows
from .statistics import ActivationHistogram
from .suggestions import suggested_overrides

# Every node's result for a batch is kept in memory, so batches are limited to this many input values.
_INPUT_VALUES = 2**19
# A node's own error takes a run of the rest of the model. Beyond this many nodes, the harmless ones share runs.
_MOST_RUNS = 32
# A reference is unrelated if its distance from the model is this share of its standard deviation.
_UNRELATED = 0.8


def compare(reference: Any, model: Any, inputs: Any) -> Comparison:
    """Measure each node's quantization error (SQNR), and suggest overrides for the worst.

    It costs about 25 runs of the model, so a few hundred samples are plenty.

    Args:
        reference: The model before `quantize`, or None for `model`'s own weights in float.
        model: What `quantize` returned, calibrated or trained.
        inputs: Sample inputs, in the form that `predict` takes.
    """
    state.check_model(model)
    if not isinstance(model, GraphModel) or not model._graph.quantizers:
        raise InvalidType(
            f"mq.compare takes what mq.quantize returned as its second argument, but got a {type(model).__name__} "
            "without a quantized graph. Call it as compare(float_model, quantized_model, inputs)."
        )
    if reference is None and not refined_state.has_float_weights(state.modules(model)):
        raise InvalidValue(f"{refined_state.FROM_PACKED} to compare with. Pass the float model as the reference.")
    measurement = _Measurement(model)
    for batch in _batches(model, inputs):
        if reference is None:
            reference = quantize(model, Config("float", "float"), example=batch)
        if not isinstance(reference, GraphModel):
            reference = trace(reference, signature.as_example(model._graph, batch))
        measurement.add(reference, batch)
    if min(measurement.output.relative_error, measurement.drift.relative_error) > _UNRELATED:
        warnings.warn(
            f"The reference is not this model's float self: even with no quantizers, {measurement.drift.describe()}. "
            "Pass the model that was quantized or, after training, None.",
            AccuracyWarning,
            stacklevel=2,
        )
    return measurement.comparison()


def _batches(model: GraphModel, inputs: Any) -> Iterator[tuple[Array, ...]]:
    size = sum(math.prod(size or 1 for size in node.shape) for node in model._graph.inputs)
    batch_size = max(1, min(256, _INPUT_VALUES // size))
    return (batch for batch, _ in Batches(model, inputs, batch_size, labelled=False, what="inputs"))


def _first_result(cursor: Cursor) -> Array:
    return to_numpy(trees.leaves(cursor.result)[0])


def _own_decibels(prefixes: Prefixes, outputs: list[Array], masks: Sequence[Masks]) -> float:
    """Without a part for lost channels, which only some nodes would have, so that all are ranked on one scale."""
    noise = OutputNoise()
    noise.add(prefixes.outputs(0), outputs, masks)
    return noise.decibels or 0.0


class _Measurement:
    """Adds up a model's errors over batches.

    Attributes:
        output, drift: The error of the outputs against the reference, with the quantizers and without them.
    """

    def __init__(self, model: GraphModel) -> None:
        self._model, self._data = model, model._as_data()
        graph = with_scores(self._data.graph)
        self._plan = make_plan(graph)
        self._reference_plan: Plan | None = None
        self._isolation, self._branches = Isolation(graph, set()), Branches(graph)
        self._collapses, self._summary = Collapses(self._branches), graph_rows(self._data, quantized=True)
        self._accumulated, self._own = defaultdict[str, Noise](Noise), defaultdict[Span, OutputNoise](OutputNoise)
        self.output, self.drift, self._samples = OutputNoise(by_channel=True), OutputNoise(), 0
        self._first: tuple[Prefixes, Sequence[Masks]] | None = None
        modules = state.modules(model)
        self._is_refined, self._has_float_self = (
            bool(refined_state.refined(modules)),
            refined_state.has_float_weights(modules),
        )
        self._spreads: dict[str, ActivationHistogram] = {}
        stored, shown = states_by_owner(self._data.values), {row["name"] for row in self._summary}
        for node in (node for node in graph.main_nodes if node.name in shown):
            if (path := node.result_quantizer) and "activations" in self._isolation.roles.get(node.name, ()):
                scheme = graph.quantizers[path].scheme
                grid = activation_grid(path, scheme, stored[path]) if scheme else None
                self._spreads[node.name] = ActivationHistogram(grid)

    def add(self, reference: GraphModel, batch: tuple[Array, ...]) -> None:
        expected, results = {}, {node.name: node.result for node in reference._graph.main_nodes}
        self._reference_plan = self._reference_plan or make_plan(with_scores(reference._graph))
        with evaluating(reference), refusing_unseen_ranges(reference):
            for cursor in start(reference, self._reference_plan, native(reference, batch)).steps():
                expected[results[cursor.node]] = _first_result(cursor)
            expected_outputs = outputs_from(cursor)
        with evaluating(self._model), refusing_unseen_ranges(self._model):
            inputs = native(self._model, batch)
            if self._is_refined and self._has_float_self:
                expected |= self._of_rescaled_nodes(inputs)
            outputs = self._run(start(self._model, self._plan, inputs), expected)
            shapes = [[y.shape for y in found] for found in (expected_outputs, outputs)]
            if shapes[0] != shapes[1]:
                raise InvalidValue(
                    f"The reference's outputs have the shapes {shapes[0]}, and the model's {shapes[1]}. "
                    "Pass the model that was quantized as the reference."
                )
            prefixes, masks = Prefixes(self._isolation, self._model, inputs), self._branches.output_masks()
            self._isolate(prefixes, masks)
            self.drift.add(expected_outputs, prefixes.outputs(0))
        self.output.add(expected_outputs, outputs, masks)
        self._samples += len(batch[0])

    def _of_rescaled_nodes(self, inputs: Sequence[Tensor]) -> dict[str, Array]:
        """`refine` may have scaled channels up in one layer and down in the next, which the reference has not."""
        graph = self._data.graph
        names, nodes = {name for pair in layer_pairs(graph) for name in pair.scaled}, graph.by_name()
        cursors = start(self._model, float_plan(graph), inputs).steps() if names else ()
        return {nodes[cursor.node].result: _first_result(cursor) for cursor in cursors if cursor.node in names}

    def _run(self, first: Cursor, expected: dict[str, Array]) -> list[Array]:
        for node, cursor in self._branches.walk(first):
            self._collapses.add(node, cursor)
            y, wanted = _first_result(cursor), expected.get(node.result)
            if wanted is not None and wanted.shape == y.shape and is_float(wanted.dtype.name):
                self._accumulated[node.name].add(wanted, y)
            if node.name in self._spreads:
                self._spreads[node.name].add(to_numpy(cursor.unrounded))
        return outputs_from(cursor)

    def _isolate(self, prefixes: Prefixes, masks: Sequence[Masks]) -> None:
        def error(first: int, stop: int) -> float:
            return -_own_decibels(prefixes, prefixes.with_error_of(first, stop), masks)

        self._first = self._first or (prefixes, masks)
        for span in list(self._own) or bisect(len(self._isolation.roles), _MOST_RUNS, error):
            self._own[span].add(prefixes.outputs(0), prefixes.with_error_of(*span), masks)

    def _own_by_role(self, name: str) -> dict[str, float]:
        assert self._first is not None
        (prefixes, masks), index = self._first, list(self._isolation.roles).index(name)
        with evaluating(self._model):
            outputs = {role: prefixes.with_error_of_role(index, role) for role in self._isolation.roles[name]}
        return {role: _own_decibels(prefixes, y, masks) for role, y in outputs.items()}

    def _rows(self) -> list[Row]:
        names, own = list(self._isolation.roles), dict[str, tuple[float | None, int]]()
        for (first, stop), noise in self._own.items():
            each = None if noise.decibels is None else noise.decibels + 10 * math.log10(stop - first)
            own |= dict.fromkeys(names[first:stop], (each, stop - first))
        rows = []
        for row in self._summary:
            name, spread = row["name"], self._spreads.get(row["name"], ActivationHistogram(None))
            (used, available), (decibels, count) = spread.levels or (None, None), own.get(name, (None, None))
            errors = {"sqnr_db": self._accumulated[name].decibels, "own_sqnr_db": decibels, "measured_among": count}
            rows.append(row | errors | {"clipped": spread.clipped, "levels": used, "levels_available": available})
        return rows

    def comparison(self) -> Comparison:
        rows, collapses = self._rows(), self._collapses.found()
        overrides = suggested_overrides(self._data, rows, self._own_by_role, collapses)
        notes = [collapse.cause for collapse in collapses]
        if not self._has_float_self:
            notes.append(
                f"{refined_state.FROM_PACKED}, so each node's own error and the overrides leave out that of its "
                "weights. A node's accumulated error is too high if refine has rescaled its channels."
            )
        elif any("weights" in specs for specs in overrides.values()):
            notes.append(
                "mq.search can choose the bits of each layer for a given size."
                if self._is_refined
                else "The weights are rounded to nearest. mq.refine chooses better codes, without more bits."
            )
        return Comparison(rows, self.output, overrides, notes, self._samples, self._spreads)
