"""Products of two computed tensors, and attention."""

import functools
import math
import operator
from collections.abc import Sequence

import numpy as np

from ... import ops
from ..._base import InvalidValue
from ...backend_api import Array, Function, Tensor, backend_of
from ...ir.resolved import ResolvedNode, refuse
from ...ops.attending import check_mask, check_operands, swapped, with_blind_rows, with_causal
from ..arithmetic import FLOAT32_WHOLE, FLOAT64_WHOLE, Requantizer, wide
from ..builder import Builder, Lowering, most_shift, scale_of
from ..context import Context, Kernel, Record
from ..multipliers import fixed_point
from ..program import Value
from .masks import mask_of

# A weight is looked up by its score's distance from the highest, in steps of 2^-8. A result of more than 8 bits
# also gets a factor for the next `FINE_BITS` of that distance, and more bits in each weight.
_STEP_BITS, FINE_BITS, _FINE_ONE = 8, 9, 2**24
_TOP_WEIGHTS = (2**16 - 1, 2**22)
_EXACT_BITS = 23  # of a constant bias, and of the weighted mean of the values, so that float32 holds them
# A free inner size is known only at run time, so multipliers leave room for this many terms.
_MOST_TERMS = 2**14
_COARSEST_BIAS = 1 / 8
_TOO_WIDE = (
    "has a bias so large that integers cannot hold the scores beside it. If the bias hides keys, "
    "give that part as a mask of booleans, with `where` or `masked_fill`"
)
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
    is_fine, (q, k, v, *biases) = (
        result._max_offset > _BYTE,
        factors(builder, node, (*operands, *[bias] * isinstance(bias, str))),
    )
    if isinstance(bias, np.ndarray):
        biases = [builder.stored_finely(f"{node.name}:3", bias, _EXACT_BITS if is_fine else 15)]
        if scale_of(biases[0]) > _COARSEST_BIAS and np.ptp(bias[bias > bias.max() - scale_of(biases[0])]):
            refuse(_TOO_WIDE)
    unit, top = 2.0 ** -(_STEP_BITS + FINE_BITS * is_fine), _TOP_WEIGHTS[is_fine]
    score_multiplier, score_shift = _score_factors([q, k, *biases], node.attrs["scale"], unit, is_fine)
    mean_bits = _EXACT_BITS - v._max_offset.bit_length()
    ratio, bound = scale_of(v) / scale_of(result) / 2**mean_bits, 2**_EXACT_BITS
    (multiplier,), _, shift = fixed_point([ratio], [bound], most_shift=48, bits=28)
    distances = np.arange(math.ceil(math.log(2 * top) * 2**_STEP_BITS) + 1) / 2**_STEP_BITS
    arrays = {
        "score_multiplier": score_multiplier,
        "score_shift": score_shift,
        "multiplier": multiplier,
        "shift": shift,
    }
    arrays["table"] = np.rint(np.exp(-distances) * top).astype(np.int32)
    if is_fine:
        arrays["fine_table"] = np.rint(np.exp(-np.arange(2**FINE_BITS) * unit) * _FINE_ONE).astype(np.int32)
    attrs = {key: node.attrs[key] for key in ("causal", "unseen")} | {
        "has_mask": mask is not None,
        "mean_bits": mean_bits,
    }
    inputs = [q, k, v, *biases, *([] if mask is None else [mask_of(builder, f"{node.name}:mask", mask)])]
    builder.add(node.name, "attention", inputs, result, attrs, arrays)


def _score_factors(inputs: Sequence[Value], scale: float, unit: float, is_fine: bool) -> tuple[Array, Array]:
    """The multipliers of the products and of the bias, and the shift that they share."""
    (q, k, *biases), bounds = inputs, _score_bounds(inputs)
    step = scale_of(q) * scale_of(k) * scale
    decisive = 2 * abs(step) * bounds[0] + 32  # a key whose bias is this much lower has no weight
    ratios = [step / unit, *(min(scale_of(x), decisive) / unit for x in biases)]
    for bits, tolerance in ((31 if is_fine else 24, 2**-10), (31, 2**-6)):
        multipliers, _, shift = fixed_point(ratios, bounds, most_shift=48, bits=bits)
        error = abs(np.ldexp(float(multipliers[0]), -int(shift)) - ratios[0])
        if not biases or error <= tolerance * abs(ratios[0]) or error * bounds[0] < 1:
            return multipliers, shift
    refuse(_TOO_WIDE)


