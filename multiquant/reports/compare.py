"""Finding the nodes at which quantization costs accuracy."""

import glob
import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from .._base import InvalidType, InvalidValue, trees
from ..backend_api import Array, is_float, to_numpy
from ..config.config import Config
from ..frontends.trace import trace
from ..inference.batches import Batches
from ..inference.predict import evaluating, native, refusing_unseen_ranges
from ..ir.graph import QuantizerInfo, states_by_owner
from ..ir.names import scopes_of
from ..nn import state
from ..ops.record import Scale
from ..quant.codes import activation_grid
from ..quant.grids import SCALE_FLOOR
from ..quant.spec import ROLES
from ..simulate.cursor import Cursor
from ..simulate.graph_model import GraphModel
from ..workflow.quantize import quantize
from .comparison import Comparison
from .isolation import Isolation
from .rows import Row, graph_rows
from .statistics import ActivationHistogram, Noise

# Every node's result for a batch is kept in memory, so batches are limited to this many input values.
_INPUT_VALUES = 2**19
# Overrides are suggested for the few nodes that cause most of the error, unless their SQNR is high enough.
_MOST_SUGGESTIONS, _SHARE_OF_ERROR, _HARMLESS_DB = 5, 0.95, 35.0
_DB_PER_BIT, _NOTABLE_CLIPPING = 6.0, 1e-3


def compare(reference: Any, model: Any, inputs: Any) -> Comparison:
    """Measure each node's quantization error (SQNR), and suggest overrides for the worst.

    The rest of the model runs once more for each quantized node, so a few hundred samples are plenty.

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
    measurement, first = _Measurement(model), None
    for batch in _batches(model, inputs):
        if first is None:
            first = batch
            if reference is None:
                reference = quantize(model, Config("float", "float"), example=batch)
            reference = reference if isinstance(reference, GraphModel) else trace(reference, batch)
        measurement.add(reference, batch)
    rows = measurement.rows()
    overrides = measurement.suggestions(rows, first)
    return Comparison(rows, measurement.output.decibels, overrides, measurement.samples, measurement.spreads)


def _batches(model: GraphModel, inputs: Any) -> Iterator[tuple[Array, ...]]:
    size = sum(math.prod(size or 1 for size in node.shape) for node in model._graph.inputs)
    batch_size = max(1, min(256, _INPUT_VALUES // size))
    return (batch for batch, _ in Batches(model, inputs, batch_size, labelled=False, what="inputs"))


def _run(
    model: GraphModel, batch: tuple[Array, ...], spreads: dict[str, ActivationHistogram]
) -> tuple[list[Array], dict[str, Array]]:
    """Returns the outputs, and each node's first result, keyed by `Node.result`. Also adds the batch to `spreads`."""
    results, last_names = {}, {node.name: node.result for node in model._graph.main_nodes}
    with evaluating(model), refusing_unseen_ranges(model):
        for cursor in Cursor.start(model, native(model, batch)).steps():
            results[last_names[cursor.node]] = to_numpy(trees.leaves(cursor.result)[0])
            if cursor.node in spreads:
                spreads[cursor.node].add(to_numpy(cursor.unrounded))
        return list(map(to_numpy, cursor.outputs())), results


