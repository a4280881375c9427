"""The float simulation of a graph whose modules have hooks.

Each hooked `Scope` is really called, with the tensors that the traced module took, and its `forward` runs that module's
nodes. So the framework itself runs the hooks, of whichever kind. A fused layer is split where a hook needs a value
from inside it.
"""

import functools
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from .._base import InvalidAttribute, InvalidValue
from ..backend_api import Flag, Function, Tensor, backend_of, framework_of, to_numpy
from ..ir.boundaries import Layout, leaves_of
from ..ir.graph import Node
from . import runner
from .plan import Call, PlanStep
from .scopes import call_with_body
from .spans import Span, Spans


class Unavailable:
    """What a hook gets for an argument or a result that the graph does not compute."""

    def __repr__(self) -> str:
        return "<not computed by the graph model>"

    def __getattr__(self, name: str) -> Any:
        raise InvalidAttribute(
            "A hook used a value that the graph model does not compute, such as a constant argument or an unused "
            "result. Use mq.quantize_layers, which needs no graph."
        )


_UNAVAILABLE = Unavailable()


class HookedRun:
    """One forward pass.

    Attributes:
        changed: Whether a hook has changed any value. It is tracked only if `compares` is true.
    """

    def __init__(
        self, model: Any, spans: Spans, paths: Sequence[str], clock: runner.Clock, run_step: Function, compares: bool
    ) -> None:
        self._model, self._spans, self._clock, self._run_step = model, spans, clock, run_step
        self._compares, self.changed = compares, False
        self._norms_update: Flag = runner.norms_update_at(model._plan, clock[1])
        calls = [span for path in paths for span in spans.by_module.get(path, ())]
        self._pending = deque(sorted(calls, key=lambda span: span.order))
        self._wanted = {*spans.graph.outputs, *(name for span in calls for name in span.values)}
        self._steps = {step.name: step for step in model._plan.steps}
        self._values: dict[Any, Tensor] = {}
        self._grids: dict[Any, Any] = {}
        self._rests: dict[str, Function] = {}  # what computes each node of a fused layer that has been split
        self._position = 0

    def outputs(self, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        graph = self._spans.graph
        self._inputs = tuple(inputs)
        self._run_calls(len(graph.boundaries), len(graph.nodes))
        return self._fetch(graph.outputs, self._model._plan.outputs)

    def _run_calls(self, end: int, stop: int) -> None:
        while self._pending and self._pending[0].order < end:
            span = self._pending.popleft()
            self._run_nodes(span.start)
            self._call(span)
        self._run_nodes(stop)

    def _call(self, span: Span) -> None:
        outside, given, returned = _Handover(self, span.module), {}, _Handover(self, span.module)

        def body(*args: Any, **kwargs: Any) -> Any:
            new = outside.take(span.arguments, (args, kwargs))
            if outside.replaced:  # a replaced argument holds only inside the module
                given.update({name: self._values[name] for name in new})
            self._set(new)
            self._run_calls(span.end, span.stop)
            return returned.give(span.result)

        args, kwargs = outside.give(span.arguments)
        result = call_with_body(self._model._member(tuple(span.module.split("."))), body, args, kwargs)
        results = returned.take(span.result, result)
        if span.returns_shared and (outside.replaced or returned.replaced):
            raise InvalidValue(
                f"A hook on {span.module!r} replaces a tensor or its gradient, but that module returns its input, "
                "which other layers read too. Hook the module before or after it."
            )
        self._set(given | results)

    def _set(self, values: dict[str, Tensor]) -> None:
        self._values |= values
        for view in [view for name in values for view in self._spans.views_of(name, self._position)]:
            if view.name not in values:
                self._values[view.name] = view.operation.run(self._values[view.inputs[0]], **view.attrs)

    def _run_nodes(self, stop: int) -> None:
        spans = self._spans
        for index, node in enumerate(spans.graph.nodes[self._position : stop], self._position):
            if node.name in self._steps:
                self._start(node, self._steps[node.name], stop)
            elif node.name in self._rests:
                self._rests.pop(node.name)(self._values[node.inputs[0]])
            for operand in node.inputs:
                if isinstance(operand, str) and spans.last_reads[operand] == index and operand not in self._wanted:
                    self._values.pop(operand, None)
        self._position = max(self._position, stop)

    def _fetch(self, names: Sequence[Any], operands: tuple[tuple[str, Any], ...]) -> tuple[Any, ...]:
        return tuple(
            self._values[name] if operand[0] == "value" else runner.fetch(self._model, (), (operand,))[0]
            for name, operand in zip(names, operands, strict=True)
        )

    def _start(self, node: Node, step: PlanStep, stop: int) -> None:
        model, clock = self._model, self._clock
        if node.is_input:
            operands, grid = runner.operands_of(model, model._plan, step, self._inputs, ())
        else:
            operands, grid = self._fetch(node.inputs, step.call.operands), self._grids.get(node.inputs[0])
        if self._spans.positions[node.result] < stop and self._wanted.isdisjoint((node.name, *node.fused)[:-1]):
            self._keep(node, step, *self._run_step(model, step, operands, grid, clock, self._norms_update))
            return
        rest: list[Function] = [functools.partial(self._fused_node, call) for call in step.rest]
        if step.norm is None or step.weights is None:
            self._values[node.name] = runner.start(model, step, operands, grid, clock, self._norms_update)
        else:
            live = runner.norm_updates(model, step.norm, self._norms_update)
            parts = runner.unfolded(model, step, step.weights, step.norm, operands, grid, clock, live)
            self._values[node.name], norm = parts
            rest.insert(0, norm)

        def finish(name: str, compute: Function, x: Tensor) -> None:
            self._values[name] = y = compute(x)
            if name == node.result:
                self._keep(node, step, *runner.quantize_output(model, step, y, grid, clock))

        for name, compute in zip(node.fused, rest, strict=True):
            self._rests[name] = functools.partial(finish, name, compute)

    def _fused_node(self, call: Call, x: Tensor) -> Tensor:
        return runner.run_fused_node(self._model, call, x, self._norms_update)

    def _keep(self, node: Node, step: PlanStep, y: Tensor, grid: Any) -> None:
        self._values[node.result], self._grids[node.result] = y, grid if step.gives_grid else None


class _Handover:
    """Gives values to a module's hooks in the traced model's layout, and takes back what the hooks leave of them."""

    def __init__(self, run: HookedRun, module: str) -> None:
        self._run, self._module = run, module
        self._given: dict[Layout, Any] = {}
        self._copies: dict[Layout, Any] = {}  # these show a change in place
        self.replaced = False

    def give(self, layout: Layout) -> Any:
        if layout[0] == "dict":
            return dict(zip(layout[2], map(self.give, layout[1]), strict=True))
        if layout[0] in ("tuple", "list"):
            return (tuple if layout[0] == "tuple" else list)(map(self.give, layout[1]))
        if layout[0] != "value":
            return layout[1] if layout[0] == "literal" else _UNAVAILABLE
        if layout not in self._given:
            self._given[layout] = _native(self._run._values[layout[1]], layout[2])
            if self._run._compares:
                self._copies[layout] = to_numpy(self._given[layout])
        return self._given[layout]

    def take(self, layout: Layout, tree: Any) -> dict[str, Tensor]:
        pairs, found = list(zip(leaves_of(layout), self._leaves(layout, tree), strict=True)), {}
        for leaf, x in pairs:
            if leaf[0] != "value":
                if x is not self.give(leaf) and not (isinstance(x, str) and x == self.give(leaf)):
                    self._refuse("replaces a value that is built into the graph")
                continue
            if not framework_of(x):
                self._refuse(f"gives {x!r:.60} in place of a tensor")
            if x is not self._given[leaf]:
                self.replaced = True
                if any(other[:2] == leaf[:2] and y is not x for other, y in pairs):
                    self._refuse("replaces a tensor or its gradient in one of several places that have that tensor")
            if leaf in self._copies and not np.array_equal(to_numpy(x), self._copies[leaf]):
                self._run.changed = True
            found[leaf[1]] = backend_of(x).transpose(x, tuple(np.argsort(leaf[2]).tolist())) if leaf[2] else x
        return found

    def _leaves(self, layout: Layout, tree: Any) -> Iterator[Any]:
        if layout[0] not in ("dict", "tuple", "list"):
            yield tree
            return
        if layout[0] == "dict" and isinstance(tree, dict) and tree.keys() == set(layout[2]):
            tree = [tree[key] for key in layout[2]]
        elif layout[0] == "dict" or not isinstance(tree, (tuple, list)) or len(tree) != len(layout[1]):
            self._refuse(f"gives {tree!r:.60} in place of a {layout[0]} of {len(layout[1])}")
        for item, branch in zip(layout[1], tree, strict=True):
            yield from self._leaves(item, branch)

    def _refuse(self, problem: str) -> None:
        raise InvalidValue(
            f"A hook on {self._module!r} {problem}. In a graph model, a hook can only swap each tensor for another. "
            "Use mq.quantize_layers, which needs no graph."
        )


def _native(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    if not axes:
        return x
    b = backend_of(x)
    moved = b.transpose(x, axes)
    return b.reshape(b.reshape(moved, (-1,)), b.shape(moved))  # contiguous, as the traced module's tensor was
