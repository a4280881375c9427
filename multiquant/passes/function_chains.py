"""Finding chains: elementwise nodes that together are a function of one tensor, so that one table can do for all."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..backend_api import Array, is_float
from ..ir.graph import Graph, Node
from ..ops.record import ELEMENTWISE


class Chain(NamedTuple):
    """`members` are results, in their order. Nothing else reads any but the last."""

    source: str
    members: tuple[str, ...]


def links_of(graph: Graph) -> dict[str, Node]:
    """By result, the nodes that work value by value, with only single numbers beside their computed operands."""
    activations, shapes = graph.activations(), {x: info.shape for x, info in graph.state.items()}
    shapes |= {node.name: node.shape for node in graph.nodes}  # type: ignore[misc]

    def is_link(node: Node) -> bool:
        op, named = node.operation, [x for x in node.inputs if isinstance(x, str)]
        is_plain = op.axes is ELEMENTWISE and not op.state and bool(op.clamp or not op.makes_zeros)
        return is_plain and all(shapes[x] == node.shape if x in activations else set(shapes[x]) <= {1} for x in named)

    return {node.result: node for node in graph.main_nodes if node.name in activations and is_link(node)}


def chains(
    sources: Mapping[str, Sequence[str]],
    outputs: Iterable[str],
    can_end: Callable[[str], bool],
    can_join: Callable[[str, str], bool],
    can_start: Callable[[str], bool] = bool,
) -> Iterator[Chain]:
    """The longest chains of two or more nodes, from the last one back.

    Args:
        sources: For every result in order, the computed values that its node reads.
        can_join: Takes a chain's last result, and a result that would lie inside that chain.
    """
    places, readers, taken = {name: place for place, name in enumerate(sources)}, defaultdict(set), set[str]()
    for reader, names in (*sources.items(), ("", outputs)):
        for name in names:
            readers[name].add(reader)
    for end in (name for name in reversed(list(sources)) if name not in taken and can_end(name)):
        members, pending, found = [end], set(sources[end]), None
        while can_join(end, latest := max(pending, key=places.__getitem__)) and readers[latest].issubset(members):
            members.append(latest)
            pending = pending - {latest} | set(sources[latest])
            if len(pending) == 1 and can_start(min(pending)):
                found = Chain(min(pending), tuple(reversed(members)))
        if found:
            taken.update(found.members)
            yield found


def graph_chains(graph: Graph, can_end: Callable[[Node], bool], can_join: Callable[[Node, Node], bool]) -> list[Chain]:
    links, activations, dtypes = links_of(graph), graph.activations(), {x.name: x.dtype for x in graph.nodes}
    sources = {
        node.result: [x for x in node.inputs if isinstance(x, str) and x in activations]
        for node in graph.main_nodes
        if node.name in activations
    }
    return list(
        chains(
            sources,
            graph.outputs,
            lambda end: end in links and can_end(links[end]),
            lambda end, name: name in links and can_join(links[end], links[name]),
            lambda source: is_float(dtypes[source]),  # whole numbers have too many values for a table
        )
    )


def outside_a_domain(chain: Chain, graph: Graph, values: Mapping[str, Array]) -> list[str]:
    """The operands of the chain's first node that some real input takes to NaN, as x - 1 does a logarithm.

    They need a quantizer, whose range keeps them where the data was.
    """
    nodes, makers, sizes = graph.by_name(), {x.result: x for x in graph.main_nodes}, np.geomspace(1e-3, 300, 200)
    known: dict[Any, Any] = {chain.source: np.concatenate([-sizes, [0.0], sizes])}
    is_excused = known[chain.source] == 0  # as in x / x
    for node in (nodes[name] for member in chain.members for name in (makers[member].name, *makers[member].fused)):
        operands = [known.get(x, np.ravel(values.get(x, 1.0))) if isinstance(x, str) else x for x in node.inputs]
        with np.errstate(all="ignore"):
            known[node.name] = (
                operands[0] if node.operation.is_identity else node.operation.run(*operands, **node.attrs)
            )
        is_new = np.isnan(known[node.name]) & ~is_excused
        if is_new.any() and (inner := set(node.inputs) & {*chain.members}):
            return sorted(map(str, inner))
        is_excused |= is_new  # the chain's input has a range of its own
    return []


def placed_chains(graph: Graph) -> list[Chain]:
    """The chains of a quantized graph that round only at their end."""

    def is_exact(end: Node, node: Node) -> bool:
        return node.rounding in (None, "kept")

    found = graph_chains(graph, lambda end: end.rounding not in (None, "kept"), is_exact)
    bare = {node.result for node in graph.main_nodes if node.rounding is None}
    return [chain for chain in found if bare.intersection(chain.members)]
