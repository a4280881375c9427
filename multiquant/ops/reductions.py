"""Operations along axes."""

from typing import Any, TypeAlias

from .._base import InvalidValue
from ..backend_api import Shape, Tensor, backend_of, is_float, record, recorded, static, traced
from . import attributes
from .arguments import as_float, as_pair, check_broadcast, differ, one_axis, show, some_axes
from .record import ALONG_AXIS, Op, Scale

Axes: TypeAlias = int | tuple[int, ...] | list[int] | None


def _reduce(name: str, x: Tensor, axis: Axes, keepdims: bool) -> Tensor:
    if traced(x) or (name in ("min", "max") and recorded(x)):
        return record(name, x, axis=some_axes(axis, x.ndim, "ops." + name), keepdims=bool(keepdims))
    b = backend_of(x)
    x = b.asarray(x)
    if name == "mean":
        x = as_float(x)
    elif not is_float(b.dtype(x)):
        x = b.cast(x, "int64")
    axes = some_axes(axis, x.ndim, "ops." + name)
    if name in ("min", "max"):
        _check_not_empty(b.shape(x), axes, name)
    return b.reduce(name, x, axes, keepdims) if len(axes) > 0 else x


@static
def _check_not_empty(shape: Shape, axes: tuple[int, ...], name: str) -> None:
    if any([isinstance(shape[axis], int) and shape[axis] == 0 for axis in axes]):
        raise InvalidValue(f"ops.{name} got shape {show(shape)}, which has no values along axes {axes}.")


def sum(x: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The sum over `axis`, or over all axes if `axis` is None."""
    return _reduce("sum", x, axis, keepdims)


def mean(x: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The mean over `axis`, or over all axes if `axis` is None."""
    return _reduce("mean", x, axis, keepdims)


def min(x: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The minimum over `axis`, or over all axes if `axis` is None. NaN propagates, and ties share the gradient."""
    return _reduce("min", x, axis, keepdims)


def max(x: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The maximum over `axis`, or over all axes if `axis` is None. NaN propagates, and ties share the gradient."""
    return _reduce("max", x, axis, keepdims)


def cumsum(x: Tensor, axis: int = -1) -> Tensor:
    """The running sum along an axis, by default the last. Output i includes input i."""
    if traced(x):
        return record("cumsum", x, axis=one_axis(axis, x.ndim, "ops.cumsum"))
    b = backend_of(x)
    x = b.asarray(x)
    x = x if is_float(b.dtype(x)) else b.cast(x, "int64")
    axis = one_axis(axis, x.ndim, "ops.cumsum")
    native = b.cumsum(x, axis)
    if native is not None:
        return native
    for index, widths in _doublings(b.shape(x), axis):
        x = x + b.pad(b.index(x, index), widths, 0)
    return x


@static
def _doublings(shape: Shape, axis: int) -> tuple[Any, ...]:
    """The index and the padding that move values up by 1, 2, 4, ... places."""
    shifts, whole = [2**bit for bit in range((shape[axis] - 1).bit_length()) if shape[axis]], (slice(None),) * axis
    return tuple(
        [((*whole, slice(None, -n)), tuple([(n * (i == axis), 0) for i in range(len(shape))])) for n in shifts]
    )


def _softmax(name: str, x: Tensor, axis: int) -> Tensor:
    if traced(x):
        return record(name, x, axis=one_axis(axis, x.ndim, "ops." + name))
    x = as_float(x)
    return backend_of(x).softmax(x, one_axis(axis, x.ndim, "ops." + name), name == "log_softmax")


def softmax(x: Tensor, axis: int = -1) -> Tensor:
    """exp(x), divided by its sum along an axis."""
    return _softmax("softmax", x, axis)


def log_softmax(x: Tensor, axis: int = -1) -> Tensor:
    """log(softmax(x)), without overflow."""
    return _softmax("log_softmax", x, axis)


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """The matrix product over the last two axes. Leading axes broadcast. A 1-D `a` is a row, and a 1-D `b` a column."""
    if traced(a, b):
        return record("matmul", a, b)
    a, b = as_pair(a, b)
    backend = backend_of(a)
    _check_product(backend.shape(a), backend.shape(b))
    if b.ndim == 1:
        return matmul(a, b[:, None])[..., 0]
    if a.ndim == 1:
        return backend.matmul(a[None], b)[..., 0, :]
    return backend.matmul(a, b)


@static
def _check_product(a: Shape, b: Shape) -> None:
    if len(a) == 0 or len(b) == 0 or differ(a[-1], b[-2] if len(b) > 1 else b[0]):
        raise InvalidValue(
            f"ops.matmul got shapes {show(a)} and {show(b)}. The first needs as many columns as the second has rows."
        )
    check_broadcast(a[:-2], b[:-2], "ops.matmul, in its leading axes,")


def _product_like(a: Tensor, b: Tensor) -> tuple[Shape, Any]:
    if a.ndim < 2 or b.ndim < 2:
        return (product := matmul(a, b)).shape, product.dtype
    empty = matmul(a[..., :0, :], b[..., :0])
    return (*empty.shape[:-2], a.shape[-2], b.shape[-1]), empty.dtype


_REDUCED, _AXIS = {"axis": attributes.each(attributes.axis), "keepdims": attributes.flag}, {"axis": attributes.axis}
RECORDS = (
    Op("sum", sum, Scale.NEW, ALONG_AXIS, _REDUCED),
    Op("mean", mean, Scale.NEW, ALONG_AXIS, _REDUCED),
    Op("min", min, Scale.KEEP, ALONG_AXIS, _REDUCED),
    Op("max", max, Scale.KEEP, ALONG_AXIS, _REDUCED),
    Op("cumsum", cumsum, Scale.NEW, ALONG_AXIS, _AXIS),
    Op("softmax", softmax, Scale.PROBABILITY, ALONG_AXIS, _AXIS, mask="ends"),
    Op("log_softmax", log_softmax, Scale.NEW, ALONG_AXIS, _AXIS, mask="ends"),
    Op("matmul", matmul, multiplies_matrices=True, infer=_product_like),
)
