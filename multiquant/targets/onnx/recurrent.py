"""An LSTM or a GRU as an ONNX Scan over time.

One that has an integer form is written with integer operations, because the loop would feed back every rounding
difference of a float kernel. Any other is written in float, and so is each for a runtime without 64-bit integers.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx

from ...integer.arithmetic import FLOAT32_WHOLE
from ...integer.program import Step
from ...ir.resolved import ResolvedNode
from ...quant.codes import Weights
from . import remarks
from .operands import float_matrix, tensor
from .rounding import pair, rounded, snapped
from .weights import stored_codes
from .writer import TensorRef, Writer, natural

# Takes one time step of the products with the input, and the state. Gives the next state.
Advance = Callable[..., Sequence[str]]


def add_recurrent(writer: Writer, node: ResolvedNode) -> TensorRef:
    step = writer.steps.get(node.name) if writer.target is None or writer.target.has_int64 else None
    if writer.target is None:
        writer.remark(remarks.SCAN)
    cell = _InFloats(writer, node) if step is None else _InIntegers(writer, node, step)
    for result, name, grid, rank in zip(node.results, getattr(cell, node.op)(), node.grids, (3, 2), strict=False):
        plain = grid if grid is not None and grid.is_static_per_tensor else None
        writer.values[result] = TensorRef(pair(writer, name, plain) if plain else name, natural(rank), "float32", plain)
    return writer.values[node.results[0]]


class _Cell:
    DTYPE: str
    ROW: tuple[None, None] | None = None  # the shape of all that the loop carries

    def __init__(self, writer: Writer, node: ResolvedNode) -> None:
        self.writer, self.node, self.add = writer, node, writer.add
        self.state, self.size = node.operands[-len(node.results) :], node.shape[-1] or 1

    def start(self, x: str, convert: Callable[[Any], str]) -> list[str]:
        if self.state[0] is not None:
            return list(map(convert, self.state))
        shape = self.add("Concat", self.writer.sizes_of(x, 0, 1), self.writer.integers([self.size]), axis=0)
        return [self.add("Expand", self.writer.constant(0, self.DTYPE), shape)] * len(self.state)

    def parts(self, x: str, *counts: int) -> Sequence[str]:
        """Split the last axis into runs of so many times the state's size."""
        names = [self.writer.name("Split") for _ in counts]
        return self.writer.add_with(names, "Split", x, self.writer.integers(np.multiply(counts, self.size)), axis=1)

    def reset_and_update(self, opened: str) -> Sequence[str]:
        return self.parts(opened, 1, 1)[:: -1 if self.node.attrs["update_first"] else 1]

    def scan(self, sequence: str, start: Sequence[str], advance: Advance) -> list[str]:
        """Add a Scan, and return every h and, for an LSTM, the last c."""
        writer = self.writer

        def declared(names: Sequence[str]) -> list[Any]:
            return [onnx.helper.make_tensor_value_info(name, writer.type_of(self.DTYPE), self.ROW) for name in names]

        *state, now = [writer.name("state") for _ in range(len(start) + 1)]
        with writer.inner_nodes() as nodes:
            results = advance(now, *state)
            results = [writer.add("Identity", name) for name in (*results, results[0])]
        body = onnx.helper.make_graph(nodes, writer.name("body"), declared([*state, now]), declared(results))
        options = {"body": body, "num_scan_inputs": 1, "scan_input_axes": [1], "scan_output_axes": [1]}
        outputs = writer.add_with([writer.name("Scan") for _ in results], "Scan", *start, sequence, **options)
        return [outputs[-1], *outputs[1 : len(self.state)]]


