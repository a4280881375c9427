"""Finding the axis of a model's scores that holds the classes: the last, or axis 1 as in NCHW."""

import contextlib
import math
from collections.abc import Callable

import numpy as np

from ..backend_api import Array, Shape

# Not 0 and 1, because a loss may take logarithms.
_WRONG, _RIGHT = np.float32(0.01), np.float32(0.99)


def fitting(scores: Shape, labels: Shape) -> list[int]:
    """The axes, of -1 and 1, for which class numbers of this shape have one for each prediction."""
    axes = [axis for axis in ((-1, 1) if len(scores) > 2 else (-1,)) if scores[axis] > 1]
    by_size = [axis for axis in axes if math.prod(labels) * scores[axis] == math.prod(scores)]
    if len(by_size) < 2:
        return by_size
    by_shape = {-1: (scores[:-1], (*scores[:-1], 1)), 1: ((scores[0], *scores[2:]), (scores[0], 1, *scores[2:]))}
    return [axis for axis in axes if labels in by_shape[axis]] or axes


def favoured_by(loss: Callable[[Array], float], shape: Shape, labels: Array) -> int | None:
    """The axis along which perfect scores get the lower loss. None if the loss does not tell the two apart."""

    def perfect(axis: int) -> Array:
        sizes = list(shape)
        classes = sizes.pop(axis)
        is_right = labels.reshape(*sizes, 1) == np.arange(classes)
        return np.moveaxis(np.where(is_right, _RIGHT, _WRONG), -1, axis)

    with contextlib.suppress(Exception):  # a user's loss may refuse made-up scores
        first, last = loss(perfect(1)), loss(perfect(-1))
        if not (math.isnan(first - last) or math.isclose(first, last, rel_tol=1e-5)):
            return 1 if first < last else -1
    return None
