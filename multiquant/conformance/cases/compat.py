"""Conformance cases for `compat.tensorlayer` and `compat.contrib_quantize`."""

from typing import Any

import numpy as np

from ...backend_api import Array
from ...compat import contrib_quantize as contrib
from ...compat import tensorlayer as tl
from ...nn.state import load_state_dict, parameters, state_dict
from .. import formulas
from ..formulas import F
from ..harness import Run, case, close, random, same
from .layers import Parallel, compiled_call


def _overflow(x: Array, bits: int) -> Array:
    step = (x.max() - x.min()) / x.dtype.type(2**bits - 1)
    return np.rint((x - x.min()) / step) * step + x.min()


@case()
def tensorlayer_functions(run: Run) -> None:
    def function(a: Any, b: Any, c: Any, d: Any, e: Any, f: Any, g: Any, h: Any, noise: Any, constant: Any) -> Any:
        return [
            tl.quantize(a),
            tl.cabs(b),
            tl.quantize_active(c, 2),
            tl.quantize_weight(d, 2),
            tl.quantize_weight(e, 1),
            tl.quantize_active_overflow(f, 2),
            tl.ternary_operation(g),
            tl.compute_alpha(h),
            tl.quantize_weight_overflow(noise, 5),
            tl.quantize_weight_overflow(constant, 8) + tl.compute_alpha(constant * 0.0),
        ]

    x, g = np.array([-1.5, -0.4, 0, 0.1, 0.8], F), np.array([3, -2, 0.5, 1, -0.25], F)
    noise, constant = random(5000), np.full(5, 0.3, F)
    expected = {
        "quantize": ([-1.0, -1, 0, 1, 1], np.clip(g, -1, 1)),
        "cabs": ([1, 0.4, 0, 0.1, 0.8], g * [0, -1, 0, 1, 1]),
        "quantize_active": (np.array([-4, -1, 0, 0, 2]) / 3, g),
        "quantize_weight": (np.array([-3, -1, 1, 1, 3]) / 3, g * [0, 1, 1, 1, 1]),
        "quantize_weight at one bit": ([-0.56, -0.56, 0, 0.56, 0.56], g),
        "quantize_active_overflow": (-1.5 + np.array([0, 1, 2, 2, 3]) * 2.3 / 3, g),
        "ternary_operation": ([-1.0, -1, 0, 0, 1], g),
        "compute_alpha": (0.9, np.array([-1, -1, 0, 0, 1]) * 2 / 3),
        "quantize_weight_overflow": (_overflow(noise, 5), noise),
        "a constant tensor": (constant, g),
    }
    outputs, grads = run.passes(
        run.compile(function), [*[x] * 8, noise, constant], [*[g] * 7, np.array(2, F), noise, g]
    )
    same("quantize_weight_overflow", outputs[8], _overflow(noise, 5))
    for index, (name, (values, slope)) in enumerate(expected.items()):
        close(name, outputs[index], values, 3e-7)
        if grads is not None:
            close(f"the gradient of {name}", grads[index], slope, 3e-7)


