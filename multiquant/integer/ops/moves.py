"""Ops that only pick, rearrange or join codes."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from ... import ops
from ...backend_api import Function, is_float
from ...ir.operations import OPERATIONS
from ...ir.resolved import ResolvedNode, refuse
from ..arithmetic import clipped
from ..builder import Builder, Lowering, unscaled
from ..context import Context, Kernel, span_of
from ..program import Value


def _lower_input(builder: Builder, node: ResolvedNode) -> None:
    builder.values[node.name] = builder.any_result(node)


def joined(builder: Builder, node: ResolvedNode, operands: Sequence[Any], start: int = 0) -> tuple[list[Value], Value]:
    """Operands as codes of the node's result, and that result. Further steps are numbered from `start`."""
    computed = [builder.source(x) for x in operands if isinstance(x, str)]
    are_indices = node.grids == (None,) and len(computed) == len(operands) and all(x.scale is None for x in computed)
    result = unscaled(node.results[0], node.shape, computed[0].dtype) if are_indices else builder.any_result(node)
    if result.scale is None and any(x.dtype != result.dtype for x in computed):
        refuse("mixes masks and whole numbers. Convert them to one type first")
    inputs = []
    for index, x in enumerate(operands, start):
        name = f"{node.name}:{index}"
        if isinstance(x, str):
            inputs.append(
                builder.source(x) if result.scale is None else builder.rescaled(name, builder.source(x), result)
            )
            continue
        if np.isnan(x).any():
            refuse("has a constant that is NaN, which no integer stands for. Use a number")
        codes = x if result.scale is None else builder.grid(node, node.grids[0]).codes(np.asarray(x, np.float32))
        inputs.append(
            builder.stored(name, np.asarray(np.clip(np.asarray(codes, np.int64), result.qmin, result.qmax)), result)
        )
    if result.scale is None:
        result = dataclasses.replace(result, qmin=min(x.qmin for x in inputs))
    return inputs, result


def lower_join(builder: Builder, node: ResolvedNode) -> None:
    inputs, result = joined(builder, node, node.operands)
    attrs = {"axis": node.attrs["axis"] % len(result.shape)} if node.attrs else {}
    builder.add(node.name, node.op, inputs, result, attrs)


def _constant_kernel(context: Context) -> Function:
    """A runtime's arithmetic has constants of one code, which is then an attr."""
    value, codes = context.result, context.arrays.get("codes", context.attrs.get("code"))
    centred = np.broadcast_to(np.asarray(codes, np.int64) - value.zero_point, context.attrs["shape"])
    constant = context.device.constant(centred, value.dtype if value.scale is None else "float32")
    return lambda record: constant


def is_table(builder: Builder, node: ResolvedNode) -> bool:
    """Whether the node's values come from a table of positions, on whose grid they stay."""
    return node.graph_name in builder.tables and node.grids == (None,) and is_float(node.dtype)


def lower_take(builder: Builder, node: ResolvedNode) -> None:
    table, indices = node.operands
    if isinstance(table, str):
        x, result = _moved(builder, node)
    elif is_table(builder, node):
        x = builder.stored_finely(f"{node.name}:0", table)
        result = dataclasses.replace(x, name=node.results[0], shape=node.shape)
    else:
        (x,), result = joined(builder, node, [table])
    if isinstance(indices, str):
        places = builder.source(indices)
    else:
        name = f"{node.name}:1"
        places = builder.stored(name, np.asarray(indices), dataclasses.replace(unscaled(name, (), "int64"), qmin=0))
    builder.add(node.name, node.op, [x, places], result, node.attrs)


def _target(builder: Builder, node: ResolvedNode) -> tuple[Value, Value]:
    """Returns the node's input, and a value with the scale and zero point that the result must have."""
    x = builder.source(node.operands[0])
    return x, x if (x.scale is None and node.grids == (None,)) or is_table(builder, node) else builder.result(node)


def _lower_identity(builder: Builder, node: ResolvedNode) -> None:
    if not isinstance(node.operands[0], str):
        refuse("has a value that does not depend on the inputs. Use that value as a constant, or export to ONNX")
    builder.values[node.results[0]] = builder.rescaled(node.results[0], *_target(builder, node))


