"""The fused training passes, as XLA islands with their gradients written out.

Scales come from one island and are applied in another. In a single one, XLA would make them anew for each value.
"""

from collections.abc import Sequence
from typing import Any

from multiquant.contract import Function, Norm, Tensor, Variable
from multiquant.ops.layers import batch_norm, norm_factor
from multiquant.quant import affine, folding, grids, ranges, state
from multiquant.quant.scheme import Scheme

from . import fused
from .framework import tf
from .islands import Island, shaped

Tensors = tuple[Tensor, ...]


def _read(variables: Sequence[Variable]) -> Tensors:
    return tuple([tf.convert_to_tensor(variable) for variable in variables])


def _plain(tensors: Sequence[Tensor]) -> Tensors:
    return tuple([None if x is None else tf.stop_gradient(x) for x in tensors])


def _write(variables: Sequence[Variable], values: Tensors) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.assign(shaped(value, variable))


def _started(scheme: Scheme, kept: Sequence[Variable], stored: Tensors, values: Function) -> Tensors:
    """A learned step's state, measured on `values()` if it has not started."""

    def start() -> Any:
        _write(kept, started := state.measured(scheme, tf.stop_gradient(values()), stored))
        return started

    return _plain(fused.cond(stored[2] < state.SETTLED, start, lambda: stored))


def _activated(activation: str, x: Tensor) -> Tensor:
    """By selection, since XLA's maximum drops NaN."""
    x = tf.where(x < 0.0, 0.0, x) if activation else x
    return tf.where(x > 6.0, 6.0, x) if activation == "relu6" else x


def _round(scheme: Scheme, activation: str, x: Tensor, grid: Tensors) -> tuple[Tensor, Tensor]:
    """The result, and where the gradient passes. `grid` is the scale, its reciprocal and the zero point."""
    y, inside = affine.values_and_mask(_activated(activation, x), *grid, None, float(scheme.qmin), float(scheme.qmax))
    inside = inside & (x > 0.0) if activation else inside
    return y, inside & (x < 6.0) if activation == "relu6" else inside


def _slopes(scheme: Scheme, activation: str, x: Tensor, grid: Tensors) -> Tensor:
    return affine.scale_slope(_activated(activation, x), *grid[1:], None, float(scheme.qmin), float(scheme.qmax))


def _next_grid(scheme: Scheme, x: Tensor, stored: Tensors, shown: Tensor) -> tuple[Tensors, Tensor, Tensors]:
    """The grid, the factor for a step's gradient, and the range to keep. `shown` has the extremes of the values."""
    if scheme.keeping == "learned":
        scale, zero_point, kept = state.learned_scale(scheme, stored[0]), stored[1], ()
        return (scale, affine.reciprocal(scale), zero_point), state.step_factor(scheme, x, stored[0]), kept
    low, high, found = ranges.measure(scheme, shown)
    if scheme.keeping == "present":
        kept = tf.where(found, low, stored[0]), tf.where(found, high, stored[1])
    else:
        kept = ranges.advance(scheme, (stored[0], stored[1], stored[2]), (low, high, found))
        low, high = kept[:2]
    scale, zero_point = grids.grid_of(scheme, low, high)
    return (scale, affine.reciprocal(scale), zero_point), None, kept


@Island
def _activation_grid(scheme: Scheme, activation: str, x: Tensor, stored: Tensors) -> Any:
    return _next_grid(scheme, x, stored, _activated(activation, x))


@Island
def _weight_grid(
    scheme: Scheme, limit: float, eps: float, weight: Tensor, stored: Tensors, bias: Tensor, norm: Any, input_scale: Tensor
) -> Any:
    (scale, _, zero_point), factor, kept = _next_grid(scheme, weight, stored, weight)
    outer = dead = None
    if norm is not None:
        gain = norm_factor(norm[0], norm[3], eps)
        bias, (_, outer, dead) = folding.folded_bias(bias, gain, norm[1], norm[2]), folding.split_factor(scheme, gain, True)
    if input_scale is not None and bias is not None:
        least = grids.usable_scale(scheme, folding.least_scale(scheme, bias, input_scale, limit, outer))
        factor = None if factor is None else tf.where(scale < least, 0.0, factor)
        scale = tf.where(scale < least, least, scale)
        bias = folding.quantize_bias(bias, input_scale, scale, limit)
    return (scale, affine.reciprocal(scale), zero_point), factor, kept, dead, bias if norm is None else None


