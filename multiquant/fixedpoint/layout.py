"""The shapes of `frac_bits` and `scales`: one for the whole tensor, or one for each channel."""

import numbers
from typing import Any

from .._base import Error, InvalidType, InvalidValue
from ..backend_api import Shape, Tensor, backend_of
from ..ops.arguments import differ, show


class OutOfRange(Error, IndexError):
    pass


def shape_of(x: Tensor) -> Shape:
    """The sizes, with None for those that are known only when a graph runs."""
    return tuple([None if size is None else int(size) for size in x.shape])


def is_single(x: Tensor) -> bool:
    return all([size == 1 for size in shape_of(x)])


def is_per_column(x: Tensor) -> bool:
    """Whether the tensor varies along its last axis at most."""
    return all([size == 1 for size in shape_of(x)[:-1]])


def check_per_channel(given: Tensor, values: Tensor, what: str) -> None:
    """Check that `given` is per tensor or per channel.

    Channels are the last axis, or the one before it for a depthwise kernel (..., channels, 1).
    """
    sizes, shape = shape_of(given), shape_of(values)
    axis = -2 if len(sizes) > 1 and sizes[-1] == 1 and shape[-1:] == (1,) else -1
    varying = [index - len(sizes) for index, size in enumerate(sizes) if size != 1]
    fits = varying == [axis] and (not shape or (len(shape) >= -axis and not differ(sizes[axis], shape[axis])))
    if len(sizes) > max(len(shape), 1) or (varying and not fits):
        raise InvalidValue(
            f"{what} has shape {show(sizes)}, but the values have shape {show(shape)}. "
            "Give one number, or one for each index of the last axis."
        )


def full_index(index: Any, shape: Shape) -> tuple[Any, ...]:
    """`index` without an ellipsis, and with an item for every axis."""
    items = [_checked(item) for item in (index if isinstance(index, tuple) else (index,))]
    missing = len(shape) - len([item for item in items if item is not None and item is not Ellipsis])
    if missing < 0 or items.count(Ellipsis) > 1:
        raise OutOfRange(f"The index {index!r} has too many parts for shape {show(shape)}.")
    gap = items.index(Ellipsis) if Ellipsis in items else len(items)
    items[gap : gap + 1] = [slice(None)] * missing
    for item, size in zip([item for item in items if item is not None], shape, strict=True):
        if isinstance(item, int) and size is not None and not -size <= item < size:
            raise OutOfRange(f"The index {index!r} is outside shape {show(shape)}.")
    return tuple(items)


def _checked(item: Any) -> Any:
    if isinstance(item, numbers.Integral) and not isinstance(item, bool):
        return int(item)
    if item is None or item is Ellipsis:
        return item
    if not isinstance(item, slice):
        raise InvalidType(f"A fixed-point tensor is indexed by ints, slices, None and ..., but got {item!r:.80}.")
    if item.step is not None and item.step < 1:
        raise InvalidValue(f"A slice of a fixed-point tensor needs a positive step, but got {item.step}.")
    return item


def index_per_channel(given: Tensor, index: tuple[Any, ...]) -> Tensor:
    """The part of `frac_bits` or `scales` that belongs to the values at a `full_index`."""
    b = backend_of(given)
    if is_single(given):
        return b.reshape(given, ())
    sizes = list(shape_of(given))
    while sizes[0] == 1:
        sizes.pop(0)
    places = [place for place, item in enumerate(index) if item is not None]
    part = b.index(b.reshape(given, (-1, *sizes[1:])), index[places[-len(sizes)] :])
    return b.reshape(part, ()) if isinstance(index[places[-len(sizes)]], int) else part
