"""The table of observers (range rules): how each measures one tensor, and combines that with earlier tensors."""

import dataclasses
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from ..backend_api import Array, Tensor, backend_of
from . import statistics
from .formats import FORMATS
from .grids import larger
from .least_error import least_error_of_histogram, least_error_range
from .scheme import RangeUpdate, Scheme

START = 6.0
_LARGEST_BOUND = 1e38
Triple: TypeAlias = tuple[Tensor, Tensor, Tensor]


@dataclasses.dataclass(frozen=True)
class RangeRule:
    """An observer: one method of finding a quantizer's range.

    Attributes:
        usage: The rule's syntax in a spec, for error messages.
        update: When an activation range changes. A weight range is measured at each call, unless fixed or learned.
        default_args: The arguments to use if a spec gives none.
        arg_counts: How many arguments a spec may give.
        accepts: Validates the arguments. `limits` is the error text if they fail.
        measure: Returns (min, max) from `statistics.as_blocks` of a tensor. If None, `Format.measure` is used.
        blend: For a running rule: returns the next (min, max, seen) from the current state and a batch's range.
        from_histogram: For a rule that measures once: returns the range for `calibrate`, from values and counts.
        is_fusable: Whether the fused training kernels implement the rule too.
    """

    usage: str
    update: RangeUpdate
    _: dataclasses.KW_ONLY
    default_args: tuple[float, ...] = ()
    arg_counts: tuple[int, ...] = (0,)
    accepts: Callable[..., bool] = lambda: True
    limits: str = ""
    measure: Callable[[Scheme, Tensor], tuple[Tensor, Tensor]] | None = None
    blend: Callable[[Scheme, Triple, Tensor, Tensor], Triple] | None = None
    from_histogram: Callable[[Scheme, Array, Array], tuple[float, float]] | None = None
    is_fusable: bool = False


def _latest(scheme: Scheme, state: Triple, low: Tensor, high: Tensor) -> Triple:
    return low, high, backend_of(low).zeros_like(state[2]) + 1.0


def _widest(scheme: Scheme, state: Triple, low: Tensor, high: Tensor) -> Triple:
    return _latest(scheme, state, -larger(-state[0], -low), larger(state[1], high))


def _moving_average(scheme: Scheme, state: Triple, new_low: Tensor, new_high: Tensor) -> Triple:
    """`seen` is 1 - decay^t, and dividing by it debiases the average."""
    low, high, seen = state
    b = backend_of(low)
    rate = b.asarray(1.0 - scheme.rule_args[0], seen)
    seen = seen + b.optimization_barrier((1.0 - seen) * rate)
    share = b.divide(rate, seen)
    low = low + b.optimization_barrier((new_low - low) * share)
    return low, high + b.optimization_barrier((new_high - high) * share), seen


def _percentiles(scheme: Scheme, blocks: Tensor) -> tuple[Tensor, Tensor]:
    return statistics.percentile_range(blocks, scheme.rule_args[0])


def _percentiles_of_histogram(scheme: Scheme, values: Array, counts: Array) -> tuple[float, float]:
    order, share = np.argsort(values), scheme.rule_args[0] / 100
    last = np.cumsum(counts[order]) - 1
    ranks = np.stack([last - counts[order] + 1, last], 1).ravel()
    low, high = np.interp([(1 - share) * last[-1], share * last[-1]], ranks, np.repeat(values[order], 2))
    return min(low, 0.0), max(high, 0.0)


RULES = {
    "last": RangeRule("last", "running", blend=_latest, is_fusable=True),
    "ema": RangeRule(
        "ema or ema(0.99)",
        "running",
        default_args=(0.999,),
        arg_counts=(0, 1),
        accepts=lambda decay: 0 <= decay < 1,
        limits="the decay must be at least 0 and below 1.",
        blend=_moving_average,
        is_fusable=True,
    ),
    "minmax": RangeRule("minmax", "running", blend=_widest, is_fusable=True),
    "percentile": RangeRule(
        "percentile or percentile(99.9)",
        "once",
        default_args=(99.99,),
        arg_counts=(0, 1),
        accepts=lambda percent: 50 < percent <= 100,
        limits="the percentile must be above 50 and at most 100.",
        measure=_percentiles,
        from_histogram=_percentiles_of_histogram,
    ),
    "mse": RangeRule("mse", "once", measure=least_error_range, from_histogram=least_error_of_histogram),
    "learned": RangeRule(
        "learned", "learned", measure=least_error_range, from_histogram=least_error_of_histogram, is_fusable=True
    ),
    "fixed": RangeRule(
        "fixed(-6,6)",
        "fixed",
        arg_counts=(2,),
        accepts=lambda low, high: -_LARGEST_BOUND <= low < high <= _LARGEST_BOUND,
        limits="the bounds must be finite, with the lower one first.",
    ),
    "dynamic": RangeRule("dynamic", "per_call"),
}


def measure(scheme: Scheme, x: Tensor) -> Triple:
    """Measure a float32 tensor. Returns (min, max, whether any value was finite), each in the shape of the scales."""
    blocks = statistics.as_blocks(backend_of(x).stop_gradient(x), scheme.granularity, scheme.group_size)
    low, high, found = FORMATS[scheme.format].measure(blocks)
    size, by_rule = backend_of(x).shape(blocks)[1], RULES[scheme.rule].measure
    if by_rule is not None and (not isinstance(size, int) or size > 0):
        low, high = by_rule(scheme, blocks)
    return (
        statistics.per_scale(low, x, scheme.granularity),
        statistics.per_scale(high, x, scheme.granularity),
        statistics.per_scale(found, x, scheme.granularity),
    )


def advance(scheme: Scheme, state: Triple, batch: Triple) -> Triple:
    """One step of a running rule. `state` is (min, max, seen), where `seen` is 0 before any data."""
    low, high, seen = state
    new_low, new_high, found = batch
    b, blend = backend_of(low), RULES[scheme.rule].blend
    assert blend is not None
    blended, first = blend(scheme, state, new_low, new_high), seen == 0.0
    new_low, new_high = b.where(first, new_low, blended[0]), b.where(first, new_high, blended[1])
    return b.where(found, new_low, low), b.where(found, new_high, high), b.where(found, blended[2], seen)


def fill_dead(low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
    """Give all-zero channels the widest range of the others, for rules that will not measure again."""
    if low.ndim == 0:
        return low, high
    b = backend_of(low)
    axes, dead = tuple(range(low.ndim)), low == high
    return b.where(dead, b.reduce("min", low, axes, True), low), b.where(dead, b.reduce("max", high, axes, True), high)
