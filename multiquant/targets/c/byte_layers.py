"""The calls of the fast kernels, for layers whose weights, inputs and results have up to 8 bits."""

import dataclasses

import numpy as np

from ...backend_api import Array
from ...integer.multipliers import sum_bound
from ...integer.program import Step
from ...quant.scheme import Scheme
from ..memory_plan import aligned
from ..storage import LANES, has_depthwise_rows
from .packing import streams
from .plan import Block, Call, Codes, Fields, Place, Table
from .windows import Window

_INT32, _PIXELS_AT_ONCE = 2**31, 4
# The kernels take the upper word of a product, and shift it by at least 1. A larger shift would overflow their offset.
_LEAST_SHIFT, _MOST_SHIFT = 33, 54


@dataclasses.dataclass(frozen=True)
class ByteLayer:
    call: Call
    scratch: Block
    lead: int


def has_odd_codes(scheme: Scheme) -> bool:
    """Binary and DoReFa weights skip the even codes."""
    return scheme.qmax - scheme.qmin >= 2**scheme.bits


def byte_layer(step: Step, scheme: Scheme, x: Codes, y: Codes, window: Window) -> ByteLayer | None:
    """None if the layer needs the general kernel."""
    weights = step.arrays["weight"].astype(np.int32).reshape(-1, window.out_channels)
    is_odd = has_odd_codes(scheme) and (weights & 1).all()
    numbers = weights >> 1 if is_odd else weights
    bits = max(scheme.bits, max(~int(numbers.min()), int(numbers.max())).bit_length() + 1)
    excess = 8 - bits - int(is_odd)
    if x.width > 1 or y.width > 1 or y.value.binary or scheme.has_zero_point or scheme.qmin >= 0 or excess < 0:
        return None

    is_depthwise = has_depthwise_rows(step.arrays["weight"].shape, window.groups)
    if is_depthwise:
        rows, sums = numbers.reshape(len(numbers), -1, LANES).transpose(1, 0, 2).reshape(-1, LANES * len(numbers)), None
    else:
        rows = np.pad(numbers.T, ((0, 0), (0, -len(numbers) % LANES)))
        sums = (2 * rows + 1 if is_odd else rows).sum(1)
    bias = step.arrays["bias"].astype(np.int64)
    stored_bias, products = bias - x.zero_point * weights.sum(0), 256 * (np.abs(weights).sum(0) + LANES)
    scaling = _scaling(step, bias, sum_bound(weights, -x.value._max_offset, x.value._max_offset), scheme)
    if scaling is None or max((products << excess).max(), (np.abs(stored_bias) + 2 * products).max()) >= _INT32:
        return None

    depth, (scales, needs) = rows.shape[1], scaling
    if is_depthwise:
        kernel, size, lead = "depthwise_bytes", 5 * depth + window.channels, window.lead(x, y, _PIXELS_AT_ONCE)
    elif window.pixels == window.groups == 1:
        kernel, size, lead = "dense_bytes", 4 * aligned(depth), 0
    else:
        kernel, size = "convolve_bytes", 10 * aligned(depth)
        lead = window.lead(x, y, _PIXELS_AT_ONCE, reads_first=window.groups == 1)
    scratch = Block(size)
    fields = scales | y.limits
    fields |= {"input": Place(x.block), "output": Place(y.block), "scratch": Place(scratch)}
    fields |= {"weights": streams(rows, bits), "bias": Table(stored_bias.astype(np.int32), 4 * bias.size, sums)}
    fields |= {"depth": depth, "bits": bits, "odd_bit": int(is_odd) << excess, "excess": excess}
    fields |= {"input_zero_point": x.zero_point, "output_zero_point": y.zero_point, "shape": dataclasses.asdict(window)}
    return ByteLayer(Call(kernel, fields, needs | {"HAS_PACKED_WEIGHTS": int(bits < 8)}), scratch, lead)


def _scaling(step: Step, bias: Array, reach: Array, scheme: Scheme) -> tuple[Fields, dict[str, int]] | None:
    """The step's own multipliers over a shift of at least 33. What they cannot take of that is a shift of the sum."""
    multipliers, shifts = (step.arrays[name].astype(np.int64) for name in ("multiplier", "shift"))
    missing = np.maximum(_LEAST_SHIFT - shifts, 0)
    raised = np.where(multipliers > 0, np.minimum(missing, 31 - np.frexp(multipliers)[1]), missing)
    left = missing - raised
    if multipliers.min() < 0 or shifts.max() > _MOST_SHIFT or np.ldexp(np.abs(bias) + reach, left).max() >= _INT32:
        return None
    pairs = np.stack([multipliers << raised, np.where(left > 0, -left, shifts + missing - 32)])
    pairs = pairs[:, :1] if (pairs[:, 0] == pairs.T).all() else pairs
    most = pairs.shape[1] if scheme.granularity == "tensor" and step.op == "linear" else len(bias)
    fields = {
        "multipliers": Table(pairs[0].astype(np.int32), 4 * most),
        "shifts": Table(pairs[1].astype(np.int8), most),
        "scale_step": pairs.shape[1] > 1,
    }
    has_ties = _can_tie(multipliers, shifts, bias - reach, bias + reach)
    return fields, {"HAS_LEFT_SHIFTS": int(left.any()), "HAS_TIES": int(has_ties)}


def _can_tie(multipliers: Array, shifts: Array, low: Array, high: Array) -> bool:
    """Whether some sum from `low` to `high` gives an exact half that is not clipped anyway.

    With an odd multiplier, the sum must be an odd multiple of 2^(shift - 1), and the result is at least half the
    multiplier. A multiplier is even only if it is 0 or its shift is.
    """
    unit = 1 << np.maximum(shifts - 1, 0)
    first = -(-low // unit) | 1
    return bool(((shifts > 0) & (multipliers < 2**10) & (first * unit <= high)).any())
