"""An LSTM as an ONNX Scan over time.

An LSTM that has an integer form is written with integer operations, because the loop would feed back every rounding
difference of a float kernel. Any other LSTM is written in float.
"""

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
from .rounding import pair, rounded
from .weights import float_bias, stored_codes
from .writer import TensorRef, Writer, natural


def add_lstm(writer: Writer, node: ResolvedNode) -> TensorRef:
    step = writer.steps.get(node.name)
    if writer.target is None:
        writer.remark(remarks.SCAN)
    names = _in_floats(writer, node) if step is None else _in_integers(writer, node, step)
    for result, name, grid, rank in zip(node.results, names, node.grids, (3, 2), strict=True):
        plain = grid if grid is not None and grid.is_static_per_tensor else None
        writer.values[result] = TensorRef(pair(writer, name, plain) if plain else name, natural(rank), "float32", plain)
    return writer.values[node.results[0]]


def _scan(
    writer: Writer, sequence: str, start: Sequence[str], dtype: str, advance: Callable[..., Sequence[str]]
) -> tuple[str, str]:
    """Add a Scan, and return (every h, the last c). `advance` maps a step's input and (h, c, ...) to the next state."""

    def declared(names: Sequence[str]) -> list[Any]:
        return [onnx.helper.make_tensor_value_info(name, writer.type_of(dtype), None) for name in names]

    *state, now = [writer.name("state") for _ in range(len(start) + 1)]
    with writer.inner_nodes() as nodes:
        results = advance(now, *state)
        results = [writer.add("Identity", name) for name in (*results, results[0])]
    body = onnx.helper.make_graph(nodes, writer.name("body"), declared([*state, now]), declared(results))
    options = {"body": body, "num_scan_inputs": 1, "scan_input_axes": [1], "scan_output_axes": [1]}
    outputs = writer.add_with([writer.name("Scan") for _ in results], "Scan", *start, sequence, **options)
    return outputs[-1], outputs[1]


def _zero_state(writer: Writer, node: ResolvedNode, x: str, dtype: str) -> list[str]:
    shape = writer.add("Concat", writer.sizes_of(x, 0, 1), writer.integers(node.shape[-1:]), axis=0)
    return [writer.add("Expand", writer.constant(0, dtype), shape)] * 2


def _quarters(writer: Writer, x: str) -> Sequence[str]:
    return writer.add_with([writer.name("Split") for _ in range(4)], "Split", x, axis=1, num_outputs=4)


def _in_floats(writer: Writer, node: ResolvedNode) -> tuple[str, str]:
    source, weights, recurrent, bias, *state = node.operands
    add, x, matrix = writer.add, tensor(writer, source), float_matrix(writer, recurrent)
    bias = float_bias(weights) if isinstance(weights, Weights) else bias
    sequence = add("Add", add("MatMul", x, float_matrix(writer, weights)), tensor(writer, bias))
    start = _zero_state(writer, node, x, "float32") if state[0] is None else [tensor(writer, item) for item in state]

    def narrow(place: str, name: str) -> str:
        grid = node.inner.get(place)
        return name if grid is None else rounded(writer, TensorRef(name, (0, 1), "float32"), grid, explicitly=True).name

    def advance(now: str, h: str, c: str) -> tuple[str, str]:
        gates = narrow("gates", add("Add", now, add("MatMul", h, matrix)))
        i, f, _, o = _quarters(writer, narrow("sigmoid", add("Sigmoid", gates)))
        candidate = narrow("tanh", add("Tanh", _quarters(writer, gates)[2]))
        c = narrow("cell", add("Add", add("Mul", f, c), add("Mul", i, candidate)))
        return narrow("output", add("Mul", o, narrow("tanh", add("Tanh", c)))), c

    return _scan(writer, sequence, start, "float32", advance)


def _in_integers(writer: Writer, node: ResolvedNode, step: Step) -> tuple[str, str]:
    source, weights, recurrent, _, *state = node.operands
    add, whole, arrays, attrs = writer.add, writer.integers, step.arrays, step.attrs
    grids = [*node.inner.values(), *(writer.values[name].grid for name in node.sources)]
    reach = max(grid.scheme.qmax - grid.scheme.qmin for grid in grids if grid)

    def centred(name: str) -> str:
        grid = writer.values[name].grid
        return writer.cast(
            add("Round", add("Div", tensor(writer, name), writer.constant(grid and grid.scale))), "int64"
        )

    def product_with(matrix: Weights, name: str) -> Callable[[str], str]:
        dtype = "float32" if reach * np.abs(matrix.centred).sum(0).max() <= FLOAT32_WHOLE else "float64"
        codes, _, offset = stored_codes(writer, matrix, arrays[name])
        values = add("Sub", writer.cast(codes, dtype), writer.constant(matrix.zero_point + offset, dtype))
        return lambda x: writer.cast(add("MatMul", writer.cast(x, dtype), values), "int64")

    def narrow(place: str, total: str) -> str:
        power, (zero_point, low, high) = 1 << arrays[f"{place}_shift"].astype(np.int64), attrs[place]
        rest = add("Mod", total, whole(power))
        floor = add("Div", add("Sub", total, rest), whole(power))
        # Round half to even: up if the remainder is above one half, or is one half and the floor is odd.
        above = add("Sub", add("Add", add("Add", rest, rest), add("Mod", floor, whole(2))), whole(power))
        nearest = add("Add", floor, writer.cast(add("Greater", above, whole(0)), "int64"))
        return add("Clip", nearest, whole(low - zero_point), whole(high - zero_point))

    def look_up(name: str, x: str, place: str, result: str) -> str:
        index = add("Add", x, whole(attrs[place][0] - attrs[place][1]))
        entries = add("Gather", writer.constant(arrays[name], arrays[name].dtype.name), index)
        return add("Sub", writer.cast(entries, "int64"), whole(attrs[result][0]))

    to_gates, to_cell, x = arrays["gates_multiplier"], arrays["cell_multiplier"], centred(source)
    from_h = product_with(recurrent, "recurrent")
    sequence = add("Mul", add("Add", product_with(weights, "weight")(x), whole(arrays["bias"])), whole(to_gates[0]))
    start = _zero_state(writer, node, x, "int64") if state[0] is None else list(map(centred, state))

    def advance(now: str, h: str, c: str, h_multiplier: str, c_multiplier: str) -> tuple[str, ...]:
        gates = narrow("gates", add("Add", now, add("Mul", from_h(h), h_multiplier)))
        i, f, _, o = _quarters(writer, look_up("sigmoid_table", gates, "gates", "sigmoid"))
        candidate = look_up("tanh_table", _quarters(writer, gates)[2], "gates", "tanh")
        kept = add("Mul", add("Mul", f, c), c_multiplier)
        c = narrow("cell", add("Add", add("Mul", add("Mul", i, candidate), whole(to_cell[0])), kept))
        squashed = add("Mul", o, look_up("cell_table", c, "cell", "tanh"))
        h = narrow("output", add("Mul", squashed, whole(arrays["output_multiplier"][0])))
        return h, c, whole(to_gates[1]), whole(to_cell[1:2])

    results = _scan(writer, sequence, [*start, whole(to_gates[2]), whole(to_cell[2:])], "int64", advance)
    scales = [writer.constant(node.inner[place].scale) for place in ("output", "cell")]
    outputs, cell = (add("Mul", writer.cast(x, "float32"), scale) for x, scale in zip(results, scales, strict=True))
    return outputs, cell
