"""Translates MindSpore operations to graph operations."""

import functools
import inspect
import operator
from collections.abc import Collection
from typing import Any

import numpy as np

from multiquant import ops
from multiquant.backend_api import Function, Tensor
from multiquant.frontends.native import elementwise, layers, picking, resizing, shapes
from multiquant.frontends.native.arguments import Attrs, no_effect, require, with_attrs, without_attrs
from multiquant.frontends.native.elementwise import COMMON
from multiquant.frontends.native.recorder import Missing

from .framework import ms

# The dispatcher passes these choices as numbers.
_PAD_MODES, _NHWC = ("pad", "same", "valid"), 1
_CORNERS, _HALF_PIXEL = 1, 2
# Attrs that the operands' shapes already tell, or that concern a result which the rules do not give.
_NO_EFFECT = ("out_channel", "num", "argmax_type")


def rule_for(name: str, attrs: dict[str, Any], changed: Collection[str] = ()) -> Function | None:
    """The rule for an operation, or None. It has to read the attrs that were `changed` from their defaults."""
    base = _VARIANTS.get(name, name)
    plain = _PLAIN.get(base) or COMMON.get(elementwise.key(base))
    rule = _WITH_ATTRS.get(name) or (plain and without_attrs(plain))
    return rule and with_attrs(rule, attrs, changed)


def attrs_of(primitive: Any) -> dict[str, Any]:
    """Some primitives forget their attrs when they initialize their base class, and keep them only as members."""
    kind: Any = type(primitive)
    members = vars(primitive)
    return {name: members[name] for name in _defaults(kind) if name in members} | primitive.attrs


def changed_attrs(primitive: Any) -> list[str]:
    """The constructor arguments that are not at their defaults. Those passed as operands are left out."""
    kind: Any = type(primitive)
    defaults, given = _defaults(kind), primitive.init_attrs
    return [name for name, default in defaults.items() if name in primitive.attrs and given.get(name) != default]


@functools.cache
def _defaults(kind: Any) -> dict[str, Any]:
    parameters = inspect.signature(kind.__init__).parameters
    passed = () if kind.__call__ is ms.ops.Primitive.__call__ else kind.__call__.__code__.co_names
    return {name: x.default for name, x in parameters.items() if name not in (*_NO_EFFECT, *passed, "self", "name")}


def _kind(dtype: Any) -> str | None:
    """The NumPy kind of a `dtype` argument, which the dispatcher may pass as a number."""
    if dtype is None:
        return None
    name = str(ms._c_expression.typing.type_id_to_type(dtype) if isinstance(dtype, int) else dtype).lower()
    return "f" if "float" in name else "b" if "bool" in name else "i"


def _channels(data_format: Any) -> int:
    return -1 if data_format in ("NHWC", _NHWC) else 1


def _conv(attrs: Attrs, x: Tensor, weight: Tensor) -> Tensor:
    require("data_format", attrs["data_format"], "NCHW")
    no_effect(attrs["kernel_size"], attrs["pad"])  # the weight's; zeros in other modes than "pad"
    padding = np.reshape(attrs["pad"], (2, 2)) if attrs["pad_mode"] == "pad" else attrs["pad_mode"]
    return layers.conv(
        x, layers.outputs_last(weight), None, attrs["stride"], padding, attrs["dilation"], attrs["group"], 1
    )


def _conv_transpose(attrs: Attrs, x: Tensor, weight: Tensor, sizes: Any) -> Tensor:
    no_effect(attrs["kernel_size"], attrs["pad"])  # the weight's; zeros in other modes than "pad"
    stride, dilation = (layers.per_axis(attrs[name], 2) for name in ("stride", "dilation"))
    before = None if str(attrs["pad_mode"]).lower() == "same" else attrs["pad"][::2]
    crops = layers.crops_to(x.shape[2:], shapes.whole_numbers(sizes)[2:], weight.shape[2:], stride, dilation, before)
    weight = layers.transposed_weight(weight, attrs["group"])
    return layers.conv_transpose(x, weight, None, stride, crops, dilation, attrs["group"], 1)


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
    require("divisor_override", attrs["divisor_override"], 0, None)
    if attrs["pad_mode"] == "SAME" or attrs["pad"][::2] != attrs["pad"][1::2]:
        raise Missing("with uneven padding")
    options = (attrs["strides"], attrs["pad"][::2], attrs["ceil_mode"], attrs["count_include_pad"])
    return _as_2d(x, attrs["kernel_size"], lambda x: layers.torch_pool("avg", x, attrs["kernel_size"], *options))


def _as_2d(x: Tensor, size: Any, pool: Function) -> Tensor:
    """MindSpore pools with padding in 3-D, at a depth of 1."""
    if x.ndim == 4:
        return pool(x)
    if x.shape[2] != 1 or size[-3] != 1:
        raise Missing("in depth")
    return shapes.expand_dims(pool(shapes.squeeze(x, 2)), 2)


def _batch_norm(
    x: Tensor, weight: Tensor, bias: Tensor, mean: Any, var: Any, live: bool, eps: float, momentum: float, form: Any
) -> Any:
    held = x.tracer.training and not live
    return layers.batch_norm(x, (weight, bias, mean, var), eps, momentum, _channels(form), held), None


