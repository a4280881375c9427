"""Conformance cases for `mq.ops`."""

import math
from typing import Any

import numpy as np

from ... import ops
from ...backend_api import Array, Function
from ...ops.operators import take_slice
from .. import formulas
from ..harness import Run, case, close, random, same


def smooth(run: Run, function: Function, formula: Function, inputs: list[Array]) -> None:
    """Check values against `formula` in float64, and gradients against its central differences."""
    expected = formula(*(x.astype(np.float64) for x in inputs))
    upstream = [random(*np.shape(value), seed=index) for index, value in enumerate(expected)]
    outputs, grads = run.passes(run.compile(function), inputs, upstream)
    for index, (output, value) in enumerate(zip(outputs, expected, strict=True)):
        close(f"output {index}", output, value)
    if grads is not None:
        for index, slope in enumerate(formulas.slopes(formula, inputs, upstream)):
            close(f"the gradient of input {index}", grads[index], slope, 2e-5)


@case()
def elementwise_ops(run: Run) -> None:
    def function(x: Any, y: Any) -> Any:
        return [
            ops.relu(x),
            ops.relu6(x),
            ops.leaky_relu(x, 0.2),
            ops.gelu(x),
            ops.silu(x),
            ops.hardswish(x),
            ops.sigmoid(x),
            ops.tanh(x),
            ops.exp(y),
            ops.log(ops.abs(x)),
            ops.sqrt(ops.abs(x)),
            ops.sign(x) + ops.round(x) + ops.floor(y),
            ops.maximum(x, y) + ops.minimum(0.5, x),
            ops.where(x > y, x, 2.0),
            ops.clip(x, y, 3.0),
        ]

    def formula(x: Array, y: Array) -> Any:
        sigmoid = 1 / (1 + np.exp(-x))
        return [
            np.maximum(x, 0),
            np.clip(x, 0, 6),
            np.maximum(x, 0.2 * x),
            x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2,
            x * sigmoid,
            x * np.clip(x + 3, 0, 6) / 6,
            sigmoid,
            np.tanh(x),
            np.exp(y),
            np.log(np.abs(x)),
            np.sqrt(np.abs(x)),
            np.sign(x) + np.rint(x) + np.floor(y),
            np.maximum(x, y) + np.minimum(0.5, x),
            np.where(x > y, x, 2.0),
            np.clip(x, y, 3.0),
        ]

    smooth(run, function, formula, [4 * random(6, 5), random(5)])


@case()
def corners_and_nan(run: Run) -> None:
    def function(a: Any, b: Any, c: Any, d: Any, e: Any, f: Any, g: Any, tied: Any, nan: Any) -> Any:
        return [
            ops.relu(a),
            ops.relu6(b),
            ops.abs(c),
            ops.clip(d, 0.0, 6.0),
            ops.maximum(e, 0.0),
            ops.straight_through(ops.round(f), f * 2.0),
            ops.stop_gradient(g) + g,
            ops.max(tied),
            ops.stack([ops.relu(nan), ops.relu6(nan), ops.sign(nan), ops.clip(nan, 0.0, 1.0), ops.minimum(0.0, nan)]),
            ops.stack([ops.max(nan), ops.min(nan)]),
        ]

    x = np.array([-1.5, 0, 0.5, 2.5, 6, 7], np.float32)
    nan = np.array([1, np.nan, -1] * 7, np.float32)
    upstream = [np.ones((), np.float32)] * 10
    outputs, grads = run.passes(run.compile(function), [*[x] * 7, np.array([3, 1, 3], np.float32), nan], upstream)
    same("round", outputs[5], [-2.0, 0, 0, 2, 6, 7])
    same("NaN in elementwise operations", np.isnan(outputs[8]), np.tile(np.isnan(nan), (5, 1)))
    same("NaN in min and max", outputs[9], [np.nan, np.nan])
    expected = {
        "relu": [0.0, 0, 1, 1, 1, 1],
        "relu6": [0.0, 0, 1, 1, 0, 0],
        "abs": [-1.0, 0, 1, 1, 1, 1],
        "clip": [0.0, 1, 1, 1, 1, 0],
        "maximum": [0, 0.5, 1, 1, 1, 1],
        "straight_through": [2.0] * 6,
        "stop_gradient": [1.0] * 6,
        "max": [0.5, 0, 0.5],
    }
    for (name, slope), grad in zip(expected.items(), grads or (), strict=False):
        same(f"the gradient of {name}", grad, slope)


