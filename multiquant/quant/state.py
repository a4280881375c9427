"""A quantizer's stored state, as NumPy arrays, and the range, scale and zero point that follow from it."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ..backend_api import Array, Flag, Function, Tensor, backend_of, both
from ..ops.shapes import count
from . import grids, ranges
from .scheme import Scheme

# The values of `seen` for observers that measure once. All-zero data gives no range, so they measure again.
UNSEEN, ONLY_ZEROS, SETTLED = 0.0, 0.5, 1.0


def initial_state(scheme: Scheme, shape: tuple[int, ...] | None, delay: int, stream: int = 0) -> dict[str, Array]:
    """A new quantizer's variables. `shape` is the shape of the scales, or None if it is not known in advance."""
    state = {}
    if scheme.range_update != "fixed" and shape is not None:
        high = np.full(shape, ranges.START, np.float32)
        state = state_for_range(scheme, -high, high, UNSEEN)
    if scheme.stochastic:
        state["draws"] = np.array(stream, np.int64)
    if delay > 0:
        state["calls"] = np.array(0, np.int64)
    return state


def state_for_range(scheme: Scheme, low: Array, high: Array, seen: float | Array) -> dict[str, Array]:
    if scheme.range_update == "learned":
        step, zero = grids.grid_of(scheme, low, high)
        state = {"step": step, "zero": zero, "seen": seen}
    elif scheme.range_update == "per_call":
        state = {"min": low, "max": high}
    else:
        state = {
            "min": low,
            "max": high,
            "seen": np.full(low.shape, seen) if scheme.range_update == "running" else seen,
        }
    return {name: np.asarray(value, np.float32) for name, value in state.items()}


def fixed_range(scheme: Scheme, like: Tensor) -> tuple[Tensor, Tensor]:
    b = backend_of(like)
    return b.asarray(min(scheme.rule_args[0], 0.0), like), b.asarray(max(scheme.rule_args[1], 0.0), like)


def learned_scale(scheme: Scheme, step: Tensor) -> Tensor:
    """The scale for a learned step size. It uses the magnitude, because an optimizer may push the step below 0."""
    return grids.usable_scale(scheme, backend_of(step).unary("abs", step))


def step_factor(scheme: Scheme, x: Tensor, step: Tensor) -> Tensor:
    """LSQ's gradient scale, 1 / sqrt(features * qmax), times the sign of `step`."""
    b = backend_of(x)
    shape = b.shape(x)
    features = b.cast(b.asarray(count(shape if scheme.for_weights or x.ndim < 2 else shape[1:]), x), "float32")
    damping = 1.0 / b.unary("sqrt", grids.larger(features, b.asarray(1.0, x)) * float(scheme.qmax))
    return b.where(step < 0.0, -damping, damping)


def stored_grid(scheme: Scheme, state: Mapping[str, Array]) -> tuple[Array, Array]:
    if scheme.range_update == "learned":
        return learned_scale(scheme, state["step"]), state["zero"]
    with np.errstate(over="ignore"):
        return grids.grid_of(scheme, *stored_range(scheme, state))


def stored_range(scheme: Scheme, state: Mapping[str, Array]) -> tuple[Array, Array]:
    if scheme.range_update == "fixed":
        return fixed_range(scheme, np.float32(0))
    if scheme.range_update != "learned":
        return state["min"], state["max"]
    scale, zero_point = stored_grid(scheme, state)
    return np.asarray((scheme.qmin - zero_point) * scale), np.asarray((scheme.qmax - zero_point) * scale)


def settle(
    scheme: Scheme, x: Tensor, stored: tuple[Tensor, Tensor, Tensor], may_start: Flag, start: Function | None = None
) -> Any:
    """For observers that measure once: returns `stored` if it is final, and otherwise the state measured on `x`.

    `stored` is (min, max, seen), or (step, zero point, seen) for a learned step size. If given, `start` is called
    instead of `measured`.
    """
    b, start = backend_of(x), measured if start is None else start
    first, second, seen = b.update_if(both(may_start, stored[2] < SETTLED), start, scheme, b.stop_gradient(x), stored)
    return b.stop_gradient(first), b.stop_gradient(second), b.stop_gradient(seen)


def measured(scheme: Scheme, x: Tensor, stored: tuple[Tensor, Tensor, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    return from_range(scheme, ranges.measure(scheme, x), stored)


def from_range(scheme: Scheme, measurement: ranges.Triple, stored: ranges.Triple) -> ranges.Triple:
    """The state that follows from a result of `ranges.measure`, or `stored` if no value was finite."""
    low, high, found = measurement
    b = backend_of(low)
    low, high = ranges.fill_dead(low, high)
    found = _anywhere(found)
    seen = b.where(_anywhere(high > low), b.asarray(SETTLED, low), b.asarray(ONLY_ZEROS, low))
    if scheme.range_update == "learned":
        low, high = grids.grid_of(scheme, low, high)
    return b.where(found, low, stored[0]), b.where(found, high, stored[1]), b.where(found, seen, stored[2])


def _anywhere(mask: Tensor) -> Tensor:
    b = backend_of(mask)
    return mask if mask.ndim == 0 else b.reduce("sum", b.cast(mask, "float32"), tuple(range(mask.ndim)), False) > 0.0