class _Measurement:
    def __init__(self, model: GraphModel) -> None:
        self._model, self._isolation, data = model, Isolation(model), model._as_data()
        self._graph, self._summary = data.graph, graph_rows(data, quantized=True)
        self._values = data.values
        self._nodes = {node.name: node for node in data.graph.main_nodes}
        self._accumulated, self._own = defaultdict[str, Noise](Noise), defaultdict[str, Noise](Noise)
        self.output, self.samples, self.spreads = Noise(), 0, dict[str, ActivationHistogram]()
        stored = states_by_owner(data.values)
        for row in self._summary:
            node = self._nodes[row["name"]]
            if (path := node.result_quantizer) and "activations" in self._isolation.roles[node.name]:
                scheme = data.graph.quantizers[path].scheme
                self.spreads[node.name] = ActivationHistogram(
                    activation_grid(path, scheme, stored[path]) if scheme else None
                )

    def add(self, reference: GraphModel, batch: tuple[Array, ...]) -> None:
        outputs, results = _run(self._model, batch, self.spreads)
        expected_outputs, expected = _run(reference, batch, {})
        shapes = [[y.shape for y in found] for found in (expected_outputs, outputs)]
        if shapes[0] != shapes[1]:
            raise InvalidValue(
                f"The reference's outputs have the shapes {shapes[0]}, and the model's {shapes[1]}. "
                "Pass the model that was quantized as the reference."
            )
        self.samples += len(batch[0])
        _add_all(self.output, expected_outputs, outputs)
        for name, node in self._nodes.items():
            if node.result in expected and expected[node.result].shape == results[node.result].shape:
                _add_all(self._accumulated[name], [expected[node.result]], [results[node.result]])
        self._isolate(batch, {name: ROLES for name, roles in self._isolation.roles.items() if roles}, self._own)

    def _isolate(self, batch: Any, wanted: dict[str, Any], noises: dict[str, Noise]) -> None:
        with evaluating(self._model):
            inputs = native(self._model, batch)
            expected = self._isolation.outputs(inputs)
            for name, errors in self._isolation.errors(inputs, wanted):
                _add_all(noises[name], expected, [y + error for y, error in zip(expected, errors, strict=True)])

    def rows(self) -> list[Row]:
        rows = []
        for row in self._summary:
            name, spread = row["name"], self.spreads.get(row["name"], ActivationHistogram(None))
            used, available = spread.levels or (None, None)
            errors = {"sqnr_db": self._accumulated[name].decibels, "own_sqnr_db": self._own[name].decibels}
            rows.append(row | errors | {"clipped": spread.clipped, "levels": used, "levels_available": available})
        return rows

    def suggestions(self, rows: list[Row], batch: Any) -> dict[str, dict[str, str]]:
        worst = _worst(rows)
        by_role = {role: defaultdict[str, Noise](Noise) for role in ROLES}
        for role, noises in by_role.items():
            self._isolate(batch, {name: (role,) for name in worst if role in self._isolation.roles[name]}, noises)
        found: dict[str, dict[str, str]] = defaultdict(dict)
        for name, row in worst.items():
            node = self._nodes[name]
            own = {role: noises[name].decibels or 0.0 for role, noises in by_role.items() if name in noises}
            paths = {
                "weights": node.weight_quant,
                "activations": node.inner_quant.get("output", node.result_quantizer),
            }
            weight = self._values.get(str(node.inputs[1])) if node.weight_quant else None
            for role, decibels in own.items():
                limit = min(min(own.values()) + 2 * _DB_PER_BIT, max(min(own.values()), _HARMLESS_DB + _DB_PER_BIT))
                is_to_blame = decibels <= limit or (role == "activations" and _clips(row))
                info = self._graph.quantizers.get(paths[role] or "")
                if is_to_blame and info and (spec := _wider(info, decibels, row, weight)):
                    found[name][role] = spec
        return {glob.escape(name): specs for name, specs in (found | self._softmaxes_kept(found)).items()}

    def _softmaxes_kept(self, found: dict[str, dict[str, str]]) -> dict[str, dict[str, str]]:
        """Overrides that keep each softmax's spec, which a runtime may require and a layer's override would change."""
        return {
            node.name: {"activations": str(self._graph.quantizers[node.output_quant].spec)}
            for node in self._nodes.values()
            if node.operation.scale is Scale.PROBABILITY and node.output_quant and node.name not in found
            if any("activations" in found.get(scope, ()) for scope in scopes_of(node.module))
        }


def _clips(row: Row) -> bool:
    return (row["clipped"] or 0) > _NOTABLE_CLIPPING


def _worst(rows: list[Row]) -> dict[str, Row]:
    ranked = sorted((row for row in rows if row["own_sqnr_db"] is not None), key=lambda row: row["own_sqnr_db"])
    powers = [10 ** (-max(row["own_sqnr_db"], -300) / 10) for row in ranked]
    return {
        row["name"]: row
        for index, row in enumerate(ranked[:_MOST_SUGGESTIONS])
        if row["own_sqnr_db"] < _HARMLESS_DB and sum(powers[:index]) < _SHARE_OF_ERROR * sum(powers)
    }


def _add_all(noise: Noise, expected: list[Array], actual: list[Array]) -> None:
    for wanted, found in zip(expected, actual, strict=True):
        if is_float(wanted.dtype.name):
            noise.add(wanted, found)


def _wider(info: QuantizerInfo, decibels: float, row: Row, weight: Array | None) -> str | None:
    """A more precise spec to suggest, or None. It stays at 8 bits, which every runtime has, if that may be enough."""
    scheme = info.scheme
    if scheme is None or info.user_placed:
        return None
    gain = (8 - scheme.bits) * _DB_PER_BIT
    if scheme.for_weights and scheme.granularity == "tensor" and weight is not None:
        peaks = np.abs(weight).reshape(-1, weight.shape[-1]).max(0) + SCALE_FLOOR
        gain += 20 * math.log10(peaks.max() / np.median(peaks))
    clips = not scheme.for_weights and _clips(row) and scheme.rule != "minmax"
    if scheme.bits == 16 and not clips:
        return "float"
    is_enough = gain > 0 and decibels + gain > _HARMLESS_DB - 2 * _DB_PER_BIT
    bits = 8 if is_enough or (clips and scheme.bits == 8) else 16
    return (f"int{bits}/channel" if scheme.for_weights else f"uint{bits}/minmax") + "/pow2" * scheme.pow2
