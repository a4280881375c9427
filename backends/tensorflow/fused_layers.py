"""A layer's fused training passes, as XLA functions with hand-written gradients."""

from collections.abc import Sequence
from typing import Any

from multiquant.backend_api import Function, Norm, Tensor, Variable
from multiquant.ops.layers import batch_norm, norm_factor
from multiquant.quant import affine, folding, grids, ranges, state
from multiquant.quant.scheme import Scheme

from . import ops
from .framework import tf
from .xla_function import XlaFunction, shaped

Tensors = tuple[Tensor, ...]


def _read(variables: Sequence[Variable]) -> Tensors:
    return tuple([tf.convert_to_tensor(variable) for variable in variables])


def _detached(tensors: Sequence[Tensor]) -> Tensors:
    return tuple([None if x is None else tf.stop_gradient(x) for x in tensors])


def _write(variables: Sequence[Variable], values: Tensors) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.assign(shaped(value, variable))


def _started(scheme: Scheme, kept: Sequence[Variable], stored: Tensors, values: Function) -> Tensors:
    """A learned step's state, which is first initialised from `values()` if that has not been done."""

    def start() -> Any:
        return state.measured(scheme, tf.stop_gradient(values()), (stored[0], stored[1], stored[2]))

    started = _detached(ops.cond(stored[2] < state.SETTLED, start, lambda: stored))
    _write(kept, started)  # outside the branch, where a distribution strategy cannot write
    return started


def _activated(activation: str, x: Tensor) -> Tensor:
    """ReLU or ReLU6 by `where`, since XLA's maximum drops NaN."""
    x = tf.where(x < 0.0, 0.0, x) if activation else x
    return tf.where(x > 6.0, 6.0, x) if activation == "relu6" else x


def _codes(scheme: Scheme) -> tuple[float, float]:
    return float(scheme.qmin), float(scheme.qmax)


def _round(scheme: Scheme, activation: str, x: Tensor, grid: Tensors) -> tuple[Tensor, Tensor]:
    """The output, and the mask where the gradient passes. `grid` is the scale, its reciprocal and the zero point."""
    scale, inverse, zero_point = grid
    y, inside = affine.values_and_mask(_activated(activation, x), scale, inverse, zero_point, None, *_codes(scheme))
    inside = inside & (x > 0.0) if activation else inside
    return y, inside & (x < 6.0) if activation == "relu6" else inside


def _slopes(scheme: Scheme, activation: str, x: Tensor, grid: Tensors) -> Tensor:
    return affine.scale_slope(_activated(activation, x), grid[1], grid[2], None, *_codes(scheme))


def _measure(scheme: Scheme, activation: str, x: Tensor) -> Any:
    """`ranges.measure` after the activation. If the sum is finite, the slow filtering of NaN and inf is skipped."""
    axes = list(range(x.ndim - (scheme.granularity == "channel")))

    def by_ends() -> Any:
        low, high = (_activated(activation, reduce(x, axes)) for reduce in (tf.reduce_min, tf.reduce_max))
        return tf.minimum(low, 0.0), tf.maximum(high, 0.0), low <= high

    is_finite = tf.math.is_finite(tf.reduce_sum(x)) & (tf.size(x) > 0)
    return tf.cond(is_finite, by_ends, lambda: ranges.measure(scheme, _activated(activation, x)))


def _next_grid(scheme: Scheme, x: Tensor, stored: Tensors, measure: Function) -> tuple[Tensor, Tensor, Tensor, Tensors]:
    """The scale, the zero point, the factor for a step's gradient, and the range to keep."""
    if scheme.range_update == "learned":
        return state.learned_scale(scheme, stored[0]), stored[1], state.step_factor(scheme, x, stored[0]), ()
    low, high, found = measure()
    kept: Tensors = tf.where(found, low, stored[0]), tf.where(found, high, stored[1])
    if scheme.range_update == "running":
        kept = ranges.advance(scheme, (stored[0], stored[1], stored[2]), (low, high, found))
        low, high = kept[:2]
    return *grids.grid_of(scheme, low, high), None, kept


@XlaFunction
def _round_activations(scheme: Scheme, activation: str, x: Tensor, stored: Tensors) -> Any:
    scale, zero_point, factor, kept = _next_grid(scheme, x, stored, lambda: _measure(scheme, activation, x))
    grid = scale, affine.reciprocal(scale), zero_point
    return (*_round(scheme, activation, x, grid), grid, factor), kept


