"""Measuring the output error that the quantizers of some nodes cause.

Everything after those nodes runs in float. Everything before them stays quantized, because their ranges were measured
on those inputs. On float inputs, a node would be blamed for clipping that an earlier node caused.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np

from ..backend_api import Array, Tensor, to_numpy
from ..ir.graph import Graph, Node, QuantizerInfo
from ..quant.spec import ROLES
from ..simulate.cursor import Cursor
from ..simulate.graph_model import GraphModel
from ..simulate.plan import Plan, PlanStep, make_plan


def is_part_of_design(info: QuantizerInfo) -> bool:
    """Whether a quantizer belongs to the float model too. An author's sign function, say, approximates nothing."""
    return info.user_placed and not (info.scheme and info.scheme.is_affine)


def float_plan(graph: Graph) -> Plan:
    """The plan of a quantized graph's float self."""
    return plan_with(graph, (), {path for path, info in graph.quantizers.items() if is_part_of_design(info)})


def plan_with(graph: Graph, roles: Sequence[str], kept: set[str]) -> Plan:
    """The plan with only the quantizers of `roles` and those in `kept`. A shared one runs wherever it rounds."""

    def stays(path: str | None) -> bool:
        return path is not None and (path in kept or graph.quantizers[path].role in roles)

    def stripped(node: Node) -> Node:
        inner = {place: path for place, path in node.inner_quant.items() if stays(path)}
        node = dataclasses.replace(
            node, weight_quant=node.weight_quant if stays(node.weight_quant) else None, inner_quant=inner
        )
        if node.quantizer and not stays(node.quantizer):
            return dataclasses.replace(node, op="stop_gradient", attrs={})
        rounds = "activations" in roles and node.rounding not in (None, "kept")
        if rounds and (node.rounding != "deferred" or not node.keeps_grid):
            return dataclasses.replace(node, rounding="own")
        return dataclasses.replace(node, output_quant=None, rounding=None)

    return make_plan(dataclasses.replace(graph, nodes=tuple(map(stripped, graph.nodes))))


def start(model: GraphModel, plan: Plan, inputs: Sequence[Tensor]) -> Cursor:
    """A cursor at the start of another plan of the model's graph."""
    model._check_inputs(inputs)
    empty = (None,) * plan.slots
    return Cursor(model, plan, (*inputs, *empty[len(inputs) :]), empty)


def outputs_from(cursor: Cursor) -> list[Array]:
    return list(map(to_numpy, cursor.outputs()))


class Isolation:
    """A graph's plans for each choice of roles.

    Attributes:
        roles: For each node that quantizes anything, in order, the roles of its quantizers.
    """

    def __init__(self, graph: Graph, kept: set[str]) -> None:
        self.plans: dict[tuple[str, ...], Plan] = {
            roles: plan_with(graph, roles, kept) for roles in ((), ROLES[:1], ROLES[1:], ROLES)
        }
        self.roles: dict[str, list[str]] = {}
        self.positions: list[int] = []
        for index, step in enumerate(self.plans[()].steps):
            if roles := [role for role in ROLES if _uses(self.plans[role,].steps[index]) > _uses(step)]:
                self.roles[step.name] = roles
                self.positions.append(index)


def _uses(step: PlanStep) -> int:
    return bool(step.weights) + bool(step.output) + len(step.inner)


class Prefixes:
    """The outputs for one batch, with the first few of `Isolation.roles` quantized and the rest in float."""

    def __init__(self, isolation: Isolation, model: GraphModel, inputs: Sequence[Tensor]) -> None:
        self._plans, self._positions = isolation.plans, [*isolation.positions, len(isolation.plans[()].steps)]
        self._cursors = {0: start(model, self._plans[ROLES], inputs)}
        self._outputs: dict[int, list[Array]] = {}

    def outputs(self, count: int) -> list[Array]:
        if count not in self._outputs:
            self._outputs[count] = self._rest_in_float(self._before(count))
        return self._outputs[count]

    def with_error_of(self, first: int, stop: int) -> list[Array]:
        """The float outputs, plus the error that the nodes from number `first` up to `stop` add."""
        return self._with_change(self.outputs(first), self.outputs(stop))

    def with_error_of_role(self, index: int, role: str) -> list[Array]:
        """The float outputs, plus the error that one node's quantizers of one role add."""
        after = self._rest_in_float(self._before(index).switched_to(self._plans[role,]).step())
        return self._with_change(self.outputs(index), after)

    def _with_change(self, before: list[Array], after: list[Array]) -> list[Array]:
        triples = zip(self.outputs(0), before, after, strict=True)
        return [y + (new.astype(np.float64) - old) for y, old, new in triples]

    def _before(self, index: int) -> Cursor:
        position = self._positions[index]
        cursor = self._cursors[max(known for known in self._cursors if known <= position)]
        while cursor.position < position:
            cursor = cursor.switched_to(self._plans[ROLES]).step()
        self._cursors[position] = cursor.at(position)
        return cursor

    def _rest_in_float(self, cursor: Cursor) -> list[Array]:
        return outputs_from(cursor.switched_to(self._plans[()]))
