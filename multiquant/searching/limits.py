"""The limits on accuracy, and the samples on which they are checked."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .._base import InvalidValue, trees
from ..backend_api import Array, to_numpy
from ..inference import class_axis
from ..inference.batches import Batch, select, size_of
from ..inference.predict import evaluating, run
from ..inference.scoring import scores_of
from ..ptq.layers_check import approximating_quantizers
from ..ptq.ranges import unrounded
from ..refining.samples import one_in
from ..simulate.graph_model import GraphModel

_MOST_FITTED = 256
_SLACK = 1e-9  # so that a drop of exactly the limit meets it


def halves(batches: Sequence[Batch]) -> tuple[list[Batch], list[Batch]]:
    """Batches to refine on, and batches that `refine` never sees. The second get at least half of the samples."""
    total = sum(map(size_of, batches))
    if total < 2:
        raise InvalidValue("search needs two or more samples to check an accuracy, but got one. Pass a few hundred.")
    picked, first, fitted, unseen = one_in(max(2, -(-total // _MOST_FITTED)), total), 0, list[Batch](), list[Batch]()
    for batch in batches:
        is_fitted = picked[first : first + size_of(batch)]
        first += size_of(batch)
        fitted += [select(batch, is_fitted)] * bool(is_fitted.any())
        unseen += [select(batch, ~is_fitted)] * (not is_fitted.all())
    return fitted, unseen


class Limits:
    """Compares the predictions of quantized forms of `model` with its float self's. A limit of None always holds."""

    def __init__(
        self, model: GraphModel, batches: Sequence[Batch], max_drop: float | None, max_changed: float | None
    ) -> None:
        self._batches, self.samples = batches, sum(map(size_of, batches))
        self._most = {"drop": max_drop, "changed": max_changed}
        with evaluating(model), unrounded(approximating_quantizers(model)):
            self._expected = self._predictions(model)
        self._labels = None if batches[0][1] is None else np.concatenate([np.ravel(labels) for _, labels in batches])

    def _predictions(self, model: GraphModel) -> Array:
        return np.concatenate([_classes(run(model, inputs), labels) for inputs, labels in self._batches])

    def measure(self, model: GraphModel) -> dict[str, float | None]:
        with evaluating(model):
            found = self._predictions(model)
        drop = None
        if self._labels is not None:
            counted = self._labels >= 0
            lost = np.sum(self._expected == self._labels) - np.sum(found == self._labels)
            drop = float(lost / max(counted.sum(), 1))
        return {"drop": drop, "changed": float(np.mean(found != self._expected))}

    def hold_for(self, figures: dict[str, Any]) -> bool:
        return all(most is None or figures[name] <= most + _SLACK for name, most in self._most.items())

    def describe(self, figures: dict[str, Any]) -> str:
        """The figures that have a limit, for messages."""
        return " and ".join(
            f"{name} is {figures[name]:.3g}, with max_{name}={most:g}"
            for name, most in self._most.items()
            if most is not None
        )


def _classes(outputs: Any, labels: Any) -> Array:
    """The predicted classes, from the first output or the one called "logits"."""
    scores = to_numpy(trees.leaves(scores_of(outputs))[0])
    if scores.ndim < 2 or max(scores.shape[1], scores.shape[-1]) < 2:
        raise InvalidValue(
            f"max_drop and max_changed need class scores, but the model gives shape {scores.shape}. Use max_bytes."
        )
    if labels is None and scores.ndim > 2:
        raise InvalidValue(
            f"The scores have shape {scores.shape}, so the classes could be along axis 1 or the last axis. To show "
            "which, pass the float model's predicted classes as labels=."
        )
    is_numbers = isinstance(labels, np.ndarray) and np.all(labels % 1 == 0)
    axes = [-1] if labels is None else class_axis.fitting(scores.shape, labels.shape) if is_numbers else []
    if len(axes) != 1:
        raise InvalidValue(
            f"Labels of shape {np.shape(labels)} do not give one class number for each prediction in scores of shape "
            f"{scores.shape}, along just one axis. For one-hot labels, pass labels.argmax(-1)."
        )
    if labels is not None and labels.max() >= scores.shape[axes[0]]:
        raise InvalidValue(
            f"The model has {scores.shape[axes[0]]} classes, but labels has the class {labels.max():g}. "
            "Number them from 0."
        )
    return scores.argmax(axes[0]).ravel()
