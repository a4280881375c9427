"""A quantizer's arithmetic on ranges and scales, in one call where a framework would make dozens.

`rule` is (whether there is a zero point, whether scales are powers of two, qmin, qmax, the greatest scale). `grid`
is an output, whose rows are the scales, the zero points and the factors for the scales' gradients. `extremes` holds
the minimum, the maximum and whether any value was finite, for each task and channel.
"""

import math
from typing import Any

import numpy as np

from .compiling import inlined, kernel

LAST, EMA, MINMAX = range(3)
_ZERO, _ONE, _FLOOR = np.float32(0), np.float32(1), np.float32(2.0**-60)


@inlined
def _larger(a: Any, b: Any) -> Any:
    return a if a > b else b


@inlined
def _usable(rule: Any, scale: Any) -> Any:
    _, is_pow2, _, _, greatest = rule
    scale = min(_larger(scale, _FLOOR), greatest)
    fraction, exponent = math.frexp(scale)
    return np.float32(math.ldexp(1.0, exponent)) if is_pow2 and fraction != 0.5 else scale


@inlined
def _grid_of(rule: Any, low: Any, high: Any) -> Any:
    has_zero_point, _, qmin, qmax, _ = rule
    if has_zero_point:
        scale = _usable(rule, (high - low) / (qmax - qmin))
        return scale, min(np.rint(-low / scale) + qmin, qmax)
    return _usable(rule, _larger(low / qmin, high / qmax) if qmin < -qmax else _larger(-low, high) / qmax), _ZERO


@inlined
def _joined(extremes: Any, channel: int) -> Any:
    low, high, found = _ZERO, _ZERO, False
    for task in range(len(extremes)):
        low, high = min(low, extremes[task, 0, channel]), max(high, extremes[task, 1, channel])
        found |= extremes[task, 2, channel] > 0
    return low, high, found


@kernel
def running_grid(rule: Any, kind: int, rate: Any, extremes: Any, low: Any, high: Any, seen: Any, grid: Any) -> None:
    """Update a running range in place as `ranges.advance` does, and compute its grid as `grids.grid_of` does."""
    new_low, new_high, found = _joined(extremes, 0)
    new_seen = seen[0] + (_ONE - seen[0]) * rate if kind == EMA else _ONE
    if seen[0] != 0 and kind == EMA:
        share = rate / new_seen
        new_low, new_high = low[0] + (new_low - low[0]) * share, high[0] + (new_high - high[0]) * share
    elif seen[0] != 0 and kind == MINMAX:
        new_low, new_high = -_larger(-low[0], -new_low), _larger(high[0], new_high)
    if found:
        low[0], high[0], seen[0] = new_low, new_high, new_seen
    grid[0, 0, 0], grid[1, 0, 0] = _grid_of(rule, low[0], high[0])


@kernel
def present_grid(rule: Any, extremes: Any, low: Any, high: Any, grid: Any) -> None:
    for i in range(low.size):
        new_low, new_high, found = _joined(extremes, i)
        if found:
            low[i], high[i] = new_low, new_high
        grid[0, 0, i], grid[1, 0, i] = _grid_of(rule, new_low, new_high)


@kernel
def learned_grid(rule: Any, features: int, step: Any, zero: Any, grid: Any) -> None:
    """The grid of a learned step. Its third row turns the scale's gradient into the step's, with LSQ's damping."""
    damping = _ONE / np.sqrt(np.float32(max(features, 1)) * rule[3])
    for i in range(step.size):
        grid[0, 0, i], grid[1, 0, i] = _usable(rule, abs(step[i])), zero[i]
        grid[2, 0, i] = -damping if step[i] < 0 else damping


@kernel
def fold(weight: Any, beta: Any, mean: Any, variance: Any, eps: Any, bias: Any, outer: Any) -> bool:
    """Fold a BatchNorm into `bias`, and fill `outer` with the magnitudes of its factors.

    Returns whether any factor is so near 0 that its channel is switched off.
    """
    dead = False
    for i in range(bias.size):
        factor = weight[i] / np.sqrt(variance[i] + eps)
        bias[i], outer[i] = beta[i] + (bias[i] - mean[i]) * factor, abs(factor)
        dead |= not outer[i] >= _FLOOR
    return dead


