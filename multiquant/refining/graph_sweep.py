"""Refining a graph model's layers in order. Every batch advances through the float and the quantized model once."""

import functools
import math
from collections.abc import Generator, Iterator, Sequence
from typing import Any

import numpy as np

from ..accuracy.isolation import float_plan, is_part_of_design, start
from ..backend_api import Array, Window, to_numpy
from ..inference.predict import native
from ..ir.weights import GraphWeights, WeightUse
from ..nn import state
from ..simulate.cursor import Cursor
from ..simulate.graph_model import GraphModel
from ..simulate.plan import Plan
from .gathering import Gathered, settle, weight_of
from .rounding import Weight
from .rows import Rows, on_host, patches
from .samples import Split


def read(model: GraphModel, name: str) -> Array:
    return to_numpy(member(model, name))


def member(model: GraphModel, name: str) -> Any:
    return model._member(tuple(name.split(".")))


class GraphSweep:
    """`uses` has the weights that can be refined, by the paths of their quantizers. `plan` is the float model's."""

    def __init__(self, model: GraphModel, split: Split, plan: Plan | None = None) -> None:
        self._model, self._split, self._weights = model, split, GraphWeights(model._graph)
        self._float_plan, self._read = plan or float_plan(model._graph), functools.partial(read, model)
        self._positions = {step.name: index for index, step in enumerate(model._plan.steps)}
        self._nodes, self._users = model._graph.by_name(), model._graph.users()
        self._made_at = {node.result: self._positions[node.name] for node in model._graph.main_nodes}
        self.uses = {
            path: uses
            for path, uses in self._weights.uses.items()
            if not is_part_of_design(model._graph.quantizers[path]) and member(model, path)._keeps_grid
        }
        self._gathered: dict[str, Gathered] = {}

    def __len__(self) -> int:
        return len(self.uses)

    def refine(self) -> Generator[str, None, None]:
        """Refine the weights one by one, and yield the name of each one's layer."""
        like, rounded = state.first_variable(self._model), self._starts(self._model._plan)
        for path, exact in self.float_positions():
            use = self.uses[path][0]
            _advance(rounded, self._positions[use.node.name])
            weight = self.weight(path)
            settle(member(self._model, path), weight, self.rows(path, weight, exact, rounded), like)
            yield use.node.name

    def float_positions(self) -> Iterator[tuple[str, list[Cursor]]]:
        """Each weight's quantizer, with the float model's cursors before its first use."""
        self._gather_later_uses()
        exact = self._starts(self._float_plan)
        for path, uses in self.uses.items():
            _advance(exact, self._positions[uses[0].node.name])
            yield path, exact

    def weight(self, path: str) -> Weight:
        has_bias = all(use.takes_bias_offset for use in self.uses[path])
        return weight_of(member(self._model, path), self._weights.seen(path, self._read), has_bias)

    def rows(
        self, path: str, weight: Weight, exact: Sequence[Cursor], rounded: Sequence[Cursor]
    ) -> tuple[Rows | None, Rows | None]:
        if not self._multiplies(path):
            return None, None
        for batch, cursors in enumerate(zip(exact, rounded, strict=True)):
            self._gather(path, self.uses[path][0], weight.values, batch, *cursors)
        return self._gathered.pop(path).take()

    def _multiplies(self, path: str) -> bool:
        """Whether errors in one row of the weight can be made up for in others. A lookup reads each row alone."""
        groups = {use.node.attrs.get("groups", 1) for use in self.uses[path]}
        return len(groups) == 1 and not any(use.node.operation.takes_indices for use in self.uses[path])

    def _starts(self, plan: Plan) -> list[Cursor]:
        return [start(self._model, plan, native(self._model, inputs)) for inputs in self._split.batches]

    def _gather_later_uses(self) -> None:
        """A shared weight is rounded at its first use, so the rows of its other uses come from the float model."""
        later = [(path, use) for path, uses in self.uses.items() if self._multiplies(path) for use in uses[1:]]
        cursors = self._starts(self._float_plan) if later else []
        for path, use in sorted(later, key=lambda item: self._positions[item[1].node.name]):
            _advance(cursors, self._positions[use.node.name])
            values = self._weights.seen(path, self._read).values
            for batch, cursor in enumerate(cursors):
                self._gather(path, use, values, batch, cursor, cursor)

    def _gather(self, path: str, use: WeightUse, values: Array, batch: int, exact: Cursor, rounded: Cursor) -> None:
        attrs, window = use.node.attrs, None
        if "stride" in attrs:
            geometry = {key: attrs[key] for key in ("stride", "dilation", "padding", "groups")}
            window = Window(values.shape[:-2], **geometry, is_transposed=use.node.operation.is_transposed)
        if path not in self._gathered:
            sharing = sum(len(uses) > 1 for uses in self.uses.values()) if len(self.uses[path]) > 1 else 0
            groups, calls = attrs.get("groups", 1), len(self.uses[path])
            self._gathered[path] = Gathered(self._split, values.shape, groups, window, calls, sharing)
        if use.index == 1:
            x = on_host(exact.operands()[0])
            z = x if rounded is exact else on_host(rounded.operands()[0])
        else:  # a recurrent weight is multiplied with the op's own outputs, so only the float model has them yet
            x = z = on_host(exact.step().result[0])
        owed = None if rounded is exact else self._owed(path, exact, rounded)
        self._gathered[path].add(batch, lambda x, count, seed: patches(x, window, count, seed), x, z, values, owed)

    def _owed(self, path: str, exact: Cursor, rounded: Cursor) -> Array | None:
        """If the layer ends a residual branch: the error of the other branch, in the units of the quantizer."""
        (use, *others), nodes = self.uses[path], self._nodes
        node, (user, *more) = use.node, self._users[use.node.result] or [None]
        if node.operation.is_transposed:  # its rows include the outputs that are cropped
            return None
        if others or more or user is None or not user.operation.adds or len(node.fused) > (use.norm is not None):
            return None
        index = 1 - user.inputs.index(node.result)
        other = str(user.inputs[index])
        is_ready = self._made_at.get(other, math.inf) < self._positions[node.name]
        if not is_ready or not nodes[other].shape == nodes[user.name].shape == node.shape:
            return None
        at = self._positions[user.name]
        y, z = (on_host(x.values[x.plan.steps[at].call.operands[index][1]]) for x in (exact, rounded))
        factor = self._weights.factor(use.norm, self._read)
        gain = np.float32(1) if factor is None else self._weights.split(path, self._read)[0] / factor
        return (y - z) * np.where(np.isfinite(gain), gain, 0)


def _advance(cursors: list[Cursor], position: int) -> None:
    """In place, so that each batch's earlier values are freed before the next batch runs."""
    for index in range(len(cursors)):
        cursors[index] = cursors[index].at(position)
