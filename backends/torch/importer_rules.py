"""Translates ATen operations to graph operations. One that has no rule here is decomposed, if torch can do that."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from multiquant import ops
from multiquant.backend_api import Function, Tensor
from multiquant.frontends.native import elementwise, layers, picking, recurrent, resizing, shapes
from multiquant.frontends.native.arguments import no_effect, require
from multiquant.frontends.native.assignment import assigned, overwritten
from multiquant.frontends.native.elementwise import COMMON
from multiquant.frontends.native.recorder import Missing


def rule_for(name: str, args: Sequence[Any]) -> Function | None:
    """The rule for an operation on these tensors and numbers, or None."""
    key = elementwise.key(name)
    dtypes = {getattr(x, "dtype", type(x)) for x in args} if key in _ON_INTEGERS else set()
    if dtypes <= {torch.bool, bool}:
        return RULES.get(key)
    return None if key == "bitwisenot" and torch.uint8 in dtypes else _ON_INTEGERS[key]  # graphs have no uint8


def _kind(dtype: Any) -> str | None:
    """The NumPy kind of a `dtype` argument. In its place, some operations have a flag to compute in float32."""
    if not isinstance(dtype, torch.dtype):
        return None
    if dtype.is_complex:
        raise Missing(f"with dtype={dtype}")
    return "f" if dtype.is_floating_point else "b" if dtype == torch.bool else "i"


def _conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    return layers.conv(x, layers.outputs_last(weight), bias, stride, padding, dilation, groups, 1)


def _convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    stride: Any,
    padding: Any,
    dilation: Any,
    transposed: bool,
    output_padding: Any,
    groups: int,
    benchmark: bool = False,
    deterministic: bool = False,
    cudnn: bool = True,
    tf32: bool = True,
) -> Tensor:
    no_effect(benchmark, deterministic, cudnn, tf32)
    if not transposed:
        return _conv(x, weight, bias, stride, padding, dilation, groups)
    sides = zip(layers.per_axis(padding, x.ndim - 2), layers.per_axis(output_padding, x.ndim - 2), strict=True)
    crops = tuple((crop, crop - extra) for crop, extra in sides)
    return layers.conv_transpose(x, layers.transposed_weight(weight, groups), bias, stride, crops, dilation, groups, 1)


def _max_pool(
    x: Tensor, size: Any, stride: Any = (), padding: Any = 0, dilation: Any = 1, ceil: bool = False
) -> Tensor:
    if np.max(dilation) > 1:
        raise Missing("with dilation")
    return layers.torch_pool("max", x, size, stride, padding, ceil)


def _avg_pool(
    x: Tensor,
    size: Any,
    stride: Any = (),
    padding: Any = 0,
    ceil: bool = False,
    counts: bool = True,
    divisor: Any = None,
) -> Tensor:
    require("divisor_override", divisor, None)
    return layers.torch_pool("avg", x, size, stride, padding, ceil, counts)


def _factors(first: Any, second: float | None) -> list[float]:
    """One overload has a list of factors, and the other a factor for each axis."""
    return list(first) if isinstance(first, (list, tuple)) else [x for x in (first, second) if x is not None]


def _nearest(mode: str, x: Tensor, sizes: Any, first: Any = None, second: float | None = None) -> Tensor:
    factors = _factors(first, second)
    if not factors or not np.mod(factors, 1).any():
        return resizing.resize(x, None if factors else sizes, factors, 1, mode)
    sizes = sizes or resizing.scaled_sizes(x, factors)
    # The pixels that torch picks by such a factor depend on the kernel that it chooses, so let it show them.
    places = torch.arange(np.prod(x.shape[2:]), dtype=torch.float32).reshape(1, 1, *x.shape[2:])
    picked = torch.nn.functional.interpolate(places, scale_factor=factors, mode=mode)
    if not torch.equal(picked, torch.nn.functional.interpolate(places, list(sizes), mode=mode)):
        raise Missing(f"by the factors {factors}, which give no whole size (pass size= instead)")
    return resizing.resize(x, sizes, (), 1, mode)


def _smooth(mode: str, x: Tensor, sizes: Any, corners: bool, first: Any = None, second: float | None = None) -> Tensor:
    factors = _factors(first, second)
    if corners and factors:  # the factors then do not place the pixels
        sizes, factors = sizes or resizing.scaled_sizes(x, factors), []
    return resizing.resize(x, None if factors else sizes, factors, 1, mode, align_corners=corners)


def _batch_norm(
    x: Tensor, weight: Tensor, bias: Tensor, mean: Any, var: Any, live: bool, momentum: float, eps: float, cudnn: bool
) -> Tensor:
    no_effect(cudnn)
    return layers.batch_norm(x, (weight, bias, mean, var), eps, momentum, 1, held=x.tracer.training and not live)


def _instance_norm(
    x: Tensor, weight: Tensor, bias: Tensor, mean: Any, var: Any, live: bool, momentum: float, eps: float, cudnn: bool
) -> Tensor:
    if mean is not None or var is not None or not live:
        raise Missing("with running statistics")
    no_effect(momentum, cudnn)
    return layers.group_norm(x, x.shape[1], weight, bias, eps, 1)


def _layer_norm(
    x: Tensor, sizes: Any, weight: Tensor = None, bias: Tensor = None, eps: float = 1e-5, cudnn: bool = True
) -> Tensor:
    no_effect(cudnn)
    return layers.layer_norm(x, range(-len(sizes), 0), weight, bias, eps)


def _group_norm(
    x: Tensor, groups: int, weight: Tensor = None, bias: Tensor = None, eps: float = 1e-5, cudnn: bool = True
) -> Tensor:
    no_effect(cudnn)
    return layers.group_norm(x, groups, weight, bias, eps, 1)


def _rms_norm(x: Tensor, sizes: Any, weight: Tensor = None, eps: float | None = None) -> Tensor:
    y = x / ops.sqrt(ops.mean(x * x, tuple(range(-len(sizes), 0)), keepdims=True) + (2**-23 if eps is None else eps))
    return y if weight is None else y * weight


def _norm(x: Tensor, order: float | None = 2, axes: Any = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    return shapes.norm(x, order, axes, keepdim, _kind(dtype))


def _weight_norm(v: Tensor, g: Tensor, axis: int = 0) -> Tensor:
    """An axis of -1 stands for the norm of the whole tensor."""
    return v * (g / _norm(v, 2, None if axis == -1 else np.delete(range(v.ndim), axis), True))


def _reduction(function: Function) -> Function:
    reduce = shapes.reduction(function)
    return lambda x, axes=None, keepdim=False, *, dtype=None: reduce(x, axes, keepdim, _kind(dtype))


def _softmax(function: Function, x: Tensor, axis: int, dtype: Any = None) -> Tensor:
    require("a dtype of the kind", _kind(dtype), None, "f")
    return function(x, axis)


def _filled_like(
    x: Tensor,
    value: Any,
    *,
    dtype: Any = None,
    layout: Any = None,
    device: Any = None,
    pin_memory: Any = None,
    memory_format: Any = None,
) -> Tensor:
    no_effect(layout, device, pin_memory, memory_format)
    return elementwise.filled_like(x, value, _kind(dtype))


def _embedding(table: Tensor, indices: Tensor, padding: int = -1, by_count: bool = False, sparse: bool = False) -> Any:
    no_effect(padding, by_count, sparse)  # on the result; the importer warns that the gradient changes
    return picking.gather(table, indices)


def _einsum(equation: str, operands: Sequence[Tensor], *, path: Any = None) -> Tensor:
    no_effect(path)
    return shapes.einsum(equation, operands)


def _expand(x: Tensor, shape: Any, *, implicit: bool = False) -> Tensor:
    no_effect(implicit)
    return shapes.broadcast(x, shape)


def _copy(x: Tensor, *, memory_format: Any = None) -> Tensor:
    no_effect(memory_format)
    return x


def _bitwise(logical: Function, a: Tensor, b: Tensor) -> Tensor:
    if not (elementwise.is_flags(a) and elementwise.is_flags(b)):
        raise Missing("of integers (for masks, call .bool() first)")
    return logical(a, b)


def _variance(
    x: Tensor, axes: Any = None, unbiased: bool = True, keepdim: bool = False, correction: Any = None
) -> Tensor:
    if isinstance(axes, bool):
        axes, unbiased = None, axes
    return shapes.variance(x, axes, unbiased if correction is None else correction, keepdim)


def _extreme(reduce: Function, pairwise: Function, x: Tensor, other: Any = None, keepdim: bool = False) -> Any:
    if isinstance(other, int):
        place = picking.argmax if reduce is ops.max else picking.argmin
        return reduce(x, other, keepdims=keepdim), place(x, other, keepdim)
    return reduce(x) if other is None else pairwise(x, other)


def _attention(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor = None,
    p: float = 0,
    causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if enable_gqa:
        keys, values = (layers.for_each_head(x, query.shape[-3]) for x in (keys, values))
    if causal and mask is not None:
        is_open = isinstance(mask, np.ndarray) and (mask if mask.dtype == bool else mask == 0)
        if not np.all(is_open | ~np.tri(query.shape[-2], keys.shape[-2], dtype=bool)):
            raise Missing("with is_causal and an attn_mask that hides more")
        mask = None
    y = layers.attention(query, keys, values, mask, p, causal, scale)
    return y if mask is None or elementwise.kind_of(mask) == "f" else layers.zeros_where_unseen(y, mask)


def _recurrent(
    x: Tensor,
    state: Any,
    flat: Any,
    has_biases: bool,
    count: int,
    p: float,
    training: bool,
    bidirectional: bool,
    batch_first: bool,
) -> Any:
    if not isinstance(flat, (list, tuple)) or isinstance(has_biases, (list, tuple)):
        raise Missing("on a packed sequence")
    state = state if isinstance(state, (list, tuple)) else [state]
    directions, each = 1 + bidirectional, 4 if has_biases else 2
    if len(flat) != count * directions * each:
        raise Missing("with projections")
    weights = [flat[start : start + each] for start in range(0, len(flat), each)]
    return recurrent.stacked(x, state, weights, directions, p if training else 0, batch_first)


def _index(x: Tensor, indices: Any) -> Tensor:
    chosen = [axis for axis, item in enumerate(indices) if item is not None]
    if len(chosen) == x.ndim > 1 and all(isinstance(item, np.ndarray) for item in indices):
        return _whole_grid(x, indices)
    return picking.indexed(x, tuple(slice(None) if item is None else item for item in indices))


def _whole_grid(x: Tensor, indices: Any) -> Tensor:
    """Indices that list every value in order only change the shape, as in Hugging Face's attention masks."""
    if all(item.dtype.kind == "i" for item in indices):
        places = np.ravel_multi_index(indices, x.shape, mode="wrap")
        if np.array_equal(places.ravel(), np.arange(x.value.size)):
            return ops.reshape(x, places.shape)
    raise Missing("along several axes")


