"""Translates ATen operations to graph operations. One that has no rule here is decomposed, if torch can do that."""

import functools
from typing import Any

import numpy as np

from multiquant import ops
from multiquant.backend_api import Function, Tensor
from multiquant.frontends.native import elementwise, layers, shapes
from multiquant.frontends.native.elementwise import COMMON
from multiquant.frontends.native.recorder import Missing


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
    x: Tensor, weight: Tensor, bias: Tensor, stride: Any, padding: Any, dilation: Any, transposed: bool, *rest: Any
) -> Tensor:
    output_padding, groups = rest[:2]
    if not transposed:
        return _conv(x, weight, bias, stride, padding, dilation, groups)
    if groups != 1 or max(dilation) > 1:
        raise Missing("that is transposed, with groups or dilation")
    sides = zip(layers.per_axis(padding, x.ndim - 2), layers.per_axis(output_padding, x.ndim - 2), strict=True)
    weight = layers.outputs_last(shapes.swap_axes(weight, 0, 1))
    return layers.conv_transpose(x, weight, bias, stride, tuple((crop, crop - extra) for crop, extra in sides), 1)


def _max_pool(
    x: Tensor, size: Any, stride: Any = (), padding: Any = 0, dilation: Any = 1, ceil: bool = False
) -> Tensor:
    if np.max(dilation) > 1:
        raise Missing("with dilation")
    return layers.torch_pool("max", x, size, stride, padding, ceil)


def _avg_pool(
    x: Tensor, size: Any, stride: Any = (), padding: Any = 0, ceil: bool = False, counts: bool = True
) -> Tensor:
    return layers.torch_pool("avg", x, size, stride, padding, ceil, counts)


def _upsample(x: Tensor, sizes: Any, *factors: Any) -> Tensor:
    return layers.upsample(x, sizes or np.multiply(x.shape[2:], factors[0]), 1)


def _bilinear(x: Tensor, sizes: Any, align_corners: bool, *factors: Any) -> Tensor:
    """One overload has a list of factors, and the other a factor for each axis. Factors win over sizes."""
    factors = tuple(factors[0]) if factors and isinstance(factors[0], (list, tuple)) else factors
    return layers.resize(x, None if any(factors) else sizes, factors, align_corners, True, 1)


def _batch_norm(x: Tensor, *args: Any) -> Tensor:
    *state, live, momentum, eps, _ = args
    return layers.batch_norm(x, state, eps, momentum, 1, held=x.tracer.training and not live)


def _instance_norm(x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, *rest: Any) -> Tensor:
    if mean is not None:
        raise Missing("with running statistics")
    return layers.group_norm(x, x.shape[1], weight, bias, rest[-2], 1)


def _layer_norm(
    x: Tensor, sizes: Any, weight: Tensor = None, bias: Tensor = None, eps: float = 1e-5, *_: Any
) -> Tensor:
    return layers.layer_norm(x, range(-len(sizes), 0), weight, bias, eps)


def _group_norm(
    x: Tensor, groups: int, weight: Tensor = None, bias: Tensor = None, eps: float = 1e-5, *_: Any
) -> Tensor:
    return layers.group_norm(x, groups, weight, bias, eps, 1)


def _rms_norm(x: Tensor, sizes: Any, weight: Tensor = None, eps: float | None = None) -> Tensor:
    y = x / ops.sqrt(ops.mean(x * x, tuple(range(-len(sizes), 0)), keepdims=True) + (2**-23 if eps is None else eps))
    return y if weight is None else y * weight


