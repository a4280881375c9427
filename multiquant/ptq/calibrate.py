"""Calibration: setting quantizer ranges from sample data, without training."""

import itertools
import warnings
from typing import Any

import numpy as np

from ..backend_api import Array
from ..inference.batches import Batches
from ..inference.predict import evaluating, observed, run
from ..nn import state
from ..nn.quantizer import Quantizer
from ..quant.observers import WeightObserver, observer_for
from ..simulate.graph_model import GraphModel

_NEGLIGIBLE = 1e-12


def calibrate(model: Any, inputs: Any, *, batch_size: int = 128) -> Any:
    """Measure every quantizer's range on `inputs` with its observer (PTQ), and return the model, changed in place.

    Earlier ranges are replaced. Weights and BatchNorm statistics do not change. QAT can continue from the new ranges.

    Args:
        inputs: An array, a tuple of arrays for a model with several inputs, a dict of them (which is
            passed as keywords), or an iterable of such batches.
    """
    state.check_model(model)
    batches = iter(Batches(model, inputs, batch_size, labelled=False, what="inputs", keywords=True))
    first = next(batches)
    state.build_pending(model, lambda: run(model, first[0]))
    quantizers = [module for module in state.modules(model).values() if hasattr(module, "_observer")]
    stateful = [q for q in quantizers if q._scheme.range_update != "fixed" and q._scale_shape is not None]
    before = [(q, state.state_dict(q)) for q in stateful]
    try:
        with evaluating(model), np.errstate(all="ignore"):
            # Weights first, because the activation ranges must be measured with quantized weights.
            weights = {q: WeightObserver(q._scheme) for q in stateful if q._scheme.for_weights}
            with observed(weights):
                run(model, first[0])
            adopt(weights)
            activations = {q: observer_for(q._scheme, q._scale_shape or ()) for q in stateful if q._scheme.needs_data}
            with observed(activations):
                for batch, _ in itertools.chain([first], batches):
                    run(model, batch)
            adopt(activations)
    except BaseException:
        for quantizer, values in before:
            state.load_state_dict(quantizer, values)
        raise
    if isinstance(model, GraphModel):
        _warn_of_zero_inputs(model)
    return model


def _warn_of_zero_inputs(model: GraphModel) -> None:
    for node in model._graph.inputs:
        if node.rounding != "own":
            continue
        quantizer = model._member(tuple(str(node.output_quant).split(".")))
        is_measured = isinstance(quantizer, Quantizer) and quantizer._scheme.needs_data
        if is_measured and np.abs(quantizer.range).max() < _NEGLIGIBLE:
            warnings.warn(
                f"{node.name!r} was all zeros, so any other value will be clipped to 0. Calibrate on typical "
                "values, or if it is a recurrent state, name it in mq.quantize(state=).",
                stacklevel=3,
            )


def adopt(observers: dict[Any, Any]) -> None:
    """Give each quantizer the state that its observer has found."""
    for quantizer, observer in observers.items():
        found: dict[str, Array] = observer.result()
        if hasattr(quantizer, "_adopt"):  # such a quantizer stores its state under other names
            quantizer._adopt(found)
            continue
        for name, value in found.items():
            state.write(getattr(quantizer, name), value)
