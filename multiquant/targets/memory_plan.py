"""Where each tensor lies in an arena. TFLite Micro's own greedy plan can be a third larger."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from ..backend_api import Array

_ALIGNMENT, _MOST_PLACINGS = 16, 20_000


@dataclasses.dataclass
class Buffer:
    """Memory that is in use from the operator `first` to the operator `last`."""

    size: int
    first: int
    last: int


def aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def offsets_for(buffers: Sequence[Buffer], leads: Mapping[tuple[int, int], int] | None = None) -> list[int]:
    """Each buffer goes to the lowest free place. Those that end too high go first in the next try.

    Args:
        leads: For the indices of a result and an input that it may overlap, how far below that input it must start.
    """
    sizes = np.array([aligned(buffer.size) for buffer in buffers], np.int64)
    first, last = np.array([(buffer.first, buffer.last) for buffer in buffers]).T
    meets = (first[:, None] <= last) & (first <= last[:, None])
    peak = max(sizes[(first <= time) & (time <= last)].sum() for time in set(first))
    leads = {pair: min(aligned(lead), sizes[pair[0]]) for pair, lead in (leads or {}).items()}
    # Results drift below their inputs, so with overlaps it is often best to start at the end.
    starts, tries = [sizes * 1.0, *[1.0 + last / (1 + last.max())] * bool(leads)], []
    for priority in starts:
        for _ in range(max(1, min(200, _MOST_PLACINGS // len(sizes)) // len(starts) ** 3)):
            tries.append(offsets := _first_fit(np.argsort(-priority, kind="stable"), sizes, meets, leads))
            goal = (offsets + sizes).max() - 1 if leads else peak  # without overlaps, no plan is below the peak
            if not (is_too_high := offsets + sizes > goal).any():
                break
            priority = np.where(is_too_high, 1.5 * priority, priority)
    return min(tries, key=lambda offsets: (offsets + sizes).max()).tolist()


def _first_fit(order: Array, sizes: Array, meets: Array, leads: Mapping[tuple[int, int], int]) -> Array:
    offsets, size_of = np.full(len(sizes), -1), sizes.tolist()
    for index in order.tolist():
        others, start = np.flatnonzero(meets[index] & (offsets >= 0)), 0
        barred = [
            (offset - leads.get((index, other), size_of[index]), offset + leads.get((other, index), size_of[other]))
            for other, offset in zip(others.tolist(), offsets[others].tolist(), strict=True)
        ]
        for low, high in sorted(barred):
            if start <= low:
                break
            start = max(start, high)
        offsets[index] = start
    return offsets
