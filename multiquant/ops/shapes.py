"""Operations that move values without changing them."""

import itertools
import math
import operator
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

from .._base import InvalidType, InvalidValue, checks
from ..backend_api import Pairs, Shape, Tensor, backend_of, framework_of, record, static, traced
from . import attributes
from .arguments import as_pair, differ, one_axis, show, some_axes
from .record import ALONG_AXIS, ELEMENTWISE, OPAQUE, PER_SAMPLE, Attrs, Axes, Op, Scale

_MOST_SHIFT = 2**30  # TensorFlow and TFLite compute with sizes in int32


def count(sizes: Shape) -> Any:
    """The product of sizes, which in a graph may be tensors."""
    total = 1
    for size in sizes:
        total = total * size
    return total


def reshape(x: Tensor, shape: int | Sequence[int]) -> Tensor:
    """Give `x` a new shape. One size may be -1, and is then inferred."""
    target = tuple(shape) if isinstance(shape, (tuple, list)) else (shape,)
    if traced(x):
        return record("reshape", x, shape=target)
    b = backend_of(x)
    x = b.asarray(x)
    return b.reshape(x, _resolve_shape(b.shape(x), target))


def size_terms(target: Shape) -> Shape:
    """A graph's reshape target, with (axis, times, over) for each size that follows the input's size on an axis.

    None stands for the input's size on the same axis.
    """
    return tuple([(axis, 1, 1) if size is None else size for axis, size in enumerate(target)])


