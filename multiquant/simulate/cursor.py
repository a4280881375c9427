"""Running part of a graph, and capturing a layer's inputs."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

from .._base import InvalidValue, nearest
from ..backend_api import Tensor
from . import runner
from .graph_model import GraphModel
from .plan import Plan

_EVAL_CLOCK = (False, None)


@dataclasses.dataclass(frozen=True, eq=False)
class Cursor:
    """A position between two nodes in the float simulation of one batch, with the values that later nodes read.

    A cursor is immutable, so it can be resumed many times. It reads variables when it runs a node, so a
    layer's weights can be replaced after its inputs have been captured. The model has to be in eval mode.

        at_layer = Cursor.start(model, inputs).before("conv2")
        x, weight, bias = at_layer.operands()
        outputs = at_layer.outputs()

    Attributes:
        node: The name of the node that ran last.
        unrounded, result: That node's result, before and after its output quantizer.
    """

    model: GraphModel
    plan: Plan
    values: tuple[Any, ...]
    grids: tuple[Any, ...]
    position: int = 0
    node: str = ""
    unrounded: Tensor = None
    result: Tensor = None

    @classmethod
    def start(cls, model: GraphModel, inputs: Sequence[Tensor]) -> "Cursor":
        model._check_inputs(inputs)
        empty = (None,) * model._plan.slots
        return cls(model, model._plan, (*inputs, *empty[len(inputs) :]), empty)

    def operands(self) -> tuple[Any, ...]:
        """What the next node reads: for a layer, its input and its float weight and bias."""
        return runner.operands_of(self.model, self.plan, self.plan.steps[self.position], self.values, self.grids)[0]

    def step(self, operands: tuple[Any, ...] | None = None) -> "Cursor":
        """The cursor after the next node and the nodes fused into it. `operands` replace those that it would read."""
        model, step = self.model, self.plan.steps[self.position]
        own, grid = runner.operands_of(model, self.plan, step, self.values, self.grids)
        operands = own if operands is None else operands
        unrounded = runner.run_rest(model, step, runner.start(model, step, operands, grid, _EVAL_CLOCK, True), True)
        result, grid = runner.quantize_output(model, step, unrounded, grid, _EVAL_CLOCK)
        values, grids = runner.with_result(step, self.values, self.grids, result, grid)
        return Cursor(model, self.plan, values, grids, self.position + 1, step.name, unrounded, result)

    def steps(self, stop: int | None = None) -> Iterator["Cursor"]:
        """The cursor after each further node, up to the position `stop`."""
        cursor = self
        for _ in self.plan.steps[self.position : stop]:
            yield (cursor := cursor.step())

    def before(self, node: str) -> "Cursor":
        """Run up to, but not including, the node named `node`."""
        names = [step.name for step in self.plan.steps[self.position :]]
        if node not in names:
            raise InvalidValue(f"No node {node!r} is still to run (the closest is {nearest(node, names)}).")
        return self._run_to(self.position + names.index(node))

    def at(self, position: int) -> "Cursor":
        """Run up to the step of this number, and keep only the values that later nodes read."""
        return dataclasses.replace(self._run_to(position), unrounded=None, result=None)

    def outputs(self) -> tuple[Tensor, ...]:
        """Run the rest of the graph."""
        return runner.fetch(self.model, self._run_to(None).values, self.plan.outputs)

    def switched_to(self, plan: Plan) -> "Cursor":
        """Continue with the plan of the same graph with fewer quantizers. The values so far are treated as float."""
        return dataclasses.replace(self, plan=plan, grids=(None,) * plan.slots)

    def _run_to(self, stop: int | None) -> "Cursor":
        last = self
        for cursor in self.steps(stop):
            last = cursor
        return last