@case()
def axis_ops_and_losses(run: Run) -> None:
    classes, weight = np.array([[2, 0, 3], [1, 1, 0]]), np.array([1, 2, 0.5, 3], np.float32)
    soft = np.exp(formulas.log_softmax(random(2, 3, 4, seed=5)))

    def function(x: Any, w: Any) -> Any:
        return [
            ops.sum(x, 1),
            ops.mean(x, (0, -1), keepdims=True),
            ops.min(x, -1),
            ops.max(x),
            ops.softmax(x, 1),
            ops.log_softmax(x),
            ops.matmul(x, w),
            ops.matmul(x, w[:, 0]),
            ops.cross_entropy(x, classes),
            ops.cross_entropy(x, classes, weight=weight),
            ops.cross_entropy(ops.softmax(x), soft, from_logits=False),
            ops.mse(x, soft),
        ]

    def formula(x: Array, w: Array) -> Any:
        log_p = formulas.log_softmax(x)
        losses = -np.take_along_axis(log_p, classes[..., None], -1)[..., 0]
        return [
            x.sum(1),
            x.mean((0, -1), keepdims=True),
            x.min(-1),
            x.max(),
            np.exp(formulas.log_softmax(x, 1)),
            log_p,
            x @ w,
            x @ w[:, 0],
            losses.mean(),
            np.average(losses, weights=weight[classes]),
            -(soft * log_p).sum(-1).mean(),
            ((x - soft) ** 2).mean(),
        ]

    smooth(run, function, formula, [random(2, 3, 4), random(4, 2)])


@case()
def shape_ops(run: Run) -> None:
    def function(x: Any) -> Any:
        return [
            ops.concat([x, x * 2.0]),
            ops.stack([x, -x], 1),
            ops.split(x, 2)[1],
            ops.split(x, [1], axis=1)[1],
            ops.pad(x, ((0, 0), (1, 2), (0, 1), (1, 0)), constant_values=3.0),
            ops.reshape(x, (-1, 6)),
            ops.transpose(x, (0, 3, 1, 2)),
            ops.flatten(x),
            ops.roll(x, 1),
            ops.roll(x, -7, 1),
            ops.roll(x, 2, 2),
            ops.upsample(x, (2, 3)),
            ops.zeros_like(x) + x[:, :1, :, -1:],
            take_slice(x, index=(0, None, (None, None, 2), (1, None, None), (1, None, 2))),
        ]

    def formula(x: Array) -> Any:
        return [
            np.concatenate([x, x * 2], -1),
            np.stack([x, -x], 1),
            x[..., 2:],
            x[:, 1:],
            np.pad(x, ((0, 0), (1, 2), (0, 1), (1, 0)), constant_values=3),
            x.reshape(-1, 6),
            x.transpose(0, 3, 1, 2),
            x.reshape(2, -1),
            np.roll(x, 1, -1),
            np.roll(x, -7, 1),
            x,
            x.repeat(2, 1).repeat(3, 2),
            np.zeros_like(x) + x[:, :1, :, -1:],
            x[0, None, ::2, 1:, 1::2],
        ]

    smooth(run, function, formula, [random(2, 3, 2, 4)])


@case()
def bilinear_resize(run: Run) -> None:
    def function(x: Any) -> Any:
        return [
            ops.resize(x, factor=(2, 3)),
            ops.resize(x, (7, 1), align_corners=True),
            ops.resize(x, 2, half_pixel=False),
        ]

    def at(x: Array, rows: Array, columns: Array) -> Array:
        for axis, positions in ((1, rows), (2, columns)):
            x = np.apply_along_axis(lambda line, at=positions: np.interp(at, np.arange(len(line)), line), axis, x)
        return x

    def formula(x: Array) -> Any:
        halves = at(x, (np.arange(6) + 0.5) / 2 - 0.5, (np.arange(15) + 0.5) / 3 - 0.5)
        return [halves, at(x, np.linspace(0, 2, 7), np.zeros(1)), at(x, np.array([0, 1.5]), np.array([0, 2.5]))]

    smooth(run, function, formula, [random(2, 3, 5, 2)])
