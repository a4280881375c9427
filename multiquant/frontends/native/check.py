"""Checking an imported graph against the model that it came from."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..._base import InvalidValue, trees
from ...backend_api import Array, to_numpy
from ...ir.graph import Graph, numbered
from ...nn import state
from ...nn.module import RUNTIME

# Tolerances, relative to the largest output. EXACT covers reordered float32 sums; ROUGH covers a GPU's TF32.
EXACT, ROUGH = 1e-3, 5e-2


def check(found: Sequence[Array], expected: Any, tolerance: float, label: str) -> None:
    if problem := difference(found, trees.leaves(expected), tolerance):
        raise InvalidValue(
            f"Cannot trace {label}: on the example, the graph's {problem}. The model "
            "may draw random numbers or use a batch's statistics in eval mode, compute outside its framework, or "
            "change a tensor through a view of it. PyTorch's TransformerEncoder also zeroes padded tokens, unless it "
            "has enable_nested_tensor=False. "
            "Otherwise use mq.quantize_layers(model), which needs no graph."
        )


def difference(found: Sequence[Array], expected: Sequence[Array], tolerance: float) -> str | None:
    """The first output that differs by more than this share of its largest value, and how."""
    for index, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
        name = repr(numbered("output", index))
        if ours.shape != theirs.shape:
            return f"{name} has shape {ours.shape}, and the model's {theirs.shape}"
        ours, theirs = ours.astype(np.float64), theirs.astype(np.float64)
        largest = np.abs(theirs[np.isfinite(theirs)]).max(initial=0)
        wrong = ~np.isclose(ours, theirs, rtol=0, atol=tolerance * largest + 1e-7, equal_nan=True)
        if wrong.any():
            return (
                f"{name} is off by {np.abs(ours[wrong] - theirs[wrong]).max():.3g}, where the largest is {largest:.3g}"
            )
    return None


def evaluate(
    graph: Graph, values: Mapping[str, Array], quantizers: Mapping[str, Any], inputs: Sequence[Array]
) -> list[Array]:
    """The graph's outputs in eval mode, by NumPy."""
    known: dict[str, Any] = {**values, **{node.name: x for node, x in zip(graph.inputs, inputs, strict=True)}}
    reads = Counter((*graph.outputs, *(operand for node in graph.nodes for operand in node.inputs)))
    offsets = _bias_offsets(graph, quantizers)
    for node in graph.nodes[len(inputs) :]:
        operands: list[Any] = [known[operand] if isinstance(operand, str) else operand for operand in node.inputs]
        if node.name in offsets:
            operands[2] = offsets[node.name] + (0 if operands[2] is None else operands[2])
        if node.quantizer:
            quantizer = quantizers[node.quantizer]
            with state.mode(quantizer, False):
                known[node.name] = to_numpy(quantizer(RUNTIME.tensor(operands[0], state.first_variable(quantizer))))
        else:
            with np.errstate(all="ignore"):
                known[node.name] = node.operation.run(*operands, **node.attrs)
        reads.subtract(node.inputs)
        for operand in node.inputs:
            if isinstance(operand, str) and not reads[operand]:
                known.pop(operand, None)
    return [np.asarray(known[name]) for name in graph.outputs]


def _bias_offsets(graph: Graph, quantizers: Mapping[str, Any]) -> dict[str, Array]:
    """By layer, what `refine` adds to its bias. A graph model adds it where the quantizer rounds a layer's weight."""
    found, users = {}, graph.users()
    for node in graph.nodes:
        if node.quantizer and getattr(quantizers[node.quantizer], "_corrects_bias", False):
            for user in users[node.name]:
                if user is None or not (
                    user.operation.is_layer and user.operation.has_bias and user.inputs[1] == node.name
                ):
                    raise InvalidValue(
                        f"Cannot trace the refined layer of {node.quantizer!r}, because its graph has no place for the "
                        "corrected bias. Call mq.quantize on the float model, and refine the result."
                    )
                found[user.name] = to_numpy(quantizers[node.quantizer].bias_offset)
    return found
