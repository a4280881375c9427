"""Translates TensorFlow operations to graph operations."""

import functools
from typing import Any

import numpy as np
from tensorflow.python.framework import op_def_registry

from multiquant import ops
from multiquant.backend_api import Function, Tensor
from multiquant.frontends.native import elementwise, layers, picking, resizing, shapes
from multiquant.frontends.native.arguments import Attrs, no_effect, with_attrs, without_attrs
from multiquant.frontends.native.assignment import assigned
from multiquant.frontends.native.elementwise import COMMON
from multiquant.frontends.native.recorder import Missing
from multiquant.ops.picking import take_along

from .framework import tf

# Attrs that choose a kernel or a check, or that the inputs' shapes already tell.
_NO_EFFECT = {"use_cudnn_on_gpu", "validate_indices", "grad_a", "grad_b", "grad_x", "grad_y", "message", "shape"}

# Keras puts this in place of -0.0 before an argmax, by way of the bits. A quantized tensor has only one zero.
_FOR_NEGATIVE_ZERO = -np.finfo(np.float32).tiny


def rule_for(name: str, attrs: dict[str, Any]) -> Function | None:
    """The rule for an operation, which takes the operation's inputs, or None."""
    plain = _PLAIN.get(name) or COMMON.get(elementwise.key(name))
    rule = _WITH_ATTRS.get(name) or (plain and without_attrs(plain))
    values = {key: value.decode() if isinstance(value, bytes) else value for key, value in attrs.items()}
    changed = [key for key, default in _defaults(name).items() if not _is_default(values.get(key), default)]
    return rule and with_attrs(rule, values, changed)


@functools.cache
def _defaults(name: str) -> dict[str, Any]:
    """The attrs that a rule has to read, with their defaults. Those that follow from the inputs are left out."""
    definition, defaults = op_def_registry.get(name), {}
    inputs = getattr(definition, "input_arg", ())
    implied = {x for arg in inputs for x in (arg.type_attr, arg.number_attr, arg.type_list_attr)}
    implied |= {arg.number_attr for arg in getattr(definition, "output_arg", ())}
    for attr in getattr(definition, "attr", ()):
        if attr.name not in implied | _NO_EFFECT:
            field = attr.default_value.WhichOneof("value")
            value = field and getattr(attr.default_value, field)
            defaults[attr.name] = list(value.i) if field == "list" else value.decode() if field == "s" else value
    return defaults


def _is_default(value: Any, default: Any) -> bool:
    return value is None or (list(value) if isinstance(value, (list, tuple)) else value) == default


def _channels(attrs: Attrs) -> int:
    return 1 if attrs.get("data_format") == "NCHW" else -1


def _spatial(attrs: Attrs, name: str) -> Any:
    """The values for the height and the width. A window, stride or dilation over other axes is refused."""
    values = list(attrs.get(name) or (1, 1, 1, 1))
    if (values[0], values[_channels(attrs)]) != (1, 1):
        raise Missing(f"with {name}={values}")
    return _of_image(attrs, values)


def _of_image(attrs: Attrs, values: Any) -> Any:
    return values[2:] if _channels(attrs) == 1 else values[1:3]


def _padding(attrs: Attrs) -> Any:
    if attrs["padding"] != "EXPLICIT":
        return attrs["padding"]
    return _of_image(attrs, np.reshape(attrs["explicit_paddings"], (4, 2)).tolist())


def _conv(attrs: Attrs, x: Tensor, weight: Tensor) -> Tensor:
    stride, dilation, channels = _spatial(attrs, "strides"), _spatial(attrs, "dilations"), _channels(attrs)
    return layers.conv(
        x, weight, None, stride, _padding(attrs), dilation, x.shape[channels] // weight.shape[2], channels
    )


def _conv_transpose(attrs: Attrs, sizes: Any, weight: Tensor, x: Tensor) -> Tensor:
    padding, window = _padding(attrs), (_spatial(attrs, "strides"), _spatial(attrs, "dilations"))
    before = None if padding == "SAME" else 0 if padding == "VALID" else [pair[0] for pair in padding]
    given, wanted = (_of_image(attrs, shape) for shape in (x.shape, shapes.whole_numbers(sizes)))
    crops = layers.crops_to(given, wanted, weight.shape[:2], *window, before)
    return layers.conv_transpose(x, shapes.swap_axes(weight), None, window[0], crops, window[1], 1, _channels(attrs))


def _pool(kind: str, attrs: Attrs, x: Tensor) -> Tensor:
    return layers.pool(kind, x, _spatial(attrs, "ksize"), _spatial(attrs, "strides"), _padding(attrs), _channels(attrs))


def _bias_add(attrs: Attrs, x: Tensor, bias: Tensor) -> Tensor:
    return layers.with_channels_last(lambda x: x + bias, x, _channels(attrs))


def _reduce(function: Function, attrs: Attrs, x: Tensor, axes: Any) -> Tensor:
    chosen, keepdims = shapes.whole_numbers(axes), bool(attrs.get("keep_dims"))
    if function is ops.mean and elementwise.kind_of(x) != "f":  # TensorFlow truncates that mean
        raise Missing("of integers")
    return function(x, chosen, keepdims=keepdims) if chosen else x


def _strided_slice(attrs: Attrs, x: Tensor, starts: Any, stops: Any, steps: Any) -> Tensor:
    items: list[Any] = []
    masks = [attrs.get(f"{name}_mask") or 0 for name in ("ellipsis", "new_axis", "shrink_axis", "begin", "end")]
    for place, (start, stop, step) in enumerate(zip(*map(shapes.whole_numbers, (starts, stops, steps)), strict=True)):
        dots, new, shrinks, no_start, no_stop = (mask >> place & 1 for mask in masks)
        part = slice(None if no_start else start, None if no_stop else stop, step)
        items.append(... if dots else None if new else start if shrinks else part)
    return shapes.index(x, tuple(items))


