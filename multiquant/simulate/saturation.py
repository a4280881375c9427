"""Noticing clipped values and flat softmaxes in a run of the integer program.

Codes at the ends of a range may be clipped, or may belong there, as after a ReLU6. Only the float simulation can tell,
so it runs when many codes lie at the ends, or when a softmax has only small ones.
"""

import contextlib
from collections.abc import Callable, Collection, Iterator
from typing import Any

import numpy as np

from ..backend_api import Tensor
from ..integer.program import Value
from ..nn import range_watch
from ..quant.clipping import (
    FEWEST_CLIPPED,
    FEWEST_PEAK_STEPS,
    FEWEST_STEPS_INSIDE,
    MOST_CLIPPED_INSIDE,
    sampling_stride,
)

_CODES_COUNTED = 2**9
# A share that proved harmless is examined again once it has grown by this much.
_GROWTH = 0.1


class Saturation:
    """Remembers for one program, by value and shape, which shares of codes at the ends have proved harmless."""

    def __init__(self, softmaxes: Collection[str]) -> None:
        self._softmaxes = softmaxes
        self._harmless: dict[tuple[str, Any], float] = {}

    @contextlib.contextmanager
    def watched(self, simulate: Callable[[], object]) -> Iterator[Callable[[Value, Tensor], None] | None]:
        """A block for one run. It gives the function that takes each step's result, or None if nobody watches."""
        suspects: dict[tuple[str, Any], float] = {}

        def see(value: Value, centred: Tensor) -> None:
            if value.scale is None or value.qmax - value.qmin < FEWEST_STEPS_INSIDE:
                return
            key, share = (value.name, tuple(centred.shape[1:])), _share_at_ends(value, centred)
            is_flat = value.name in self._softmaxes and range_watch.some_samples(centred).max() <= FEWEST_PEAK_STEPS
            has_grown = share > max(MOST_CLIPPED_INSIDE, self._harmless.get(key, 0.0) + _GROWTH)
            if has_grown or (is_flat and key not in self._harmless):
                suspects[key] = share

        yield see if range_watch.looks_inside() else None
        if suspects:
            simulate()  # its quantizers report to the watch, which stops looking when it has found a fault
            if range_watch.looks_inside():
                self._harmless |= suspects


def _share_at_ends(value: Value, centred: Tensor) -> float:
    """Among the nonzero codes. A few show nothing, and count as none."""
    codes = range_watch.some_samples(centred)
    stride = sampling_stride(codes.size // _CODES_COUNTED, codes.size)
    codes = codes.flat[::stride]
    codes = codes[codes != 0] + value.zero_point
    count = np.count_nonzero((codes <= value.qmin) | (codes >= value.qmax))
    return count / codes.size if count * stride >= FEWEST_CLIPPED else 0.0
