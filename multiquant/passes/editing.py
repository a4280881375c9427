"""`Edit`: adding and replacing the nodes of a float graph, while names and module boundaries stay right."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from ..backend_api import Array, Shape
from ..ir.boundaries import Boundary, with_names
from ..ir.graph import Graph, Node, Operand, StateInfo, needed_nodes, unique
from ..ir.model import Model
from ..ir.names import join, scopes_of


class Edit:
    """Nodes keep their names, so that overrides and released checkpoints still fit.

    Attributes:
        nodes: By name. A replaced node is listed under its old name until `finish`.
        anchor: The node in front of which `add` puts new ones.
    """

    def __init__(self, model: Model) -> None:
        self._model, graph = model, model.graph
        self.nodes, self.users, self.activations = graph.by_name(), graph.users(), graph.activations()
        self.state, self.values, self.anchor = dict(graph.state), dict(model.values), graph.nodes[0]
        names = (*self.nodes, *graph.state, *graph.quantizers, *(x for node in graph.nodes for x in node.former_names))
        self._taken = {scope for name in (*names, *(x.module for x in graph.boundaries)) for scope in scopes_of(name)}
        self._before: dict[str, list[str]] = defaultdict(list)
        self._renamed: dict[Any, str] = {}
        self._made: dict[str, str] = {}
        self._changed: set[str] = set()

    def maker(self, operand: Operand, *ops: str) -> Node | None:
        node = self.nodes.get(operand) if isinstance(operand, str) else None
        return node if node is not None and (not ops or node.op in ops) else None

    def only_user(self, name: str) -> Node | None:
        user = self.users[name][0] if len(self.users[name]) == 1 else None
        return user and self.nodes[user.name]

    def shape(self, operand: Operand) -> Shape:
        return (self.nodes.get(operand) or self.state[operand]).shape if isinstance(operand, str) else ()

    def dtype(self, operand: Operand) -> str:
        if isinstance(operand, str):
            return (self.nodes.get(operand) or self.state[operand]).dtype
        return np.asarray(operand).dtype.name

    def ancestors(self, operand: Operand) -> Iterator[Node]:
        """The nodes whose values the operand depends on, with its own first."""
        pending, seen = [operand], {operand}
        for name in pending:
            if node := self.maker(name):
                yield node
                pending += (new := set() if node.operation.counts_places else set(node.inputs) - seen)
                seen |= new

    def fixed_value(self, operand: Operand) -> Array | None:
        """The value of a number, or of what depends only on buffers. Positions are counted up to their most."""
        if not isinstance(operand, str):
            return np.asarray(operand)
        if operand in self.state:
            return self.values.get(operand) if self.state[operand].buffer else None
        node = self.nodes[operand]
        if node.operation.counts_places:
            like = np.broadcast_to(0, [node.attrs["most"] or 1] * (node.attrs["axis"] + 1))
            return node.operation.run(like, **node.attrs)
        if any(
            x.is_input or x.quantizer or x.operation.state or x.operation.is_random for x in self.ancestors(operand)
        ):
            return None
        operands = [x if x is None else self.fixed_value(x) for x in node.inputs]
        if any(value is None and x is not None for value, x in zip(operands, node.inputs, strict=True)):
            return None
        with np.errstate(all="ignore"):
            return np.asarray(node.operation.run(*operands, **node.attrs))

    def new_name(self, wanted: str) -> str:
        self._taken.add(name := unique(wanted, self._taken))
        return name

    def add(self, op: str, inputs: Sequence[Operand], attrs: dict[str, Any], shape: Shape, dtype: str) -> str:
        """A node in front of the anchor, or an equal one that was added before."""
        if (key := repr((op, tuple(inputs), attrs))) not in self._made:
            name = self._made[key] = self.new_name(join(self.anchor.module, op))
            self.insert(Node(name, op, tuple(inputs), attrs, self.anchor.module, tuple(shape), dtype))
        return self._made[key]

    def insert(self, node: Node) -> None:
        self.nodes[node.name] = node
        self._before[self.anchor.name].append(node.name)
        self.activations |= {node.name} if self.activations.intersection(node.inputs) else set()

    def constant(self, value: Array, name: str = "") -> str:
        name = name or self.new_name(join(self.anchor.module, "constant"))
        self.values[name], self.state[name] = value, StateInfo(value.shape, value.dtype.name, buffer=True)
        return name

    def rewire(self, node: Node, old: Operand, new: Operand, changes_value: bool = False) -> None:
        inputs = tuple(new if x == old and isinstance(x, str) else x for x in self.nodes[node.name].inputs)
        self.nodes[node.name] = dataclasses.replace(self.nodes[node.name], inputs=inputs)
        self.users[str(new)] = [x for x in self.users[str(new)] if x is None or x.name != old] + [node]
        self._changed |= {node.name} if changes_value else set()

    def change(self, node: Node, op: str, inputs: Sequence[Operand], attrs: dict[str, Any]) -> None:
        """Compute the node's value in another way, under the same name."""
        self.nodes[node.name] = dataclasses.replace(self.nodes[node.name], op=op, inputs=tuple(inputs), attrs=attrs)

    def replace(
        self, root: Node, op: str, inputs: Sequence[Operand], attrs: dict[str, Any], parts: Iterable[str], module: str
    ) -> Node:
        """Let another op give the value of `root`. The names of `parts`, which it stands for too, then select it."""
        root = self.nodes[root.name]
        former = [old for part in parts if part != root.name for old in (part, *self.nodes[part].former_names)]
        if root.name.removeprefix(join(root.module, root.op)).lstrip("_0123456789") == "" or root.name in self._renamed:
            self._renamed[root.name] = self.new_name(join(module, op))  # a layer keeps its own name
        names = tuple(dict.fromkeys((*former, *root.former_names, root.name)))
        self.nodes[root.name] = dataclasses.replace(
            root, op=op, inputs=tuple(inputs), attrs=attrs, module=module, former_names=names
        )
        for operand in (x for x in inputs if isinstance(x, str)):
            self.users[operand] = [x for x in self.users[operand] if x is None or x.name not in names] + [root]
        return self.nodes[root.name]

    def finish(self) -> Model:
        graph = self._model.graph
        ordered = [self.nodes[name] for node in graph.nodes for name in (*self._before[node.name], node.name)]
        kept = needed_nodes(ordered, graph.outputs)
        used, was_used = ({x for node in nodes for x in node.inputs} | {*graph.outputs} for nodes in (kept, ordered))
        dropped = {name for name, info in self.state.items() if info.buffer and name in was_used - used}
        dropped |= self.state.keys() - graph.state.keys() - used
        names = {node.name: self._renamed.get(node.name, node.name) for node in kept}

        def renamed(node: Node) -> Node:
            inputs = tuple(names.get(x, x) if isinstance(x, str) else x for x in node.inputs)
            return dataclasses.replace(
                node, name=names[node.name], inputs=inputs, repeats=names.get(node.repeats or "")
            )

        edited = self._model.with_graph(
            nodes=tuple(map(renamed, kept)),
            outputs=tuple(names.get(name, name) for name in graph.outputs),
            state={name: info for name, info in self.state.items() if name not in dropped},
            boundaries=boundaries_among(graph, names, self._changed),
        )
        return dataclasses.replace(edited, values={x: item for x, item in self.values.items() if x not in dropped})


def boundaries_among(graph: Graph, names: dict[str, str], changed: Iterable[str] = ()) -> tuple[Boundary, ...]:
    """The graph's boundaries, after all nodes but those in `names` are gone, and the `changed` give other values."""
    places: dict[str, str] = {}
    last, activations = "", graph.activations()
    for node in graph.nodes:
        last = names[node.name] if node.name in names and node.name in activations else last
        places |= dict.fromkeys((*node.former_names, node.name), names.get(node.name, last))
    present = {old: names.get(node.name) for node in graph.nodes for old in (*node.former_names[-1:], node.name)}
    present |= dict.fromkeys(changed)
    return with_names(graph.boundaries, places, present.get)