@XlaFunction
def _round_weights(
    scheme: Scheme, limit: float, weight: Tensor, stored: Tensors, bias: Tensor, norm: Any, input_scale: Tensor
) -> Any:
    """`norm` is None, or a BatchNorm's weight, bias, running mean, running variance and eps."""
    scale, zero_point, factor, kept = _next_grid(scheme, weight, stored, lambda: _measure(scheme, "", weight))
    outer = dead = whole = None
    if norm is not None:
        gamma, beta, mean, variance, eps = norm
        gain = norm_factor(gamma, variance, eps)
        bias = folding.folded_bias(bias, gain, beta, mean)
        _, outer, dead = folding.split_factor(scheme, gain, True)
    if input_scale is not None and bias is not None:
        least = folding.least_scale(scheme, bias, input_scale, limit, outer)
        least = grids.usable_scale(scheme, folding.unless_dead(input_scale, least, tf.zeros_like(least)))
        factor = None if factor is None else tf.where(scale < least, 0.0, factor)
        scale = tf.where(scale < least, least, scale)
        if norm is None:
            whole = folding.unless_dead(input_scale, folding.quantize_bias(bias, input_scale, scale, limit), bias)
    grid = scale, affine.reciprocal(scale), zero_point
    y, inside = _round(scheme, "", weight, grid)
    if dead is not None:
        y, inside = tf.where(dead, weight, y), inside | dead
        factor = None if factor is None else tf.where(dead, 0.0, factor)
    return (y, inside, grid, factor), kept, whole


@XlaFunction
def _step_gradient(scheme: Scheme, activation: str, grad: Tensor, x: Tensor, grid: Tensors, factor: Tensor) -> Tensor:
    return tf.reduce_sum(grad * _slopes(scheme, activation, x, grid), list(range(x.ndim - factor.ndim))) * factor


def _with_gradients(scheme: Scheme, activation: str, x: Tensor, step: Tensor, rounded: Any) -> Tensor:
    y, inside, grid, factor = rounded

    @tf.custom_gradient
    def attach(x: Tensor, *steps: Tensor) -> tuple[Tensor, Function]:
        def backward(grad: Tensor) -> Any:
            grad = tf.convert_to_tensor(grad)
            others = [
                shaped(_step_gradient(scheme, activation, *_detached((grad, x)), grid, factor), step) for step in steps
            ]
            return shaped(tf.raw_ops.Select(condition=inside, x=grad, y=tf.zeros_like(grad)), x), *others

        return tf.identity(shaped(y, x)), backward

    return attach(x) if factor is None else attach(x, step)


def weights(
    scheme: Scheme, kept: Sequence[Variable], weight: Tensor, bias: Tensor, norm: Norm | None,
    input_scale: Tensor, limit: float,
) -> tuple[Tensor, Tensor] | None:  # fmt: skip
    own = _read(kept)
    stored = _started(scheme, kept, _detached(own), lambda: weight) if scheme.range_update == "learned" else own
    statistics = None if norm is None else (*_detached(_read(norm.state)), norm.eps)
    detached_weight, detached_bias, input_scale = _detached((weight, bias, input_scale))
    rounded, moved, whole = _round_weights(
        scheme, limit, detached_weight, stored, detached_bias, statistics, input_scale
    )
    _write(kept[: len(moved)], moved)
    bias = bias if whole is None else ops.straight_through(shaped(whole, bias), bias)
    return _with_gradients(scheme, "", weight, own[0], rounded), bias


def activations(
    scheme: Scheme, kept: Sequence[Variable], x: Tensor, norm: Norm | None, activation: str
) -> tuple[Tensor, Tensor, Tensor] | None:
    if norm is not None and (x.shape[1:-1].num_elements() or 0) * (x.shape[0] or 1) < 2:
        return None  # it may turn out to be a single sample
    own, statistics = _read(kept), () if norm is None else _read(norm.state)
    stored = _detached(own)
    if scheme.range_update == "learned":
        stored = _started(scheme, kept, stored, lambda: _composed(activation, x, statistics, norm))
    if norm is None:
        rounded, moved = _round_activations(scheme, activation, tf.stop_gradient(x), stored)
        y = _with_gradients(scheme, activation, x, own[0], rounded)
    else:
        detached = tf.stop_gradient(x), _detached(statistics)
        rounded, running, moved = _normalize_and_round(scheme, activation, norm.eps, norm.momentum, *detached, stored)
        _write(norm.state[2:], running)
        y = _with_norm_gradients(scheme, activation, norm, (x, *statistics[:2], own[0]), rounded)
    _write(kept[: len(moved)], moved)
    scale, _, zero_point = rounded[2]
    return y, scale, zero_point


@XlaFunction
def _advanced(scheme: Scheme, stored: Tensors, measured: Tensors) -> Any:
    return ranges.advance(scheme, (stored[0], stored[1], stored[2]), (measured[0], measured[1], measured[2]))


def whole_range(x: Tensor, if_not_finite: Function) -> Any:
    """TensorFlow's own reductions are faster than XLA's. They give NaN if any value is."""
    least, largest = tf.reduce_min(x), tf.reduce_max(x)  # these may skip NaN, and be in the wrong order if that is all
    low, high = tf.minimum(least, 0.0), tf.maximum(largest, 0.0)
    is_finite = tf.math.is_finite(high - low) & (least <= largest)
    return ops.cond(is_finite, lambda: (low, high, tf.constant(True)), if_not_finite)


