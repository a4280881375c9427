"""Finding the nodes that one line of a recurrent cell makes at different time steps."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from ..ir.graph import Operand
from ..ir.operations import OPERATIONS
from ..ops.record import Scale

CallPath = tuple[tuple[str, int], ...]


class CallSites:
    """A site is the chain of calls that leads to a node: each a module or an op, and its number among its like.

    A module counts as a cell when it is given something that it returned before. That call gets
    the site of the earlier one, so the nodes in both get equal sites.
    """

    def __init__(self) -> None:
        self._frames: list[tuple[CallPath, Counter[str]]] = [((), Counter())]
        # For each value: the modules that returned it, with the sites of those calls.
        self._returned: dict[str, dict[str, CallPath]] = defaultdict(dict)
        self._first: dict[CallPath, str] = {}

    def _next(self, label: str) -> CallPath:
        site, counts = self._frames[-1]
        counts[label] += 1
        return (*site, (label, counts[label]))

    @contextlib.contextmanager
    def call(self, path: str, may_be_cell: bool, given: set[str]) -> Iterator[set[str]]:
        """Gives a set to add the names of the returned values to."""
        earlier = [self._returned[name][path] for name in given if may_be_cell and path in self._returned[name]]
        site, returned = min(earlier, default=self._next(f"module {path}")), set[str]()
        self._frames.append((site, Counter()))
        yield returned
        self._frames.pop()
        for name in returned:
            self._returned[name][path] = site

    def repeats(self, name: str, op: str, inputs: Sequence[Operand]) -> str | None:
        """The earlier node at the site of this new one, if there is one."""
        if (record := OPERATIONS.get(op)) and (record.scale is Scale.KEEP or record.is_identity):
            self._returned[name] |= self._returned[str(inputs[0])]
        first = self._first.setdefault(self._next(op), name)
        return None if first == name else first
