"""Elementwise ops: sums and products in integer arithmetic, and all other functions as look-up tables."""

import functools
import math
from typing import Any

import numpy as np

from ... import ops
from ...backend_api import Function, Tensor
from ...ir.resolved import ResolvedNode, refuse
from ...ops.layers import norm_factor
from ..builder import Builder, Lowering, most_shift, scale_of
from ..context import Context, Kernel, Record, exact_product, span_of
from ..multipliers import fixed_point
from ..tables import table_of
from .moves import lower_join


def _lower_add(builder: Builder, node: ResolvedNode, signs: tuple[float, ...]) -> None:
    terms = list(zip(node.operands, signs, strict=True))
    offset = sum(np.float64(x) * sign for x, sign in terms if not isinstance(x, str))
    result, factors = builder.result(node), [sign for x, sign in terms if isinstance(x, str)]
    builder.affine(node.name, list(map(builder.source, node.sources)), factors, offset, result)


def _lower_multiply(builder: Builder, node: ResolvedNode) -> None:
    result, inputs = builder.result(node), list(map(builder.source, node.sources))
    if len(inputs) == 1:
        factor = next(x for x in node.operands if not isinstance(x, str))
        builder.affine(node.name, inputs, [factor], 0.0, result)
        return
    bound, ratio = math.prod(x._max_offset for x in inputs), math.prod(map(scale_of, inputs)) / scale_of(result)
    (multiplier,), _, shift = fixed_point([ratio], [bound], most_shift=most_shift(result, bound))
    builder.add(node.name, "multiply", inputs, result, {}, {"multiplier": multiplier, "shift": shift})


def _lower_divide(builder: Builder, node: ResolvedNode) -> None:
    x, divisor = node.operands
    if isinstance(divisor, str):
        lower_table(builder, node)
    else:
        result = builder.result(node)
        builder.affine(node.name, [builder.source(x)], [1 / np.float64(divisor)], 0.0, result)


def _lower_batch_norm(builder: Builder, node: ResolvedNode) -> None:
    x, gamma, beta, mean, variance = node.operands
    factor, result = np.float64(norm_factor(gamma, variance, node.attrs["eps"])), builder.result(node)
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
        return requantize(*terms)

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


def lower_table(builder: Builder, node: ResolvedNode) -> None:
    if len(set(node.sources)) > 1 or any(np.size(x) > 1 for x in node.operands):
        refuse(f"is a {node.op} of several tensors, and a look-up table takes one. Export to ONNX, which has float")
    result, x = builder.result(node), builder.source(node.sources[0])
    if len(x.shape) != len(result.shape):
        refuse("has a constant with more axes than its input. Give it as a number")

    def function(values: Any) -> Any:
        operands = [values if isinstance(a, str) else None if a is None else float(np.sum(a)) for a in node.operands]
        return node.operation.run(*operands, **node.attrs)

    table = table_of(function, x, builder.grid(node, node.grids[0]), result)
    if table is None:
        refuse(
            f"is not defined for all of {x.name!r}'s range. Put ops.relu, ops.abs or ops.clip before it",
            permanent=False,
        )
    builder.add(node.name, "table", [x], result, {"first": x.qmin}, {"table": table})


def _table_kernel(context: Context) -> Function:
    lookup = context.lookup("table", span_of(context.inputs[0])[0], context.result.zero_point)
    return lambda record, x: lookup(x)


def _lower_extreme(builder: Builder, node: ResolvedNode) -> None:
    (lower_table if len(node.sources) == 1 else lower_join)(builder, node)


LOWERINGS: dict[str, Lowering] = {
    "add": functools.partial(_lower_add, signs=(1.0, 1.0)),
    "subtract": functools.partial(_lower_add, signs=(1.0, -1.0)),
    "negative": functools.partial(_lower_add, signs=(-1.0,)),
    "multiply": _lower_multiply,
    "divide": _lower_divide,
    "batch_norm": _lower_batch_norm,
    **dict.fromkeys(("maximum", "minimum"), _lower_extreme),
}
KERNELS: dict[str, Kernel] = {"affine": _affine_kernel, "multiply": _multiply_kernel, "table": _table_kernel}
