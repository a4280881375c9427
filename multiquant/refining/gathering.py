"""Gathering a layer's rows from all batches, and giving its quantizer the rounding that was chosen on them."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..backend_api import Array, Shape, Window, to_numpy
from ..ir.weights import SeenWeight
from ..nn import state
from ..nn.quantizer import Quantizer
from ..quant.refinement import NAMES
from .layer_problem import choose
from .rounding import Weight
from .rows import Rows, by_group, joined, no_errors, patches, rows_wanted
from .samples import Split

# Takes a layer's inputs, the number of rows and a seed. Gives `rows.patches`.
Sampler = Callable[[Any, int, Any], Array]
# The rows of later calls are kept from a first pass until their weight's turn. All weights share this many values.
_MOST_KEPT_VALUES = 2**28


class Gathered:
    """The rows of one weight, which is used in `calls` places. `sharing` counts the weights with several calls."""

    def __init__(
        self, split: Split, shape: Shape, groups: int, window: Window | None, calls: int, sharing: int
    ) -> None:
        self._taps = math.prod(window.size) if window else 1
        self._shares, self._first_held_out = split.shares(), len(split.fitted)
        self._each = rows_wanted(shape, groups) / calls
        if calls > 1:
            width = math.prod(shape[:-1]) * groups + shape[-1]
            self._each = min(self._each, _MOST_KEPT_VALUES / (sharing * calls * width))
        self._parts: tuple[list[Rows], list[Rows]] = [], []

    def add(
        self, batch: int, sample: Sampler, exact: Any, rounded: Any, weight: Array, owed: Array | None = None
    ) -> None:
        """Add one call on the batch of this number. `exact` and `rounded` are the inputs in the two models.

        `owed` is an error from elsewhere that the layer's outputs should make up for, and has their shape.
        """
        parts = self._parts[batch >= self._first_held_out]
        count, seed = math.ceil(self._each * self._shares[batch]), (batch, len(parts))
        inputs = sample(rounded, count, seed)
        if rounded is exact:
            missing = no_errors((*inputs.shape[:2], weight.shape[-1] // len(inputs)))
        else:
            errors = sample(exact, count, seed)
            missing = np.subtract(errors, inputs, out=errors) @ by_group(weight, len(inputs))
        if owed is not None:
            missing = missing + by_group(patches(owed, None, count, seed)[0], len(inputs))
        parts.append(Rows(inputs, missing).finite())

    def take(self) -> tuple[Rows | None, Rows | None]:
        """The fitted and the held-out rows."""
        parts, self._parts = self._parts, ([], [])
        return joined(parts[0], self._taps), joined(parts[1], self._taps)


def weight_of(quantizer: Quantizer, seen: SeenWeight, has_bias: bool) -> Weight:
    stored = {name: to_numpy(getattr(quantizer, name)) for name in quantizer._stored}
    return Weight(seen.values, quantizer._scheme, stored, seen.inner, seen.outer, has_bias)


def settle(quantizer: Quantizer, weight: Weight, rows: Sequence[Rows | None], like: Any) -> None:
    """Choose a rounding and store it in the quantizer. `like` is a variable on the model's device."""
    if not np.isfinite(weight.values).all():
        return  # the check at the end reports it
    found = choose(weight, *rows)
    quantizer._set_refinement(found, like)
    for name in found.keys() - NAMES:
        state.write(getattr(quantizer, name), found[name])
