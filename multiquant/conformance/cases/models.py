"""Whole models: seeding, optimizers, quantized graphs and checkpoints."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from ... import nn, ops, optim, rng
from ...contract import Array
from ...dispatch import tensor, to_numpy
from ...nn.gradients import value_and_grad
from ...nn.state import load_state_dict, state_dict
from ...workflow.config import Config
from ...workflow.files import load, save
from ...workflow.inference import predict
from ...workflow.quantize import quantize
from .. import formulas
from ..formulas import F
from ..harness import Run, case, close, holds, random, same
from .layers import compiled_call


@case(compiles=False)
def seeded_weights(run: Run) -> None:
    rng.seed(0)
    state = state_dict(nn.Sequential(nn.Conv2d(4, 6, 3, groups=2), nn.Linear(5, 7)))
    generator = np.random.default_rng(0)
    generator.integers(2**32)  # the stream of the unseeded functions is drawn first
    same("a convolution's weights", state["0.weight"], generator.uniform(-(18**-0.5), 18**-0.5, (3, 3, 2, 6)).astype(F))
    same("a dense layer's weights", state["1.weight"], generator.uniform(-(5**-0.5), 5**-0.5, (5, 7)).astype(F))


@case(compiles=False, needs_gradients=True)
def optimizers(run: Run) -> None:
    x, y = random(8, 3), random(8, 2)
    for name in ("SGD", "Adam"):
        model = nn.Linear(3, 2, bias=False)
        w = state_dict(model)["weight"].astype(np.float64)
        options: dict[str, Any] = {"momentum": 0.9} if name == "SGD" else {"eps": 1e-3}
        optimizer = getattr(optim, name)(model, 0.1, weight_decay=0.2, **options)
        mean, square = np.zeros_like(w), np.zeros_like(w)
        for step in range(1, 11):
            optimizer.lr = lr = 0.1 / step
            optimizer.step(value_and_grad(lambda model=model: ops.mse(model(x), y), model)()[1])
            grad = 2 * x.T @ (x @ w - y) / y.size
            if name == "SGD":
                mean = 0.9 * mean + grad + 0.2 * w
                w = w - lr * mean
            else:
                mean, square = 0.9 * mean + 0.1 * grad, 0.999 * square + 0.001 * grad**2
                w = w * (1 - lr * 0.2) - lr * mean / (1 - 0.9**step) / (np.sqrt(square / (1 - 0.999**step)) + 1e-3)
        close(f"the weights after ten steps of {name}", state_dict(model)["weight"], w)


class _Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv = nn.Conv2d(2, 2, 3, padding="same")
        self.bn = nn.BatchNorm(2, momentum=1.0)
        self.head = nn.Linear(32, 3)

    def forward(self, x: Any) -> Any:
        h = ops.relu(self.bn(self.conv(x))) + x
        return self.head(ops.flatten(h)), h[..., :1]


def _activations(x: Array, low: Any, high: Any) -> tuple[Array, Array]:
    scale, zero_point = formulas.grid(low, high, 0, 255)
    return formulas.fake_quant(x.astype(F), scale, zero_point, 0, 255)[0], scale


def _weights(w: Array) -> tuple[Array, Array]:
    scale = np.abs(w).max(tuple(range(w.ndim - 1))) / F(127)
    return formulas.fake_quant(w, scale, 0, -127, 127)[0].astype(np.float64), scale


def _block_formula(x: Array, state: dict[str, Array], live: bool, ranges: dict[str, Any]) -> Any:
    """The outputs, the dense layer's input and the convolution's output. Empty `ranges` are filled in."""

    def rounded(name: str, values: Array) -> tuple[Array, Array]:
        return _activations(values, *ranges.setdefault(name, formulas.extremes(values.astype(F))))

    x, x_scale = rounded("input", x)
    w, w_scale = _weights(state["conv.weight"])
    raw = formulas.conv(formulas.padded(x, (1, 1), (1, 1)), w)
    if live:
        h = formulas.normalised(raw, (0, 1, 2)) * state["bn.weight"] + state["bn.bias"]
    else:
        factor = state["bn.weight"] / np.sqrt(state["bn.running_var"] + 1e-5)
        bias = state["bn.bias"] + (state["conv.bias"] - state["bn.running_mean"]) * factor
        step = x_scale * w_scale * np.abs(factor)
        h = raw * factor + np.rint(bias / step) * step
    h, h_scale = rounded("add", rounded("conv", np.maximum(h, 0))[0] + x)
    w, w_scale = _weights(state["head.weight"])
    bias = np.rint(state["head.bias"] / (h_scale * w_scale)) * (h_scale * w_scale)
    return [rounded("head", h.reshape(len(h), -1) @ w + bias)[0], h[..., :1]], h.reshape(len(h), -1), raw


def _quantized_block(config: Config | None = None) -> Any:
    model = _Block()
    state = {name: random(*value.shape, seed=len(name)) for name, value in state_dict(model).items()}
    load_state_dict(model, state | {"bn.weight": np.array([1.5, -0.7], F), "bn.running_var": np.ones(2, F)})
    return quantize(model, config, example=random(1, 4, 4, 2))


@case()
def quantized_model(run: Run) -> None:
    model, x = _quantized_block(), random(6, 4, 4, 2)
    call, upstream = compiled_call(run, model), [random(6, 3), np.zeros((), F)]
    ranges: dict[str, Any] = {}
    for training in (True, False):
        model.train(training)
        before = state_dict(model)
        expected, features, raw = _block_formula(x, before, training, ranges)
        outputs, grads = run.passes(call, [x], upstream, wrt=model)
        when = "in training" if training else "in eval mode"
        for index, output in enumerate(outputs):
            close(f"output {index} {when}", output, expected[index])
        state = state_dict(model)
        for name, (low, high) in ranges.items():
            close(
                f"the range of {name} {when}",
                [state[f"{name}.output_quant.{end}"] for end in ("min", "max")],
                [low, high],
            )
        if training:
            close("the running mean", state["bn.running_mean"], raw.mean((0, 1, 2)) + before["conv.bias"])
        if grads is not None and training:  # nothing is clipped at a range's first step
            close("the dense layer's weight gradient", grads["head.weight"], features.T @ upstream[0])
            close("the dense layer's bias gradient", grads["head.bias"], upstream[0].sum(0))
        if grads is not None:
            holds(f"gradients reach the folded layer {when}", grads["conv.weight"].all() and grads["bn.weight"].all())
    for name, value in state.items():
        same(f"{name} after a call in eval mode", value, before[name])


@case()
def delay_and_freezing(run: Run) -> None:
    plain = nn.Sequential(nn.Linear(2, 2, bias=False), nn.BatchNorm(2, momentum=1.0))
    load_state_dict(plain, state_dict(plain) | {"0.weight": np.eye(2, dtype=F)})
    model = quantize(plain, Config("int8", "uint8/last", delay=2, freeze_bn_delay=3), example=random(1, 2))
    call = compiled_call(run, model)
    for step in range(1, 5):
        x, before = random(2000, 2, seed=step) + step, state_dict(model)
        y, state = to_numpy(call(tensor(x))), state_dict(model)
        holds(f"call {step} is {'quantized' if step >= 2 else 'float'}", (len(np.unique(y)) <= 256) == (step >= 2))
        same(f"the input's range at call {step}", state["input.output_quant.max"], x.max())
        moved = (state["1.running_mean"] != before["1.running_mean"]).all()
        holds(f"BatchNorm is {'frozen' if step >= 3 else 'live'} at call {step}", moved == (step < 3))
        same("the count of calls", state["training_calls"], step)


@case(compiles=False)
def checkpoints(run: Run) -> None:
    model, x = _quantized_block(), random(6, 4, 4, 2)
    model(x)
    with tempfile.TemporaryDirectory() as folder:
        save(model, Path(folder, "block.safetensors"))
        loaded = load(Path(folder, "block.safetensors"))
    holds("a loaded model has the same names", state_dict(loaded).keys() == state_dict(model).keys())
    for name, value in state_dict(model).items():
        same(name, state_dict(loaded)[name], value)
    for index, output in enumerate(predict(model, x)):
        same(f"output {index}", predict(loaded, x)[index], output)
