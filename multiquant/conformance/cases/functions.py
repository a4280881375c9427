"""Conformance cases for the functions of `mq.quant`."""

from typing import Any

import numpy as np

from ... import quant
from ..._base import rng
from ...backend_api import tensor, to_numpy
from .. import formulas
from ..formulas import F
from ..harness import Run, case, close, holds, random, same

# The large size exercises the fused kernels, and the small one the composed ops, where those are faster.
_LARGE, _SMALL, _CHANNELS = 1_000_000, 8_000, 8
_SCALES = np.array([0.1, 0.5, 0.037, 1 / 3, 0.02, 7.3, 1e-4, 0.25], F)


def _by_channel(size: int, steps: Any) -> Any:
    return np.stack([formulas.awkward_values(size // len(steps), step, seed) for seed, step in enumerate(steps)], 1)


@case()
def fake_quant(run: Run) -> None:
    zeros = np.array([0, 1, 128, 255, 7, 100, 30, 2], F)

    def function(large: Any, small: Any, last: Any, middle: Any, scales: Any, step: Any) -> Any:
        return [
            quant.fake_quant(large, 0.1, 3, -128, 127),
            quant.fake_quant(small, step, 0, -7, 7),
            quant.fake_quant(last, scales, zeros, 0, 255, axis=-1),
            quant.fake_quant(middle, _SCALES, zeros, 0, 255, axis=1),
        ]

    last = _by_channel(_LARGE, _SCALES)
    middle = np.ascontiguousarray(last[:6000].reshape(20, 300, _CHANNELS).transpose(0, 2, 1))
    inputs = [formulas.awkward_values(_LARGE, 0.1), formulas.awkward_values(_SMALL, 0.037), last, middle]
    expected = [
        formulas.fake_quant(inputs[0], 0.1, 3, -128, 127),
        formulas.fake_quant(inputs[1], 0.037, 0, -7, 7),
        formulas.fake_quant(last, _SCALES, zeros, 0, 255),
        formulas.fake_quant(middle, _SCALES[:, None], zeros[:, None], 0, 255),
    ]
    upstream = [1 + np.abs(random(*x.shape)) for x in inputs]
    outputs, grads = run.passes(run.compile(function), [*inputs, _SCALES, np.array(0.037, F)], upstream)
    for index, name in enumerate(("by tensor", "of a small tensor", "by last axis", "by middle axis")):
        same(f"values {name}", outputs[index], expected[index][0])
        if grads is not None:
            same(f"input gradients {name}", grads[index], upstream[index] * expected[index][1])
    if grads is not None:
        for name, grad, index in (("channels'", grads[4], 2), ("tensor's", grads[5], 1)):
            terms = (upstream[index] * expected[index][2]).astype(np.float64)
            close(f"the gradient of the {name} scale", grad, terms.sum(0), 1e-4)


@case()
def fake_quant_min_max(run: Run) -> None:
    lows = np.array([-1.2, -6, 0, 1, -0.1, -3, -0.5, -127.5], F)
    highs = np.array([1.8, 6, 6, 4, 63.65, -1, 0.5, 127.5], F)

    def function(whole: Any, narrow: Any, channels: Any, low: Any, high: Any, empty: Any) -> Any:
        return [
            quant.fake_quant_min_max(whole, -6.0, 6.0),
            quant.fake_quant_min_max(narrow, -1.2, 1.8, bits=3, narrow_range=True),
            quant.fake_quant_min_max(channels, low, high, per_channel=True),
            quant.fake_quant_min_max(empty, 0.0, 0.0),
        ]

    inputs = [
        formulas.awkward_values(_LARGE, 12 / 255),
        formulas.awkward_values(_SMALL, 0.5),
        _by_channel(_LARGE, (highs - lows) / 255),
    ]
    expected = [
        formulas.fake_quant_min_max(inputs[0], -6, 6, 8, False, False),
        formulas.fake_quant_min_max(inputs[1], -1.2, 1.8, 3, True, False),
        formulas.fake_quant_min_max(inputs[2], lows, highs, 8, False, True),
    ]
    upstream = [1 + np.abs(random(*x.shape)) for x in (*inputs, lows)]
    outputs, grads = run.passes(run.compile(function), [*inputs, lows, highs, random(_CHANNELS)], upstream)
    same("values of an empty range", outputs[3], np.zeros(_CHANNELS))
    for index, name in enumerate(("by tensor", "of a narrow range", "by channel")):
        values, below, above = expected[index]
        same(f"values {name}", outputs[index], values)
        if grads is not None:
            same(f"input gradients {name}", grads[index], upstream[index] * ~(below | above))
    if grads is not None:
        close("the gradient of min", grads[3], (upstream[2] * expected[2][1]).sum(0, np.float64), 1e-4)
        close("the gradient of max", grads[4], (upstream[2] * expected[2][2]).sum(0, np.float64), 1e-4)
        same("input gradients of an empty range", grads[5], upstream[3])


@case()
def low_bit_functions(run: Run) -> None:
    def function(a: Any, b: Any, c: Any, d: Any) -> Any:
        return [quant.binary(a), quant.ternary(b), quant.dorefa_weight(c, 3), quant.dorefa_activation(d, 2)]

    x = np.concatenate([random(2000), np.arange(-42, 43, dtype=F) / 42])
    magnitude, upstream = np.abs(x).astype(np.float64), random(len(x), seed=1)
    kept = magnitude > 0.7 * magnitude.mean()
    outputs, grads = run.passes(run.compile(function), [x] * 4, [upstream] * 4)
    close("binary", outputs[0], np.where(x >= 0, 1, -1) * magnitude.mean(), 1e-7)
    close("ternary", outputs[1], np.sign(x) * kept * magnitude[kept].mean(), 1e-7)
    same("dorefa_weight", outputs[2], 2 * (np.rint(np.clip(x * F(0.5) + F(0.5), 0, 1) * 7) / F(7)) - 1)
    same("dorefa_activation", outputs[3], np.rint(np.clip(x, 0, 1) * 3) / F(3))
    masks = {
        "binary": magnitude <= 1,
        "ternary": 1,
        "dorefa_weight": magnitude <= 1,
        "dorefa_activation": (x >= 0) & (x <= 1),
    }
    for (name, mask), grad in zip(masks.items(), grads or (), strict=False):
        same(f"the gradient of {name}", grad, upstream * mask)


@case()
def stochastic_round(run: Run) -> None:
    def function(x: Any, small: Any) -> Any:
        return [quant.stochastic_round(x, seed=7), quant.stochastic_round(small), quant.stochastic_round(small)]

    x, small, compiled = formulas.awkward_values(100_000, 1.0), 3 * random(500), run.compile(function)
    upstream = [random(len(x)), small, small]

    def rounded(values: Any, draw: int) -> Any:
        return formulas.fake_quant(values, 1, 0, -np.inf, np.inf, formulas.uniform(values.shape, draw))[0]

    rng.seed(3)
    for call in range(2):
        outputs, grads = run.passes(compiled, [x, small], upstream)
        same("values for a seed", outputs[0], rounded(x, 7))
        for index in (1, 2):
            same("fresh values", outputs[index], rounded(small, rng.shared_stream() + 2 * call + index))
        if grads is not None:
            same("the gradient", grads[0], upstream[0] * ~np.isnan(x))
    mean = to_numpy(quant.stochastic_round(tensor(np.full(_LARGE, -0.3)), seed=0)).mean()
    holds(f"the mean of a million roundings of -0.3, {mean}, is within 4 sigma", abs(mean + 0.3) < 4 * 0.46e-3)
