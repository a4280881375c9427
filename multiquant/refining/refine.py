"""`mq.refine`: low-bit weights without training."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from .._base import AccuracyWarning, InvalidValue
from .._base.progress import Show, share_bar
from ..backend_api import selection
from ..inference.batches import Batches
from ..inference.predict import evaluating
from ..nn import quantizer_factory, refined_state, rounded_weights, state, tied_tables, turns
from ..ptq.calibrate import calibration_turn, measure
from ..ptq.sequences import samples_for
from ..simulate.graph_model import GraphModel
from . import activations
from .equalization import equalize
from .graph_sweep import GraphSweep
from .layer_sweep import LayerSweep
from .outputs import FloatOutputs
from .samples import KeptSamples, Split, in_pieces
from .smoothing import smooth

_NOTABLE_DB = 3.0


def refine(
    model: Any, inputs: Any, *, batch_size: int = 32, progress: bool = True, time_axis: int | None = None
) -> Any:
    """Calibrate, and then choose weight codes, scales and biases so that the outputs stay near the float model's.

    It needs no labels and no gradients. About 128 typical samples are enough. It holds one in eight of them out, and
    on those the result is never further from the float model than that of `calibrate`. It returns the model, changed
    in place. If it raises or is interrupted, the model is as it was.

    Args:
        model: What `quantize` or `quantize_layers` returned.
        inputs: Samples, in any form that `calibrate` takes.
        progress: Whether to show a progress bar on a terminal or in a notebook.
        time_axis: As for `calibrate`.
    """
    state.check_model(model)
    with turns.shared(model):
        _check_quantized(model)
        check_float_weights(model)
        batches = samples_for(model, inputs, batch_size, time_axis)
    batches.warn_if_cut_wrongly(model)
    with share_bar(progress) as show:
        problem = refine_on(model, batches, show)
    if problem:
        warnings.warn(problem, AccuracyWarning, stacklevel=2)
    return model


def _check_quantized(model: Any) -> None:
    if not quantizer_factory.quantizers(model):
        raise InvalidValue(
            f"This {type(model).__name__} has no quantizers, so there is nothing to refine. "
            "Pass what mq.quantize or mq.quantize_layers returns."
        )


def check_float_weights(model: Any) -> None:
    if not refined_state.has_float_weights(state.modules(model)):
        raise InvalidValue(f"{refined_state.FROM_PACKED} to aim at. {refined_state.USE_UNPACKED}")


class _Snapshot:
    """All that `refine` may change."""

    def __init__(self, model: Any) -> None:
        self._model = model
        parts = [model] if isinstance(model, GraphModel) else quantizer_factory.quantizers(model).values()
        self._states = [(part, state.state_dict(part)) for part in parts if not state.has_pending(part)]

    def restore(self) -> None:
        modules = state.modules(self._model)
        refined_state.clear(modules)
        for part, values in self._states:
            state.load_state_dict(part, values)
        refined_state.announce(modules)


def refine_on(model: Any, batches: Batches, show: Show) -> str | None:
    """Refine, and return the text of a warning or None."""
    with calibration_turn(model, batches), np.errstate(all="ignore"), _sparing_memory(model):
        with turns.exclusive(model):
            tied_tables.end_broken_ties(state.modules(model))
            original, was_refined = _Snapshot(model), bool(refined_state.refined(state.modules(model)))
        try:
            show("Calibrating", 0.0)
            kept = KeptSamples()
            check = measure(model, batches if isinstance(model, GraphModel) else in_pieces(batches), kept.add)
            with evaluating(model):
                setback = _improve(model, kept.split(), original if was_refined else None, show)
            show("Checking", 0.97)
            problem = " ".join(filter(None, [check(), setback])) or None
            show("Refined", 1.0)
            return problem
        except BaseException:
            with turns.exclusive(model):
                original.restore()
            raise


@contextlib.contextmanager
def _sparing_memory(model: Any) -> Iterator[None]:
    with rounded_weights.not_kept(), selection.part("pretrained").without_caches(model):
        yield


def _improve(model: Any, split: Split, earlier: _Snapshot | None, show: Show) -> str | None:
    """Replace the calibrated state with a refined one, unless an earlier state does better. Returns any warning."""
    show("Measuring ranges", 0.1)
    modules, outputs = state.modules(model), FloatOutputs(model, split.held_out)
    rivals = [(outputs.decibels(), _Snapshot(model))]
    if earlier is not None:
        earlier.restore()
        rivals.insert(0, (outputs.decibels(), earlier))
    refined_state.clear(modules)
    if isinstance(model, GraphModel) and earlier is None:
        smooth(model, split)
        equalize(model, split)
    activations.measure_again(model, split, outputs)
    sweep = (GraphSweep if isinstance(model, GraphModel) else LayerSweep)(model, split)
    with contextlib.closing(sweep.refine()) as layers:
        for done, name in enumerate(layers, 1):
            show(f"Refining {name!r}", 0.2 + 0.75 * done / len(sweep))
    refined_state.announce(modules)
    best, snapshot = max(rivals, key=lambda rival: rival[0])
    if (found := outputs.decibels()) >= best:
        return None
    snapshot.restore()
    if earlier is not None or found > best - _NOTABLE_DB:
        return None
    return (
        f"The refined codes gave an SQNR of {found:.1f} dB on the held-out samples, against {best:.1f} dB for nearest "
        "rounding, so the model is only calibrated. More samples, or more typical ones, may help."
    )
