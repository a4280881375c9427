"""Recording a native model's operations, with its arrays as constants and its broadcasts as additions."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ... import ops
from ...backend_api import Array, Shape
from ..size_watch import unwatched
from ..symbol import ModuleCall, Symbol
from ..tracer import plain
from .nodes import NodeList
from .rewrites import rewritten

# The op name of a node for an unsupported operation. It is an error only if an output depends on the node.
MISSING = "missing"


class Missing(Exception):
    """Raised when a native op has an option that graphs cannot express. The message names the option."""


def batch_axes(at_two: Sequence[Shape], at_three: Sequence[Shape]) -> dict[int, int]:
    """A `Recorder`'s argument, from its `made_shapes` at batch sizes in the ratio of 2 to 3."""
    found = {}
    for index, (a, b) in enumerate(zip(at_two, at_three, strict=False)):
        pairs = list(zip(a, b, strict=False))
        for axis in sorted((i for i, (m, n) in enumerate(pairs) if 0 < 3 * m == 2 * n), key=pairs.__getitem__)[:1]:
            found[index] = axis
    return found


class Recorder(NodeList):
    """Records native ops as nodes. Symbols have the framework's layout; `rewrites` converts to channels last.

    Args:
        batch_axes: The batch axis of each constant or broadcast that follows the batch size, by its index in
            `made_shapes`.
    """

    def __init__(self, root: ModuleCall, batch_axes: Mapping[int, int], training: bool) -> None:
        super().__init__(root)
        self.training, self._batch_axes = training, batch_axes
        self.held: set[str] = set()  # the BatchNorms whose statistics are frozen
        self.constants: dict[str, Array] = {}
        self.counters: dict[str, Array] = {}  # of dropout's random draws
        self.made_shapes: list[Shape] = []  # of constants and broadcasts
        self.inputs: list[Symbol] = []

    def record(self, op: str, operands: tuple[Any, ...], attrs: dict[str, Any]) -> Any:
        items, attrs = tuple(map(self.operand, operands)), {key: plain(value) for key, value in attrs.items()}
        simpler = rewritten(self, op, items, attrs)
        return self.emit(op, items, attrs) if simpler is None else simpler

    def counter(self) -> Symbol:
        """The random counter that the current module's dropouts share."""
        name = f"%draws of {self.stack[-1].path}"
        self.counters[name] = np.zeros((), np.int64)
        return self.symbol(name, self.counters[name])

    def operand(self, value: Any) -> Any:
        """A symbol, a number or None. An array becomes a constant of the graph."""
        if not isinstance(value, (np.ndarray, np.generic)):
            return unwatched(value)
        if value.ndim == 0:
            return value.item()
        axis = self._note(value.shape)
        if axis is None or value.shape[axis] % len(self.inputs[0]):
            return self._constant(value)
        # The axis may have several entries for each sample, as the windows of an image are.
        each = value.shape[axis] // len(self.inputs[0])
        split = value.reshape(*value.shape[:axis], -1, *[each] * (each > 1), *value.shape[axis + 1 :])
        if not (split == split.take([0], axis)).all():
            return self._constant(value)
        spread = self._spread(self._constant(split.take([0], axis)), split.shape, axis)
        return spread if each == 1 else ops.reshape(spread, value.shape)

    def _constant(self, value: Any) -> Symbol:
        value = np.array(value, "float32" if value.dtype.kind == "f" else bool if value.dtype == bool else "int64")
        key = (value.shape, value.dtype.name, value.tobytes())
        if key not in self._shared:
            name = f"%constant {len(self.constants)}"
            self.constants[name] = value
            self._shared[key] = self.symbol(name, value)
        return self._shared[key]

    def _note(self, shape: Shape) -> int | None:
        self.made_shapes.append(shape)
        return self._batch_axes.get(len(self.made_shapes) - 1)

    def broadcast(self, x: Symbol, shape: Shape) -> Symbol:
        # Only the axes that grow are noted: in a batch of one, the shapes do not tell whether `x` has a batch axis.
        have = (1,) * (len(shape) - x.ndim) + x.shape
        grown = tuple(size if size != old else 1 for size, old in zip(shape, have, strict=True))
        return self._spread(x, shape, self._note(grown))

    def _spread(self, x: Symbol, shape: Shape, batch_axis: int | None) -> Symbol:
        """Broadcast by adding zeros. Zeros along the batch axis are derived from the input, so any batch size works."""
        y = ops.reshape(x, (1,) * (len(shape) - x.ndim) + x.shape)
        sizes = [size if size != have else 1 for size, have in zip(shape, y.shape, strict=True)]
        zeros = []
        if batch_axis is not None and sizes[batch_axis] == len(self.inputs[0]):
            column = ops.zeros_like(self.inputs[0][(slice(None),) + (0,) * (self.inputs[0].ndim - 1)])
            zeros.append(ops.reshape(column, [-1 if axis == batch_axis else 1 for axis in range(len(shape))]))
            sizes[batch_axis] = 1
        if max(sizes, default=1) > 1:
            zeros.append(self._constant(np.zeros(sizes, y.value.dtype)))
        for zero in zeros:
            is_mask = y.value.dtype == bool
            y = self.emit("logical_or", (y, zero != 0), {}) if is_mask else self.emit("add", (y, zero), {})
        if zeros:
            self.before_broadcast[y.name] = x
        return y
