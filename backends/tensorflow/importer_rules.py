"""Translates TensorFlow operations to graph operations."""

import functools
from typing import Any

import numpy as np

from multiquant import ops
from multiquant.backend_api import Function, Tensor
from multiquant.frontends.native import elementwise, layers, shapes
from multiquant.frontends.native.elementwise import COMMON
from multiquant.frontends.native.recorder import Missing

from .framework import tf

Attrs = dict[str, Any]


def rule_for(name: str, attrs: Attrs) -> Function | None:
    """The rule for an operation, which takes the operation's inputs, or None."""
    if name in _WITH_ATTRS:
        texts = {key: value.decode() for key, value in attrs.items() if isinstance(value, bytes)}
        return functools.partial(_WITH_ATTRS[name], attrs | texts)
    return _PLAIN.get(name) or COMMON.get(elementwise.key(name))


def _channels(attrs: Attrs) -> int:
    return 1 if attrs.get("data_format") == "NCHW" else -1


def _spatial(attrs: Attrs, name: str) -> Any:
    values = attrs.get(name) or (1, 1, 1, 1)
    return values[2:] if _channels(attrs) == 1 else values[1:3]


def _padding(attrs: Attrs) -> Any:
    if attrs["padding"] != "EXPLICIT":
        return attrs["padding"]
    return _spatial(attrs | {"pairs": np.reshape(attrs["explicit_paddings"], (4, 2)).tolist()}, "pairs")


def _conv(attrs: Attrs, x: Tensor, weight: Tensor) -> Tensor:
    stride, dilation, channels = _spatial(attrs, "strides"), _spatial(attrs, "dilations"), _channels(attrs)
    return layers.conv(
        x, weight, None, stride, _padding(attrs), dilation, x.shape[channels] // weight.shape[2], channels
    )


def _conv_transpose(attrs: Attrs, sizes: Any, weight: Tensor, x: Tensor) -> Tensor:
    if max(_spatial(attrs, "dilations")) > 1 or attrs["padding"] == "EXPLICIT":
        raise Missing("with dilation or explicit padding")
    shown = attrs | {"input": x.shape, "output": shapes.whole_numbers(sizes)}
    stride = _spatial(attrs, "strides")
    full = np.multiply(np.subtract(_spatial(shown, "input"), 1), stride) + weight.shape[:2]
    excess = full - _spatial(shown, "output")
    before = np.maximum(excess, 0) // 2 * (attrs["padding"] == "SAME")
    crops = tuple(zip(before.tolist(), (excess - before).tolist(), strict=True))
    return layers.conv_transpose(x, shapes.swap_axes(weight), None, stride, crops, _channels(attrs))


def _pool(kind: str, attrs: Attrs, x: Tensor) -> Tensor:
    return layers.pool(kind, x, _spatial(attrs, "ksize"), _spatial(attrs, "strides"), _padding(attrs), _channels(attrs))


def _bias_add(attrs: Attrs, x: Tensor, bias: Tensor) -> Tensor:
    return layers.with_channels_last(lambda x: x + bias, x, _channels(attrs))


def _reduce(function: Function, attrs: Attrs, x: Tensor, axes: Any) -> Tensor:
    chosen = shapes.whole_numbers(axes)
    return function(x, chosen, keepdims=bool(attrs.get("keep_dims"))) if chosen else x


def _strided_slice(attrs: Attrs, x: Tensor, *bounds: Any) -> Tensor:
    items: list[Any] = []
    for place, (start, stop, step) in enumerate(zip(*map(shapes.whole_numbers, bounds), strict=True)):
        masks = ("ellipsis", "new_axis", "shrink_axis", "begin", "end")
        dots, new, shrinks, no_start, no_stop = ((attrs.get(f"{name}_mask") or 0) >> place & 1 for name in masks)
        part = slice(None if no_start else start, None if no_stop else stop, step)
        items.append(... if dots else None if new else start if shrinks else part)
    return shapes.index(x, tuple(items))


def _cast(attrs: Attrs, x: Tensor) -> Tensor:
    dtype = tf.as_dtype(attrs["DstT"])
    return elementwise.cast(x, "f" if dtype.is_floating else "b" if dtype.is_bool else "i")


def _gather(attrs: Attrs, table: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    if attrs.get("batch_dims"):
        raise Missing("with batch_dims")
    return layers.gather(table, indices, axis)


_WITH_ATTRS: dict[str, Function] = {
    "Conv2D": _conv,
    "DepthwiseConv2dNative": lambda attrs, x, weight: _conv(attrs, x, layers.depthwise_weight(weight)),
    "Conv2DBackpropInput": _conv_transpose,
    "MaxPool": functools.partial(_pool, "max"),
    "AvgPool": functools.partial(_pool, "avg"),
    "BiasAdd": _bias_add,
    "MatMul": lambda attrs, a, b: shapes.matmul(a, b, attrs.get("transpose_a"), attrs.get("transpose_b")),
    "BatchMatMulV2": lambda attrs, a, b: shapes.matmul(a, b, attrs.get("adj_x"), attrs.get("adj_y")),
    "Einsum": lambda attrs, *operands: shapes.einsum(attrs["equation"], operands),
    "Sum": functools.partial(_reduce, ops.sum),
    "Mean": functools.partial(_reduce, ops.mean),
    "Max": functools.partial(_reduce, ops.max),
    "Min": functools.partial(_reduce, ops.min),
    "LeakyRelu": lambda attrs, x: elementwise.leaky_relu(x, 0.2 if attrs.get("alpha") is None else attrs["alpha"]),
    "ResizeBilinear": lambda attrs, x, sizes: layers.resize(
        x, sizes, None, attrs.get("align_corners"), attrs.get("half_pixel_centers"), -1
    ),
    "Cast": _cast,
    "GatherV2": _gather,
    "ResourceGather": _gather,
    "StridedSlice": _strided_slice,
    "Squeeze": lambda attrs, x: shapes.squeeze(x, attrs.get("squeeze_dims") or ()),
    "Pack": lambda attrs, *parts: shapes.stack(parts, attrs.get("axis") or 0),
    "Unpack": lambda attrs, x: shapes.unstack(x, attrs.get("axis") or 0),
    "Split": lambda attrs, axis, x: shapes.chunk(x, attrs["num_split"], axis),
    "MirrorPad": lambda attrs, x, pairs: shapes.pad_with_copies(x, pairs, attrs["mode"].lower()),
}
_PLAIN: dict[str, Function] = {
    "AddV2": COMMON["add"],
    "AddN": lambda first, *rest: sum(rest, first),
    "Rint": ops.round,
    "ClipByValue": ops.clip,
    "SelectV2": ops.where,
    "Softmax": ops.softmax,
    "LogSoftmax": ops.log_softmax,
    "Reshape": shapes.reshape,
    "Transpose": shapes.transpose,
    "ExpandDims": shapes.expand_dims,
    "BroadcastTo": shapes.broadcast,
    "Tile": shapes.tile,
    "Slice": shapes.block,
    "SplitV": lambda x, sizes, axis: shapes.split(x, shapes.whole_numbers(sizes), axis),
    "ConcatV2": lambda *inputs: shapes.concat(inputs[:-1], inputs[-1]),
    "ReverseV2": shapes.flip,
    "Roll": shapes.roll,
    "Pad": shapes.pad,
    "PadV2": shapes.pad,
    "ResizeNearestNeighbor": lambda x, sizes: layers.upsample(x, sizes, -1),
    "EnsureShape": elementwise.identity,
    "CheckNumerics": elementwise.identity,
}
