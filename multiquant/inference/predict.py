"""Running a model in eval mode."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from .._base import InvalidValue, trees
from ..backend_api import Array, Function, backend_of, is_float, to_numpy
from ..nn import state
from ..nn.module import RUNTIME
from ..nn.quantizer import Quantizer
from .batches import Batches, Inputs, is_array, size_of
from .call_signature import call
from .scoring import Objective, Tally


def predict(model: Any, inputs: Any, *, batch_size: int = 128) -> Any:
    """Run the model in eval mode, and return its outputs as NumPy arrays, in the structure that `forward` returns.

    An output that is not a tensor, such as a language model's cache, becomes None.

    Args:
        inputs: An array, a tuple of arrays for a model with several inputs, a dict of them (which is
            passed as keywords), or an iterable of such batches.
    """
    state.check_model(model)
    batches = Batches(model, inputs, batch_size, labelled=False, what="inputs", keywords=True)
    with evaluating(model), refusing_unseen_ranges(model):
        runs = [(size_of(batch), trees.map_leaves(_as_output, run(model, batch[0]))) for batch in batches]
    sizes, results = zip(*runs, strict=True)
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

    Args:
        data: `(inputs, labels)`, or an iterable of such batches.
        loss: A function of `(outputs, labels)`. The default is cross-entropy.
    """
    state.check_model(model)
    batches = Batches(model, data, batch_size, labelled=True, what="data", keywords=True)
    return score(model, batches, Objective(model, loss))


def score(model: Any, batches: Batches, objective: Objective) -> dict[str, float]:
    tally = Tally()
    with evaluating(model), refusing_unseen_ranges(model):
        for batch in batches:
            outputs, labels = run(model, batch[0]), native(model, batch[1])
            objective.prepare(outputs)
            value = to_numpy(objective(outputs, labels))
            if value.size != 1:
                raise InvalidValue(f"The loss must return one number, but returned shape {value.shape}. Use ops.mean.")
            tally.add(value.item(), size_of(batch), objective.hits(outputs, batch[1]))
    return tally.means()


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
    with state.mode(model, False), RUNTIME.no_gradients():
        yield


@contextlib.contextmanager
def observed(observers: Mapping[Quantizer, Any]) -> Iterator[None]:
    """In this block, each quantizer passes its inputs to its observer, and returns them unquantized."""
    try:
        for quantizer, observer in observers.items():
            vars(quantizer)["_observer"] = observer
        yield
    finally:
        for quantizer in observers:
            vars(quantizer).pop("_observer", None)


class _Refusal:
    def __init__(self, path: str) -> None:
        self._place = f"The quantizer {path!r}" if path else "This quantizer"

    def add(self, x: Array) -> None:
        raise InvalidValue(
            f"{self._place} has seen no data, so its range is only a placeholder. "
            "Call mq.calibrate(model, inputs) on finite data first, or mq.fit(model, data) with its range not frozen."
        )


def refusing_unseen_ranges(model: Any) -> contextlib.AbstractContextManager[None]:
    """A context in which calling an uncalibrated quantizer raises. Uncalibrated ones that are never called are fine."""
    return observed(
        {
            module: _Refusal(path)
            for path, module in state.modules(model).items()
            if isinstance(module, Quantizer) and module._scheme.needs_data and not module._snapshot()["seen"].any()
        }
    )