def _moved(builder: Builder, node: ResolvedNode) -> tuple[Value, Value]:
    """Returns the node's input, requantized to the result's scale, and a result with the same code range."""
    x, target = _target(builder, node)
    if target.binary and node.operation.makes_zeros:
        refuse(f"makes zeros, which binary values lack. Use {builder.override_hint(node.name, 'activations', 'int8')}")
    x = builder.rescaled(f"{node.name}:0", x, target)
    return x, dataclasses.replace(x, name=node.results[0], shape=node.shape, binary=target.binary)


def _lower_move(builder: Builder, node: ResolvedNode) -> None:
    x, result = _moved(builder, node)
    if x.dtype == "bool" and node.dtype != "bool":  # the largest or the smallest of a mask is a number
        name, arrays = f"{node.name}:0", {"multiplier": np.ones(1, np.int32), "offset": np.zeros((), np.int32)}
        x = builder.add(name, "whole", [x], unscaled(name, x.shape, "int64"), {}, arrays)
        result = builder.any_result(node)
    builder.add(node.name, node.op, [x, *builder.others(node)], result, node.attrs)


def unchanged_kernel(context: Context) -> Function:
    """Runs the float op directly on codes, which is exact because the op only selects or rearranges them."""
    return lambda record, *inputs: OPERATIONS[context.step.op].run(*inputs, **context.attrs)


def _lower_pad(builder: Builder, node: ResolvedNode) -> None:
    (x, result), fill = _moved(builder, node), node.attrs["constant_values"]
    code = int(fill if x.scale is None else builder.grid(node, node.grids[0]).codes(np.array(fill, np.float32)))
    result = dataclasses.replace(result, qmin=min(x.qmin, code), qmax=max(x.qmax, code))
    builder.add(node.name, "pad", [x], result, {"pad_width": node.attrs["pad_width"], "code": code})


def _pad_kernel(context: Context) -> Function:
    fill = context.attrs["code"] - context.result.zero_point
    return lambda record, x: ops.pad(x, context.attrs["pad_width"], constant_values=fill)


def _lower_clamp(builder: Builder, node: ResolvedNode, keeps_positive: bool) -> None:
    x, result = _moved(builder, node)
    if x.scale is None and not keeps_positive and x.dtype != "bool":
        arrays = {"multiplier": np.zeros(1, np.int32), "offset": np.zeros((), np.int32)}
        builder.add(node.name, "whole", [x], dataclasses.replace(result, qmin=0, qmax=0), {}, arrays)
        return
    result = dataclasses.replace(
        result, qmin=x.zero_point, qmax=max(x.qmax, x.zero_point) if keeps_positive else x.zero_point
    )
    builder.add(node.name, "clamp", [x], result, {})


def _clamp_kernel(context: Context) -> Function:
    low, high = span_of(context.result)
    return lambda record, x: ops.clip(x, low, high) if context.result.scale is None else clipped(x, low, high)


_MOVES = (
    *(
        "reshape",
        "reshape_along",
        "flatten",
        "transpose",
        "slice",
        "roll",
        "flip",
        "channel_shuffle",
        "depth_to_space",
        "space_to_depth",
    ),
    *("upsample", "resize_nearest", "max_pool2d", "min", "max"),
)
_TAKES = ("take", "take_along")
LOWERINGS: dict[str, Lowering] = {
    "input": _lower_input,
    **{name: _lower_identity for name, op in OPERATIONS.items() if op.is_identity},
    **dict.fromkeys(_MOVES, _lower_move),
    **dict.fromkeys(_TAKES, lower_take),
    "concat": lower_join,
    "pad": _lower_pad,
    "relu": functools.partial(_lower_clamp, keeps_positive=True),
    "zeros_like": functools.partial(_lower_clamp, keeps_positive=False),
}
KERNELS: dict[str, Kernel] = {
    **dict.fromkeys((*_MOVES, *_TAKES, "concat", "maximum", "minimum"), unchanged_kernel),
    "constant": _constant_kernel,
    "pad": _pad_kernel,
    "clamp": _clamp_kernel,
}
