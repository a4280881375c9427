"""Conformance cases for FP8, FP4, NF4, MX and NVFP4."""

from typing import Any

import numpy as np

from ... import nn
from ...backend_api import Array
from ...nn.state import state_dict
from .. import float_formulas, formulas
from ..float_formulas import ELEMENTS, MX
from ..formulas import F
from ..harness import Run, case, close, random, same
from .layers import Parallel, compiled_call

_ROWS, _CHANNELS = 420, 40  # enough for the fused kernels, and with a short last block


def _spread(seed: int) -> Array:
    """Rows of very different sizes, with few bits each, so that many are ties."""
    coarse = np.rint(random(_ROWS, _CHANNELS, seed=seed) * 32) / 32
    return (coarse * 2.0 ** np.rint(3 * random(_ROWS, 1, seed=seed))).astype(F)


def _check(run: Run, quantizers: list[Any], x: Array, expected: list[tuple[Array, Any]]) -> None:
    upstream, count = random(*x.shape, seed=1), len(quantizers)
    if quantizers[0].spec.format in MX:  # an infinity that saturates has no gradient under mindspore.jit
        upstream[np.isinf(x)] = 0
    outputs, grads = run.passes(compiled_call(run, Parallel(*quantizers)), [x] * count, [upstream] * count)
    for index, (values, mask) in enumerate(expected):
        same(repr(quantizers[index]), outputs[index], values)
        if grads is not None:
            same(f"the gradient of {quantizers[index]!r}", grads[index], upstream * mask)


@case()
def float_elements(run: Run) -> None:
    """Every value, every tie and its two neighbours, and what lies beyond the ends."""
    parts = [np.array([np.nan, np.inf, -np.inf, 465, 1e30, -1e30, 7.5, 1.2], F)]
    for values in ELEMENTS.values():
        ties = (values[1:] + values[:-1]) / 2
        parts += [values, ties, np.nextafter(ties, F(np.inf)), np.nextafter(ties, F(-np.inf))]
    x, names = np.resize(np.concatenate(parts), (_ROWS, _CHANNELS)), ("fp8e4m3", "fp8e5m2", "fp4e2m1", "nf4")
    quantizers = [nn.Quantizer(f"{name}/fixed(-{ELEMENTS[name][-1]},{ELEMENTS[name][-1]})") for name in names]
    _check(run, quantizers, x, [float_formulas.scaled(name, x, F(1)) for name in names])


@case()
def float_ranges(run: Run) -> None:
    x = _spread(0)
    quantizers = [
        nn.Quantizer("fp8e4m3"),
        nn.Quantizer("fp8e5m2/token/dynamic"),
        nn.Quantizer("fp4e2m1/channel", role="weights", channels=_CHANNELS),
        nn.Quantizer("nf4/group20", role="weights", channels=x.shape),
    ]
    by_group = np.abs(x).reshape(-1, 20, _CHANNELS).max(1).repeat(20, 0)
    peaks = np.abs(x).max(), np.abs(x).max(1, keepdims=True), np.abs(x).max(0), by_group
    names = [quantizer.spec.format for quantizer in quantizers]
    expected = [
        float_formulas.scaled(name, x, peak / ELEMENTS[name][-1]) for name, peak in zip(names, peaks, strict=True)
    ]
    _check(run, quantizers, x, expected)


@case()
def block_formats(run: Run) -> None:
    x = _spread(1)
    x[0, :3], x[1] = (np.nan, np.inf, -np.inf), 0
    names, weights = (*MX, "nvfp4"), ("mxfp4", "nvfp4")
    quantizers = [nn.Quantizer(name) for name in names]
    quantizers += [nn.Quantizer(name, role="weights", channels=x.shape) for name in weights]
    expected = [float_formulas.in_blocks(name, x) for name in names]
    expected += [float_formulas.in_blocks(name, x.T).T for name in weights]
    _check(run, quantizers, x, [(values, 1) for values in expected])


@case()
def stochastic_floats(run: Run) -> None:
    x = random(2 * _ROWS, 32)
    specs = "fp8e4m3/fixed(-448,448)/stochastic", "nf4/fixed(-1,1)/stochastic", "mxfp4/stochastic"
    quantizers = [nn.Quantizer(spec) for spec in specs]
    chances = [formulas.uniform(x.shape, int(state_dict(quantizer)["draws"]) + 1) for quantizer in quantizers]
    expected = [
        float_formulas.scaled("fp8e4m3", x, F(1), chances[0]),
        float_formulas.scaled("nf4", x, F(1), chances[1]),
        (float_formulas.in_blocks("mxfp4", x, chances[2]), 1),
    ]
    _check(run, quantizers, x, expected)


@case(needs_gradients=True)
def learned_float_scale(run: Run) -> None:
    x, upstream, step = random(50, 8), random(50, 8, seed=1), F(0.25)
    quantizer = nn.Quantizer("fp4e2m1/learned")
    quantizer.assign("step", step)
    quantizer.assign("seen", 1.0)
    model = Parallel(quantizer)
    _, grads = run.passes(compiled_call(run, model), [x], [upstream], model)
    y, inside = float_formulas.scaled("fp4e2m1", x, step)
    (found,) = grads.values()
    close("the gradient of the step", found, F(np.sum(upstream * (y - x * inside) / step) / np.sqrt(8 * 6)))
