"""Finding the nodes that each call of a module covers, and whether a hook can be given its tensors."""

import dataclasses

from .._base import InvalidValue, quote_names
from ..ir.boundaries import UNKNOWN, Boundary, Layout, leaves_of, with_leaves
from ..ir.graph import Graph, Node
from ..ir.names import scopes_of

_REARRANGING = ("transpose", "reshape", "flatten")


@dataclasses.dataclass(frozen=True)
class Span:
    """A `Boundary` under the nodes' present names."""

    module: str
    order: int  # its index among all calls
    end: int  # the index of the first later call that is not inside it
    start: int  # its nodes are nodes[start:stop]
    stop: int
    arguments: Layout
    result: Layout
    # Whether it returns a value that it was given, and the graph cannot tell which readers mean the returned one.
    returns_shared: bool

    @property
    def values(self) -> set[str]:
        return {leaf[1] for leaf in (*leaves_of(self.arguments), *leaves_of(self.result)) if leaf[0] == "value"}


class Spans:
    def __init__(self, graph: Graph) -> None:
        self.graph, self._nodes, self._users = graph, graph.by_name(), graph.users()
        self.positions = {node.name: index for index, node in enumerate(graph.nodes)}
        self.last_reads = {operand: index for index, node in enumerate(graph.nodes) for operand in node.inputs}
        self._merged = {old: node for node in graph.nodes for old in node.former_names}
        self.by_module: dict[str, list[Span]] = {}
        try:
            for order, boundary in enumerate(graph.boundaries):
                self.by_module.setdefault(boundary.module, []).append(self._span(order, boundary))
        except (LookupError, TypeError, ValueError):  # loading does not look up the nodes that a call names
            raise InvalidValue(
                "This model's record of its modules is damaged, so they cannot be hooked. Quantize the float model "
                "again, and call mq.load(path, into=model)."
            ) from None

    def _span(self, order: int, boundary: Boundary) -> Span:
        calls = self.graph.boundaries
        end = next(
            (index for index in range(order + 1, len(calls)) if calls[index].depth <= boundary.depth), len(calls)
        )
        start, stop = (self.positions[self._node(name).name] + 1 for name in (boundary.after, boundary.last))
        arguments, result = with_leaves(boundary.arguments, self._leaf), with_leaves(boundary.result, self._leaf)
        returned = [leaf[1] for leaf in leaves_of(result) if leaf[0] == "value"]
        is_shared = any(self.positions[name] < start and len(self._users[name]) > 1 for name in returned)
        return Span(boundary.module, order, end, start, stop, arguments, result, is_shared)

    def _node(self, name: str) -> Node:
        return self._nodes.get(name) or self._merged[name]

    def _leaf(self, leaf: Layout) -> Layout:
        if leaf[0] != "value":
            return leaf
        node = self._node(leaf[1])
        is_merged_away = leaf[1] not in (node.name, *node.former_names[-1:])
        return UNKNOWN if is_merged_away or self._may_be_bypassed(node, leaf[2]) else ("value", node.name, leaf[2])

    def _may_be_bypassed(self, node: Node, axes: tuple[int, ...]) -> bool:
        """Whether some reader may miss a hook's change to this value."""
        if axes and any(user and user.op == "transpose" and not _is_view(user) for user in self._users[node.name]):
            return True
        if node.op not in _REARRANGING:
            return False
        # The importer turns a reshape of a reshape into a reshape of the first one's input.
        return any(user and user is not node and user.op in _REARRANGING for user in self._users[str(node.inputs[0])])

    def views_of(self, name: str, before: int) -> list[Node]:
        """The nodes before a position that only rearrange this value, each after the one that it reads."""
        users = [user for user in self._users[name] if user and _is_view(user) and self.positions[user.name] < before]
        return [view for user in users for view in (user, *self.views_of(user.name, before))]

    def check_hook(self, path: str) -> None:
        # Like the float model, accept a hook that is never called on a container such as a ModuleList.
        is_container = path not in self.by_module and any(name.startswith(f"{path}.") for name in self.by_module)
        if self._can_hook(path) or is_container:
            return
        if not self.graph.boundaries:
            raise InvalidValue(
                f"Cannot hook {path!r}: this model does not record where its modules begin and end. If it is from an "
                "older file, quantize the float model again, and call mq.load(path, into=model)."
            )
        if path in self.graph.quantizers:
            problem = "a graph model runs its quantizers as parts of its layers, and never calls them"
        elif path not in self.by_module:
            problem = "the traced model never called a module of that name"
        else:
            problem = "the graph does not compute its output as one tensor, tuple, list or dict of its own"
        others = quote_names(self._alternatives(path), 3) or "the whole model"
        raise InvalidValue(
            f"Cannot hook {path!r}: {problem}. Hook {others} instead, or use mq.quantize_layers, which needs no graph."
        )

    def _can_hook(self, path: str) -> bool:
        spans = self.by_module.get(path, [])
        has_outputs = all(any(leaf[0] == "value" for leaf in leaves_of(span.result)) for span in spans)
        return bool(spans) and has_outputs and path not in self.graph.quantizers

    def _alternatives(self, path: str) -> list[str]:
        """The nearest parent that can be hooked, or else the children, or else the next module."""
        later = min([span.order for span in self.by_module.get(path, ())], default=len(self.graph.boundaries))
        parents = [scope for scope in reversed(scopes_of(path)) if self._can_hook(scope)]
        children = [name for name in self.by_module if name.rpartition(".")[0] == path and self._can_hook(name)]
        following = [call.module for call in self.graph.boundaries[later:] if self._can_hook(call.module)]
        return parents[:1] or children or following[:1]


def _is_view(node: Node) -> bool:
    return node.op in _REARRANGING and node.rounding in (None, "kept")