def _divide(a: Tensor, b: Tensor, rounding_mode: str | None = None) -> Tensor:
    require("rounding_mode", rounding_mode, None)
    return a / b


def _flatten(x: Tensor, start: int = 0, end: int = -1) -> Tensor:
    return ops.reshape(x, (*x.shape[: start % x.ndim], -1, *x.shape[end % x.ndim + 1 :]))


def _on_channels(function: Function) -> Function:
    return lambda x, size: layers.with_channels_last(lambda x: function(x, size), x, 1)


def _gather(x: Tensor, axis: int, indices: Tensor, *, sparse_grad: bool = False) -> Tensor:
    no_effect(sparse_grad)
    return picking.gather_along(x, axis, indices)


def _cumsum(x: Tensor, axis: int, *, dtype: Any = None) -> Tensor:
    return ops.cumsum(elementwise.cast(x, _kind(dtype) or elementwise.kind_of(x)), axis)


def _copy_into(x: Tensor, value: Any, non_blocking: bool = False) -> Tensor:
    no_effect(non_blocking)
    return overwritten(x, value)


def _index_put(x: Tensor, indices: Any, value: Any, accumulate: bool = False) -> Tensor:
    require("accumulate", accumulate, False)
    return assigned(x, tuple(slice(None) if item is None else item for item in indices), value)


