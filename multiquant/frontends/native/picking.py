"""The frameworks' operations that pick values by their index, or find an index."""

import math
from typing import Any

import numpy as np

from ... import ops
from ...backend_api import Tensor
from ...ops import layers
from ...ops.picking import take_along
from ..symbol import Symbol
from . import shapes
from .elementwise import before_cast, kind_of
from .recorder import Missing


def gather(x: Tensor, indices: Tensor, axis: Any = 0) -> Tensor:
    """As `numpy.take`."""
    axis, is_computed, indices = int(axis) % x.ndim, isinstance(indices, Symbol), before_cast(indices)
    if x.ndim == 2 and axis == 0 and not getattr(x, "from_input", False) and (is_computed or np.ndim(indices)):
        return layers.embedding(indices, x)
    if is_computed:
        return ops.take(x, indices, axis)
    if np.ndim(indices) > 1:
        return ops.take(x, np.arange(x.shape[axis])[indices], axis)
    # Slices, which every target has at every width.
    rows = [shapes.along(x, axis, position) for position in shapes.whole_numbers(indices)]
    return shapes.stack(rows, axis) if np.ndim(indices) else rows[0]


def gather_along(x: Tensor, axis: int, indices: Tensor) -> Tensor:
    """As `torch.gather`, whose indices may be smaller than `x` along the other axes."""
    axis %= x.ndim
    if isinstance(indices, Symbol):
        narrow = indices.tracer.before_broadcast.get(indices.name, indices)  # type: ignore[attr-defined]
        is_spread = narrow.shape == indices.shape[: axis + 1] + (1,) * (x.ndim - axis - 1)
        corner = tuple(slice(None if place == axis else size) for place, size in enumerate(indices.shape))
        return take_along(shapes.index(x, corner), narrow if is_spread else indices, axis=axis)
    # Fixed indices that all samples share are one list of places in a sample.
    places = np.take_along_axis(_places(x.shape, indices.shape, axis), indices, axis)
    size = math.prod(x.shape[1:])
    if not x.from_input:
        return ops.take(ops.reshape(x, -1), places, 0)
    if (
        len(places) != len(x)
        or not (places - size * np.arange(len(x)).reshape(-1, *[1] * (x.ndim - 1)) == places[0]).all()
    ):
        raise Missing("by fixed indices that differ between the samples of a batch")
    return ops.take(ops.flatten(x), places[0], 1)


def _places(shape: Any, corner: Any, axis: int) -> Any:
    cuts = tuple(slice(None if place == axis else size) for place, size in enumerate(corner))
    return np.arange(math.prod(shape)).reshape(shape)[cuts]


def indexed(x: Tensor, index: Any) -> Tensor:
    """x[index], where one item may be a list or a tensor of positions, and the others are slices."""
    items = list(index) if isinstance(index, tuple) else [index]
    lists = [axis for axis, item in enumerate(items) if isinstance(item, (list, np.ndarray, Symbol))]
    if not lists:
        return shapes.index(x, index)
    if len(lists) == len(items) == 2 and _counts_samples(x, items[0]):
        return of_each_sample(x, items[1])
    positions = items[lists[0]] if isinstance(items[lists[0]], Symbol) else np.asarray(items[lists[0]])
    others = [item for axis, item in enumerate(items) if axis != lists[0]]
    if kind_of(positions) == "b" or not all(item is ... or isinstance(item, slice) for item in others):
        raise Missing("by a mask, or along several axes")
    axis = lists[0] - len(items) if any(item is ... for item in items[: lists[0]]) else lists[0]
    items[lists[0]] = slice(None)
    return gather(shapes.index(x, tuple(items)), positions, axis)


def _counts_samples(x: Tensor, item: Any) -> bool:
    return isinstance(item, np.ndarray) and np.array_equal(item, np.arange(x.shape[0]))


def of_each_sample(x: Tensor, positions: Tensor) -> Tensor:
    """x[arange(batch), positions], as in taking each sequence's last token."""
    if not isinstance(positions, Symbol) or positions.shape != x.shape[:1] or kind_of(positions) != "i":
        raise Missing("along several axes")
    return take_along(x, ops.reshape(positions, (-1, *[1] * (x.ndim - 1))), axis=1)[:, 0]


def one_hot(indices: Tensor, depth: Any, on: Any, off: Any, axis: int) -> Tensor:
    is_hit = shapes.expand_dims(indices, -1) == np.arange(int(depth))
    return shapes.move_axis(ops.where(is_hit, on, off), -1, axis)


def argmax(x: Tensor, axis: Any = None, keepdims: bool = False) -> Tensor:
    if axis is None:
        raise Missing("over all axes, which include the batch (name an axis)")
    return ops.argmax(x, int(axis), keepdims=bool(keepdims))


def argmin(x: Tensor, axis: Any = None, keepdims: bool = False) -> Tensor:
    return argmax(~x if kind_of(x) == "b" else -x, axis, keepdims)


def any_of(x: Tensor, axes: Any = None, keepdims: bool = False) -> Tensor:
    flags = ops.where(x if kind_of(x) == "b" else x != 0, 1.0, 0.0)
    return shapes.reduction(ops.max)(flags, axes, keepdims) > 0.5


def all_of(x: Tensor, axes: Any = None, keepdims: bool = False) -> Tensor:
    flags = ops.where(x if kind_of(x) == "b" else x != 0, 1.0, 0.0)
    return shapes.reduction(ops.min)(flags, axes, keepdims) > 0.5
