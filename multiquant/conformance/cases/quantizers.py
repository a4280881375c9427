"""Conformance cases for `nn.Quantizer`."""

from typing import Any

import numpy as np

from ... import nn
from ..._base import rng
from ...backend_api import Array, tensor
from ...nn.state import state_dict
from .. import formulas
from ..formulas import F
from ..harness import Run, case, close, holds, random, same
from .layers import Parallel, compiled_call

_CHANNELS = 6


def _batch(step: int, rows: int = 4000) -> Array:
    """A batch that is large enough for the fused kernels, with a different range for each channel and step."""
    return (random(rows, _CHANNELS, seed=step) + F(0.5)) * np.linspace(0.5, 2, _CHANNELS, dtype=F) * F(1 + step % 3)


def _check_step(what: str, run: Run, call: Any, x: Array, expected: list[tuple[Array, Any]], names: list[str]) -> None:
    upstream = random(*x.shape, seed=1)
    outputs, grads = run.passes(call, [x] * len(expected), [upstream] * len(expected))
    for index, (values, mask) in enumerate(expected):
        same(f"{names[index]} {what}", outputs[index], values)
        if grads is not None:
            same(f"the gradient of {names[index]} {what}", grads[index], upstream * mask)


@case()
def running_ranges(run: Run) -> None:
    rules: dict[str, tuple[int, int, float | None]] = {  # qmin, qmax and the decay
        "uint8": (0, 255, 0.999),
        "int8/channel/ema(0.5)": (-127, 127, 0.5),
        "uint5/narrow/channel/last": (1, 31, 0.0),
        "int6/full/pow2/minmax": (-32, 31, None),
    }
    quantizers = [nn.Quantizer(spec, channels=_CHANNELS) for spec in rules]
    model = Parallel(*quantizers)
    call = compiled_call(run, model)
    ranges: list[Any] = [None] * len(rules)
    weights = [F(0)] * len(rules)
    for step in range(5):
        x = _batch(step)
        x[step, :3] = np.nan, np.inf, -np.inf
        model.train(step != 3)
        expected = []
        for index, (spec, (qmin, qmax, decay)) in enumerate(rules.items()):
            batch = np.array(formulas.extremes(x, 0 if "channel" in spec else None))
            if step != 3 and decay is not None:
                weights[index] += (1 - weights[index]) * F(1 - decay)
                moved = step and decay
                ranges[index] = (
                    ranges[index] + (batch - ranges[index]) * (F(1 - decay) / weights[index]) if moved else batch
                )
            elif step != 3:
                ranges[index] = np.array(formulas.extremes(np.stack([batch, ranges[index]]))) if step else batch
            grid = formulas.grid(ranges[index][0], ranges[index][1], qmin, qmax, "pow2" in spec)
            expected.append(formulas.fake_quant(x, *grid, qmin, qmax)[:2])
        _check_step(f"at step {step}", run, call, x, expected, list(rules))
        for spec, quantizer, (low, high) in zip(rules, quantizers, ranges, strict=True):
            same(f"the range of {spec} at step {step}", quantizer.range, np.array([low, high]))


@case()
def present_ranges(run: Run) -> None:
    roles = {
        "int8/channel": "weights",
        "uint6/group96": "weights",
        "uint8/fixed(-1,3)": "activations",
        "int8/token/dynamic": "activations",
        "uint8/dynamic": "activations",
    }
    x = _batch(0)
    model = Parallel(*(nn.Quantizer(spec, role=role, channels=x.shape) for spec, role in roles.items()))
    call = compiled_call(run, model)
    for step in range(2):
        x = _batch(step)
        groups = [np.array(formulas.extremes(x[start : start + 96], 0)) for start in range(0, len(x), 96)]
        by_row = np.repeat(np.stack(groups, 1), 96, 1)[:, : len(x)]
        cases: list[tuple[Any, int, int]] = [
            (formulas.extremes(x, 0), -127, 127),
            (by_row, 0, 63),
            ((-1, 3), 0, 255),
            (formulas.extremes(x, 1, keepdims=True), -127, 127),
            (formulas.extremes(x), 0, 255),
        ]
        expected = [
            formulas.fake_quant(x, *formulas.grid(r[0], r[1], low, high), low, high)[:2] for r, low, high in cases
        ]
        _check_step("in eval mode" if step else "in training", run, call, x, expected, list(roles))
        model.eval()


@case()
def measured_once(run: Run) -> None:
    percentile, mse = nn.Quantizer("uint8/channel/percentile(99)", channels=_CHANNELS), nn.Quantizer("int5/mse")
    call = compiled_call(run, Parallel(percentile, mse))
    x = _batch(0)
    for batch in (0 * x, x, 5 * x):  # all zeros do not count, and after the first data the range holds
        outputs = call(tensor(batch), tensor(batch))
    close("the percentiles", percentile.range, np.percentile(x.astype(np.float64), [1, 99], axis=0), 1e-6)
    same(
        "values by percentile",
        outputs[0],
        formulas.fake_quant(5 * x, *formulas.grid(*percentile.range, 0, 255), 0, 255)[0],
    )
    same("values by mse", outputs[1], formulas.fake_quant(5 * x, mse.scale, 0, -15, 15)[0])
    _check_least_error("mse", x, mse.scale, 15)