class _InFloats(_Cell):
    DTYPE, ROW = "float32", (None, None)

    def __init__(self, writer: Writer, node: ResolvedNode) -> None:
        super().__init__(writer, node)
        source, weights, recurrent, bias = node.operands[:4]
        x, is_inside = tensor(writer, source), writer.target is not None and not writer.target.has_int64
        self._matrix = None if is_inside else float_matrix(writer, recurrent)
        bias = weights.float_bias if isinstance(weights, Weights) else bias
        self.sequence = self.biased(self.add("MatMul", x, float_matrix(writer, weights)), bias)
        self.first = self.start(x, functools.partial(tensor, writer))

    def from_h(self, h: str) -> str:
        """OpenVINO's loops can read constants from outside, but nothing that is computed there."""
        return self.add("MatMul", h, self._matrix or float_matrix(self.writer, self.node.operands[2]))

    def biased(self, x: str, bias: Any) -> str:
        return x if bias is None else self.add("Add", x, tensor(self.writer, bias))

    def narrow(self, place: str, name: str) -> str:
        grid = self.node.inner.get(place)
        if grid is not None and grid.is_static_per_tensor and not grid.is_binary:  # OpenVINO has no quantizer in a loop
            ends = grid.scheme.qmin - grid.zero_point, grid.scheme.qmax - grid.zero_point
            return snapped(self.writer, name, grid.scale, ends)
        return rounded(self.writer, TensorRef(name, (0, 1), "float32"), grid).name if grid else name

    def lstm(self) -> list[str]:
        add, narrow = self.add, self.narrow

        def advance(now: str, h: str, c: str) -> Sequence[str]:
            gates = narrow("gates", add("Add", now, self.from_h(h)))
            i, f, _, o = self.parts(narrow("sigmoid", add("Sigmoid", gates)), 1, 1, 1, 1)
            candidate = narrow("tanh", add("Tanh", self.parts(gates, 2, 1, 1)[1]))
            c = narrow("cell", add("Add", add("Mul", f, c), add("Mul", i, candidate)))
            return narrow("output", add("Mul", o, narrow("tanh", add("Tanh", c)))), c

        return self.scan(self.sequence, self.first, advance)

    def gru(self) -> list[str]:
        add, narrow = self.add, self.narrow

        def advance(now: str, h: str) -> Sequence[str]:
            from_x = self.parts(now, 2, 1)
            from_h = self.parts(self.biased(self.from_h(h), self.node.operands[4]), 2, 1)
            gates = narrow("gates", add("Add", from_x[0], from_h[0]))
            r, z = self.reset_and_update(narrow("sigmoid", add("Sigmoid", gates)))
            n = narrow("tanh", add("Tanh", narrow("candidate", add("Add", from_x[1], add("Mul", r, from_h[1])))))
            return [narrow("output", add("Add", n, add("Mul", z, add("Sub", h, n))))]

        return self.scan(self.sequence, self.first, advance)


