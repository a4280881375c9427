"""How much each class label counts in a loss, so that the losses of batches can be pooled into that of all the data."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ..backend_api import Array, Shape, framework_of, to_numpy


@dataclasses.dataclass(frozen=True)
class LabelWeights:
    """A label that is no class has the weight 0, since a loss that accepts it has ignored it."""

    ignored: int | None = None
    by_class: Array | None = None

    def counted(self, labels: Array, classes: int) -> Array:
        return (labels >= 0) & (labels < classes) & (labels != self.ignored)

    def of(self, labels: Array, classes: int) -> Array:
        counted = self.counted(labels, classes)
        if self.by_class is None or self.by_class.shape != (classes,):
            return counted.astype(np.float64)
        return np.where(counted, self.by_class[np.where(counted, labels, 0).astype(np.int64)], 0.0)

    def divide(self, loss: Callable[[Array, Array], float], shape: Shape, classes: int, labels: Array) -> bool:
        """Whether the loss divides by the sum of the weights, and not by the number of labels.

        If it does, then scores of this `shape` that are all equal have the same loss for any labels.
        """
        uneven = labels[(self.of(labels, classes) != 1).reshape(len(labels), -1).any(1).argmax()]
        plain = np.full_like(uneven, self.of(np.arange(classes), classes).argmax())
        other = np.full_like(uneven, classes - 1 - self.of(np.arange(classes), classes)[::-1].argmin())
        scores = np.full((3, *shape[1:]), 1 / classes, np.float32)
        with contextlib.suppress(Exception):  # a user's loss may refuse made-up scores
            mixed, even = (loss(scores, np.stack(rows)) for rows in ((plain, other, uneven), (plain,) * 3))
            share = self.of(np.stack((plain, other, uneven)), classes).mean() / self.of(plain, classes).mean()
            return math.isfinite(mixed) and abs(mixed - even) <= abs(mixed - share * even) and even != 0
        return False


def of_loss(loss: Any) -> LabelWeights:
    """The settings that a framework's loss object, or a `functools.partial` of its function, shows."""
    given = loss.keywords if isinstance(loss, functools.partial) else {}
    with contextlib.suppress(Exception):  # a Keras loss shows its settings only there, and any other has no such method
        given = dict(loss.get_config())

    def settings(name: str) -> Any:
        return given.get(name, getattr(loss, name, None))

    ignored = next((x for x in map(settings, ("ignore_index", "ignore_class")) if isinstance(x, int)), None)
    weight = settings("weight")
    is_array = isinstance(weight, np.ndarray) or framework_of(weight)
    return LabelWeights(ignored, to_numpy(weight).astype(np.float64) if is_array else None)