@static
def _resolve_shape(shape: Shape, target: Shape) -> Shape:
    sizes = [shape[term[0]] * term[1] // term[2] if isinstance(term, tuple) else term for term in size_terms(target)]
    if any([framework_of(size) for size in (*shape, *sizes)]):
        return tuple(sizes)
    sizes = [checks.whole(size, "Each size for ops.reshape", minimum=-1) for size in sizes]
    total, known = math.prod(shape), math.prod([size for size in sizes if size != -1])
    if sizes.count(-1) == 1 and known > 0 and total % known == 0:
        return tuple([total // known if size == -1 else size for size in sizes])
    if -1 in sizes or known != total:
        raise InvalidValue(
            f"ops.reshape cannot turn shape {show(shape)} into {target}. "
            f"The new shape must hold {total} values too, and may have one -1."
        )
    return tuple(sizes)


def flatten(x: Tensor) -> Tensor:
    """Merge all axes but the first: (batch, rest)."""
    if traced(x):
        return record("flatten", x)
    b = backend_of(x)
    x = b.asarray(x)
    one_axis(0, x.ndim, "ops.flatten")
    shape = b.shape(x)
    return b.reshape(x, (shape[0], count(shape[1:])))


def transpose(x: Tensor, axes: Sequence[int] | None = None) -> Tensor:
    """Reorder the axes; by default, reverse them."""
    if traced(x):
        return record("transpose", x, axes=_permutation(axes, x.ndim))
    b = backend_of(x)
    x = b.asarray(x)
    return b.transpose(x, _permutation(axes, x.ndim))


@static
def _permutation(axes: Sequence[int] | None, ndim: int) -> tuple[int, ...]:
    order = tuple(range(ndim))[::-1] if axes is None else some_axes(axes, ndim, "ops.transpose")
    if len(order) != ndim:
        raise InvalidValue(f"ops.transpose got axes={axes}, but must be given all {ndim} axes in some order.")
    return order


def _alike(tensors: Sequence[Tensor]) -> list[Tensor]:
    b = backend_of(*tensors)
    widest = b.asarray(tensors[0])
    for item in tensors[1:]:
        widest = as_pair(widest, item)[0]
    return [as_pair(widest, item)[1] for item in tensors]


@static
def _check_sequence(is_sequence: bool, where: str) -> None:
    if not is_sequence:
        raise InvalidType(f"{where} takes a list of one or more tensors, as in {where}([a, b]).")


def concat(tensors: Sequence[Tensor], axis: int = -1) -> Tensor:
    """Concatenate tensors along an existing axis, by default the last (the channels)."""
    _check_sequence(isinstance(tensors, (list, tuple)) and len(tensors) > 0, "ops.concat")
    if traced(*tensors):
        return record("concat", *tensors, axis=axis)
    parts = _alike(tensors)
    b = backend_of(parts[0])
    return b.concat(parts, _concat_axis(tuple([b.shape(part) for part in parts]), axis))


@static
def _concat_axis(shapes: tuple[Shape, ...], axis: int) -> int:
    first = shapes[0]
    axis = one_axis(axis, len(first), "ops.concat")
    for shape in shapes:
        if len(shape) != len(first) or any([differ(shape[i], first[i]) for i in range(len(first)) if i != axis]):
            raise InvalidValue(
                f"Shapes {show(first)} and {show(shape)} cannot be joined along axis {axis}: "
                "their other axes must be equal."
            )
    return axis


def expand_dims(x: Tensor, axis: int) -> Tensor:
    if not traced(x):
        x = backend_of(x).asarray(x)
    return x[_index_on(one_axis(axis, x.ndim + 1, "ops.stack"), None)]


def _index_on(axis: int, item: slice | None) -> tuple[Any, ...]:
    return (slice(None),) * axis + (item,)


def stack(tensors: Sequence[Tensor], axis: int = 0) -> Tensor:
    """Join tensors of one shape along a new axis."""
    _check_sequence(isinstance(tensors, (list, tuple)) and len(tensors) > 0, "ops.stack")
    return concat([expand_dims(item, axis) for item in tensors], axis)


def split(x: Tensor, sections: int | Sequence[int], axis: int = -1) -> list[Tensor]:
    """Split along an axis, by default the last. `sections` is a number of equal parts, or the indices to split at."""
    if not traced(x):
        x = backend_of(x).asarray(x)
    axis = one_axis(axis, x.ndim, "ops.split")
    return [x[_index_on(axis, slice(start, stop))] for start, stop in _cuts(x.shape[axis], sections)]


@static
def _cuts(size: int, sections: int | Sequence[int]) -> Pairs:
    if isinstance(sections, (list, tuple)):
        edges = [operator.index(edge) for edge in sections]
    else:
        parts = checks.whole(sections, "The number of sections for ops.split")
        if size % parts:
            raise InvalidValue(f"ops.split cannot cut {size} values into {parts} equal parts. Give a list of indices.")
        edges = [size // parts * part for part in range(1, parts)]
    return tuple(itertools.pairwise([0, *edges, None]))


def pad(x: Tensor, pad_width: Any, *, constant_values: float = 0.0) -> Tensor:
    """Pad with a constant. `pad_width` is a number, a (before, after) pair, or a pair for each axis."""
    if traced(x):
        return record("pad", x, pad_width=_widths(pad_width, x.ndim), constant_values=float(constant_values))
    b = backend_of(x)
    x = b.asarray(x)
    return b.pad(x, _widths(pad_width, x.ndim), constant_values)


@static
def _widths(pad_width: Any, ndim: int) -> Pairs:
    nested = isinstance(pad_width, (tuple, list)) and any([isinstance(w, (tuple, list)) for w in pad_width])
    pairs = list(pad_width) if nested else [pad_width]
    if len(pairs) not in (1, ndim):
        raise InvalidValue(
            f"ops.pad got pad_width={pad_width}, but the tensor has {ndim} axes. "
            "Give a (before, after) pair for each, the batch and the channels included."
        )
    widths = [checks.per_axis(pair, "Each width for ops.pad", 2, minimum=0) for pair in pairs]
    return tuple([(before, after) for before, after in widths * (ndim // len(pairs))])


def upsample(x: Tensor, factor: int | Sequence[int]) -> Tensor:
    """Repeat each value along the axes between the batch and the channels (nearest neighbour)."""
    if traced(x):
        return record("upsample", x, factor=_factors(factor, x.ndim))
    b = backend_of(x)
    x = b.asarray(x)
    factors = _factors(factor, x.ndim)
    for index in range(len(factors)):
        axis, shape = index + 1, b.shape(x)
        copies = b.concat([expand_dims(x, axis + 1)] * factors[index], axis + 1)
        x = b.reshape(copies, shape[:axis] + (shape[axis] * factors[index],) + shape[axis + 1 :])
    return x


@static
def _factors(factor: int | Sequence[int], ndim: int) -> tuple[int, ...]:
    if ndim < 3:
        raise InvalidValue(f"ops.upsample needs (batch, ..., channels), but the tensor has only {ndim} axes.")
    return checks.per_axis(factor, "The factor for ops.upsample", ndim - 2)


def roll(x: Tensor, shift: int, axis: int = -1) -> Tensor:
    """Shift values along an axis, by default the last. Those that leave at one end come back at the other."""
    shift = _checked_shift(shift)
    if traced(x):
        return record("roll", x, shift=shift, axis=one_axis(axis, x.ndim, "ops.roll"))
    b = backend_of(x)
    x = b.asarray(x)
    axis = one_axis(axis, x.ndim, "ops.roll")
    start, stop = _window(b.shape(x)[axis], shift)
    # One slice of two copies, since one of two slices may be empty, and MindSpore's gradient then fails.
    return b.index(b.concat([x, x], axis), _index_on(axis, slice(start, stop)))


@static
def _checked_shift(shift: int) -> int:
    return checks.whole(shift, "The shift for ops.roll", -_MOST_SHIFT, _MOST_SHIFT)


@static
def _window(size: Any, shift: int) -> tuple[Any, Any]:
    start = -shift % (size if framework_of(size) else max(size, 1))
    return start, start + size


def zeros_like(x: Tensor) -> Tensor:
    """Zeros of the same shape and dtype."""
    if traced(x):
        return record("zeros_like", x)
    b = backend_of(x)
    return b.zeros_like(b.asarray(x))


def _concat_operands(*tensors: Tensor, axis: int) -> Tensor:
    return concat(tensors, axis)


def _open_shape(attrs: Sequence[Attrs], inputs: Sequence[Shape], results: Sequence[Shape]) -> Attrs | None:
    """A reshape target that fits all traces. Each size is a number, -1 to infer it, or as in `size_terms`."""
    wanted, sizes = attrs[0]["shape"], list[Any]()
    for axis, found in enumerate(zip(*results, strict=True)):
        kept = all(shape[axis : axis + 1] == (size,) for shape, size in zip(inputs, found, strict=True))
        sizes.append(found[0] if len(set(found)) == 1 else None if kept else -1)
    if -1 in wanted and -1 not in sizes:
        sizes[wanted.index(-1)] = -1
    if sizes.count(-1) > 1:
        columns, used = zip(sizes, zip(*results, strict=True), strict=True), set[int]()
        sizes = [_following(inputs, found, used) if size == -1 else size for size, found in columns]
    return None if sizes.count(-1) > 1 else {"shape": tuple(sizes)}


def _following(inputs: Sequence[Shape], sizes: Shape, used: set[int]) -> Any:
    """The first unused axis of the input that the sizes are a fixed multiple or part of, or else -1."""
    for axis, given in enumerate(zip(*inputs, strict=True)):
        ratios = {Fraction(size, old) for size, old in zip(sizes, given, strict=True) if old}
        if axis not in used and len(ratios) == 1 and 0 not in (*given, *sizes):
            used.add(axis)
            return axis, *ratios.pop().as_integer_ratio()
    return -1


def _is_size(size: Any) -> bool:
    is_term = attributes.each(attributes.whole(0), 3)(size) and size[0] < attributes.MOST_AXES and 0 not in size[1:]
    return is_term or attributes.optional(attributes.whole(-1))(size)


def _may_mix_up_axes(attrs: Attrs, shape: Shape) -> bool:
    """A size that seems to stay on its axis may have come from another, if the inferred one is as large."""
    sizes = list(zip(attrs["shape"], shape, strict=True))[1:]
    is_ambiguous = any(wanted is None and (-1, size) in sizes for wanted, size in sizes)
    return is_ambiguous or any(isinstance(size, tuple) for size in attrs["shape"])


class _PadAxes(Axes):
    def keeps_samples_apart(self, attrs: Attrs, ndim: int) -> bool:
        return attrs["pad_width"][0] == (0, 0)

    def before_transpose(self, attrs: Attrs, order: tuple[int, ...]) -> Attrs:
        return {**attrs, "pad_width": tuple(attrs["pad_width"][order.index(axis)] for axis in range(len(order)))}


_SHAPE = {"shape": attributes.each(_is_size)}
_PAD = {"pad_width": attributes.pairs(), "constant_values": attributes.number}
_FACTOR = {"factor": attributes.each(attributes.whole(1))}
_ROLL = {"shift": attributes.whole(-_MOST_SHIFT, _MOST_SHIFT), "axis": attributes.whole(0, attributes.MOST_AXES - 1)}
RECORDS = (
    Op("reshape", reshape, Scale.KEEP, OPAQUE, _SHAPE, generalize=_open_shape, follows_aspect=_may_mix_up_axes),
    Op("flatten", flatten, Scale.KEEP),
    Op("transpose", transpose, Scale.KEEP, OPAQUE, {"axes": attributes.each(attributes.axis)}),
    Op("concat", _concat_operands, Scale.JOIN, ALONG_AXIS, {"axis": attributes.axis}),
    Op(
        "pad", pad, Scale.KEEP, _PadAxes(), _PAD, makes_zeros=True, least_sizes=lambda a, _: [*map(sum, a["pad_width"])]
    ),
    Op("upsample", upsample, Scale.KEEP, PER_SAMPLE, _FACTOR, least_sizes=lambda a, _: (0, *a["factor"], 0)),
    Op("roll", roll, Scale.KEEP, ALONG_AXIS, _ROLL),
    Op("zeros_like", zeros_like, Scale.KEEP, ELEMENTWISE, makes_zeros=True),
)
