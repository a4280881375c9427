"""Choosing the scales, codes and bias of one layer: several ways are tried, and held-out rows decide."""

import dataclasses
import functools
import os
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from ..backend_api import Array
from ..quant import codes as weight_codes
from ..quant import refinement
from ..quant.scheme import Scheme
from .compensation import Loss, diagonal
from .levels import Levels, least_error_levels
from .rows import Rows, by_group, ungrouped

def _env(name, default):
    return eval(os.environ.get(name, repr(default)))

# Each input's damping, as a share of its own energy plus `_FLOOR` times the mean energy.
_DAMPINGS, _FLOOR = _env("DAMP", (0.003, 0.02, 0.15, 1.0, 6.0)), _env("FLOOR", 0.3)
# Compensation moves weights past their range, so the best scale for nearest rounding is only a first guess.
_RESCALES = _env("RESCALES", (1.0, 0.9, 1.1, 1.22))
_TRIAL_OUTPUTS, _SWEEPS = 64, _env("SWEEPS", 2)


@dataclasses.dataclass(frozen=True)
class Weight:
    """A weight as its quantizer sees it, with outputs last.

    Attributes:
        stored: The quantizer's calibrated state.
        importance: How much an error in each output counts.
    """

    values: Array
    scheme: Scheme
    stored: Mapping[str, Array]
    importance: Array
    has_bias: bool


@dataclasses.dataclass(frozen=True)
class Rounding:
    """`codes` are (groups, inputs, outputs), minus the zero point. `bias` is (groups, 1, outputs), or 0."""

    levels: Levels
    codes: Array
    bias: Array | float = 0.0

    def errors(self, rows: Rows) -> Array:
        """The mean squared error of each output."""
        error = rows.inputs @ self.levels.values(self.codes) + self.bias - rows.outputs
        return np.square(error, dtype=np.float64).mean(1, keepdims=True)

    def state(self, weight: Weight, inner: Array) -> dict[str, Array]:
        """The quantizer's variables. The quantizer sees the layer's weight times `inner`, but not its bias."""
        shape = weight.values.shape
        found = refinement.state_for_grid(weight.scheme, *self.levels.for_quantizer(shape))
        found[refinement.WEIGHT_OFFSET] = ungrouped(self.levels.values(self.codes), shape) - weight.values
        if weight.has_bias:
            offset = (np.ravel(self.bias) + np.zeros(shape[-1], np.float32)) / inner
            found[refinement.BIAS_OFFSET] = np.where(np.isfinite(offset) & (weight.importance > 0), offset, 0)
        return found


def choose(weight: Weight, fitted: Rows | None, held_out: Rows | None) -> Rounding:
    """The best rounding on `held_out`. Without rows, as for an embedding, it is the best on the weight itself."""
    groups = 1 if fitted is None else len(fitted.inputs)
    calibrated, importance = as_calibrated(weight, groups), _importance(weight, groups)
    if fitted is None:
        values = by_group(weight.values, 1)
        levels = _first_levels(weight, np.ones_like(values[..., :1]), importance)
        candidates = [calibrated, Rounding(levels, levels.nearest(values))]
        return min(candidates, key=lambda x: np.sum(np.square(x.levels.values(x.codes) - values) * importance))
    layer = Layer(weight, fitted, held_out or fitted)
    return min([calibrated, layer.corrected(calibrated), *layer.compensated()], key=layer.error)


def as_calibrated(weight: Weight, groups: int) -> Rounding:
    scheme, values = weight.scheme, weight.values
    grid = weight_codes.grid_for(scheme, weight.stored, values)
    codes = weight_codes.centred_codes(scheme, weight.stored, values, *grid)
    return Rounding(Levels.of(scheme, *grid, values.shape, groups), by_group(codes, groups))


def _importance(weight: Weight, groups: int) -> Array:
    importance = np.broadcast_to(weight.importance, weight.values.shape[-1:])
    return by_group(importance / max(importance.max(), np.finfo(np.float32).tiny), groups).astype(np.float32)


def _first_levels(weight: Weight, energy: Array, importance: Array) -> Levels:
    if weight.scheme.range_update == "fixed":
        return as_calibrated(weight, len(energy)).levels
    return least_error_levels(weight.scheme, weight.values, energy, importance)


