"""The state of the translation from integer steps to calls."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from ...backend_api import Array
from ...integer.program import Step, Value
from ...ir.resolved import ResolvedNode, refuse
from .plan import Block, Call, Codes, Fields, Place, Sizes, Task, constants, merged_axes, walking

_MOST_BYTES, _LARGE_TABLE = 2**30, 2**13
_ON_LARGE_TABLES = (
    "The tables of {} have an entry for each code of their input, and take over 8 KB of flash each. "
    "To shrink them, give that input fewer bits with an override."
)


class Planner:
    def __init__(self, values: Mapping[str, Value], shapes: Mapping[str, Sizes], nodes: Sequence[ResolvedNode]) -> None:
        self._values, self._shapes = values, shapes
        self.nodes = {node.name: node for node in nodes}
        self.codes: dict[str, Codes] = {}  # by value name; a transpose only changes the strides
        self.tasks: list[Task] = []
        self.remarks: dict[str, list[str]] = {}

    def new(self, value: Value, shape: Sizes) -> Codes:
        codes = Codes.new(value, shape)
        if not 0 < codes.block.size <= _MOST_BYTES:
            refuse(f"has shape {shape}. Give it from 1 to {_MOST_BYTES:,} bytes")
        return codes

    def shape_of(self, step: Step, index: int = 0) -> Sizes:
        """A step that comes before its node's last one is a constant, or works value by value."""
        name = step.outputs[index]
        if name in self._shapes:
            return self._shapes[name]
        return np.broadcast_shapes(step.attrs.get("shape", ()), *(self.codes[x].shape for x in step.inputs))

    def result(self, step: Step, index: int = 0) -> Codes:
        name = step.outputs[index]
        self.codes[name] = self.new(self._values[name], self.shape_of(step, index))
        return self.codes[name]

    def view(self, step: Step, codes: Codes) -> None:
        self.codes[step.outputs[0]] = dataclasses.replace(codes, value=self._values[step.outputs[0]])

    def inputs(self, step: Step) -> list[Codes]:
        for name in step.inputs:
            if not self.codes[name].is_contiguous:
                self.codes[name] = self.copied(self.codes[name], f"{name}: transpose")
        return [self.codes[name] for name in step.inputs]

    def copied(self, x: Codes, title: str) -> Codes:
        y = self.new(x.value, x.shape)
        self.tasks.append(Task(title, [copy(x, y)], [x.block], [y.block]))
        return y

    def table(self, step: Step, entries: Array, most_bytes: int) -> Fields:
        fields = constants(entries, most_bytes)
        if fields["items"].items.nbytes > _LARGE_TABLE:
            self.remarks.setdefault(_ON_LARGE_TABLES, []).append(step.node)
        return fields

    def add(
        self,
        step: Step,
        calls: Sequence[Call],
        *,
        scratch: Sequence[Block] = (),
        leads: Mapping[Block, int] | None = None,
    ) -> None:
        reads, writes = ([self.codes[name].block for name in names] for names in (step.inputs, step.outputs))
        self.tasks.append(Task(f"{step.name}: {step.op}", calls, reads, [*writes, *scratch], dict(leads or {})))


Rule = Callable[[Planner, Step], None]


def copy(x: Codes, y: Codes, start: int = 0, to: int = 0) -> Call:
    """Copy all of `x`, by the strides of both. The two offsets are in bytes."""
    axes, run = merged_axes(x.shape, x.strides, y.strides), x.width
    if axes and axes[0][1:] == [run, run]:
        run *= axes.pop(0)[0]
    return walking("copy", {"from": Place(x.block, start), "to": Place(y.block, to), "run": run}, places=axes)


def in_place(y: Codes, *inputs: Codes) -> dict[Block, int]:
    """The leads of a kernel that reads each value before it writes the one with the same index."""
    broadcast = {x.block for x in inputs if x.count != y.count}
    return {x.block: max(y.block.size - x.block.size, 0) for x in inputs if x.block not in broadcast}
