"""Cuts a tensor into tasks, and runs them on the framework's threads."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from ..backend_api import Function

# Returns the address of OpenMP's GOMP_parallel, and the framework's number of threads.
OpenMP: TypeAlias = Callable[[], tuple[int, int]]

_LONGEST_ROW = 1024
_LEAST_ROWS = 16
_LEAST_TASK = 32_768
_MOST_PARTS = 64


class Tiling:
    """A contiguous tensor seen as (repeats, blocks, size). Parameters of shape (blocks, inner) repeat along `size`.

    Each block is cut into `parts` tasks by its shape alone, so that no sum depends on the number of threads.
    """

    def __init__(self, repeats: int, blocks: int, size: int, inner: int) -> None:
        values = repeats * blocks * size
        longest = min(_LONGEST_ROW, max(64, repeats * size // _LEAST_ROWS))
        length = min(size, inner * max(1, longest // inner))
        wanted = max(1, min(_MOST_PARTS, values // _LEAST_TASK) // blocks)
        self.parts = min(2 ** int(math.log2(wanted)), repeats * -(-size // length))
        self.sizes = (repeats, blocks, size, inner, length, self.parts)
        self.blocks, self.inner, self.tasks = blocks, inner, blocks * self.parts
        self._most_threads = min(self.tasks, values // _LEAST_TASK)

    def run(self, openmp: OpenMP | None, loop: Function, *arguments: Any) -> None:
        # All threads start, even if some get no work, because OpenMP would end the threads that are left out.
        entry, threads = (0, 1) if openmp is None or self._most_threads < 2 else openmp()
        loop(entry, threads, max(1, min(threads, self._most_threads)), self.tasks, self.sizes, *arguments)


tiling = functools.lru_cache(maxsize=1024)(Tiling)


def by_channel(shape: Sequence[int], is_nchw: bool) -> Tiling:
    """The channels are on the last axis or, if `is_nchw`, on the second."""
    if is_nchw:
        return tiling(shape[0], shape[1], math.prod(shape[2:]), 1)
    return tiling(1, 1, math.prod(shape), shape[-1])
