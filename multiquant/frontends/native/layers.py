"""The frameworks' layers, written with a graph's operations.

Weights are taken in this library's layout. `channels` is the axis of the activations' channels.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ... import ops
from ...backend_api import Function, Pairs, Shape, Tensor, record
from ...ir.names import join
from ...ops import layers, transposed
from ...passes import unseen_keys
from ..symbol import ModuleCall, Symbol
from . import shapes
from .elementwise import dropout, kind_of
from .recorder import Missing


def with_channels_last(function: Function, x: Tensor, channels: int) -> Tensor:
    return shapes.move_axis(function(shapes.move_axis(x, channels, -1)), -1, channels)


def outputs_last(weight: Tensor) -> Tensor:
    """Convert a weight from the (out, in, ...) layout of torch and MindSpore to (..., in, out)."""
    return ops.transpose(weight, (*range(2, weight.ndim), 1, 0))


def per_axis(value: Any, count: int) -> tuple[int, ...]:
    values = shapes.whole_numbers(value)
    return values * count if len(values) == 1 else values[-count:]


def _padding(padding: Any, count: int) -> layers.Padding:
    """Normalize padding that is given as "valid", "same", a number per axis, or (before, after) pairs."""
    if isinstance(padding, str):
        return padding.lower()
    pairs = padding if np.ndim(padding) == 2 else [(size, size) for size in per_axis(padding, count)]
    return tuple((int(before), int(after)) for before, after in pairs) if np.any(pairs) else "valid"


def _spatial_axes(x: Tensor) -> int:
    if x.ndim not in (3, 4):
        raise Missing(f"of a tensor with {x.ndim} axes")
    return x.ndim - 2


def linear(x: Tensor, weight: Tensor, bias: Tensor = None) -> Tensor:
    is_plain = weight.ndim == 2 and (bias is None or (bias.ndim == 1 and not getattr(bias, "from_input", False)))
    if is_plain and not getattr(weight, "from_input", False):
        return record("linear", x, weight, bias)
    return x @ weight if bias is None else x @ weight + bias


def conv(
    x: Tensor, weight: Tensor, bias: Tensor, stride: Any, padding: Any, dilation: Any, groups: int, channels: int
) -> Tensor:
    count = _spatial_axes(x)
    if weight.ndim != x.ndim:
        raise Missing("without a batch axis")
    stride, dilation, padding = per_axis(stride, count), per_axis(dilation, count), _padding(padding, count)

    def convolve(x: Tensor) -> Tensor:
        return layers.conv(x, weight, bias, stride=stride, padding=padding, dilation=dilation, groups=int(groups))

    return with_channels_last(convolve, x, channels)


def depthwise_weight(weight: Tensor) -> Tensor:
    """Convert a depthwise weight from TensorFlow's (..., channels, multiplier) to (..., 1, channels * multiplier)."""
    return ops.reshape(weight, (*weight.shape[:-2], 1, -1))


def conv_transpose(
    x: Tensor, weight: Tensor, bias: Tensor, stride: Any, crops: Pairs, dilation: Any, groups: int, channels: int
) -> Tensor:
    """`crops` are cut from the full result."""
    count = _spatial_axes(x)
    window: dict[str, Any] = {
        "stride": per_axis(stride, count),
        "dilation": per_axis(dilation, count),
        "padding": crops,
    }
    return with_channels_last(
        lambda x: transposed.conv_transpose(x, weight, bias, groups=int(groups), **window), x, channels
    )


def transposed_weight(weight: Tensor, groups: int) -> Tensor:
    """Convert a weight from the (in, out / groups, ...) layout of torch and MindSpore to (..., in / groups, out)."""
    if groups == 1:
        return outputs_last(shapes.swap_axes(weight, 0, 1))
    grouped = ops.reshape(weight, (groups, -1, *weight.shape[1:]))
    return ops.reshape(
        ops.transpose(grouped, (*range(3, grouped.ndim), 1, 0, 2)), (*weight.shape[2:], grouped.shape[1], -1)
    )


