"""Comparisons, `where`, and the other steps on masks and whole numbers, which have no scale."""

import dataclasses
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from ... import ops
from ...backend_api import Array, Function, Tensor, backend_of, is_float
from ...ir.resolved import ResolvedNode, refuse
from ..arithmetic import wide, within_32_bits
from ..builder import MOST_WHOLE, Builder, Lowering, unscaled
from ..context import Context, Kernel, Record
from ..program import Value
from .moves import joined, unchanged_kernel

RELATIONS = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
}


def _threshold(x: Value, relation: str, constant: Any) -> Array:
    """The centred codes that stand in that relation to a code whenever the constant does to the code's value."""
    low, high, scale = x.qmin - x.zero_point - 1, min(x.qmax - x.zero_point + 1, MOST_WHOLE), x.scale or 1.0
    real = np.float64(constant if x.scale is None else np.float32(constant))
    nearest = np.clip(np.rint(real / scale), low, high)
    value = nearest if x.scale is None else np.float32(nearest) * np.float32(scale)
    if relation in ("==", "!="):
        return np.where(value == real, nearest, low).astype(np.int32)
    moved = nearest + (real > value) if relation in ("<", ">=") else nearest - (real < value)
    return np.clip(moved, low, high).astype(np.int32)


def add_comparison(builder: Builder, name: str, x: Value, relation: str, constant: Any, result: Value) -> Value:
    if np.isnan(constant).any():
        refuse("compares with NaN, which no integer stands for. Compare with a number")
    arrays = {"multiplier": np.ones(1, np.int32), "threshold": _threshold(x, relation, constant)}
    return builder.add(name, "compare", [x], result, {"relation": relation}, arrays)


def _lower_compare(builder: Builder, node: ResolvedNode) -> None:
    (left, right), relation, result = node.operands, node.attrs["relation"], builder.any_result(node)
    if not isinstance(left, str):
        left, right, relation = right, left, relation.replace("<", ">")
    if not isinstance(right, str):
        add_comparison(builder, node.name, builder.source(left), relation, right, result)
        return
    inputs = [builder.source(left), builder.source(right)]
    if inputs[0].scale == inputs[1].scale:
        multipliers = np.ones(2)
    else:
        inputs = builder.reals(node.name, inputs, max(x._max_offset * (x.scale or 0) for x in inputs))
        scales = np.array([x.scale for x in inputs])
        multipliers = np.maximum(np.rint(scales * (2**30 / np.max(scales * [x._max_offset for x in inputs]))), 1)
    builder.add(
        node.name, "compare", inputs, result, {"relation": relation}, {"multiplier": multipliers.astype(np.int32)}
    )


def _compare_kernel(context: Context) -> Function:
    holds, multipliers = RELATIONS[context.attrs["relation"]], context.arrays["multiplier"].tolist()
    threshold = context.device.constant(context.arrays.get("threshold", 0), "float64")

    def run(record: Record | None, *inputs: Tensor) -> Tensor:
        left, right, *_ = *(wide(x) * float(m) for x, m in zip(inputs, multipliers, strict=True)), threshold
        ops.arguments.check_broadcast(tuple(left.shape), tuple(right.shape), repr(context.step.name))
        return holds(left, right)

    return run


def mask_of(builder: Builder, name: str, operand: Any) -> Value:
    """An operand that is true where it is not 0."""
    if not isinstance(operand, str):
        return builder.stored(name, np.asarray(operand) != 0, unscaled(name, (), "bool"))
    x = builder.source(operand)
    return x if x.dtype == "bool" else add_comparison(builder, name, x, "!=", 0, unscaled(name, x.shape, "bool"))


def _lower_logic(builder: Builder, node: ResolvedNode) -> None:
    if node.dtype != "bool":
        refuse("works on the bits of whole numbers. Compare those first, as in (a != 0) & (b != 0)")
    inputs = [mask_of(builder, f"{node.name}:{index}", x) for index, x in enumerate(node.operands)]
    builder.add(node.name, node.op, inputs, builder.any_result(node), {})


