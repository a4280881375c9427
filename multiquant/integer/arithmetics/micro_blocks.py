"""Attention, products of matrices and norms over rows, as TFLite Micro's 16-bit operators."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...backend_api import Array
from ...ir.resolved import ResolvedNode, refuse
from ...quant.codes import Weights
from ...quant.spec import Spec, scheme_of
from ..builder import Lowering, scale_of, unscaled
from ..ops.masks import mask_of
from ..ops.norms import gain_and_offset
from ..ops.products import factors
from ..program import Value
from .micro_masks import add_masked, lower_masked, scores_with_room
from .tflite_builder import TfliteBuilder
from .tflite_limits import check_sum, has_fixed_grid, is_wide

_TOP, _WEIGHT_TOP, _MOST_RATIO = 2**15 - 1, 127, 127.0
# The sums of squares at which the lines of a reciprocal root meet, in codes. The first root only has to come near.
_COARSE_KNOTS = np.array([0, *(2**power for power in range(15)), _TOP])
_FINE_KNOTS = np.rint([*np.geomspace(48, 9000, 22, endpoint=False), *np.geomspace(9000, _TOP, 17)])


def _wide(name: str, shape: tuple[int | None, ...], reach: float, low: int = -_TOP - 1) -> Value:
    return Value(name, shape, "int16", float(np.float32(reach / _TOP)), 0, low, _TOP)


def _reach(x: Value) -> float:
    return x._max_offset * scale_of(x)


def _products(
    builder: TfliteBuilder, name: str, op: str, inputs: Sequence[Value], result: Value, attrs: dict[str, Any]
) -> Value:
    """BATCH_MATMUL, always at 16 bits, where its sums have 64."""
    inputs = [builder.widened(f"{name}:wide{index}", x) for index, x in enumerate(inputs)]

    def emit(name: str, inputs: Sequence[Value], result: Value) -> Value:
        if scale_of(inputs[0]) * scale_of(inputs[-1]) / scale_of(result) >= _MOST_RATIO:
            builder.refuse_dead()
        rounding, arrays = builder.layer_rounding(
            inputs[0], np.array([scale_of(inputs[-1])], np.float32), result, is_dense=True
        )
        arrays = {key: item.reshape(()) for key, item in arrays.items()}
        return builder.add(name, op, inputs, result, attrs | {"rounding": rounding}, arrays)

    return builder.at_one_width(name, inputs, result, emit)


def _lower_matmul(builder: TfliteBuilder, node: ResolvedNode) -> None:
    result, inputs = builder.result(node), factors(builder, node, node.operands)
    if min(len(x.shape) for x in inputs) < 2:
        refuse("is a product with a vector, which the runtime lacks. Give both factors at least two axes")
    _products(builder, node.name, "matmul", inputs, result, {})


def _softmax(builder: TfliteBuilder, axis: int, name: str, x: Value, result: Value) -> Value:
    return builder.at_one_width(name, [x], result, functools.partial(builder.softmax, axis=axis))


def _lower_masked_softmax(builder: TfliteBuilder, node: ResolvedNode) -> None:
    if not has_fixed_grid(result := builder.result(node), "sigmoid"):
        fix = builder.override_hint(node.name, "activations", "uint8/fixed(0,0.99609375)")
        refuse(f"is a softmax whose scale is not 1/256, or 1/32768 at 16 bits. Use {fix}")
    lower_masked(builder, node, functools.partial(_softmax, builder, node.attrs["axis"]), leaks=is_wide(result))


def _lower_attention(builder: TfliteBuilder, node: ResolvedNode) -> None:
    (*operands, mask, bias, _), result, name, attrs = node.operands, builder.result(node), node.name, node.attrs
    q, k, v, *biases = factors(builder, node, (*operands, *[bias] * (bias is not None)))
    scaled = _wide(f"{name}:queries", q.shape, max(_reach(q) * abs(attrs["scale"]), 2.0**-60))
    q = builder.affine(scaled.name, [q], [attrs["scale"]], 0.0, scaled)
    # The grid holds the largest score that any codes can give, so it needs no calibration.
    reach = (q.shape[-1] or 1) * _reach(q) * _reach(k) + sum(map(_reach, biases))
    unseen = "even" if mask is None else attrs["unseen"]
    scores = scores_with_room(f"{name}:scores", (*result.shape[:-1], k.shape[-2]), reach, unseen)
    scores = _products(builder, scores.name, "matmul", [q, k], scores, {"is_swapped": True})
    for x in biases:
        builder.shaped_like[f"{name}:biased"] = scores.name
        scores = builder.affine(
            f"{name}:biased", [scores, x], [1, 1], 0.0, dataclasses.replace(scores, name=f"{name}:biased")
        )
    seen = None if mask is None else mask_of(builder, f"{name}:mask", mask)
    if attrs["causal"]:
        earlier = builder.add(
            f"{name}:causal", "causal", [q, k], unscaled(f"{name}:causal", scores.shape[-2:], "bool"), {}
        )
        both = unscaled(f"{name}:seen", scores.shape, "bool")
        seen = earlier if seen is None else builder.add(both.name, "logical_and", [seen, earlier], both, {})
    weights = Value(f"{name}:weights", scores.shape, "int16", 2.0**-15, 0, 0, _TOP)
    builder.shaped_like[weights.name] = scores.name
    softmax = functools.partial(_softmax, builder, len(scores.shape) - 1)
    if seen is None:
        softmax(weights.name, scores, weights)
    else:  # a causal mask alone leaves each row a key
        add_masked(builder, weights.name, scores, seen, weights, "zeros" if mask is None else unseen, softmax, True)
    _products(builder, name, "matmul", [weights, v], result, {})


def _dense(
    builder: TfliteBuilder, name: str, x: Value, codes: Array, scale: Array, bias: Array, result: Value
) -> Value:
    scheme, zeros = scheme_of(Spec.parse("int8/channel"), "weights"), np.zeros(len(bias), np.int32)
    weights = Weights(name, scheme, codes.astype(np.int8), np.asarray(scale, np.float32), zeros, None)
    return builder.layer(name, "linear", {}, x, weights, bias, result)


def _reciprocal_root(builder: TfliteBuilder, name: str, x: Value, knots: Array, offset: float) -> Value:
    """1 / sqrt(x + offset). The runtime has no 16-bit root, so two dense layers join the knots by lines."""
    heights = 1 / np.sqrt(knots * scale_of(x) + offset)
    slopes = -np.diff(heights) / np.diff(knots)
    bends = np.maximum(-np.diff([*slopes, 0.0]), 2.0**-40 * heights[0])  # each is the slope of one ReLU
    result = _wide(name, x.shape, 1.001 * (heights[0] + slopes[0] * knots[0]), low=0)
    parts = dataclasses.replace(result, name=f"{name}:parts", shape=(*x.shape[:-1], len(bends)))
    falling, unit = np.full((1, len(bends)), -_WEIGHT_TOP), scale_of(result) / _WEIGHT_TOP
    _dense(builder, parts.name, x, falling, bends / scale_of(x) / _WEIGHT_TOP, knots[1:] * _WEIGHT_TOP, parts)
    return _dense(builder, name, parts, -falling.T, np.array([1 / _WEIGHT_TOP]), np.rint(heights[-1:] / unit), result)


def _lower_norm(builder: TfliteBuilder, node: ResolvedNode) -> None:
    """Rows are scaled to a length of 1 in two rounds, since a sum of squares in 16 bits spans too few sizes for one."""
    (gain, offset), result, name = gain_and_offset(node), builder.result(node), node.name
    x = builder.widened(f"{name}:wide", builder.source(node.operands[0]))
    count, rows = len(gain), (*x.shape[:-1], 1)
    reach, eps = _reach(x), count * node.attrs["eps"]

    def of_rows(label: str, reach: float) -> Value:
        builder.shaped_like[f"{name}:{label}"] = f"{name}:rows"
        return _wide(f"{name}:{label}", rows, reach)

    if node.op == "layer_norm":
        check_sum(count, x)
        mean, along = of_rows("mean", _TOP * scale_of(x)), {"axis": (len(rows) - 1,), "keepdims": True}
        attrs, arrays = builder.reduction(dataclasses.replace(node, op="mean", attrs=along), x, mean)
        builder.add(mean.name, "mean", [x], mean, along | attrs, arrays)
        x = builder.sum_of_two(f"{name}:centred", [x, mean], _wide(f"{name}:centred", x.shape, 2 * reach), -1)
    squares = of_rows("squares", 1.02 * count * reach**2)
    _products(builder, squares.name, "squares", [x], squares, {})
    root = _reciprocal_root(builder, f"{name}:root", squares, _COARSE_KNOTS, eps + scale_of(squares))
    x = builder.product(f"{name}:near", [x, root], _wide(f"{name}:near", x.shape, 1.1))
    squares = of_rows("rest", 1.21)
    _products(builder, squares.name, "squares", [x], squares, {})
    if eps * _reach(root) ** 2 > scale_of(squares) / 2:
        shrunk = builder.product(f"{name}:shrunk", [root, root], of_rows("shrunk", _reach(root) ** 2))
        share = builder.affine(f"{name}:eps", [shrunk], [eps], 0.0, of_rows("eps", 1.21))
        squares = builder.sum_of_two(f"{name}:total", [squares, share], of_rows("total", 1.21), 1)
    root = _reciprocal_root(builder, f"{name}:fine_root", squares, _FINE_KNOTS, 0.0)
    x = builder.product(f"{name}:unit", [x, root], _wide(f"{name}:unit", x.shape, 1.02))
    builder.affine(name, [x], [np.asarray(gain, np.float64) * math.sqrt(count)], offset, result)


LOWERINGS: dict[str, Lowering] = {
    "attention": _lower_attention,
    "masked_softmax": _lower_masked_softmax,
    "matmul": _lower_matmul,
    **dict.fromkeys(("layer_norm", "rms_norm"), _lower_norm),
}
