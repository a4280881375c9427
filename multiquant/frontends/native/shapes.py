"""The frameworks' shape operations and reductions, expressed in graph operations."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from ... import ops
from ..._base import trees
from ...backend_api import Function, Tensor
from ..symbol import Symbol
from .elementwise import kind_of
from .recorder import Missing

# torch writes "to the end" as the largest integer.
_ENDLESS = 2**31 - 1


def whole_numbers(values: Any) -> tuple[int, ...]:
    """Sizes or axes, which a framework may pass as a number, a list or a tensor."""
    if any(isinstance(item, Symbol) for item in trees.leaves(values)):
        raise Missing("with sizes or indices that are computed from tensors")
    return tuple(int(item) for item in np.ravel(values))


def lengths(x: Tensor) -> tuple[int, ...]:
    """The shape, for a rule that records different nodes at different sizes. Its decisions limit the graph's sizes."""
    return x.tracer.watched_shape(x) if isinstance(x, Symbol) else x.shape


def reshape(x: Tensor, shape: Any) -> Tensor:
    return ops.reshape(x, whole_numbers(shape))


def transpose(x: Tensor, axes: Any) -> Tensor:
    return ops.transpose(x, whole_numbers(axes))


def move_axis(x: Tensor, source: int, target: int) -> Tensor:
    order = [axis for axis in range(x.ndim) if axis != source % x.ndim]
    order.insert(target % x.ndim, source % x.ndim)
    return ops.transpose(x, order)


def swap_axes(x: Tensor, first: int = -2, second: int = -1) -> Tensor:
    order = list(range(x.ndim))
    order[first], order[second] = order[second], order[first]
    return ops.transpose(x, order)


def expand_dims(x: Tensor, axis: Any) -> Tensor:
    axis = int(axis) % (x.ndim + 1)
    return ops.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))


def squeeze(x: Tensor, axes: Any = ()) -> Tensor:
    chosen = {axis % x.ndim for axis in whole_numbers(axes)} or range(x.ndim)
    return ops.reshape(x, [size for axis, size in enumerate(lengths(x)) if axis not in chosen or size != 1])


def index(x: Tensor, items: Any) -> Tensor:
    """x[items], for positions, slices, None and the ellipsis."""
    items = list(items) if isinstance(items, tuple) else [items]
    if not all(item is None or item is ... or isinstance(item, (slice, int, np.integer)) for item in items):
        raise Missing("by a tensor or a list")
    if ... in items:
        dots, named = items.index(...), sum(item is not None for item in items) - 1
        items[dots : dots + 1] = [slice(None)] * (x.ndim - named)
    taken = [item for item in items if item is not None]
    for axis, item in enumerate(taken):
        if isinstance(item, slice) and item.step is not None and whole_numbers(item.step)[0] < 0:
            start, stop = (None if end is None else ~whole_numbers(end)[0] for end in (item.start, item.stop))
            x, taken[axis] = ops.flip(x, axis), slice(start, stop, -whole_numbers(item.step)[0])
    taken = [_open_ended(item, size) for item, size in zip(taken, x.shape, strict=False)]
    y = x[tuple(taken)]
    if 0 in y.shape and isinstance(x, Symbol) and x.tracer.watch is not None:  # `concat` leaves an empty part out
        for item, size in zip(taken, lengths(x), strict=False):
            if isinstance(item, slice):
                x.tracer.watch.note_bound(size, max(item.start or 0, 0) - min(item.stop or 0, 0))
    for axis, item in enumerate(item for item in items if item is None or isinstance(item, slice)):
        y = expand_dims(y, axis) if item is None else y
    return y


def _open_ended(item: Any, size: int) -> Any:
    """Replace a stop at the end of the axis with None, so that the slice still reaches the end at other input sizes."""
    if not isinstance(item, slice):
        return item
    start, stop, step = (
        None if part is None else whole_numbers(part)[0] for part in (item.start, item.stop, item.step)
    )
    is_end = stop is None or stop == size or stop >= _ENDLESS
    return slice(start or None, None if is_end else stop, None if step == 1 else step)


def along(x: Tensor, axis: Any, item: Any) -> Tensor:
    return index(x, (slice(None),) * (int(axis) % x.ndim) + (item,))


