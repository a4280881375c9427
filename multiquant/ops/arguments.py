"""Argument handling that the operations share, so that every backend raises the same errors."""

from typing import Any

from .._base import InvalidValue, checks
from ..backend_api import Shape, Tensor, backend_of, is_float, static


def as_float(x: Any) -> Tensor:
    b = backend_of(x)
    x = b.asarray(x)
    return x if is_float(b.dtype(x)) else b.cast(x, "float32")


def as_pair(a: Any, c: Any, others: Any = None) -> tuple[Tensor, Tensor]:
    """Convert two operands to tensors of one framework and dtype. `others` is a further hint at the framework."""
    b = backend_of(a, c, others)
    if isinstance(a, (int, float)) and not isinstance(c, (int, float)):
        c = b.asarray(c, others)
        a = b.asarray(a, c)
    else:
        a = b.asarray(a, others if others is not None else c)
        c = b.asarray(c, a)
    if b.dtype(a) == b.dtype(c):
        return a, c
    dtype = _common_dtype(b.dtype(a), b.dtype(c))
    return b.cast(a, dtype), b.cast(c, dtype)


@static
def _common_dtype(a: str, b: str) -> str:
    if is_float(a) != is_float(b):
        return a if is_float(a) else b
    return "float32" if is_float(a) else "int64"


def show(shape: Shape) -> str:
    return str(tuple(size if isinstance(size, int) else None for size in shape))


def differ(a: Any, b: Any) -> bool:
    """Whether two sizes are known to differ. In a graph, a size may be unknown."""
    return isinstance(a, int) and isinstance(b, int) and a != b


@static
def one_axis(axis: int, ndim: int, where: str) -> int:
    if not -ndim <= checks.whole(axis, f"The axis of {where}", minimum=-64) < ndim:
        raise InvalidValue(f"{where} got axis={axis}, but the tensor has only {ndim} axes.")
    return int(axis) % ndim


@static
def some_axes(axis: Any, ndim: int, where: str) -> tuple[int, ...]:
    if axis is None:
        return tuple(range(ndim))
    given = axis if isinstance(axis, (tuple, list)) else (axis,)
    axes = tuple([one_axis(item, ndim, where) for item in given])
    if len(set(axes)) != len(axes):
        raise InvalidValue(f"{where} got axis={axis}, which names an axis twice.")
    return axes


@static
def check_broadcast(a: Shape, b: Shape, where: str) -> None:
    for first, second in zip(reversed(a), reversed(b), strict=False):
        if differ(first, second) and first != 1 and second != 1:
            raise InvalidValue(
                f"{where} got shapes {show(a)} and {show(b)}, which do not broadcast. "
                "Counted from the last axis, sizes must be equal or 1."
            )


@static
def check_same_shape(a: Shape, b: Shape, where: str) -> None:
    if len(a) != len(b) or any([differ(first, second) for first, second in zip(a, b, strict=True)]):
        raise InvalidValue(f"{where} needs equal shapes, but got {show(a)} and {show(b)}. Reshape one.")
