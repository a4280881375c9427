"""What the layers of `mq.nn` compute, as pure functions. Graph models call the same ones."""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from .._base import InvalidValue
from ..backend_api import Array, Flag, Pairs, Shape, Tensor, backend_of, both, record, select, static, traced
from . import attributes, reductions
from .arguments import as_float, as_pair, differ, show
from .record import PER_SAMPLE, Attrs, Op, Scale, Weight
from .shapes import count

# "valid", "same", or (before, after) for each spatial axis.
Padding: TypeAlias = str | Pairs

_AXES = {3: "(batch, length, channels)", 4: "(batch, height, width, channels)"}


@static
def check_input(shape: Shape, ndim: int | None, features: int | None, layer: str) -> None:
    if ndim is not None and len(shape) != ndim:
        raise InvalidValue(f"{layer} takes {_AXES[ndim]}, but got shape {show(shape)}. Add the missing axes.")
    if features is not None and (len(shape) == 0 or differ(shape[-1], features)):
        hint = {1: "Is the batch axis missing? ", 2: ""}.get(len(shape), "Channels come last. ")
        raise InvalidValue(
            f"{layer} takes {features} features on the last axis, but got shape {show(shape)}. "
            f"{hint}Change the input's shape, or the layer's size."
        )


def add_bias(y: Tensor, bias: Tensor) -> Tensor:
    b = backend_of(y)
    return y if bias is None else y + b.cast(b.asarray(bias, y), b.dtype(y))


def linear(x: Tensor, weight: Tensor, bias: Tensor = None, *, layer: str = "Linear") -> Tensor:
    if traced(x, weight):
        return record("linear", x, weight, bias)
    x, weight = as_pair(x, weight)
    b = backend_of(x)
    shape, (inputs, outputs) = b.shape(x), b.shape(weight)
    check_input(shape, None, inputs, layer)
    if x.ndim == 2:
        return add_bias(b.matmul(x, weight), bias)
    rows = b.reshape(x, (count(shape[:-1]), inputs))
    return add_bias(b.reshape(b.matmul(rows, weight), shape[:-1] + (outputs,)), bias)


def explicit_padding(padding: Padding, sizes: Shape, window: Shape, stride: Shape) -> Pairs:
    if not isinstance(padding, str):
        return padding
    if padding == "valid":
        return ((0, 0),) * len(window)
    return tuple([_same_padding(sizes[axis], window[axis], stride[axis]) for axis in range(len(window))])


def _same_padding(size: Any, window: int, stride: int) -> tuple[Any, Any]:
    """TensorFlow's "same" padding: ceil(size / stride) outputs. If the total is odd, the extra goes at the end."""
    missing = window - 1 if stride == 1 else window - 1 - (size - 1) % stride
    total = (missing + abs(missing)) // 2  # max(missing, 0), in a form that also works on a tensor
    return total // 2, total - total // 2


@static
def _check_window(shape: Shape, window: Shape, padding: Pairs, layer: str) -> None:
    for size, extent, (before, after) in zip(shape[1:-1], window, padding, strict=True):
        if isinstance(size, int) and size + before + after < extent:
            raise InvalidValue(
                f"{layer} has a window of {window}, which does not fit an input of shape {show(shape)}. "
                'Use a larger input, or padding="same".'
            )


def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor = None,
    *,
    stride: Shape,
    padding: Padding,
    dilation: Shape,
    groups: int,
    layer: str = "Conv",
) -> Tensor:
    """A 1-D convolution if the weight has 3 axes, or a 2-D one if it has 4."""
    if traced(x, weight):
        op = "conv1d" if weight.ndim == 3 else "conv2d"
        return record(op, x, weight, bias, stride=stride, padding=padding, dilation=dilation, groups=groups)
    x, weight = as_pair(x, weight)
    b = backend_of(x)
    shape, kernel = b.shape(x), b.shape(weight)
    check_input(shape, len(kernel), kernel[-2] * groups, layer)
    window = tuple([(kernel[axis] - 1) * dilation[axis] + 1 for axis in range(len(stride))])
    pairs = explicit_padding(padding, shape[1:-1], window, stride)
    _check_window(shape, window, pairs, layer)
    if len(kernel) == 4:
        return add_bias(b.conv2d(x, weight, stride, pairs, dilation, groups), bias)
    y = b.conv2d(x[:, None], weight[None], (1,) + stride, ((0, 0),) + pairs, (1,) + dilation, groups)
    return add_bias(y[:, 0], bias)


