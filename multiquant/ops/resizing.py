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
        A NaN or an infinity makes the whole channel of its sample NaN.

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
    across, first = _weights(x, shape[2], columns, coordinates, normalize)
    down, second = _weights(x, shape[1], rows, coordinates, normalize)
    # Two matrix products do more arithmetic than picking rows, but are several times faster, with their gradients.
    y = b.matmul(across, b.reshape(x, (shape[0] * shape[1], shape[2], shape[3])))
    y = b.matmul(down, b.reshape(y, (shape[0], shape[1], columns * shape[3])))
    return b.reshape(y, (shape[0], rows, columns, shape[3])), first * second


@static
def _check_not_empty(shape: Shape) -> None:
    if any([isinstance(size, int) and size == 0 for size in shape[1:3]]):
        raise InvalidValue(f"ops.resize got shape {show(shape)}, which has no pixels. Give it a height and a width.")


def _weights(x: Tensor, old: Any, new: Any, coordinates: str, normalize: bool) -> tuple[Tensor, Tensor]:
    """A matrix (1, new, old) for one axis, and the divisor of its positions. In a graph, sizes may be tensors."""
    b = backend_of(x)
    i, j = b.cast(b.arange(new, x), "float64")[:, None], b.cast(b.arange(old, x), "float64")
    n, m = b.cast(b.asarray(old, j), "float64"), b.cast(b.asarray(new, j), "float64")
    if coordinates == "align_corners":
        position, divisor = i * (n - 1.0), b.where(m > 1.0, m - 1.0, m)
    elif coordinates == "half_pixel":
        position, divisor = (i * 2.0 + 1.0) * n - m, m * 2.0
    else:
        position, divisor = i * n, m
    weights = clip(divisor - b.unary("abs", clip(position, 0.0, (n - 1.0) * divisor) - j * divisor), 0.0)
    return b.cast(weights / divisor if normalize else weights, b.dtype(x))[None], divisor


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
        generalize=_as_factor,
    ),
)
