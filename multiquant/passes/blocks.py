"""The values in and around attention and LayerNorm, for which 8 bits are too few.

A residual stream has a few channels that are hundreds of times the rest. Dense layers still read 8 bits, from a
`narrow` node if the value has other readers. docs/transformers.md gives the rules.
"""

import dataclasses
import enum
from collections import defaultdict
from collections.abc import Container

import numpy as np

from ..backend_api import is_float
from ..ir.graph import Graph, Node, Operand, StateInfo, unique
from ..ir.model import Model
from ..ir.names import join, scopes_of
from ..ops.record import Scale


class Use(enum.Flag):
    """What reads a value, directly or after it has been moved."""

    LAYER = enum.auto()
    OUTPUT = enum.auto()
    STREAM = enum.auto()  # a norm, perhaps after further sums
    BYTES = enum.auto()  # an op that takes only 8 bits
    OTHER = enum.auto()


def cores(graph: Graph) -> list[Node]:
    """The nodes of attention and of norms over rows, and the softmaxes whose results multiply other values."""
    weights: dict[object, Node] = {}
    found, activations = [], graph.activations()
    for node in (node for node in graph.nodes if node.name in activations):
        op = node.operation
        if op.scale is Scale.PROBABILITY:
            weights[node.name] = node
        elif node.keeps_grid and node.inputs[0] in weights:
            weights[node.name] = weights[node.inputs[0]]
        found += [node] if op.attends or op.scales_rows else []
        found += [weights[x] for x in node.inputs if x in weights] if op.multiplies_matrices else []
    return found


def positional(graph: Graph) -> set[str]:
    """The nodes that only pick from tables by position. They hold the tables' own values, and so need no quantizer."""
    found, activations = set[str](), graph.activations()
    for node in graph.nodes:
        op, computed = node.operation, activations.intersection(node.inputs)
        picks = op.takes_indices or node.passes_on or not is_float(node.dtype)
        if op.counts_places or (computed and computed <= found and picks and not op.state and not node.weight_quant):
            found.add(node.name)
    return found - set(graph.outputs)


def _is_cut(node: Node) -> bool:
    return bool(node.operation.weights) or node.operation.counts_places


def _moves(node: Node) -> bool:
    return node.passes_on or node.operation.scale is Scale.REROUND


def _region(graph: Graph) -> set[str]:
    """The float values that are linked to a core with no layer in between, and those between two dense layers."""
    activations, nodes = graph.activations(), graph.by_name()
    floats = {name for name in activations if is_float(nodes[name].dtype)}
    links: dict[str, set[str]] = defaultdict(set)
    for node in (node for node in graph.nodes if node.name in floats and not _is_cut(node)):
        for name in floats.intersection(node.inputs):
            links[name].add(node.name)
            links[node.name].add(name)

    def reach(start: list[str]) -> set[str]:
        found, pending = set(start), list(start)
        for name in pending:
            pending += (new := links[name] - found)
            found |= new
        return found

    region = reach([node.name for node in cores(graph)])
    dense = [x for x in graph.nodes if x.operation.is_dense]
    after = reach([x.name for x in dense if x.inputs[0] in region and x.name in floats])
    before = reach([str(x.inputs[0]) for x in dense if x.name in region and x.inputs[0] in floats])
    return region | (after & before)


def _uses(graph: Graph, only_8_bits: Container[str]) -> dict[str, Use]:
    users, found = graph.users(), dict[str, Use]()
    for node in reversed(graph.nodes):
        use = Use(0)
        for user in users[node.name]:
            if user is None or user.operation.ranks:
                use |= Use.OUTPUT
                continue
            op = user.operation
            use |= Use.BYTES if user.op in only_8_bits else Use(0)
            if op.counts_places or (op.attends and node.name in user.inputs[:3]):  # 8 bits do for those
                continue
            if op.weights or op.narrows:
                use |= Use.LAYER
            elif _moves(user) or op.scale is Scale.JOIN or op.clamp or op.folds:
                use |= found[user.name]
            else:
                use |= Use.STREAM if op.scales_rows or (op.adds and Use.STREAM in found[user.name]) else Use.OTHER
        found[node.name] = use
    return found


