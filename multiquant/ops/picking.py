"""Operations that pick values by their index, or find an index."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .._base import InvalidType, InvalidValue, checks
from ..backend_api import Array, Shape, Tensor, backend_of, is_float, record, recorded, static, traced
from . import attributes
from .arguments import differ, one_axis, show
from .record import ALONG_AXIS, PER_SAMPLE, Attrs, Axes, Op, Scale
from .shapes import count


def picked(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """`take` without its checks. The indices are an int64 tensor."""
    b = backend_of(x)
    shape, places = b.shape(x), b.shape(indices)
    before, after = shape[:axis], shape[axis + 1 :]
    table = b.transpose(b.reshape(x, (count(before), shape[axis], count(after))), (1, 0, 2))
    rows = b.take(b.reshape(table, (shape[axis], count(before) * count(after))), b.reshape(indices, (count(places),)))
    rows = b.transpose(b.reshape(rows, (count(places), count(before), count(after))), (1, 0, 2))
    return b.reshape(rows, before + places + after)


class NeedsWholeNumbers(InvalidType):
    """Tracing reads integer inputs as floats, unless this shows that they are indices."""


def take(x: Tensor, indices: Tensor, axis: int = -1) -> Tensor:
    """Pick entries along an axis, by default the last, as `numpy.take` does. The indices' axes replace that axis.

    The indices are whole numbers from 0 up, and may be a list, an array or a tensor that the model computes.
    """
    indices = _as_array(indices) if isinstance(indices, (list, tuple)) else indices
    if traced(x) or recorded(indices):
        return record("take", x, indices, axis=one_axis(axis, x.ndim, "ops.take"))
    b = backend_of(x, indices)
    x = b.asarray(x)
    axis = one_axis(axis, x.ndim, "ops.take")
    return picked(x, _checked_indices(x, indices, axis, "ops.take"), axis)


@static
def _as_array(indices: Sequence[Any]) -> Array:
    return np.asarray(indices)


def _checked_indices(x: Tensor, indices: Any, axis: int, where: str) -> Tensor:
    b = backend_of(x)
    indices, size = b.asarray(indices, None if isinstance(indices, int) else x), b.shape(x)[axis]
    _check_whole(b.dtype(indices), where)
    if b.is_concrete(indices) and isinstance(size, int):
        _check_within(b.to_numpy(indices), size, where)
    return b.cast(indices, "int64")


@static
def _check_whole(dtype: str, where: str) -> None:
    if is_float(dtype) or dtype == "bool":
        raise NeedsWholeNumbers(f"{where} takes whole numbers as indices, but got {dtype}. For a mask, use ops.where.")


def _check_within(indices: Array, size: int, where: str) -> None:
    if (wrong := indices[(indices < 0) | (indices >= size)]).size:
        raise InvalidValue(f"{where} got the index {wrong[0]} for an axis of size {size}. Use 0 to {size - 1}.")


def take_along(x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    """Each place has indices of its own, as in `torch.gather`. The two shapes may differ only along `axis`,
    except that the indices may have size 1 on all later axes.
    """
    if traced(x, indices):
        return record("take_along", x, indices, axis=axis)
    b = backend_of(x, indices)
    x = b.asarray(x)
    indices, shape = _checked_indices(x, indices, axis, "A gather"), b.shape(x)
    _check_alike(shape, b.shape(indices), axis)
    outer, inner = count(shape[:axis]), count(shape[axis + 1 :])
    length = b.shape(indices)[axis]
    rows = b.reshape(indices, (outer, length, count(b.shape(indices)[axis + 1 :])))
    size, width = b.cast(b.asarray(shape[axis], rows), "int64"), b.cast(b.asarray(inner, rows), "int64")
    places = (b.arange(outer, x)[:, None, None] * size + rows) * width + b.arange(inner, x)
    return b.reshape(b.take(b.reshape(x, (count(shape), 1)), places), shape[:axis] + (length,) + shape[axis + 1 :])


@static
def _check_alike(shape: Shape, indices: Shape, axis: int) -> None:
    is_spread = not any([differ(size, 1) for size in indices[axis + 1 :]])
    compared = [i for i in range(len(shape)) if i < axis or (i > axis and not is_spread)]
    if len(shape) != len(indices) or any([differ(shape[i], indices[i]) for i in compared]):
        raise InvalidValue(
            f"A gather along axis {axis} got indices of shape {show(indices)} for a tensor of shape {show(shape)}. "
            "Their other axes must be equal."
        )


def flip(x: Tensor, axis: int = -1) -> Tensor:
    """Reverse the order of the values along an axis, by default the last."""
    if traced(x):
        return record("flip", x, axis=one_axis(axis, x.ndim, "ops.flip"))
    b = backend_of(x)
    x = b.asarray(x)
    axis = one_axis(axis, x.ndim, "ops.flip")
    places = b.arange(b.shape(x)[axis], x)
    return picked(x, places[-1:] - places, axis)


def channel_shuffle(x: Tensor, groups: int) -> Tensor:
    """Interleave `groups` equal runs of the last axis: channel j of group g moves to place j * groups + g."""
    groups = _checked_groups(groups)
    if traced(x):
        return record("channel_shuffle", x, groups=groups)
    b = backend_of(x)
    x = b.asarray(x)
    shape = b.shape(x)
    runs = b.reshape(x, (count(shape[:-1]), groups, _per_group(shape, groups)))
    return b.reshape(b.transpose(runs, (0, 2, 1)), shape)


@static
def _checked_groups(groups: int) -> int:
    return checks.whole(groups, "The groups of ops.channel_shuffle")


@static
def _per_group(shape: Shape, groups: int) -> int:
    if len(shape) < 2 or shape[-1] % groups:
        raise InvalidValue(
            f"ops.channel_shuffle got shape {show(shape)} and groups={groups}. It takes (batch, ..., channels), "
            "with a number of channels that the groups divide."
        )
    return shape[-1] // groups


def argmax(x: Tensor, axis: int = -1, *, keepdims: bool = False) -> Tensor:
    """The int64 index of the largest value along an axis, by default the last. Of ties, or of NaNs, the first wins."""
    if recorded(x):
        return record("argmax", x, axis=one_axis(axis, x.ndim, "ops.argmax"), keepdims=bool(keepdims))
    b = backend_of(x)
    x = b.stop_gradient(b.asarray(x))
    x = x if is_float(b.dtype(x)) else b.cast(x, "int64")
    axis = one_axis(axis, x.ndim, "ops.argmax")
    _check_not_empty(b.shape(x), axis)
    is_best = x == b.reduce("max", x, (axis,), True)
    is_best = is_best | b.unary("isnan", x) if is_float(b.dtype(x)) else is_best
    size = b.shape(x)[axis]
    places = b.reshape(b.arange(size, x), (size,) + (1,) * (x.ndim - axis - 1))
    return b.reduce("min", b.where(is_best, places, places[-1:]), (axis,), keepdims)


@static
def _check_not_empty(shape: Shape, axis: int) -> None:
    if isinstance(shape[axis], int) and shape[axis] == 0:
        raise InvalidValue(f"ops.argmax got shape {show(shape)}, which has no values along axis {axis}.")


class _TakeAxes(Axes):
    def keeps_samples_apart(self, attrs: Attrs, ndim: int) -> bool:
        return attrs["axis"] != 0


def _taken_like(x: Tensor, indices: Tensor, *, axis: int) -> tuple[Shape, Any]:
    _check_whole(np.asarray(indices).dtype.name, "ops.take")
    _check_within(np.asarray(indices), x.shape[axis], "ops.take")
    return (*x.shape[:axis], *np.shape(indices), *x.shape[axis + 1 :]), x.dtype


_AXIS = {"axis": attributes.whole(0, attributes.MOST_AXES - 1)}
RECORDS = (
    Op("take", take, Scale.KEEP, _TakeAxes(), _AXIS, picks_by_index=True, infer=_taken_like),
    Op("take_along", take_along, Scale.KEEP, _TakeAxes(), _AXIS, picks_by_index=True),
    Op("flip", flip, Scale.KEEP, ALONG_AXIS, _AXIS, decomposed_as=("concat",)),
    Op(
        "channel_shuffle",
        channel_shuffle,
        Scale.KEEP,
        PER_SAMPLE,
        {"groups": attributes.whole(1)},
        decomposed_as=("reshape", "reshape"),
    ),
    Op("argmax", argmax, Scale.NEW, ALONG_AXIS, _AXIS | {"keepdims": attributes.flag}, ranks=True),
)
