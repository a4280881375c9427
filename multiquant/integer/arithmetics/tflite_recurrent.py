"""A recurrent layer in TFLite: a loop whose body is made of the runtime's operators.

The body rounds wherever the layer has a quantizer. Between those places it computes with 16 bits.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ...ir.resolved import ResolvedNode
from ...quant.codes import Weights
from ..builder import Lowering, scale_of, value_on
from ..ops.recurrent import Cell, recurrent_bias
from ..program import Step, Value
from .tflite_builder import TfliteBuilder
from .tflite_limits import WIDENING, is_wide

# How many times as large as their sum the two terms of a gate may be, at 8 bits and at 16.
_HEADROOM = (8, 4)
_TOP = 2**15 - 1


def _reach(x: Value) -> float:
    return x._max_offset * scale_of(x)


class _Body:
    """Adds the steps of one time step. Their values are (batch, width), and are named NODE:LABEL."""

    def __init__(self, builder: TfliteBuilder, node: ResolvedNode) -> None:
        self.builder, self.node, self.cell = builder, node, Cell(builder, node)
        self.size = len(self.cell.recurrent.codes)

    def _like(self, x: Value, label: str, width: int) -> Value:
        return dataclasses.replace(x, name=f"{self.node.name}:{label}", shape=(self.node.shape[0], width))

    def given(self, x: Value, label: str, width: int) -> Value:
        value = self._like(x, label, width)
        return self.builder.values.setdefault(value.name, value)

    def at(self, place: str, width: int, label: str = "") -> Value:
        return self._like(value_on(self.cell.grids[place], place, ()), label or place, width)

    def fine(self, label: str, scale: float, width: int) -> Value:
        return self._like(Value("", (), "int16", float(np.float32(scale)), 0, -_TOP - 1, _TOP), label, width)

    def term(self, label: str, width: int, *places: str) -> Value:
        """For a term of the sums at these places."""
        sums = [self.cell.values[place] for place in places]
        return self.fine(label, max(_reach(x) * _HEADROOM[is_wide(x)] for x in sums) / _TOP, width)

    def state(self, index: int, label: str) -> Value:
        """16 bits that hold the state's codes exactly, and reach as far as the initial state does."""
        own = self.cell.values[self.node.operation.results[index].place]
        room = (_TOP + 1) * scale_of(own) / max(_reach(own), _reach(self.cell.first(index)))
        return self.fine(label, scale_of(own) / min(2.0 ** math.floor(math.log2(room)), WIDENING), self.size)

    def dense(self, x: Value, weights: Weights, bias: Any, result: Value) -> Value:
        return self.builder.layer(result.name, "linear", {}, x, weights, bias, result)

    def part(self, label: str, x: Value, start: int, count: int = 1) -> Value:
        index = ((None, None, None), (start * self.size, (start + count) * self.size, None))
        result = self._like(x, label, count * self.size)
        return self.builder.add(result.name, "slice", [x], result, {"index": index})

    def sum(self, a: Value, b: Value, result: Value, sign: int = 1) -> Value:
        return self.builder.affine(result.name, [a, b], [1.0, sign], 0.0, result)

    def product(self, a: Value, b: Value, result: Value) -> Value:
        return self.builder.at_one_width(result.name, [a, b], result, self.builder.product)

    def squashed(self, op: str, x: Value, label: str) -> Value:
        name = f"{self.node.name}:{label}"
        node = ResolvedNode(name, op, (x.name,), {}, (), (name,), (self.cell.grids[op],), x.shape, "float32", {})
        self.builder.lowerings[op](self.builder, dataclasses.replace(node, origin=self.node.name))
        return self.builder.values[name]

    def sums_of(self, x: Value, h: Value, bias: Any, *places: str) -> tuple[Value, Value]:
        """The products of the input and of the state with their weights. `bias` is the latter's, in float."""
        cell, width = self.cell, self.cell.recurrent.codes.shape[-1]
        terms = [self.term(label, width, *places) for label in ("from_x", "from_h")]
        # A weight scale that is all but 0 could not hold the bias.
        scale = np.maximum(cell.recurrent.scale, np.abs(bias) / scale_of(h) / 2**30).astype(np.float32)
        codes = np.rint(cell.recurrent.centred * (cell.recurrent.scale / scale)).astype(np.int16)
        recurrent = dataclasses.replace(cell.recurrent, codes=codes, scale=scale, zero_point=np.zeros(width, np.int32))
        from_x = self.dense(x, cell.weights, cell.weights.bias_codes, terms[0])
        return from_x, self.dense(h, recurrent, np.rint(bias / scale / scale_of(h)), terms[1])


