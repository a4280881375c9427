"""Running a model in eval mode."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from .._base import InvalidValue, trees
from ..backend_api import Array, Function, backend_of, is_float, to_numpy
from ..frontends.call_signature import call
from ..nn import placeholder_scope, state, turns
from ..nn.module import RUNTIME
from ..nn.quantizer import Quantizer
from ..nn.range_watch import RangeWatch
from ..quant.clipping import warn_of_misfit
from ..simulate.graph_model import GraphModel
from .batches import Batch, Batches, Inputs, is_array, size_of
from .larger_inputs import check_larger
from .scoring import Objective, Tally


def predict(model: Any, inputs: Any, *, batch_size: int = 128) -> Any:
    """Run the model in eval mode, and return its outputs as NumPy arrays, in the structure that `forward` returns.

    An output that is not a tensor, such as a language model's cache, becomes None. Several threads may predict at once.
    If much of an input is clipped, or of a value inside the model, it gives an `mq.AccuracyWarning`.

    Args:
        inputs: An array, a tuple of arrays for a model with several inputs, a dict of them (which is
            passed as keywords), or an iterable of such batches.
    """
    with turns.shared(model):  # reading a tensor uses the framework
        batches = Batches(model, inputs, batch_size, labelled=False, what="inputs", keywords=True)
    batches.warn_if_cut_wrongly(model)

    def outputs_of(batch: Batch) -> tuple[int, Any]:
        return size_of(batch), trees.map_leaves(_as_output, run(model, batch[0]))

    sizes, results = zip(*_for_each(model, batches, outputs_of, watch := RangeWatch()), strict=True)
    warn_of_misfit(watch.fits, watch.at_size)
    columns = zip(*map(trees.leaves, results), strict=True)
    return trees.with_leaves(results[0], [_joined(column, sizes) for column in columns])


def _as_output(value: Any) -> Array | None:
    is_numeric = is_array(value) or isinstance(value, (int, float)) or hasattr(type(value), "__array_interface__")
    return to_numpy(value) if is_numeric else None


def _joined(parts: tuple[Array, ...], sizes: tuple[int, ...]) -> Array:
    if len(parts) == 1:
        return parts[0]
    for part, size in zip(parts, sizes, strict=True):
        if part.ndim == 0 or len(part) % size or part.shape[1:] != parts[0].shape[1:]:
            raise InvalidValue(
                f"A batch of {size} gave an output of shape {part.shape}, which cannot be joined to the others "
                "along a batch axis. Pass batches, not single samples, or predict one batch at a time."
            )
    return np.concatenate(parts)


def evaluate(model: Any, data: Any, *, loss: Function | None = None, batch_size: int = 128) -> dict[str, float]:
    """Score the model in eval mode. Returns a dict of the mean "loss" and, for class labels, the "accuracy" (0 to 1).

    As with `predict`, several threads may call it at once, and it warns of clipped values.

    Args:
        data: `(inputs, labels)`, or an iterable of such batches.
        loss: A function of `(outputs, labels)`. The default is cross-entropy.
    """
    with turns.shared(model):
        batches = Batches(model, data, batch_size, labelled=True, what="data", keywords=True)
    batches.warn_if_cut_wrongly(model)
    scores = score(model, batches, Objective(model, loss), watch := RangeWatch())
    warn_of_misfit(watch.fits, watch.at_size)
    return scores.means()


def score(model: Any, batches: Batches, objective: Objective, watch: RangeWatch | None = None) -> Tally:
    tally = Tally()

    def add(batch: Batch) -> None:
        outputs, labels = run(model, batch[0]), native(model, batch[1])
        objective.prepare(outputs)
        value = to_numpy(objective(outputs, labels))
        if value.size != 1:
            raise InvalidValue(f"The loss must return one number, but returned shape {value.shape}. Use ops.mean.")
        tally.add(value.item(), size_of(batch), objective.marks(outputs, batch[1]))

    _for_each(model, batches, add, watch)
    return tally


def _for_each(model: Any, batches: Batches, work: Callable[[Batch], Any], watch: RangeWatch | None) -> list[Any]:
    """The results of `work` on each batch, in eval mode."""
    modules = state.modules(model)

    def watched(batch: Batch) -> Any:
        arrays = [x for x in trees.leaves(batch[0]) if isinstance(x, np.ndarray)]
        with watch.of_batch(modules, arrays) if watch else contextlib.nullcontext():
            result = work(batch)
        # Only now, so that its runs do not report to the watch.
        if watch and watch.at_size is None and isinstance(model, GraphModel):
            ordered = model._ordered((), batch[0]) if isinstance(batch[0], dict) else batch[0]
            watch.at_size = check_larger(model, ordered, functools.partial(native, model))
        return result

    if getattr(batches, "arrays", None) is not None:
        with _predicting(model):
            return list(map(watched, batches))
    results = []
    for batch in batches:  # between turns, because a loader may wait for another thread that needs one
        with _predicting(model):
            results.append(watched(batch))
    return results


@contextlib.contextmanager
def _predicting(model: Any) -> Iterator[None]:
    """Like `evaluating`, but a model that is in eval mode already needs no change, so threads can share it."""
    with turns.shared(model):
        if not any(getattr(module, "training", False) for module in state.modules(model).values()):
            with RUNTIME.no_gradients(), refusing_unseen_ranges(model):
                yield
            return
    with evaluating(model), refusing_unseen_ranges(model):
        yield


def native(model: Any, arrays: Any) -> Any:
    """A tree of arrays as tensors on the model's device. Other leaves stay as they are."""
    like = state.first_variable(model)
    return trees.map_leaves(lambda leaf: RUNTIME.tensor(leaf, like) if is_array(leaf) else leaf, arrays)