def wide_values(graph: Graph, in_float: bool, only_8_bits: Container[str]) -> set[str]:
    """The values that get 16 bits, or with `in_float`, no quantizer. Inputs keep their spec, and so do most outputs."""
    if not cores(graph):
        return set()
    uses, nodes, found = _uses(graph, only_8_bits), graph.by_name(), set[str]()
    for node in (nodes[name] for name in _region(graph)):
        use = uses[node.name]
        is_wanted = Use.STREAM in use or (Use.OUTPUT not in use and (in_float or Use.OTHER in use))
        is_free = not (node.is_input or node.quantizer or node.operation.narrows or node.result_index is not None)
        if is_wanted and is_free and Use.BYTES not in use and node.op not in only_8_bits:
            found.add(node.name)
    return found


def root_of(nodes: dict[str, Node], name: object) -> Node | None:
    """The node that gives a value its quantizer."""
    node = nodes.get(str(name))
    while node and _moves(node) and node.inputs[0] in nodes:
        node = nodes[str(node.inputs[0])]
    return node


def with_narrowing(model: Model, wide: set[str]) -> Model:
    """Put a `narrow` node between each wide value and the layers that read it. Its gain is for `refine` to change."""
    graph, values = model.graph, dict(model.values)
    state, nodes, narrowed, by_name = dict(graph.state), list[Node](), dict[object, str](), graph.by_name()
    taken = {scope for name in (*by_name, *state, *graph.quantizers) for scope in scopes_of(name)}
    wide = wide | {name for name in positional(graph) if is_float(by_name[name].dtype)}
    for node in graph.nodes:
        op, source = node.operation, node.inputs[0] if node.inputs else None
        if op.weights and not op.takes_indices and (root := root_of(by_name, source)) and root.name in wide:
            if source not in narrowed:
                name = narrowed[source] = unique(join(node.name, "narrow"), taken)
                taken.add(name)
                x, gain = by_name[str(source)], join(name, "gain")
                values[gain] = np.ones(x.shape[-1] or 1, np.float32)
                state[gain] = StateInfo(values[gain].shape, "float32", buffer=True)
                nodes.append(Node(name, "narrow", (source, gain), {}, root.module, x.shape, x.dtype))
            node = dataclasses.replace(node, inputs=(narrowed[source], *node.inputs[1:]))
        nodes.append(node)
    return dataclasses.replace(model.with_graph(nodes=tuple(nodes), state=state), values=values)


def without_narrowing(model: Model, only: Container[str] | None = None) -> Model:
    """Remove all `narrow` nodes, or `only` these. The gains go back into the weights that `refine` took them from."""
    graph, values = model.graph, dict(model.values)
    narrows = {x.name: x for x in graph.nodes if x.operation.narrows and (only is None or x.name in only)}
    by_name, nodes, gains = graph.by_name(), [], {node.inputs[1] for node in narrows.values()}
    sources: dict[Operand, Operand] = {name: node.inputs[0] for name, node in narrows.items()}
    for node in (node for node in graph.nodes if node.passes_on and node.inputs[0] in narrows):
        before = by_name[str(sources[node.inputs[0]])]  # the transposes of `product_inputs.with_offers`
        sources[node.name] = sources[before.name] = before.inputs[0]
    for node in (node for node in graph.nodes if node.name not in sources):
        if node.inputs and (narrow := narrows.get(str(node.inputs[0]))):
            gain, weight = values.get(str(narrow.inputs[1])), str(node.inputs[1])
            if gain is not None and (gain != 1).any():
                values[weight] = values[weight] * gain[:, None]
        nodes.append(dataclasses.replace(node, inputs=tuple(sources.get(x, x) for x in node.inputs)))
    state = {name: info for name, info in graph.state.items() if name not in gains}
    plain = model.with_graph(nodes=tuple(nodes), state=state)
    return dataclasses.replace(plain, values={name: x for name, x in values.items() if name not in gains})
