"""Range rules: what one tensor says about the range, and how that joins what earlier ones said."""

from ..backend_api.contract import Tensor
from ..backend_api.dispatch import backend_of
from . import statistics
from .grids import larger
from .least_error import least_error_range
from .low_bit import ternary_threshold
from .scheme import Scheme

START = 6.0


def measure(scheme: Scheme, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The range of one float32 tensor, and whether it had finite values, for each scale."""
    blocks = statistics.as_blocks(backend_of(x).stop_gradient(x), scheme.granularity, scheme.group_size)
    if scheme.is_affine:
        low, high, found = statistics.finite_range(blocks)
    else:
        high, found = statistics.mean_magnitude(blocks)
        if scheme.format == "ternary":
            high, _ = statistics.mean_magnitude(blocks, ternary_threshold(blocks))
        low = -high
    size = backend_of(x).shape(blocks)[1]
    if not isinstance(size, int) or size > 0:
        if scheme.rule == "percentile":
            low, high = statistics.percentile_range(blocks, scheme.rule_args[0])
        elif scheme.rule in ("mse", "learned"):
            low, high = least_error_range(scheme, blocks)
    return (
        statistics.per_scale(low, x, scheme.granularity),
        statistics.per_scale(high, x, scheme.granularity),
        statistics.per_scale(found, x, scheme.granularity),
    )


def fill_dead(low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
    """Give all-zero channels the widest range of the others, for rules that will not measure again."""
    if low.ndim == 0:
        return low, high
    b = backend_of(low)
    axes, dead = tuple(range(low.ndim)), low == high
    return b.where(dead, b.reduce("min", low, axes, True), low), b.where(dead, b.reduce("max", high, axes, True), high)


def advance(
    scheme: Scheme, state: tuple[Tensor, Tensor, Tensor], batch: tuple[Tensor, Tensor, Tensor]
) -> tuple[Tensor, Tensor, Tensor]:
    """One step of a running rule. `state` is (min, max, seen), and `batch` is what `measure` gave.

    `seen` is 0 before any data. For `ema` it is then 1 - decay^t: dividing by it debiases the average.
    """
    low, high, seen = state
    new_low, new_high, found = batch
    b = backend_of(low)
    new_seen, first = b.zeros_like(seen) + 1.0, seen == 0.0
    if scheme.rule == "ema":
        rate = b.asarray(1.0 - scheme.rule_args[0], seen)
        new_seen = seen + b.optimization_barrier((1.0 - seen) * rate)
        share = b.divide(rate, new_seen)
        new_low = b.where(first, new_low, low + b.optimization_barrier((new_low - low) * share))
        new_high = b.where(first, new_high, high + b.optimization_barrier((new_high - high) * share))
    elif scheme.rule == "minmax":
        new_low = b.where(first, new_low, -larger(-low, -new_low))
        new_high = b.where(first, new_high, larger(high, new_high))
    return b.where(found, new_low, low), b.where(found, new_high, high), b.where(found, new_seen, seen)
