"""Conformance cases for `multiquant.fixedpoint`."""

from typing import Any

import numpy as np

from ... import fixedpoint
from ...backend_api import tensor
from ..formulas import F
from ..harness import Run, case, close, holds, random, same


@case(compiles=False)
def fixed_point_arithmetic(run: Run) -> None:
    rng = np.random.default_rng(0)
    # Up to 2^24, where float32 has no room for the half that rounding adds.
    v, w = rng.integers(-(2**24), 2**24, (64, 4)), rng.integers(1, 2**12, (64, 4)) * np.array([1, -1, 1, -1])
    f = np.array([3, 0, -2, 20])
    a, b = fixedpoint.FixedPoint(tensor(v), 24, f), fixedpoint.FixedPoint(tensor(w), 12, f)
    expected = {
        "a + b": (a + b, v + w),
        "a - b": (a - b, v - w),
        "a * b": (a * b, v * w),
        "a / b": (a / b, np.sign(v * w) * (np.abs(v) // np.abs(w))),
        "a << 1": (a << 1, v * 2),
        "shift": (a.shift(-3), v >> 3),
        "downscale": (a.downscale(f - 2)[0], (v + 2) >> 2),
        "rescale by 0": (a.rescale(f)[0], v),
    }
    for name, (result, codes) in expected.items():
        same(name, result.values, np.clip(codes, -(2**24), 2**24 - 1).astype(F))
    same("to_float", a.to_float(), (v / 2.0**f).astype(F))
    exponents = np.arange(-125, 127)
    powers = np.ldexp(F(1), exponents)
    for ranges, bits in ((powers, 0), (np.nextafter(powers, F(0)), 0), (np.nextafter(powers, F(np.inf)), 1)):
        found = fixedpoint.FixedPoint.max_frac_bits(7, tensor(ranges), clamp=False)
        same("max_frac_bits around powers of two", found, (7 - exponents - bits).astype(F))


@case(compiles=False)
def fixed_point_layer(run: Run) -> None:
    weights, biases = fixedpoint.WeightQuantizer(4), fixedpoint.AlignedWeightQuantizer(8)
    outputs = fixedpoint.OutputQuantizer(8)

    def function(x: Any, weight: Any, bias: Any) -> Any:
        total = fixedpoint.FixedPoint.quantize(x, 7, 5).promote(24) @ weights(weight)
        return [outputs(total + biases(bias, total)).to_float()]

    x, weight, bias, upstream = random(6, 5), random(5, 3) / 4, random(3) / 32, random(6, 3)
    x_codes = np.clip(np.rint(x * 32), -128, 127)
    scales = np.abs(weight).max(0) / F(7)
    weight_codes = np.rint(weight / scales)
    bias_bits = np.minimum(7 - np.ceil(np.log2(np.abs(bias) / scales)), 5)
    total = x_codes @ weight_codes + np.rint(bias / scales * 2**bias_bits) * 2 ** (5 - bias_bits)
    scale_bits = 8 - np.ceil(np.log2(scales))
    scale_codes = np.minimum(np.rint(scales * 2**scale_bits), 255)
    codes = np.clip(np.floor(total.astype(float) * scale_codes * 2 ** (7 - 5 - scale_bits) + 0.5), -128, 127)
    with fixedpoint.recording(True):
        (y,), grads = run.passes(function, [x, weight, bias], [upstream])
    same("the outputs", y, (codes / 128).astype(F))
    same("the recorded shift", outputs.shift.value, 2 - scale_bits)
    recorded = weights.qweights.value
    holds("the weights were recorded", recorded is not None)
    same("the recorded weights", recorded and recorded.values, weight_codes)
    if grads is not None:
        used = scale_codes / 2**scale_bits
        close("the input's gradient", grads[0], upstream @ (weight_codes * used).T)
        close("the bias's gradient", grads[2], upstream.sum(0) * used / scales)
        # Each scale's gradient reaches the greatest weight of its column.
        by_scale = (upstream * (total / 32 - (x_codes / 32 @ weight + bias) * used / scales**2)).sum(0)
        greatest = np.sign(weight) * (np.abs(weight) == np.abs(weight).max(0))
        close("the weight's gradient", grads[1], x_codes.T / 32 @ upstream * used / scales + greatest * by_scale / 7)
