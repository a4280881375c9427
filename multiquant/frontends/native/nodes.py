"""The nodes of one run of a native model, in the order in which they were made, and not yet named."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from ...backend_api import Array
from ...ir.graph import Node
from ...ir.operations import OPERATIONS
from ...ir.shapes import placeholder, result_like
from ..symbol import ModuleCall, Owner, Symbol


class NodeList(Owner):
    """Owns the nodes and their symbols. `Recorder` adds constants and rewrites."""

    def __init__(self, root: ModuleCall) -> None:
        super().__init__(root)
        self.nodes: dict[str, Node] = {}
        self.calls: dict[str, ModuleCall] = {}  # the call in which each node and constant was made
        self.before_broadcast: dict[str, Symbol] = {}
        self.assembled: dict[str, tuple[int, list[Any]]] = {}  # for a constant that is being filled, the axis and parts
        self._symbols: dict[str, Symbol] = {}
        self._shared: dict[Any, Symbol] = {}

    @contextlib.contextmanager
    def inside(self, call: ModuleCall) -> Iterator[None]:
        self.stack.append(call)
        try:
            yield
        finally:
            self.stack.pop()

    def emit(self, op: str, operands: Sequence[Any], attrs: dict[str, Any]) -> Any:
        """Add a node as it is, without rewriting it."""
        values = [item.value if isinstance(item, Symbol) else item for item in operands]
        result = result_like(op, values, attrs)
        if not OPERATIONS[op].results:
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
        repeats = self.sites.repeats(name, op, inputs)
        self.nodes[name] = Node(name, op, inputs, attrs, call.path, like.shape, like.dtype.name, repeats)
        from_input = self.nodes[name].is_input or any(item.from_input for item in operands if isinstance(item, Symbol))
        return self.symbol(name, like, from_input)

    def symbol(self, name: str, like: Array, from_input: bool = False) -> Symbol:
        if name not in self._symbols:
            self._symbols[name] = Symbol(self, name, placeholder(like.shape, like.dtype), from_input)
            self.calls[name] = self.stack[-1]
        return self._symbols[name]

    def maker(self, value: Any, *ops: str) -> Node | None:
        """The node that made a symbol, if its op is one of `ops`."""
        node = self.nodes.get(value.name) if isinstance(value, Symbol) else None
        return node if node is not None and node.op in ops else None

    def operands(self, node: Node) -> list[Any]:
        return [self._symbols[item] if isinstance(item, str) else item for item in node.inputs]
