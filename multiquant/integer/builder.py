"""What lowering an operation works with: the values made so far, and ways to add a step."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from ..backend_api.contract import Array
from ..passes.resolve import ResolvedGraph, Unit
from ..quant.codes import Grid, Weights, code_dtype
from .multipliers import fixed_point, sum_bound
from .program import Step, Value

# Up to this shift, a product that does not saturate an 8-bit output is exact in float64, which is faster.
_NARROW_SHIFT, _WIDE_SHIFT = 44, 61
_LINEAR_SHIFT = 32


class NoIntegerForm(Exception):
    """Why a node cannot be lowered, and what to do. It is empty if an earlier node is to blame."""


class NoIntegerFormYet(NoIntegerForm):
    """The same, where other ranges or weights might have one."""


def refuse(problem: str, permanent: bool = True) -> NoReturn:
    raise (NoIntegerForm if permanent else NoIntegerFormYet)(problem)


def value_on(grid: Grid, name: str, shape: tuple[int | None, ...]) -> Value:
    low, high = grid.scheme.qmin, grid.scheme.qmax
    return Value(name, shape, code_dtype(low, high), float(grid.scale), int(grid.zero_point), low, high, grid.is_binary)


def scale_of(value: Value) -> float:
    if value.scale is None:
        refuse("computes with whole numbers that have no scale. Pass that input as floats")
    return value.scale


def limits(value: Value) -> dict[str, Any]:
    return {"zero_point": value.zero_point, "min": value.qmin, "max": value.qmax, "binary": value.binary}


def most_shift(result: Value, bound: Any) -> int:
    return _NARROW_SHIFT if result._max_offset < 256 and np.max(bound) < 2**31 else _WIDE_SHIFT


class Builder:
    def __init__(self, resolved: ResolvedGraph) -> None:
        self.fix = resolved.fix
        self.has_permanent_problem = False
        self.steps: list[Step] = []
        self.values: dict[str, Value] = {}  # by the name of a result; one that changes nothing gives its source's

    def source(self, operand: Any) -> Value:
        if not isinstance(operand, str):
            refuse("has a constant where an integer runtime needs a computed tensor. Export to ONNX, which has float")
        return self.values.get(operand) or refuse("")

    def grid(self, unit: Unit, grid: Grid | None) -> Grid:
        fix = self.fix(unit.name, "activations", "uint8")
        if grid is None:
            refuse(f"has a float output. Use mq.quantize, or {fix}")
        if not grid.is_static_per_tensor:
            how = "is measured at each call" if grid.scheme.range_update == "per_call" else "differs by channel"
            refuse(f"has an output whose range {how}. For one stored range, use {fix}")
        return grid

    def result(self, unit: Unit) -> Value:
        """The unit's output, narrowed to what a fused ReLU leaves."""
        grid = self.grid(unit, unit.grids[0])
        for call in unit.after:
            if call.op not in ("relu", "relu6") or grid.is_binary:
                refuse(f"is followed by a {call.op} that cannot be joined to it. Quantize its weights, or remove that")
        low, high = unit.limits(grid)
        return dataclasses.replace(value_on(grid, unit.results[0], unit.node.shape), qmin=low, qmax=high)

    def add(
        self,
        name: str,
        op: str,
        inputs: Sequence[Value],
        result: Value,
        attrs: dict[str, Any],
        arrays: dict[str, Array] | None = None,
    ) -> Value:
        attrs = {"input_zero_points": tuple(x.zero_point for x in inputs)} | limits(result) | attrs
        self.steps.append(Step(name, op, tuple(x.name for x in inputs), (result.name,), attrs, arrays or {}))
        self.values[result.name] = result
        return result

    def affine(self, name: str, inputs: Sequence[Value], factors: Sequence[Any], offset: Any, result: Value) -> Value:
        """A step for sum(inputs[i] * factors[i]) + offset, in real numbers."""
        if not all(np.isfinite(x).all() for x in (*factors, offset)):
            refuse("has a constant that is NaN or infinite, or divides by 0. Use a finite one", permanent=False)
        unit = scale_of(result)
        ratios = [np.float64(factor) * scale_of(x) / unit for x, factor in zip(inputs, factors, strict=True)]
        bounds = [x._max_offset for x in inputs]
        multiplier, addend, shift = fixed_point(ratios, bounds, np.float64(offset) / unit, most_shift=_LINEAR_SHIFT)
        arrays = {"multiplier": multiplier, "offset": addend, "shift": shift}
        return self.add(name, "affine", inputs, result, {}, arrays)

    def rescaled(self, name: str, x: Value, like: Value) -> Value:
        """`x` on another value's grid, under `name` if that takes a step."""
        same = (x.scale, x.zero_point, x.dtype) == (like.scale, like.zero_point, like.dtype)
        if same and like.qmin <= x.qmin and x.qmax <= like.qmax and (x.binary or not like.binary):
            return x
        return self.affine(name, [x], [1.0], 0.0, dataclasses.replace(like, name=name, shape=x.shape))

    def weights(self, unit: Unit, index: int) -> Weights:
        weights, fix = unit.call.operands[index], self.fix(unit.name, "weights", "int8/channel")
        if isinstance(weights, str) or any(isinstance(x, str) for x in unit.call.operands[2:4]):
            refuse("has weights that depend on the input. Export to ONNX, which has float")
        if not isinstance(weights, Weights):
            refuse(f"has float weights. Use mq.quantize, or {fix}")
        if weights.scheme.granularity == "group":
            refuse(f"has a scale for each group, and an accumulator can have only one. Use {fix}")
        return weights

    def accumulator(self, weights: Weights, x: Value) -> Array:
        """The largest magnitude of each channel's accumulator."""
        bound = sum_bound(weights.centred, x.qmin - x.zero_point, x.qmax - x.zero_point)
        bound = bound + (0 if weights.bias_codes is None else np.abs(weights.bias_codes))
        if bound.max() >= 2**53:
            refuse("has sums beyond 2^53. Use fewer bits, or a smaller bias", permanent=False)
        return bound