def run(model: Any, inputs: Inputs) -> Any:
    """Call the model on a batch's inputs, after casting floats to the dtype of the model's weights."""
    tensors, like = native(model, inputs), state.first_variable(model)
    if like is not None and (dtype := backend_of(like).dtype(like)) != "float32" and is_float(dtype):
        b = backend_of(like)
        tensors = trees.map_leaves(lambda x: b.cast(x, dtype) if is_array(x) and is_float(b.dtype(x)) else x, tensors)
    return call(model, tensors)


@contextlib.contextmanager
def evaluating(model: Any) -> Iterator[None]:
    """A block in eval mode and without gradients, in which this thread has the model to itself. Blocks can be nested.

    Quantizers that have seen no data use their placeholder ranges, unless `refusing_unseen_ranges` follows.
    """
    with turns.exclusive(model), state.mode(model, False), RUNTIME.no_gradients():
        yield


class _Attached:
    """An observer on a quantizer. A copy of the quantizer that is made meanwhile has none, and so goes on rounding."""

    def __init__(self, observer: Any) -> None:
        self.add = observer.add

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


@contextlib.contextmanager
def observed(observers: Mapping[Quantizer, Any]) -> Iterator[None]:
    """In this block, each quantizer passes its inputs to its observer, and returns them unquantized.

    Use it inside `evaluating`, which keeps other threads' calls away from the observers.
    """
    before = {quantizer: quantizer._observer for quantizer in observers}
    try:
        for quantizer, observer in observers.items():
            vars(quantizer)["_observer"] = _Attached(observer)
        yield
    finally:
        for quantizer, observer in before.items():
            vars(quantizer).pop("_observer", None)
            if observer is not None:
                vars(quantizer)["_observer"] = observer


def adopt(observers: dict[Any, Any]) -> None:
    """Give each quantizer the state that its observer has found."""
    for quantizer, observer in observers.items():
        found: dict[str, Array] = observer.result()
        if hasattr(quantizer, "_adopt"):  # such a quantizer stores its state under other names
            quantizer._adopt(found)
            continue
        for name, value in found.items():
            state.write(getattr(quantizer, name), value)


def refusing_unseen_ranges(model: Any) -> contextlib.AbstractContextManager[None]:
    """A context in which calling an uncalibrated quantizer raises. Uncalibrated ones that are never called are fine."""
    return placeholder_scope.allowed(False, lambda: state.modules(model))
