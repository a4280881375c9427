"""The codes, scales and zero points that a graph's quantizers use in eval mode."""

import dataclasses
import math
from collections.abc import Mapping

import numpy as np

from ..backend_api import Array
from . import affine, elements, folding, grids, refinement, state, weight_ranges
from .formats import round_values
from .scheme import Scheme


@dataclasses.dataclass(frozen=True, eq=False)
class Grid:
    """An activation quantizer's scheme, scale and zero point. For a dynamic range, the two arrays are empty."""

    path: str
    scheme: Scheme
    scale: Array
    zero_point: Array

    @property
    def is_static_per_tensor(self) -> bool:
        return self.scheme.is_static_per_tensor

    @property
    def is_binary(self) -> bool:
        return self.scheme.is_binary

    def codes(self, x: Array) -> Array:
        """The nearest codes of float32 values, as fake_quant finds them."""
        if self.is_binary:
            return np.where(x >= 0, 1, -1)
        steps = x * affine.reciprocal(self.scale)
        return np.clip(np.rint(steps) + self.zero_point, self.scheme.qmin, self.scheme.qmax).astype(np.int64)


@dataclasses.dataclass(frozen=True)
class Weights:
    """A layer's weights as deployed, with its BatchNorm folded in. They stand for (codes - zero_point) * scale."""

    path: str
    scheme: Scheme
    codes: Array
    scale: Array  # for each output channel, or (groups, outputs)
    zero_point: Array
    bias: Array | None  # in float
    # Set if the input has a static per-tensor scale: the accumulator's scale, and the bias quantized to that scale.
    accumulator_scale: Array | None = None
    bias_codes: Array | None = None
    own_scale: Array | None = None  # the quantizer's, after any widening and without BatchNorm's factor

    @property
    def centred(self) -> Array:
        return self.codes.astype(np.int32) - spread(self.scheme, self.zero_point, self.codes.shape)

    @property
    def float_bias(self) -> Array:
        """The bias for a layer that runs in float, rounded as the integer program has it."""
        if self.accumulator_scale is None or self.bias_codes is None:
            return np.zeros(self.codes.shape[-1], np.float32) if self.bias is None else self.bias
        return self.bias_codes.astype(np.float32) * self.accumulator_scale


def activation_grid(path: str, scheme: Scheme, stored: Mapping[str, Array]) -> Grid:
    if scheme.range_update == "per_call":
        return Grid(path, scheme, np.empty(0, np.float32), np.empty(0, np.float32))
    scale, zero_point = state.stored_grid(scheme, stored)
    return Grid(path, scheme, np.asarray(scale), np.asarray(zero_point))


def grid_for(scheme: Scheme, stored: Mapping[str, Array], x: Array) -> tuple[Array, Array]:
    """The scale and zero point with which a quantizer in the state `stored` rounds `x` in eval mode."""
    if scheme.range_update == "per_call" and refinement.WEIGHT_OFFSET not in stored:
        return grids.grid_of(scheme, *weight_ranges.measure(scheme, x)[:2])
    if scheme.range_update == "learned" and scheme.for_weights:
        step, zero_point, _ = weight_ranges.settled(scheme, x, (stored["step"], stored["zero"], stored["seen"]))
        return state.learned_scale(scheme, step), zero_point
    return state.stored_grid(scheme, stored)


def pinned_range(scheme: Scheme, stored: Mapping[str, Array], x: Array) -> dict[str, Array]:
    """The range variables that give `grid_for(x)` exactly, once the quantizer no longer measures its weights."""
    found: dict[str, Array] = {}
    if scheme.range_update == "per_call" and refinement.WEIGHT_OFFSET not in stored:
        found["min"], found["max"], _ = weight_ranges.measure(scheme, x)
    elif scheme.range_update == "learned":
        step, zero_point, _ = weight_ranges.settled(scheme, x, (stored["step"], stored["zero"], stored["seen"]))
        found = {"step": step, "zero": zero_point, "seen": np.array(state.SETTLED)}
    return {name: np.asarray(value, np.float32) for name, value in found.items()}


def rounded(scheme: Scheme, stored: Mapping[str, Array], x: Array) -> Array:
    return _rounded_on(scheme, stored, x, *grid_for(scheme, stored, x))


