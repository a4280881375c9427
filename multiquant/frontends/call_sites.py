"""Finding the nodes that one line of a recurrent cell makes at different time steps."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from ..ir.graph import Operand
from ..ir.operations import OPERATIONS
from ..ops.record import Scale

CallPath = tuple[tuple[str, int], ...]


class CallSites:
    """Identifies each node by its call path: the chain of (module or op, occurrence number) that leads to it.

    A module counts as a recurrent cell when it receives a value that it returned earlier. That call reuses the earlier
    call's path, so matching nodes of the two calls get equal paths.
    """

    def __init__(self) -> None:
        self._frames: list[tuple[CallPath, Counter[str]]] = [((), Counter())]
        # For each value: the modules that returned it, with the call path of each.
        self._returned: dict[str, dict[str, CallPath]] = defaultdict(dict)
        self._first: dict[CallPath, str] = {}

    def _next(self, label: str) -> CallPath:
        site, counts = self._frames[-1]
        counts[label] += 1
        return (*site, (label, counts[label]))

    @contextlib.contextmanager
    def call(self, path: str, may_be_cell: bool, given: set[str]) -> Iterator[set[str]]:
        """Enter a call of the module at `path`. Yields a set, to which the caller adds the returned values' names."""
        earlier = [self._returned[name][path] for name in given if may_be_cell and path in self._returned[name]]
        site, returned = min(earlier, default=self._next(f"module {path}")), set[str]()
        self._frames.append((site, Counter()))
        yield returned
        self._frames.pop()
        for name in returned:
            self._returned[name][path] = site

    def repeats(self, name: str, op: str, inputs: Sequence[Operand]) -> str | None:
        """Register a new node, and return the name of the earlier node with the same call path, or None."""
        if (record := OPERATIONS.get(op)) and (record.scale is Scale.KEEP or record.is_identity):
            self._returned[name] |= self._returned[str(inputs[0])]
        first = self._first.setdefault(self._next(op), name)
        return None if first == name else first
