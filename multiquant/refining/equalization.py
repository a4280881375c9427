"""Cross-layer equalization: scaling a channel up in one layer and down in the next.

The float model computes the same, but channels that share one scale use it more evenly. For each pair of layers, a
few sets of factors are compared by the rounding noise that they would leave in the second layer's outputs.

Papers: Nagel et al. 2019, arXiv:1906.04721; Xiao et al. 2022 (SmoothQuant), arXiv:2211.10438.
"""

import dataclasses
import functools
from collections.abc import Iterator

import numpy as np

from ..accuracy.isolation import float_plan, start
from ..backend_api import Array
from ..inference.batches import select, size_of
from ..inference.predict import native
from ..ir.graph import Node
from ..ir.weights import GraphWeights
from ..nn import state
from ..passes.layer_pairs import LayerPair, layer_pairs
from ..quant.scheme import Scheme
from ..simulate.graph_model import GraphModel
from ..simulate.hooks import has_hooks
from .graph_sweep import member, read
from .rows import on_host
from .samples import Split

_SAMPLES, _ROUNDS, _MOST_FACTOR = 32, 2, 32.0
# The noise is only estimated, so a small gain is not worth a change.
_LEAST_GAIN = 2.0


@dataclasses.dataclass
class Channels:
    """The greatest magnitude and the mean square of each channel of a layer's input."""

    peak: Array
    power: Array


def equalize(model: GraphModel, split: Split) -> None:
    pairs = list(layer_pairs(model._graph))
    if not pairs or has_hooks(model, True):  # a hook would see other values
        return
    inputs = measure_inputs(model, split, {node.name for pair in pairs for node in (pair.first, pair.second)})
    weights = GraphWeights(model._graph)
    for pair in pairs * _ROUNDS:
        noise = _Noise(model, weights, pair, inputs[pair.first.name], inputs[pair.second.name])
        factors = min(noise.candidates(), key=noise.of, default=None)
        if factors is not None and _LEAST_GAIN * noise.of(factors) < noise.of(np.ones_like(factors)):
            _apply(model, pair, factors.astype(np.float32))
            channels = inputs[pair.second.name]
            channels.peak, channels.power = channels.peak * factors, channels.power * factors**2


def measure_inputs(model: GraphModel, split: Split, names: set[str]) -> dict[str, Channels]:
    found: dict[str, Channels] = {}
    plan, left = float_plan(model._graph), _SAMPLES
    for inputs in split.fitted:
        if left <= 0:
            break
        batch = select((inputs, None), slice(left))
        cursor, left = start(model, plan, native(model, batch[0])), left - size_of(batch)
        for position, step in enumerate(plan.steps):
            if step.name in names:
                cursor = cursor.at(position)
                x = on_host(cursor.operands()[0])
                x, axes = (
                    (x if np.isfinite(x.sum()) else np.nan_to_num(x, posinf=0, neginf=0)),
                    tuple(range(x.ndim - 1)),
                )
                peak = np.maximum(x.max(axes, initial=0), -x.min(axes, initial=0)).astype(float)
                power = np.square(x).mean(axes).astype(float) * size_of(batch) / _SAMPLES
                earlier = found.get(step.name, Channels(0 * peak, 0 * peak))
                found[step.name] = Channels(np.maximum(earlier.peak, peak), earlier.power + power)
    for channels in found.values():
        channels.power *= _SAMPLES / (_SAMPLES - left)
    return found


def _by_input_channel(weight: Array, node: Node) -> Array:
    """As (taps, groups, input channels of a group, outputs of a group)."""
    groups = node.attrs.get("groups", 1)
    return weight.reshape(-1, weight.shape[-2], groups, weight.shape[-1] // groups).transpose(0, 2, 1, 3)


def _apply(model: GraphModel, pair: LayerPair, factors: Array) -> None:
    for name in pair.gains:
        state.write(member(model, name), read(model, name) * factors)
    name = str(pair.second.inputs[1])
    weight = read(model, name)
    grouped = _by_input_channel(weight, pair.second)
    scaled = grouped / factors.reshape(*grouped.shape[1:3], 1)
    state.write(member(model, name), scaled.transpose(0, 2, 1, 3).reshape(weight.shape))


class _Noise:
    """The power of the rounding errors in a pair's outputs, if each error is uniform within its step."""

    def __init__(
        self, model: GraphModel, weights: GraphWeights, pair: LayerPair, given: Channels, between: Channels
    ) -> None:
        graph, nodes, reader = model._graph, model._graph.by_name(), functools.partial(read, model)

        def folded(node: Node) -> Array:
            norm = nodes[node.fused[0]] if node.fused and nodes[node.fused[0]].operation.folds else None
            factor = weights.factor(norm, reader)
            return np.abs(_by_input_channel(reader(str(node.inputs[1])) * (1 if factor is None else factor), node))

        first, second = folded(pair.first), folded(pair.second)
        paths = pair.first.weight_quant, pair.second.weight_quant
        self._first, self._second = (graph.quantizers[path].scheme if path else None for path in paths)
        self._between, self._channels, self._second_taps = pair.between, between, len(second)
        self._first_peak = first.max((0, 2)).ravel().astype(float)
        self._first_power = len(first) * np.repeat(given.power.reshape(first.shape[1], -1).sum(1), first.shape[3])
        self._second_peak = second.max(0).astype(float)
        self._reach = np.square(second, dtype=float).sum((0, 3)).ravel()

    def candidates(self) -> Iterator[Array]:
        peak, second_peak = self._channels.peak, self._second_peak.max(2).ravel()
        for wanted in (1 / peak, second_peak / peak, 1 / self._first_peak, second_peak / self._first_peak, second_peak):
            is_live = np.isfinite(wanted) & (wanted > 0) & (peak > 0)
            if is_live.any():
                relative = np.where(is_live, wanted / np.median(wanted[is_live]), 1)
                for power in (0.25, 0.5, 1.0):
                    yield np.clip(relative**power, 1 / _MOST_FACTOR, _MOST_FACTOR)

    def of(self, factors: Array) -> float:
        errors = step_of(self._first, 2 * self._first_peak * factors) ** 2 * self._first_power
        errors = errors + step_of(self._between, self._channels.peak * factors) ** 2
        shape = (*self._second_peak.shape[:2], 1)
        steps = step_of(self._second, 2 * (self._second_peak / factors.reshape(shape)).max(1))
        powers = (self._channels.power * factors**2).reshape(shape).sum(1) * self._second_taps
        return float(np.sum(errors * self._reach / factors**2) + np.sum(steps**2 * powers))


def step_of(scheme: Scheme | None, spans: Array) -> Array:
    """The step of each channel, given the width of its range."""
    if scheme is None:
        return 0 * spans
    is_shared = scheme.granularity in ("tensor", "token")
    return (np.full_like(spans, spans.max()) if is_shared else spans) / (scheme.qmax - scheme.qmin)