def crops_to(x: Shape, sizes: Shape, window: Shape, stride: Shape, dilation: Shape, before: Any) -> Pairs:
    """What to cut off a transposed convolution of `x` to get `sizes`. With a `before` of None, it is shared out."""
    excess = np.multiply(np.subtract(x, 1), stride) + np.multiply(np.subtract(window, 1), dilation) + 1 - sizes
    before = np.maximum(excess, 0) // 2 if before is None else np.broadcast_to(before, len(excess))
    return tuple(zip(before.tolist(), (excess - before).tolist(), strict=True))


def pool(kind: str, x: Tensor, size: Any, stride: Any, padding: Any, channels: int) -> Tensor:
    """Pooling, where `kind` is "max" or "avg". Padded zeros count in an average, unless the padding is "same"."""
    count = _spatial_axes(x)
    size, stride, padding = per_axis(size, count), per_axis(stride, count), _padding(padding, count)
    function = layers.max_pool2d if kind == "max" else layers.avg_pool2d

    def pooled(x: Tensor) -> Tensor:
        if count == 2:
            return function(x, size=size, stride=stride, padding=padding)
        pairs = padding if isinstance(padding, str) else ((0, 0), *padding)
        return shapes.squeeze(
            function(shapes.expand_dims(x, 1), size=(1, *size), stride=(1, *stride), padding=pairs), 1
        )

    return with_channels_last(pooled, x, channels)


def torch_pool(
    kind: str, x: Tensor, size: Any, stride: Any, padding: Any, ceil_mode: bool, counts_padding: bool = True
) -> Tensor:
    """torch's NCHW pooling. `ceil_mode` keeps a last window that overhangs; an average never counts the overhang."""
    count = _spatial_axes(x)
    size, stride, padding = per_axis(size, count), per_axis(stride or size, count), per_axis(padding, count)
    pairs = []
    for length, window, step, before in zip(shapes.lengths(x)[2:], size, stride, padding, strict=True):
        if ceil_mode and kind == "max" and before + step <= window:
            extra = step - 1  # the same windows, at any length
        else:
            extra = int(-(length + 2 * before - window) % step) if ceil_mode and step > 1 else 0
            extra = extra if before + extra < window else 0
        pairs.append((before, before + extra))
    y = pool(kind, x, size, stride, pairs, 1)
    if kind == "max" or not np.any(pairs) or (counts_padding and all(a == b for a, b in pairs)):
        return y
    if set(stride) == {1} and all(window == 2 * before + 1 for window, before in zip(size, padding, strict=True)):
        return pool(kind, x, size, stride, "same", 1)
    counted = [(before, before) if counts_padding else (0, 0) for before in padding]
    ones = np.pad(np.ones((1, 1, *x.shape[2:]), np.float32), [(0, 0), (0, 0), *counted], constant_values=1)
    return y * (1 / pool(kind, ones, size, stride, np.subtract(pairs, counted), 1))