def _lower_where(builder: Builder, node: ResolvedNode) -> None:
    condition, *branches = node.operands
    if is_float(node.dtype) and node.grids == (None,) and node.name in builder.masked_scores:
        refuse("masks the scores of a softmax, which then has no integer form. Export to ONNX, which has float")
    inputs, result = joined(builder, node, branches, start=1)
    builder.add(node.name, "where", [mask_of(builder, f"{node.name}:0", condition), *inputs], result, {})


def add_whole_sum(builder: Builder, node: ResolvedNode, factors: Sequence[Any], offset: Any) -> None:
    """The sum of the node's computed operands, each times its factor, and the offset. All are whole numbers."""
    inputs, (*factors, offset) = list(map(builder.source, node.sources)), np.broadcast_arrays(*factors, offset)
    if np.abs([*factors, offset]).max() > MOST_WHOLE or node.dtype == "bool":
        refuse("computes with masks, or with whole numbers beyond 32 bits. Convert them to floats first")
    arrays = {"multiplier": np.array(factors, np.int32), "offset": np.asarray(offset, np.int32)}
    builder.add(node.name, "whole", inputs, builder.any_result(node), {}, arrays)


def add_whole_product(builder: Builder, node: ResolvedNode) -> None:
    op = "logical_and" if node.dtype == "bool" else "whole_product"
    builder.add(node.name, op, list(map(builder.source, node.sources)), builder.any_result(node), {})


def _whole_product_kernel(context: Context) -> Function:
    def run(record: Record | None, a: Tensor, b: Tensor) -> Tensor:
        return backend_of(a).cast(within_32_bits(ops.operators.multiply(wide(a), wide(b)), context.step.name), "int64")

    return run


def lower_whole_cumsum(builder: Builder, node: ResolvedNode) -> None:
    builder.add(node.name, "whole_cumsum", [builder.source(node.operands[0])], builder.any_result(node), node.attrs)


def _whole_cumsum_kernel(context: Context) -> Function:
    def run(record: Record | None, x: Tensor) -> Tensor:
        return backend_of(x).cast(
            within_32_bits(ops.cumsum(wide(x), context.attrs["axis"]), context.step.name), "int64"
        )

    return run


def _lower_positions(builder: Builder, node: ResolvedNode) -> None:
    result = dataclasses.replace(builder.any_result(node), qmin=0)
    builder.add(node.name, "positions", [builder.source(node.operands[0])], result, node.attrs)


def _whole_kernel(context: Context) -> Function:
    offset, *multipliers = (
        context.device.constant(x, "float64") for x in (context.arrays["offset"], *context.arrays["multiplier"])
    )

    def run(record: Record | None, *inputs: Tensor) -> Tensor:
        total = offset
        for x, multiplier in zip(inputs, multipliers, strict=True):
            total = ops.operators.add(total, ops.operators.multiply(wide(x), multiplier))
        return backend_of(total).cast(within_32_bits(total, context.step.name), "int64")

    return run


def _lower_argmax(builder: Builder, node: ResolvedNode) -> None:
    result = dataclasses.replace(builder.any_result(node), qmin=0)
    x = builder.source(node.operands[0])
    (x,) = builder.reals(node.name, [x], 1) if x.dtype == "bool" else [x]
    builder.add(node.name, "argmax", [x], result, node.attrs)


_LOGIC = ("logical_and", "logical_or", "logical_not")
LOWERINGS: dict[str, Lowering] = {
    "compare": _lower_compare,
    **dict.fromkeys(_LOGIC, _lower_logic),
    "where": _lower_where,
    "argmax": _lower_argmax,
    "positions": _lower_positions,
}
KERNELS: dict[str, Kernel] = {
    "compare": _compare_kernel,
    **dict.fromkeys((*_LOGIC, "where", "argmax", "positions"), unchanged_kernel),
    "whole_product": _whole_product_kernel,
    "whole_cumsum": _whole_cumsum_kernel,
    "whole": _whole_kernel,
}
