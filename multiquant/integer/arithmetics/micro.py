"""TFLite Micro: how each op becomes its operators."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import ClassVar

import numpy as np

from ...ir.resolved import ResolvedNode, refuse
from ..builder import Lowering, scale_of
from ..ops.elementwise import factors_of, slopes_of
from ..program import InputRounding, Value
from . import micro_blocks, tflite_functions, tflite_recurrent
from .tflite_builder import TfliteBuilder
from .tflite_limits import WIDENING, check_resize, check_sum, has_fixed_grid, is_wide, stored_zero_point


def _lower_layer(builder: TfliteBuilder, node: ResolvedNode) -> None:
    weights, result = builder.weights(node, 1), builder.result(node)
    x = builder.source(node.operands[0])
    scale_of(x)
    if weights.bias_codes is None:
        refuse("")  # its input has no stored range, and has been refused for that
    builder.layer(node.name, node.op, node.attrs, x, weights, weights.bias_codes, result)


def _lower_multiply(builder: TfliteBuilder, node: ResolvedNode) -> None:
    if (found := factors_of(builder, node)) is not None:
        builder.at_one_width(node.name, *found, builder.product)


def _lower_prelu(builder: TfliteBuilder, node: ResolvedNode) -> None:
    """The operator takes the slopes as 8-bit codes."""
    result, x, slopes = builder.result(node), builder.source(node.operands[0]), slopes_of(builder, node)
    if is_wide(x) or is_wide(result) or len(x.shape) > 4:
        fine = Value("", x.shape, "int16", scale_of(x) / (1 if is_wide(x) else WIDENING), 0, -(2**15), 2**15 - 1)
        above, below, scaled = (
            dataclasses.replace(fine, name=f"{node.name}:{part}") for part in ("above", "below", "scaled")
        )
        above = builder.affine(above.name, [x], [1.0], 0.0, dataclasses.replace(above, qmin=0))
        below = builder.affine(below.name, [x], [1.0], 0.0, dataclasses.replace(below, qmax=0))
        scaled = dataclasses.replace(scaled, scale=float(np.float32(scale_of(fine) * (np.abs(slopes).max() or 1))))
        builder.affine(
            node.name, [above, builder.affine(scaled.name, [below], [slopes], 0.0, scaled)], [1, 1], 0.0, result
        )
        return
    low, high = min(slopes.min(), 0), max(slopes.max(), 0)
    unit = np.float32(max((high - low) / 255, 2.0**-24))
    zero_point = int(np.rint(-low / unit)) - 128
    ratios = np.float32(x.scale) * np.array([1, unit], np.float32) / np.float32(result.scale)
    sides = builder.twice(ratios[0], x._max_offset), builder.twice(ratios[1], 255 * x._max_offset)
    arrays = {name: np.array([side[name] for side in sides]) for name in sides[0]}
    arrays["weight"] = np.clip(np.rint(slopes / unit) + zero_point, -128, 127).astype(np.int8)
    arrays["weight_zero_point"] = np.array(zero_point, np.int32)
    builder.add(node.name, "prelu", [x], result, {"rounding": "twice"}, arrays, {"weight_scale": unit})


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
    inputs = [x, *builder.others(node)]
    keeps = (y.scale, y.zero_point, y.dtype) == (result.scale, result.zero_point, result.dtype)
    if keeps and result.qmin <= y.qmin and y.qmax <= result.qmax:
        builder.add(node.name, node.op, inputs, dataclasses.replace(y, name=result.name), node.attrs | attrs)
        return
    y = dataclasses.replace(y, name=f"{node.name}:0")
    builder.shaped_like[y.name] = result.name
    builder.affine(node.name, [builder.add(y.name, node.op, inputs, y, node.attrs | attrs)], [1.0], 0.0, result)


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
        **tflite_recurrent.LOWERINGS,
        **micro_blocks.LOWERINGS,
        "prelu": _lower_prelu,
        **dict.fromkeys(("linear", "conv1d", "conv2d"), _lower_layer),
        **dict.fromkeys(("mean", "sum"), _lower_reduction),
        **dict.fromkeys(("avg_pool2d", "resize"), _lower_on_input_grid),
        "multiply": _lower_multiply,
        "softmax": _lower_softmax,
    }