def _pool(name: str, x: Tensor, size: Shape, stride: Shape, padding: Padding) -> Tensor:
    if traced(x):
        return record(name + "_pool2d", x, size=size, stride=stride, padding=padding)
    x = as_float(x)
    b = backend_of(x)
    shape, layer = b.shape(x), "MaxPool2d" if name == "max" else "AvgPool2d"
    check_input(shape, 4, None, layer)
    pairs = explicit_padding(padding, shape[1:3], size, stride)
    _check_window(shape, size, pairs, layer)
    if padding == "valid":
        return b.pool2d(name, x, size, stride)
    widths = ((0, 0),) + pairs + ((0, 0),)
    y = b.pool2d(name, b.pad(x, widths, -math.inf if name == "max" else 0.0), size, stride)
    if name == "max" or padding != "same":
        return y
    ones = b.zeros_like(x[:1, :, :, :1]) + 1.0
    return y / b.pool2d("avg", b.pad(ones, widths, 0.0), size, stride)


def max_pool2d(x: Tensor, *, size: Shape, stride: Shape, padding: Padding) -> Tensor:
    return _pool("max", x, size, stride, padding)


def avg_pool2d(x: Tensor, *, size: Shape, stride: Shape, padding: Padding) -> Tensor:
    return _pool("avg", x, size, stride, padding)


def global_avg_pool(x: Tensor) -> Tensor:
    _check_spatial(x.ndim)
    return reductions.mean(x, tuple(range(1, x.ndim - 1)))


@static
def _check_spatial(ndim: int) -> None:
    if ndim < 3:
        raise InvalidValue(f"GlobalAvgPool needs (batch, ..., channels), but its input has only {ndim} axes.")


def embedding(indices: Tensor, weight: Tensor, *, layer: str = "Embedding") -> Tensor:
    if traced(indices, weight):
        return record("embedding", indices, weight)
    b = backend_of(indices, weight)
    weight = b.asarray(weight)
    indices = b.asarray(indices, weight)
    if b.is_concrete(indices):
        check_indices(b.to_numpy(indices), weight.shape[0], layer)
    return b.take(weight, b.cast(indices, "int64"))


def check_indices(indices: Array, rows: int, layer: str) -> None:
    wrong = indices[~((indices >= 0) & (indices < rows) & (indices % 1 == 0))]
    if wrong.size:
        raise InvalidValue(
            f"{layer} has {rows} rows, but got the index {wrong[0]}. Use whole numbers from 0 to {rows - 1}."
        )


def moments(x: Tensor, axes: tuple[int, ...], keepdims: bool) -> tuple[Tensor, Tensor]:
    mean = reductions.mean(x, axes, keepdims=keepdims)
    centred = x - mean
    return mean, reductions.mean(centred * centred, axes, keepdims=keepdims)


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, *, eps: float, layer: str = "LayerNorm") -> Tensor:
    if traced(x):
        return record("layer_norm", x, weight, bias, eps=eps)
    x, weight = as_pair(x, weight)
    b = backend_of(x)
    check_input(b.shape(x), None, weight.shape[0], layer)
    native = b.layer_norm(x, weight, bias, eps)
    if native is not None:
        return native
    mean, variance = moments(x, (x.ndim - 1,), True)
    return add_bias((x - mean) / b.unary("sqrt", variance + eps) * weight, bias)


def of_rows(shapes: Any, attrs: Any) -> dict[str, Shape]:
    return {"rows": (*shapes[0][:-1], 1)}


def norm_factor(weight: Tensor, variance: Tensor, eps: float) -> Tensor:
    """BatchNorm's weight / sqrt(variance + eps). It is bit-exact across backends, because scales depend on it."""
    b = backend_of(weight)
    return b.divide(weight, b.exact_sqrt(b.optimization_barrier(variance + eps)))


