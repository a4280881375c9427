"""The expected values, written out in plain NumPy and sharing no code with the library."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..backend_api import Array

F = np.float32


def awkward_values(size: int, step: float, seed: int = 0) -> Array:
    """Random values, every tie between multiples of `step` in their range, and the ties' neighbours."""
    ties = ((np.arange(-300, 300) + 0.5) * step).astype(F)
    parts, below, above = [ties, np.array([0, np.inf, -np.inf, np.nan, 1e30, -1e30], F)], ties, ties
    for _ in range(3):
        below, above = np.nextafter(below, F(-np.inf)), np.nextafter(above, F(np.inf))
        parts += [below, above]
    generator = np.random.default_rng(seed)
    filler = generator.normal(scale=100 * step, size=size - sum(map(len, parts))).astype(F)
    return generator.permutation(np.concatenate([*parts, filler]))


def uniform(shape: tuple[int, ...], draw: int) -> Array:
    def mix(h: Any) -> Any:
        for _ in range(2):
            h = ((h ^ h >> 16) * 0x45D9F3B) & 0xFFFFFFFF
        return h ^ h >> 16

    counters = (np.arange(int(np.prod(shape)), dtype=np.int64) + mix(draw & 0xFFFFFFFF)) & 0xFFFFFFFF
    return ((mix(counters) >> 8) * 2.0**-24).astype(F).reshape(shape)


@np.errstate(all="ignore")
def fake_quant(x: Array, scale: Any, zero_point: Any, qmin: float, qmax: float, u: Any = None) -> Any:
    """The values, dy/dx and dy/dscale. With uniform numbers `u`, it rounds at random."""
    scale, zero_point = np.asarray(scale, F), np.asarray(zero_point, F)
    v = x * (F(1) / scale)
    whole = np.rint(v) if u is None else np.floor(v) + (u < v - np.floor(v))
    q = whole + zero_point
    inside, codes = (q >= qmin) & (q <= qmax), np.clip(q, qmin, qmax)
    return (codes - zero_point) * scale, inside, np.nan_to_num(np.where(inside, whole - v, codes - zero_point))


@np.errstate(all="ignore")
def fake_quant_min_max(x: Array, low: Any, high: Any, bits: int, narrow: bool, multiply: bool) -> Any:
    """The values, and the masks of what lies below and above the range."""
    low, high, q0, q1 = np.asarray(low, F), np.asarray(high, F), F(narrow), F(2**bits - 1)
    s, inverse = (high - low) / (q1 - q0), (q1 - q0) / (high - low)
    z = np.floor(np.clip(q0 - low / s, q0, q1).astype(np.float64) + 0.5).astype(F)
    start, end = (q0 - z) * s, (q1 - z) * s
    shifted = np.clip(x, start, end) - start
    position = shifted * inverse if multiply else shifted / s
    return np.floor(position - np.floor(-start * inverse + F(0.5)) + F(0.5)) * s, x < start, x > end


def grid(low: Any, high: Any, qmin: int, qmax: int, pow2: bool = False) -> tuple[Array, Array]:
    low, high = np.asarray(low, F), np.asarray(high, F)
    scale = (high - low) / F(qmax - qmin) if qmin >= 0 else np.maximum(low / F(qmin), high / F(qmax))
    if pow2:
        mantissa, exponent = np.frexp(scale)
        scale = np.ldexp(F(1), exponent - (mantissa == 0.5)).astype(F)
    return scale, np.clip(qmin + np.rint(-low / scale), qmin, qmax) if qmin >= 0 else np.zeros_like(scale)


def extremes(x: Array, axis: Any = None, keepdims: bool = False) -> tuple[Array, Array]:
    finite = np.where(np.isfinite(x), x, F(0))
    return finite.min(axis, keepdims=keepdims, initial=0), finite.max(axis, keepdims=keepdims, initial=0)


def windows(x: Array, size: Sequence[int], stride: Sequence[int], dilation: Sequence[int] = (1, 1)) -> Array:
    """(batch, height, width, window height, window width, channels), by plain indexing."""
    rows, columns = (
        np.arange(0, length - (extent - 1) * gap, step)[:, None] + np.arange(extent) * gap
        for length, extent, step, gap in zip(x.shape[1:3], size, stride, dilation, strict=True)
    )
    return x[:, rows[:, None, :, None], columns[None, :, None, :]]


def padded(x: Array, rows: Any, columns: Any, value: float = 0.0) -> Array:
    return np.pad(x, ((0, 0), rows, columns, (0, 0)), constant_values=value)


def conv(
    x: Array, w: Array, stride: Sequence[int] = (1, 1), dilation: Sequence[int] = (1, 1), groups: int = 1
) -> Array:
    pairs = zip(np.split(windows(x, w.shape[:2], stride, dilation), groups, -1), np.split(w, groups, -1), strict=True)
    return np.concatenate([np.einsum("nhwijc,ijco->nhwo", part, kernel) for part, kernel in pairs], -1)


def normalised(x: Array, axis: Any) -> Array:
    return (x - x.mean(axis, keepdims=True)) / np.sqrt(x.var(axis, keepdims=True) + 1e-5)


def log_softmax(x: Array, axis: int = -1) -> Array:
    return x - np.log(np.exp(x).sum(axis, keepdims=True))


def slopes(function: Callable[..., Sequence[Array]], inputs: Sequence[Array], upstream: Sequence[Array]) -> list[Array]:
    """The gradients of sum(output * upstream), by central differences in float64."""
    values, step = [x.astype(np.float64) for x in inputs], 1e-6
    found = [np.zeros_like(x) for x in values]
    for x, slope in zip(values, found, strict=True):
        for index, sign in itertools.product(np.ndindex(x.shape), (1, -1)):
            before = x[index]
            x[index] += sign * step
            pairs = zip(function(*values), upstream, strict=True)
            slope[index] += sign * sum((output * weight).sum() for output, weight in pairs) / (2 * step)
            x[index] = before
    return found
