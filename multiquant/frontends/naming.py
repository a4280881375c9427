"""Choosing the names of a new graph's nodes and variables."""

import re
from collections import Counter
from collections.abc import Container, Mapping

from ..ir.graph import COUNTER, StateInfo, numbered
from ..ir.names import join
from ..nn.reserved import RESERVED


class NewNames:
    """Generates names for one graph's nodes and constants that clash with no other node, variable or module."""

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
            self._uses[name] = max(self._uses[name], 1)  # a module already has the unnumbered name
        return self.for_layer(name)

    def for_layer(self, path: str) -> str:
        if re.fullmatch(r"input(_[0-9]+)?", path):
            path += "_module"  # such names are reserved for graph inputs
        while True:
            name = numbered(path, self._uses[path])
            self._uses[path] += 1
            if name not in self._taken and (name == path or name not in self._modules):
                self._taken.add(name)
                return name


def portable(path: str) -> str:
    """Append an underscore to each component of a dotted path that is a reserved name on any backend."""
    return ".".join(part + "_" if part in RESERVED or part == COUNTER else part for part in path.split("."))
