"""The integer form of each graph operation."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .._base.errors import listed
from ..backend_api.dispatch import is_float
from ..ir.operations import OPERATIONS
from ..ops.layers import norm_factor
from ..passes.resolve import NotDeployable, ResolvedGraph, Unit
from .builder import Builder, NoIntegerForm, NoIntegerFormYet, most_shift, refuse, scale_of, value_on
from .lowering_lstm import lower_lstm
from .multipliers import fixed_point
from .program import Program, Value
from .tables import SOFTMAX_ONE, table_of


def lower(resolved: ResolvedGraph) -> Program:
    """The program, or an error that names the nodes which have no integer form."""
    builder, problems = lower_all(resolved)
    if problems:
        raise NotDeployable(listed("This model is not all integers:", problems), builder.has_permanent_problem)
    graph = resolved.graph
    return Program(
        tuple(builder.steps),
        {value.name: value for value in builder.values.values()},
        tuple(node.name for node in graph.inputs),
        tuple(builder.values[name].name for name in graph.outputs),
    )


def lower_all(resolved: ResolvedGraph) -> tuple[Builder, dict[str, str]]:
    """The steps of the units that have an integer form, and for each of the others why it has none."""
    builder, problems = Builder(resolved), {}
    indices = resolved.highest_indices()
    for unit in resolved.units:
        try:
            if unit.call.op == "input" and unit.grids == (None,) and unit.name in indices:
                builder.values[unit.name] = Value(unit.name, unit.node.shape, "int64", None, 0, 0, 2**31 - 1)
                continue
            if unit.results[0] in indices and not unit.moves and unit.call.op != "input":
                refuse("computes indices for an embedding. Do that before the model, or export to ONNX")
            with np.errstate(all="ignore"):
                _LOWERINGS.get(unit.call.op, _unknown)(builder, unit)
        except NoIntegerForm as problem:
            problems[unit.name] = str(problem)
            builder.has_permanent_problem |= bool(str(problem)) and not isinstance(problem, NoIntegerFormYet)
            for name, grid in zip(unit.results, unit.grids, strict=True):
                if grid is not None and grid.is_static_per_tensor:
                    builder.values[name] = value_on(grid, name, unit.node.shape)
    return builder, problems


def _unknown(builder: Builder, unit: Unit) -> None:
    refuse(
        f"is a {unit.call.op}, which has no integer form. Write it with the ops of docs/integers.md, "
        "or export to ONNX, which runs it in float"
    )


def _input(builder: Builder, unit: Unit) -> None:
    if not is_float(unit.node.dtype):
        refuse(f"is of {unit.node.dtype}, and neither quantized nor used as indices. Pass it as floats")
    builder.values[unit.name] = builder.result(unit)


def _layer(builder: Builder, unit: Unit) -> None:
    weights, result = builder.weights(unit, 1), builder.result(unit)
    x = builder.source(unit.call.operands[0])
    scale_of(x)
    if weights.step is None or weights.bias_codes is None:
        refuse("")
    bound = builder.accumulator(weights, x)
    (multiplier,), _, shift = fixed_point(
        [np.float64(weights.step) / scale_of(result)], [bound], most_shift=most_shift(result, bound)
    )
    bits = 32 if bound.max() < 2**31 and max(x._max_offset, np.abs(weights.centred).max()) < 256 else 64
    arrays = {
        "weight": weights.codes,
        "weight_zero_point": weights.zero_point,
        "bias": weights.bias_codes.astype(f"int{bits}"),
        "multiplier": multiplier,
        "shift": shift,
    }
    builder.add(unit.name, unit.call.op, [x], result, unit.call.attrs | {"accumulator_bits": bits}, arrays)


def _embedding(builder: Builder, unit: Unit) -> None:
    weights, result = builder.weights(unit, 1), builder.result(unit)
    x = builder.source(unit.call.operands[0])
    if x.scale is not None:
        refuse("looks up rows by a quantized value. Give the indices an input of their own")
    bound = np.abs(weights.centred).max(0)
    (multiplier,), _, shift = fixed_point(
        [np.float64(weights.scale) / scale_of(result)], [bound], most_shift=most_shift(result, bound)
    )
    arrays = {
        "weight": weights.codes,
        "weight_zero_point": weights.zero_point,
        "multiplier": multiplier,
        "shift": shift,
    }
    builder.add(unit.name, "embedding", [x], result, {}, arrays)


def _add(builder: Builder, unit: Unit) -> None:
    signs = {"add": (1.0, 1.0), "subtract": (1.0, -1.0), "negative": (-1.0,)}[unit.call.op]
    terms = list(zip(unit.call.operands, signs, strict=True))
    offset = sum(np.float64(x) * sign for x, sign in terms if not isinstance(x, str))
    result, factors = builder.result(unit), [sign for x, sign in terms if isinstance(x, str)]
    builder.affine(unit.name, list(map(builder.source, unit.sources)), factors, offset, result)


def _multiply(builder: Builder, unit: Unit) -> None:
    result, inputs = builder.result(unit), list(map(builder.source, unit.sources))
    if len(inputs) == 1:
        factor = next(x for x in unit.call.operands if not isinstance(x, str))
        builder.affine(unit.name, inputs, [factor], 0.0, result)
        return
    bound, ratio = math.prod(x._max_offset for x in inputs), math.prod(map(scale_of, inputs)) / scale_of(result)
    (multiplier,), _, shift = fixed_point([ratio], [bound], most_shift=most_shift(result, bound))
    builder.add(unit.name, "multiply", inputs, result, {}, {"multiplier": multiplier, "shift": shift})


def _divide(builder: Builder, unit: Unit) -> None:
    x, divisor = unit.call.operands
    if isinstance(divisor, str):
        _table(builder, unit)
    else:
        result = builder.result(unit)
        builder.affine(unit.name, [builder.source(x)], [1 / np.float64(divisor)], 0.0, result)


def _batch_norm(builder: Builder, unit: Unit) -> None:
    x, gamma, beta, mean, variance = unit.call.operands
    factor, result = np.float64(norm_factor(gamma, variance, unit.call.attrs["eps"])), builder.result(unit)
    builder.affine(unit.name, [builder.source(x)], [factor], beta - mean * factor, result)


def _table(builder: Builder, unit: Unit) -> None:
    call = unit.call
    if len(set(unit.sources)) > 1 or any(np.size(x) > 1 for x in call.operands):
        refuse(f"is a {call.op} of several tensors, and a look-up table takes one. Export to ONNX, which has float")
    result, x = builder.result(unit), builder.source(unit.sources[0])
    if len(x.shape) != len(result.shape):
        refuse("has a constant with more axes than its input. Give it as a number")

    def function(values: Any) -> Any:
        operands = [values if isinstance(a, str) else None if a is None else float(np.sum(a)) for a in call.operands]
        return OPERATIONS[call.op].run(*operands, **call.attrs)

    table = table_of(function, x, builder.grid(unit, unit.grids[0]), result)
    if table is None:
        refuse(
            f"is not defined for all of {x.name!r}'s range. Put ops.relu, ops.abs or ops.clip before it",
            permanent=False,
        )
    builder.add(unit.name, "table", [x], result, {"first": x.qmin}, {"table": table})


def _extreme(builder: Builder, unit: Unit) -> None:
    if len(unit.sources) == 1:
        _table(builder, unit)
    else:
        _join(builder, unit)


def _join(builder: Builder, unit: Unit) -> None:
    inputs = list(map(builder.source, unit.call.operands))
    if all(x.scale is None for x in inputs):
        result = dataclasses.replace(inputs[0], name=unit.results[0], shape=unit.node.shape)
    else:
        result = builder.result(unit)
        inputs = [builder.rescaled(f"{unit.name}:{index}", x, result) for index, x in enumerate(inputs)]
    attrs = {"axis": unit.call.attrs["axis"] % len(result.shape)} if unit.call.op == "concat" else {}
    builder.add(unit.name, unit.call.op, inputs, result, attrs)


def _move(builder: Builder, unit: Unit) -> None:
    op, attrs, x = unit.call.op, dict(unit.call.attrs), builder.source(unit.call.operands[0])
    fill, name = attrs.pop("constant_values", 0), unit.results[0]
    target = x if x.scale is None and unit.grids == (None,) else builder.result(unit)
    if target.binary and op in ("pad", "relu", "zeros_like"):
        refuse(f"makes zeros, which binary values lack. Use {builder.fix(unit.name, 'activations', 'int8')}")
    x = builder.rescaled(name if op == "identity" else f"{unit.name}:0", x, target)
    if op == "identity":
        builder.values[name] = x
        return
    low, high, zero = x.qmin, x.qmax, x.zero_point
    if op == "pad":
        code = fill if x.scale is None else builder.grid(unit, unit.grids[0]).codes(np.array(fill, np.float32))
        attrs["code"] = int(code)
        low, high = min(low, attrs["code"]), max(high, attrs["code"])
    elif op in ("relu", "zeros_like"):
        op, low, high = "clamp", zero, high if op == "relu" else zero
    result = dataclasses.replace(x, name=name, shape=unit.node.shape, qmin=low, qmax=high, binary=target.binary)
    builder.add(unit.name, op, [x], result, attrs)


def _average(builder: Builder, unit: Unit) -> None:
    result, x = builder.result(unit), builder.source(unit.call.operands[0])
    # The number of values is known only at run time, so the multiplier leaves room for millions.
    (multiplier,), _, shift = fixed_point([scale_of(x) / scale_of(result)], [x._max_offset], most_shift=36, bits=23)
    builder.add(unit.name, unit.call.op, [x], result, unit.call.attrs, {"multiplier": multiplier, "shift": shift})


def _softmax(builder: Builder, unit: Unit) -> None:
    result = builder.result(unit)
    if unit.sources[0] not in builder.values:
        refuse("takes float scores, as masked ones are. Export to ONNX, which has float")
    x = builder.source(unit.call.operands[0])
    table = np.rint(np.exp(-np.arange(x.qmax - x.qmin + 1) * scale_of(x)) * SOFTMAX_ONE).astype(np.int32)
    (multiplier,), _, shift = fixed_point([1 / scale_of(result)], [SOFTMAX_ONE], most_shift=16)
    arrays = {"table": table, "multiplier": multiplier, "shift": shift}
    builder.add(unit.name, "softmax", [x], result, unit.call.attrs, arrays)


_FUNCTIONS = ("relu6", "gelu", "silu", "hardswish", "sigmoid", "tanh", "exp", "log", "sqrt", "abs", "sign")
_MOVES = ("identity", "reshape", "flatten", "transpose", "slice", "pad", "upsample", "max_pool2d", "min", "max")
_LOWERINGS: dict[str, Callable[[Builder, Unit], None]] = {
    "input": _input,
    **dict.fromkeys(("linear", "conv1d", "conv2d"), _layer),
    "embedding": _embedding,
    "lstm": lower_lstm,
    **dict.fromkeys(("add", "subtract", "negative"), _add),
    "multiply": _multiply,
    "divide": _divide,
    "batch_norm": _batch_norm,
    **dict.fromkeys((*_FUNCTIONS, "round", "floor", "power", "clip"), _table),
    **dict.fromkeys(("maximum", "minimum"), _extreme),
    "concat": _join,
    **dict.fromkeys((*_MOVES, "relu", "zeros_like"), _move),
    **dict.fromkeys(("avg_pool2d", "mean", "sum"), _average),
    "softmax": _softmax,
}
