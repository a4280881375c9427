"""A graph model in a Keras config. The graph is the JSON of a checkpoint, which later releases read."""

import base64
import dataclasses
import json
import math
from typing import Any

import numpy as np
import safetensors.numpy

from .._base import InvalidValue, rng
from ..backend_api import Array, to_numpy
from ..ir import codec
from ..ir.checkpoint import FORMAT_VERSION
from ..ir.graph import Graph
from ..ir.model import Model
from ..nn import refined_state, state


def describe(model: Any) -> str:
    """All of a graph model but its values and custom quantizers."""
    graph = dataclasses.replace(model._graph, frozen=state.frozen(model), held=state.held(model))
    parts = {"format_version": 1, "graph": graph, "config": model._config}
    if quantizers := refined_state.refined(state.modules(model)):
        shapes = {f"{path}.{x}": tuple(getattr(q, x).shape) for path, q in quantizers.items() for x in q._refinement}
        parts |= {"format_version": 2, "refinement": shapes}
    if graph.target is not None:
        parts["format_version"] = 3
    return json.dumps(codec.encode(parts), separators=(",", ":"), allow_nan=False)


def described(text: str, custom_quantizers: dict[str, Any]) -> Model:
    """What `describe` described, with zeros for its values."""
    parts = json.loads(text)
    if parts["format_version"] > FORMAT_VERSION:
        raise InvalidValue(
            f"This model was saved in format version {parts['format_version']}, and this multiquant reads up to "
            f"version {FORMAT_VERSION}. Upgrade multiquant."
        )
    graph = codec.decode(parts["graph"])
    zeros = {name: np.zeros(info.shape, info.dtype) for name, info in graph.state.items()}
    zeros |= {name: np.zeros(shape, np.float32) for name, shape in parts.get("refinement", {}).items()}
    return Model(graph, zeros, custom_quantizers, parts["config"])


def constants_of(model: Any) -> str:
    """The variables that `with_fresh_values` cannot make anew, as text."""
    names = model._graph.state.keys() - _initializers(model._graph).keys()
    arrays = {name: np.array(to_numpy(model._member(tuple(name.split(".")))), order="C") for name in sorted(names)}
    return base64.b64encode(safetensors.numpy.save(arrays)).decode()


def with_fresh_values(data: Model, constants: str) -> Model:
    """The model with its layers initialized as `mq.nn` does it, since a Keras config has no weights."""
    values: dict[str, Array] = safetensors.numpy.load(base64.b64decode(constants))
    for name, fill in _initializers(data.graph).items():
        shape = data.graph.state[name].shape
        bound = 1 / math.sqrt(max(math.prod(shape[:-1]), 1))
        values[name] = rng.generator().uniform(-bound, bound, shape) if fill is None else np.full(shape, fill)
    return dataclasses.replace(data, values=data.values | values)


def _initializers(graph: Graph) -> dict[str, float | None]:
    """The first value of each of the layers' variables, or None for random weights."""
    found: dict[Any, float | None] = {}
    for node in graph.nodes:
        op = node.operation
        fills = (1.0, 0.0, 0.0, 1.0) if op.normalizes else (None,) * len(op.weights) + (0.0,) * op.has_bias
        for index, (name, fill) in enumerate(zip(node.inputs[1:], fills, strict=False)):
            if name in graph.state and (not graph.state[name].buffer or (op.state == "statistics" and index > 1)):
                found[name] = fill
    return found
