"""ONNX's layers: convolutions, products, pooling, norms and attention."""

import math
from typing import Any

import numpy as np

from ... import ops
from ...backend_api import Array, Function, Pairs, Shape, Tensor
from ...ops.layers import explicit_padding
from ..native import elementwise, layers, shapes
from ..native.elementwise import kind_of
from ..native.recorder import Missing
from ..symbol import Symbol
from .call import Call


def _window(call: Call, x: Tensor) -> tuple[Shape, Shape]:
    """The strides and the dilations."""
    ones = (1,) * (x.ndim - 2)
    return tuple(call.get("strides", ones)), tuple(call.get("dilations", ones))


def _pads(call: Call, x: Tensor) -> Pairs:
    pads = call.get("pads", [0] * 2 * (x.ndim - 2))
    return tuple(zip(pads[: len(pads) // 2], pads[len(pads) // 2 :], strict=True))


def _padding(call: Call, x: Tensor, spans: Shape, strides: Shape) -> Any:
    """Either "same" or a pair for each axis."""
    mode, pairs = call.require("auto_pad", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"), _pads(call, x)
    if mode == "SAME_LOWER":
        return tuple(pair[::-1] for pair in explicit_padding("same", shapes.lengths(x)[2:], spans, strides))
    return "same" if mode == "SAME_UPPER" else pairs


def _conv(call: Call, x: Tensor, weight: Tensor, bias: Tensor = None) -> Tensor:
    call.ignore("kernel_shape")
    strides, dilations = _window(call, x)
    spans = tuple((size - 1) * gap + 1 for size, gap in zip(weight.shape[2:], dilations, strict=True))
    weight, bias = layers.outputs_last(call.variable("weight", weight)), call.variable("bias", bias)
    return layers.conv(x, weight, bias, strides, _padding(call, x, spans, strides), dilations, call.get("group", 1), 1)


def _conv_transpose(call: Call, x: Tensor, weight: Tensor, bias: Tensor = None) -> Tensor:
    call.ignore("kernel_shape")
    (strides, dilations), groups, size = _window(call, x), call.get("group", 1), weight.shape[2:]
    mode, wanted = call.require("auto_pad", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"), call.get("output_shape")
    crops: Array = np.array(_pads(call, x))
    extra = np.array(call.get("output_padding", [0] * len(size)))
    if wanted is not None or mode.startswith("SAME"):
        wanted = np.multiply(x.shape[2:], strides) if wanted is None else wanted[-len(size) :]
        total = np.sum(layers.crops_to(x.shape[2:], wanted, size, strides, dilations, 0), 1) + extra
        before = np.maximum(total // 2 if mode == "SAME_UPPER" else total - total // 2, 0)
        crops = np.stack([before, total - before], 1)
    crops[:, 1] -= extra
    weight, bias = layers.transposed_weight(call.variable("weight", weight), groups), call.variable("bias", bias)
    return layers.conv_transpose(x, weight, bias, strides, tuple(map(tuple, crops.tolist())), dilations, groups, 1)


def _gemm(call: Call, a: Tensor, b: Tensor, c: Tensor = None) -> Tensor:
    alpha, beta = call.get("alpha", 1.0), call.get("beta", 1.0)
    a, b = (
        shapes.swap_axes(a) if call.get("transA", 0) else a,
        call.variable("weight", b) if isinstance(a, Symbol) else b,
    )
    b = shapes.swap_axes(b) if call.get("transB", 0) else b
    if alpha == beta == 1 and c is not None and c.shape in (b.shape[1:], (1, b.shape[1])) and call.is_stored(c):
        return layers.linear(a, b, call.variable("bias", c, np.ravel))
    y = ops.matmul(a, b) * alpha
    return y if c is None else y + c * beta


def _matmul(call: Call, a: Tensor, b: Tensor) -> Tensor:
    if kind_of(a) != "f":
        raise Missing("of integers")
    return shapes.matmul(a, call.variable("weight", b) if b.ndim <= 2 else b)


def _dense(call: Call, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return layers.linear(x, call.variable("weight", weight), call.variable("bias", bias))


def _einsum(call: Call, *operands: Tensor) -> Tensor:
    return shapes.einsum(call.get("equation"), [call.variable("weight", x) for x in operands])


def _pool(kind: str) -> Function:
    def rule(call: Call, x: Tensor) -> Tensor:
        call.ignore("storage_order")  # which is for the indices
        (strides, dilations), size = _window(call, x), tuple(call.get("kernel_shape"))
        if max(dilations) > 1 or x.ndim > 4:
            raise Missing("with dilations" if max(dilations) > 1 else "in three dimensions")
        padding, is_ceiled = _padding(call, x, size, strides), call.get("ceil_mode", 0)
        counts_padding = kind == "avg" and call.get("count_include_pad", 0)
        if padding == "same" and not counts_padding:
            return layers.pool(kind, x, size, strides, "same", 1)
        pairs = explicit_padding(padding, shapes.lengths(x)[2:], size, strides) if padding == "same" else padding
        if all(before == after for before, after in pairs):
            return layers.torch_pool(kind, x, size, strides, [pair[0] for pair in pairs], is_ceiled, counts_padding)
        if is_ceiled:
            raise Missing("with ceil_mode and uneven pads")
        if kind == "max" or counts_padding:
            return layers.pool(kind, x, size, strides, pairs, 1)
        if pairs == tuple(explicit_padding("same", shapes.lengths(x)[2:], size, strides)):
            return layers.pool(kind, x, size, strides, "same", 1)
        shares = layers.pool(kind, np.ones((1, 1, *x.shape[2:]), np.float32), size, strides, pairs, 1)
        return layers.pool(kind, x, size, strides, pairs, 1) * (1 / shares)

    return rule


def _batch_norm(call: Call, x: Tensor, *state: Tensor) -> Tensor:
    call.require("training_mode", 0)
    roles = "weight", "bias", "running_mean", "running_var"
    variables = [call.variable(role, item) for role, item in zip(roles, state, strict=True)]
    return layers.batch_norm(x, variables, call.get("epsilon", 1e-5), 1 - call.get("momentum", 0.9), 1)


def _group_norm(call: Call, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    call.ignore("stash_type")
    groups = call.get("num_groups", x.shape[1])

    def by_channel(values: Tensor) -> Tensor:  # opset 18 has one for each group
        return values if len(values) == x.shape[1] else ops.take(values, np.arange(x.shape[1]) * groups // x.shape[1])

    state = call.variable("weight", weight, by_channel), call.variable("bias", bias, by_channel)
    return layers.group_norm(x, groups, *state, call.get("epsilon", 1e-5), 1)


def _layer_norm(call: Call, x: Tensor, weight: Tensor, bias: Tensor = None) -> Tensor:
    call.ignore("stash_type")
    axes = range(call.get("axis", -1) % x.ndim, x.ndim)
    weight, bias, eps = call.variable("weight", weight), call.variable("bias", bias), call.get("epsilon", 1e-5)
    if all(item is None or item.shape == x.shape[axes[0] :] for item in (weight, bias)):
        y = layers.layer_norm(x, axes, weight, bias, eps)
    else:
        y = layers.layer_norm(x, axes, None, None, eps) * weight + (0.0 if bias is None else bias)
    if len(call.step.outputs) == 1:
        return y
    mean = ops.mean(x, tuple(axes), keepdims=True)
    return [y, mean, 1.0 / ops.sqrt(ops.mean((x - mean) ** 2, tuple(axes), keepdims=True) + eps)]


def _rms_norm(call: Call, x: Tensor, weight: Tensor) -> Tensor:
    call.ignore("stash_type")
    squares = ops.mean(x * x, tuple(range(call.get("axis", -1) % x.ndim, x.ndim)), keepdims=True)
    return x / ops.sqrt(squares + call.get("epsilon", 1e-5)) * call.variable("weight", weight)


def _lp_norm(call: Call, x: Tensor) -> Tensor:
    length = shapes.norm(x, call.require("p", 2, 1), call.get("axis", -1), True)
    return x / ops.maximum(length, 1e-30)


def _attention(call: Call, q: Tensor, k: Tensor, v: Tensor, mask: Tensor = None, *cache: Tensor) -> Tensor:
    call.ignore("softmax_precision", "qk_matmul_output_mode")  # the second is for a further result
    call.require("softcap", 0.0)
    heads, is_flat = (call.get("q_num_heads"), *[call.get("kv_num_heads")] * 2), q.ndim == 3
    if any(item is not None for item in cache):
        raise Missing("with a cache of keys and values")
    if is_flat:
        q, k, v = (
            shapes.swap_axes(ops.reshape(x, (*x.shape[:2], n, -1)), 1, 2) for x, n in zip((q, k, v), heads, strict=True)
        )
    k, v = (layers.for_each_head(x, q.shape[1]) for x in (k, v))
    if mask is not None and (mask.shape[-1] != k.shape[2] or kind_of(mask) == "i"):
        raise Missing("with a mask of integers, or one that is shorter than the keys")
    if call.get("is_causal", 0):
        seen = np.tri(q.shape[2], k.shape[2], dtype=bool)
        mask = seen if mask is None else mask & seen if kind_of(mask) == "b" else ops.where(seen, mask, -math.inf)
    y = layers.attention(q, k, v, mask, 0.0, False, call.get("scale"))
    y = layers.zeros_where_unseen(y, mask) if mask is not None and kind_of(mask) == "b" else y
    return ops.reshape(shapes.swap_axes(y, 1, 2), (y.shape[0], y.shape[2], -1)) if is_flat else y


RULES: dict[str, Function] = {
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "Gemm": _gemm,
    "MatMul": _matmul,
    "Dense": _dense,  # which `tidying` makes of a MatMul and an Add
    "Einsum": _einsum,
    "MaxPool": _pool("max"),
    "AveragePool": _pool("avg"),
    "GlobalMaxPool": lambda call, x: ops.max(x, tuple(range(2, x.ndim)), keepdims=True),
    "GlobalAveragePool": lambda call, x: ops.mean(x, tuple(range(2, x.ndim)), keepdims=True),
    "PRelu": lambda call, x, slope: elementwise.leaky_relu(x, call.variable("weight", slope)),
    "BatchNormalization": _batch_norm,
    "InstanceNormalization": _group_norm,
    "GroupNormalization": _group_norm,
    "LayerNormalization": _layer_norm,
    "RMSNormalization": _rms_norm,
    "LpNormalization": _lp_norm,
    "Attention": _attention,
}