def _lstm(body: _Body, x: Value, h: Value, c: Value) -> tuple[Value, ...]:
    size = body.size
    gates = body.sum(*body.sums_of(x, h, np.zeros(4 * size), "gates"), body.at("gates", 4 * size))
    opened = body.squashed("sigmoid", gates, "sigmoid")
    i, f, o = (body.part(label, opened, start) for label, start in (("i", 0), ("f", 1), ("o", 3)))
    candidate = body.squashed("tanh", body.part("g", gates, 2), "tanh")
    added = body.product(i, candidate, body.fine("added", 2.0**-15, size))
    kept = body.product(f, c, body.fine("kept", scale_of(c), size))
    c = body.sum(added, kept, body.at("cell", size))
    return body.product(o, body.squashed("tanh", c, "cell_tanh"), body.at("output", size)), c


def _gru(body: _Body, x: Value, h: Value) -> tuple[Value, ...]:
    size, bias = body.size, recurrent_bias(body.builder, body.node, body.cell.recurrent)
    from_x, from_h = body.sums_of(x, h, bias, "gates", "candidate")
    gates = body.sum(body.part("x_gates", from_x, 0, 2), body.part("h_gates", from_h, 0, 2), body.at("gates", 2 * size))
    opened, first = body.squashed("sigmoid", gates, "sigmoid"), int(body.node.attrs["update_first"])
    r, z = body.part("r", opened, first), body.part("z", opened, 1 - first)
    reset = body.product(r, body.part("h_n", from_h, 2), body.fine("reset", scale_of(from_h), size))
    total = body.sum(body.part("x_n", from_x, 2), reset, body.at("candidate", size))
    n, unit = body.squashed("tanh", total, "tanh"), (_reach(h) + 1) / _TOP
    change = body.sum(h, n, body.fine("change", unit, size), sign=-1)
    return (body.sum(n, body.product(z, change, body.fine("kept", unit, size)), body.at("output", size)),)


_BODIES: dict[str, Callable[..., tuple[Value, ...]]] = {"lstm": _lstm, "gru": _gru}


def _lower(builder: TfliteBuilder, node: ResolvedNode) -> None:
    body = _Body(builder, node)
    cell, (x, *given) = body.cell, body.cell.inputs
    labels = [result.place for result in node.operation.results]
    given = [
        builder.rescaled(f"{node.name}:first_{labels[index]}", item, body.state(index, ""))
        for index, item in enumerate(given)
    ]
    frame = body.given(x, "frame", len(cell.weights.codes))
    state = [body.given(body.state(index, ""), f"old_{label}", body.size) for index, label in enumerate(labels)]
    with builder.inner_steps() as steps:
        results = _BODIES[node.op](body, frame, *state)
        pairs = zip(labels, results, state, strict=True)
        fed_back = [builder.rescaled(f"{node.name}:new_{label}", y, like) for label, y, like in pairs]
    lasts = [dataclasses.replace(item, name=f"{node.name}:last") for item in state[1:]]
    inputs, outputs = (x, *given), (cell.values["output"], *lasts)
    attrs = {"input_zero_points": tuple(item.zero_point for item in inputs), "frame": frame.name}
    attrs |= {"state": tuple(item.name for item in state), "next_state": tuple(item.name for item in fed_back)}
    attrs["result"] = results[0].name
    names = (tuple(item.name for item in items) for items in (inputs, outputs))
    builder.steps.append(Step(node.name, "loop", next(names), next(names), attrs, {}, node.name, body=tuple(steps)))
    builder.values |= {item.name: item for item in outputs}
    for last in lasts:
        builder.shaped_like[last.name] = node.results[1]
        builder.affine(f"{node.name}:last_cell", [last], [1.0], 0.0, cell.values["cell"])


LOWERINGS: dict[str, Lowering] = dict.fromkeys(_BODIES, _lower)
