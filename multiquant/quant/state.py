"""What a quantizer stores, as NumPy arrays, and what that says about its grid."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ..backend_api.contract import Array, Flag, Function, Tensor
from ..backend_api.dispatch import backend_of, both
from ..ops.shapes import count
from . import grids, ranges
from .scheme import Scheme

# The values of `seen` for the rules that measure once. All-zero data says nothing, so they wait for more.
UNSEEN, ONLY_ZEROS, SETTLED = 0.0, 0.5, 1.0


def initial_state(scheme: Scheme, shape: tuple[int, ...] | None, delay: int, stream: int = 0) -> dict[str, Array]:
    """`shape` is that of the scales, or None if it is not known in advance."""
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
    """An optimizer may push a step through 0, so its magnitude is what counts."""
    return grids.usable_scale(scheme, backend_of(step).unary("abs", step))


def step_factor(scheme: Scheme, x: Tensor, step: Tensor) -> Tensor:
    """From the scale's gradient to the step's: LSQ's damping, with the step's sign."""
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
    """For the rules that measure once: `stored`, or what `x` gives if they have not settled yet.

    `stored` is (min, max, seen), or (step, zero point, seen) for a learned step. `start` stands in for `measured`.
    """
    b, start = backend_of(x), measured if start is None else start
    first, second, seen = b.update_if(both(may_start, stored[2] < SETTLED), start, scheme, b.stop_gradient(x), stored)
    return b.stop_gradient(first), b.stop_gradient(second), b.stop_gradient(seen)


def measured(scheme: Scheme, x: Tensor, stored: tuple[Tensor, Tensor, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    b = backend_of(x)
    low, high, found = ranges.measure(scheme, x)
    low, high = ranges.fill_dead(low, high)
    found = _anywhere(found)
    seen = b.where(_anywhere(high > low), b.asarray(SETTLED, x), b.asarray(ONLY_ZEROS, x))
    if scheme.range_update == "learned":
        low, high = grids.grid_of(scheme, low, high)
    return b.where(found, low, stored[0]), b.where(found, high, stored[1]), b.where(found, seen, stored[2])


def _anywhere(mask: Tensor) -> Tensor:
    b = backend_of(mask)
    return mask if mask.ndim == 0 else b.reduce("sum", b.cast(mask, "float32"), tuple(range(mask.ndim)), False) > 0.0
