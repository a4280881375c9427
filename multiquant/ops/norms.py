"""Norms that measure each sample by itself: group norm, which includes instance norm, RMSNorm and L2 normalization."""

import math

from .._base import InvalidValue, checks
from ..backend_api import Shape, Tensor, backend_of, record, static, traced
from . import attributes, reductions
from .arguments import as_float, as_pair, show, some_axes
from .layers import add_bias, check_input, moments, of_rows
from .record import ALONG_AXIS, PER_SAMPLE, Op, Pattern, Scale
from .shapes import count


def group_norm(x: Tensor, weight: Tensor, bias: Tensor, *, groups: int, eps: float, layer: str = "GroupNorm") -> Tensor:
    if traced(x):
        return record("group_norm", x, weight, bias, groups=groups, eps=eps)
    x, weight = as_pair(x, weight)
    b = backend_of(x)
    shape, channels = b.shape(x), weight.shape[0]
    check_input(shape, None, channels, layer)
    _check_groups(shape, channels, groups, layer)
    grouped = b.reshape(b.cast(x, "float32"), (shape[0], count(shape[1:-1]), groups, channels // groups))
    mean, variance = moments(grouped, (1, 3), True)
    y = b.reshape((grouped - mean) / b.unary("sqrt", variance + eps), shape)
    return add_bias(b.cast(y, b.dtype(x)) * weight, bias)


@static
def _check_groups(shape: Shape, channels: int, groups: int, layer: str) -> None:
    if len(shape) < 2 or channels % groups:
        raise InvalidValue(
            f"{layer} got shape {show(shape)} and has {groups} groups. It takes (batch, ..., channels), with a number "
            "of channels that the groups divide."
        )


def rms_norm(x: Tensor, weight: Tensor, *, eps: float, layer: str = "RMSNorm") -> Tensor:
    if traced(x):
        return record("rms_norm", x, weight, eps=eps)
    x, weight = as_pair(as_float(x), weight)
    b = backend_of(x)
    check_input(b.shape(x), None, weight.shape[0], layer)
    wide = b.cast(x, "float32") if b.dtype(x) in ("float16", "bfloat16") else x
    squares = b.reduce("mean", wide * wide, (x.ndim - 1,), True)
    return b.cast(wide * (1.0 / b.unary("sqrt", squares + eps)), b.dtype(x)) * weight


def normalize(x: Tensor, axis: reductions.Axes = -1, *, eps: float = 1e-12) -> Tensor:
    """L2 normalization along an axis, by default the last: x / max(sqrt(sum(x^2)), eps). Zeros stay zeros."""
    eps = _checked_eps(eps)
    if traced(x):
        return record("normalize", x, axis=_sorted_axes(axis, x.ndim), eps=eps)
    x = as_float(x)
    b = backend_of(x)
    wide = b.cast(x, "float32") if b.dtype(x) in ("float16", "bfloat16") else x
    squares = reductions.sum(wide * wide, _sorted_axes(axis, x.ndim), keepdims=True)
    is_short = squares <= eps * eps
    # Two selections, so that no gradient passes through the root of 0.
    length = b.unary("sqrt", b.where(is_short, b.asarray(1.0, wide), squares))
    return b.cast(wide / b.where(is_short, b.asarray(eps if eps > 0.0 else 1.0, wide), length), b.dtype(x))


@static
def _checked_eps(eps: float) -> float:
    return checks.real(eps, "The eps of ops.normalize")


@static
def _sorted_axes(axis: reductions.Axes, ndim: int) -> tuple[int, ...]:
    return tuple(sorted(some_axes(axis, ndim, "ops.normalize")))


_SQUARES = ("sum", {"axis": "axis", "keepdims": True}, ("multiply", "x", "x"))
_LENGTH = ("sqrt", _SQUARES)


def _is_positive(axis: Shape, eps: float) -> bool:
    return 0 < eps < math.inf


_NORMALIZE_FORMS = (
    Pattern(("divide", "x", ("clip", _LENGTH, "eps", None)), _is_positive),
    Pattern(("divide", "x", ("maximum", _LENGTH, "eps")), _is_positive),
    Pattern(("divide", "x", _LENGTH), attrs=lambda axis: {"axis": axis, "eps": 0.0}),
    *(
        Pattern(tree, _is_positive, lambda axis, eps: {"axis": axis, "eps": math.sqrt(eps)})
        for length in [("sqrt", ("maximum", _SQUARES, "eps"))]
        for tree in (("divide", "x", length), ("multiply", "x", ("divide", 1, length)))
    ),
    Pattern(
        ("multiply", "x", ("minimum", ("divide", 1, _LENGTH), "eps")),
        _is_positive,
        lambda axis, eps: {"axis": axis, "eps": 1 / eps},
    ),
)
_EPS = {"eps": attributes.finite(0)}
RECORDS = (
    Op(
        "group_norm",
        group_norm,
        Scale.NEW,
        PER_SAMPLE,
        _EPS | {"groups": attributes.whole(1)},
        normalizes=True,
        decomposed_as=(
            *("reshape", "mean", "subtract", "multiply", "mean", "add", "sqrt", "divide"),
            *("reshape", "multiply", "add"),
        ),
    ),
    Op("rms_norm", rms_norm, Scale.NEW, PER_SAMPLE, _EPS, normalizes=True, scales_rows=True, inner_shapes=of_rows),
    Op(
        "normalize",
        normalize,
        Scale.NEW,
        ALONG_AXIS,
        _EPS | {"axis": attributes.each(attributes.axis)},
        patterns=_NORMALIZE_FORMS,
    ),
)
