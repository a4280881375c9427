"""Measuring the output error that one node's quantizers cause.

Everything after the node runs in float. Everything before it stays quantized, because the node's range was measured on
those inputs. On float inputs, the node would be blamed for clipping that an earlier node caused.
"""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from ..backend_api import Array, Tensor, to_numpy
from ..ir.graph import Graph, Node
from ..quant.spec import ROLES
from ..simulate.cursor import Cursor
from ..simulate.graph_model import GraphModel
from ..simulate.plan import Plan, PlanStep, make_plan


def _with_only(graph: Graph, roles: Sequence[str]) -> Plan:
    """The graph's plan with only the quantizers of `roles`. A shared quantizer runs at each node that it rounds."""

    def stripped(node: Node) -> Node:
        inner = {place: path for place, path in node.inner_quant.items() if graph.quantizers[path].role in roles}
        node = dataclasses.replace(
            node, weight_quant=node.weight_quant if "weights" in roles else None, inner_quant=inner
        )
        if node.quantizer and graph.quantizers[node.quantizer].role not in roles:
            return dataclasses.replace(node, op="stop_gradient", attrs={})
        rounds = "activations" in roles and node.rounding not in (None, "kept")
        if rounds and (node.rounding != "deferred" or not node.keeps_grid):
            return dataclasses.replace(node, rounding="own")
        return dataclasses.replace(node, output_quant=None, rounding=None)

    return make_plan(dataclasses.replace(graph, nodes=tuple(map(stripped, graph.nodes))))


class Isolation:
    def __init__(self, model: GraphModel) -> None:
        self._model = model
        self._plans: dict[tuple[str, ...], Plan] = {
            roles: _with_only(model._graph, roles) for roles in ((), ROLES[:1], ROLES[1:], ROLES)
        }
        self.roles = {
            step.name: [role for role in ROLES if _quantizes(self._plans[role,].steps[index])]
            for index, step in enumerate(model._plan.steps)
        }

    def outputs(self, inputs: Sequence[Tensor]) -> list[Array]:
        """The graph's outputs with no quantization."""
        return self._rest_in_float(Cursor.start(self._model, inputs))

    def _rest_in_float(self, cursor: Cursor) -> list[Array]:
        return list(map(to_numpy, cursor.switched_to(self._plans[()]).outputs()))

    def errors(
        self, inputs: Sequence[Tensor], wanted: Mapping[str, tuple[str, ...]]
    ) -> Iterator[tuple[str, list[Array]]]:
        """For each node in `wanted`: the change in the outputs when its quantizers of those roles are switched on."""
        cursor, before = Cursor.start(self._model, inputs), None
        for step in self._plans[ROLES].steps:
            roles, after = wanted.get(step.name), None
            if roles is not None:
                before = before or self._rest_in_float(cursor)
                after = self._rest_in_float(cursor.switched_to(self._plans[roles]).step())
                yield step.name, [np.float64(new) - old for new, old in zip(after, before, strict=True)]
            if _quantizes(step):
                before = after if roles == ROLES else None
            cursor = cursor.switched_to(self._plans[ROLES]).step()


def _quantizes(step: PlanStep) -> bool:
    return bool(step.weights or step.output or step.inner)
