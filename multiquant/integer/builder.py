"""The state of a lowering: the values and steps made so far, and the methods that add a step."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from ..backend_api import Array
from ..ir.resolved import ResolvedGraph, ResolvedNode, refuse
from ..quant.codes import Grid, Weights, code_dtype
from .multipliers import capped, fixed_point, sum_bound
from .program import InputRounding, Step, Value

# Up to this shift, a product that does not saturate an 8-bit output is exact in float64, which is faster.
_NARROW_SHIFT, _WIDE_SHIFT = 44, 61
_LINEAR_SHIFT = 32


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
    """Lowers to the library's own arithmetic. `arithmetics/` has a subclass for each runtime's."""

    ARITHMETIC: ClassVar[str | None] = None
    INPUT_ROUNDING: ClassVar[InputRounding] = "multiply"
    # By graph op, the lowerings that replace the usual ones.
    lowerings: ClassVar[Mapping[str, "Lowering"]] = {}

    def __init__(self, resolved: ResolvedGraph) -> None:
        self.override_hint = resolved.override_hint
        self.permanently_refused: set[str] = set()  # nodes that no other weights or ranges would help
        self._float_advice = 'Remove "float" from the config' if resolved.graph.target else "Call mq.quantize"
        self.node = ""  # the name of the node being lowered
        self.steps: list[Step] = []
        self.values: dict[str, Value] = {}  # by result name; a no-op's result maps to its input's value
        # For a value between two steps of a node, a result of the graph with its shape, unless its input has that.
        self.shaped_like: dict[str, str] = {}

    def source(self, operand: Any) -> Value:
        if not isinstance(operand, str):
            refuse("has a constant where an integer runtime needs a computed tensor. Export to ONNX, which has float")
        return self.values.get(operand) or refuse("")

    def grid(self, node: ResolvedNode, grid: Grid | None) -> Grid:
        fix = self.override_hint(node.name, "activations", "uint8")
        if grid is None:
            refuse(f"has a float output. {self._float_advice}, or use {fix}")
        if not grid.is_static_per_tensor:
            how = "is measured at each call" if grid.scheme.range_update == "per_call" else "differs by channel"
            refuse(f"has an output whose range {how}. For one stored range, use {fix}")
        return grid

    def result(self, node: ResolvedNode) -> Value:
        """The value for the node's output, with its code range narrowed by any fused ReLU."""
        grid = self.grid(node, node.grids[0])
        for op in (member.operation for member in node.fused):
            if op.clamp is None or grid.is_binary:
                refuse(f"is followed by a {op.name} that cannot be joined to it. Quantize its weights, or remove that")
        low, high = node.limits(grid)
        return dataclasses.replace(value_on(grid, node.results[0], node.shape), qmin=low, qmax=high)

    def add(
        self,
        name: str,
        op: str,
        inputs: Sequence[Value],
        result: Value,
        attrs: dict[str, Any],
        arrays: dict[str, Array] | None = None,
        hints: dict[str, Any] | None = None,
    ) -> Value:
        attrs = {"input_zero_points": tuple(x.zero_point for x in inputs)} | limits(result) | attrs
        names = tuple(x.name for x in inputs)
        self.steps.append(Step(name, op, names, (result.name,), attrs, arrays or {}, self.node, hints or {}))
        self.values[result.name] = result
        return result

    def check_finite(self, *constants: Any) -> None:
        if not all(np.isfinite(x).all() for x in constants):
            refuse("has a constant that is NaN or infinite, or divides by 0. Use a finite one", permanent=False)

    def affine(self, name: str, inputs: Sequence[Value], factors: Sequence[Any], offset: Any, result: Value) -> Value:
        """Add a step that computes sum(inputs[i] * factors[i]) + offset. The factors and offset are real numbers."""
        self.check_finite(*factors, offset)
        unit = scale_of(result)
        ratios = [np.float64(factor) * scale_of(x) / unit for x, factor in zip(inputs, factors, strict=True)]
        bounds = [x._max_offset for x in inputs]
        usable, offset = capped(ratios, bounds, np.float64(offset) / unit, result.qmax - result.qmin)
        multiplier, addend, shift = fixed_point(usable, bounds, offset, most_shift=_LINEAR_SHIFT)
        arrays = {"multiplier": multiplier, "offset": addend, "shift": shift}
        return self.add(name, "affine", inputs, result, {}, arrays)

    def rescaled(self, name: str, x: Value, like: Value) -> Value:
        """Requantize `x` to the scale and zero point of `like`. A step called `name` is added only if one is needed."""
        same = (x.scale, x.zero_point, x.dtype) == (like.scale, like.zero_point, like.dtype)
        if same and like.qmin <= x.qmin and x.qmax <= like.qmax and (x.binary or not like.binary):
            return x
        return self.affine(name, [x], [1.0], 0.0, dataclasses.replace(like, name=name, shape=x.shape))

    def weights(self, node: ResolvedNode, index: int) -> Weights:
        weights, fix = node.operands[index], self.override_hint(node.name, "weights", "int8/channel")
        if isinstance(weights, str) or any(isinstance(x, str) for x in node.operands[2:4]):
            refuse("has weights that depend on the input. Export to ONNX, which has float")
        if not isinstance(weights, Weights):
            refuse(f"has float weights. {self._float_advice}, or use {fix}")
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


Lowering = Callable[[Any, ResolvedNode], None]  # takes a Builder, of the class that lists it
