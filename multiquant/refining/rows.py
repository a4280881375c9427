"""A layer as a matrix product: samples of the rows that its weight is multiplied with."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..backend_api import Array, Exact, Shape, Tensor, Window, selection
from ..ops.layers import explicit_padding

# Rows for each input of a layer, within these bounds. More hardly improve the codes.
_ROWS_PER_INPUT, _FEWEST_ROWS, _MOST_ROWS, _MOST_VALUES = 5, 2**13, 2**14, 2**27


@dataclasses.dataclass(frozen=True)
class Rows:
    """The arrays are (groups, rows, features).

    Attributes:
        inputs: The layer's inputs in the quantized model.
        missing: The layer's outputs in the float model, minus those of the float weight on `inputs`.
        taps: The size of a convolution's kernel. Each row has all the channels of one tap, and then those of the next.
    """

    inputs: Array
    missing: Array
    taps: int = 1

    def __len__(self) -> int:
        return self.inputs.shape[1]

    def finite(self) -> "Rows":
        """Without the rows that have NaN or infinity."""
        is_finite = np.isfinite(self.inputs.sum((0, 2)) + self.missing.sum((0, 2)))
        return self if is_finite.all() else Rows(self.inputs[:, is_finite], self.missing[:, is_finite])


def joined(parts: Sequence[Rows], taps: int) -> Rows | None:
    if not any(map(len, parts)):
        return None
    inputs, missing = np.concatenate([x.inputs for x in parts], 1), [x.missing for x in parts]
    if not any(x.any() for x in missing):
        return Rows(inputs, no_errors((*inputs.shape[:2], missing[0].shape[2])), taps)
    return Rows(inputs, np.concatenate(missing, 1), taps)


def no_errors(shape: Shape) -> Array:
    """Zeros that take no memory."""
    return np.broadcast_to(np.float32(0), shape)


def by_group(weight: Array, groups: int) -> Array:
    """A weight with outputs last, as (groups, inputs, outputs)."""
    return weight.reshape(-1, groups, weight.shape[-1] // groups).transpose(1, 0, 2)


def ungrouped(weight: Array, shape: Shape) -> Array:
    return weight.transpose(1, 0, 2).reshape(shape)


def rows_wanted(shape: Shape, groups: int) -> int:
    inputs = math.prod(shape[:-1])
    wanted = min(max(_ROWS_PER_INPUT * inputs, _FEWEST_ROWS), _MOST_ROWS)
    return max(min(wanted, _MOST_VALUES // (inputs * groups + shape[-1])), 1)


def on_host(x: Tensor) -> Array:
    """A float tensor's values, if possible without a copy. They must not be changed."""
    exact: Exact = selection.part("exact")
    return exact.view(x).astype(np.float32, copy=False)


def patches(x: Array, window: Window | None, count: int, seed: Any) -> Array:
    """Up to `count` rows, as (groups, rows, inputs). `x` has channels last. A seed picks the same places each time."""
    if window is None:
        x = np.atleast_2d(x)
        return x[_places(x.shape[:-1], count, seed)][None]
    x = x[None] if x.ndim < len(window.size) + 2 else x
    sources = _sources(x.shape[1:-1], window)
    sample, *places = _places((len(x), *map(len, sources)), count, seed)
    axes, indices, is_inside = len(sources), [], np.ones((), bool)
    for axis, (source, place) in enumerate(zip(sources, places, strict=True)):
        index = np.expand_dims(source[place], tuple(other + 1 for other in range(axes) if other != axis))
        indices.append(index)
        is_inside = is_inside & (index >= 0)
    found = x[(sample.reshape(-1, *[1] * axes), *indices)]
    found[~is_inside] = 0
    found = found.reshape(len(sample), math.prod(window.size), window.groups, x.shape[-1] // window.groups)
    return found.transpose(2, 0, 1, 3).reshape(window.groups, len(sample), found.shape[1] * found.shape[3])


def _places(shape: Shape, count: int, seed: Any) -> tuple[Array, ...]:
    total = math.prod(shape)
    chosen = np.arange(total) if total <= count else np.sort(np.random.default_rng(seed).choice(total, count, False))
    return np.unravel_index(chosen, shape) if total else (chosen,) * len(shape)


def _sources(sizes: Shape, window: Window) -> list[Array]:
    """For each axis, the input index of each (output position, tap), or -1 where the tap reads padding."""
    spans = tuple((size - 1) * gap + 1 for size, gap in zip(window.size, window.dilation, strict=True))
    padding = explicit_padding("valid" if window.is_transposed else window.padding, sizes, spans, window.stride)
    found = []
    for size, span, gap, stride, (before, after) in zip(
        sizes, spans, window.dilation, window.stride, padding, strict=True
    ):
        taps = np.arange(0, span, gap)
        if window.is_transposed:
            index, rest = np.divmod(np.arange((size - 1) * stride + span)[:, None] - taps, stride)
            index[rest != 0] = -1
        else:
            index = np.arange(-before, size + after - span + 1, stride)[:, None] + taps
        found.append(np.where((index >= 0) & (index < size), index, -1))
    return found
