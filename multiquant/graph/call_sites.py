"""Telling which nodes are one place in a recurrent cell, at different time steps."""

import contextlib
import itertools
from collections.abc import Iterator

Site = tuple[int, ...]


class CallSites:
    """A site is a node's position in each call that leads to it.

    A module counts as a cell when it is given something that it returned before. That call gets
    the site of the earlier one, so the nodes in both get equal sites.
    """

    def __init__(self) -> None:
        self._frames: list[tuple[Site, Iterator[int]]] = [((), itertools.count())]
        self._returned: dict[tuple[str, str], Site] = {}
        self._first: dict[tuple[Site, str], str] = {}

    def _next(self) -> Site:
        site, positions = self._frames[-1]
        return (*site, next(positions))

    @contextlib.contextmanager
    def call(self, path: str, may_be_cell: bool, given: set[str]) -> Iterator[set[str]]:
        """Gives a set to add the names of the returned values to."""
        earlier = [self._returned[path, name] for name in given if may_be_cell and (path, name) in self._returned]
        site, returned = min([*earlier, self._next()]), set[str]()
        self._frames.append((site, itertools.count()))
        yield returned
        self._frames.pop()
        self._returned |= {(path, name): site for name in returned}

    def repeats(self, name: str, op: str) -> str | None:
        """The earlier node at the site of this new one, if any."""
        first = self._first.setdefault((self._next(), op), name)
        return None if first == name else first