def _norm(x: Tensor, order: float | None = 2, axes: Any = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    if order not in (None, 1, 2):
        raise Missing(f"of order {order}")
    total = shapes.reduction(ops.sum)(ops.abs(x) if order == 1 else x * x, axes, keepdim)
    return total if order == 1 else ops.sqrt(total)


def _variance(
    x: Tensor, axes: Any = None, unbiased: bool = True, keepdim: bool = False, correction: Any = None
) -> Tensor:
    if isinstance(axes, bool):
        axes, unbiased = None, axes
    return shapes.variance(x, axes, unbiased if correction is None else correction, keepdim)


def _extreme(reduce: Function, pairwise: Function, x: Tensor, other: Any = None, keepdim: bool = False) -> Any:
    if isinstance(other, int):
        return reduce(x, other, keepdims=keepdim), None
    return reduce(x) if other is None else pairwise(x, other)


def _attention(
    query: Tensor, keys: Tensor, values: Tensor, mask: Tensor = None, p: float = 0, causal: bool = False, **options: Any
) -> Tensor:
    if keys.shape[:-2] != query.shape[:-2] and options.get("enable_gqa"):
        raise Missing("with grouped queries")
    y = layers.attention(query, keys, values, mask, p, causal, options.get("scale"))
    is_known = isinstance(mask, np.ndarray)
    if mask is None or (mask if is_known else mask.value).dtype != np.bool_ or mask.ndim < 2 or mask.shape[-2] == 1:
        return y
    # torch gives zeros for a query whose keys are all masked, which can happen for padding.
    sees = ops.max(mask, -1, keepdims=True) > 0
    return y if is_known and sees.all() else ops.where(sees, y, 0.0)


def _lstm(x: Tensor, state: Any, flat: Any, has_biases: bool, count: int, p: float, training: bool, *rest: Any) -> Any:
    directions, each = 1 + rest[0], 4 if has_biases else 2
    if len(flat) != count * directions * each:
        raise Missing("with projections")
    weights = [flat[start : start + each] for start in range(0, len(flat), each)]
    return layers.stacked_lstm(x, state, weights, directions, p if training else 0, batch_first=rest[1])


def _index(x: Tensor, indices: Any) -> Tensor:
    chosen = [axis for axis, item in enumerate(indices) if item is not None]
    if len(chosen) == x.ndim > 1:
        return _whole_grid(x, indices)
    if len(chosen) > 1 or getattr(indices[chosen[0]], "dtype", None) == np.bool_:
        raise Missing("by a mask, or along several axes")
    return layers.gather(x, indices[chosen[0]], chosen[0])


def _whole_grid(x: Tensor, indices: Any) -> Tensor:
    """Indices that list every value in order only change the shape, as in Hugging Face's attention masks."""
    if all(isinstance(item, np.ndarray) and item.dtype.kind == "i" for item in indices):
        places = np.ravel_multi_index(indices, x.shape, mode="wrap")
        if np.array_equal(places.ravel(), np.arange(x.value.size)):
            return ops.reshape(x, places.shape)
    raise Missing("along several axes")


def _divide(a: Tensor, b: Tensor, rounding_mode: str | None = None) -> Tensor:
    if rounding_mode is not None:
        raise Missing("with rounding")
    return a / b


def _flatten(x: Tensor, start: int = 0, end: int = -1) -> Tensor:
    return ops.reshape(x, (*x.shape[: start % x.ndim], -1, *x.shape[end % x.ndim + 1 :]))


def _pixel_shuffle(x: Tensor, factor: int) -> Tensor:
    def shuffled(x: Tensor) -> Tensor:
        batch, height, width, _ = x.shape
        blocks = ops.transpose(ops.reshape(x, (batch * height, width, -1, factor, factor)), (0, 3, 1, 4, 2))
        return ops.reshape(blocks, (batch, height * factor, width * factor, -1))

    return layers.with_channels_last(shuffled, x, 1)


def _each(names: str, rule: Function) -> dict[str, Function]:
    return dict.fromkeys(map(elementwise.key, names.split()), rule)


RULES: dict[str, Function] = {
    **{name: rule for name, rule in COMMON.items() if name != "equal"},
    **_each("conv1d conv2d", _conv),
    **_each("convolution", _convolution),
    **_each("linear", lambda x, weight, bias=None: layers.linear(x, ops.transpose(weight), bias)),
    **_each("addmm", lambda bias, x, weight: layers.linear(x, weight, bias)),
    **_each("baddbmm", lambda bias, a, b, beta=1, alpha=1: bias * beta + ops.matmul(a, b) * alpha),
    **_each("matmul mm bmm", ops.matmul),
    **_each("einsum", lambda equation, operands, path=None: shapes.einsum(equation, operands)),
    **_each("embedding", lambda table, indices, *options: layers.gather(table, indices)),
    **_each("scaled_dot_product_attention", _attention),
    **_each("lstm", _lstm),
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
    **_each("upsample_nearest1d upsample_nearest2d upsample_nearest_exact2d", _upsample),
    **_each("upsample_bilinear2d", _bilinear),
    **_each("gelu", lambda x, approximate="none": elementwise.gelu(x, approximate == "tanh")),
    **_each("hardtanh", lambda x, low=-1.0, high=1.0: ops.clip(x, low, high)),
    **_each("clamp clip clamp_min", ops.clip),
    **_each("clamp_max", lambda x, high: ops.clip(x, None, high)),
    **_each("softplus", lambda x, beta=1, threshold=20: elementwise.softplus(x * beta) / beta),
    **_each("glu", lambda x, axis=-1: (halves := shapes.chunk(x, 2, axis))[0] * ops.sigmoid(halves[1])),
    **_each("softmax", lambda x, axis, dtype=None: ops.softmax(x, axis)),
    **_each("log_softmax", lambda x, axis, dtype=None: ops.log_softmax(x, axis)),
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
    **_each("full_like", lambda x, value, **options: ops.zeros_like(x) + value),
    **_each("sum", shapes.reduction(ops.sum)),
    **_each("mean", shapes.reduction(ops.mean)),
    **_each("amax", shapes.reduction(ops.max)),
    **_each("amin", shapes.reduction(ops.min)),
    **_each("max", functools.partial(_extreme, ops.max, ops.maximum)),
    **_each("min", functools.partial(_extreme, ops.min, ops.minimum)),
    **_each("var", _variance),
    **_each("std", lambda *args, **options: ops.sqrt(_variance(*args, **options))),
    **_each("linalg_vector_norm norm", _norm),
    **_each("weight_norm", lambda v, g, axis=0: v * (g / _norm(v, 2, np.delete(range(v.ndim), axis), True))),
    **_each("view reshape unsafe_view", shapes.reshape),
    **_each("flatten", _flatten),
    **_each("permute", shapes.transpose),
    **_each("transpose", shapes.swap_axes),
    **_each("t", ops.transpose),
    **_each("unsqueeze", shapes.expand_dims),
    **_each("squeeze", shapes.squeeze),
    **_each("expand", lambda x, shape, implicit=False: shapes.broadcast(x, shape)),
    **_each("repeat", shapes.tile),
    **_each("select", shapes.along),
    **_each("slice", lambda x, axis=0, start=None, stop=None, step=1: shapes.along(x, axis, slice(start, stop, step))),
    **_each("index", _index),
    **_each("index_select", lambda x, axis, indices: layers.gather(x, indices, axis)),
    **_each("split split_with_sizes unsafe_split", shapes.split),
    **_each("chunk unsafe_chunk", shapes.chunk),
    **_each("unbind", shapes.unstack),
    **_each("cat", shapes.concat),
    **_each("stack", shapes.stack),
    **_each("pixel_shuffle", _pixel_shuffle),
    **_each("flip", shapes.flip),
    **_each("roll", shapes.roll),
    **_each("pad", shapes.pad_last_first),
    **_each("constant_pad_nd", lambda x, widths, value=0: shapes.pad_last_first(x, widths, value=value)),
    **_each("clone contiguous alias", elementwise.identity),
    **_each("detach", ops.stop_gradient),
}
