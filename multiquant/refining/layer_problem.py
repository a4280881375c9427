"""Choosing the scales, codes and bias of one layer: several ways are tried, and held-out rows decide."""

import dataclasses
import functools
from collections.abc import Callable, Iterator

import numpy as np

from ..backend_api import Array
from ..quant.formats import FORMATS
from ..quant.scheme import Scheme
from .compensation import Loss
from .damping import DAMPINGS, USUAL, Losses
from .levels import Levels, least_error_levels
from .rounding import Rounding, Weight, as_calibrated, weight_error, without_samples
from .rows import Rows, by_group, no_errors, ungrouped

# An input's energy counts with this share of the mean energy, so that one that was always 0 keeps its weights.
_FLOOR = 0.3
# Compensation moves weights past their range, so the best scale for nearest rounding is only a first guess.
_RESCALES, _POW2_RESCALES = (0.9, 1.1, 1.22), (2.0,)
_TRIAL_OUTPUTS, _MOST_WEIGHTS = 64, 2**22


def choose(weight: Weight, fitted: Rows | None, held_out: Rows | None) -> dict[str, Array]:
    """The quantizer's state for the best rounding on `held_out`, or without rows, for the best on the weight itself."""
    problem = None if fitted is None else LayerProblem.of(weight, fitted, held_out or fitted)
    states = []
    for outputs in _runs_of_outputs(weight, 1 if fitted is None else len(fitted.inputs)):
        part = weight.of_outputs(outputs)
        states.append(_best(part, problem and problem.of_outputs(outputs)).state(part))
    return {name: np.concatenate([x[name] for x in states], -1) if x.ndim else x for name, x in states[0].items()}


