"""Conformance cases for refined weights."""

import functools

import numpy as np

from ... import nn
from ...backend_api import Tensor, tensor
from ...config.config import Config
from ...inference.predict import predict
from ...nn.state import load_state_dict, state_dict
from ...refining.refine import refine
from ...workflow.quantize import quantize
from ..harness import Run, case, close, random, same

_floats = functools.partial(np.array, dtype=np.float32)
_SCALE = _floats([0.25, 0.5])


@case()
def refined_weights(run: Run) -> None:
    """A refined layer rounds its weights plus their offsets, by the stored scale, and adds the bias offset."""
    layer = nn.Linear(3, 2, weight_quant="int3/channel/last")
    weight, offset = _floats([[0.3, -0.2], [0.1, 1.4], [-0.6, 0.9]]), _floats([[0.2, 0.2], [-0.1, 0.9], [0.1, -0.4]])
    stored = {"min": -3 * _SCALE, "max": 3 * _SCALE, "weight_offset": offset, "bias_offset": _floats([1, -2])}
    load_state_dict(
        layer, {"weight": weight, "bias": _floats([0.5, 0])} | {f"weight_quant.{k}": v for k, v in stored.items()}
    )
    codes, is_inside = _floats([[2, 0], [0, 3], [-2, 1]]), _floats([[1, 1], [1, 0], [1, 1]])
    x, upstream = random(4, 3), random(4, 2, seed=1)
    graph = quantize(layer, Config(activations="float"), example=x)

    def call_layer(x: Tensor) -> list[Tensor]:
        return [layer(x)]

    def call_graph(x: Tensor) -> list[Tensor]:
        return [graph(x)]

    for name, model, call in (("layer", layer, call_layer), ("graph", graph, call_graph)):
        outputs, grads = run.passes(run.compile(call), [x], [upstream], wrt=model)
        close(f"the output of the {name}", outputs[0], x @ (codes * _SCALE) + [1.5, -2])
        same(f"the range of the {name}", state_dict(model)["weight_quant.max"], 3 * _SCALE)
        if grads is not None:
            close(f"the gradient of the {name}'s weights", grads["weight"], x.T @ upstream * is_inside)
            close(f"the gradient of the {name}'s bias", grads["bias"], upstream.sum(0))


@case(compiles=False)
def refining(run: Run) -> None:
    """Two equal inputs with weights of 0.45 both round to 0, but one of them can take a whole step for both."""
    layer, x = nn.Linear(2, 1, bias=False), np.repeat(random(16, 1), 2, 1)
    load_state_dict(layer, {"weight": _floats([[0.45], [0.45]])})
    q = refine(quantize(layer, Config("int2/fixed(-1,1)", "float"), example=x), x, progress=False)
    close("the output", predict(q, tensor(x)), x[:, :1])
