"""Ops that follow the length of another tensor. Tracing writes them in place of constants that grow with a sequence."""

from typing import Any

import numpy as np

from .._base import InvalidValue
from ..backend_api import Shape, Tensor, backend_of, static
from . import attributes, shapes
from .record import Op, Scale


class TooLong(InvalidValue):
    """A sequence is longer than the tables of its positions."""


def positions(like: Tensor, *, axis: int, most: int | None, pairs: bool) -> Tensor:
    """0, 1, 2, ... for each place along an axis of `like`, which has at most `most`.

    With `pairs` it is a matrix of j - i + most - 1 at row i and column j, which numbers the distances from 0 up.
    """
    b = backend_of(like)
    size = b.shape(like)[axis]
    _check_length(size, most)
    places = b.arange(size, like)
    return places[None, :] - places[:, None] + ((most or 1) - 1) if pairs else places


@static
def _check_length(size: Any, most: int | None) -> None:
    if isinstance(size, int) and most is not None and size > most:
        raise TooLong(
            f"This model takes sequences of up to {most:,} positions, but got {size:,}. Cut the sequence. If the "
            "float model takes longer ones, quantize it again with an example of the longest."
        )


def _positions_like(like: Any, *, axis: int, most: int | None, pairs: bool) -> tuple[Shape, Any]:
    _check_length(like.shape[axis], most)
    return like.shape[axis : axis + 1] * (1 + pairs), np.int64


def reshape_along(x: Tensor, *counters: Tensor, shape: Shape) -> Tensor:
    """A reshape in which each None stands for the length of the next of `counters`."""
    b = backend_of(x)
    return shapes.reshape(x, _filled(shape, tuple([b.shape(counter)[0] for counter in counters])))


@static
def _filled(shape: Shape, lengths: Shape) -> Shape:
    if shape.count(None) != len(lengths):
        raise InvalidValue(f"A reshape to {shape} got {len(lengths)} length(s).")
    remaining = iter(lengths)
    return tuple([next(remaining) if size is None else size for size in shape])


_MOST = attributes.optional(attributes.whole(1))
_POSITIONS = {"axis": attributes.whole(0, attributes.MOST_AXES - 1), "most": _MOST, "pairs": attributes.flag}
_SHAPE = {"shape": attributes.each(attributes.optional(attributes.whole(-1)))}
RECORDS = (
    Op("positions", positions, attrs=_POSITIONS, counts_places=True, infer=_positions_like),
    Op("reshape_along", reshape_along, Scale.KEEP, attrs=_SHAPE),
)