def _rounded_on(scheme: Scheme, stored: Mapping[str, Array], x: Array, scale: Array, zero_point: Array) -> Array:
    measures = scheme.block_scale and refinement.WEIGHT_OFFSET not in stored
    return round_values(scheme, refinement.with_offset(stored, x), None if measures else scale, zero_point, None)


def centred_codes(scheme: Scheme, stored: Mapping[str, Array], x: Array, scale: Array, zero_point: Array) -> Array:
    """The codes of weights minus their zero point, as floats."""
    steps = _rounded_on(scheme, stored, x, scale, zero_point) / spread(scheme, scale, x.shape)
    return np.rint(steps) if scheme.element is None else elements.snapped(scheme.element, steps)


def spread(scheme: Scheme, values: Array, shape: tuple[int, ...]) -> Array:
    """Expand per-group scales or zero points so that they broadcast against weights of `shape`."""
    if scheme.granularity != "group" or values.ndim < 2:
        return values
    rows = np.repeat(values.reshape(-1, shape[-1]), min(scheme.group_size, math.prod(shape[:-1])), 0)
    return rows[: math.prod(shape[:-1])].reshape(shape)


def deployed_weights(
    path: str,
    scheme: Scheme,
    stored: Mapping[str, Array],
    weight: Array,
    bias: Array | None,
    *,
    factor: Array | None,
    plain: bool,
    source: Grid | None,
    widen: bool,
) -> Weights:
    """Quantize a layer's weights and bias to integer codes, by the same steps as in training.

    Args:
        factor: The per-channel factor of a folded BatchNorm, or None. If given, `bias` must already be folded.
        plain: Whether the quantizer has to see the weights without that factor.
        source: The grid of the layer's input.
        widen: Whether to increase the weight scale where the bias would otherwise overflow the accumulator.
    """
    inner, outer, dead = (None, None, None) if factor is None else folding.split_factor(scheme, factor, plain)
    seen = weight if inner is None else weight * inner
    scale, zero_point = grid_for(scheme, stored, seen)
    if source is not None and (not source.is_static_per_tensor or not scheme.has_accumulator):
        source = None
    limit = grids.bias_code_limit(source.scheme.bits, scheme.bits) if source else 0.0
    if source and widen and bias is not None:
        least = folding.least_scale(scheme, bias, source.scale, limit, outer)
        scale = grids.larger(scale, grids.usable_scale(scheme, least))
    centred, own_scale = centred_codes(scheme, stored, seen, scale, zero_point), scale
    if factor is not None and dead is not None:
        centred = np.where(dead, 0, centred if inner is not None else centred * np.sign(factor))
        scale = scale * outer
    shape = (-1, weight.shape[-1]) if np.ndim(scale) > 1 else weight.shape[-1:]
    scale, zero_point = (x.reshape(shape) for x in np.broadcast_arrays(scale, zero_point, np.empty(shape[-1]))[:2])
    dtype = "float32" if scheme.element else code_dtype(scheme.qmin, scheme.qmax)
    codes = (centred + spread(scheme, zero_point, weight.shape)).astype(dtype)
    weights = Weights(path, scheme, codes, scale, zero_point.astype(np.int32), bias, own_scale=own_scale)
    if source is None:
        return weights
    step = folding.accumulator_scale(source.scale, scale)
    bias_codes = np.zeros(step.shape) if bias is None else np.rint(bias * affine.reciprocal(step))
    most = 2 * limit if widen else 2.0**62
    return dataclasses.replace(
        weights, accumulator_scale=step, bias_codes=np.clip(bias_codes, -most, most).astype(np.int64)
    )


def code_dtype(low: int, high: int) -> str:
    """The narrowest dtype for these codes; unsigned if none is negative."""
    kind = "int" if low < 0 else "uint"
    return next(
        name
        for name in (f"{kind}{bits}" for bits in (8, 16, 32, 64))
        if np.iinfo(name).min <= low and high <= np.iinfo(name).max
    )


def packed_halves(codes: Array) -> bytes:
    """Pack 4-bit codes two to a byte, with the first in the low nibble."""
    halves = np.append(codes, np.zeros(codes.size % 2, codes.dtype)).astype(np.uint8) & 15
    return (halves[::2] | halves[1::2] << 4).tobytes()
