"""Resizing images: bilinear, to the nearest pixel, and bicubic."""

from collections.abc import Sequence
from typing import Any

from .._base import InvalidValue, checks, quote_names
from ..backend_api import Function, Shape, Tensor, backend_of, record, recorded, static
from . import attributes
from .arguments import as_float, show
from .elementwise import clip
from .layers import check_input
from .picking import picked
from .record import PER_SAMPLE, Attrs, Op, Scale

_MODES = ("bilinear", "nearest", "nearest-exact", "bicubic", "bicubic-keras")


def resize(
    x: Tensor,
    size: int | Sequence[int] | None = None,
    *,
    factor: int | Sequence[int] | None = None,
    mode: str = "bilinear",
    align_corners: bool = False,
    half_pixel: bool = True,
) -> Tensor:
    """Resize (batch, height, width, channels), without antialiasing.

    Formula: along an axis that goes from n to m values, output i is interpolated at the input position
        (i + 0.5) * n / m - 0.5, and the border pixels repeat. That is the default of torch, Keras and MindSpore.

    Args:
        size: The new height and width, or one number for both.
        factor: Whole numbers to multiply the height and width by, in place of `size`.
        mode: "bilinear"; "nearest", which as in torch takes input floor(i * n / m); "nearest-exact", which as in
            Keras takes input floor((i + 0.5) * n / m); "bicubic", which is torch's, with a = -0.75; or
            "bicubic-keras", with a = -0.5 and no weight for pixels outside. The last two have no integer form.
        align_corners: Use the position i * (n - 1) / (m - 1), so that the corner pixels keep their values.
        half_pixel: If False, and without `align_corners`, use the position i * n / m, as TensorFlow 1 did.
    """
    size, factor, coordinates = _checked(size, factor, mode, align_corners, half_pixel)
    if mode == "bilinear":
        return _resize(x, size=size, factor=factor, mode=mode, coordinates=coordinates)
    if mode in ("nearest", "nearest-exact"):
        return resize_nearest(x, size=size, factor=factor, coordinates=coordinates)
    return resize_cubic(x, size=size, factor=factor, coordinates=coordinates, like_keras=mode == "bicubic-keras")


@static
def _checked(size: Any, factor: Any, mode: str, align_corners: bool, half_pixel: bool) -> tuple[Any, Any, str]:
    if not isinstance(mode, str) or mode not in _MODES:
        raise InvalidValue(f"ops.resize got mode={mode!r}. Use one of {quote_names(_MODES, len(_MODES))}.")
    if (size is None) == (factor is None):
        raise InvalidValue(f"ops.resize got size={size} and factor={factor}. Give exactly one of them.")
    is_centred = half_pixel and mode != "nearest"
    coordinates = "align_corners" if align_corners else "half_pixel" if is_centred else "asymmetric"
    if size is None:
        return None, checks.per_axis(factor, "The factor for ops.resize (for other ratios, give size=)", 2), coordinates
    return checks.per_axis(size, "The size for ops.resize", 2), None, coordinates


def _resize(x: Tensor, like: Tensor = None, *, size: Any, factor: Any, mode: str, coordinates: str) -> Tensor:
    if recorded(x):
        return record("resize", x, size=size, factor=factor, mode=mode, coordinates=coordinates)
    return interpolate(as_float(x), size_from(like, size), factor, coordinates, True)[0]


def size_from(like: Tensor, size: Any) -> Any:
    """In a graph, the size may be that of a second operand, as where a decoder follows a skip connection."""
    if like is None:
        return size
    shape = backend_of(like).shape(like)
    check_input(shape, 4, None, "ops.resize")
    return shape[1:3]


def interpolate(x: Tensor, size: Any, factor: Any, coordinates: str, normalize: bool) -> tuple[Tensor, Tensor]:
    """The resized tensor, and a divisor. Unless `normalize`, the weights are whole numbers that add up to it."""
    b = backend_of(x)
    shape = b.shape(x)
    rows, columns = new_sizes(shape, size, factor)
    y, first = _along_rows(b.reshape(x, (shape[0] * shape[1], shape[2], shape[3])), columns, coordinates, normalize)
    y, second = _along_rows(b.reshape(y, (shape[0], shape[1], columns * shape[3])), rows, coordinates, normalize)
    return b.reshape(y, (shape[0], rows, columns, shape[3])), first * second


def new_sizes(shape: Shape, size: Any, factor: Any) -> Shape:
    check_input(shape, 4, None, "ops.resize")
    _check_not_empty(shape)
    return (shape[1] * factor[0], shape[2] * factor[1]) if size is None else size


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


def resize_nearest(x: Tensor, like: Tensor = None, *, size: Any, factor: Any, coordinates: str) -> Tensor:
    if recorded(x):
        return record("resize_nearest", x, size=size, factor=factor, coordinates=coordinates)
    b = backend_of(x)
    x = b.asarray(x)
    shape = b.shape(x)
    sizes = new_sizes(shape, size_from(like, size), factor)
    for axis in (1, 2):
        x = picked(x, nearest_places(shape[axis], sizes[axis - 1], coordinates, x), axis)
    return x


