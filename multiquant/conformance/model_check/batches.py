"""The inputs that a model is checked on."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ... import nn
from ...backend_api import Array
from ...ir.graph import Node
from ...nn import state
from ...simulate.graph_model import GraphModel

_FEWEST_SAMPLES, _MOST_SAMPLES, _VALUES_IN_A_BATCH = 2, 8, 2**17


def batches(model: Any, example: Sequence[Array] | None) -> Iterator[tuple[Array, ...]]:
    """Endless batches: variations of the example, or random values if it shows nothing of the data."""
    generator = np.random.default_rng(0)
    nodes = model._graph.inputs if isinstance(model, GraphModel) else [None] * len(example or ())
    if example is None:
        example = [np.zeros((1, *node.shape[1:]), node.dtype) for node in model._graph.inputs]
    if isinstance(model, GraphModel):
        model._check_inputs(example)
    inputs = [
        (x.astype(node.dtype if node else _dtype(model, x)), node) for x, node in zip(example, nodes, strict=True)
    ]
    size = np.clip(_VALUES_IN_A_BATCH // sum(math.prod(x.shape[1:]) for x in example), _FEWEST_SAMPLES, _MOST_SAMPLES)
    while True:
        rows = generator.integers(len(example[0]), size=size)
        yield tuple(
            _varied(generator, x[rows % len(x)]) if x.min() != x.max() else _random(generator, model, node, x, size)
            for x, node in inputs
        )


def _dtype(model: Any, x: Array) -> str:
    """Whole numbers are indices only if the model has a table to look them up in."""
    looks_up = any(isinstance(module, (nn.Embedding, GraphModel)) for module in state.modules(model).values())
    return "bool" if x.dtype == bool else "int64" if looks_up and x.dtype.kind in "iu" else "float32"


def _varied(generator: np.random.Generator, x: Array) -> Array:
    """Noise makes copies of one sample differ, without which BatchNorm would see no variance."""
    if x.dtype.kind != "f" or not np.isfinite(x).all():
        return x
    return np.clip(x + generator.normal(0, x.std() / 4, x.shape), x.min(), x.max()).astype(np.float32)


def _random(generator: np.random.Generator, model: Any, node: Node | None, like: Array, size: int) -> Array:
    shape = (size, *like.shape[1:])
    if like.dtype.kind == "f":
        return generator.uniform(*_input_range(model, node), shape).astype(np.float32)
    return generator.integers(2 if like.dtype == bool else _fewest_rows(model), size=shape).astype(like.dtype)


def _input_range(model: Any, node: Node | None) -> tuple[float, float]:
    quantizer = model._member(tuple(node.output_quant.split("."))) if node and node.output_quant else None
    low, high = getattr(quantizer, "range", (0, 0))
    return (np.min(low), np.max(high)) if np.max(high) > np.min(low) else (-1, 1)


def _fewest_rows(model: Any) -> int:
    """The size of the smallest embedding table, so that every table takes the indices."""
    rows = []
    for module in state.modules(model).values():
        if isinstance(module, GraphModel):
            graph = module._graph
            shapes: dict[Any, Any] = {name: item.shape for name, item in (graph.state | graph.by_name()).items()}
            rows += [shapes[node.inputs[1]][0] for node in graph.nodes if node.operation.takes_indices]
        elif isinstance(module, nn.Embedding):
            rows.append(module.weight.shape[0])
    return min(rows, default=2)
