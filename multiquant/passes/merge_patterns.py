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
_TENSORS = ("x", "weight")


def merge_patterns(model: Model) -> Model:
    """Merge every match of a pattern into one node. The model must not have a config's quantizers yet."""
    graph = model.graph
    nodes, users, activations = graph.by_name(), graph.users(), graph.activations()
    taken = {scope for name in (*nodes, *graph.state, *graph.quantizers) for scope in scopes_of(name)}
    renamed: dict[Any, str] = {}
    for root in graph.nodes:
        for op, (x, *weights), attrs, parts in _candidates(root, nodes):
            is_closed = all(user and user.name in parts for name in parts - {root.name} for user in users[name])
            fits = x in activations and is_float(nodes[x].dtype) and activations.isdisjoint(weights)
            if is_closed and fits and nodes[x].shape == root.shape:
                # A layer keeps its own name, and any other node is named after its op.
                is_named_by_op = root.name.startswith(join(root.module, root.op))
                name = unique(join(root.module, op), taken) if is_named_by_op else root.name
                taken.add(name)
                former = [old for part in sorted(parts - {root.name}) for old in (part, *nodes.pop(part).former_names)]
                renamed |= dict.fromkeys(parts, name)
                merged = dataclasses.replace(root, name=name, op=op, inputs=(x, *weights), attrs=attrs)
                nodes[root.name] = dataclasses.replace(merged, former_names=(*former, *root.former_names, root.name))
                break

    def rewired(node: Node) -> Node:
        inputs = tuple(renamed.get(operand, operand) for operand in node.inputs)
        return dataclasses.replace(node, inputs=inputs, repeats=renamed.get(node.repeats, node.repeats))

    kept = tuple(rewired(nodes[node.name]) for node in graph.nodes if node.name in nodes)
    return model.with_graph(nodes=kept, outputs=tuple(renamed.get(name, name) for name in graph.outputs))


def _candidates(
    root: Node, nodes: Mapping[str, Node]
) -> Iterator[tuple[str, list[str], dict[str, Any], frozenset[str]]]:
    """For each match: the op, its operands and attrs, and the nodes that it replaces."""
    for op in OPERATIONS.values():
        for pattern in op.patterns:
            for words, parts in _matches(pattern.tree, root.name, nodes, ({}, frozenset())):
                others = {key: value for key, value in words.items() if key not in _TENSORS}
                if pattern.holds(**others) and {nodes[part].module for part in parts} == {root.module}:
                    yield op.name, [words[key] for key in _TENSORS if key in words], pattern.attrs(**others), parts


def _matches(tree: Any, operand: Operand, nodes: Mapping[str, Node], so_far: Match) -> list[Match]:
    """Every way to extend the partial match `so_far` by matching `tree` against `operand`."""
    words, parts = so_far
    if isinstance(tree, str):
        fits = isinstance(operand, str if tree in _TENSORS else (int, float)) and words.get(tree, operand) == operand
        return [(words | {tree: operand}, parts)] if fits else []
    if not isinstance(tree, tuple):
        return [so_far] if tree == operand else []
    node, found = nodes.get(str(operand)), []
    wanted, branches = (tree[1], tree[2:]) if isinstance(tree[1], dict) else ({}, tree[1:])
    if node is None or node.op != tree[0] or node.attrs.keys() != wanted.keys():
        return []
    if any(node.attrs[key] != value for key, value in wanted.items() if not isinstance(value, str)):
        return []
    words = words | {word: node.attrs[key] for key, word in wanted.items() if isinstance(word, str)}
    for inputs in (node.inputs, node.inputs[::-1])[: 1 + node.operation.commutes]:
        partial = [(words, parts | {node.name})]
        for branch, item in zip(branches, inputs, strict=True):
            partial = [longer for match in partial for longer in _matches(branch, item, nodes, match)]
        found += partial
    return found