@Island
def _forward(scheme: Scheme, activation: str, x: Tensor, grid: Tensors, dead: Tensor) -> Any:
    y, inside = _round(scheme, activation, x, grid)
    return (y, inside) if dead is None else (tf.where(dead, x, y), inside | dead)


@Island
def _step_gradient(scheme: Scheme, activation: str, grad: Tensor, x: Tensor, grid: Tensors, factor: Tensor, dead: Tensor) -> Any:
    total = tf.reduce_sum(grad * _slopes(scheme, activation, x, grid), range(x.ndim - factor.ndim)) * factor
    return total if dead is None else tf.where(dead, 0.0, total)


def _rounded(scheme: Scheme, activation: str, x: Tensor, step: Tensor, grid: Tensors, factor: Tensor, dead: Tensor) -> Tensor:
    @tf.custom_gradient
    def rounded(x: Tensor, *steps: Tensor) -> tuple[Tensor, Function]:
        x = tf.stop_gradient(x)
        y, inside = _forward(scheme, activation, x, grid, dead)

        def backward(grad: Tensor) -> Any:
            grad = tf.convert_to_tensor(grad)
            others = [shaped(_step_gradient(scheme, activation, grad, x, grid, factor, dead), step) for step in steps]
            return shaped(tf.raw_ops.Select(condition=inside, x=grad, y=tf.zeros_like(grad)), x), *others

        return shaped(y, x), backward

    return rounded(x) if factor is None else rounded(x, step)


def weights(
    scheme: Scheme, kept: Sequence[Variable], weight: Tensor, bias: Tensor, norm: Norm | None, input_scale: Tensor, limit: float
) -> tuple[Tensor, Tensor] | None:
    own = _read(kept)
    stored = _started(scheme, kept, _plain(own), lambda: weight) if scheme.keeping == "learned" else own
    eps, statistics = (0.0, None) if norm is None else (norm.eps, _plain(_read(norm.state)))
    plain_weight, plain_bias, input_scale = _plain((weight, bias, input_scale))
    grid, factor, moved, dead, whole = _weight_grid(scheme, limit, eps, plain_weight, stored, plain_bias, statistics, input_scale)
    _write(kept[: len(moved)], moved)
    bias = bias if whole is None else fused.straight_through(shaped(whole, bias), bias)
    return _rounded(scheme, "", weight, own[0], grid, factor, dead), bias


def activations(
    scheme: Scheme, kept: Sequence[Variable], x: Tensor, norm: Norm | None, activation: str
) -> tuple[Tensor, Tensor, Tensor] | None:
    own, statistics = _read(kept), () if norm is None else _read(norm.state)
    if None in x.shape[1:] or (norm is not None and x.shape[0] is None and x.shape[1:-1].num_elements() < 2):
        return None  # it might be empty, or a single sample
    stored = _plain(own)
    if scheme.keeping == "learned":
        stored = _started(scheme, kept, stored, lambda: _composed(activation, x, statistics, norm))
    if norm is None:
        grid, factor, moved = _activation_grid(scheme, activation, tf.stop_gradient(x), stored)
        y = _rounded(scheme, activation, x, own[0], grid, factor, None)
    else:
        plain = tf.stop_gradient(x), _plain(statistics)
        batch, running, grid, factor, moved = _statistics(scheme, activation, norm.eps, norm.momentum, *plain, stored)
        _write(norm.state[2:], running)
        y = _normalized(scheme, activation, norm, (x, *statistics[:2], own[0]), batch, grid, factor)
    _write(kept[: len(moved)], moved)
    return y, grid[0], grid[2]


def _composed(activation: str, x: Tensor, statistics: Any, norm: Norm | None) -> Tensor:
    x = x if norm is None else batch_norm(x, statistics, True, norm.eps, norm.momentum, "BatchNorm")[0]
    return getattr(tf.nn, activation)(x) if activation else x


def _rows(x: Tensor) -> Tensor:
    return tf.reshape(x, [-1, tf.shape(x)[-1]])