def _score_bounds(inputs: Sequence[Value]) -> list[int]:
    q, k, *biases = inputs
    return [q._max_offset * k._max_offset * (q.shape[-1] or _MOST_TERMS), *(x._max_offset for x in biases)]


def _weighing(context: Context) -> Function:
    """A function of the products of queries and keys, the bias and the mask, that gives the weights."""
    arrays, unseen, device = context.arrays, context.attrs["unseen"], context.device
    multipliers, is_fine = arrays["score_multiplier"].tolist(), "fine_table" in arrays
    bounds = _score_bounds([*context.inputs[:2], *context.inputs[3:]])
    reach = sum(abs(multiplier) * bound for multiplier, bound in zip(multipliers, bounds, strict=False))
    dtype = "float64" if 2 * reach < FLOAT64_WHOLE else "int64"
    hidden, zero, *factors = (device.constant(x, dtype) for x in (-(2**62), 0, *multipliers))
    farthest = (len(arrays["table"]) - 1) << FINE_BITS * is_fine
    bound = 2**53 - 1 if dtype == "float64" else 2**62
    in_steps = Requantizer(device, [np.array(1, np.int32)], arrays["score_shift"], [bound], (0, farthest, False))
    coarse = context.lookup("table", 0, 0, "float64")
    fine = context.lookup("fine_table", 0, 0, "float64") if is_fine else coarse

    def run(terms: Sequence[Tensor], mask: Tensor) -> Tensor:
        b = backend_of(terms[0])
        scores = functools.reduce(operator.add, (b.cast(x, dtype) * m for x, m in zip(terms, factors, strict=True)))
        if mask is not None:
            scores = b.where(with_blind_rows(mask, scores, -1, unseen == "unmasked"), scores, hidden)
        top = b.reduce("max", scores, (scores.ndim - 1,), True)
        distances = in_steps((b.where(top == hidden, zero, top) if unseen == "zeros" else top) - scores)
        if not is_fine:
            return coarse(distances)
        whole = b.unary("floor", distances * 2.0**-FINE_BITS)
        return b.unary("round", coarse(whole) * fine(distances - whole * 2.0**FINE_BITS) * (1 / _FINE_ONE))

    return run


def _attention_kernel(context: Context) -> Function:
    attrs, (first, second, third) = context.attrs, [x._max_offset for x in context.inputs[:3]]
    weights_of, top, reach = _weighing(context), int(context.arrays["table"][0]), 2**_EXACT_BITS
    factor = np.array(2 ** attrs["mean_bits"], np.int32)
    mean_of = Requantizer(context.device, [factor], np.array(0), [0], (-reach, reach, False), divides=True)
    requantize = context.requantizer([reach])

    def run(record: Record | None, q: Tensor, k: Tensor, v: Tensor, *rest: Tensor) -> Tensor:
        if k.shape[-2] * top * reach >= 2**62:
            raise InvalidValue(f"{context.layer} cannot attend to {k.shape[-2]} keys in 64 bits. Use a shorter input.")
        check_operands(tuple(q.shape), tuple(k.shape), tuple(v.shape))
        mask, biases = (rest[-1], rest[:-1]) if attrs["has_mask"] else (None, rest)
        products = exact_matmul(context, q, swapped(k), (first, second))
        if mask is not None:
            check_mask(tuple(mask.shape), tuple(products.shape))
        weights = weights_of([products, *biases], with_causal(mask, q, k) if attrs["causal"] else mask)
        totals = ops.clip(ops.sum(weights, -1, keepdims=True), 1.0)
        means = mean_of(exact_matmul(context, weights, v, (top, third)), divisor=totals)
        if record is not None:
            record["accumulator"] = np.asarray(means, np.int64)
        return requantize(means)

    return run


LOWERINGS: dict[str, Lowering] = {"matmul": _lower_matmul, "attention": _lower_attention}
KERNELS: dict[str, Kernel] = {"matmul": _matmul_kernel, "attention": _attention_kernel}
