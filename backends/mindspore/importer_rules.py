"""Translates MindSpore operations to graph operations."""

import functools
import re
from typing import Any

import numpy as np

from multiquant import ops
from multiquant.backend_api import Function, Tensor
from multiquant.frontends.native import elementwise, layers, shapes
from multiquant.frontends.native.elementwise import COMMON
from multiquant.frontends.native.recorder import Missing

Attrs = dict[str, Any]
# The dispatcher passes these choices as numbers.
_PAD_MODES, _NHWC = ("pad", "same", "valid"), 1


def rule_for(name: str, attrs: Attrs) -> Function | None:
    """The rule for an operation, or None. Many operations come in variants that differ only by a suffix."""
    if name in _WITH_ATTRS:
        return functools.partial(_WITH_ATTRS[name], attrs)
    plain = re.sub("(Ext|Scalar|Tensor|View)+$", "", name)
    return _PLAIN.get(name) or _PLAIN.get(plain) or COMMON.get(elementwise.key(plain))


def _channels(data_format: Any) -> int:
    return -1 if data_format in ("NHWC", _NHWC) else 1


def _conv(attrs: Attrs, x: Tensor, weight: Tensor) -> Tensor:
    if attrs["data_format"] != "NCHW":
        raise Missing("in NHWC")
    padding = np.reshape(attrs["pad"], (2, 2)) if attrs["pad_mode"] == "pad" else attrs["pad_mode"]
    return layers.conv(
        x, layers.outputs_last(weight), None, attrs["stride"], padding, attrs["dilation"], attrs["group"], 1
    )


def _conv_transpose(attrs: Attrs, x: Tensor, weight: Tensor, sizes: Any) -> Tensor:
    if attrs["group"] != 1 or max(attrs["dilation"]) > 1:
        raise Missing("with groups or dilation")
    stride, mode = layers.per_axis(attrs["stride"], 2), str(attrs["pad_mode"]).lower()
    excess = np.multiply(np.subtract(x.shape[2:], 1), stride) + weight.shape[2:] - shapes.whole_numbers(sizes)[2:]
    before = np.maximum(excess, 0) // 2 if mode == "same" else np.array(attrs["pad"][::2])
    crops = tuple(zip(before.tolist(), (excess - before).tolist(), strict=True))
    return layers.conv_transpose(x, layers.outputs_last(shapes.swap_axes(weight, 0, 1)), None, stride, crops, 1)


def _max_pool(attrs: Attrs, x: Tensor) -> Tensor:
    return layers.pool(
        "max", x, attrs["kernel_size"], attrs["strides"], attrs["pad_mode"], _channels(attrs["data_format"])
    )


def _padded_max_pool(attrs: Attrs, x: Tensor) -> Any:
    size = attrs.get("kernel_size") or attrs["ksize"]
    if max(attrs["dilation"]) > 1:
        raise Missing("with dilation")
    return _as_2d(
        x, size, lambda x: layers.torch_pool("max", x, size, attrs["strides"], attrs["pads"], attrs["ceil_mode"])
    ), None


def _padded_avg_pool(attrs: Attrs, x: Tensor) -> Tensor:
    if attrs["divisor_override"] or attrs["pad_mode"] == "SAME":
        raise Missing("with these options")
    options = (attrs["strides"], attrs["pad"][::2], attrs["ceil_mode"], attrs["count_include_pad"])
    return _as_2d(x, attrs["kernel_size"], lambda x: layers.torch_pool("avg", x, attrs["kernel_size"], *options))


def _as_2d(x: Tensor, size: Any, pool: Function) -> Tensor:
    """MindSpore pools with padding in 3-D, at a depth of 1."""
    if x.ndim == 4:
        return pool(x)
    if x.shape[2] != 1 or size[-3] != 1:
        raise Missing("in depth")
    return shapes.expand_dims(pool(shapes.squeeze(x, 2)), 2)


def _batch_norm(x: Tensor, *args: Any) -> Any:
    *state, live, eps, momentum, data_format = args
    return layers.batch_norm(x, state, eps, momentum, _channels(data_format), x.tracer.training and not live), None


def _layer_norm(x: Tensor, weight: Tensor, bias: Tensor, first: int, first_of_weight: int, eps: float) -> Any:
    if first % x.ndim != first_of_weight % x.ndim:
        raise Missing("whose weights have other axes than its statistics")
    return layers.layer_norm(x, range(first % x.ndim, x.ndim), weight, bias, eps), None


def _strided_slice(x: Tensor, starts: Any, stops: Any, steps: Any, *masks: int) -> Tensor:
    if any(masks):
        raise Missing("with masks")
    return shapes.index(x, tuple(map(slice, starts, stops, steps)))


def _softmax(x: Tensor, axes: Any = -1, *rest: Any) -> Tensor:
    return ops.softmax(x, shapes.whole_numbers(axes)[0])


