"""Finding chains: elementwise nodes that together are a function of one tensor, so that one table can do for all."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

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
            if len(pending) == 1:
                found = Chain(min(pending), tuple(reversed(members)))
        if found:
            taken.update(found.members)
            yield found


def graph_chains(graph: Graph, can_end: Callable[[Node], bool], can_join: Callable[[Node, Node], bool]) -> list[Chain]:
    links, activations = links_of(graph), graph.activations()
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
        )
    )


def placed_chains(graph: Graph) -> list[Chain]:
    """The chains of a quantized graph that round only at their end."""

    def is_exact(end: Node, node: Node) -> bool:
        return node.rounding in (None, "kept")

    found = graph_chains(graph, lambda end: end.rounding not in (None, "kept"), is_exact)
    bare = {node.result for node in graph.main_nodes if node.rounding is None}
    return [chain for chain in found if bare.intersection(chain.members)]