def block(x: Tensor, starts: Any, sizes: Any) -> Tensor:
    """Slice by a start and a size per axis. A size of -1 runs to the end."""
    pairs = zip(whole_numbers(starts), whole_numbers(sizes), strict=True)
    return index(x, tuple(slice(start, None if size < 0 else start + size) for start, size in pairs))


def split(x: Tensor, sizes: Any, axis: Any = 0) -> list[Tensor]:
    """Split by a list of sizes, one of which may be -1, or by a single size, where the last part may be shorter."""
    total = x.shape[int(axis)]
    if np.ndim(sizes) == 0:
        sizes = [min(sizes, lengths(x)[int(axis)] - start) for start in range(0, total, sizes)]
    edges = itertools.accumulate((total - sum(sizes) - 1 if size < 0 else size for size in sizes), initial=0)
    return [along(x, axis, slice(start, stop)) for start, stop in itertools.pairwise(edges)]


def chunk(x: Tensor, parts: int, axis: Any = 0) -> list[Tensor]:
    return split(x, -(-lengths(x)[int(axis)] // parts), axis)


def unstack(x: Tensor, axis: int = 0) -> list[Tensor]:
    return [along(x, axis, position) for position in range(x.shape[axis])]


def concat(parts: Sequence[Tensor], axis: Any = 0) -> Tensor:
    parts = [part for part in parts if 0 not in part.shape]
    return ops.concat(parts, int(axis) % parts[0].ndim)


def stack(parts: Sequence[Tensor], axis: int = 0) -> Tensor:
    return concat([expand_dims(part, axis) for part in parts], axis)


def flip(x: Tensor, axes: Any) -> Tensor:
    for axis in whole_numbers(axes):
        x = ops.flip(x, axis)
    return x


def roll(x: Tensor, shifts: Any, axes: Any = None) -> Tensor:
    """Roll by a shift for each axis. Without axes, roll the flattened tensor."""
    if axes is None or not whole_numbers(axes):
        return ops.reshape(roll(ops.reshape(x, -1), shifts, 0), x.shape)
    for shift, axis in np.broadcast(whole_numbers(shifts), whole_numbers(axes)):
        x = ops.roll(x, shift, axis)
    return x


def cumsum(x: Tensor, axis: Any, exclusive: bool = False, reverse: bool = False) -> Tensor:
    axis, backwards = int(axis) % x.ndim, [axis] if reverse else []
    y = ops.cumsum(flip(x, backwards), axis)
    if exclusive:
        y = pad(y, [(1, -1) if place == axis else (0, 0) for place in range(x.ndim)])
    return flip(y, backwards)


def broadcast(x: Tensor, shape: Any) -> Tensor:
    """Broadcast `x` to `shape`. A size of -1 keeps the size of that axis."""
    sizes = whole_numbers(shape)
    have = (1,) * (len(sizes) - x.ndim) + x.shape
    return x.tracer.broadcast(x, tuple(old if new < 0 else new for old, new in zip(have, sizes, strict=True)))


def tile(x: Tensor, counts: Any) -> Tensor:
    counts = (1,) * (x.ndim - len(whole_numbers(counts))) + whole_numbers(counts)
    x = ops.reshape(x, (1,) * (len(counts) - x.ndim) + x.shape)
    for axis, count in enumerate(counts):
        x = concat([x] * count, axis) if x.shape[axis] > 1 else x
    return broadcast(x, [count if size == 1 else size for size, count in zip(x.shape, counts, strict=True)])


def _cropping(before: int, after: int) -> slice:
    return slice(max(-before, 0), after if after < 0 else None)


def pad(x: Tensor, pairs: Any, value: Any = 0.0) -> Tensor:
    """Pad with a constant, by a (before, after) pair for each axis. Negative widths crop."""
    widths = np.reshape(whole_numbers(pairs), (-1, 2)).tolist()
    x = index(x, tuple(_cropping(*pair) for pair in widths))
    return ops.pad(x, np.maximum(widths, 0).tolist(), constant_values=float(value or 0))


def pad_last_first(x: Tensor, widths: Any, mode: str = "constant", value: Any = 0.0) -> Tensor:
    """Pad by a flat list of widths that starts at the last axis, as in torch and MindSpore."""
    pairs = np.reshape(whole_numbers(widths), (-1, 2))[::-1].tolist()
    pairs = [[0, 0]] * (x.ndim - len(pairs)) + pairs
    return pad(x, pairs, value) if mode == "constant" else pad_with_copies(x, pairs, mode)


def pad_with_copies(x: Tensor, pairs: Any, mode: str) -> Tensor:
    # The position of the nearest copy before the start, and the step to the next. The end mirrors that.
    nearest, step = {"reflect": (1, 1), "symmetric": (0, 1), "replicate": (0, 0), "edge": (0, 0), "circular": (-1, -1)}[
        mode
    ]
    for axis, (before, after) in enumerate(np.reshape(whole_numbers(pairs), (-1, 2)).tolist()):
        kept = x if min(before, after) >= 0 else along(x, axis, _cropping(before, after))
        source = kept if mode == "circular" else x
        starts = [nearest + step * n for n in reversed(range(before))]
        positions = starts + [~(nearest + step * n) for n in range(after)]
        rows = [along(source, axis, slice(position, position + 1 or None)) for position in positions]
        x = concat([*rows[: len(starts)], kept, *rows[len(starts) :]], axis)
    return x


def reduction(function: Function) -> Function:
    """Wrap a reduction for frameworks in which an empty list of axes means all axes."""

    def reduce(x: Tensor, axes: Any = None, keepdim: bool = False, kind: str | None = None) -> Tensor:
        """`kind` is the NumPy kind of the dtype that the operand is first converted to."""
        if kind == "b" or (kind == "i" and kind_of(x) == "f"):
            raise Missing("with a dtype that rounds its operand")
        return function(x, None if axes is None else whole_numbers(axes) or None, keepdims=bool(keepdim))

    return reduce


def norm(x: Tensor, order: float | None, axes: Any, keepdims: bool, kind: str | None = None) -> Tensor:
    if order not in (None, 1, 2):
        raise Missing(f"of order {order}")
    total = reduction(ops.sum)(ops.abs(x) if order == 1 else x * x, axes, keepdims, kind)
    return total if order == 1 else ops.sqrt(total)


def variance(x: Tensor, axes: Any, correction: float, keepdims: bool) -> Tensor:
    mean = reduction(ops.mean)
    result = mean((x - mean(x, axes, True)) ** 2, axes, keepdims)
    count = x.value.size // result.value.size
    return result * (count / (count - correction))


def matmul(a: Tensor, b: Tensor, swap_a: bool = False, swap_b: bool = False) -> Tensor:
    if isinstance(a, np.ndarray) and not (a.any() or swap_a or swap_b) and b.ndim == 2:
        return a[..., :1].repeat(b.shape[1], -1)  # as for an unrolled layer's first state: zeros have no range to learn
    return ops.matmul(swap_axes(a) if swap_a else a, swap_axes(b) if swap_b else b)


def einsum(equation: str, operands: Sequence[Tensor]) -> Tensor:
    """An einsum of two operands, as one matrix product."""
    inputs, arrow, result = equation.replace(" ", "").partition("->")
    terms = inputs.split(",")
    if len(terms) != 2 or not arrow:
        raise Missing(repr(equation))
    spare = [x.ndim - len(term) + 3 if "..." in term else 0 for x, term in zip(operands, terms, strict=True)]
    digits = "0123456789"[: max(spare)]
    left, right = (term.replace("...", digits[len(digits) - n :]) for term, n in zip(terms, spare, strict=True))
    result = result.replace("...", digits)
    shared = [axis for axis in left if axis in right and axis in result]
    summed = [axis for axis in left if axis in right and axis not in result]
    rows, columns = [axis for axis in left if axis not in right], [axis for axis in right if axis not in left]
    if sorted(shared + rows + columns) != sorted(result) or len(set(left)) + len(set(right)) < len(left + right):
        raise Missing(repr(equation))
    sizes = dict(zip(left + right, operands[0].shape + operands[1].shape, strict=True))

    def grouped(x: Tensor, term: str, groups: list[list[str]]) -> Tensor:
        x = ops.transpose(x, [term.index(axis) for group in groups for axis in group])
        return ops.reshape(x, [int(np.prod([sizes[axis] for axis in group])) for group in groups])

    leading = [[axis] for axis in shared]
    # Without shared batch axes, the left operand's leading axes need no flattening.
    a = grouped(operands[0], left, [*leading, rows, summed] if shared else [*([axis] for axis in rows), summed])
    product = ops.matmul(a, grouped(operands[1], right, [*leading, summed, columns]))
    order = shared + rows + columns
    return ops.transpose(ops.reshape(product, [sizes[axis] for axis in order]), [order.index(axis) for axis in result])
