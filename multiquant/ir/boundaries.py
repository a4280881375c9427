"""Where the calls of a traced model's modules begin and end in its graph. Only hooks need to know."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any

# A module's arguments or its result, as one of:
#   ("tuple" or "list", items) and ("dict", items, keys)
#   ("value", node, axes)  The node's result, transposed by `axes` unless they are empty.
#   ("literal", x)         None, a bool or a string.
#   ("unknown",)           Anything else, such as a constant tensor or a number that may follow the input's size.
Layout = Any
UNKNOWN = ("unknown",)


@dataclasses.dataclass(frozen=True)
class Boundary:
    """One call of a module. A graph lists them in the order in which they began.

    Nodes have the names that they were traced under, which a merged node keeps in its `former_names`.
    """

    module: str
    depth: int  # how many listed calls were running when this one began
    after: str  # the last node before the call
    last: str  # the call's last node, or `after` if it made none
    arguments: Layout  # of (args, kwargs)
    result: Layout


def is_layout(data: Any) -> bool:
    match data:
        case ("tuple" | "list", tuple(items)):
            return all(map(is_layout, items))
        case ("dict", tuple(items), tuple(keys)):
            return len(items) == len(set(keys)) == len(keys) and all(map(is_layout, items))
        case ("value", str(), tuple(axes)):
            return all(type(axis) is int for axis in axes) and sorted(axes) == list(range(len(axes)))
        case ("literal", None | bool() | str()) | ("unknown",):
            return True
    return False


def leaves_of(layout: Layout) -> list[Layout]:
    if layout[0] in ("tuple", "list", "dict"):
        return [leaf for item in layout[1] for leaf in leaves_of(item)]
    return [layout]


def with_leaves(layout: Layout, change: Any) -> Layout:
    """The same structure, with `change(leaf)` in place of each leaf."""
    if layout[0] in ("tuple", "list", "dict"):
        return layout[0], tuple(with_leaves(item, change) for item in layout[1]), *layout[2:]
    return change(layout)


def with_names(
    boundaries: Iterable[Boundary], places: Mapping[str, str], value_for: Callable[[str], str | None]
) -> tuple[Boundary, ...]:
    """The calls, with the nodes at their ends moved to `places`. `value_for` gives None for a value that is gone."""

    def moved(leaf: Layout) -> Layout:
        if leaf[0] != "value":
            return leaf
        return ("value", name, leaf[2]) if (name := value_for(leaf[1])) else UNKNOWN

    return tuple(
        dataclasses.replace(
            call,
            after=places.get(call.after, call.after),
            last=places.get(call.last, call.last),
            arguments=with_leaves(call.arguments, moved),
            result=with_leaves(call.result, moved),
        )
        for call in boundaries
    )
