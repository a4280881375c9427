"""What keeps a rule from ignoring an argument.

A rule names each of its arguments and reads each one, which a test checks. So an argument that the rule does not know
is a TypeError, which refuses the operation. `with_attrs` and `knowing` do the same for attrs and for layers' options.
"""

import functools
import inspect
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from ...backend_api import Function
from .recorder import Missing


def no_effect(*arguments: Any) -> None:
    """Marks arguments that cannot change a result, such as a choice of kernel, a device or a seed."""


def require(name: str, value: Any, *supported: Any) -> None:
    if value not in supported:
        raise Missing(f"with {name}={value}")


class Attrs(Mapping[str, Any]):
    """An operation's attrs, and the names of those that were read."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values, self.read = values, set[str]()

    def __getitem__(self, name: str) -> Any:
        self.read.add(name)
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)


def with_attrs(rule: Function, values: Mapping[str, Any], changed: Collection[str]) -> Function:
    """Give a rule the attrs as its first argument. It must read those that were `changed` from their defaults."""

    def checked(*operands: Any) -> Any:
        attrs = Attrs(values)
        result = rule(attrs, *operands)
        for name in changed:
            if name not in attrs.read:
                raise Missing(f"with {name}={values.get(name)}")
        return result

    return checked


def without_attrs(rule: Function) -> Function:
    def adapted(attrs: Attrs, *operands: Any) -> Any:
        no_effect(attrs)  # `with_attrs` refuses any that was changed
        return rule(*operands)

    return adapted


def unknown_options(kind: type, known: str) -> dict[str, Any]:
    """The options of a layer's constructor that are not among the names in `known`, with their defaults."""
    options = inspect.signature(kind.__init__).parameters.values()  # type: ignore[misc]
    named = [option for option in options if option.kind not in (option.VAR_POSITIONAL, option.VAR_KEYWORD)]
    return {option.name: option.default for option in named[1:] if option.name not in known.split()}


def knowing(known: str, kind: type, rule: Function) -> Function:
    """A layer rule that has been checked for the `known` options. With another option, the layer's own code runs."""
    unknown = unknown_options(kind, known)

    @functools.wraps(rule)
    def checked(session: Any, layer: Any, *args: Any, **kwargs: Any) -> Any:
        if any(getattr(layer, name, default) != default for name, default in unknown.items()):
            raise Missing
        return rule(session, layer, *args, **kwargs)

    vars(checked)["unknown"] = unknown
    return checked
