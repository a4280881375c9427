"""Recording what each module takes and returns during a trace, so that its hooks can be run on the graph."""

import contextlib
import dataclasses
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

from ..ir.boundaries import UNKNOWN, Boundary, Layout, with_leaves
from ..ir.graph import Node, needed_nodes
from .symbol import Symbol


@dataclasses.dataclass
class _Call:
    path: str
    depth: int
    start: int
    arguments: Layout
    stop: int = 0
    result: Layout = UNKNOWN


class CallLog:
    """The module calls of one trace.

    Args:
        nodes: The tracer's nodes, which grow while it runs.
        locate: Gives the layout of a tensor or symbol.
    """

    def __init__(self, nodes: Collection[Any], locate: Callable[[Any], Layout]) -> None:
        self._nodes, self._locate = nodes, locate
        self._calls: list[_Call] = []
        self._depth = 0

    @contextlib.contextmanager
    def call(self, path: str, args: Any, kwargs: Any) -> Iterator[Callable[[Any], Any]]:
        """A block that runs a module, and passes its result through the function that it is given."""
        # The arguments are located first, since the module may change them in place.
        call = _Call(path, self._depth, len(self._nodes), self._layout((tuple(args), kwargs)))
        self._calls += [call] if path else []
        self._depth += 1

        def logged(result: Any) -> Any:
            call.result = self._layout(result)
            return result

        try:
            yield logged
        finally:
            self._depth, call.stop = call.depth, len(self._nodes)

    def _layout(self, tree: Any) -> Layout:
        if type(tree) in (tuple, list):
            return type(tree).__name__, tuple(map(self._layout, tree))
        if type(tree) in (dict, OrderedDict) and all(type(key) in (str, int) for key in tree):
            return "dict", tuple(map(self._layout, tree.values())), tuple(tree)
        return ("literal", tree) if tree is None or type(tree) in (bool, str) else self._locate(tree)

    def boundaries(
        self, nodes: Collection[Node], outputs: Sequence[str], renamed: Mapping[str, str]
    ) -> tuple[Boundary, ...]:
        """The calls in terms of the graph, which keeps those of the recorded `nodes` that the `outputs` need."""
        names: dict[str, str] = {}
        for node in needed_nodes(nodes, outputs):
            if node.is_input or not names.keys().isdisjoint(node.inputs):
                names[node.name] = renamed.get(node.name, node.name)
        # For each count of recorded nodes, the last of them that the graph computes from its inputs.
        latest = [""]
        for node in nodes:
            latest.append(names.get(node.name, latest[-1]))

        def named(leaf: Layout) -> Layout:
            if leaf[0] != "value":
                return leaf
            return ("value", names[leaf[1]], leaf[2]) if leaf[1] in names else UNKNOWN

        def boundary(call: _Call) -> Boundary:
            ends = latest[call.start], latest[call.stop]
            layouts = with_leaves(call.arguments, named), with_leaves(call.result, named)
            return Boundary(call.path, call.depth, *ends, *layouts)

        return tuple(map(boundary, self._calls))


def locate_symbol(value: Any) -> Layout:
    return ("value", value.name, ()) if isinstance(value, Symbol) else UNKNOWN


def locate_native(recorder: Any, value: Any, mark: Symbol | None) -> Layout:
    """The importer moves operations in front of transposes, so the graph may have only a transpose's input."""
    symbol = value if mark is None else mark
    transpose = recorder.maker(symbol, "transpose")
    leaf = locate_symbol(symbol) if transpose is None else ("value", transpose.inputs[0], transpose.attrs["axes"])
    # Later operations may read a broadcast tensor from before the broadcast.
    return UNKNOWN if leaf[0] == "value" and leaf[1] in recorder.before_broadcast else leaf
