"""The state of a lowering: the values and steps made so far, and the methods that add a step."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from ..backend_api import Array, is_float
from ..ir.resolved import ResolvedGraph, ResolvedNode, refuse
from ..passes.blocks import cores, positional
from ..quant.codes import Grid, Weights, code_dtype
from .multipliers import capped, fixed_point, sum_bound
from .program import InputRounding, Step, Value
from .tables import table_of

# Up to this shift, a product that does not saturate an 8-bit output is exact in float64, which is faster.
_NARROW_SHIFT, _WIDE_SHIFT = 44, 61
_LINEAR_SHIFT = 32
MOST_WHOLE = 2**31 - 1
_NO_SCALE = "has no integer form on masks or whole numbers, which have no scale. Convert them to floats first"


def value_on(grid: Grid, name: str, shape: tuple[int | None, ...]) -> Value:
    low, high = grid.scheme.qmin, grid.scheme.qmax
    return Value(name, shape, code_dtype(low, high), float(grid.scale), int(grid.zero_point), low, high, grid.is_binary)


def unscaled(name: str, shape: tuple[int | None, ...], dtype: str) -> Value:
    """A mask if the dtype is "bool", and otherwise whole numbers."""
    if dtype == "bool":
        return Value(name, shape, "bool", None, 0, 0, 1)
    return Value(name, shape, "int64", None, 0, -MOST_WHOLE, MOST_WHOLE)


def scale_of(value: Value) -> float:
    if value.scale is None:
        refuse(_NO_SCALE)
    return value.scale


def limits(value: Value) -> dict[str, Any]:
    return {"zero_point": value.zero_point, "min": value.qmin, "max": value.qmax, "binary": value.binary}


def most_shift(result: Value, bound: Any) -> int:
    return _NARROW_SHIFT if result._max_offset < 256 and np.max(bound) < 2**31 else _WIDE_SHIFT


def masked_scores(resolved: ResolvedGraph) -> set[str]:
    """The nodes without a quantizer whose results reach a softmax."""
    found, reached = set[str](), set[str]()
    for node in reversed(resolved.nodes):
        if is_float_score := node.results[0] in reached and node.grids == (None,):
            found.add(node.name)
        if is_float_score or node.operation.mask == "ends":
            reached.update(node.sources)
    return found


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
        self.masked_scores = masked_scores(resolved)
        self.tables, self.has_blocks = positional(resolved.graph), bool(cores(resolved.graph))
        self.node = ""  # the name of the node being lowered
        self.steps: list[Step] = []
        self.in_float: set[str] = set()  # the nodes that the runtime computes in float, between their quantizers
        self.values: dict[str, Value] = {}  # by result name; a no-op's result maps to its input's value
        # For a value between two steps of a node, a result of the graph with its shape, unless its input has that.
        self.shaped_like: dict[str, str] = {}

    def source(self, operand: Any) -> Value:
        if not isinstance(operand, str):
            refuse("has a constant where an integer runtime needs a computed tensor. Export to ONNX, which has float")
        return self.values.get(operand) or refuse("")

    def others(self, node: ResolvedNode) -> list[Value]:
        """The image whose size a resize follows, if it has one."""
        return list(map(self.source, node.operands[1:]))

    def grid(self, node: ResolvedNode, grid: Grid | None) -> Grid:
        fix = self.override_hint(node.name, "activations", "uint8")
        if not is_float(node.dtype):
            refuse(_NO_SCALE)
        if grid is None:
            refuse(f"has a float output. {self._float_advice}, or use {fix}")
        if grid.scheme.element:
            refuse(f"has {grid.scheme.format} activations, which are no integers. Use {fix}")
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

    def any_result(self, node: ResolvedNode) -> Value:
        """Like `result`, for a node that may also give a mask or whole numbers."""
        return self.result(node) if is_float(node.dtype) else unscaled(node.results[0], node.shape, node.dtype)

    @contextlib.contextmanager
    def inner_steps(self) -> Iterator[list[Step]]:
        """Collect the steps of a loop's body."""
        outer, self.steps = self.steps, []
        try:
            yield self.steps
        finally:
            self.steps = outer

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

    def stored(self, name: str, codes: Array, like: Value) -> Value:
        """Add a step that gives constant codes, with the scale and zero point of `like`."""
        result = dataclasses.replace(like, name=name, shape=codes.shape)
        return self.add(name, "constant", [], result, {"shape": codes.shape}, {"codes": codes.astype(like.dtype)})

    def stored_finely(self, name: str, constant: Any, bits: int = 15) -> Value:
        """Add a step that gives real constants over their own range, with this many bits beside the sign."""
        self.check_finite(constant)
        top = 2**bits - 1
        scale = float(np.float32(np.abs(constant).max() / top)) or 1.0
        codes = np.clip(np.rint(np.asarray(constant, np.float64) / scale), -top, top)
        return self.stored(name, np.asarray(codes), Value(name, (), code_dtype(-top, top), scale, 0, -top, top))

    def reals(self, name: str, inputs: Sequence[Value], reach: float) -> list[Value]:
        """The inputs, with a scale for each that has none. Whole numbers beyond `reach` may be clipped."""
        found = []
        for index, x in enumerate(inputs):
            label = f"{name}:real{index}"
            if x.dtype == "bool":  # a large code for 1 keeps the fraction in a runtime that rounds twice
                real = Value(label, x.shape, "uint8", 1 / 128, 0, 0, 128)
                ends = [self.stored(f"{label}:{code}", np.array(code), real) for code in (128, 0)]
                x = self.add(label, "where", [x, *ends], real, {})
            elif x.scale is None:
                scale = 2.0 ** np.ceil(np.log2(max(reach / (2**15 - 1), 2**-7)))
                x = self.affine(
                    label, [x], [1.0], 0.0, Value(label, x.shape, "int16", float(scale), 0, -(2**15), 2**15 - 1)
                )
            found.append(x)
        return found

    def check_finite(self, *constants: Any) -> None:
        if not all(np.isfinite(x).all() for x in constants):
            refuse("has a constant that is NaN or infinite, or divides by 0. Use a finite one", permanent=False)

    def affine(self, name: str, inputs: Sequence[Value], factors: Sequence[Any], offset: Any, result: Value) -> Value:
        """Add a step that computes sum(inputs[i] * factors[i]) + offset. The factors and offset are real numbers."""
        self.check_finite(*factors, offset)
        unit = scale_of(result)
        ratios = [
            np.asarray(factor, np.float64) * (x.scale or 1.0) / unit for x, factor in zip(inputs, factors, strict=True)
        ]
        bounds = [x._max_offset for x in inputs]
        usable, offset = capped(ratios, bounds, np.asarray(offset, np.float64) / unit, result.qmax - result.qmin)
        multiplier, addend, shift = fixed_point(usable, bounds, offset, most_shift=_LINEAR_SHIFT)
        arrays = {"multiplier": multiplier, "offset": addend, "shift": shift}
        return self.add(name, "affine", inputs, result, {}, arrays)

    def table(self, node: ResolvedNode, x: Value, function: Callable[[Array], Array]) -> None:
        """Add a step that looks up the node's result, which is `function` of the real values of `x`."""
        result, maker = self.result(node), next((step for step in self.steps if x.name in step.outputs), None)
        # A table's results may cover only a part of their range, as those of abs do.
        seen = maker.arrays["table"] if maker is not None and maker.op == "table" else None
        if (table := table_of(function, x, self.grid(node, node.grids[0]), result, seen)) is None:
            advice = "Put ops.relu, ops.abs or ops.clip before it"
            refuse(f"is not defined for all of {x.name!r}'s range. {advice}", permanent=False)
        self.add(node.name, "table", [x], result, {"first": x.qmin}, {"table": table})

    def linear_chain(self, node: ResolvedNode, x: Value, function: Callable[[Array], Array]) -> None:
        """As `table`, for a function that only scales and shifts."""
        at_zero, at_one = function(np.array([0.0, 1.0]))
        self.affine(node.name, [x], [at_one - at_zero], at_zero, self.result(node))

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
        if weights.scheme.element:
            refuse(f"has {weights.scheme.format} weights, which are no integers. Use {fix}")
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