def adaptive_pool(kind: str, x: Tensor, target: Any) -> Tensor:
    """Adaptive "max" or "avg" pooling of a channels-first tensor to the spatial size `target`."""
    reduce = ops.max if kind == "max" else ops.mean
    given = target if isinstance(target, (list, tuple)) else per_axis(target, x.ndim - 2)
    lengths = x.shape[-len(given) :]
    sizes = [length if size in (None, -1) else size for size, length in zip(given, lengths, strict=True)]
    if set(sizes) == {1}:
        return reduce(x, tuple(range(-len(sizes), 0)), keepdims=True)
    if len(sizes) == x.ndim - 2 and not np.mod(lengths, sizes).any():
        window = np.floor_divide(lengths, sizes)
        return pool(kind, x, window, window, "valid", 1) if window.max() > 1 else x
    for axis, size, length in zip(range(-len(sizes), 0), sizes, lengths, strict=True):
        cuts = [slice(part * length // size, -(-(part + 1) * length // size)) for part in range(size)]
        x = shapes.concat([reduce(shapes.along(x, axis, cut), axis, keepdims=True) for cut in cuts], axis)
    return x


def _affine(size: int, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    return np.ones(size, np.float32) if weight is None else weight, np.zeros(size, np.float32) if bias is None else bias


def batch_norm(
    x: Tensor, state: Sequence[Tensor], eps: float, momentum: float, channels: int, held: bool = False
) -> Tensor:
    """`state` is (weight, bias, running mean, running variance), and `momentum` the weight of a new batch.

    If `held` is true, the running statistics are frozen, and are used in training too.
    """
    if state[2] is None or state[3] is None:
        if x.from_input:
            raise Missing("without running statistics")
        others = [axis for axis in range(x.ndim) if axis != channels % x.ndim]  # as in weight standardization
        shape = [1 if axis in others else -1 for axis in range(x.ndim)]
        return _scaled(_standardized(x, others, eps), state[0], state[1], shape)
    computed = any(isinstance(item, Symbol) and item.name in x.tracer.nodes for item in state)
    if computed or not all(isinstance(item, Symbol) for item in state[2:]):
        raise Missing("whose weights or statistics are not variables of the model")
    if held:
        x.tracer.held.add(state[2].name.rpartition(".")[0])
    operands = (*_affine(x.shape[channels], state[0], state[1]), *state[2:])
    return with_channels_last(
        lambda x: record("batch_norm", x, *operands, eps=float(eps), momentum=float(momentum)), x, channels
    )


def layer_norm(x: Tensor, axes: Sequence[int], weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    """The weight and the bias have the sizes of `axes`."""
    axes = sorted(axis % x.ndim for axis in axes)
    if len(axes) == 1:
        state = _affine(x.shape[axes[0]], weight, bias)
        return with_channels_last(lambda x: record("layer_norm", x, *state, eps=float(eps)), x, axes[0])
    shape = [size if axis in axes else 1 for axis, size in enumerate(x.shape)]
    return _scaled(_standardized(x, axes, eps), weight, bias, shape)


def group_norm(x: Tensor, groups: int, weight: Tensor, bias: Tensor, eps: float, channels: int) -> Tensor:
    state, attrs = _affine(x.shape[channels], weight, bias), {"groups": int(groups), "eps": float(eps)}
    return with_channels_last(lambda x: record("group_norm", x, *state, **attrs), x, channels)


def _standardized(x: Tensor, axes: Sequence[int], eps: float) -> Tensor:
    centred = x - ops.mean(x, tuple(axes), keepdims=True)
    return centred / ops.sqrt(ops.mean(centred * centred, tuple(axes), keepdims=True) + eps)


def _scaled(x: Tensor, weight: Tensor, bias: Tensor, shape: Sequence[int]) -> Tensor:
    x = x if weight is None else x * ops.reshape(weight, shape)
    return x if bias is None else x + ops.reshape(bias, shape)


def attention(
    query: Tensor, keys: Tensor, values: Tensor, mask: Tensor, p: float, causal: bool, scale: float | None
) -> Tensor:
    """Scaled dot-product attention on (..., time, features). A float mask is added; any other is true to attend."""
    scores = ops.matmul(query, shapes.swap_axes(keys)) * (1 / math.sqrt(query.shape[-1]) if scale is None else scale)
    if causal:
        mask = np.tri(*scores.shape[-2:], dtype=bool)
    if mask is not None:
        scores = scores + mask if kind_of(mask) == "f" else ops.where(mask, scores, -1e30)
    return ops.matmul(dropout(ops.softmax(scores), p), values)


def for_each_head(x: Tensor, heads: int) -> Tensor:
    """Repeat the keys or values that groups of heads share."""
    return x if x.shape[-3] == heads else ops.take(x, np.arange(heads) // (heads // x.shape[-3]), x.ndim - 3)


def zeros_where_unseen(y: Tensor, mask: Tensor) -> Tensor:
    """Zero the result of attention for each query whose keys are all false in `mask`, as torch does."""
    if not isinstance(mask, Symbol):
        sees = np.atleast_1d(mask).any(-1, keepdims=True)
        return y if sees.all() else ops.where(sees, y, 0.0)
    if mask.ndim > 1 and mask.shape[-2] > 1:
        return ops.where(ops.max(mask, -1, keepdims=True) > 0, y, 0.0)
    r: Any = mask.tracer
    call = r.stack[-1]
    with r.inside(ModuleCall(join(call.path, unseen_keys.SCOPE), call.label, False)):
        most = r.emit("max", (mask,), {"axis": (mask.ndim - 1,), "keepdims": True})
        return r.emit("where", (r.emit("compare", (0, most), {"relation": "<"}), y, 0.0), {})