@kernel
def round_bias(rule: Any, input_scale: Any, limit: Any, outer: Any, bias: Any, grid: Any) -> None:
    """Widen the scales until the bias's codes are within `limit`, and round the bias in place."""
    if input_scale <= _FLOOR:  # see `folding.unless_dead`
        return
    scale, by_channel = grid[0, 0], grid.shape[2] == bias.size
    for i in range(bias.size):
        at, least = i * by_channel, _usable(rule, abs(bias[i]) / (input_scale * limit) / outer[i])
        if scale[at] < least:
            scale[at], grid[2, 0, at] = least, 0
    for i in range(bias.size):
        step = min(_larger(input_scale * (scale[i * by_channel] * outer[i]), _FLOOR * _FLOOR), np.float32(2.0**120))
        code, top = np.rint(bias[i] * (_ONE / step)), limit + limit
        bias[i] = (-top if code < -top else top if code > top else code) * step


@kernel
def batch_statistics(
    moments: Any, origins: Any, samples: int, state: Any, eps: float, momentum: Any, bounds: Any,
    norm: Any, deviations: Any, extremes: Any,
) -> None:  # fmt: skip
    """From the sums of `loops.moments`, update the running statistics and fill the last three arguments.

    BatchNorm is monotonic in each channel, so the extremes of its output follow from those of its input.
    """
    weight, bias, running_mean, running_variance = state
    blocks, inner = origins.shape
    parts = len(moments) // blocks
    for channel in range(weight.size):
        block, i = divmod(channel, inner)
        total, squares, low, high = 0.0, 0.0, np.inf, -np.inf
        for task in range(block * parts, (block + 1) * parts):
            total, squares = total + moments[task, 0, i], squares + moments[task, 1, i]
            low, high = min(low, moments[task, 2, i]), max(high, moments[task, 3, i])
        variance = abs(squares / samples - (total / samples) ** 2)
        deviations[channel] = np.sqrt(variance + eps)
        mean, factor = (
            np.float32(origins[block, i] + total / samples),
            np.float32(weight[channel] / deviations[channel]),
        )
        norm[0, block, i], norm[1, block, i], norm[2, block, i] = mean, factor, bias[channel]
        unbiased = np.float32(variance * samples / (samples - 1))
        moved = running_variance[channel] + (unbiased - running_variance[channel]) * momentum
        if np.isfinite(moved):
            running_variance[channel] = moved
            running_mean[channel] += (mean - running_mean[channel]) * momentum
        for end in (low, high):
            value = (np.float32(end) - mean) * factor + bias[channel]
            value = bounds[0] if value < bounds[0] else bounds[1] if value > bounds[1] else value
            if np.isfinite(value):
                extremes[0, 0, 0], extremes[0, 1, 0] = min(extremes[0, 0, 0], value), max(extremes[0, 1, 0], value)
                extremes[0, 2, 0] = 1


@kernel
def norm_gradients(sums: Any, norm: Any, deviations: Any, samples: int, terms: Any, weight: Any, bias: Any) -> float:
    """From the sums of `loops.normalized_gradient`, fill the last three arguments and return the scale's gradient."""
    _, blocks, inner = norm.shape
    parts, slope = len(sums) // blocks, 0.0
    for channel in range(weight.size):
        block, i = divmod(channel, inner)
        total, product, factor = 0.0, 0.0, norm[1, block, i]
        for task in range(block * parts, (block + 1) * parts):
            total, product, slope = total + sums[task, 0, i], product + sums[task, 1, i], slope + sums[task, 2, i]
        weight[channel], bias[channel] = product / deviations[channel], total
        terms[0, block, i] = factor
        terms[1, block, i] = -factor * product / (samples * deviations[channel] ** 2)
        terms[2, block, i] = -factor * total / samples
    return slope
