"""Bilinear resizing."""

from collections.abc import Sequence
from typing import Any

from .._base import InvalidValue, checks
from ..backend_api import Shape, Tensor, backend_of, record, static, traced
from . import attributes
from .arguments import as_float, show
from .elementwise import clip
from .layers import check_input
from .record import PER_SAMPLE, Attrs, Op, Scale


def resize(
    x: Tensor,
    size: int | Sequence[int] | None = None,
    *,
    factor: int | Sequence[int] | None = None,
    mode: str = "bilinear",
    align_corners: bool = False,
    half_pixel: bool = True,
) -> Tensor:
    """Resize (batch, height, width, channels) by bilinear interpolation, without antialiasing.

    Formula: along an axis that goes from n to m values, output i is interpolated at the input position
        (i + 0.5) * n / m - 0.5, limited to 0..n - 1. That is the default of torch, Keras and MindSpore.

    Args:
        size: The new height and width, or one number for both.
        factor: Whole numbers to multiply the height and width by, in place of `size`.
        mode: "bilinear". For nearest-neighbour upsampling, use `upsample`.
        align_corners: Use the position i * (n - 1) / (m - 1), so that the corner pixels keep their values.
        half_pixel: If False, and without `align_corners`, use the position i * n / m, as TensorFlow 1 did.
    """
    size, factor, coordinates = _checked(size, factor, mode, align_corners, half_pixel)
    return _resize(x, size=size, factor=factor, mode=mode, coordinates=coordinates)


@static
def _checked(size: Any, factor: Any, mode: str, align_corners: bool, half_pixel: bool) -> tuple[Any, Any, str]:
    if mode != "bilinear":
        raise InvalidValue(f"ops.resize got mode={mode!r}, but has only 'bilinear'. For 'nearest', use ops.upsample.")
    if (size is None) == (factor is None):
        raise InvalidValue(f"ops.resize got size={size} and factor={factor}. Give exactly one of them.")
    coordinates = "align_corners" if align_corners else "half_pixel" if half_pixel else "asymmetric"
    if size is None:
        return None, checks.per_axis(factor, "The factor for ops.resize (for other ratios, give size=)", 2), coordinates
    return checks.per_axis(size, "The size for ops.resize", 2), None, coordinates


def _resize(x: Tensor, *, size: Any, factor: Any, mode: str, coordinates: str) -> Tensor:
    if traced(x):
        return record("resize", x, size=size, factor=factor, mode=mode, coordinates=coordinates)
    return interpolate(as_float(x), size, factor, coordinates, True)[0]


def interpolate(x: Tensor, size: Any, factor: Any, coordinates: str, normalize: bool) -> tuple[Tensor, Tensor]:
    """The resized tensor, and a divisor. Unless `normalize`, the weights are whole numbers that add up to it."""
    b = backend_of(x)
    shape = b.shape(x)
    check_input(shape, 4, None, "ops.resize")
    _check_not_empty(shape)
    rows, columns = (shape[1] * factor[0], shape[2] * factor[1]) if size is None else size
    y, first = _along_rows(b.reshape(x, (shape[0] * shape[1], shape[2], shape[3])), columns, coordinates, normalize)
    y, second = _along_rows(b.reshape(y, (shape[0], shape[1], columns * shape[3])), rows, coordinates, normalize)
    return b.reshape(y, (shape[0], rows, columns, shape[3])), first * second


@static
def _check_not_empty(shape: Shape) -> None:
    if any([isinstance(size, int) and size == 0 for size in shape[1:3]]):
        raise InvalidValue(f"ops.resize got shape {show(shape)}, which has no pixels. Give it a height and a width.")


def _along_rows(x: Tensor, length: Any, coordinates: str, normalize: bool) -> tuple[Tensor, Tensor]:
    """Resize the middle of three axes. Positions are fractions of whole numbers, which float64 holds exactly."""
    b = backend_of(x)
    outer, old, inner = b.shape(x)
    i = b.cast(b.arange(length, x), "float64")
    n, m = b.cast(b.asarray(old, i), "float64"), b.cast(b.asarray(length, i), "float64")  # sizes may be tensors
    if coordinates == "align_corners":
        position, divisor = i * (n - 1.0), b.where(m > 1.0, m - 1.0, m)
    elif coordinates == "half_pixel":
        position, divisor = clip((i * 2.0 + 1.0) * n - m, 0.0), m * 2.0
    else:
        position, divisor = i * n, m
    low = b.unary("floor", (position + 0.5) / divisor)  # the half keeps a rounded quotient off whole numbers
    share = (position - low * divisor)[:, None]
    first, second = (1.0 - share / divisor, share / divisor) if normalize else (divisor - share, share)
    table, starts = b.reshape(x, (outer * old, inner)), b.cast(b.arange(outer, x), "float64")[:, None] * n
    below = b.take(table, b.cast(starts + low, "int64"))
    above = b.take(table, b.cast(starts + clip(low + 1.0, None, n - 1.0), "int64"))
    return below * b.cast(first, b.dtype(x)) + above * b.cast(second, b.dtype(x)), divisor


def _result_like(x: Tensor, *, size: Any, factor: Any, mode: str, coordinates: str) -> tuple[Shape, Any]:
    pixel = _resize(x[(slice(1),) * x.ndim], size=(1, 1), factor=None, mode=mode, coordinates=coordinates)
    return (x.shape[0], *(size or (x.shape[1] * factor[0], x.shape[2] * factor[1])), x.shape[3]), pixel.dtype


def _as_factor(attrs: Sequence[Attrs], inputs: Sequence[Shape], results: Sequence[Shape]) -> Attrs | None:
    """A size that is the same whole multiple of the input's in every trace is a factor."""
    found = {
        (item["coordinates"], *(divmod(y[axis], x[axis]) for axis in (1, 2)))
        for item, x, y in zip(attrs, inputs, results, strict=True)
    }
    _, (down, rest), (across, other_rest) = found.pop()
    return None if found or rest or other_rest else {**attrs[0], "size": None, "factor": (down, across)}


_PAIR = attributes.optional(attributes.each(attributes.whole(1), 2))
_ATTRS = {
    "size": _PAIR,
    "factor": _PAIR,
    "mode": attributes.one_of("bilinear"),
    "coordinates": attributes.one_of("half_pixel", "align_corners", "asymmetric"),
}
RECORDS = (
    Op(
        "resize",
        _resize,
        Scale.REROUND,
        PER_SAMPLE,
        _ATTRS,
        least_sizes=lambda attrs, shapes: (0, *(attrs["size"] or attrs["factor"] or ()), 0),
        infer=_result_like,
        generalize=_as_factor,
        follows_aspect=True,
    ),
)
