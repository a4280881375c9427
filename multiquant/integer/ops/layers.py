"""Dense layers, convolutions and embeddings."""

import dataclasses
import functools

import numpy as np

from ...backend_api import Function, Tensor
from ...ir.operations import OPERATIONS
from ...ir.resolved import ResolvedNode, refuse
from ...ops import layers
from ..arithmetic import Product
from ..builder import Builder, Lowering, most_shift, scale_of
from ..context import Context, Kernel, Record, span_of
from ..multipliers import fixed_point, sum_bound
from .moves import is_table, lower_take


def _lower_layer(builder: Builder, node: ResolvedNode) -> None:
    weights, result = builder.weights(node, 1), builder.result(node)
    x = builder.source(node.operands[0])
    scale_of(x)
    if weights.accumulator_scale is None or weights.bias_codes is None:
        refuse("")
    bound = builder.accumulator(weights, x)
    (multiplier,), _, shift = fixed_point(
        [np.asarray(weights.accumulator_scale, np.float64) / scale_of(result)],
        [bound],
        most_shift=most_shift(result, bound),
    )
    bits = 32 if bound.max() < 2**31 and max(x._max_offset, np.abs(weights.centred).max()) < 256 else 64
    arrays = {
        "weight": weights.codes,
        "weight_zero_point": weights.zero_point,
        "bias": weights.bias_codes.astype(f"int{bits}"),
        "multiplier": multiplier,
        "shift": shift,
    }
    builder.add(node.name, node.op, [x], result, node.attrs | {"accumulator_bits": bits}, arrays)


def _layer_kernel(context: Context) -> Function:
    weights, bias, span = context.weights(), context.arrays["bias"], span_of(context.inputs[0])
    function = functools.partial(OPERATIONS[context.step.op].run, **context.attrs, layer=context.layer)
    product = Product(context.device, function, weights, *span, context.attrs.get("groups", 1))
    requantize = context.requantizer([sum_bound(weights, *span) + np.abs(np.asarray(bias, np.int64))], bias=bias)
    rank, features = None if weights.ndim == 2 else weights.ndim, weights.shape[-2] * context.attrs.get("groups", 1)

    def run(record: Record | None, x: Tensor) -> Tensor:
        layers.check_input(tuple(x.shape), rank, features, context.layer)
        sums = product(x)
        if record is not None:
            record["accumulator"] = sums.astype(bias.dtype) + bias
        return requantize(sums)

    return run


def _lower_embedding(builder: Builder, node: ResolvedNode) -> None:
    if is_table(builder, node) and isinstance(node.operands[1], np.ndarray):
        lower_take(builder, dataclasses.replace(node, op="take", operands=node.operands[::-1], attrs={"axis": 0}))
        return
    weights, result = builder.weights(node, 1), builder.result(node)
    x = builder.source(node.operands[0])
    if x.scale is not None:
        refuse("looks up rows by a quantized value. Give the indices an input of their own")
    bound = np.abs(weights.centred).max(0)
    (multiplier,), _, shift = fixed_point(
        [np.asarray(weights.scale, np.float64) / scale_of(result)], [bound], most_shift=most_shift(result, bound)
    )
    arrays = {
        "weight": weights.codes,
        "weight_zero_point": weights.zero_point,
        "multiplier": multiplier,
        "shift": shift,
    }
    builder.add(node.name, "embedding", [x], result, {}, arrays)


def _embedding_kernel(context: Context) -> Function:
    weights = context.weights()
    table, requantize = context.device.constant(weights), context.requantizer([np.abs(weights).max(0)])

    def run(record: Record | None, indices: Tensor) -> Tensor:
        rows = layers.embedding(indices, table, layer=context.layer)
        if record is not None:
            record["accumulator"] = rows.astype(np.int32)
        return requantize(rows)

    return run


def _refuse_transposed(builder: Builder, node: ResolvedNode) -> None:
    """One that can have an integer form has been resolved to an ordinary convolution."""
    builder.weights(node, 1)
    builder.result(node)
    refuse("has a bias that depends on the input. Add that after the layer")


_LAYERS = ("linear", "conv1d", "conv2d")
LOWERINGS: dict[str, Lowering] = {
    **dict.fromkeys(_LAYERS, _lower_layer),
    **dict.fromkeys(("conv_transpose1d", "conv_transpose2d"), _refuse_transposed),
    "embedding": _lower_embedding,
}
KERNELS: dict[str, Kernel] = {**dict.fromkeys(_LAYERS, _layer_kernel), "embedding": _embedding_kernel}
