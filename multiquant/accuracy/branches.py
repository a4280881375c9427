"""Following the branches of concatenations through a graph, so that each can be judged on its own scale."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ..backend_api import Array
from ..ir.graph import Graph, Node, Operand
from ..ops.record import ELEMENTWISE, Scale
from ..simulate.cursor import Cursor
from .noise import Masks


class Branches:
    """Labels each value with the branch that it entered a concatenation by.

    A label stays with its value through moves, elementwise functions and further concatenations.

    Attributes:
        final: The names of the nodes whose values reach an output in that way.
    """

    def __init__(self, graph: Graph) -> None:
        self._graph, self._users, self._activations = graph, graph.users(), graph.activations()
        self._nodes = {node.name: node for node in graph.main_nodes}
        self._makers = {node.result: node for node in self._nodes.values()}
        self._numbers: dict[str, int] = {}
        self._labels: dict[Operand, Array] = {}
        self.final, self._followed = set[str](), set[str]()
        for node in reversed(self._nodes.values()):
            carriers = {user.name for user in self._carriers(node)}
            if node.result in graph.outputs or carriers & self.final:
                self.final.add(node.name)
            if node.name in self.final or _joins(node) or carriers & self._followed:
                self._followed.add(node.name)

    def _sources(self, node: Node) -> list[Operand]:
        """The operands whose values keep their labels in this node's result."""
        varying: list[Operand] = [operand for operand in node.inputs if operand in self._activations]
        is_unary = node.operation.axes is ELEMENTWISE and len(varying) == 1
        return varying if _joins(node) or is_unary else varying[:1] if node.passes_on else []

    def _carriers(self, node: Node) -> list[Node]:
        users = [user for user in self._users[node.result] if user and user.name in self._nodes]
        return [user for user in users if node.result in self._sources(user)]

    def requantizers_after(self, name: str) -> list[str]:
        """The later concatenations, and nodes between those and an output, that round this node's values again."""
        found, pending = dict[str, bool](), [(self._nodes[name], _joins(self._nodes[name]))]
        while pending:
            node, is_joined = pending.pop()
            for user in self._carriers(node):
                if user.name in self._followed and user.name not in found:
                    found[user.name] = (is_joined or _joins(user)) and user.rounding not in (None, "kept")
                    pending.append((user, is_joined or _joins(user)))
        return [name for name in self._nodes if found.get(name)]

    def walk(self, cursor: Cursor) -> Iterator[tuple[Node, Cursor]]:
        """Run a graph from its start. Yields each node and the cursor after it. `masks` tells of the values so far."""
        self._labels = {}
        for step in cursor.plan.steps:
            node, before = self._nodes[step.name], cursor
            cursor = cursor.step()
            if node.name in self._followed and node.name in self._activations:
                self._label(node, before, cursor)
            yield node, cursor

    def _label(self, node: Node, before: Cursor, after: Cursor) -> None:
        if _joins(node):
            parts = [self._of_branch(name, x) for name, x in zip(node.inputs, before.operands(), strict=True)]
            self._labels[node.result] = node.operation.run(*parts, **node.attrs)
        elif (sources := self._sources(node)) and (labels := self._labels.get(sources[0])) is not None:
            if node.operation.axes is ELEMENTWISE or node.operation.is_identity:
                self._labels[node.result] = np.broadcast_to(labels, tuple(after.result.shape))
            elif len(node.inputs) == 1:
                self._labels[node.result] = node.operation.run(labels, **node.attrs)

    def _of_branch(self, operand: Operand, x: Any) -> Array:
        if operand in self._labels:
            return self._labels[operand]
        is_branch = operand in self._activations
        number = self._numbers.setdefault(self._named(operand), len(self._numbers) + 1) if is_branch else 0
        return np.broadcast_to(np.float32(number), tuple(x.shape))

    def _named(self, operand: Operand) -> str:
        """The name of the node that computed a value, before any changes of its shape."""
        node = self._makers[str(operand)]
        while node.passes_on and not node.operation.axes.keeps_samples_apart(node.attrs, len(node.shape)):
            node = self._makers[str(node.inputs[0])]
        return node.name

    def masks(self, value: str) -> Masks:
        labels = self._labels.get(value)
        masks = {} if labels is None else {name: labels == number for name, number in self._numbers.items()}
        return {name: mask for name, mask in masks.items() if mask.any()}

    def output_masks(self) -> Sequence[Masks]:
        return [self.masks(name) for name in self._graph.outputs]


def _joins(node: Node) -> bool:
    return node.operation.scale is Scale.JOIN