class _InIntegers(_Cell):
    """The multipliers of the state differ at the first time step, so they are carried as further state."""

    DTYPE = "int64"

    def __init__(self, writer: Writer, node: ResolvedNode, step: Step) -> None:
        super().__init__(writer, node)
        self.arrays, self.attrs, self.whole = step.arrays, step.attrs, writer.integers
        grids = [*node.inner.values(), *(writer.values[name].grid for name in node.sources)]
        self._reach = max(grid.scheme.qmax - grid.scheme.qmin for grid in grids if grid)
        x, self.from_h = self.centred(node.operands[0]), self.product_with(node.operands[2], "recurrent")
        self.sums = self.add("Add", self.product_with(node.operands[1], "weight")(x), self.whole(self.arrays["bias"]))
        self.first = self.start(x, self.centred)

    def centred(self, name: str) -> str:
        writer, grid = self.writer, self.writer.values[name].grid
        steps = self.add("Div", tensor(writer, name), writer.constant(grid and grid.scale))
        return writer.cast(self.add("Round", steps), "int64")

    def product_with(self, matrix: Weights, name: str) -> Callable[[str], str]:
        writer = self.writer
        dtype = "float32" if self._reach * np.abs(matrix.centred).sum(0).max() <= FLOAT32_WHOLE else "float64"
        codes, _, offset = stored_codes(writer, matrix, self.arrays[name])
        values = self.add("Sub", writer.cast(codes, dtype), writer.constant(matrix.zero_point + offset, dtype))
        return lambda x: writer.cast(self.add("MatMul", writer.cast(x, dtype), values), "int64")

    def narrow(self, place: str, *terms: str) -> str:
        add, whole, total = self.add, self.whole, functools.reduce(functools.partial(self.add, "Add"), terms)
        power, (zero_point, low, high) = 1 << self.arrays[f"{place}_shift"].astype(np.int64), self.attrs[place]
        rest = add("Mod", total, whole(power))
        floor = add("Div", add("Sub", total, rest), whole(power))
        # Round half to even: up if the remainder is above one half, or is one half and the floor is odd.
        above = add("Sub", add("Add", add("Add", rest, rest), add("Mod", floor, whole(2))), whole(power))
        nearest = add("Add", floor, self.writer.cast(add("Greater", above, whole(0)), "int64"))
        return add("Clip", nearest, whole(low - zero_point), whole(high - zero_point))

    def look_up(self, name: str, x: str, place: str, result: str) -> str:
        table, index = self.arrays[name], self.add("Add", x, self.whole(self.attrs[place][0] - self.attrs[place][1]))
        entries = self.add("Gather", self.writer.constant(table, table.dtype.name), index)
        return self.add("Sub", self.writer.cast(entries, "int64"), self.whole(self.attrs[result][0]))

    def times(self, *factors: str) -> str:
        return functools.reduce(functools.partial(self.add, "Mul"), factors)

    def multipliers(self, place: str) -> list[str]:
        return [self.whole(np.atleast_1d(row)) for row in self.arrays[f"{place}_multiplier"]]

    def as_floats(self, results: Sequence[str]) -> list[str]:
        scales = [self.writer.constant(self.node.inner[x.place].scale) for x in self.node.operation.results]
        return [self.times(self.writer.cast(x, "float32"), scale) for x, scale in zip(results, scales, strict=True)]

    def lstm(self) -> list[str]:
        times, to_gates, to_cell = self.times, self.multipliers("gates"), self.multipliers("cell")

        def advance(now: str, h: str, c: str, of_h: str, of_c: str) -> Sequence[str]:
            gates = self.narrow("gates", now, times(self.from_h(h), of_h))
            i, f, _, o = self.parts(self.look_up("sigmoid_table", gates, "gates", "sigmoid"), 1, 1, 1, 1)
            candidate = self.look_up("tanh_table", self.parts(gates, 2, 1, 1)[1], "gates", "tanh")
            c = self.narrow("cell", times(i, candidate, to_cell[0]), times(f, c, of_c))
            squashed = self.look_up("cell_table", c, "cell", "tanh")
            return self.narrow("output", times(o, squashed, *self.multipliers("output"))), c, to_gates[1], to_cell[1]

        start = [*self.first, to_gates[2], to_cell[2]]
        return self.as_floats(self.scan(times(self.sums, to_gates[0]), start, advance))

    def gru(self) -> list[str]:
        times, places = self.times, [self.multipliers(place) for place in ("gates", "candidate", "output")]
        to_gates, to_candidate, to_output = places

        def advance(now: str, h: str, of_gates: str, of_candidate: str, of_kept: str) -> Sequence[str]:
            from_x, from_h = self.parts(now, 2, 1), self.parts(self.from_h(h), 2, 1)
            terms = times(from_x[0], to_gates[0]), times(from_h[0], of_gates), self.whole(self.arrays["gates_offset"])
            r, z = self.reset_and_update(
                self.look_up("sigmoid_table", self.narrow("gates", *terms), "gates", "sigmoid")
            )
            terms = times(from_x[1], to_candidate[0]), times(r, from_h[1], of_candidate), times(r, to_candidate[3])
            n = self.look_up("tanh_table", self.narrow("candidate", *terms), "candidate", "tanh")
            terms = times(n, to_output[0]), times(z, h, of_kept), self.add("Neg", times(z, n, to_output[3]))
            return self.narrow("output", *terms), *(rows[1] for rows in places)

        return self.as_floats(self.scan(self.sums, [*self.first, *(rows[2] for rows in places)], advance))
