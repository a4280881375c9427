"""Products of two computed tensors, and attention."""

import math

import numpy as np

from ... import ops
from ..._base import InvalidValue
from ...backend_api import Function, Tensor, backend_of
from ...ir.resolved import ResolvedNode
from ...ops.attending import check_operands, swapped, with_causal
from ..arithmetic import FLOAT32_WHOLE, FLOAT64_WHOLE, Requantizer, wide
from ..builder import Builder, Lowering, most_shift, scale_of
from ..context import Context, Kernel, Record
from ..multipliers import fixed_point
from ..program import Value
from .masks import mask_of

# The weight of a row's highest score. Weights are divided by their sum only after the product with the values.
TOP_WEIGHT = 2**16 - 1
# Scores are whole multiples of 2^-bits, up to this many. The first is for 8-bit queries and keys.
_SCORE_BITS, _MOST_SCORE = (8, 10), 2**22
# A free inner size is known only at run time, so multipliers leave room for this many terms.
_MOST_TERMS = 2**14
_BYTE = 256


def factors(builder: Builder, node: ResolvedNode, operands: tuple[object, ...]) -> list[Value]:
    """The operands as codes. A constant gets 16 bits."""
    inputs = [
        builder.source(x) if isinstance(x, str) else builder.stored_finely(f"{node.name}:{index}", x)
        for index, x in enumerate(operands)
    ]
    return builder.reals(node.name, inputs, 2**8)


def _lower_matmul(builder: Builder, node: ResolvedNode) -> None:
    result, (a, b) = builder.result(node), factors(builder, node, node.operands)
    bound, ratio = a._max_offset * b._max_offset * _MOST_TERMS, scale_of(a) * scale_of(b) / scale_of(result)
    (multiplier,), _, shift = fixed_point([ratio], [bound], most_shift=most_shift(result, bound))
    builder.add(node.name, "matmul", [a, b], result, {}, {"multiplier": multiplier, "shift": shift})


def exact_matmul(context: Context, a: Tensor, b: Tensor, reaches: tuple[int, int]) -> Tensor:
    """In float32 if that is exact, as it is for bytes even in TF32, and otherwise in float64."""
    if (bound := a.shape[-1] * math.prod(reaches)) >= FLOAT64_WHOLE:
        raise InvalidValue(f"{context.layer} cannot add up {a.shape[-1]} products exactly. Use a shorter input.")
    if bound <= FLOAT32_WHOLE and max(reaches) <= _BYTE:
        return context.device.exact.product(ops.matmul, a, b)
    return backend_of(a).matmul(wide(a), wide(b)) if min(a.ndim, b.ndim) > 1 else ops.matmul(wide(a), wide(b))


def _matmul_kernel(context: Context) -> Function:
    first, second = (x._max_offset for x in context.inputs)
    requantize = context.requantizer([first * second * _MOST_TERMS])

    def run(record: Record | None, a: Tensor, b: Tensor) -> Tensor:
        if a.shape[-1] * first * second * abs(int(context.arrays["multiplier"])) >= 2**62 and context.rounding is None:
            raise InvalidValue(f"{context.layer} cannot add up {a.shape[-1]} products in 64 bits. Use a shorter input.")
        sums = exact_matmul(context, a, swapped(b) if context.attrs.get("is_swapped") else b, (first, second))
        if record is not None:
            record["accumulator"] = np.asarray(sums, np.int64)
        return requantize(sums)

    return run


def _lower_attention(builder: Builder, node: ResolvedNode) -> None:
    (*operands, mask, bias, _), result = node.operands, builder.result(node)
    q, k, v, *biases = factors(builder, node, (*operands, *[bias] * (bias is not None)))
    unit = 2.0 ** -_SCORE_BITS[max(q._max_offset, k._max_offset) > _BYTE]
    ratios = [scale_of(q) * scale_of(k) * node.attrs["scale"] / unit, *(scale_of(x) / unit for x in biases)]
    bounds = [q._max_offset * k._max_offset * (q.shape[-1] or _MOST_TERMS), *(x._max_offset for x in biases)]
    # Fewer bits than usual keep the product within float64.
    score_multiplier, _, score_shift = fixed_point(ratios, bounds, most_shift=44, bits=15)
    ratio = scale_of(v) / scale_of(result)
    (multiplier,), _, shift = fixed_point([ratio], [v._max_offset], most_shift=24, bits=17, divides=True)
    table = np.rint(np.exp(-np.arange(math.ceil(math.log(2 * TOP_WEIGHT) / unit) + 1) * unit) * TOP_WEIGHT)
    arrays = {"score_multiplier": score_multiplier, "score_shift": score_shift, "table": table.astype(np.uint16)}
    attrs = {key: node.attrs[key] for key in ("causal", "unseen")} | {"has_mask": mask is not None}
    inputs = [q, k, v, *biases, *([] if mask is None else [mask_of(builder, f"{node.name}:mask", mask)])]
    builder.add(node.name, "attention", inputs, result, attrs, arrays | {"multiplier": multiplier, "shift": shift})


def _attention_kernel(context: Context) -> Function:
    arrays, attrs, (first, second, third, *others) = (
        context.arrays,
        context.attrs,
        [x._max_offset for x in context.inputs],
    )
    bounds = [first * second * (context.inputs[0].shape[-1] or _MOST_TERMS), *others][: len(arrays["score_multiplier"])]
    limits = (-_MOST_SCORE, _MOST_SCORE, False)
    scored = Requantizer(context.device, list(arrays["score_multiplier"]), arrays["score_shift"], bounds, limits)
    table, requantize = context.device.constant(arrays["table"], "float64"), context.requantizer([0], divides=True)

    def weights_of(scores: Tensor, mask: Tensor) -> Tensor:
        b, last = backend_of(scores), float(len(arrays["table"]) - 1)
        if mask is not None and attrs["unseen"] == "unmasked":
            mask = mask | (ops.max(b.cast(mask, "float32"), -1, keepdims=True) == 0.0)
        scores = scores if mask is None else ops.where(mask, scores, -2.0 * _MOST_SCORE)
        top = ops.max(scores, -1, keepdims=True)
        if mask is not None and attrs["unseen"] == "zeros":
            top = ops.where(top < -1.0 * _MOST_SCORE, 0.0, top)
        return b.take(table, b.cast(ops.clip(top - scores, None, last), "int64"))

    def run(record: Record | None, q: Tensor, k: Tensor, v: Tensor, *rest: Tensor) -> Tensor:
        check_operands(tuple(q.shape), tuple(k.shape), tuple(v.shape))
        context.check_count(k.shape[-2] * TOP_WEIGHT, third)
        mask, biases = (rest[-1], rest[:-1]) if attrs["has_mask"] else (None, rest)
        scores = scored(exact_matmul(context, q, swapped(k), (first, second)), *biases)
        weights = weights_of(scores, with_causal(mask, q, k) if attrs["causal"] else mask)
        sums, totals = exact_matmul(context, weights, v, (TOP_WEIGHT, third)), ops.sum(weights, -1, keepdims=True)
        if record is not None:
            record["accumulator"] = np.asarray(sums, np.int64)
        return requantize(sums, divisor=ops.clip(totals, 1.0))

    return run


LOWERINGS: dict[str, Lowering] = {"matmul": _lower_matmul, "attention": _lower_attention}
KERNELS: dict[str, Kernel] = {"matmul": _matmul_kernel, "attention": _attention_kernel}