def _rrelu(x: Tensor, low: float = 1 / 8, high: float = 1 / 3, training: bool = False, generator: Any = None) -> Tensor:
    require("training", training, False)
    no_effect(generator)
    return elementwise.leaky_relu(x, (low + high) / 2)


def _each(names: str, rule: Function) -> dict[str, Function]:
    return dict.fromkeys(map(elementwise.key, names.split()), rule)


_ON_INTEGERS: dict[str, Function] = {
    **_each("bitwise_and", functools.partial(_bitwise, COMMON["logicaland"])),
    **_each("bitwise_or", functools.partial(_bitwise, COMMON["logicalor"])),
    **_each("bitwise_not", lambda x: -elementwise.cast(x, "i") - 1),
}
RULES: dict[str, Function] = {
    **{name: rule for name, rule in COMMON.items() if name != "equal"},
    **_each("conv1d conv2d", _conv),
    **_each("convolution", _convolution),
    **_each("linear", lambda x, weight, bias=None: layers.linear(x, ops.transpose(weight), bias)),
    **_each("addmm", lambda bias, x, weight: layers.linear(x, weight, bias)),
    **_each("baddbmm", lambda bias, a, b, beta=1, alpha=1: bias * beta + ops.matmul(a, b) * alpha),
    **_each("matmul mm bmm mv dot vdot", ops.matmul),
    **_each("einsum", _einsum),
    **_each("embedding", _embedding),
    **_each("scaled_dot_product_attention", _attention),
    **_each("lstm gru", _recurrent),
    **_each("batch_norm", _batch_norm),
    **_each("layer_norm", _layer_norm),
    **_each("group_norm", _group_norm),
    **_each("instance_norm", _instance_norm),
    **_each("rms_norm", _rms_norm),
    **_each("dropout feature_dropout", lambda x, p, training: elementwise.dropout(x, p if training else 0)),
    **_each("max_pool1d max_pool2d", _max_pool),
    **_each("avg_pool1d avg_pool2d", _avg_pool),
    **_each("adaptive_avg_pool1d adaptive_avg_pool2d", functools.partial(layers.adaptive_pool, "avg")),
    **_each("adaptive_max_pool1d adaptive_max_pool2d", lambda x, size: (layers.adaptive_pool("max", x, size), None)),
    **_each("upsample_nearest1d upsample_nearest2d", functools.partial(_nearest, "nearest")),
    **_each("upsample_nearest_exact1d upsample_nearest_exact2d", functools.partial(_nearest, "nearest-exact")),
    **_each("upsample_linear1d upsample_bilinear2d", functools.partial(_smooth, "bilinear")),
    **_each("upsample_bicubic2d", functools.partial(_smooth, "bicubic")),
    **_each("rrelu", _rrelu),
    **_each("gelu", lambda x, approximate="none": elementwise.gelu(x, approximate == "tanh")),
    **_each("hardtanh", lambda x, low=-1.0, high=1.0: ops.clip(x, low, high)),
    **_each("clamp clip clamp_min", ops.clip),
    **_each("clamp_max", lambda x, high: ops.clip(x, None, high)),
    **_each("glu", lambda x, axis=-1: (halves := shapes.chunk(x, 2, axis))[0] * ops.sigmoid(halves[1])),
    **_each("softmax", functools.partial(_softmax, ops.softmax)),
    **_each("log_softmax", functools.partial(_softmax, ops.log_softmax)),
    **_each("div true_divide", _divide),
    **_each("rsub", lambda a, b, alpha=1: b - a * alpha),
    **_each("where", ops.where),
    **_each("gt", COMMON["greater"]),
    **_each("ge", COMMON["greaterequal"]),
    **_each("lt", COMMON["less"]),
    **_each("le", COMMON["lessequal"]),
    **_each("eq", COMMON["equal"]),
    **_each("ne", COMMON["notequal"]),
    **_each("bitwise_and", COMMON["logicaland"]),
    **_each("bitwise_or", COMMON["logicalor"]),
    **_each("bitwise_not", COMMON["logicalnot"]),
    **_each("full_like", _filled_like),
    **_each("zeros_like", functools.partial(_filled_like, value=0)),
    **_each("ones_like", functools.partial(_filled_like, value=1)),
    **_each("sum", _reduction(ops.sum)),
    **_each("mean", _reduction(ops.mean)),
    **_each("amax", shapes.reduction(ops.max)),
    **_each("amin", shapes.reduction(ops.min)),
    **_each("max", functools.partial(_extreme, ops.max, ops.maximum)),
    **_each("min", functools.partial(_extreme, ops.min, ops.minimum)),
    **_each("var", _variance),
    **_each("std", lambda *args, **options: ops.sqrt(_variance(*args, **options))),
    **_each("linalg_vector_norm norm", _norm),
    **_each("weight_norm", _weight_norm),
    **_each("view reshape unsafe_view", shapes.reshape),
    **_each("flatten", _flatten),
    **_each("permute", shapes.transpose),
    **_each("transpose", shapes.swap_axes),
    **_each("t", ops.transpose),
    **_each("unsqueeze", shapes.expand_dims),
    **_each("squeeze", shapes.squeeze),
    **_each("expand", _expand),
    **_each("repeat", shapes.tile),
    **_each("select", shapes.along),
    **_each("slice", lambda x, axis=0, start=None, stop=None, step=1: shapes.along(x, axis, slice(start, stop, step))),
    **_each("index", _index),
    **_each("index_select", lambda x, axis, indices: picking.gather(x, indices, axis)),
    **_each("split split_with_sizes unsafe_split", shapes.split),
    **_each("chunk unsafe_chunk", shapes.chunk),
    **_each("unbind", shapes.unstack),
    **_each("cat", shapes.concat),
    **_each("stack", shapes.stack),
    **_each("pixel_shuffle", _on_channels(ops.depth_to_space)),
    **_each("pixel_unshuffle", _on_channels(ops.space_to_depth)),
    **_each("channel_shuffle native_channel_shuffle", _on_channels(ops.channel_shuffle)),
    **_each("gather", _gather),
    **_each("argmax", picking.argmax),
    **_each("argmin", picking.argmin),
    **_each("any", picking.any_of),
    **_each("all", picking.all_of),
    **_each("cumsum", _cumsum),
    **_each("copy fill", _copy_into),
    **_each("zero", lambda x: overwritten(x, 0)),
    **_each("index_put", _index_put),
    **_each("flip", shapes.flip),
    **_each("roll", shapes.roll),
    **_each("pad", shapes.pad_last_first),
    **_each("constant_pad_nd", lambda x, widths, value=0: shapes.pad_last_first(x, widths, value=value)),
    **_each("clone contiguous alias", _copy),
    **_each("detach", ops.stop_gradient),
}
