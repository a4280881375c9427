"""Ops that only pick, rearrange or join codes."""

import dataclasses
import functools

import numpy as np

from ... import ops
from ...backend_api import Function, is_float
from ...ir.operations import OPERATIONS
from ...ir.resolved import ResolvedNode, refuse
from ..arithmetic import clipped
from ..builder import Builder, Lowering
from ..context import Context, Kernel, span_of
from ..program import Value


def _lower_input(builder: Builder, node: ResolvedNode) -> None:
    if not is_float(node.dtype):
        refuse(f"is of {node.dtype}, and neither quantized nor used as indices. Pass it as floats")
    builder.values[node.name] = builder.result(node)


def lower_join(builder: Builder, node: ResolvedNode) -> None:
    inputs = list(map(builder.source, node.operands))
    if all(x.scale is None for x in inputs):
        result = dataclasses.replace(inputs[0], name=node.results[0], shape=node.shape)
    else:
        result = builder.result(node)
        inputs = [builder.rescaled(f"{node.name}:{index}", x, result) for index, x in enumerate(inputs)]
    attrs = {"axis": node.attrs["axis"] % len(result.shape)} if node.attrs else {}
    builder.add(node.name, node.op, inputs, result, attrs)


def _target(builder: Builder, node: ResolvedNode) -> tuple[Value, Value]:
    """Returns the node's input, and a value with the scale and zero point that the result must have."""
    x = builder.source(node.operands[0])
    return x, x if x.scale is None and node.grids == (None,) else builder.result(node)


def _lower_identity(builder: Builder, node: ResolvedNode) -> None:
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
    builder.add(node.name, node.op, [x], result, node.attrs)


def _unchanged_kernel(context: Context) -> Function:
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
    result = dataclasses.replace(
        result, qmin=x.zero_point, qmax=max(x.qmax, x.zero_point) if keeps_positive else x.zero_point
    )
    builder.add(node.name, "clamp", [x], result, {})


def _clamp_kernel(context: Context) -> Function:
    low, high = span_of(context.result)
    return lambda record, x: ops.clip(x, low, high) if context.result.scale is None else clipped(x, low, high)


_MOVES = ("reshape", "flatten", "transpose", "slice", "roll", "upsample", "max_pool2d", "min", "max")
LOWERINGS: dict[str, Lowering] = {
    "input": _lower_input,
    **{name: _lower_identity for name, op in OPERATIONS.items() if op.is_identity},
    **dict.fromkeys(_MOVES, _lower_move),
    "concat": lower_join,
    "pad": _lower_pad,
    "relu": functools.partial(_lower_clamp, keeps_positive=True),
    "zeros_like": functools.partial(_lower_clamp, keeps_positive=False),
}
KERNELS: dict[str, Kernel] = {
    **dict.fromkeys((*_MOVES, "concat", "maximum", "minimum"), _unchanged_kernel),
    "pad": _pad_kernel,
    "clamp": _clamp_kernel,
}