def _layer_norm(x: Tensor, weight: Tensor, bias: Tensor, first: int, first_of_weight: int, eps: float) -> Any:
    if first % x.ndim != first_of_weight % x.ndim:
        raise Missing("whose weights have other axes than its statistics")
    return layers.layer_norm(x, range(first % x.ndim, x.ndim), weight, bias, eps), None


def _strided_slice(x: Tensor, starts: Any, stops: Any, steps: Any, *masks: int) -> Tensor:
    if any(masks):
        raise Missing("with masks")
    return shapes.index(x, tuple(map(slice, starts, stops, steps)))


def _softmax(x: Tensor, axes: Any = -1) -> Tensor:
    if len(shapes.whole_numbers(axes)) > 1:
        raise Missing("along several axes")
    return ops.softmax(x, shapes.whole_numbers(axes)[0])


def _log_softmax(x: Tensor, axis: int | None = -1, dtype: Any = None) -> Tensor:
    require("a dtype of the kind", _kind(dtype), None, "f")
    return ops.log_softmax(x, int(x.ndim not in (0, 1, 3)) if axis is None else axis)


def _dropout(x: Tensor, p: float, seed: Any, offset: Any) -> Any:
    no_effect(seed, offset)
    return elementwise.dropout(x, p), None


def _reduce_sum(x: Tensor, axes: Any, keepdims: bool, skips_none: bool = False) -> Tensor:
    return x if skips_none and not np.size(axes) else shapes.reduction(ops.sum)(x, axes, keepdims)


def _reduction(function: Function) -> Function:
    reduce = shapes.reduction(function)
    return lambda x, axes=None, keepdims=False, dtype=None: reduce(x, axes, keepdims, _kind(dtype))


def _reduce_mean(x: Tensor, axes: Any, keepdims: bool) -> Tensor:
    if elementwise.kind_of(x) != "f":  # MindSpore truncates that mean
        raise Missing("of integers")
    return shapes.reduction(ops.mean)(x, axes, keepdims)


def _nearest(x: Tensor, sizes: Any, corners: bool = False, half_pixel: bool = False) -> Tensor:
    return resizing.resize(x, sizes, (), 1, "nearest-exact" if half_pixel else "nearest", align_corners=corners)


def _resize(mode: str, x: Tensor, sizes: Any, corners: bool, half_pixel: bool) -> Tensor:
    return resizing.resize(x, sizes, (), 1, mode, align_corners=corners, half_pixel=half_pixel)


def _upsample(mode: str, x: Tensor, sizes: Any, factors: Any, corners: bool = False) -> Tensor:
    return resizing.resize(x, sizes or None, factors, 1, mode, align_corners=corners)


def _gather(table: Tensor, indices: Tensor, axis: Any, batch_dims: int = 0) -> Tensor:
    require("batch_dims", batch_dims, 0)
    return picking.gather(table, indices, axis)


def _blocks(function: Function, attrs: Attrs, x: Tensor) -> Tensor:
    channels = _channels(attrs["data_format"])
    return layers.with_channels_last(lambda x: function(x, attrs["block_size"], order="DCR"), x, channels)


def _place(function: Function, x: Tensor, axis: int, dtype: Any) -> Tensor:
    no_effect(dtype)  # a graph has one type of integers
    return function(x, axis)


def _normalize(attrs: Attrs, x: Tensor) -> Tensor:
    return x * (1.0 / ops.sqrt(ops.maximum(shapes.reduction(ops.sum)(x * x, attrs["axis"], True), attrs["epsilon"])))


def _norm(attrs: Attrs, x: Tensor) -> Tensor:
    return ops.maximum(shapes.norm(x, attrs["p"], attrs["axis"], attrs["keep_dims"]), attrs["epsilon"])


def _spread(x: Tensor, axes: Any, unbiased: bool, keepdims: bool) -> Any:
    return ops.sqrt(shapes.variance(x, axes, unbiased, keepdims)), shapes.reduction(ops.mean)(x, axes, keepdims)


def _pad(attrs: Attrs, x: Tensor, widths: Any, value: Any = 0) -> Tensor:
    widths = shapes.whole_numbers(widths)
    pairs = widths if attrs["paddings_contiguous"] else np.reshape(widths, (2, -1)).T
    return shapes.pad_last_first(x, pairs, attrs["mode"], value)


def _each(names: str, rule: Function) -> dict[str, Function]:
    return dict.fromkeys(names.split(), rule)