def _cast(attrs: Attrs, x: Tensor) -> Tensor:
    dtype = tf.as_dtype(attrs["DstT"])
    if dtype == tf.uint8:
        return elementwise.as_bytes(x)
    return elementwise.cast(x, "f" if dtype.is_floating else "b" if dtype.is_bool else "i")


def _gather_of_variable(attrs: Attrs, table: Tensor, indices: Tensor) -> Tensor:
    no_effect(attrs["dtype"])  # the variable's
    return picking.gather(table, indices)


def _gather(attrs: Attrs, x: Tensor, indices: Tensor, axis: Any) -> Tensor:
    if not (paired := attrs.get("batch_dims")):
        return picking.gather(x, indices, axis)
    if paired != int(axis) % x.ndim or indices.ndim not in (paired, paired + 1):
        raise Missing("with batch_dims other than its axis")
    column = ops.reshape(indices, (*indices.shape, *[1] * (x.ndim - indices.ndim)))
    y = _by_fixed_indices(x, paired, column) if isinstance(column, np.ndarray) else take_along(x, column, axis=paired)
    return y if indices.ndim > paired else shapes.along(y, paired, 0)


def _by_fixed_indices(x: Tensor, axis: int, column: Any) -> Tensor:
    return picking.gather_along(x, axis, np.broadcast_to(column, (*column.shape[: axis + 1], *x.shape[axis + 1 :])))


def _resize(modes: tuple[str, str], attrs: Attrs, x: Tensor, sizes: Any) -> Tensor:
    """`modes` has the mode without half-pixel centres, and the one with them."""
    half_pixel = bool(attrs.get("half_pixel_centers"))
    if not modes[half_pixel]:
        raise Missing("without half_pixel_centers")
    options = {"align_corners": bool(attrs.get("align_corners")), "half_pixel": half_pixel}
    return resizing.resize(x, sizes, (), -1, modes[half_pixel], **options)


def _blocks(function: Function, attrs: Attrs, x: Tensor) -> Tensor:
    return layers.with_channels_last(lambda x: function(x, attrs["block_size"], order="DCR"), x, _channels(attrs))


def _place(function: Function, attrs: Attrs, x: Tensor, axis: Any) -> Tensor:
    no_effect(attrs.get("output_type"))  # a graph has one type of integers
    r: Any = x.tracer
    if (picked := r.maker(x, "where")) is not None:
        _, stand_in, values = r.operands(picked)
        if np.array_equal(getattr(stand_in, "value", stand_in), _FOR_NEGATIVE_ZERO):
            x = values
    return function(x, axis)


def _one_hot(attrs: Attrs, indices: Tensor, depth: Any, on: Any, off: Any) -> Tensor:
    return picking.one_hot(indices, depth, on, off, -1 if attrs.get("axis") is None else attrs["axis"])


def _update_block(x: Tensor, values: Tensor, starts: Any) -> Tensor:
    corner = np.clip(shapes.whole_numbers(starts), 0, np.subtract(x.shape, values.shape)).tolist()
    return assigned(
        x, tuple(slice(start, start + size) for start, size in zip(corner, values.shape, strict=True)), values
    )


def _select_rows(condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """The older `where`, whose condition of one axis picks along the first."""
    lacking = max(getattr(x, "ndim", 0) for x in (a, b)) - 1 if getattr(condition, "ndim", 0) == 1 else 0
    return ops.where(ops.reshape(condition, (-1, *[1] * lacking)) if lacking else condition, a, b)


def _equality(compare: Function, attrs: Attrs, a: Tensor, b: Tensor) -> Tensor:
    no_effect(attrs.get("incompatible_shape_error"))  # shapes that do not broadcast are refused either way
    return compare(a, b)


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
    "ResizeBilinear": functools.partial(_resize, ("bilinear", "bilinear")),
    "ResizeNearestNeighbor": functools.partial(_resize, ("nearest", "nearest-exact")),
    "ResizeBicubic": functools.partial(_resize, ("", "bicubic-keras")),
    "DepthToSpace": functools.partial(_blocks, ops.depth_to_space),
    "SpaceToDepth": functools.partial(_blocks, ops.space_to_depth),
    "ArgMax": functools.partial(_place, picking.argmax),
    "ArgMin": functools.partial(_place, picking.argmin),
    "Any": functools.partial(_reduce, picking.any_of),
    "All": functools.partial(_reduce, picking.all_of),
    "Cumsum": lambda attrs, x, axis: shapes.cumsum(x, axis, attrs.get("exclusive"), attrs.get("reverse")),
    "OneHot": _one_hot,
    "GatherV2": _gather,
    "Cast": _cast,
    "ResourceGather": _gather_of_variable,
    "Equal": functools.partial(_equality, COMMON["equal"]),
    "NotEqual": functools.partial(_equality, COMMON["notequal"]),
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
    "DivNoNan": lambda a, b: ops.where(b == 0, 0.0, a / ops.where(b == 0, 1.0, b)),
    "Rint": ops.round,
    "ClipByValue": ops.clip,
    "SelectV2": ops.where,
    "Select": _select_rows,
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
    "XlaDynamicUpdateSlice": _update_block,
    "EnsureShape": elementwise.identity,
    "CheckNumerics": elementwise.identity,
}
