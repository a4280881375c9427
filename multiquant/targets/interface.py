"""What a user asks of a file's inputs and outputs: their dtype, their names and their layout."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from .._base import InvalidType, InvalidValue, quote_names
from ..integer.program import Value
from ..ir.graph import Graph, Node, numbered
from ..ir.resolved import refuse
from ..ir.signature import port_names
from ..ops.record import OPAQUE, PER_SAMPLE
from .catalog import Target

IO_TYPES = ("float", "int8", "uint8", "int16")
_LONGEST_NAME = 255


@dataclasses.dataclass(frozen=True)
class Interface:
    """Inputs and outputs go by their default names here.

    Attributes:
        orders: For those whose axes are in another order in the file, the model's axis for each of the file's.
    """

    io: str = "float"
    names: Mapping[str, str] = dataclasses.field(default_factory=dict)
    orders: Mapping[str, tuple[int, ...]] = dataclasses.field(default_factory=dict)

    def name(self, default: str) -> str:
        return self.names.get(default, default)

    def zero_point(self, value: Value) -> int:
        """The zero point of a port for the codes of `value`. Unsigned codes move down by half their dtype's span."""
        is_wide = value.dtype not in ("int8", "uint8")
        if is_wide and self.io != "int16":
            refuse(f'has more than 8 bits, which io="{self.io}" cannot hold. Use io="int16" or io="float"')
        if self.io == "int16":
            return value.zero_point - 2**15 * (value.dtype == "uint16") if is_wide else 0
        return value.zero_point + 128 * ((self.io == "uint8") - (value.dtype == "uint8"))


def output_names(count: int) -> list[str]:
    return [numbered("output", index) for index in range(count)]


def interface_for(graph: Graph, target: Target | None, io: Any, names: Any, layout: Any) -> Interface:
    if not isinstance(io, str) or io not in IO_TYPES:
        raise InvalidValue(f"io must be one of {quote_names(IO_TYPES)}, but got {io!r:.80}.")
    if io == "int16" and target is not None and (target.activations.most_code or 2**15) < 2**15:
        raise InvalidValue(f'The target {target.name!r} has no 16-bit codes. Use io="uint8", "int8" or "float".')
    if layout is not None and not (isinstance(layout, str) and layout == "channels_last"):
        raise InvalidValue(f'layout must be "channels_last", or None for the model\'s own, but got {layout!r:.80}.')
    defaults = [*(node.name for node in graph.inputs), *output_names(len(graph.outputs))]
    own = {default: port_names(graph).get(default, default) for default in defaults}
    chosen = _checked_names({} if names is None else names, list(own.values()))
    return Interface(
        io, {x: chosen.get(name, name) for x, name in own.items()}, _channels_first(graph) if layout else {}
    )


def _checked_names(names: Any, defaults: Sequence[str]) -> dict[str, str]:
    if not isinstance(names, Mapping):
        raise InvalidType(f"names must be a dict such as {{'input': 'image'}}, but got {names!r:.80}.")
    for default, name in names.items():
        if default not in defaults:
            raise InvalidValue(
                f"names has the key {default!r:.80}, but the inputs and outputs are {quote_names(defaults, 10)}. "
                "Map those to the names that you want."
            )
        if (
            not isinstance(name, str)
            or not name.isprintable()
            or not 0 < len(name.strip()) <= len(name) <= _LONGEST_NAME
        ):
            raise InvalidValue(
                f"names has {name!r:.80} for {default!r}. Give a text of 1 to {_LONGEST_NAME} printable characters."
            )
    ((name, count),) = Counter(names.get(default, default) for default in defaults).most_common(1)
    if count > 1:
        raise InvalidValue(f"With names, {count} inputs or outputs would be called {name!r}. Give each its own name.")
    return dict(names)


def _channels_first(graph: Graph) -> dict[str, tuple[int, ...]]:
    """The inputs whose second axis the graph moves to the end, and the outputs for which it moves it back."""
    nodes, users, found = graph.by_name(), graph.users(), {}
    for node in graph.inputs:
        order = (0, *range(2, len(node.shape)), 1)
        if _reaches(users[node.name], order, lambda node: users[node.name]):
            found[node.name] = order
    for name, result in zip(output_names(len(graph.outputs)), graph.outputs, strict=True):
        rank = len(nodes[result].shape)
        if _reaches(
            [nodes[result]], (0, rank - 1, *range(1, rank - 1)), lambda node: map(nodes.get, map(str, node.inputs))
        ):
            found[name] = (0, *range(2, rank), 1)
    return found


def _reaches(
    start: Iterable[Node | None], axes: tuple[int, ...], onwards: Callable[[Node], Iterable[Node | None]]
) -> bool:
    """Whether a transpose by `axes` is reached through nodes that leave each axis where it is."""
    pending, seen = list(start), set[str]()
    while pending and len(axes) > 2:
        node = pending.pop()
        if node is None or node.name in seen or len(node.shape) != len(axes):
            continue
        seen.add(node.name)
        if node.attrs.get("axes") == axes:
            return True
        if node.operation.is_identity or node.operation.axes not in (OPAQUE, PER_SAMPLE):
            pending += onwards(node)
    return False
