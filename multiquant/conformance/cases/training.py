"""Conformance cases for a layer's training call, on enough values to use the fused kernels and their threads."""

from typing import Any

import numpy as np

from ... import nn
from ...backend_api import Array, tensor
from ...config.config import Config
from ...nn.state import load_state_dict, state_dict
from ...workflow.quantize import quantize
from .. import formulas
from ..formulas import F
from ..harness import Run, case, close, holds, random, same
from .layers import compiled_call

_SHAPE, _ALL = (33, 21, 35, 3), (0, 1, 2)
_GAMMA, _BETA = np.array([3, -2, 0.5, 1, -0.1, 2], F), np.array([1, 0, -0.2, 4, 0.1, -1], F)


def _block(weights: str, activations: str) -> Any:
    net = nn.Sequential(nn.Conv2d(3, 6, 1, bias=False), nn.BatchNorm(6, momentum=0.25), nn.ReLU6())
    load_state_dict(net, state_dict(net) | {"0.weight": random(1, 1, 3, 6), "1.weight": _GAMMA, "1.bias": _BETA})
    overrides = {"input": "float", "0": {"activations": activations}}
    return quantize(net, Config(weights, overrides=overrides), example=random(1, *_SHAPE[1:]))


def _weights(state: dict[str, Array]) -> Any:
    w = state["0.weight"][0, 0]
    scale, top = (
        (state["0.weight_quant.step"], 7) if "0.weight_quant.step" in state else (np.abs(w).max(0) / F(127), 127)
    )
    return formulas.fake_quant(w, scale, 0, -top, top)


def _check_second_call(run: Run, weights: str, activations: str, qmax: int) -> None:
    model, x = _block(weights, activations), 1.2 * random(*_SHAPE) + 5
    block = compiled_call(run, model)
    block(tensor(random(*_SHAPE, seed=1)))
    before = state_dict(model)
    w, w_inside, w_slope = _weights(before)
    raw = x.astype(np.float64) @ w
    unit = formulas.normalised(raw, _ALL)
    h = unit * _GAMMA + _BETA
    learned = "0.output_quant.step" in before
    scale = before["0.output_quant.step"] if learned else F((before["0.output_quant.max"] + min(h.max(), 6)) / 2 / qmax)
    y, inside, slope = formulas.fake_quant(np.clip(h, 0, 6), scale, 0, 0, qmax)
    # Leave out values near a tie or a clipping bound, where float rounding could go either way.
    is_clear = (np.abs(h / scale % 1 - 0.5) > 0.01) & (np.abs(h) > 1e-4) & (np.abs(h - 6) > 1e-4)
    holds("some values are clipped", (h > 6).any() and (h < 0).any() and is_clear.mean() > 0.95)
    upstream = ((1 + random(*h.shape)) * is_clear).astype(F)

    outputs, grads = run.passes(lambda x: [block(x)], [x], [upstream], wrt=model)
    state = state_dict(model)
    close(f"the output of {activations}", outputs[0] * is_clear, y * is_clear)
    for name, batch in (("mean", raw.mean(_ALL)), ("var", raw.var(_ALL, ddof=1))):
        close(
            f"the running {name}", state[f"1.running_{name}"], 0.75 * before[f"1.running_{name}"] + 0.25 * batch, 1e-4
        )
    if grads is None:
        return
    passed = upstream * inside * (h > 0) * (h < 6)
    raw_grad = (passed - passed.mean(_ALL) - unit * (passed * unit).mean(_ALL)) * _GAMMA / np.sqrt(raw.var(_ALL) + 1e-5)
    w_grad = (x - x.mean(_ALL, np.float64)).reshape(-1, 3).T @ raw_grad.reshape(-1, 6)
    close("the gradient of BatchNorm's bias", grads["1.bias"], passed.sum(_ALL, np.float64), 1e-4)
    close("the gradient of BatchNorm's weight", grads["1.weight"], (passed * unit).sum(_ALL), 1e-4)
    close("the gradient of the weights", grads["0.weight"][0, 0], w_grad * w_inside, 1e-3)
    if learned:
        expected = (upstream * slope).sum() / np.sqrt(h[0].size * qmax)
        close("the gradient of the output's step", grads["0.output_quant.step"], expected, 1e-4)
        expected = (w_grad * w_slope).sum(0) / np.sqrt(w.size * 7)
        close("the gradient of the weights' steps", grads["0.weight_quant.step"], expected, 1e-3)
    else:
        same("the weights' range", state["0.weight_quant.max"], formulas.extremes(state["0.weight"][0, 0], 0)[1])


@case(compiles=False)
def normalized_layer(run: Run) -> None:
    _check_second_call(run, "int8/channel", "uint6/ema(0.9999999)", 63)
    _check_second_call(run, "int4/channel", "uint3", 7)
