"""Comparing a graph model with its float self on inputs that are much larger than its example.

A recurrent state or a long mean can lose its accuracy there, while too few values are clipped to show it.
"""

import math
import weakref
from collections.abc import Sequence
from typing import Any

from ..accuracy.decisions import with_scores
from ..accuracy.isolation import float_plan, outputs_from, start
from ..accuracy.noise import FAR_OFF, noise_of
from ..backend_api import Array, Function
from ..simulate.graph_model import GraphModel
from ..simulate.plan import make_plan

_MOST_SAMPLES, _MOST_VALUES = 32, 2**16
# By model, the numbers of doublings at which it proved sound.
_sound: weakref.WeakKeyDictionary[Any, set[int]] = weakref.WeakKeyDictionary()


def check_larger(model: GraphModel, inputs: Sequence[Array], as_tensors: Function) -> str | None:
    """The text of a warning, or None. Each doubling of the size is examined once. The model has to be in eval mode."""
    if not (growth := _growth(model, inputs)) or growth in _sound.get(model, ()):
        return None
    graph = with_scores(model._graph)
    # After training at low bits, the float self may be the worse of the two.
    is_fine = all(info.scheme and info.scheme.bits >= 8 for info in graph.quantizers.values())
    if graph.quantizers and is_fine and not any(node.operation.is_random for node in graph.nodes):
        count = max(1, min(_MOST_SAMPLES, _MOST_VALUES // max(x[:1].size for x in inputs)))
        few = as_tensors(tuple(x[:: -(-len(x) // count)] for x in inputs))
        expected, found = (outputs_from(start(model, plan, few)) for plan in (float_plan(graph), make_plan(graph)))
        noise = noise_of(expected, found)
        if noise.relative_error >= FAR_OFF:
            return (
                f"On inputs of shape {inputs[0].shape[1:]}, the quantized model is far from the float model: "
                f"{noise.describe()}. Its example had {graph.inputs[0].shape[1:]}. Calibrate on inputs of this size."
            )
    _sound.setdefault(model, set()).add(growth)
    return None


def _growth(model: GraphModel, inputs: Sequence[Array]) -> int:
    """How often the largest input has doubled since the example. It is 0 for inputs that cannot be cut by sample."""
    nodes = model._graph.inputs
    if len(inputs) != len(nodes) or any(not x.size or x.shape[:1] != inputs[0].shape[:1] for x in inputs):
        return 0
    sizes = (math.prod(size or 1 for size in node.shape[1:]) for node in nodes)
    return max(max(x[:1].size // size, 1) for x, size in zip(inputs, sizes, strict=True)).bit_length() - 1