def tracking(scheme: Scheme, kept: Sequence[Variable], x: Tensor) -> bool:
    if scheme.granularity != "tensor":
        return False
    x = tf.stop_gradient(x)
    measured = whole_range(x, lambda: ranges.measure(scheme, x))
    _write(kept, _advanced(scheme, _read(kept), tuple(measured)))
    return True


def _composed(activation: str, x: Tensor, statistics: Any, norm: Norm | None) -> Tensor:
    x = x if norm is None else batch_norm(x, statistics, True, norm.eps, norm.momentum, "BatchNorm")[0]
    return getattr(tf.nn, activation)(x) if activation else x


def _rows(x: Tensor) -> Tensor:
    return tf.reshape(x, [-1, tf.shape(x)[-1]])


def _normalize(x: Tensor, batch: Tensors) -> Tensor:
    """`batch` is the mean, the factor, the bias and the deviation."""
    return (x - batch[0]) * batch[1] + batch[2]


@XlaFunction
def _normalize_and_round(
    scheme: Scheme, activation: str, eps: float, momentum: float, x: Tensor, norm: Tensors, stored: Tensors
) -> Any:
    rows = _rows(x)
    samples, mean = tf.cast(tf.shape(rows)[0], tf.float32), tf.reduce_mean(rows, 0)
    variance = tf.reduce_mean(tf.square(rows - mean), 0)
    deviation = tf.sqrt(variance + eps)
    batch = mean, norm[0] / deviation, norm[1], deviation
    new_variance = norm[3] + (variance * samples / (samples - 1.0) - norm[3]) * momentum
    moves = tf.math.is_finite(new_variance)
    running = tf.where(moves, norm[2] + (mean - norm[2]) * momentum, norm[2]), tf.where(moves, new_variance, norm[3])
    # BatchNorm is monotonic in each channel, so the extremes of its output follow from those of its input.
    ends = _normalize(tf.stack([tf.reduce_min(rows, 0), tf.reduce_max(rows, 0)]), batch)
    scale, zero_point, factor, kept = _next_grid(
        scheme, x, stored, lambda: ranges.measure(scheme, _activated(activation, ends))
    )
    grid = scale, affine.reciprocal(scale), zero_point
    return (_round(scheme, activation, _normalize(x, batch), grid)[0], batch, grid, factor), running, kept


@XlaFunction
def _norm_gradients(
    scheme: Scheme, activation: str, grad: Tensor, x: Tensor, batch: Tensors, grid: Tensors, factor: Tensor
) -> Any:
    mean, gain, _, deviation = batch
    rows, grad = _rows(x), _rows(grad)
    samples, values = tf.cast(tf.shape(rows)[0], tf.float32), _normalize(rows, batch)
    passed = tf.where(_round(scheme, activation, values, grid)[1], grad, 0.0)
    bias_grad = tf.reduce_sum(passed, 0)
    weight_grad = (tf.reduce_sum(passed * rows, 0) - mean * bias_grad) / deviation  # XLA would store rows - mean
    x_grad = passed * gain - (rows - mean) * (gain * weight_grad / (samples * deviation)) - gain * bias_grad / samples
    step_grad = None if factor is None else tf.reduce_sum(grad * _slopes(scheme, activation, values, grid)) * factor
    return tf.reshape(x_grad, tf.shape(x)), weight_grad, bias_grad, step_grad


def _with_norm_gradients(scheme: Scheme, activation: str, norm: Norm, inputs: Tensors, rounded: Any) -> Tensor:
    y, batch, grid, factor = rounded

    def second_order(grad: Tensor, sources: Tensors, upstream: Any) -> Any:
        with tf.GradientTape() as outer:
            outer.watch([grad, *sources])
            with tf.GradientTape() as inner:
                inner.watch(sources)
                x, weight, bias = sources
                # Given its mode as a tensor, batch_norm is composed from primitives, and so has derivatives of any
                # order.
                y = batch_norm(x, (weight, bias, bias, weight), tf.constant(True), norm.eps, 0.0, "BatchNorm")[0]
                y = tf.where(_round(scheme, activation, _normalize(x, batch), grid)[1], y, 0.0)
            first = inner.gradient(y, sources, grad)
        return outer.gradient(first, [grad, *sources], tuple(upstream))

    @tf.custom_gradient
    def gradients(grad: Tensor, *sources: Tensor) -> tuple[Any, Function]:
        found = _norm_gradients(scheme, activation, *_detached((grad, sources[0])), batch, grid, factor)
        grads = [shaped(value, source) for value, source in zip(found, inputs, strict=True) if value is not None]
        return grads, lambda *upstream: second_order(grad, sources, upstream[:3])

    @tf.custom_gradient
    def normalized(*sources: Tensor) -> tuple[Tensor, Function]:
        return tf.identity(shaped(y, sources[0])), lambda grad: gradients(tf.convert_to_tensor(grad), *inputs[:3])

    return normalized(*inputs[: 3 if factor is None else 4])
