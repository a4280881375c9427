"""Writes into a part of a tensor, as new tensors that are joined from the old and the written values."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ... import ops
from ...backend_api import Tensor
from ..symbol import Symbol
from . import shapes
from .elementwise import cast, filled_like, kind_of
from .recorder import Missing


def overwritten(x: Tensor, value: Any) -> Tensor:
    """`value` in the shape and the kind of dtype of `x`."""
    if isinstance(value, Symbol):
        value = ops.reshape(value, value.shape[max(value.ndim - np.ndim(_array(x)), 0) :])
        value = cast(value, kind_of(x))
        if value.shape == np.shape(_array(x)):
            return value
        return (
            ops.zeros_like(x) + value
            if isinstance(x, Symbol) and kind_of(x) != "b"
            else shapes.broadcast(value, np.shape(_array(x)))
        )
    value = np.asarray(value).astype(_array(x).dtype)
    if not isinstance(x, Symbol):
        return np.broadcast_to(value, np.shape(x))
    if kind_of(x) == "b":
        return (x & ~x) | value
    return filled_like(x, value.item()) if value.size == 1 else ops.zeros_like(x) + value


def _array(x: Tensor) -> Any:
    return x.value if isinstance(x, Symbol) else np.asarray(x)


def with_part(x: Tensor, axis: int, item: Any, part: Tensor) -> Tensor:
    """`x`, with `part` in place of what a position, a slice or a list of positions picks along `axis`."""
    axis, size = axis % x.ndim, x.shape[axis]
    if isinstance(item, (int, np.integer)):
        item, part = slice(item, item + 1 or None), shapes.expand_dims(part, axis)
    places = np.arange(size)[item]
    if not len(places):
        return x
    if not isinstance(item, slice) or item.step not in (None, 1):
        sources = np.arange(size)
        sources[places] = size + np.arange(len(places))
        return ops.take(shapes.concat([x, part], axis), sources, axis)
    before = _pieces(x, axis, slice(None, item.start)) if places[0] else []
    after = _pieces(x, axis, slice(item.stop, None)) if places[-1] < size - 1 else []
    y = shapes.concat([*before, part, *after], axis)
    if isinstance(y, Symbol) and (not isinstance(x, Symbol) or x.name in y.tracer.assembled):  # type: ignore[attr-defined]
        y.tracer.assembled[y.name] = axis, [*before, part, *after]  # type: ignore[attr-defined]
    return y


def _pieces(x: Tensor, axis: int, cut: slice) -> list[Tensor]:
    """A slice of `x`. Of a constant that is being filled, this uses the parts, and none that has been replaced."""
    joined_on, parts = x.tracer.assembled.get(x.name, (None, ())) if isinstance(x, Symbol) else (None, ())  # type: ignore[attr-defined]
    if joined_on != axis:
        return [shapes.along(x, axis, cut)]
    (start, stop, _), found = cut.indices(x.shape[axis]), []
    for part in parts:
        if start <= 0 and stop >= part.shape[axis]:  # a slice of each part at each write would grow quadratically
            found.append(part)
        elif start < part.shape[axis] and stop > 0:
            found.append(shapes.along(part, axis, slice(max(start, 0), stop)))
        start, stop = start - part.shape[axis], stop - part.shape[axis]
    return found


def assigned(x: Tensor, index: Any, value: Any) -> Tensor:
    """What `x[index] = value` makes of `x`."""
    items = list(index) if isinstance(index, tuple) else [index]
    if len(items) == 1 and hasattr(items[0], "ndim") and kind_of(items[0]) == "b":
        if np.size(_array(value)) != 1:
            raise Missing("of several values under a mask (use where)")
        mask = items[0][(..., *[None] * (x.ndim - items[0].ndim))]
        return ops.where(mask, value if isinstance(value, Symbol) else _array(value).astype(_array(x).dtype).item(), x)
    if any(item is None or isinstance(item, Symbol) for item in items) or sum(map(np.ndim, items)) > 1:
        raise Missing("at computed places, or by several lists")
    if dots := [place for place, item in enumerate(items) if item is ...]:
        items[dots[0] : dots[0] + 1] = [slice(None)] * (x.ndim - len(items) + 1)
    if sum(map(np.ndim, items)) and any(isinstance(item, int) for item in items):
        raise Missing("by a list and a position at once")
    return _assigned(x, 0, items, value)


def _assigned(x: Tensor, axis: int, items: Sequence[Any], value: Any) -> Tensor:
    if not items:
        return overwritten(x, value)
    item = items[0]
    old = ops.take(x, np.arange(x.shape[axis])[item], axis) if np.ndim(item) else shapes.along(x, axis, item)
    return with_part(x, axis, item, _assigned(old, axis + (old.ndim == x.ndim), items[1:], value))