def _normalize(x: Tensor, batch: Tensors) -> Tensor:
    """`batch` is the mean, the factor, the bias and the deviation."""
    return (x - batch[0]) * batch[1] + batch[2]


@Island
def _statistics(scheme: Scheme, activation: str, eps: float, momentum: float, x: Tensor, norm: Tensors, stored: Tensors) -> Any:
    rows = _rows(x)
    samples, mean = tf.cast(tf.shape(rows)[0], tf.float32), tf.reduce_mean(rows, 0)
    variance = tf.reduce_mean(tf.square(rows - mean), 0)
    deviation = tf.sqrt(variance + eps)
    batch = mean, norm[0] / deviation, norm[1], deviation
    new_variance = norm[3] + (variance * samples / (samples - 1.0) - norm[3]) * momentum
    moves = tf.math.is_finite(new_variance)
    running = tf.where(moves, norm[2] + (mean - norm[2]) * momentum, norm[2]), tf.where(moves, new_variance, norm[3])
    # Normalising keeps a channel's order, or reverses it, so the result's extremes come from those of x.
    ends = _normalize(tf.stack([tf.reduce_min(rows, 0), tf.reduce_max(rows, 0)]), batch)
    return batch, running, *_next_grid(scheme, x, stored, _activated(activation, ends))


@Island
def _normalize_and_round(scheme: Scheme, activation: str, x: Tensor, batch: Tensors, grid: Tensors) -> Tensor:
    return _round(scheme, activation, _normalize(x, batch), grid)[0]


@Island
def _norm_gradients(scheme: Scheme, activation: str, grad: Tensor, x: Tensor, batch: Tensors, grid: Tensors, factor: Tensor) -> Any:
    mean, gain, _, deviation = batch
    rows, grad = _rows(x), _rows(grad)
    samples, values = tf.cast(tf.shape(rows)[0], tf.float32), _normalize(rows, batch)
    passed = tf.where(_round(scheme, activation, values, grid)[1], grad, 0.0)
    bias_grad, weight_grad = tf.reduce_sum(passed, 0), tf.reduce_sum(passed * (rows - mean), 0) / deviation
    x_grad = passed * gain - (rows - mean) * (gain * weight_grad / (samples * deviation)) - gain * bias_grad / samples
    step_grad = None if factor is None else tf.reduce_sum(grad * _slopes(scheme, activation, values, grid)) * factor
    return tf.reshape(x_grad, tf.shape(x)), weight_grad, bias_grad, step_grad


def _normalized(scheme: Scheme, activation: str, norm: Norm, inputs: Tensors, batch: Tensors, grid: Tensors, factor: Tensor) -> Tensor:
    def second_order(grad: Tensor, sources: Tensors, upstream: Any) -> Any:
        with tf.GradientTape() as outer:
            outer.watch([grad, *sources])
            with tf.GradientTape() as inner:
                inner.watch(sources)
                x, weight, bias = sources
                # With a tensor for a switch, BatchNorm is composed, and so has derivatives of any order.
                y = batch_norm(x, (weight, bias, bias, weight), tf.constant(True), norm.eps, 0.0, "BatchNorm")[0]
                y = tf.where(_round(scheme, activation, _normalize(x, batch), grid)[1], y, 0.0)
            first = inner.gradient(y, sources, grad)
        return outer.gradient(first, [grad, *sources], tuple(upstream))

    @tf.custom_gradient
    def gradients(grad: Tensor, *sources: Tensor) -> tuple[Any, Function]:
        found = _norm_gradients(scheme, activation, *_plain((grad, sources[0])), batch, grid, factor)
        grads = [shaped(value, source) for value, source in zip(found, inputs, strict=True) if value is not None]
        return grads, lambda *upstream: second_order(grad, sources, upstream[:3])

    @tf.custom_gradient
    def normalized(*sources: Tensor) -> tuple[Tensor, Function]:
        y = _normalize_and_round(scheme, activation, tf.stop_gradient(sources[0]), batch, grid)
        return shaped(y, sources[0]), lambda grad: gradients(tf.convert_to_tensor(grad), *inputs[:3])

    return normalized(*inputs[: 3 if factor is None else 4])
