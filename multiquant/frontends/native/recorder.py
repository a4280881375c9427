"""The nodes of one run of a native model, in the order of their making and not yet named."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from ... import ops
from ..._base.errors import InvalidValue
from ...backend_api.contract import Array, Shape
from ...ir.graph import Node
from ...ir.operations import OPERATIONS
from ...ir.shapes import placeholder, result_like
from ..call_sites import CallSites
from ..symbol import Symbol
from ..tracer import plain
from .rewrites import rewritten

# The op of a node that stands for something that graphs lack. That matters only if an output needs it.
MISSING = "missing"


class Missing(Exception):
    """Raised by a translation, with the option that graphs cannot express."""


@dataclasses.dataclass(eq=False)
class ModuleCall:
    """One call of a module."""

    path: str
    label: str  # as in Net.forward
    is_layer: bool  # whether one of its nodes takes its path for a name


class Recorder:
    """Owns the symbols of one run. They have the framework's own layout; `rewrites` finds the channels-last form.

    Args:
        batch_axes: For the constants and broadcasts that follow the batch size, by their number, that axis.
    """

    def __init__(self, root: ModuleCall, batch_axes: Mapping[int, int], training: bool) -> None:
        self.read_sizes, self.training = False, training
        self.held: set[str] = set()  # the BatchNorms whose statistics never move
        self.nodes: dict[str, Node] = {}
        self.calls: dict[str, ModuleCall] = {}  # in which each node and constant was made
        self.constants: dict[str, Array] = {}
        self.counters: dict[str, str] = {}  # for dropout: the module of each
        self.made_shapes: list[Shape] = []  # of constants and broadcasts
        self.before_broadcast: dict[str, Symbol] = {}
        self.inputs: list[Symbol] = []
        self.stack, self.sites = [root], CallSites()
        self._batch_axes = batch_axes
        self._symbols: dict[str, Symbol] = {}
        self._shared: dict[Any, Symbol] = {}

    def place(self) -> str:
        call = self.stack[-1]
        return call.label + (f" (module {call.path!r})" if call.path else "")

    def refuse(self, problem: str) -> NoReturn:
        raise InvalidValue(f"Cannot trace {self.place()}: {problem}.")

    @contextlib.contextmanager
    def inside(self, call: ModuleCall) -> Iterator[None]:
        self.stack.append(call)
        try:
            yield
        finally:
            self.stack.pop()

    def record(self, op: str, operands: tuple[Any, ...], attrs: dict[str, Any]) -> Any:
        items, attrs = tuple(map(self.operand, operands)), {key: plain(value) for key, value in attrs.items()}
        simpler = rewritten(self, op, items, attrs)
        return self.emit(op, items, attrs) if simpler is None else simpler

    def emit(self, op: str, operands: Sequence[Any], attrs: dict[str, Any]) -> Any:
        """Add a node just as it is."""
        values = [item.value if isinstance(item, Symbol) else item for item in operands]
        result = result_like(op, values, attrs)
        if op != "lstm":
            return self.add(op, operands, attrs, result)
        whole = self.add(op, operands, attrs, result[0])
        return tuple(self.add("item", (whole,), {"index": index}, item) for index, item in enumerate(result))

    def emit_once(self, op: str, x: Symbol, **attrs: Any) -> Symbol:
        key = (op, x.name, *attrs.values())
        if key not in self._shared:
            self._shared[key] = self.emit(op, (x,), attrs)
        return self._shared[key]

    def add(self, op: str, operands: Sequence[Any], attrs: dict[str, Any], like: Array) -> Symbol:
        name, call = f"%{len(self.nodes)}", self.stack[-1]
        inputs = tuple(item.name if isinstance(item, Symbol) else item for item in operands)
        passes_on = op == "quantize" or (op != MISSING and OPERATIONS[op].kind == "moves")
        repeats = self.sites.repeats(name, op, str(inputs[0]) if passes_on else None)
        self.nodes[name] = Node(name, op, inputs, attrs, call.path, like.shape, like.dtype.name, repeats)
        from_input = op == "input" or any(item.from_input for item in operands if isinstance(item, Symbol))
        return self.symbol(name, like, from_input)

    def symbol(self, name: str, like: Array, from_input: bool = False) -> Symbol:
        if name not in self._symbols:
            self._symbols[name] = Symbol(self, name, placeholder(like.shape, like.dtype), from_input)
            self.calls[name] = self.stack[-1]
        return self._symbols[name]

    def maker(self, value: Any, *kinds: str) -> Node | None:
        """The node that made a symbol, if its op is one of these."""
        node = self.nodes.get(value.name) if isinstance(value, Symbol) else None
        return node if node is not None and node.op in kinds else None

    def operands(self, node: Node) -> list[Any]:
        return [self._symbols[item] if isinstance(item, str) else item for item in node.inputs]

    def counter(self) -> Symbol:
        """The state that the dropouts of the running module count their draws in."""
        name = f"%draws of {self.stack[-1].path}"
        self.counters[name] = self.stack[-1].path
        return self.symbol(name, np.zeros((), np.int64))

    def operand(self, value: Any) -> Any:
        """A symbol, a number or None. An array becomes a constant of the graph."""
        if not isinstance(value, (np.ndarray, np.generic)):
            return value
        if value.ndim == 0:
            return value.item()
        axis = self._note(value.shape)
        if axis is None or not (value == value.take([0], axis)).all():
            return self._constant(value)
        return self._spread(self._constant(value.take([0], axis)), value.shape, axis)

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
        return self._spread(x, shape, self._note(shape))

    def _spread(self, x: Symbol, shape: Shape, batch_axis: int | None) -> Symbol:
        """Graphs broadcast by adding zeros. Those along the batch come from the input, which leaves its size free."""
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
