"""How TFLite stores codes, and the scales, biases and sizes that all its kernels can take."""

import numpy as np

from ...backend_api import Array
from ...ir.resolved import ResolvedNode, refuse
from ..builder import scale_of
from ..program import Value

# XNNPACK takes multipliers from 2^-32 to below 256, and the 16-bit kernels below 128. A dead layer's lie outside.
_LEAST_MULTIPLIER, _MOST_MULTIPLIER, _MOST_WIDE_MULTIPLIER = 2.0**-31, 255.5, 127.5
# Kernels hold accumulator * multiplier in int32 before they clip it, some of them times up to 2.
_MOST_STEPS = 2**30 - 2**16
_MOST_WIDE_BIAS = 2**39 - 2**20  # an Ethos-U has 40 bits for it
# The only scale and stored zero point that these operators can give, at 8 bits and at 16.
FIXED_GRIDS = {"sigmoid": ((2.0**-8, -128), (2.0**-15, 0)), "tanh": ((2.0**-7, 0), (2.0**-15, 0))}
_MOST_RATIO = 2**13  # of an input's scale to the result's, beyond which a kernel overflows
_MOST_DRIFT = 0.5
HAVE_OPERATORS = ("sigmoid", "tanh", "silu", "hardswish", "leaky_relu", "abs")
# An 8-bit code less its zero point, times this, fits 16 bits.
WIDENING = 128


def is_wide(value: Value) -> bool:
    return value.dtype not in ("int8", "uint8")


def stored_zero_point(value: Value) -> int:
    return value.zero_point - 128 * (value.dtype == "uint8")


def fitted_layer(codes: Array, scale: Array, bias: Array, x: Value, result: Value) -> tuple[Array, Array, Array]:
    """A layer's weight codes (inputs, outputs), their scales and its bias codes, as they go into the file.

    They are the given ones, except in channels that are all but dead or always saturated.
    """
    span, unit = 2**16 if is_wide(x) else 2**8, scale_of(result) / scale_of(x)
    given, is_uniform = np.asarray(scale, np.float64) / unit, not np.ptp(scale)
    sums = (span - 1.0) * np.abs(codes).sum(0, np.float64)
    # A bias that saturates the output for any input can be smaller.
    reach = sums + np.ceil(span / np.minimum(given, 1))
    bias = np.clip(bias, -reach, reach)
    if not is_wide(x) and (sums + np.abs(bias)).max() >= 2**31:
        refuse("has sums that int32 cannot hold. Give it or its input fewer bits", permanent=False)
    least = np.maximum(_LEAST_MULTIPLIER, given * np.abs(bias) / _MOST_WIDE_BIAS)
    most = _MOST_STEPS / np.maximum(sums + np.abs(bias), 1)
    most = np.minimum(most, _MOST_WIDE_MULTIPLIER if is_wide(x) else _MOST_MULTIPLIER)
    if is_wide(x):  # a sound layer's bound can be that far above its sums, so only a dead one's is lowered
        most = np.where(given > _MOST_WIDE_MULTIPLIER, most, np.inf)
    multiplier = np.minimum(np.maximum(given, least.max() if is_uniform else least), most.min() if is_uniform else most)
    if (multiplier > given).any():
        share = np.minimum(given / multiplier, 1)
        codes, bias = np.rint(codes * share), np.rint(bias * share)
    return (
        codes.astype(np.int8),
        (multiplier * unit).astype(np.float32),
        bias.astype("int64" if is_wide(x) else "int32"),
    )


def has_fixed_grid(result: Value, op: str) -> bool:
    return (result.scale, stored_zero_point(result)) == FIXED_GRIDS[op][is_wide(result)]


def has_operator(node: ResolvedNode, x: Value, result: Value) -> bool:
    ratio = scale_of(x) / scale_of(result)
    if node.op in FIXED_GRIDS:
        return has_fixed_grid(result, node.op) and (
            2.0**-29 < scale_of(x) < 1 if is_wide(x) else 2.0**-25 < scale_of(x) < 4
        )
    if node.op == "hardswish":
        return not is_wide(x) and 2.0**-8 < ratio < 127 and 2.0**-20 < scale_of(x) < 2.0**10
    return node.op in ("leaky_relu", "abs") and ratio * max(1, abs(node.attrs.get("slope", 1))) < _MOST_RATIO


def check_sum(count: int, x: Value) -> None:
    if count * max(x._max_offset, 128) >= 2**31:
        refuse(
            f"adds up {count:,} values, which overflows int32 in the runtime. Give its input 8 bits, or use two steps"
        )


def check_resize(x: Value, result: Value) -> None:
    """The integer kernel steps through the input by a ratio of 10 bits, whose error adds up along a row."""
    for old, new in zip(x.shape[1:3], result.shape[1:3], strict=True):
        if old and new and abs((1024 * old + new // 2) // new * new / 1024 - old) >= _MOST_DRIFT:
            refuse(f"resizes from {old} to {new}, at which the runtime is over half a pixel off. Resize in two steps")
