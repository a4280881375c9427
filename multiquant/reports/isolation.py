"""What one node's quantizers do to a graph's outputs.

All that follows the node runs in float. All before it stays quantized: its range was made for those
inputs, and on float ones it would be blamed for clipping what an earlier node has spoilt.
"""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from .._base import trees
from ..backend_api.contract import Array, Tensor
from ..backend_api.dispatch import to_numpy
from ..ir.graph import Graph, Node
from ..ir.names import moves
from ..simulate import runner
from ..simulate.graph_model import GraphModel
from ..simulate.plan import PlanStep, make_plan

ROLES = ("weights", "activations")


def _with_only(graph: Graph, roles: Sequence[str]) -> tuple[PlanStep, ...]:
    """The graph's steps with the quantizers of these roles. A shared one is charged to each node that it rounds."""

    def stripped(node: Node) -> Node:
        inner = {place: path for place, path in node.inner_quant.items() if ROLES[place != "recurrent"] in roles}
        node = dataclasses.replace(
            node, weight_quant=node.weight_quant if "weights" in roles else None, inner_quant=inner
        )
        if node.op == "quantize" and graph.quantizers[node.attrs["quantizer"]].role not in roles:
            return dataclasses.replace(node, op="stop_gradient", attrs={})
        rounds = "activations" in roles and node.rounding not in (None, "kept")
        if rounds and (node.rounding != "deferred" or node.op == "concat" or not moves(node)):
            return dataclasses.replace(node, rounding="own")
        return dataclasses.replace(node, output_quant=None, rounding=None)

    return make_plan(dataclasses.replace(graph, nodes=tuple(map(stripped, graph.nodes)))).steps


class Isolation:
    def __init__(self, model: GraphModel) -> None:
        self._model, self._plan = model, dataclasses.replace(model._plan, freeze_bn_delay=None)
        self._steps: dict[tuple[str, ...], tuple[PlanStep, ...]] = {
            roles: _with_only(model._graph, roles) for roles in ((), ROLES[:1], ROLES[1:], ROLES)
        }
        self.roles = {
            weights.name: [role for role, step in zip(ROLES, (weights, others), strict=True) if _quantizes(step)]
            for weights, others in zip(self._steps[ROLES[:1]], self._steps[ROLES[1:]], strict=True)
        }

    def _run(self, steps: Sequence[PlanStep], values: Sequence[Tensor], outputs: Any) -> Sequence[Tensor]:
        plan = dataclasses.replace(self._plan, steps=tuple(steps), outputs=outputs)
        return runner.run(self._model, plan, values, False, None, None)

    def outputs(self, inputs: Sequence[Tensor]) -> list[Array]:
        """With nothing quantized."""
        return _arrays(self._run(self._steps[()], inputs, self._plan.outputs))

    def errors(
        self, inputs: Sequence[Tensor], wanted: Mapping[str, tuple[str, ...]]
    ) -> Iterator[tuple[str, list[Array]]]:
        """What quantizing each node, in the roles wanted, changes in the outputs."""
        plain, everything = self._steps[()], tuple(("value", slot) for slot in range(self._plan.slots))
        values, before = inputs, None
        for index, step in enumerate(self._steps[ROLES]):
            roles, after = wanted.get(step.name), None
            if roles is not None:
                before = before or _arrays(self._run(plain[index:], values, self._plan.outputs))
                after = _arrays(self._run((self._steps[roles][index], *plain[index + 1 :]), values, self._plan.outputs))
                yield step.name, [np.float64(new) - old for new, old in zip(after, before, strict=True)]
            if _quantizes(step):
                before = after if roles == ROLES else None
            values = self._run([step], values, everything)


def _quantizes(step: PlanStep) -> bool:
    return bool(step.weights or step.output or step.inner)


def _arrays(outputs: Sequence[Tensor]) -> list[Array]:
    return list(map(to_numpy, trees.leaves(list(outputs))))
