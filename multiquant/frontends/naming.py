"""Choosing the names of a new graph's nodes and variables."""

import re
from collections import Counter
from collections.abc import Container, Mapping

from ..ir.graph import COUNTER, StateInfo, numbered
from ..ir.names import join
from ..nn.reserved import RESERVED


class NewNames:
    """Gives each node and constant of one graph a name that no other, no variable and no other module has."""

    def __init__(self, state: Mapping[str, StateInfo], modules: Container[str]) -> None:
        self._taken = {*state, *(alias for info in state.values() for alias in info.aliases)}
        self._modules, self._uses = modules, Counter[str]()

    def for_input(self) -> str:
        self._uses["input"] += 1
        name = numbered("input", self._uses["input"] - 1)
        self._taken.add(name)
        return name

    def for_op(self, path: str, op: str) -> str:
        name = join(path, op)
        if name in self._modules:
            self._uses[name] = max(self._uses[name], 1)  # the plain name is that module's
        return self.for_layer(name)

    def for_layer(self, path: str) -> str:
        if re.fullmatch(r"input(_[0-9]+)?", path):
            path += "_module"  # the plain name is an input's
        while True:
            name = numbered(path, self._uses[path])
            self._uses[path] += 1
            if name not in self._taken and (name == path or name not in self._modules):
                self._taken.add(name)
                return name


def portable(path: str) -> str:
    """A part of a path that one of the frameworks keeps for itself gets an underscore."""
    return ".".join(part + "_" if part in RESERVED or part == COUNTER else part for part in path.split("."))