def nearest_places(old: Any, new: Any, coordinates: str, like: Tensor) -> Tensor:
    """The input that each output takes. The frameworks and TFLite compute it in float32, which decides some ties."""
    b = backend_of(like)
    i = b.cast(b.arange(new, like), "float32")
    n, m = b.cast(b.asarray(old, i), "float32"), b.cast(b.asarray(new, i), "float32")
    if coordinates == "align_corners":
        position = b.cast(i * b.divide(n - 1.0, b.where(m > 1.0, m - 1.0, m)), "float64") + 0.5
    else:
        position = (i + 0.5 if coordinates == "half_pixel" else i) * b.divide(n, m)
    return b.cast(clip(b.cast(b.unary("floor", position), "float32"), None, n - 1.0), "int64")


def resize_cubic(
    x: Tensor, like: Tensor = None, *, size: Any, factor: Any, coordinates: str, like_keras: bool
) -> Tensor:
    if recorded(x):
        return record("resize_cubic", x, size=size, factor=factor, coordinates=coordinates, like_keras=like_keras)
    x = as_float(x)
    sizes = new_sizes(backend_of(x).shape(x), size_from(like, size), factor)
    return _cubic(_cubic(x, 1, sizes[0], coordinates, like_keras), 2, sizes[1], coordinates, like_keras)


def _cubic(x: Tensor, axis: int, length: Any, coordinates: str, like_keras: bool) -> Tensor:
    """Keys's cubic convolution along one axis."""
    b, a = backend_of(x), -0.5 if like_keras else -0.75
    i = b.cast(b.arange(length, x), "float64")
    n, m = b.cast(b.asarray(b.shape(x)[axis], i), "float64"), b.cast(b.asarray(length, i), "float64")
    if coordinates == "align_corners":
        position = i * (n - 1.0) / b.where(m > 1.0, m - 1.0, m)
    else:
        position = (i + 0.5) * n / m - 0.5 if coordinates == "half_pixel" else i * n / m
    if like_keras:  # TensorFlow has a table of the weights, for 1024 places between two pixels
        position = b.unary("round", position * 1024.0) / 1024.0
    places = b.unary("floor", position)[:, None] + (b.cast(b.arange(4, x), "float64") - 1.0)
    t, inside = b.unary("abs", position[:, None] - places), clip(places, 0.0, n - 1.0)
    weights = b.where(t <= 1.0, (t * (a + 2.0) - (a + 3.0)) * t * t + 1.0, (((t - 5.0) * t + 8.0) * t - 4.0) * a)
    if like_keras:
        weights = b.where(places == inside, weights, weights * 0.0)
        weights = weights / b.reduce("sum", weights, (1,), True)
    weights = b.reshape(b.cast(weights, b.dtype(x)), (length, 4) + (1,) * (3 - axis))
    return b.reduce("sum", picked(x, b.cast(inside, "int64"), axis) * weights, (axis + 1,), False)


def _result_like(x: Tensor, like: Tensor = None, *, size: Any, factor: Any, **others: Any) -> tuple[Shape, Any]:
    sizes, keeps_dtype = new_sizes(x.shape, size_from(like, size), factor), others.keys() == {"coordinates"}
    return (x.shape[0], *sizes, x.shape[3]), x.dtype if keeps_dtype or x.dtype.kind == "f" else "float32"


def _as_factor(attrs: Sequence[Attrs], inputs: Sequence[Shape], results: Sequence[Shape]) -> Attrs | None:
    """A size that is the same whole multiple of the input's in every trace is a factor."""
    found = {
        (item["coordinates"], *(divmod(y[axis], x[axis]) for axis in (1, 2)))
        for item, x, y in zip(attrs, inputs, results, strict=True)
    }
    _, (down, rest), (across, other_rest) = found.pop()
    return None if found or rest or other_rest else {**attrs[0], "size": None, "factor": (down, across)}


_KINDS: tuple[tuple[str, Function, Scale, dict[str, attributes.Test]], ...] = (
    ("resize", _resize, Scale.REROUND, {"mode": attributes.one_of("bilinear")}),
    ("resize_nearest", resize_nearest, Scale.KEEP, {}),
    ("resize_cubic", resize_cubic, Scale.NEW, {"like_keras": attributes.flag}),
)
_PAIR = attributes.optional(attributes.each(attributes.whole(1), 2))
_ATTRS = {"size": _PAIR, "factor": _PAIR, "coordinates": attributes.one_of("half_pixel", "align_corners", "asymmetric")}
RECORDS = tuple(
    Op(
        name,
        function,
        scale,
        PER_SAMPLE,
        _ATTRS | attrs,
        least_sizes=lambda attrs, shapes: (0, *(attrs["size"] or attrs["factor"] or (0, 0)), 0),
        infer=_result_like,
        generalize=_as_factor,
        following={"size": None, "factor": None},
        follows_aspect=lambda attrs, shape: True,
        decomposed_as=("upsample",) * (scale is Scale.KEEP),
    )
    for name, function, scale, attrs in _KINDS
)
