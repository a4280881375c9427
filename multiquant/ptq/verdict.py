"""Comparing a graph model with its float self on one batch."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from .._base import trees
from ..accuracy.branches import Branches
from ..accuracy.collapse import Collapse, Collapses
from ..accuracy.decisions import Decisions, with_scores
from ..accuracy.isolation import float_plan, outputs_from, start
from ..accuracy.noise import FAR_OFF, Masks, OutputNoise, noise_of
from ..backend_api import Array, Tensor, to_numpy
from ..ir.graph import Graph
from ..ops.record import Scale
from ..simulate.graph_model import GraphModel
from ..simulate.plan import make_plan


@dataclasses.dataclass(frozen=True)
class Verdict:
    """`graph` is the model's, with the outputs that were judged. `expected` are those of the float self."""

    graph: Graph
    expected: list[Array]
    masks: Sequence[Masks]
    noise: OutputNoise
    collapses: list[Collapse]
    decisions: Decisions

    @property
    def is_sound(self) -> bool:
        return not self.collapses and self.noise.relative_error < FAR_OFF


def judge(model: GraphModel, inputs: Sequence[Tensor], expected: list[Array] | None = None) -> Verdict:
    graph = with_logits(model._graph)
    branches = Branches(with_scores(model._graph))
    collapses = Collapses(branches)
    for node, cursor in branches.walk(start(model, make_plan(graph), inputs)):
        collapses.add(node, cursor)
    if expected is None:
        expected = outputs_from(start(model, float_plan(graph), inputs))
    found, masks, decisions = outputs_from(cursor), [branches.masks(name) for name in graph.outputs], Decisions()
    decisions.add(expected, found)
    return Verdict(graph, expected, masks, noise_of(expected, found, masks), collapses.found(), decisions)


def with_logits(graph: Graph) -> Graph:
    """A final softmax is judged by its input, because on a few samples one close call would swamp its error."""
    graph, nodes = with_scores(graph), graph.by_name()

    def logits(output: str) -> str:
        node = nodes.get(output)
        while node and (node.passes_on or node.quantizer):
            node = nodes.get(str(node.inputs[0]))
        return str(node.inputs[0]) if node and node.operation.scale is Scale.PROBABILITY else output

    return dataclasses.replace(graph, outputs=tuple(map(logits, graph.outputs)))


def first_not_finite(model: GraphModel, inputs: Sequence[Tensor]) -> str | None:
    """The node from which on the float self has NaN, or else the last at which infinities start."""
    name, was_finite = None, True
    for cursor in start(model, float_plan(model._graph), inputs).steps():
        y = to_numpy(trees.leaves(cursor.result)[0])
        if y.dtype.kind == "f" and np.isnan(y).any():
            return cursor.node
        is_finite = bool(np.isfinite(y).all())
        name, was_finite = cursor.node if was_finite and not is_finite else name, is_finite
    return name
