"""Conformance cases for the layers of `mq.nn`."""

from typing import Any

import numpy as np

from ... import nn
from ..._base import rng
from ...backend_api import Array, Function, tensor
from ...nn.state import load_state_dict, parameters, state_dict
from .. import formulas
from ..formulas import conv, padded, windows
from ..harness import Run, case, close, random, same


class Parallel(nn.Module):
    """Applies layer i to input i, so that one compiled function can test many layers."""

    def __init__(self, *layers: nn.Module) -> None:
        super().__init__()
        self.branches = nn.ModuleList(layers)

    def forward(self, *inputs: Any) -> Any:
        return [self.branches[index](inputs[index]) for index in range(len(inputs))]


def compiled_call(run: Run, model: nn.Module) -> Function:
    def call(*inputs: Any) -> Any:
        return model(*inputs)

    return run.compile(call)


def check_layers(run: Run, layers: list[tuple[nn.Module, Array, Function]]) -> None:
    """Check (layer, input, formula) triples. A formula takes the input, and then the layer's parameters."""
    model = Parallel(*(layer for layer, _, _ in layers))
    start = state_dict(model)
    load_state_dict(model, start | {name: random(*start[name].shape, seed=9) for name in parameters(model)})
    inputs, call = [x for _, x, _ in layers], compiled_call(run, model)
    arguments = [[x, *(state_dict(layer)[name] for name in parameters(layer))] for layer, x, _ in layers]
    expected = [
        formula(*[x.astype(np.float64) for x in args]) for (_, _, formula), args in zip(layers, arguments, strict=True)
    ]
    upstream = [random(*value.shape, seed=2) for value in expected]
    outputs, by_input = run.passes(call, inputs, upstream)
    _, by_name = run.passes(call, inputs, upstream, wrt=model)
    for index, (layer, x, formula) in enumerate(layers):
        what = f"{type(layer).__name__} (layer {index})"
        close(what, outputs[index], expected[index])
        if by_input is not None:
            slopes = formulas.slopes(lambda *args, f=formula: [f(*args)], arguments[index], [upstream[index]])
            if x.dtype.kind == "f":
                close(f"the input gradient of {what}", by_input[index], slopes[0], 2e-5)
            for name, slope in zip(parameters(layer), slopes[1:], strict=True):
                close(f"the gradient of {name} in {what}", by_name[f"branches.{index}.{name}"], slope, 2e-5)


@case()
def convolutions(run: Run) -> None:
    x = random(2, 6, 5, 4)
    check_layers(
        run,
        [
            (
                nn.Conv2d(4, 3, 3, stride=2, padding="same"),
                x,
                lambda x, w, b: conv(padded(x, (0, 1), (1, 1)), w, (2, 2)) + b,
            ),
            (nn.Conv2d(4, 2, (2, 3), padding=(1, 2), bias=False), x, lambda x, w: conv(padded(x, (1, 1), (2, 2)), w)),
            (
                nn.Conv2d(4, 6, 2, groups=2, dilation=2, bias=False),
                x,
                lambda x, w: conv(x, w, dilation=(2, 2), groups=2),
            ),
            (
                nn.Conv2d(4, 2, 2, stride=(2, 1), dilation=(1, 3), bias=False),
                x,
                lambda x, w: conv(x, w, (2, 1), (1, 3)),
            ),
            (nn.Conv2d(4, 8, 2, groups=4, stride=(1, 2), bias=False), x, lambda x, w: conv(x, w, (1, 2), groups=4)),
            (
                nn.Conv2d(4, 4, 2, groups=4, stride=2, dilation=2, bias=False),
                x,
                lambda x, w: conv(x, w, (2, 2), (2, 2), groups=4),
            ),
            (
                nn.Conv1d(4, 2, 2, padding="same"),
                x[0],
                lambda x, w, b: conv(padded(x[:, None], (0, 0), (0, 1)), w[None])[:, 0] + b,
            ),
        ],
    )


@case()
def other_layers(run: Run) -> None:
    x = random(2, 5, 4, 3)
    check_layers(
        run,
        [
            (nn.Linear(3, 2), x, lambda x, w, b: x @ w + b),
            (nn.Embedding(4, 3), np.array([[3, 0], [3, 1]]), lambda x, w: w[np.rint(x).astype(int)]),
            (nn.LayerNorm(3), x, lambda x, w, b: formulas.normalised(x, -1) * w + b),
            (nn.BatchNorm(3), x, lambda x, w, b: formulas.normalised(x, (0, 1, 2)) * w + b),
            (nn.BatchNorm(3), x[0, 0], lambda x, w, b: formulas.normalised(x, 0) * w + b),
            (nn.MaxPool2d(2), x, lambda x: windows(x, (2, 2), (2, 2)).max((3, 4))),
            (
                nn.MaxPool2d(3, stride=2, padding="same"),
                x,
                lambda x: windows(padded(x, (1, 1), (0, 1), -np.inf), (3, 3), (2, 2)).max((3, 4)),
            ),
            (
                nn.AvgPool2d(2, stride=1, padding="same"),
                x,
                lambda x: np.nanmean(windows(padded(x, (0, 1), (0, 1), np.nan), (2, 2), (1, 1)), (3, 4)),
            ),
            (nn.AvgPool2d(3, padding=1), x, lambda x: windows(padded(x, (1, 1), (1, 1)), (3, 3), (3, 3)).mean((3, 4))),
            (nn.Sequential(nn.ReLU(), nn.GlobalAvgPool()), x, lambda x: np.maximum(x, 0).mean((1, 2))),
        ],
    )


class _Counter(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.total = nn.Buffer(np.zeros(3))

    def forward(self, x: Any) -> Any:
        self.assign("total", self.total + x[0])
        return x


@case()
def layer_state_and_modes(run: Run) -> None:
    rng.seed(0)
    model = Parallel(nn.BatchNorm(3, momentum=0.25), nn.BatchNorm(3), nn.Dropout(0.25), _Counter())
    call, stream = compiled_call(run, model), int(state_dict(model)["branches.2.draws"])
    mean, variance, total = np.zeros(3), np.ones(3), np.zeros(3)
    for step in (1, 2):
        x = 2 * random(4, 2, 2, 3, seed=step) + 1
        outputs = call(*map(tensor, (x, x[0, 0], x, x[0, 0])))
        mean += (x.mean((0, 1, 2)) - mean) * 0.25
        variance += (x.var((0, 1, 2), ddof=1) - variance) * 0.25
        total += x[0, 0, 0]
        close("dropout", outputs[2], np.where(formulas.uniform(x.shape, stream + step) >= 0.25, x / 0.75, 0))
    trained = state_dict(model)
    close("the running mean", trained["branches.0.running_mean"], mean)
    close("the running variance", trained["branches.0.running_var"], variance)
    close("an assigned buffer", trained["branches.3.total"], total)

    model.eval()  # the graph that was compiled in training mode has to notice
    outputs = call(*map(tensor, (x, x[0, 0], x, 0 * x[0, 0])))
    close("BatchNorm in eval mode", outputs[0], (x - mean) / np.sqrt(variance + 1e-5))
    same("dropout in eval mode", outputs[2], x)
    for name, value in state_dict(model).items():
        same(f"{name} after a call in eval mode", value, trained[name])