def _check_least_error(what: str, x: Array, scale: Array, qmax: int) -> None:
    def error(scale: Any) -> float:
        return float(((formulas.fake_quant(x, scale, 0, -qmax, qmax)[0] - x).astype(np.float64) ** 2).sum())

    ratio = error(scale) / min(map(error, np.linspace(0.05, 1, 200) * np.abs(x).max() / qmax))
    holds(f"the error of {what}, {ratio:.3f} times the least of a full search, is within 2% of it", ratio < 1.02)


@case()
def learned_steps(run: Run) -> None:
    x = _batch(0)
    weights = nn.Quantizer("int4/channel", role="weights", channels=_CHANNELS)
    activations = nn.Quantizer("uint3")
    model = Parallel(weights, activations)
    call, upstream = compiled_call(run, model), 1 + np.abs(random(*x.shape))
    run.passes(call, [x, x], [upstream] * 2, wrt=model)
    started = state_dict(model)
    _check_least_error("a learned step's start", x[:, 0], weights.scale[0], 7)

    x = 2 * x
    outputs, grads = run.passes(call, [x, x], [upstream] * 2, wrt=model)
    for name, value in state_dict(model).items():
        same(f"{name} at the second call", value, started[name])
    for index, (quantizer, qmin, count, axis) in enumerate(
        ((weights, -7, x.size, 0), (activations, 0, _CHANNELS, None))
    ):
        values, _, slope = formulas.fake_quant(x, quantizer.scale, quantizer.zero_point, qmin, 7)
        same(f"values of {quantizer.spec}", outputs[index], values)
        if grads is not None:
            expected = (upstream * slope).sum(axis, np.float64) / np.sqrt(count * 7)
            close(f"the step's gradient of {quantizer.spec}", grads[f"branches.{index}.step"], expected, 1e-4)


@case()
def low_bit_quantizers(run: Run) -> None:
    specs = [("binary/channel", "weights"), ("ternary/group64", "weights"), ("dorefa2", "weights")]
    specs += [("binary", "activations"), ("dorefa3", "activations")]
    x = _batch(0, rows=128)
    call = compiled_call(run, Parallel(*(nn.Quantizer(spec, role=role, channels=x.shape) for spec, role in specs)))
    magnitude, signs, upstream = np.abs(x).astype(np.float64), np.where(x >= 0, 1.0, -1.0), random(*x.shape)
    groups = magnitude.reshape(2, 64, -1)
    kept = groups > 0.7 * groups.mean(1, keepdims=True)
    expected = [
        (signs * magnitude.mean(0), magnitude <= 1),
        (signs * (kept * groups.mean(1, where=kept, keepdims=True)).reshape(x.shape), 1),
        (2 * np.rint(np.clip(x / 2 + 0.5, 0, 1) * 3) / 3 - 1, magnitude <= 1),
        (signs, magnitude <= 1),
        (np.rint(np.clip(x, 0, 1) * 7) / 7, (x >= 0) & (x <= 1)),
    ]
    outputs, grads = run.passes(call, [x] * len(specs), [upstream] * len(specs))
    for index, (values, mask) in enumerate(expected):
        close(" for ".join(specs[index]), outputs[index], values, 2e-7)
        if grads is not None:
            same("the gradient of " + " for ".join(specs[index]), grads[index], upstream * mask)


@case()
def stochastic_and_delayed(run: Run) -> None:
    rng.seed(1)
    names = ["int4/fixed(-3.5,3.5)/stochastic", "binary/fixed(-2,2)/stochastic", "uint8/last"]
    model = Parallel(nn.Quantizer(names[0]), nn.Quantizer(names[1]), nn.Quantizer(names[2], delay=3))
    call, start = compiled_call(run, model), state_dict(model)
    for step, training in enumerate((True, False, True, True)):
        model.train(training)
        calls = step + (step == 0)
        x = _batch(step)
        first, second = (formulas.uniform(x.shape, int(start[f"branches.{i}.draws"]) + calls) for i in (0, 1))
        grid = formulas.grid(*formulas.extremes(x if training else _batch(0)), 0, 255)
        expected = [
            formulas.fake_quant(x, 0.5, 0, -7, 7, first if training else None)[:2],
            (np.where(second < (1 + x / 2) / 2 if training else x >= 0, F(2), F(-2)), np.abs(x) <= 1),
            (x, 1) if training and calls < 3 else formulas.fake_quant(x, *grid, 0, 255)[:2],
        ]
        _check_step(f"at call {step}", run, call, x, expected, names)
