"""Moving values between the channels and blocks of pixels."""

import math
from collections.abc import Sequence
from typing import Any

from .._base import InvalidValue, checks
from ..backend_api import Shape, Tensor, backend_of, record, static, traced
from . import attributes
from .arguments import show
from .record import PER_SAMPLE, Op, Scale

_ORDERS = ("CRD", "DCR")


def depth_to_space(x: Tensor, block: int | Sequence[int], *, order: str = "CRD") -> Tensor:
    """Spread the channels of (batch, height, width, channels) over blocks of pixels. It is also called pixel shuffle.

    Formula: with blocks of r by s and c output channels, y[n, h * r + i, w * s + j, k] is x[n, h, w, m].

    Args:
        block: One number, or one for each axis between the batch and the channels. There may be one or two of those.
        order: With "CRD", as in torch and MindSpore's PixelShuffle, m = (k * r + i) * s + j. With "DCR", as in
            TensorFlow, m = (i * s + j) * c + k.
    """
    return _moved("depth_to_space", x, block, order)


def space_to_depth(x: Tensor, block: int | Sequence[int], *, order: str = "CRD") -> Tensor:
    """The inverse of `depth_to_space` with the same arguments. It is also called pixel unshuffle."""
    return _moved("space_to_depth", x, block, order)


def _moved(op: str, x: Tensor, block: Any, order: str) -> Tensor:
    if traced(x):
        return record(op, x, block=_checked_block(op, block, order, x.ndim), order=order)
    b = backend_of(x)
    x = b.asarray(x)
    block = _checked_block(op, block, order, x.ndim)
    _check_divides(op, b.shape(x), block)
    split, axes, result = rearrangement(op, b.shape(x), block, order)
    return b.reshape(b.transpose(b.reshape(x, split), axes), result)


@static
def _checked_block(op: str, block: Any, order: str, ndim: int) -> tuple[int, ...]:
    if not isinstance(order, str) or order not in _ORDERS:
        raise InvalidValue(f"ops.{op} got order={order!r}. Use 'CRD', as torch has it, or 'DCR', as TensorFlow has.")
    if ndim not in (3, 4):
        raise InvalidValue(
            f"ops.{op} takes (batch, height, width, channels) or (batch, length, channels), but got {ndim} axes."
        )
    return checks.per_axis(block, f"The block for ops.{op}", ndim - 2)


@static
def _check_divides(op: str, shape: Shape, block: Shape) -> None:
    spreads = op == "depth_to_space"
    pairs = [(shape[-1], math.prod(block))] if spreads else zip(shape[1:-1], block, strict=True)
    if any([isinstance(size, int) and size % part for size, part in pairs]):
        what = f"channels must be a multiple of {math.prod(block)}" if spreads else "sizes must be multiples of it"
        raise InvalidValue(f"ops.{op} got shape {show(shape)} and the block {block}. Its {what}.")


@static
def rearrangement(op: str, shape: Shape, block: Shape, order: str) -> tuple[Shape, tuple[int, ...], Shape]:
    """The op as a reshape to five axes, a transpose, and a reshape to the result. Sizes may be tensors."""
    batch, channels, area = shape[0], shape[-1], math.prod(block)
    (height, width), (down, across) = (1, *shape[1:-1])[-2:], (1, *block)[-2:]
    if op == "depth_to_space":
        depth = channels // area
        sizes = (height * down, width * across)[-len(block) :]
        if order == "CRD":
            return (batch * height, width, depth, down, across), (0, 3, 1, 4, 2), (batch, *sizes, depth)
        return (batch * height, width, down, across, depth), (0, 2, 1, 3, 4), (batch, *sizes, depth)
    sizes = (height // down, width // across)
    axes = (0, 2, 4, 1, 3) if order == "CRD" else (0, 2, 1, 3, 4)
    return (batch * sizes[0], down, sizes[1], across, channels), axes, (batch, *sizes[-len(block) :], channels * area)


_ATTRS = {"block": attributes.each(attributes.whole(1)), "order": attributes.one_of(*_ORDERS)}
RECORDS = (
    Op("depth_to_space", depth_to_space, Scale.KEEP, PER_SAMPLE, _ATTRS, decomposed_as=("reshape", "reshape")),
    Op("space_to_depth", space_to_depth, Scale.KEEP, PER_SAMPLE, _ATTRS, decomposed_as=("reshape", "reshape")),
)
