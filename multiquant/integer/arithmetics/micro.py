"""TFLite Micro: how each op becomes its operators."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import ClassVar

import numpy as np

from ...ir.resolved import ResolvedNode, refuse
from ..builder import Lowering, scale_of
from ..program import InputRounding, Value
from . import tflite_functions
from .tflite_builder import TfliteBuilder
from .tflite_limits import check_resize, check_sum, fitted_layer, has_fixed_grid, is_wide, stored_zero_point


def _lower_layer(builder: TfliteBuilder, node: ResolvedNode) -> None:
    weights, result = builder.weights(node, 1), builder.result(node)
    x = builder.source(node.operands[0])
    input_scale = scale_of(x)
    if weights.bias_codes is None:
        refuse("")  # its input has no stored range, and has been refused for that

    def emit(name: str, inputs: Sequence[Value], result: Value) -> Value:
        rows = weights.centred.reshape(-1, weights.codes.shape[-1])
        bias = np.asarray(weights.bias_codes, np.float64) * (input_scale / scale_of(inputs[0]))
        codes, scale, bias = fitted_layer(rows, weights.scale, bias, inputs[0], result)
        rounding, arrays = builder.layer_rounding(inputs[0], scale, result, is_dense=node.op == "linear")
        arrays |= {"weight": codes.reshape(weights.codes.shape), "weight_zero_point": np.zeros(len(bias), np.int32)}
        attrs = node.attrs | {"accumulator_bits": 8 * bias.itemsize, "rounding": rounding}
        hints = {"weight_scale": scale, "scheme": weights.scheme}
        return builder.add(name, node.op, inputs, result, attrs, arrays | {"bias": bias}, hints)

    builder.at_one_width(node.name, [x], result, emit)


def _lower_multiply(builder: TfliteBuilder, node: ResolvedNode) -> None:
    result, inputs = builder.result(node), list(map(builder.source, node.sources))
    if len(inputs) == 1:
        builder.affine(node.name, inputs, [next(x for x in node.operands if not isinstance(x, str))], 0.0, result)
    else:
        builder.at_one_width(node.name, inputs, result, builder.product)


def _lower_reduction(builder: TfliteBuilder, node: ResolvedNode) -> None:
    def emit(name: str, inputs: Sequence[Value], result: Value) -> Value:
        check_sum(math.prod(inputs[0].shape[axis] or 1 for axis in node.attrs["axis"]), inputs[0])
        attrs, arrays = builder.reduction(node, inputs[0], result)
        return builder.add(name, node.op, inputs, result, node.attrs | attrs, arrays)

    result = builder.result(node)
    builder.at_one_width(node.name, [builder.source(node.operands[0])], result, emit)


def _lower_on_input_grid(builder: TfliteBuilder, node: ResolvedNode) -> None:
    """These operators keep their input's scale, so another one takes a second step."""
    result, x = builder.result(node), builder.source(node.operands[0])
    attrs = {"rounding": "away", "stored_zero_point": stored_zero_point(x)}
    if node.op == "resize":
        check_resize(x, result)
        x = x if is_wide(result) else builder.narrowed(f"{node.name}:narrow", x)
        attrs = builder.resize_attrs(x)
    else:
        check_sum(math.prod(node.attrs["size"]), x)
    y = dataclasses.replace(x, shape=result.shape, qmin=min(x.qmin, x.zero_point), qmax=max(x.qmax, x.zero_point))
    keeps = (y.scale, y.zero_point, y.dtype) == (result.scale, result.zero_point, result.dtype)
    if keeps and result.qmin <= y.qmin and y.qmax <= result.qmax:
        builder.add(node.name, node.op, [x], dataclasses.replace(y, name=result.name), node.attrs | attrs)
        return
    y = dataclasses.replace(y, name=f"{node.name}:0")
    builder.shaped_like[y.name] = result.name
    builder.affine(node.name, [builder.add(y.name, node.op, [x], y, node.attrs | attrs)], [1.0], 0.0, result)


def _lower_softmax(builder: TfliteBuilder, node: ResolvedNode) -> None:
    result = builder.result(node)
    if node.sources[0] not in builder.values:
        refuse("takes float scores, as masked ones are. Use the target 'onnxruntime', which has float")
    x = builder.source(node.operands[0])
    if not has_fixed_grid(result, "sigmoid"):
        fix = builder.override_hint(node.name, "activations", "uint8/fixed(0,0.99609375)")
        refuse(f"is a softmax whose scale is not 1/256, or 1/32768 at 16 bits. Use {fix}")
    builder.at_one_width(node.name, [x], result, functools.partial(builder.softmax, axis=node.attrs["axis"]))


class MicroBuilder(TfliteBuilder):
    ARITHMETIC = "tflite-micro"
    INPUT_ROUNDING: ClassVar[InputRounding] = "divide, ties away"
    lowerings: ClassVar[Mapping[str, Lowering]] = {
        **tflite_functions.LOWERINGS,
        **dict.fromkeys(("linear", "conv1d", "conv2d"), _lower_layer),
        **dict.fromkeys(("mean", "sum"), _lower_reduction),
        **dict.fromkeys(("avg_pool2d", "resize"), _lower_on_input_grid),
        "multiply": _lower_multiply,
        "softmax": _lower_softmax,
    }
