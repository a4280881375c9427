"""Conformance cases for attention, RMSNorm, and graphs whose constants follow the length."""

from typing import Any

import numpy as np

from ... import nn, ops
from ...backend_api import Array
from ...frontends.trace import trace
from ...nn.state import state_dict
from ...ops.attending import masked_softmax
from .. import formulas
from ..graphs import Positional
from ..harness import Run, case, close, random
from .layers import Parallel, check_layers, compiled_call
from .operations import smooth

# The second sample's first query sees no key.
_MASK = np.array([[[1, 0, 1, 1], [0, 1, 1, 0], [1, 1, 0, 1]], [[0, 0, 0, 0], [1, 0, 0, 1], [0, 1, 1, 1]]], bool)


def _weights(scores: Array, seen: Any = True) -> Array:
    powers = np.exp(scores) * seen
    return powers / np.maximum(powers.sum(-1, keepdims=True), 1e-300)


def _attended(q: Array, k: Array, v: Array, seen: Any = True, scale: float | None = None) -> Array:
    return _weights(q @ np.swapaxes(k, -1, -2) * (scale or q.shape[-1] ** -0.5), seen) @ v


@case()
def attention_and_masked_softmax(run: Run) -> None:
    def function(q: Any, k: Any, v: Any, scores: Any) -> Any:
        return [
            ops.attention(q, k, v),
            ops.attention(q, k, v, causal=True, scale=0.3),
            ops.attention(q, k, v, mask=_MASK),
            ops.attention(q, k[:1], v[:1], mask=_MASK, causal=True),
            masked_softmax(scores, _MASK, axis=2, unseen="zeros"),
            masked_softmax(scores, _MASK, axis=2, unseen="even"),
            masked_softmax(scores, _MASK, axis=2, unseen="unmasked"),
        ]

    def formula(q: Array, k: Array, v: Array, scores: Array) -> Any:
        earlier, blind = np.tri(3, 4, dtype=bool), ~_MASK.any(-1, keepdims=True)
        return [
            _attended(q, k, v),
            _attended(q, k, v, earlier, 0.3),
            _attended(q, k, v, _MASK),
            _attended(q, k[:1], v[:1], _MASK & earlier),
            _weights(scores, _MASK),
            _weights(scores * ~blind, _MASK | blind),
            _weights(scores, _MASK | blind),
        ]

    smooth(run, function, formula, [random(2, 3, 2), random(2, 4, 2, seed=1), random(2, 4, 3, seed=2), random(2, 3, 4)])


@case()
def transformer_layers(run: Run) -> None:
    def in_two_heads(x: Array, *state: Array) -> Array:
        q, k, v = (np.swapaxes((x @ weight).reshape(2, 3, 2, 2), 1, 2) for weight in state[:3])
        return np.swapaxes(_attended(q, k, v), 1, 2).reshape(x.shape) @ state[3]

    def by_rms(x: Array, weight: Array) -> Array:
        return x / np.sqrt(np.mean(x * x, -1, keepdims=True) + 0.1) * weight

    x = random(2, 3, 4) / 2
    check_layers(run, [(nn.MultiheadAttention(4, 2, bias=False), x, in_two_heads), (nn.RMSNorm(4, eps=0.1), x, by_rms)])


@case()
def positions_at_another_length(run: Run) -> None:
    net, x = Positional(4), random(2, 5, 4)
    table = state_dict(net)["table"]
    outputs, _ = run.passes(compiled_call(run, Parallel(trace(net, x[:1, :3]))), [x], [random(2, 5, 4)])
    close("the output", outputs[0], formulas.normalised(x.astype(np.float64), (2,)) + table[:5])
