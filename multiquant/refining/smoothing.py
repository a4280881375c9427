"""Moving outliers from the input of dense layers into their weights, as SmoothQuant does (arXiv:2211.10438).

The factors are powers of two, so the float model keeps its bits. They go into the gain of the norm or of the `narrow`
node before the layers.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from ..backend_api import Array
from ..nn import state
from ..passes.layer_pairs import SharedInput, shared_inputs
from ..quant.scheme import Scheme
from ..simulate.graph_model import GraphModel
from ..simulate.hooks import has_hooks
from .equalization import Channels, measure_inputs, step_of
from .graph_sweep import member, read
from .samples import Split

_STRENGTHS, _MOST_EXPONENT = (0.25, 0.375, 0.5, 0.625, 0.75), 6
# The noise is only estimated, so a small gain is not worth a change.
_LEAST_GAIN = 1.2


def smooth(model: GraphModel, split: Split) -> None:
    groups = list(shared_inputs(model._graph))
    if not groups or has_hooks(model, True):  # a hook would see other values
        return
    inputs = measure_inputs(model, split, {group.layers[0].name for group in groups})
    for group in groups:
        names = [str(layer.inputs[1]) for layer in group.layers]
        weights = [read(model, name) for name in names]
        factors = _best_factors(model, group, inputs[group.layers[0].name], weights)
        if factors is not None:
            for name in group.gains:
                state.write(member(model, name), read(model, name) * factors)
            for name, weight in zip(names, weights, strict=True):
                state.write(member(model, name), weight / factors[:, None])


def _best_factors(model: GraphModel, group: SharedInput, x: Channels, weights: Sequence[Array]) -> Array | None:
    paths = [layer.weight_quant for layer in group.layers]
    schemes: list[Scheme | None] = [model._graph.quantizers[path].scheme if path else None for path in paths]
    sizes, reach = list(map(np.abs, weights)), sum(np.square(weight, dtype=float).sum(1) for weight in weights)

    def noise(factors: Array) -> float:
        total = np.sum(step_of(group.scheme, 2 * x.peak * factors) ** 2 * reach / factors**2)
        for scheme, size in zip(schemes, sizes, strict=True):
            steps = step_of(scheme, 2.0 * (size / factors[:, None]).max(0))
            total += np.sum(steps**2) * np.sum(x.power * factors**2)
        return float(total)

    best = min(_candidates(x.peak, np.max([size.max(1) for size in sizes], 0)), key=noise, default=None)
    return best if best is not None and _LEAST_GAIN * noise(best) < noise(np.ones_like(best)) else None


def _candidates(inputs: Array, weights: Array) -> Iterator[Array]:
    """Each takes the peaks of the input's channels and of the weights' rows some way towards each other."""
    is_live = (inputs > 0) & (weights > 0)
    for strength in _STRENGTHS if is_live.any() else ():
        for share in (0.0, 1 - strength):
            exponents = share * np.log2(weights[is_live]) - strength * np.log2(inputs[is_live])
            factors = np.ones(len(inputs), np.float32)
            factors[is_live] = 2.0 ** np.clip(
                np.rint(exponents - np.median(exponents)), -_MOST_EXPONENT, _MOST_EXPONENT
            )
            yield factors
