"""Functions of one tensor in TFLite. Where the runtime has an operator, the table holds that operator's results."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...backend_api import Array
from ...ir.operations import OPERATIONS
from ...ir.resolved import ResolvedNode, refuse
from ..builder import scale_of
from ..ops import LOWERINGS as PLAIN
from ..ops.elementwise import lower_table
from ..program import Value
from . import gemmlowp
from .tflite_limits import is_wide, stored_zero_point

# The only scale and stored zero point that these operators can give, at 8 bits and at 16.
_FIXED_GRIDS = {"sigmoid": ((2.0**-8, -128), (2.0**-15, 0)), "tanh": ((2.0**-7, 0), (2.0**-15, 0))}
_MOST_RATIO = 2**13  # of an input's scale to the result's, beyond which a kernel overflows
_MOST_DRIFT = 0.5


def has_fixed_grid(result: Value, op: str) -> bool:
    return (result.scale, stored_zero_point(result)) == _FIXED_GRIDS[op][is_wide(result)]


def has_operator(node: ResolvedNode, x: Value, result: Value) -> bool:
    ratio = scale_of(x) / scale_of(result)
    if node.op in _FIXED_GRIDS:
        return has_fixed_grid(result, node.op) and 2.0**-25 < scale_of(x) < (1 if is_wide(x) else 4)
    if node.op == "hardswish":
        return not is_wide(x) and 2.0**-8 < ratio < 127 and 2.0**-20 < scale_of(x) < 2.0**10
    return node.op in ("leaky_relu", "abs") and ratio * max(1, abs(node.attrs.get("slope", 1))) < _MOST_RATIO


def on_reference_kernels(node: ResolvedNode, x: Value, result: Value) -> Array | None:
    if not has_operator(node, x, result):
        return None
    steps, scale, unit = np.arange(x.qmin, x.qmax + 1.0) - x.zero_point, np.float32(x.scale), np.float32(result.scale)
    if node.op in _FIXED_GRIDS and is_wide(x):
        return gemmlowp.wide_sigmoid(steps, float(scale), as_tanh=node.op == "tanh")
    if node.op in _FIXED_GRIDS:
        return (gemmlowp.tanh if node.op == "tanh" else gemmlowp.sigmoid)(steps, float(scale))
    if node.op == "hardswish":
        return gemmlowp.hardswish(steps, float(scale), float(unit))
    if node.op == "abs":
        return gemmlowp.scaled(np.abs(steps), float(scale) / float(unit))
    below = gemmlowp.scaled(steps, scale * np.float32(node.attrs["slope"]) / unit)
    return np.where(steps < 0, below, gemmlowp.scaled(steps, scale / unit))


def check_resize(x: Value, result: Value) -> None:
    """The integer kernel steps through the input by a ratio of 10 bits, whose error adds up along a row."""
    for old, new in zip(x.shape[1:3], result.shape[1:3], strict=True):
        if old and new and abs((1024 * old + new // 2) // new * new / 1024 - old) >= _MOST_DRIFT:
            refuse(f"resizes from {old} to {new}, at which the runtime is over half a pixel off. Resize in two steps")


def _by_operator(builder: Any, node: ResolvedNode, name: str, x: Value, result: Value) -> bool:
    """Add the step of the runtime's own operator, if it has one for these values."""
    inner = dataclasses.replace(result, dtype="int16", scale=scale_of(result) / 128, zero_point=0)
    is_mixed = is_wide(x) != is_wide(result)
    probe = dataclasses.replace(x, dtype="int16", scale=scale_of(x) / 128) if is_mixed and not is_wide(x) else x
    if not has_operator(node, probe, inner if is_mixed and is_wide(x) else result):
        return False

    def emit(name: str, inputs: Sequence[Value], result: Value) -> Value:
        table = np.clip(builder.function(node, inputs[0], result) + result.zero_point, result.qmin, result.qmax)
        hints = {"function": node.op} | node.attrs
        attrs = {"first": inputs[0].qmin}
        return builder.add(name, "table", inputs, result, attrs, {"table": table.astype(result.dtype)}, hints)

    builder.at_one_width(name, [x], result, emit)
    return True


