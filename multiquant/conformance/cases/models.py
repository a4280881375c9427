"""Conformance cases for whole models: seeding, optimizers, quantized graphs and checkpoints."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from ... import nn, ops, optim
from ..._base import rng
from ...backend_api import Array, tensor, to_numpy
from ...config.config import Config
from ...inference.predict import predict
from ...nn.gradients import value_and_grad
from ...nn.state import load_state_dict, state_dict
from ...workflow.quantize import quantize
from ...workflow.save_load import load, save
from .. import formulas
from ..formulas import F
from ..harness import EAGER, Run, case, close, holds, random, same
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


def _quantized_block() -> Any:
    model = _Block()
    state = {name: random(*value.shape, seed=len(name)) for name, value in state_dict(model).items()}
    load_state_dict(model, state | {"bn.weight": np.array([1.5, -0.7], F), "bn.running_var": np.ones(2, F)})
    return quantize(model, example=random(1, 4, 4, 2))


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


def _reloaded(model: Any) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        save(model, Path(folder, "model.safetensors"))
        return load(Path(folder, "model.safetensors"))


@case()
def delay_and_freezing(run: Run) -> None:
    plain = nn.Sequential(nn.Linear(2, 2, bias=False), nn.BatchNorm(2, momentum=1.0))
    load_state_dict(plain, state_dict(plain) | {"0.weight": np.eye(2, dtype=F)})
    model = quantize(plain, Config("int8", "uint8/last", delay=2, freeze_bn_delay=3), example=random(1, 2))
    call = compiled_call(run, model)
    for step in range(1, 5):
        if step == 2 and run.mode == EAGER:  # both delays must survive a save and a load
            model = _reloaded(model).train()
            call = compiled_call(run, model)
        x, before = random(2000, 2, seed=step) + step, state_dict(model)
        y, state = to_numpy(call(tensor(x))), state_dict(model)
        holds(f"call {step} is {'quantized' if step >= 2 else 'float'}", (len(np.unique(y)) <= 256) == (step >= 2))
        same(f"the input's range at call {step}", state["input.output_quant.max"], x.max())
        moved = (state["1.running_mean"] != before["1.running_mean"]).all()
        holds(f"BatchNorm is {'frozen' if step >= 3 else 'live'} at call {step}", moved == (step < 3))
        same("the count of calls", state["training_calls"], step)


class _Recurrent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm = nn.LSTM(3, 2)

    def forward(self, x: Any, h: Any, c: Any) -> Any:
        outputs, state = self.lstm(x, (h, c))
        return [outputs, state[1]]


def _lstm_formula(x: Array, h: Array, c: Array, w: Array, u: Array, bias: Array, rounded: Any = None) -> list[Array]:
    rounded, outputs = rounded or (lambda place, values: values), []
    for step in range(x.shape[1]):
        gates = rounded("gates", x[:, step] @ w + bias + h @ u)
        i, f, _, o = np.split(rounded("sigmoid", 1 / (1 + np.exp(-gates))), 4, -1)
        c = rounded("cell", f * c + i * rounded("tanh", np.tanh(np.split(gates, 4, -1)[2])))
        h = rounded("output", o * rounded("tanh", np.tanh(c)))
        outputs.append(h)
    return [np.stack(outputs, 1), c]


@case()
def lstm(run: Run) -> None:
    model, inputs = _Recurrent(), [random(4, 2, 3), random(4, 2), random(4, 2, seed=1)]
    weights = [random(3, 8), random(2, 8), random(8)]
    load_state_dict(model, dict(zip(state_dict(model), weights, strict=True)))
    upstream = [random(4, 2, 2), random(4, 2, seed=2)]
    outputs, grads = run.passes(compiled_call(run, model), inputs, upstream, wrt=model)
    for index, expected in enumerate(_lstm_formula(*(inputs + weights))):
        close(f"output {index}", outputs[index], expected)
    if grads is not None:
        for (name, grad), slope in zip(
            grads.items(), formulas.slopes(_lstm_formula, inputs + weights, upstream)[3:], strict=True
        ):
            close(f"the gradient of {name}", grad, slope, 2e-5)

    def rounded(place: str, values: Array) -> Array:
        scale, qmin = {"sigmoid": (1 / 256, 0), "tanh": (1 / 128, -128)}.get(place, (8 / 255, -128))
        return formulas.fake_quant(values.astype(F), scale, 0, qmin, qmin + 255)[0]

    # A range whose zero point is 128 without a tie.
    config = Config(activations=f"uint8/fixed({-128 * 8 / 255},{127 * 8 / 255})")
    quantized = quantize(model, config, example=tuple(inputs), state={"input_2": "output_1"})
    (w, w_scale), (u, _) = _weights(weights[0]), _weights(weights[1])
    bias = np.rint(weights[2] / (w_scale * 8 / 255)) * w_scale * 8 / 255
    x, h, c = (rounded("input", values) for values in inputs)
    outputs = compiled_call(run, quantized)(*map(tensor, inputs))
    for index, expected in enumerate(_lstm_formula(x, h, c, w, u, bias, rounded)):
        close(f"quantized output {index}", outputs[index], expected)


@case(compiles=False)
def checkpoints(run: Run) -> None:
    model, x = _quantized_block(), random(6, 4, 4, 2)
    model(x)
    loaded = _reloaded(model)
    holds("a loaded model has the same names", state_dict(loaded).keys() == state_dict(model).keys())
    for name, value in state_dict(model).items():
        same(name, state_dict(loaded)[name], value)
    for index, output in enumerate(predict(model, x)):
        same(f"output {index}", predict(loaded, x)[index], output)
