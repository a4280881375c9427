"""Functions of one tensor in TFLite. Where the runtime has an operator, the table holds that operator's results."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from ...backend_api import is_float
from ...ir.operations import OPERATIONS
from ...ir.resolved import ResolvedNode, refuse
from ..builder import Lowering, scale_of
from ..ops import LOWERINGS as PLAIN
from ..ops.elementwise import is_function_of_one, lower_table
from ..program import Value
from .tflite_builder import TfliteBuilder
from .tflite_limits import FIXED_GRIDS, HAVE_OPERATORS, WIDENING, has_operator, is_wide


def _by_operator(builder: TfliteBuilder, node: ResolvedNode, name: str, x: Value, result: Value) -> bool:
    """Add the step of the runtime's own operator, if it has one for these values."""
    inner = dataclasses.replace(result, dtype="int16", scale=scale_of(result) / WIDENING, zero_point=0)
    is_mixed = is_wide(x) != is_wide(result)
    probe = dataclasses.replace(x, dtype="int16", scale=scale_of(x) / WIDENING) if is_mixed and not is_wide(x) else x
    if not has_operator(node, probe, inner if is_mixed and is_wide(x) else result):
        return False

    def emit(name: str, inputs: Sequence[Value], result: Value) -> Value:
        table = np.clip(builder.function(node, inputs[0], result) + result.zero_point, result.qmin, result.qmax)
        hints = {"function": node.op} | node.attrs
        attrs = {"first": inputs[0].qmin}
        return builder.add(name, "table", inputs, result, attrs, {"table": table.astype(result.dtype)}, hints)

    builder.at_one_width(name, [x], result, emit)
    return True


def _by_gather(builder: TfliteBuilder, node: ResolvedNode) -> None:
    if is_wide(builder.result(node)) and not builder.has_wide_tables:
        fix = builder.override_hint(node.name, "activations", "uint8")
        if node.op in HAVE_OPERATORS:
            scale = builder.source(node.sources[0]).scale
            text = f"has an input in steps of {scale:.2g}, or a range of its own, which the 16-bit operator cannot take"
            refuse(f"{text}. Calibrate on other data, or use {fix}", permanent=False)
        refuse(f"is a {node.op}, for which TFLite has no 16-bit operator. Use {fix}")
    lower_table(builder, node)


def _lower_function(builder: TfliteBuilder, node: ResolvedNode) -> None:
    result, x = builder.result(node), builder.source(node.sources[0])
    if not _by_operator(builder, node, node.name, x, result):
        _by_gather(builder, node)


def _lower_silu(builder: TfliteBuilder, node: ResolvedNode) -> None:
    result, x = builder.result(node), builder.source(node.sources[0])
    name, scale = f"{node.name}:sigmoid", FIXED_GRIDS["sigmoid"][is_wide(x)][0]
    dtype, low, high = ("int16", -(2**15), 2**15 - 1) if is_wide(x) else ("uint8", 0, 255)
    gate = Value(name, x.shape, dtype, scale, 0, low, high)
    if _by_operator(builder, dataclasses.replace(node, op="sigmoid"), name, x, gate):
        builder.at_one_width(node.name, [x, gate], result, builder.product)
    else:
        _by_gather(builder, node)


def _lower_hardswish(builder: TfliteBuilder, node: ResolvedNode) -> None:
    result, x = builder.result(node), builder.source(node.sources[0])
    if not is_wide(x) and not is_wide(result):
        _lower_function(builder, node)
        return
    gate = Value(f"{node.name}:gate", x.shape, "int16", 1 / 32767, 0, 0, 32767)
    gate = dataclasses.replace(gate, scale=float(np.float32(gate.scale)))
    builder.at_one_width(node.name, [x, builder.affine(gate.name, [x], [1 / 6], 0.5, gate)], result, builder.product)


def _lower_power(builder: TfliteBuilder, node: ResolvedNode) -> None:
    base, exponent = node.operands
    if isinstance(exponent, str) or np.ndim(exponent) or exponent != 2:
        _by_gather(builder, node)
    else:
        result = builder.result(node)
        builder.at_one_width(node.name, [builder.source(base)] * 2, result, builder.product)


def _lower_clip(builder: TfliteBuilder, node: ResolvedNode) -> None:
    """A clip to numbers is a requantization with narrower limits."""
    if len(node.sources) > 1 or not is_function_of_one(node) or not is_float(node.dtype):
        PLAIN[node.op](builder, node)
        return
    if any(np.ndim(x) for x in node.operands) or node.fused:
        _by_gather(builder, node)
        return
    ends = np.array([-np.inf, np.inf], np.float32)
    ends = node.operation.run(*(ends if isinstance(x, str) else x for x in node.operands), **node.attrs)
    if np.isnan(ends).any() or (node.op == "clip" and not isinstance(node.operands[0], str)):
        _by_gather(builder, node)
        return
    low, high = builder.grid(node, node.grids[0]).codes(ends).tolist()
    result = dataclasses.replace(builder.result(node), qmin=low, qmax=high)
    builder.affine(node.name, [builder.source(node.sources[0])], [1.0], 0.0, result)


def _lower_divide(builder: TfliteBuilder, node: ResolvedNode) -> None:
    is_table = isinstance(node.operands[1], str) and is_function_of_one(node)
    if isinstance(node.operands[1], str) and not is_table and not builder.HAS_FLOATS:
        refuse(
            "divides by a tensor, for which the runtime has no safe integer operator. Use the target 'c' or 'litert'"
        )
    (_by_gather if is_table else PLAIN["divide"])(builder, node)


LOWERINGS: dict[str, Lowering] = {
    **{name: _lower_function for name in OPERATIONS if PLAIN.get(name) is lower_table},
    **dict.fromkeys(("relu6", "clip", "maximum", "minimum"), _lower_clip),
    "silu": _lower_silu,
    "hardswish": _lower_hardswish,
    "power": _lower_power,
    "divide": _lower_divide,
}