def _by_gather(builder: Any, node: ResolvedNode) -> None:
    if is_wide(builder.result(node)):
        fix = builder.override_hint(node.name, "activations", "uint8")
        refuse(f"is a {node.op}, for which TFLite has no 16-bit operator. Use {fix}")
    sources = {name: builder.narrowed(f"{node.name}:narrow", builder.source(name)).name for name in node.sources[:1]}
    operands = tuple(sources.get(x, x) if isinstance(x, str) else x for x in node.operands)
    lower_table(builder, dataclasses.replace(node, operands=operands))


def _lower_function(builder: Any, node: ResolvedNode) -> None:
    result, x = builder.result(node), builder.source(node.sources[0])
    if not _by_operator(builder, node, node.name, x, result):
        _by_gather(builder, node)


def _lower_silu(builder: Any, node: ResolvedNode) -> None:
    result, x = builder.result(node), builder.source(node.sources[0])
    name, scale = f"{node.name}:sigmoid", _FIXED_GRIDS["sigmoid"][is_wide(x)][0]
    dtype, low, high = ("int16", -(2**15), 2**15 - 1) if is_wide(x) else ("uint8", 0, 255)
    gate = Value(name, x.shape, dtype, scale, 0, low, high)
    if _by_operator(builder, dataclasses.replace(node, op="sigmoid"), name, x, gate):
        builder.at_one_width(node.name, [x, gate], result, builder.product)
    else:
        _by_gather(builder, node)


def _lower_hardswish(builder: Any, node: ResolvedNode) -> None:
    result, x = builder.result(node), builder.source(node.sources[0])
    if not is_wide(x) and not is_wide(result):
        _lower_function(builder, node)
        return
    gate = Value(f"{node.name}:gate", x.shape, "int16", 1 / 32767, 0, 0, 32767)
    gate = dataclasses.replace(gate, scale=float(np.float32(gate.scale)))
    builder.at_one_width(node.name, [x, builder.affine(gate.name, [x], [1 / 6], 0.5, gate)], result, builder.product)


def _lower_power(builder: Any, node: ResolvedNode) -> None:
    base, exponent = node.operands
    if isinstance(exponent, str) or np.ndim(exponent) or exponent != 2:
        _by_gather(builder, node)
    else:
        result = builder.result(node)
        builder.at_one_width(node.name, [builder.source(base)] * 2, result, builder.product)


def _lower_clip(builder: Any, node: ResolvedNode) -> None:
    """A clip to numbers is a requantization with narrower limits."""
    if len(node.sources) > 1 or any(np.ndim(x) for x in node.operands) or node.fused:
        (_by_gather if len(node.sources) == 1 else PLAIN[node.op])(builder, node)
        return
    ends = np.array([-np.inf, np.inf], np.float32)
    ends = node.operation.run(*(ends if isinstance(x, str) else x for x in node.operands), **node.attrs)
    if np.isnan(ends).any() or (node.op == "clip" and not isinstance(node.operands[0], str)):
        _by_gather(builder, node)
        return
    low, high = builder.grid(node, node.grids[0]).codes(ends).tolist()
    result = dataclasses.replace(builder.result(node), qmin=low, qmax=high)
    builder.affine(node.name, [builder.source(node.sources[0])], [1.0], 0.0, result)


def _lower_divide(builder: Any, node: ResolvedNode) -> None:
    (_by_gather if isinstance(node.operands[1], str) else PLAIN["divide"])(builder, node)


LOWERINGS: dict[str, Any] = {
    **{name: _lower_function for name in OPERATIONS if PLAIN.get(name) is lower_table},
    **dict.fromkeys(("relu6", "clip", "maximum", "minimum"), _lower_clip),
    "silu": _lower_silu,
    "hardswish": _lower_hardswish,
    "power": _lower_power,
    "divide": _lower_divide,
}
