"""Conformance cases that compare eval mode with the integer program on NumPy, and with sums of Python integers."""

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