def _runs_of_outputs(weight: Weight, groups: int) -> list[slice]:
    """A matrix as large as a language model's head is solved in parts, if no scale links them."""
    scheme, outputs = weight.scheme, weight.values.shape[-1]
    if groups > 1 or scheme.granularity == "tensor" or scheme.block_scale == "e4m3":
        return [slice(None)]
    step = -(-outputs // -(-weight.values.size // _MOST_WEIGHTS))
    return [slice(start, start + step) for start in range(0, outputs, step)]


def _best(weight: Weight, problem: "LayerProblem | None") -> Rounding:
    if problem is None:
        candidates = [as_calibrated(weight, 1), without_samples(weight, weight.scheme)]
        return min(candidates, key=functools.partial(weight_error, weight))
    calibrated = as_calibrated(weight, len(problem.weight))
    return min([calibrated, problem.corrected(calibrated), *problem.compensated()], key=problem.error)


@dataclasses.dataclass(frozen=True)
class LayerProblem:
    """One layer's statistics. Arrays are (groups, inputs or rows, outputs).

    Attributes:
        order: The inputs by rising energy. `losses` and `pull` have them in this order.
        energy: Of each input.
        pull: The inputs' products with `Rows.missing`.
        means: Of the fitted rows. A bias can take up any mean error, so the codes need not. 0 without a bias.
    """

    scheme: Scheme
    weight: Array
    importance: Array
    order: Array
    energy: Array
    losses: Losses
    pull: Array
    means: Rows
    held_out: Rows

    @classmethod
    def of(cls, weight: Weight, fitted: Rows, held_out: Rows) -> "LayerProblem":
        """It overwrites the inputs of `fitted`, unless those are the held-out rows too."""
        groups, values = len(fitted.inputs), by_group(weight.values, len(fitted.inputs))
        means = Rows(*(x.mean(1, keepdims=True) * weight.has_bias for x in (fitted.inputs, fitted.missing)))
        inputs = np.subtract(fitted.inputs, means.inputs, out=None if fitted is held_out else fitted.inputs)
        unit = max(float(inputs.max()), -float(inputs.min())) or 1.0  # keeps the squares within float32
        inputs /= unit
        energy = np.einsum("gri,gri->gi", inputs, inputs)
        energy += _FLOOR * np.maximum(energy.mean(1, keepdims=True), 1e-6)
        order = np.argsort(energy.sum(0), kind="stable")
        pull = no_errors(values.shape)
        if fitted.missing.any():
            pull = inputs.swapaxes(1, 2) @ ((fitted.missing - means.missing) / unit)
            pull = pull[:, order]
        parts = order, energy, Losses(inputs.swapaxes(1, 2) @ inputs, energy, order, fitted.taps), pull
        return cls(weight.scheme, values, weight.importance(groups), *parts, means, held_out)

    @functools.cached_property
    def part(self) -> "LayerProblem":
        """The problem of a few of the outputs, on which settings can be tried quickly."""
        return self.of_outputs(slice(None, None, max(self.weight.shape[2] // _TRIAL_OUTPUTS, 1)))

    def of_outputs(self, outputs: slice) -> "LayerProblem":
        few = np.s_[..., outputs]
        means, held_out = (Rows(rows.inputs, rows.missing[few]) for rows in (self.means, self.held_out))
        weight, importance, pull = self.weight[few], self.importance[few], self.pull[few]
        return dataclasses.replace(
            self, weight=weight, importance=importance, pull=pull, means=means, held_out=held_out
        )

    def error(self, rounding: Rounding) -> float:
        return self._error(rounding.values(), rounding.bias)

    def _error(self, weight: Array, bias: Array | float) -> float:
        errors = np.square(self.held_out.inputs @ (weight - self.weight) + bias - self.held_out.missing, dtype=float)
        return float(np.nan_to_num(np.sum(errors.mean(1, keepdims=True) * self.importance), nan=np.inf))

    def corrected(self, rounding: Rounding) -> Rounding:
        """With the bias that removes the mean error."""
        return dataclasses.replace(rounding, bias=self._bias(rounding.values()))

    def _bias(self, weight: Array) -> Array:
        return self.means.missing - self.means.inputs @ (weight - self.weight)

    def quickly_rounded(self, scheme: Scheme) -> Rounding:
        """Compensated rounding without any search."""
        levels = self._first_levels(scheme)
        codes = self.losses.for_rounding(USUAL).round(self.weight[:, self.order], levels, self._pruned(scheme))[0]
        return self._in_own_order(levels, codes)

    def _pruned(self, scheme: Scheme) -> Array | None:
        """The weights that are 0, in `order`. They stay 0, because a mask may keep an output from reading an input."""
        has_zero = FORMATS[scheme.format].weight_spacing == 1
        return (self.weight == 0)[:, self.order] if has_zero and not self.weight.all() else None

    def compensated(self) -> Iterator[Rounding]:
        damping = self.part._best_damping()
        # The target has more freedom to fit the samples than the rounding has, so it needs more damping.
        target, loss = self._target(damping), self.losses.for_rounding(max(damping - 1, 0))
        levels, codes = self._best_scales(loss, target, self._first_levels(self.scheme))
        yield self._in_own_order(levels, codes)
        levels = self._refitted(loss, target, levels, codes)
        yield self._in_own_order(levels, loss.descend(target, levels, codes, self._pruned(self.scheme)))

    def _best_damping(self) -> int:
        def error(damping: int) -> float:
            target = self._target(damping)[:, np.argsort(self.order)]
            return self._error(target, self._bias(target))

        return _downhill(error, USUAL)

    def _target(self, damping: int) -> Array:
        """The weights that best give the float model's outputs from the quantized model's inputs."""
        return self.weight[:, self.order] + self.losses.for_target(damping).solve(self.pull)

    def _first_levels(self, scheme: Scheme) -> Levels:
        weight = ungrouped(self.weight, (self.weight.shape[1], -1))
        levels = least_error_levels(scheme, weight, self.energy[..., None] / self.energy.max(), self.importance)
        return dataclasses.replace(levels, block_of=levels.block_of[self.order])

    def _in_own_order(self, levels: Levels, codes: Array) -> Rounding:
        back = np.argsort(self.order)
        return self.corrected(Rounding(dataclasses.replace(levels, block_of=levels.block_of[back]), codes[:, back]))

    def _best_scales(self, loss: Loss, target: Array, first: Levels) -> tuple[Levels, Array]:
        pruned = self._pruned(self.scheme)
        best, (codes, least) = first, loss.round(target, first, pruned)
        for factor in (_POW2_RESCALES if first.are_powers_of_two else _RESCALES) * first.can_rescale:
            levels = first.scaled(factor)
            found, losses = loss.round(target, levels, pruned)
            is_better = self._by_scale(losses) < self._by_scale(least)
            best = dataclasses.replace(best, scale=np.where(is_better, levels.scale, best.scale))
            codes, least = np.where(is_better, found, codes), np.where(is_better, losses, least)
        return best, codes

    def _by_scale(self, x: Array) -> Array:
        """A figure for each output, summed over the outputs that share their scales."""
        return np.sum(x * self.importance, keepdims=True) if self.scheme.granularity == "tensor" else x

    def _refitted(self, loss: Loss, target: Array, levels: Levels, codes: Array) -> Levels:
        """The levels, stretched to the least loss for these codes."""
        if not levels.can_rescale or self.scheme.pow2 or self.scheme.block_scale:
            return levels
        values = levels.values(codes)
        product = loss.times(values)
        along, length = (
            self._by_scale(np.multiply(x, product, dtype=float).sum(1, keepdims=True)) for x in (target, values)
        )
        factor = along / length
        return levels.scaled(np.where((factor > 0.25) & (factor < 4), factor, 1))


def _downhill(function: Callable[[int], float], start: int) -> int:
    """The index of a damping whose neighbours do no better."""
    at, value = start, functools.cache(function)
    for direction in (1, -1):
        while 0 <= at + direction < len(DAMPINGS) and value(at + direction) < value(at):
            at += direction
        if at != start:
            break
    return at
