"""ONNX's LSTM, GRU and RNN. The last, and a GRU that resets before its product, are unrolled."""

import functools
from collections.abc import Sequence

import numpy as np

from ... import ops
from ...backend_api import Array, Function, Tensor
from ..native import layers, recurrent, shapes
from ..native.recorder import Missing
from ..symbol import Symbol
from .call import Call

_ACTIVATIONS = {"LSTM": ["Sigmoid", "Tanh", "Tanh"], "GRU": ["Sigmoid", "Tanh"], "RNN": ["Tanh"]}


def _recurrent(
    call: Call, x: Tensor, w: Tensor, r: Tensor, b: Tensor = None, lengths: Tensor = None, *rest: Tensor
) -> list[Tensor]:
    op, (*start, peepholes) = call.step.op, (*rest, None, None, None)[:3]
    direction, is_batch_first = call.require("direction", "forward", "reverse", "bidirectional"), call.get("layout", 0)
    call.ignore("hidden_size")
    call.require("input_forget", 0)
    activations = call.require("activations", _ACTIVATIONS[op] * len(w), *[["Relu"] * len(w)] * (op == "RNN"))
    x = x if is_batch_first else shapes.swap_axes(x, 0, 1)
    if not all(item is None or call.is_stored(item) for item in (w, r, b)):
        raise Missing("with weights that are computed")
    if lengths is not None and (isinstance(lengths, Symbol) or (lengths != x.shape[1]).any()):
        raise Missing("with sequence_lens")
    if peepholes is not None and (isinstance(peepholes, Symbol) or peepholes.any()):
        raise Missing("with peepholes")
    sequences, ends = [], []
    for index in range(len(w)):
        is_backwards = direction == "reverse" or index == 1
        state = [item if item is None else shapes.along(item, int(is_batch_first), index) for item in start]
        y, *others = _one_direction(call, x, (w, r, b), index, state, is_backwards, activations[0])
        sequences.append(shapes.flip(y, 1) if is_backwards else y)
        ends.append((y[:, -1], *others))
    y, last = shapes.stack(sequences, 2), [shapes.stack(x, int(is_batch_first)) for x in zip(*ends, strict=True)]
    return [y if is_batch_first else ops.transpose(y, (1, 2, 0, 3)), *last]


def _one_direction(
    call: Call, x: Tensor, stored: Sequence[Array], index: int, state: list[Tensor], is_backwards: bool, activation: str
) -> Sequence[Tensor]:
    op, (w, r, b) = call.step.op, stored

    def variable(role: str, values: Array, pick: Function = lambda x: x) -> Tensor:
        def convert(values: Array) -> Array:  # ONNX has an LSTM's gates in the order i, o, f, g
            own = pick(values[index])
            return (np.concatenate([np.split(own, 4)[gate] for gate in (0, 2, 3, 1)]) if op == "LSTM" else own).T.copy()

        return call.variable(role + "_reverse" * index, values, convert)

    weights = [variable("weight_ih", w), variable("weight_hh", r)]
    if op == "GRU" and call.get("linear_before_reset", 0):
        biases = [variable(f"bias_{name}", b, lambda x, i=i: np.split(x, 2)[i]) for i, name in enumerate(("ih", "hh"))]
        return recurrent.one_direction("gru", x, weights + biases, state[:1], is_backwards, update_first=True)
    bias = variable("bias", b, lambda x: np.add(*np.split(x, 2)))
    if op == "LSTM":
        given = next((item for item in state if item is not None), None)
        state = [given * 0.0 if item is None and given is not None else item for item in state]
        return recurrent.one_direction("lstm", x, [*weights, bias], state, is_backwards)
    advance = (
        _gru_step if op == "GRU" else functools.partial(_plain_step, ops.relu if activation == "Relu" else ops.tanh)
    )
    h, steps = state[0], []
    h = None if isinstance(h, np.ndarray) and not h.any() else h
    for now in shapes.unstack(layers.linear(shapes.flip(x, 1) if is_backwards else x, weights[0], bias), 1):
        steps.append(h := advance(now, h, weights[1]))
    return [shapes.stack(steps, 1)]


def _plain_step(activation: Function, now: Tensor, h: Tensor, weight: Tensor) -> Tensor:
    return activation(now if h is None else now + h @ weight)


def _gru_step(now: Tensor, h: Tensor, weight: Tensor) -> Tensor:
    size = weight.shape[0]
    if h is None:
        return (1.0 - ops.sigmoid(now[:, :size])) * ops.tanh(now[:, 2 * size :])
    gates = ops.sigmoid(now[:, : 2 * size] + h @ weight[:, : 2 * size])
    candidate = ops.tanh(now[:, 2 * size :] + (gates[:, size:] * h) @ weight[:, 2 * size :])
    return candidate + gates[:, :size] * (h - candidate)


RULES: dict[str, Function] = dict.fromkeys(_ACTIVATIONS, _recurrent)