@case()
def tensorlayer_layers(run: Run) -> None:
    x, image = random(6, 4), random(2, 3, 5, 5)
    model = Parallel(
        tl.BinaryDense(3, "lrelu0.1", in_channels=4),
        tl.TernaryDense(3, b_init=None, in_channels=4),
        tl.DorefaDense(2, 3, 3, b_init=None, in_channels=4),
        tl.QuanConv2d(4, 5, 2, (2, 2), (2, 2), data_format="channels_first", b_init=None, in_channels=3),
        tl.QuanDenseWithBN(3, bitW=32, bitA=6, in_channels=4),
        tl.Scale(),
    )
    start = state_dict(model)
    start |= {name: random(*start[name].shape, seed=index) for index, name in enumerate(parameters(model))}
    load_state_dict(model, start)
    w = [start.get(f"branches.{index}.weight", np.zeros(0)) for index in range(5)]
    gamma, beta, scale = start["branches.4.gamma"], start["branches.4.beta"], start["branches.5.scale"]

    def folded(w: Array, gamma: Array, beta: Array) -> list[Array]:
        product = x @ w
        return [(_overflow(x, 6) @ w - product.mean(0)) * gamma / np.sqrt(product.var(0) + 1e-5) + beta]

    binary = x @ np.sign(w[0]) + start["branches.0.bias"]
    kept = np.abs(w[1]) > 0.7 * np.abs(w[1]).mean()
    alpha, levels = np.abs(w[1])[kept].mean(), np.rint(np.minimum(np.abs(x), 1) * 7) / 7
    pixels = formulas.padded(_overflow(image, 5).transpose(0, 2, 3, 1), (0, 1), (0, 1))
    expected = [
        np.maximum(binary, 0.1 * binary),
        x @ (alpha * np.sign(w[1]) * kept),
        levels @ (2 * np.rint(np.clip(w[2] / 2 + 0.5, 0, 1) * 3) / 3 - 1),
        formulas.conv(pixels, _overflow(w[3], 4), (2, 2)).transpose(0, 3, 1, 2),
        folded(w[4], gamma, beta)[0],
        x * scale,
    ]
    upstream = [random(*value.shape, seed=3) for value in expected]
    outputs, grads = run.passes(compiled_call(run, model), [x, x, x, image, x, x], upstream, wrt=model)
    for layer, output, value in zip(model.branches, outputs, expected, strict=True):
        close(type(layer).__name__, output, value)
    close("the moving mean", state_dict(model)["branches.4.moving_mean"], 0.9 + 0.1 * (x @ w[4]).mean(0))
    close("the moving variance", state_dict(model)["branches.4.moving_variance"], 0.9 + 0.1 * (x @ w[4]).var(0))
    if grads is None:
        return
    to_ternary, signs = x.T @ upstream[1], np.sign(w[1]) * kept
    slopes = {
        "0.weight": np.clip(x.T @ (upstream[0] * np.where(binary > 0, 1, 0.1)), -1, 1),
        "1.weight": alpha * to_ternary + (to_ternary * signs).sum() * signs / kept.sum(),
        "2.weight": levels.T @ upstream[2] * (np.abs(w[2]) <= 1),
        "3.weight": np.einsum("nhwijc,nohw->ijco", formulas.windows(pixels, (2, 2), (2, 2)), upstream[3]),
        **dict(
            zip(
                ("4.weight", "4.gamma", "4.beta"),
                formulas.slopes(folded, [w[4], gamma, beta], upstream[4:5]),
                strict=True,
            )
        ),
        "5.scale": (x * upstream[5]).sum().reshape(1),
    }
    for name, slope in slopes.items():
        close(f"the gradient of {name}", grads[f"branches.{name}"], slope, 2e-5)


@case()
def contrib_quantizers(run: Run) -> None:
    last = contrib.LastValueQuantize(per_channel=True, num_bits=4, narrow_range=True, channels=3)
    average = contrib.MovingAvgQuantize(ema_decay=0.9, symmetric=True)
    model = Parallel(contrib.FixedQuantize(-1, 3), last, average)
    call, biased, steps = compiled_call(run, model), np.zeros(2), 0
    for step in range(5):
        x, upstream = random(500, 3, seed=step) * F(1 + step) + F(step % 2), random(500, 3)
        model.train(step != 3)
        outputs, grads = run.passes(call, [x] * 3, [upstream] * 3)
        if step != 3:
            extremes, steps, ratio = np.array(formulas.extremes(x, 0)), steps + 1, -254 / 256
            biased -= 0.1 * (biased - [min(x.min(), x.max() / ratio), max(x.max(), ratio * x.min())])
        same(f"the last range at step {step}", [last.min, last.max], extremes)
        close(f"the average range at step {step}", [average.min, average.max], biased / (1 - 0.9**steps))
        stored = state_dict(average)
        expected = [
            formulas.fake_quant_min_max(x, -1, 3, 8, False, True),
            formulas.fake_quant_min_max(x, extremes[0], extremes[1], 4, True, True),
            formulas.fake_quant_min_max(x, stored["min"], stored["max"], 8, False, False),
        ]
        for index, (values, below, above) in enumerate(expected):
            name = f"{type(model.branches[index]).__name__} at step {step}"
            same(name, outputs[index], values)
            if grads is not None:
                same(f"the gradient of {name}", grads[index], upstream * ~(below | above))
