"""Elementwise ops: sums and products in integer arithmetic, and all other functions as look-up tables."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ... import ops
from ...backend_api import Array, Function, Tensor, is_float
from ...ir.resolved import ResolvedNode, refuse
from ...ops.layers import norm_factor
from ..arithmetic import signs, wide
from ..builder import Builder, Lowering, most_shift, scale_of
from ..context import Context, Kernel, Record, exact_product, span_of
from ..multipliers import fixed_point
from ..program import Value
from .masks import add_whole_product, add_whole_sum
from .moves import joined, lower_join


def _reach(x: Value) -> float:
    return x._max_offset * (x.scale or 0)


def _lower_add(builder: Builder, node: ResolvedNode, signs: tuple[float, ...]) -> None:
    terms = list(zip(node.operands, signs, strict=True))
    offset = sum(np.asarray(x, np.float64) * sign for x, sign in terms if not isinstance(x, str))
    factors = [sign for x, sign in terms if isinstance(x, str)]
    if not is_float(node.dtype):
        add_whole_sum(builder, node, factors, offset)
        return
    result, inputs = builder.result(node), list(map(builder.source, node.sources))
    if len(inputs) > 1:
        inputs = builder.reals(node.name, inputs, sum(map(_reach, (*inputs, result))))
    builder.affine(node.name, inputs, factors, offset, result)


def factors_of(builder: Builder, node: ResolvedNode) -> tuple[list[Value], Value] | None:
    """The inputs and the result of a product of two tensors. A product with a constant is added here instead."""
    if len(node.sources) == 1:
        factor = next(x for x in node.operands if not isinstance(x, str))
        if is_float(node.dtype):
            result = builder.result(node)
            builder.affine(node.name, [builder.source(node.sources[0])], [factor], 0.0, result)
        else:
            add_whole_sum(builder, node, [factor], 0)
        return None
    if not is_float(node.dtype):
        add_whole_product(builder, node)
        return None
    result, inputs = builder.result(node), list(map(builder.source, node.sources))
    # At a 16-bit factor's own step, the whole numbers' scale would be as large as they are.
    least = min(max(x.scale, _reach(x) / 256) if x.scale else 1 for x in inputs)
    return builder.reals(node.name, inputs, _reach(result) / least), result


def _lower_multiply(builder: Builder, node: ResolvedNode) -> None:
    if (found := factors_of(builder, node)) is None:
        return
    inputs, result = found
    bound, ratio = math.prod(x._max_offset for x in inputs), math.prod(map(scale_of, inputs)) / scale_of(result)
    (multiplier,), _, shift = fixed_point([ratio], [bound], most_shift=most_shift(result, bound))
    builder.add(node.name, "multiply", inputs, result, {}, {"multiplier": multiplier, "shift": shift})


def _lower_narrow(builder: Builder, node: ResolvedNode) -> None:
    result, gain = builder.result(node), node.operands[1]
    builder.affine(node.name, [builder.source(node.operands[0])], [gain if np.ptp(gain) else gain[0]], 0.0, result)


def _lower_divide(builder: Builder, node: ResolvedNode) -> None:
    (x, divisor), result = node.operands, builder.result(node)
    if not isinstance(divisor, str):
        builder.affine(node.name, [builder.source(x)], [1 / np.asarray(divisor, np.float64)], 0.0, result)
    elif is_function_of_one(node):
        lower_table(builder, node)
    else:
        inputs = [builder.source(x) if isinstance(x, str) else builder.stored_finely(f"{node.name}:0", x)]
        inputs.append(builder.source(divisor))
        if any(item.scale is None and item.dtype != "bool" for item in inputs):
            refuse("divides with whole numbers, which have no range. Convert them to floats first, as in n * 1.0")
        inputs = builder.reals(node.name, inputs, 1)
        ratio = scale_of(inputs[0]) / scale_of(inputs[1]) / scale_of(result)
        (multiplier,), _, shift = fixed_point([ratio], [inputs[0]._max_offset], most_shift=36, divides=True)
        builder.add(node.name, "divide", inputs, result, {}, {"multiplier": multiplier, "shift": shift})


def _divide_kernel(context: Context) -> Function:
    requantize, (low, high) = context.requantizer([0], divides=True), span_of(context.result)

    def run(record: Record | None, x: Tensor, divisor: Tensor) -> Tensor:
        ops.arguments.check_broadcast(tuple(x.shape), tuple(divisor.shape), repr(context.step.name))
        signed, is_zero = x * signs(divisor), divisor == 0.0
        y = requantize(signed, divisor=ops.where(is_zero, 1.0, ops.abs(divisor)))
        return ops.where(is_zero & (x != 0.0), ops.where(x > 0.0, float(high), float(low)), y)

    return run


def _lower_prelu(builder: Builder, node: ResolvedNode) -> None:
    result, x, slopes = builder.result(node), builder.source(node.operands[0]), slopes_of(builder, node)
    ratio = scale_of(x) / scale_of(result)
    multiplier, _, shift = fixed_point([ratio, slopes * ratio], [x._max_offset] * 2, most_shift=32)
    builder.add(node.name, "prelu", [x], result, {}, {"multiplier": multiplier, "shift": shift})


def slopes_of(builder: Builder, node: ResolvedNode) -> Array:
    if isinstance(node.operands[1], str):
        refuse("has slopes that depend on the input. Write it as ops.where(x > 0, x, x * slopes)")
    builder.check_finite(node.operands[1])
    return np.asarray(node.operands[1], np.float64)


def _prelu_kernel(context: Context) -> Function:
    multipliers = context.arrays["multiplier"]
    requantize = context.requantizer([context.inputs[0]._max_offset] * 2, list(multipliers))

    def run(record: Record | None, x: Tensor) -> Tensor:
        ops.arguments.check_broadcast(tuple(x.shape), multipliers.shape[1:], repr(context.step.name))
        above = ops.relu(x)
        return requantize(above, x - above)

    return run


def _lower_batch_norm(builder: Builder, node: ResolvedNode) -> None:
    x, gamma, beta, mean, variance = node.operands
    factor, result = np.asarray(norm_factor(gamma, variance, node.attrs["eps"]), np.float64), builder.result(node)
    builder.affine(node.name, [builder.source(x)], [factor], beta - mean * factor, result)


def _affine_kernel(context: Context) -> Function:
    offset, multipliers = context.arrays["offset"], context.arrays["multiplier"]
    requantize = context.requantizer([x._max_offset for x in context.inputs], list(multipliers), offset=offset)

    def run(record: Record | None, *terms: Tensor) -> Tensor:
        for term in terms:
            for other in (offset, terms[0]):
                ops.arguments.check_broadcast(tuple(term.shape), tuple(other.shape), repr(context.step.name))
        if record is not None:
            record["accumulator"] = (
                sum(x.astype(np.int64) * m for x, m in zip(terms, multipliers, strict=True)) + offset
            )
        return requantize(
            *(wide(x) if value.scale is None else x for x, value in zip(terms, context.inputs, strict=True))
        )

    return run


def _multiply_kernel(context: Context) -> Function:
    bound = math.prod(x._max_offset for x in context.inputs)
    requantize = context.requantizer([bound])

    def run(record: Record | None, a: Tensor, b: Tensor) -> Tensor:
        ops.arguments.check_broadcast(tuple(a.shape), tuple(b.shape), repr(context.step.name))
        product = exact_product(a, b, bound)
        if record is not None:
            record["accumulator"] = product.astype(np.int64)
        return requantize(product)

    return run


def is_function_of_one(node: ResolvedNode) -> bool:
    return len(set(node.sources)) == 1 and all(np.size(x) == 1 for x in node.operands)


def lower_table(builder: Builder, node: ResolvedNode) -> None:
    if not is_function_of_one(node):
        refuse(f"is a {node.op} of several tensors, and a look-up table takes one. Export to ONNX, which has float")
    builder.result(node)
    if len((x := builder.source(node.sources[0])).shape) != len(node.shape):
        refuse("has a constant with more axes than its input. Give it as a number")
    builder.table(node, x, functools.partial(_computed, [node], node.sources[0]))


def lower_chain(builder: Builder, nodes: Sequence[ResolvedNode], source: str) -> None:
    """Several nodes as one table, or as one affine step if that does as well."""
    last, function = nodes[-1], functools.partial(_computed, nodes, source)
    x = builder.source(source)
    is_linear = [
        node.operation.is_identity
        or (node.operation.is_arithmetic and (node is last or not node.fused) and _has_constant_factor(node))
        for node in nodes
    ]
    if all(is_linear):
        builder.linear_chain(last, x, function)
    else:
        builder.table(last, x, function)


def _has_constant_factor(node: ResolvedNode) -> bool:
    if node.op == "divide":
        return not isinstance(node.operands[1], str)
    return node.op != "multiply" or len(node.sources) == 1


def _computed(nodes: Sequence[ResolvedNode], source: str, x: Array) -> Array:
    """The last node's values for those of `source`. A ReLU that is fused into that node is left to its limits."""
    known = {source: x}
    for node in nodes:
        operands: Any = [
            known[a] if isinstance(a, str) else a if a is None else np.asarray(a).item() for a in node.operands
        ]
        x = operands[0] if node.operation.is_identity else node.operation.run(*operands, **node.attrs)
        for member in node.fused if node is not nodes[-1] else ():
            x = member.operation.run(x)
        known[node.results[0]] = x
    return x