_WITH_ATTRS: dict[str, Function] = {
    "Conv2D": _conv,
    **_each("Conv2DTranspose Conv2DBackpropInput", _conv_transpose),
    "DepthToSpace": functools.partial(_blocks, ops.depth_to_space),
    "SpaceToDepth": functools.partial(_blocks, ops.space_to_depth),
    "ChannelShuffle": lambda attrs, x: layers.with_channels_last(
        lambda x: ops.channel_shuffle(x, attrs["group"]), x, 1
    ),
    "L2Normalize": _normalize,
    "LpNorm": _norm,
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
    "PadV3": _pad,
    "MirrorPad": lambda attrs, x, pairs: shapes.pad_with_copies(x, pairs, attrs["mode"].lower()),
}
_PLAIN: dict[str, Function] = {
    "Dense": lambda x, weight, bias=None: layers.linear(x, ops.transpose(weight), bias),
    "BiasAdd": lambda x, bias, data_format: layers.with_channels_last(lambda x: x + bias, x, _channels(data_format)),
    **_each("MatMul BatchMatMul", shapes.matmul),
    "BatchNorm": _batch_norm,
    "LayerNorm": _layer_norm,
    "LayerNormExt": lambda x, sizes, weight, bias, eps: (
        layers.layer_norm(x, range(-len(sizes), 0), weight, bias, eps),
        None,
    ),
    "GroupNorm": lambda x, groups, weight, bias, eps: (layers.group_norm(x, groups, weight, bias, eps, 1), None),
    "AvgPool": lambda x, size, stride, mode, form: layers.pool(
        "avg", x, size, stride, _PAD_MODES[mode], _channels(form)
    ),
    **_each("ResizeNearestNeighbor ResizeNearestNeighborV2", _nearest),
    "ResizeBilinearV2": functools.partial(_resize, "bilinear"),
    **_each("UpsampleNearest1D UpsampleNearest2D", functools.partial(_upsample, "nearest")),
    **_each("UpsampleLinear1D UpsampleBilinear2D", functools.partial(_upsample, "bilinear")),
    "ResizeLinear1D": lambda x, sizes, mode: _resize("bilinear", x, sizes, mode == _CORNERS, mode == _HALF_PIXEL),
    "ResizeBicubic": lambda x, sizes, corners, half_pixel: _resize(
        "bicubic-keras" if half_pixel else "bicubic", x, sizes, corners, half_pixel
    ),
    "UpsampleBicubic2D": functools.partial(_upsample, "bicubic"),
    "Gather": _gather,
    "Dropout": lambda x, keep, seed, offset: _dropout(x, 1 - keep, seed, offset),
    "DropoutExt": _dropout,
    "GeLU": lambda x: elementwise.gelu(x, approximate=True),
    "HSwish": ops.hardswish,
    "HSigmoid": elementwise.hardsigmoid,
    "Softmax": _softmax,
    "LogSoftmax": _log_softmax,
    "Adds": COMMON["add"],
    "Muls": COMMON["mul"],
    **_each("Div Divs", operator.truediv),
    "ZerosLike": lambda x, dtype=None: elementwise.filled_like(x, 0, _kind(dtype)),
    "OnesLike": lambda x, dtype=None: elementwise.filled_like(x, 1, _kind(dtype)),
    "Clamp": ops.clip,
    "Select": ops.where,
    "MeanExt": _reduction(ops.mean),
    "SumExt": _reduction(ops.sum),
    "ReduceMean": _reduce_mean,
    "ReduceSum": _reduce_sum,
    **_each("Max ReduceMax", shapes.reduction(ops.max)),
    **_each("Min ReduceMin", shapes.reduction(ops.min)),
    "MaxDim": lambda x, axis, keepdims: (ops.max(x, axis, keepdims=keepdims), picking.argmax(x, axis, keepdims)),
    "MinDim": lambda x, axis, keepdims: (ops.min(x, axis, keepdims=keepdims), picking.argmin(x, axis, keepdims)),
    "ArgMaxWithValue": lambda *arguments: _PLAIN["MaxDim"](*arguments)[::-1],
    "ArgMinWithValue": lambda *arguments: _PLAIN["MinDim"](*arguments)[::-1],
    "Argmax": functools.partial(_place, picking.argmax),
    "Argmin": functools.partial(_place, picking.argmin),
    **_each("ReduceAny AnyExt", picking.any_of),
    "ReduceAll": picking.all_of,
    "ReduceStd": _spread,
    "CumSum": shapes.cumsum,
    "GatherD": picking.gather_along,
    "OneHot": picking.one_hot,
    "HShrink": COMMON["hardshrink"],
    "FastGeLU": lambda x: x * ops.sigmoid(x * 1.702),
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
    "EqScalar": elementwise.COMMON["equal"],
    "AddN": lambda parts: sum(parts[1:], parts[0]),
    "Concat": shapes.concat,
    "StackExt": shapes.stack,
    "ReverseV2": shapes.flip,
    "Roll": shapes.roll,
    **_each("Clone Contiguous TensorMove", elementwise.identity),
}
# Operations that take the same arguments as the one without the suffix. Others, such as SelectExtView, do not.
_VARIANTS = {
    name + suffix: name
    for suffix, names in {
        "Ext": "Add Adds Sub Elu SeLU Mish LeakyReLU Softplus LogSoftmax MatMul BatchMatMul ZerosLike OnesLike",
        "Scalar": "Add Sub Clamp MaskedFill GreaterEqual Less",
        "Tensor": "Clamp MaskedFill",
        "ScalarTensor": "Pow",
        "TensorScalar": "Pow",
        "View": "BroadcastTo Chunk ExpandDims SplitWithSize Transpose",
    }.items()
    for name in names.split()
}
