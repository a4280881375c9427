"""The check that ends the calibration of a model without a graph, such as one from `quantize_layers`."""

import functools
import glob
import math
from collections.abc import Collection
from typing import Any

import numpy as np

from .._base import trees
from ..accuracy.bisection import bisect
from ..accuracy.decisions import Decisions
from ..accuracy.isolation import is_part_of_design
from ..accuracy.noise import FAR_OFF, OutputNoise, noise_of, percent
from ..backend_api import Array, backend_of, is_float, to_numpy
from ..inference.batches import Batch, is_array, select, size_of
from ..inference.predict import observed, run
from ..ir.names import place_of
from ..nn import layer_adapters, state
from ..nn.quantizer import Quantizer
from ..simulate.graph_model import GraphModel
from .bypass_check import check_also_read, check_bypassed
from .fixes import without_more_bits
from .head_check import check_head
from .ranges import unrounded
from .samples import evenly, sample_count

_MOST_VALUES = 2**23


def approximating_quantizers(model: Any) -> dict[Quantizer, str]:
    """The quantizers that the float model lacks, with their paths. An author's sign function, say, belongs to it."""
    modules = state.modules(model)
    if isinstance(model, GraphModel):
        infos = model._graph.quantizers
        return {modules[path]: path for path, info in infos.items() if info.spec and not is_part_of_design(info)}
    placed = _placed(model)
    return {
        q: path for path, q in modules.items() if isinstance(q, Quantizer) and (id(q) in placed or q._scheme.is_affine)
    }


def _placed(model: Any) -> set[int]:
    """The ids of the quantizers that `quantize_layers` made."""
    layers = state.modules(model).values()
    return {id(getattr(layer, site.slot)) for layer in layers for site in layer_adapters.sites_in_use(layer) or ()}


def check_layers(model: Any, batch: Batch, as_given: Batch, total: int) -> str | None:
    """The text of a warning, or None if the model is close to its float self on some of `batch`.

    Args:
        as_given: A batch that the model is known to take.
        total: The number of all samples.
    """
    paths = approximating_quantizers(model)
    if not paths or isinstance(model, Quantizer):
        return None
    count = min(size_of(batch), sample_count(total, batch))
    is_by_sample = all(x.shape[:1] == (size_of(batch),) for x in trees.leaves(batch[0]) if is_array(x))
    few = select(batch, evenly(size_of(batch), count)) if is_by_sample else batch
    try:
        runs = Runs(model, few, paths)
    except Exception:  # any model can be here, also one that takes a fixed batch size
        runs = Runs(model, as_given, paths)
    if not all(np.isfinite(y).all() or not np.isnan(y).any() for y in runs.expected):
        return "The model's outputs hold NaN even in float. Check the inputs and the weights."
    if problem := check_bypassed(model, runs.order, lambda: runs.noise(()).relative_error):
        return problem
    if problem := check_head(model, runs.expected, runs.outputs):
        return problem
    if not any(is_float(y.dtype.name) for y in runs.expected):
        return _check_decisions(runs)
    noise = runs.noise(runs.order)
    if noise.relative_error < FAR_OFF or runs.are_random():
        return check_also_read(model, runs.order, lambda: runs.noise(()).relative_error)
    worst = runs.worst()
    fix = _fix(runs, worst, paths[worst], id(worst) in _placed(model))
    if advice := without_more_bits(model, worst.role == "weights", is_low_bit=False):
        fix = f"{fix} {advice}"
    return (
        f"The quantized model is far from the float model: {noise.describe()}. Much of it comes from the "
        f"'{worst.spec}' {worst.role} at {place_of(paths[worst])}. {fix}"
    )


class Runs:
    """Runs a model on one batch with some of its quantizers. `order` lists them as they are first called."""

    def __init__(self, model: Any, batch: Batch, quantizers: Collection[Quantizer]) -> None:
        self._model, self._inputs, self._quantizers = model, batch[0], quantizers
        called: dict[Quantizer, None] = {}
        with observed({q: _Caller(called, q) for q in quantizers}):
            self.expected = self._outputs()
        self.order = list(called)

    def _outputs(self) -> list[Array]:
        return [_some_rows(y) for y in trees.leaves(run(self._model, self._inputs)) if is_array(y)]

    def outputs(self, active: Collection[Quantizer]) -> list[Array]:
        with unrounded(set(self._quantizers).difference(active)):
            found = self._outputs()
        # Outputs whose shapes depend on the values, such as detections, cannot be compared.
        is_alike = [y.shape for y in found] == [y.shape for y in self.expected]
        return found if is_alike else self.expected

    def noise(self, active: Collection[Quantizer]) -> OutputNoise:
        return noise_of(self.expected, self.outputs(active))

    def are_random(self) -> bool:
        """Without a graph, only a second run shows that a model draws random numbers in eval mode."""
        return self.noise(()).relative_error > FAR_OFF / 10

    def worst(self) -> Quantizer:
        prefix = functools.cache(lambda count: self.outputs(self.order[:count]))

        def error(first: int, stop: int) -> float:
            triples = zip(self.expected, prefix(first), prefix(stop), strict=True)
            changed = [y + (new.astype(np.float64) - old) for y, old, new in triples]
            return noise_of(self.expected, changed).relative_error

        spans = bisect(len(self.order), max(4, math.ceil(math.log2(len(self.order))) + 2), error)
        return self.order[max((span for span in spans if span[1] == span[0] + 1), key=lambda span: error(*span))[0]]


def _check_decisions(runs: Runs) -> str | None:
    quantized, again = Decisions(), Decisions()
    quantized.add(runs.expected, runs.outputs(runs.order))
    if not quantized.are_far_off:
        return None
    again.add(runs.expected, runs.outputs(()))
    if again.are_far_off:  # the model draws random numbers
        return None
    return quantized.warning()


def _some_rows(y: Any) -> Array:
    """An output, or if it is as large as a language model's, rows from all over it."""
    size, b = math.prod(y.shape), backend_of(y)
    if size <= _MOST_VALUES or y.ndim < 2:
        return to_numpy(y)
    return to_numpy(b.reshape(y, (-1, y.shape[-1]))[:: size // _MOST_VALUES | 1])


class _Caller:
    def __init__(self, called: dict[Quantizer, None], quantizer: Quantizer) -> None:
        self._called, self._quantizer = called, quantizer

    def add(self, x: Array) -> None:
        self._called[self._quantizer] = None


def _fix(runs: Runs, worst: Quantizer, path: str, is_from_config: bool) -> str:
    if not is_from_config:
        return "Give that quantizer more bits, or fine-tune with mq.fit."
    layer, role = glob.escape(path.rpartition(".")[0]) or "*", worst.role
    other = "activations" if role == "weights" else "weights"
    for advice, active in (
        (f"overrides={ ({layer: {role: 'float'}})!r} added to", [q for q in runs.order if q is not worst]),
        (f"{role}='float' in", [q for q in runs.order if q.role != role]),
        (f"{other}='float' in", [q for q in runs.order if q.role == role]),
    ):
        if (error := runs.noise(active).relative_error) < FAR_OFF:
            return (
                f"Quantize again with {advice} the config, which leaves an error of {percent(error)}. "
                "More bits or smaller groups in place of 'float' may do too, and so may fine-tuning."
            )
    return "Use more bits for both weights and activations, or fine-tune the model."