def _table_kernel(context: Context) -> Function:
    lookup = context.lookup("table", span_of(context.inputs[0])[0], context.result.zero_point)
    return lambda record, x: lookup(x)


def _lower_extreme(builder: Builder, node: ResolvedNode) -> None:
    is_table = len(node.sources) == 1 and is_function_of_one(node) and is_float(node.dtype)
    (lower_table if is_table else lower_join)(builder, node)


def _lower_clip(builder: Builder, node: ResolvedNode) -> None:
    if is_function_of_one(node) and is_float(node.dtype):
        lower_table(builder, node)
        return
    bounds = [(op, x) for op, x in zip(("maximum", "minimum"), node.operands[1:], strict=True) if x is not None]
    (x, *others), result = joined(builder, node, [node.operands[0], *(x for _, x in bounds)])
    for (op, _), bound in zip(bounds, others, strict=True):
        name = node.results[0] if bound is others[-1] and op == bounds[-1][0] else f"{node.name}:{op}"
        builder.shaped_like |= {name: result.name} if name != result.name else {}
        x = builder.add(
            node.name if name == result.name else name, op, [x, bound], dataclasses.replace(result, name=name), {}
        )


LOWERINGS: dict[str, Lowering] = {
    "add": functools.partial(_lower_add, signs=(1.0, 1.0)),
    "subtract": functools.partial(_lower_add, signs=(1.0, -1.0)),
    "negative": functools.partial(_lower_add, signs=(-1.0,)),
    "multiply": _lower_multiply,
    "narrow": _lower_narrow,
    "divide": _lower_divide,
    "batch_norm": _lower_batch_norm,
    "prelu": _lower_prelu,
    "clip": _lower_clip,
    **dict.fromkeys(("maximum", "minimum"), _lower_extreme),
}
KERNELS: dict[str, Kernel] = {
    "affine": _affine_kernel,
    "multiply": _multiply_kernel,
    "divide": _divide_kernel,
    "prelu": _prelu_kernel,
    "table": _table_kernel,
}