class Layer:
    """One layer's statistics on the `fitted` rows, and the roundings that follow from them."""

    def __init__(self, weight: Weight, fitted: Rows, held_out: Rows) -> None:
        groups = len(fitted.inputs)
        self._weight, self._held_out, self._importance = weight, held_out, _importance(weight, groups)
        self._values = by_group(weight.values, groups)
        # A bias can take up any mean error, so the codes need not.
        self._means = Rows(*(x.mean(1, keepdims=True) * weight.has_bias for x in (fitted.inputs, fitted.outputs)))
        inputs = fitted.inputs - self._means.inputs
        unit = max(float(inputs.max()), -float(inputs.min())) or 1.0  # keeps the squares within float32
        inputs /= unit
        energy = np.einsum("gri,gri->gi", inputs, inputs)
        self._order = np.argsort(energy.sum(0), kind="stable")
        self._energy = energy + _FLOOR * np.maximum(energy.mean(1, keepdims=True), 1e-6)
        missing = (fitted.outputs - self._means.outputs) / unit - inputs @ self._values
        self._pull = (inputs.swapaxes(1, 2) @ missing)[:, self._order]
        self._gram = np.stack([(x.T @ x)[self._order].take(self._order, 1) for x in inputs])

    def error(self, rounding: Rounding) -> float:
        return float(np.nan_to_num(np.sum(rounding.errors(self._held_out) * self._importance), nan=np.inf))

    def corrected(self, rounding: Rounding) -> Rounding:
        """With the bias that removes the mean error."""
        bias = self._means.outputs - self._means.inputs @ rounding.levels.values(rounding.codes)
        return dataclasses.replace(rounding, bias=bias)

    def compensated(self) -> Iterator[Rounding]:
        levels = self._ordered(self.first_levels(self._weight.scheme))
        if not self.choose_dampings(levels):
            return
        loss, target = self._loss, self._target
        levels, codes = self._best_scales(loss, target, levels)
        yield self._restored(levels, codes)
        for _ in range(_SWEEPS):
            levels = self._refitted(loss, target, levels, codes)
            codes = loss.descend(target, levels, codes)
        yield self._restored(levels, codes)

    def first_levels(self, scheme: Scheme) -> Levels:
        weight = self._weight if scheme == self._weight.scheme else dataclasses.replace(self._weight, scheme=scheme)
        return _first_levels(weight, self._energy[..., None] / self._energy.max(), self._importance)

    def choose_dampings(self, levels: Levels) -> bool:
        few = slice(None, None, max(self._values.shape[2] // _TRIAL_OUTPUTS, 1))
        levels = dataclasses.replace(levels, scale=levels.scale[..., few], zero_point=levels.zero_point[..., few])
        inputs = (self._held_out.inputs - self._means.inputs).take(self._order, 2)
        outputs = (self._held_out.outputs - self._means.outputs)[..., few]
        values = self._values[:, self._order]

        def error(weight: Array) -> float:
            return float(np.sum(np.square(inputs @ weight - outputs, dtype=float) * self._importance[..., few]))

        @functools.cache
        def loss(index: int) -> Loss:
            return Loss(self._gram, _DAMPINGS[index] * self._energy[:, self._order])

        @functools.cache
        def target(index: int) -> Array:
            return values[..., few] + loss(index).solve(self._pull[..., few])

        aiming = _downhill(lambda index: error(target(index)), 2)
        rounding = _downhill(lambda index: error(levels.values(loss(index).round(target(aiming), levels)[0])), min(aiming, 2))
        self._loss, self._target = loss(rounding), values + loss(aiming).solve(self._pull)
        if os.environ.get("SHOW"): print(self._values.shape, aiming, rounding, error(target(aiming)), error(levels.values(loss(rounding).round(target(aiming), levels)[0])))
        return True

    def _best_scales(self, loss: Loss, target: Array, first: Levels) -> tuple[Levels, Array]:
        factors = _RESCALES if not first.scheme.pow2 else (1.0, 2.0)
        trials = [first.scaled(factor) for factor in factors] if first.can_rescale else [first]
        best, (codes, least) = first, loss.round(target, first)
        for levels in trials[1:]:
            found, losses = loss.round(target, levels)
            is_better = self._by_scale(losses) < self._by_scale(least)
            best = dataclasses.replace(best, scale=np.where(is_better, levels.scale, best.scale))
            codes, least = np.where(is_better, found, codes), np.where(is_better, losses, least)
        return best, codes

    def _by_scale(self, x: Array) -> Array:
        """A figure for each output, summed over the outputs that share their scales."""
        return np.sum(x * self._importance, keepdims=True) if self._weight.scheme.granularity == "tensor" else x

    def _refitted(self, loss: Loss, target: Array, levels: Levels, codes: Array) -> Levels:
        """The levels, stretched to the least loss for these codes."""
        if not levels.can_rescale or levels.scheme.pow2:
            return levels
        values = levels.values(codes)
        product = loss.times(values)
        along, length = (self._by_scale((x * product).sum(1, np.float64, keepdims=True)) for x in (target, values))
        factor = along / length
        return levels.scaled(np.where((factor > 0.25) & (factor < 4), factor, 1))

    def _ordered(self, levels: Levels) -> Levels:
        return dataclasses.replace(levels, block_of=levels.block_of[self._order])

    def _unordered(self, levels: Levels, codes: Array) -> Rounding:
        back = np.argsort(self._order)
        return Rounding(dataclasses.replace(levels, block_of=levels.block_of[back]), codes[:, back])

    def _restored(self, levels: Levels, codes: Array) -> Rounding:
        return self.corrected(self._unordered(levels, codes))


def _downhill(function: Callable[[int], float], start: int) -> int:
    """The index of a damping whose neighbours do no better. Each one that is tried costs a factorization."""
    at, value = start, functools.cache(function)
    for direction in (1, -1):
        while 0 <= at + direction < len(_DAMPINGS) and value(at + direction) < value(at):
            at += direction
        if at != start:
            break
    return at
