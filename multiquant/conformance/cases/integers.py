"""Conformance cases that compare eval mode with the integer program on NumPy, and with sums of Python integers."""

import math
from typing import Any

import numpy as np

from ... import nn
from ..._base import trees
from ...backend_api import tensor
from ...config.config import Config
from ...inference.predict import predict
from ...nn.state import load_state_dict
from ...ptq.calibrate import calibrate_unchecked
from ...workflow.convert import convert
from ...workflow.quantize import quantize
from .. import graphs
from ..formulas import F
from ..harness import Run, case, holds, same

_CONFIGS = (
    Config(),
    Config("int4/channel", "uint4"),
    Config("uint8/channel", "int6"),
    Config("int16", "uint16"),
    Config("int8/pow2", "uint8/pow2"),
    Config("ternary/channel", "uint12", overrides={"0": {"weights": "dorefa8"}, "7": {"weights": "binary"}}),
)


def _agree(what: str, model: Any, inputs: Any) -> None:
    expected = trees.leaves(convert(model)(*inputs))
    for how, outputs in (("eval mode", model(*map(tensor, inputs))), ("predict", predict(model, inputs))):
        for index, output in enumerate(trees.leaves(outputs)):
            same(f"output {index} of {what}, by {how}", output, expected[index])


@case(compiles=False)
def integer_operations(run: Run) -> None:
    for seed, (name, recipe) in enumerate(graphs.OPERATIONS.items()):
        for config in (Config(), Config("int16", "int16")):
            _agree(f"{name} with {config.activations}", *graphs.quantized(recipe, seed, config))


@case(compiles=False)
def integer_graphs(run: Run) -> None:
    for seed, config in enumerate(_CONFIGS):
        _agree(f"random graph {seed}", *graphs.quantized(graphs.net, seed, config))


@case(compiles=False)
def target_graphs(run: Run) -> None:
    """Between them, these have each kind of step of each runtime's arithmetic."""
    mixed = Config(activations="int16", overrides={"resize": {"activations": "uint8"}}, target="tflite-micro")
    for config in (*(Config(target=name) for name in ("onnxruntime", "litert", "tflite-micro")), mixed):
        _agree(f"{config.activations} for {config.target}", *graphs.quantized(graphs.mixture, 0, config))


def _twice(accumulator: int, real: float) -> int:
    """gemmlowp's rounding: to 31 bits with ties upwards, and then to a whole number with ties away from zero."""
    fraction, exponent = math.frexp(real)
    high = (accumulator * round(fraction * 2**31) + 2**30) >> 31
    return int(math.copysign((abs(high) + (2**-exponent >> 1)) >> -exponent, high))


@case(compiles=False)
def target_roundings(run: Run) -> None:
    """A layer whose accumulator is its input's code, and whose multiplier is 1/4 or about 0.3."""
    codes = np.arange(-127, 128)
    for step in (F(4), F(3.3)):
        formulas = {
            "tflite-micro": np.array([_twice(int(code), 1 / float(step)) for code in codes]),
            **dict.fromkeys(("litert", "onnxruntime"), np.rint(codes.astype(F) * (F(1) / step))),
        }
        for target, expected in formulas.items():
            layer, x, top = nn.Linear(1, 1, bias=False), codes.astype(F)[:, None], float(127 * step)
            load_state_dict(layer, {"weight": np.ones((1, 1), F)})
            overrides = {"linear": {"activations": f"int8/fixed({-top},{top})"}}
            config = Config("int2/fixed(-1,1)", "int8/fixed(-127,127)", overrides=overrides, target=target)
            model = quantize(layer, config, example=x).eval()
            same(f"a layer for {target}", np.rint(predict(model, x).ravel() / step), expected.astype(F))


@case(compiles=False)
def large_accumulators(run: Run) -> None:
    """The bias cancels sums far above 2^24, so that the output shows their last bit."""
    generator, size = np.random.default_rng(0), 6000
    weight, row = generator.integers(100, 128, size), generator.integers(200, 255, size)
    weight[:8], x = (127, 1, 1, 1, 1, 1, 1, 1), np.tile(row, (16, 1))
    x[:, 1:8] = generator.integers(0, 16, (16, 7))
    sums = [sum(int(a) * int(b) for a, b in zip(sample, weight, strict=True)) for sample in x]
    bias = -F(sums[0] - 128)
    holds("the sums pass 2^24", min(sums) > 2**26)
    config = Config("int8", "uint8/fixed(0,255)")
    for layer, shape in (
        (nn.Linear(size, 1), (size,)),
        (nn.Conv2d(size // 4, 1, 2), (2, 2, size // 4)),
        (nn.Conv1d(1, 1, size), (size, 1)),
    ):
        load_state_dict(layer, {"weight": weight.reshape(*shape, 1).astype(F), "bias": np.array([bias])})
        inputs = x.reshape(-1, *shape).astype(F)
        model = calibrate_unchecked(quantize(layer, config, example=inputs), inputs)
        expected = np.array([total + int(bias) for total in sums], F)
        same(f"{type(layer).__name__} in eval mode", predict(model, inputs).ravel(), expected)
        same(f"{type(layer).__name__} as integers", convert(model)(inputs).ravel(), expected)
