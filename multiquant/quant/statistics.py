"""Statistics per tensor, channel, group, token or block. NaN and infinities are ignored.

The functions take blocks: a view (outer, block, inner) of a tensor, which is reduced over the middle axis.
"""

import math

from ..backend_api import Tensor, backend_of
from ..ops.shapes import count


def as_blocks(x: Tensor, granularity: str, group_size: int, fill: float = math.nan) -> Tensor:
    """Reshape `x` to (outer, block, inner), so that each block shares one scale. `fill` pads a short last group."""
    b = backend_of(x)
    shape = b.shape(x)
    if granularity == "tensor":
        return b.reshape(x, (1, count(shape), 1))
    rows, channels = count(shape[:-1]), shape[-1]
    if granularity == "token":
        return b.reshape(x, (rows, channels, 1))
    if granularity == "channel":
        return b.reshape(x, (1, rows, channels))
    if granularity == "block":
        return _along_rows(b.reshape(x, (rows, channels)), group_size, fill)
    size = min(group_size, max(rows, 1))
    missing = -rows % size
    if missing > 0:
        x = b.pad(b.reshape(x, (rows, channels)), ((0, missing), (0, 0)), fill)
    return b.reshape(x, ((rows + missing) // size, size, channels))


def _along_rows(x: Tensor, size: int, fill: float) -> Tensor:
    b = backend_of(x)
    rows, channels = b.shape(x)
    size = min(size, max(channels, 1)) if isinstance(channels, int) else size
    missing = -channels % size
    if not isinstance(missing, int) or missing > 0:
        x = b.pad(x, ((0, 0), (0, missing)), fill)
    return b.reshape(x, (rows * ((channels + missing) // size), size, 1))


def from_blocks(blocks: Tensor, x: Tensor, granularity: str) -> Tensor:
    """The reverse of `as_blocks(x)`, for groups and blocks."""
    b = backend_of(x)
    shape, sizes = b.shape(x), b.shape(blocks)
    if granularity == "group":
        return b.reshape(b.reshape(blocks, (count(sizes[:2]), shape[-1]))[: count(shape[:-1])], shape)
    missing = -shape[-1] % sizes[1]
    if isinstance(missing, int) and missing == 0:
        return b.reshape(blocks, shape)
    return b.reshape(b.reshape(blocks, (count(shape[:-1]), shape[-1] + missing))[:, : shape[-1]], shape)


def per_scale(statistic: Tensor, x: Tensor, granularity: str) -> Tensor:
    """Reshape a statistic of `as_blocks(x)` to the shape of the scales of `x`."""
    b = backend_of(x)
    if granularity in ("group", "block"):
        return statistic
    if granularity == "token":
        return b.reshape(statistic, b.shape(x)[:-1] + (1,))
    return b.reshape(statistic, () if granularity == "tensor" else b.shape(x)[-1:])


def finite_or_zero(x: Tensor) -> Tensor:
    b = backend_of(x)
    return b.where(b.unary("isfinite", x), x, b.asarray(0.0, x))


def finite_range(blocks: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each block's finite minimum and maximum, widened to include 0, and whether it has any finite value."""
    b = backend_of(blocks)
    return b.fused_finite_range(blocks) if b.fuses(blocks) else composed_finite_range(blocks)


def composed_finite_range(blocks: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    b = backend_of(blocks)
    size = b.shape(blocks)[1]
    if isinstance(size, int) and size == 0:
        blocks = b.pad(blocks, ((0, 0), (0, 1), (0, 0)), math.nan)
    finite, zero = b.unary("isfinite", blocks), b.asarray(0.0, blocks)
    low = b.reduce("min", b.where(finite, blocks, b.asarray(math.inf, blocks)), (1,), True)
    high = b.reduce("max", b.where(finite, blocks, b.asarray(-math.inf, blocks)), (1,), True)
    return b.where(low < 0.0, low, zero), b.where(high > 0.0, high, zero), low <= high


def mean_magnitude(blocks: Tensor, threshold: Tensor = None) -> tuple[Tensor, Tensor]:
    """Each block's mean |x| over the finite magnitudes above `threshold` (0 if none), and whether there are any."""
    b = backend_of(blocks)
    magnitude = b.unary("abs", blocks)
    counted = b.unary("isfinite", blocks)
    if threshold is not None:
        counted = counted & (magnitude > threshold)
    # In float64 the sum cannot overflow, and its order hardly shows in the result.
    total = b.reduce("sum", b.cast(b.where(counted, magnitude, b.asarray(0.0, blocks)), "float64"), (1,), True)
    number = b.reduce("sum", b.cast(counted, "float64"), (1,), True)
    return b.cast(total / (number + b.cast(number == 0.0, "float64")), "float32"), number > 0.0


def percentile_range(blocks: Tensor, percent: float) -> tuple[Tensor, Tensor]:
    """The percentiles 100 - p and p, interpolated as NumPy does, and widened to include 0."""
    b = backend_of(blocks)
    finite = b.unary("isfinite", blocks)
    ordered = b.cast(finite_or_zero(b.sort(b.where(finite, blocks, b.asarray(math.inf, blocks)), 1)), "float64")
    last = b.reduce("sum", b.cast(finite, "float64"), (1,), True) - 1.0
    ranks = b.reshape(b.cast(b.arange(b.shape(blocks)[1], blocks), "float64"), (1, -1, 1))
    low = _interpolate(ordered, ranks, last * b.asarray(1.0 - percent / 100.0, last))
    high = _interpolate(ordered, ranks, last * b.asarray(percent / 100.0, last))
    zero = b.asarray(0.0, low)
    return b.where(low < 0.0, low, zero), b.where(high > 0.0, high, zero)


def _interpolate(ordered: Tensor, ranks: Tensor, position: Tensor) -> Tensor:
    b = backend_of(ordered)
    nearness = 1.0 - b.unary("abs", ranks - position)
    weights = nearness * b.cast(nearness > 0.0, "float64")
    return b.cast(b.reduce("sum", ordered * weights, (1,), True), "float32")
