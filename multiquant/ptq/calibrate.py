"""Calibration: setting quantizer ranges from sample data without training, and checking the result."""

import contextlib
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from .._base import AccuracyWarning, quote_names
from ..inference.batches import Batch, Batches, size_of
from ..inference.predict import evaluating
from ..ir.names import place_of
from ..nn import refined_state, state, tied_tables, turns
from ..nn.module import TOOLS
from ..nn.quantizer import Quantizer
from ..passes.function_chains import placed_chains
from ..simulate.graph_model import GraphModel
from ..simulate.hooks import has_hooks
from .faint_check import check_faint
from .graph_check import check_graph
from .layers_check import check_layers
from .ranges import measure_ranges
from .samples import Samples, has_plain_samples
from .sequences import samples_for

_BATCH_SIZE, _NEGLIGIBLE = 128, 1e-12


def calibrate(model: Any, inputs: Any, *, batch_size: int = 128, time_axis: int | None = None) -> Any:
    """Measure every quantizer's range on `inputs` (PTQ), and return the model, changed in place.

    Earlier ranges are replaced. The new ones depend on the samples, and not on their order or batches. Weights and
    BatchNorm statistics do not change, and nor do the codes that `refine` chose. QAT can continue from the new ranges.

    It ends by comparing the model with its float self on a few of the samples. If accuracy was lost, it gives an
    `mq.AccuracyWarning` that names the place, the cause and a fix.

    Args:
        inputs: An array, a tuple of arrays for a model with several inputs, a dict of them (which is
            passed as keywords), or an iterable of such batches.
        time_axis: For a model that was quantized with `state=`. `inputs` then are whole sequences along this axis,
            without the state, which starts as zeros and is carried from frame to frame.
    """
    state.check_model(model)
    with turns.shared(model):
        batches = samples_for(model, inputs, batch_size, time_axis)
    batches.warn_if_cut_wrongly(model)
    with calibration_turn(model, batches), np.errstate(all="ignore"):
        problem = measure(model, batches)()
    if problem:
        warnings.warn(problem, AccuracyWarning, stacklevel=2)
    else:
        refined_state.warn_if_from_codes(state.modules(model), "only its activations were checked", stacklevel=2)
    return model


def calibrate_unchecked(model: Any, inputs: Any) -> Any:
    """`calibrate` without the check, for models whose random weights have no accuracy to lose."""
    measure_ranges(model, Batches(model, inputs, _BATCH_SIZE, labelled=False, what="inputs", keywords=True))
    return model


@contextlib.contextmanager
def calibration_turn(model: Any, batches: Batches) -> Iterator[None]:
    """A block in which observers can read the model's values.

    A loader may wait for another thread that needs a turn, so with one the turns are taken batch by batch.
    """
    turn = turns.exclusive(model) if getattr(batches, "arrays", None) is not None else contextlib.nullcontext()
    with turn, TOOLS.without_compilers(state.modules(model).values()):
        yield


def measure(
    model: Any, batches: Iterable[Batch], on_batch: Callable[[Batch], None] | None = None
) -> Callable[[], str | None]:
    """Set the ranges. Returns the check of the model, which gives the text of a warning or None."""
    with turns.exclusive(model):
        tied_tables.end_broken_ties(state.modules(model))
    samples, first, sizes = Samples(), list[Batch](), list[int]()

    def keep(batch: Batch, outputs: Any) -> None:
        first[:] = first or [batch]
        sizes.append(size_of(batch))
        if isinstance(model, GraphModel):
            samples.add(batch, outputs)
        elif has_plain_samples(batch) and len(batch[0]) == len(first[0][0]) > 0:
            samples.add(batch, ())
        if on_batch is not None:
            on_batch(batch)

    not_finite = _of_not_finite(model, measure_ranges(model, batches, keep))

    def check() -> str | None:
        with evaluating(model):
            if isinstance(model, GraphModel):
                problem = not_finite or _check_graph(model, samples)
            else:
                problem = not_finite or _check_layers(model, samples, first[0], sum(sizes))
            return problem or check_faint(model, samples.faint())

    return check


def _check_graph(model: GraphModel, samples: Samples) -> str | None:
    if problem := _of_zero_inputs(model):
        return problem
    problem = check_graph(model, samples.inputs(), samples.outliers())
    if problem and has_hooks(model, True):
        return f"{problem} The model was judged without its hooks, so this may not hold if they change values."
    return problem


def _check_layers(model: Any, samples: Samples, first: Batch, total: int) -> str | None:
    outliers = samples.outliers()
    problem = check_layers(model, first if samples.is_empty else (samples.inputs(), None), first, total)
    if problem and outliers:
        return f"{problem} Or leave out the outliers. {outliers.describe('an input')}"
    return problem


def _of_not_finite(model: Any, path: str | None) -> str | None:
    if path is None:
        return None
    place = place_of(path)
    if isinstance(model, GraphModel):
        nodes = model._graph.by_name()
        for chain in (chain for chain in placed_chains(model._graph) if path == nodes[chain.members[-1]].output_quant):
            place += f", which is one table with {quote_names(chain.members[:-1])},"
    return (
        f"Some values at {place} are NaN or infinite, which no integer stands for. They were left out of the "
        "ranges. Remove them from the inputs, or keep the model from making them, as by clipping before a logarithm."
    )


def _of_zero_inputs(model: GraphModel) -> str | None:
    for node in model._graph.inputs:
        if node.rounding != "own":
            continue
        quantizer = model._member(tuple(str(node.output_quant).split(".")))
        is_measured = isinstance(quantizer, Quantizer) and quantizer._scheme.needs_data
        if is_measured and np.abs(quantizer.range).max() < _NEGLIGIBLE:
            return (
                f"{node.name!r} was all zeros, but for any outliers that its range leaves out, so any other value will "
                "be clipped to 0. Calibrate on typical values, or if it is a recurrent state, name it in "
                "mq.quantize(state=)."
            )
    return None
