"""The ranges of weights outside training. A search, such as `mse`, runs only once for the same values.

Results are remembered by a fingerprint of the values, so they cannot be stale, and calibration, eval mode and
conversion all share them.
"""

import threading
from collections import OrderedDict
from typing import Any

import numpy as np

from .._base.fingerprints import fingerprint
from ..backend_api import Array, Tensor, backend_of, framework_of, selection
from . import ranges, state
from .ranges import Triple
from .scheme import Scheme

_MOST_BYTES, _BYTES_PER_ENTRY = 2**27, 2**10


class _Results:
    """The results of the latest searches, up to `_MOST_BYTES`."""

    def __init__(self) -> None:
        self._entries: OrderedDict[Any, Triple] = OrderedDict()
        self._bytes, self._lock = 0, threading.Lock()

    def get(self, key: Any) -> Triple | None:
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
            return self._entries.get(key)

    def add(self, key: Any, result: Triple) -> None:
        with self._lock:
            if self._entries.setdefault(key, result) is result:
                self._bytes += _size(result)
            while self._bytes > _MOST_BYTES:
                self._bytes -= _size(self._entries.popitem(last=False)[1])


def _size(result: Triple) -> int:
    return _BYTES_PER_ENTRY + sum(part.nbytes for part in result)


_results = _Results()


def searches(scheme: Scheme) -> bool:
    """Whether the scheme is for weights, and its range rule costs much more than a minimum and a maximum."""
    return scheme.for_weights and ranges.RULES[scheme.rule].measure is not None


def measure(scheme: Scheme, x: Tensor) -> Triple:
    """`ranges.measure` of an array, or of a tensor whose values are on the host."""
    if not searches(scheme):
        return ranges.measure(scheme, x)
    # NumPy always does the search. A framework's sums round differently, and could break a tie the other way.
    values: Array = selection.part("exact", framework_of(x) or "numpy").view(x)
    key = scheme, fingerprint([values])
    if (found := _results.get(key)) is None:
        with np.errstate(all="ignore"):
            found = ranges.measure(scheme, values)
        _results.add(key, found)
    low, high, is_finite = (backend_of(x).asarray(np.array(part), x) for part in found)
    return low, high, is_finite


def settled(scheme: Scheme, x: Tensor, stored: Triple) -> Any:
    """`state.settle` for weights with a learned step size, which needs a search until the step is initialized."""
    return state.settle(scheme, x, stored, True, lambda *_: state.from_range(scheme, measure(scheme, x), stored))
