"""Activation ranges for a refined model.

`calibrate` measures them behind weights that were rounded to nearest. A refined model stays much nearer to the float
model, so they are measured again there.
"""

from typing import Any

import numpy as np

from ..backend_api import Array
from ..inference.predict import adopt, observed, run
from ..nn import state
from ..nn.quantizer import Quantizer
from ..ptq.layers_check import approximating_quantizers
from ..ptq.ranges import unrounded
from ..ptq.verdict import with_logits
from ..quant import state as range_state
from ..quant.least_error import least_error_of_histogram
from ..quant.observers import ExtremesObserver, observer_for
from ..quant.scheme import Scheme
from ..simulate.graph_model import GraphModel
from .outputs import FloatOutputs
from .samples import Split

_SAMPLE_SIZE, _TAIL_SHARE = 2**12, 2**-9


class _ClippingObserver(ExtremesObserver):
    """Finds the extremes, and a sample for the range of least error. The tails decide that, so they are kept whole."""

    def __init__(self, scheme: Scheme) -> None:
        super().__init__(scheme, ())
        self._values, self._counts = np.empty(0, np.float32), np.empty(0)

    def add(self, x: Array) -> None:
        super().add(x)
        flat = x.ravel("K")
        sample = (
            flat[np.random.default_rng(0).integers(flat.size, size=_SAMPLE_SIZE)] if flat.size > _SAMPLE_SIZE else flat
        )
        is_finite = np.isfinite(sample)
        if not is_finite.any():
            return
        bound = np.quantile(np.abs(sample[is_finite]), 1 - _TAIL_SHARE, method="higher")
        middle, tails = sample[np.abs(sample) <= bound], flat[(flat > bound) | (flat < -bound)]
        tails = tails[np.isfinite(tails)]
        counts = np.full(middle.size, flat.size / sample.size), np.ones(tails.size)
        self._values, self._counts = _merged(
            np.concatenate([self._values, middle, tails]), np.concatenate([self._counts, *counts])
        )

    def clipped(self, share: float) -> dict[str, Array]:
        """The state for a range between the extremes, at `share` 0, and the range of least error, at 1."""
        if not self._values.size:
            return {}
        ends = np.array([min(self._low[0], 0), max(self._high[0], 0)])
        if share:
            ends += share * (least_error_of_histogram(self._scheme, self._values, self._counts) - ends)
        low, high = ends.astype(np.float32)
        seen = range_state.SETTLED if ends.any() or self._scheme.range_update == "running" else range_state.ONLY_ZEROS
        return range_state.state_for_range(self._scheme, np.asarray(low), np.asarray(high), seen)


def _merged(values: Array, counts: Array) -> tuple[Array, Array]:
    """Merge the values that agree in their first 7 bits of precision."""
    _, where = np.unique(values.astype(np.float32).view(np.uint32) >> 16, return_inverse=True)
    totals = np.bincount(where, counts)
    return (np.bincount(where, values * counts) / totals).astype(np.float32), totals


def measure_again(model: Any, split: Split, outputs: FloatOutputs) -> None:
    """Where a spec names no observer, clip as much as does best on the held-out samples, with weights in float."""
    quantizers = approximating_quantizers(model)
    measured = [q for q in quantizers if q._scheme.needs_data and q._scale_shape is not None]
    if not measured:
        return
    free = {q: _ClippingObserver(q._scheme) for q in measured if _is_free(q)}
    observers = {q: observer_for(q._scheme, q._scale_shape or ()) for q in measured if q not in free}
    with unrounded(quantizers), observed(observers | free):
        for inputs in split.batches:
            run(model, inputs)
    adopt(observers)
    for quantizer, observer in free.items() if not split.is_all else ():
        observer.add(np.array(quantizer.range))  # calibration saw the rare values of the other samples too

    whole = _of_outputs(model)

    def clip(share: float) -> None:
        for quantizer, observer in free.items():
            for name, value in observer.clipped(0.0 if quantizer in whole else share).items():
                state.write(getattr(quantizer, name), value)

    def decibels(share: float) -> float:
        clip(share)
        with unrounded(q for q in quantizers if q._scheme.for_weights):
            return outputs.decibels()

    if free:
        is_coarse = any(quantizer._scheme.bits < 8 for quantizer in free)
        clip(max((0.5, 1.0) if is_coarse else (0.0, 0.5), key=decibels))


def _of_outputs(model: Any) -> set[Quantizer]:
    """The quantizers of a graph's outputs. The largest scores decide a prediction, however rare they are."""
    if not isinstance(model, GraphModel):
        return set()
    graph = model._graph
    ends, modules = {*graph.outputs, *with_logits(graph).outputs}, state.modules(model)
    return {modules[path] for node in graph.main_nodes if node.result in ends and (path := node.result_quantizer)}


def _is_free(quantizer: Quantizer) -> bool:
    return quantizer.spec.range is None and quantizer._scheme.is_affine and quantizer._scale_shape == ()
