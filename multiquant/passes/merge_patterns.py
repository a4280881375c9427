"""Replacing each decomposed op (see `Op.patterns`) with a single node.

This pass runs after all nodes are named, so the other nodes have the same names as in a release that lacked the op. The
merged node keeps the replaced nodes' names in `former_names`, so that overrides still match.
"""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from ..backend_api import is_float
from ..ir.graph import Node, Operand, unique
from ..ir.model import Model
from ..ir.names import join, scopes_of
from ..ir.operations import OPERATIONS

# The values bound to a pattern's variables, and the names of the matched nodes.
Match = tuple[dict[str, Any], frozenset[str]]


def merge_patterns(model: Model) -> Model:
    """Merge every match of a pattern into one node. The model must not have a config's quantizers yet."""
    graph = model.graph
    nodes, users, activations = graph.by_name(), graph.users(), graph.activations()
    taken = {scope for name in (*nodes, *graph.state, *graph.quantizers) for scope in scopes_of(name)}
    renamed: dict[Any, str] = {}
    for root in graph.nodes:
        for op, (attrs, parts) in _candidates(root, nodes):
            x = attrs.pop("x")
            is_closed = all(user and user.name in parts for name in parts - {root.name} for user in users[name])
            if is_closed and x in activations and is_float(nodes[x].dtype):
                # A layer keeps its own name, and any other node is named after its op.
                is_named_by_op = root.name.startswith(join(root.module, root.op))
                name = unique(join(root.module, op), taken) if is_named_by_op else root.name
                taken.add(name)
                former = [old for part in sorted(parts - {root.name}) for old in (part, *nodes.pop(part).former_names)]
                renamed |= dict.fromkeys(parts, name)
                merged = dataclasses.replace(root, name=name, op=op, inputs=(x,), attrs=attrs)
                nodes[root.name] = dataclasses.replace(merged, former_names=(*former, *root.former_names, root.name))
                break

    def rewired(node: Node) -> Node:
        inputs = tuple(renamed.get(operand, operand) for operand in node.inputs)
        return dataclasses.replace(node, inputs=inputs, repeats=renamed.get(node.repeats, node.repeats))

    kept = tuple(rewired(nodes[node.name]) for node in graph.nodes if node.name in nodes)
    return model.with_graph(nodes=kept, outputs=tuple(renamed.get(name, name) for name in graph.outputs))


def _candidates(root: Node, nodes: Mapping[str, Node]) -> Iterator[tuple[str, Match]]:
    for op in OPERATIONS.values():
        for pattern in op.patterns:
            for words, parts in _matches(pattern.tree, root.name, nodes, ({}, frozenset())):
                attrs = {key: value for key, value in words.items() if key != "x"}
                if pattern.holds(**attrs) and {nodes[part].module for part in parts} == {root.module}:
                    yield op.name, (dict(words), parts)


def _matches(tree: Any, operand: Operand, nodes: Mapping[str, Node], so_far: Match) -> list[Match]:
    """Every way to extend the partial match `so_far` by matching `tree` against `operand`."""
    words, parts = so_far
    if isinstance(tree, str):
        fits = isinstance(operand, str if tree == "x" else (int, float)) and words.get(tree, operand) == operand
        return [(words | {tree: operand}, parts)] if fits else []
    if not isinstance(tree, tuple):
        return [so_far] if tree == operand else []
    node, found = nodes.get(str(operand)), []
    if node is None or node.op != tree[0] or node.attrs:
        return []
    for inputs in (node.inputs, node.inputs[::-1])[: 1 + node.operation.commutes]:
        partial = [(words, parts | {node.name})]
        for branch, item in zip(tree[1:], inputs, strict=True):
            partial = [longer for match in partial for longer in _matches(branch, item, nodes, match)]
        found += partial
    return found