def batch_norm(
    x: Tensor, state: tuple[Tensor, Tensor, Tensor, Tensor], live: Flag, eps: float, momentum: float, layer: str
) -> tuple[Tensor, Tensor, Tensor]:
    """Normalise with batch statistics if `live` is true, and with the running statistics otherwise.

    `state` is (weight, bias, running mean, running variance). Returns (output, new running mean, new running variance).
    """
    weight, bias, mean, variance = state
    b = backend_of(x, weight)
    x = as_float(x)
    dtype, shape = b.dtype(x), b.shape(x)
    check_input(shape, None, weight.shape[0], layer)
    samples = count(shape[:-1])
    if (isinstance(live, bool) and not live) or (isinstance(samples, int) and samples == 0):
        factor = norm_factor(weight, variance, eps)
        # Negating copies the mean for the backward pass; a fused training kernel overwrites the statistics in place.
        return b.cast(b.cast(x, "float32") * factor + (bias + -mean * factor), dtype), mean, variance

    # The frameworks' BatchNorm kernels reject a single sample, and cannot take `live` as a tensor.
    native = None
    if isinstance(live, bool) and dtype == "float32" and isinstance(samples, int) and samples > 1:
        native = b.batch_norm(x, state, eps, momentum)
    if native is not None:
        y, new_mean, new_variance = native
    else:
        x = b.cast(x, "float32")
        batch_mean, biased = moments(x, tuple(range(x.ndim - 1)), False)
        factor = norm_factor(weight, select(live, biased, variance), eps)
        y = b.cast((x - select(live, batch_mean, mean)) * factor + bias, dtype)
        n = b.cast(b.asarray(samples, x), "float32")
        # One sample says nothing about the variance.
        unbiased = b.where(n > 1.0, b.stop_gradient(biased) * n / b.where(n > 1.0, n - 1.0, n), variance)
        new_mean = mean + (b.stop_gradient(batch_mean) - mean) * momentum
        new_variance = variance + (b.stop_gradient(unbiased) - variance) * momentum
    if isinstance(live, bool) and b.is_concrete(new_variance) and np.isfinite(b.to_numpy(new_variance)).all():
        return y, new_mean, new_variance
    moves = both(live, b.unary("isfinite", new_variance))  # one NaN batch must not ruin the statistics
    return y, b.where(moves, new_mean, mean), b.where(moves, new_variance, variance)


def _batch_norm_in_eval(
    x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, *, eps: float, momentum: float
) -> Tensor:
    return batch_norm(x, (weight, bias, mean, variance), False, eps, momentum, "BatchNorm")[0]


def _window_attrs(axes: int, *sizes: str) -> dict[str, attributes.Test]:
    tests = dict.fromkeys(sizes, attributes.each(attributes.whole(1), axes))
    return tests | {"padding": lambda x: x in ("valid", "same") or attributes.pairs(axes)(x)}


def _windows_in_padding(attrs: Attrs, shapes: Sequence[Shape]) -> list[int]:
    pairs = ((0, 0),) * len(attrs["stride"]) if isinstance(attrs["padding"], str) else attrs["padding"]
    reaches = zip(pairs, attrs.get("size") or shapes[1], attrs.get("dilation", (1, 1)), attrs["stride"], strict=False)
    return [0, *((sum(pair) - (length or 1) * gap) // step for pair, length, gap, step in reaches), 0]


def _conv_record(name: str, axes: int) -> Op:
    attrs = _window_attrs(axes, "stride", "dilation") | {"groups": attributes.whole(1)}
    weights = (Weight(axes + 2),)
    return Op(name, conv, Scale.NEW, PER_SAMPLE, attrs, weights=weights, has_bias=True, least_sizes=_windows_in_padding)


_POOL, _EPS = _window_attrs(2, "size", "stride"), {"eps": attributes.finite(0)}
_MOMENTS = _EPS | {"momentum": attributes.finite(0, 1)}
RECORDS = (
    Op("linear", linear, Scale.NEW, PER_SAMPLE, weights=(Weight(2),), has_bias=True),
    _conv_record("conv1d", 1),
    _conv_record("conv2d", 2),
    Op("embedding", embedding, Scale.NEW, PER_SAMPLE, weights=(Weight(2),), takes_indices=True),
    Op("max_pool2d", max_pool2d, Scale.KEEP, PER_SAMPLE, _POOL, least_sizes=_windows_in_padding),
    Op("avg_pool2d", avg_pool2d, Scale.REROUND, PER_SAMPLE, _POOL, least_sizes=_windows_in_padding),
    Op("layer_norm", layer_norm, Scale.NEW, PER_SAMPLE, _EPS, normalizes=True, scales_rows=True, inner_shapes=of_rows),
    Op("batch_norm", _batch_norm_in_eval, Scale.NEW, PER_SAMPLE, _MOMENTS, normalizes=True, state="statistics"),
)
