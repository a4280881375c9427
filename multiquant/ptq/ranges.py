"""Setting quantizer ranges from sample data."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from .._base import InvalidValue
from ..backend_api import Array, Function
from ..inference.batches import Batch, select
from ..inference.predict import adopt, evaluating, observed, run
from ..ir.names import place_of
from ..nn import state
from ..quant.observers import ActivationObserver, WeightObserver, observer_for
from ..simulate.graph_model import GraphModel


def measure_ranges(model: Any, batches: Iterable[Batch], on_batch: Function | None = None) -> str | None:
    """Replace all ranges, or none if this raises. Returns the path of the first quantizer to get NaN or infinity.

    Args:
        on_batch: Is called with each batch and the model's outputs for it. Without a graph or a range to measure,
            those are None.
    """
    batches = iter(batches)
    first = next(batches)
    if isinstance(model, GraphModel):
        model._check_inputs(first[0])  # here, so that an error names the shape that was given
    with _measuring(model, {}):
        state.build_pending(model, lambda: run(model, first[0]))
        paths = {module: path for path, module in state.modules(model).items() if hasattr(module, "_observer")}
        stateful = [q for q in paths if q._scheme.range_update != "fixed" and q._scale_shape is not None]
        stateful = [q for q in stateful if not getattr(q, "_is_refined", False)]  # their codes need their scales
        before = [(q, state.state_dict(q)) for q in stateful]
    weights = {q: WeightObserver(q._scheme) for q in stateful if q._scheme.for_weights}
    observers = {q: observer_for(q._scheme, q._scale_shape or ()) for q in stateful if q._scheme.needs_data}
    in_order: dict[str, ActivationObserver] = {}
    listed = {q: _Listed(paths[q], observer, in_order) for q, observer in observers.items()}
    by_batch = dict.fromkeys(filter(_measures_whole_batches, paths), Unobserved())
    try:
        # Weights first, because the activation ranges must be measured with quantized weights.
        if not isinstance(model, GraphModel):
            with _measuring(model, weights):  # this may build a Keras model, on tensors that no observer could read
                run(model, first[0])
                adopt(weights)
        elif weights:
            with _measuring(model, {**weights, **dict.fromkeys(observers, Unobserved())}):
                run(model, select(first, slice(1))[0])
                adopt(weights)
        for batch in itertools.chain([first], batches):  # between turns, as a loader may wait for another thread
            with _measuring(model, {**by_batch, **listed}):
                outputs = run(model, batch[0]) if listed or isinstance(model, GraphModel) else None
                if on_batch is not None:
                    on_batch(batch, outputs)
        _check_some_finite(in_order)
        with _measuring(model, {}):
            adopt(observers)
    except BaseException:
        with _measuring(model, {}):
            for quantizer, values in before:
                state.load_state_dict(quantizer, values)
        raise
    return next((path for path, observer in in_order.items() if observer.has_other), None)


def _measures_whole_batches(quantizer: Any) -> bool:
    """Such a quantizer must not round during calibration, or later ranges would depend on the batches."""
    scheme = quantizer._scheme
    return scheme.rule == "dynamic" and not scheme.for_weights and scheme.granularity in ("tensor", "channel")


@contextlib.contextmanager
def _measuring(model: Any, observers: dict[Any, Any]) -> Iterator[None]:
    with evaluating(model), observed(observers), np.errstate(all="ignore"):
        yield


class Unobserved:
    """An observer that only makes its quantizer pass values on unchanged."""

    def add(self, x: Array) -> None:
        pass


def unrounded(quantizers: Iterable[Any]) -> contextlib.AbstractContextManager[None]:
    """A block in which these quantizers pass values on unchanged."""
    return observed(dict.fromkeys(quantizers, Unobserved()))


class _Listed:
    """Lists an observer when it is first called, so that a fault can be reported where it starts."""

    def __init__(self, path: str, observer: ActivationObserver, in_order: dict[str, ActivationObserver]) -> None:
        self._path, self._observer, self._in_order = path, observer, in_order

    def add(self, x: Array) -> None:
        self._in_order.setdefault(self._path, self._observer).add(x)


def _check_some_finite(observers: dict[str, ActivationObserver]) -> None:
    for path, observer in observers.items():
        if observer.has_other and not observer.has_finite:
            raise InvalidValue(
                f"Every value at {place_of(path)} is NaN or infinite, so it has no range. No range was changed. "
                "Check the inputs, and that the float model gives finite results on them."
            )