def _dropout(x: Tensor, keep: float, *seeds: Any) -> Any:
    return elementwise.dropout(x, 1 - keep), None


def _each(names: str, rule: Function) -> dict[str, Function]:
    return dict.fromkeys(names.split(), rule)


_WITH_ATTRS: dict[str, Function] = {
    "Conv2D": _conv,
    "Conv2DTranspose": _conv_transpose,
    "MaxPool": _max_pool,
    **_each("MaxPoolWithArgmaxV2 MaxPool3DWithArgmax", _padded_max_pool),
    "AvgPool3D": _padded_avg_pool,
    "AdaptiveAvgPool2D": lambda attrs, x: layers.adaptive_pool("avg", x, attrs["output_size"]),
    "AdaptiveMaxPool2D": lambda attrs, x, size=None: (
        layers.adaptive_pool("max", x, size or attrs["output_size"]),
        None,
    ),
    "Stack": lambda attrs, parts: shapes.stack(parts, attrs["axis"]),
    "Unstack": lambda attrs, x: shapes.unstack(x, attrs["axis"]),
    "Pad": lambda attrs, x: shapes.pad(x, attrs["paddings"]),
    "PadV3": lambda attrs, x, widths, value=0: shapes.pad_last_first(x, widths, attrs["mode"], value),
    "MirrorPad": lambda attrs, x, pairs: shapes.pad_with_copies(x, pairs, attrs["mode"].lower()),
}
_PLAIN: dict[str, Function] = {
    "Dense": lambda x, weight, bias=None: layers.linear(x, ops.transpose(weight), bias),
    "BiasAdd": lambda x, bias, data_format: layers.with_channels_last(lambda x: x + bias, x, _channels(data_format)),
    **_each("MatMul BatchMatMul", shapes.matmul),
    "BatchNorm": _batch_norm,
    "LayerNorm": _layer_norm,
    "LayerNormExt": lambda x, sizes, *rest: (layers.layer_norm(x, range(-len(sizes), 0), *rest), None),
    "GroupNorm": lambda x, groups, weight, bias, eps: (layers.group_norm(x, groups, weight, bias, eps, 1), None),
    "AvgPool": lambda x, size, stride, mode, form: layers.pool(
        "avg", x, size, stride, _PAD_MODES[mode], _channels(form)
    ),
    **_each("ResizeNearestNeighbor ResizeNearestNeighborV2", lambda x, sizes, *options: layers.upsample(x, sizes, 1)),
    "UpsampleNearest2D": lambda x, sizes, factors: layers.upsample(x, sizes or np.multiply(x.shape[2:], factors), 1),
    "ResizeBilinearV2": lambda x, sizes, corners, half_pixel: layers.resize(x, sizes, None, corners, half_pixel, 1),
    "UpsampleBilinear2D": lambda x, sizes, factors, corners: layers.resize(x, sizes or None, factors, corners, True, 1),
    "Gather": lambda table, indices, axis, batch_dims=0: layers.gather(table, indices, axis),
    "Dropout": _dropout,
    "GeLU": lambda x: elementwise.gelu(x, approximate=True),
    "HSwish": ops.hardswish,
    "HSigmoid": elementwise.hardsigmoid,
    "Softmax": _softmax,
    "LogSoftmax": lambda x, axis=-1, dtype=None: ops.log_softmax(x, -1 if axis is None else axis),
    "Adds": COMMON["add"],
    "Muls": COMMON["mul"],
    "Divs": COMMON["div"],
    "Clamp": ops.clip,
    "Select": ops.where,
    **_each("Mean ReduceMean", shapes.reduction(ops.mean)),
    **_each("Sum ReduceSum", shapes.reduction(ops.sum)),
    **_each("Max ReduceMax", shapes.reduction(ops.max)),
    **_each("Min ReduceMin", shapes.reduction(ops.min)),
    "MaxDim": lambda x, axis, keepdims: (ops.max(x, axis, keepdims=keepdims), None),
    "MinDim": lambda x, axis, keepdims: (ops.min(x, axis, keepdims=keepdims), None),
    **_each("Reshape View", shapes.reshape),
    "Flatten": ops.flatten,
    "Transpose": shapes.transpose,
    "TransposeExtView": shapes.swap_axes,
    "ExpandDims": shapes.expand_dims,
    "Squeeze": shapes.squeeze,
    "BroadcastTo": shapes.broadcast,
    "Tile": shapes.tile,
    "Slice": shapes.block,
    "StridedSlice": _strided_slice,
    "Split": lambda x, axis, parts: shapes.chunk(x, parts, axis),
    **_each("SplitTensor SplitWithSize SplitTensorView", shapes.split),
    "Chunk": shapes.chunk,
    "Concat": shapes.concat,
    "StackExt": shapes.stack,
    "ReverseV2": shapes.flip,
    "Roll": shapes.roll,
    **_each("Clone Contiguous", elementwise.identity),
}
