"""Synchronizing activation ranges in data-parallel training, as if all replicas' batches were one batch.

This has to happen inside `forward`, because a quantizer's input depends on the ranges of earlier quantizers. Weights
are the same on all replicas, so only activation ranges are synchronized.
"""

import contextlib
import math
import os
from collections.abc import Iterator
from typing import Any

from .. import workers
from ..backend_api import Flag, Tensor, backend_of, may_be_true, select
from ..ops.shapes import count
from ..quant import ranges, state
from ..quant.scheme import Scheme

Triple = tuple[Tensor, Tensor, Tensor]

ENGINE = workers.engine()
ENABLED = os.environ.get("MULTIQUANT_POOL_RANGES") != "0"
# An observer that measures once gathers all replicas' values, if there are at most this many in total.
_MOST_VALUES = 2**24

# During a step of `fit`, the number of workers that share ranges. If 0, the framework's replica count is used.
_replicas = 0


@contextlib.contextmanager
def synced_among(number: int) -> Iterator[None]:
    global _replicas
    before, _replicas = _replicas, number
    try:
        yield
    finally:
        _replicas = before


def is_synced(scheme: Scheme, live: Flag) -> bool:
    if scheme.for_weights or not ENABLED or not may_be_true(live):
        return False
    return (_replicas if _replicas > 0 else ENGINE.replicas()) > 1


def batch_range(scheme: Scheme, x: Tensor, live: Flag) -> Triple:
    """`ranges.measure`, combined over all replicas if `live` is true."""
    low, high, found = ranges.measure(scheme, x)
    if not is_synced(scheme, live):
        return low, high, found
    b = backend_of(x)
    weight = b.cast(found, "float32")
    if not scheme.is_affine:
        weight = weight * b.cast(b.asarray(count(b.shape(x)), x), "float32")
    rows = _gathered((low, high, weight), live)
    weight = _over_replicas("sum", rows[2])
    if scheme.is_affine:
        lowest, highest = _over_replicas("min", rows[0]), _over_replicas("max", rows[1])
    else:  # the range is a mean
        shares = b.divide(rows[2], b.where(weight > 0.0, weight, b.asarray(1.0, x)))
        highest = _over_replicas("sum", b.optimization_barrier(rows[1] * shares))
        lowest = -highest
    return select(live, lowest, low), select(live, highest, high), select(live, weight > 0.0, found)


def settled_range(scheme: Scheme, x: Tensor, stored: Triple, may_start: Flag) -> Any:
    """`state.settle`, over all replicas."""
    if not is_synced(scheme, may_start):
        return state.settle(scheme, x, stored, may_start)
    if ENGINE.can_run_eagerly():
        return state.settle(scheme, x, stored, may_start, _measured_eagerly)
    return _widest_of_all(scheme, state.settle(scheme, x, stored, may_start), may_start)


def _measured_eagerly(scheme: Scheme, x: Tensor, stored: Triple) -> Any:
    return ENGINE.run_eagerly(_measured_on_all, scheme, x, stored)


def _measured_on_all(scheme: Scheme, x: Tensor, stored: Triple) -> Any:
    b = backend_of(x)
    channels = b.shape(x)[-1] if scheme.granularity == "channel" else 1
    own = count(b.shape(x)) // channels
    sizes = [int(size) for size in b.to_numpy(ENGINE.gather(b.asarray(float(own), x), True))]
    if not 0 < max(sizes) * len(sizes) * channels <= _MOST_VALUES:
        return _widest_of_all(scheme, state.measured(scheme, x, stored), True)
    padded = b.pad(b.reshape(x, (own, channels)), ((0, max(sizes) - own), (0, 0)), 0.0)
    rows = ENGINE.gather(padded, True)
    return state.measured(scheme, b.concat([rows[i, :size] for i, size in enumerate(sizes) if size], 0), stored)


def _widest_of_all(scheme: Scheme, own: Triple, live: Flag) -> Triple:
    b = backend_of(own[0])
    merged = widest(scheme.range_update == "learned", _gathered((own[0], own[1], own[2] + b.zeros_like(own[0])), live))
    seen = b.reduce("max", b.reshape(merged[2], (-1,)), (0,), False)
    return select(live, merged[0], own[0]), select(live, merged[1], own[1]), select(live, seen, own[2])


def widest(learned: bool, rows: Triple) -> Triple:
    """Merge per-replica rows of (min, max, seen), or of (step, zero point, seen), into the widest state."""
    first, second, seen = rows
    b = backend_of(first)
    most_seen, infinity = _over_replicas("max", seen), b.asarray(math.inf, first)
    counts = (seen > state.UNSEEN) | (seen == most_seen)  # any measured range wins over an initial one
    if learned:
        first = b.where(counts, first, -infinity)
        kept = _over_replicas("max", first)
        counts = first == kept
    else:
        kept = _over_replicas("min", b.where(counts, first, infinity))
    return kept, _over_replicas("max", b.where(counts, second, -infinity)), most_seen


def _gathered(values: Triple, live: Flag) -> Triple:
    b = backend_of(values[0])
    shape = b.shape(values[0])
    stacked = b.concat([b.reshape(value, (1,) + shape) for value in values], 0)
    rows = b.stop_gradient(ENGINE.gather(b.stop_gradient(stacked), live))
    return rows[:, 0], rows[:, 1], rows[:, 2]


def _over_replicas(name: str, rows: Tensor) -> Tensor:
    return backend_of(rows).reduce(name, rows, (0,), False)
