"""Cutting a tensor into tasks, and running those on the framework's threads."""

import ctypes
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from multiquant.contract import Array, Function

# Calls work(first, last) on ranges that together make up range(tasks), with up to `threads` threads.
Spread: TypeAlias = Callable[[Callable[[int, int], None], int, int], None]

_LONGEST_ROW = 1024
_LEAST_ROWS = 16
_LEAST_TASK = 65_536
_MOST_PARTS = 64
_ALIGNMENT = 64


class Tiling:
    """A contiguous tensor as (repeats, blocks, size), with parameters (blocks, inner) that repeat along `size`.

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

    def run(self, spread: Spread | None, loop: Function, *arguments: Any) -> None:
        if spread is None or self._most_threads < 2:
            loop(0, self.tasks, self.sizes, *arguments)
        else:
            spread(lambda first, last: loop(first, last, self.sizes, *arguments), self.tasks, self._most_threads)


tiling = functools.lru_cache(maxsize=1024)(Tiling)


def by_channel(shape: Sequence[int], planar: bool) -> Tiling:
    """The channels are on the last axis or, if `planar`, on the second."""
    if planar:
        return tiling(shape[0], shape[1], math.prod(shape[2:]), 1)
    return tiling(1, 1, math.prod(shape), shape[-1])


def empty(shape: tuple[int, ...]) -> Array:
    """float32 that is aligned as the frameworks' own memory is, since the bits of their sums can depend on that."""
    memory = np.empty(4 * math.prod(shape) + _ALIGNMENT, np.uint8)
    return np.ndarray(shape, np.float32, memory, -ctypes.addressof(ctypes.c_char.from_buffer(memory.data)) % _ALIGNMENT)
