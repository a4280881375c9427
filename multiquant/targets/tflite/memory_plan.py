"""Where each tensor lies in TFLite Micro's arena. The runtime's own greedy plan can be a third larger."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from ...backend_api import Array

_ALIGNMENT, _MOST_PLACINGS = 16, 20_000


@dataclasses.dataclass
class Buffer:
    """Memory that is in use from the operator `first` to the operator `last`."""

    size: int
    first: int
    last: int


def offsets_for(buffers: Sequence[Buffer]) -> list[int]:
    """Each buffer goes to the lowest free place. Those that end too high go first in the next try."""
    sizes = np.array([-(-buffer.size // _ALIGNMENT) * _ALIGNMENT for buffer in buffers], np.int64)
    first, last = np.array([(buffer.first, buffer.last) for buffer in buffers]).T
    meets = (first[:, None] <= last) & (first <= last[:, None])
    peak = max(sizes[(first <= time) & (time <= last)].sum() for time in set(first))  # no plan is smaller
    priority, tries = sizes.astype(np.float64), []
    for _ in range(max(1, min(200, _MOST_PLACINGS // len(sizes)))):
        tries.append(offsets := _first_fit(np.argsort(-priority, kind="stable"), sizes, meets))
        if not (is_too_high := offsets + sizes > peak).any():
            break
        priority = np.where(is_too_high, 1.5 * priority, priority)
    return min(tries, key=lambda offsets: (offsets + sizes).max()).tolist()


def _first_fit(order: Array, sizes: Array, meets: Array) -> Array:
    offsets = np.full(len(sizes), -1)
    for index in order:
        others, start = np.flatnonzero(meets[index] & (offsets >= 0)), 0
        for offset, size in sorted(zip(offsets[others].tolist(), sizes[others].tolist(), strict=True)):
            if start + sizes[index] <= offset:
                break
            start = max(start, offset + size)
        offsets[index] = start
    return offsets
