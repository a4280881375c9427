"""The composed definitions compiled by XLA, each to one pass, for use in eager code or a plain graph."""

from typing import Any

from multiquant.backend_api import Flag, Function, Shape, Tensor, contract
from multiquant.ops import noise
from multiquant.quant import affine, floats, grids, statistics
from multiquant.quant.elements import Element

from . import fused_blocks, fused_layers
from .framework import keras, tf
from .xla_function import XlaFunction, shaped

# Below this many values, entering XLA costs more than fusing saves.
_WORTHWHILE = 16384
_EXPONENT = 0x7F800000  # its bits in a float32


def _values_and_mask(*args: Any) -> tuple[Tensor, Tensor]:
    y, inside = affine.values_and_mask(*args)
    return y, tf.cast(inside, tf.uint8)


def _floats_and_mask(*args: Any) -> tuple[Tensor, Tensor]:
    y, inside = floats.values_and_mask(*args)
    return y, tf.cast(inside, tf.uint8)


def _round_mx(element: Element, blocks: Tensor, draw: Tensor) -> Tensor:
    # The scale needs only the largest finite exponent, and XLA vectorises the maximum of integers far better.
    exponents = tf.bitwise.bitwise_and(tf.bitcast(blocks, tf.int32), _EXPONENT)
    largest = tf.reduce_max(tf.where(exponents == _EXPONENT, 0, exponents), 1, keepdims=True)
    scale = grids.mx_scale(element, tf.bitcast(largest, tf.float32))
    return floats.values_and_mask(element, blocks, scale, affine.reciprocal(scale), draw)[0]


def _masked(grad: Tensor, inside: Tensor) -> Tensor:
    # Flat, since XLA vectorises a short last axis poorly.
    return tf.reshape(_input_gradient(tf.reshape(grad, [-1]), tf.reshape(inside, [-1])), tf.shape(grad))


def _mask(grad: Tensor, inside: Tensor) -> Tensor:
    return tf.where(inside > 0, grad, 0.0)


def _weighted_slope(grad: Tensor, x: Tensor, inverse: Tensor, *rest: Any) -> Tensor:
    weighted = grad * affine.scale_slope(x, inverse, *rest)
    axes = tf.raw_ops.BroadcastGradientArgs(s0=tf.shape(x), s1=tf.shape(inverse))[1]
    return tf.reshape(tf.reduce_sum(weighted, axes), tf.shape(inverse))


_forward = XlaFunction(_values_and_mask)
_clipped_floats = XlaFunction(_floats_and_mask)
_floats = XlaFunction(lambda *args: floats.values_and_mask(*args)[0])
_mx = XlaFunction(_round_mx)
_input_gradient = XlaFunction(_mask)
_scale_gradient = XlaFunction(_weighted_slope)
_finite_range = XlaFunction(statistics.composed_finite_range)
_stays = XlaFunction(lambda like, draw, p: noise.uniform(like, draw) >= p)


class Kernels(contract.Kernels):
    fused_activations = staticmethod(fused_layers.activations)
    fused_tracking = staticmethod(fused_layers.tracking)
    fused_weights = staticmethod(fused_layers.weights)

    def fuses(self, x: Tensor) -> bool:
        size = x.shape.num_elements()
        return x.shape.rank is not None and (size is None or size >= _WORTHWHILE)

    def power_below(self, x: Tensor, least: float) -> Tensor | None:
        return tf.maximum(tf.bitcast(tf.bitwise.bitwise_and(tf.bitcast(x, tf.int32), _EXPONENT), tf.float32), least)

    def cumsum(self, x: Tensor, axis: int) -> Tensor:
        return tf.cumsum(x, axis)

    def with_logits(self, y: Tensor, logits: Tensor, op: str, training: Flag) -> Tensor:
        """Without the logits, Keras's cross-entropy clips `y`, and a confident mistake gets no gradient."""
        if training is False:  # eval mode is scored on the rounded probabilities that ship
            return y
        if training is not True:
            p = tf.clip_by_value(tf.cast(y, tf.float32), keras.config.epsilon(), 1 - keras.config.epsilon())
            logits = tf.where(
                training, logits, tf.cast(tf.math.log(p if op == "softmax" else p / (1 - p)), logits.dtype)
            )
        y._keras_logits = logits
        return y

    def fused_fake_quant(
        self, x: Tensor, scale: Tensor, zero_point: Tensor, draw: Tensor, qmin: float, qmax: float, learn: bool
    ) -> Tensor:
        zero_point = tf.stop_gradient(zero_point)

        @tf.custom_gradient
        def quantize(x: Tensor, scale: Tensor) -> tuple[Tensor, Function]:
            x, scale = tf.stop_gradient(x), tf.stop_gradient(scale)
            rest = (affine.reciprocal(scale), zero_point, draw, qmin, qmax)
            y, inside = _forward(x, scale, *rest)

            def backward(grad: Tensor) -> tuple[Tensor, Tensor]:
                grad = tf.convert_to_tensor(grad)
                x_grad = _masked(grad, inside)
                return shaped(x_grad, x), shaped(_scale_gradient(grad, x, *rest), scale) if learn else None

            return shaped(y, x), backward

        return quantize(x, scale)

    def fused_float_quant(
        self, element: Element, x: Tensor, scale: Tensor, inverse: Tensor, draw: Tensor, clips: bool
    ) -> Tensor | None:
        rest = tf.stop_gradient(scale), tf.stop_gradient(inverse), draw

        @tf.custom_gradient
        def quantize(x: Tensor) -> tuple[Tensor, Function]:
            if not clips:
                return shaped(_floats(element, tf.stop_gradient(x), *rest), x), lambda grad: grad
            y, inside = _clipped_floats(element, tf.stop_gradient(x), *rest)
            return shaped(y, x), lambda grad: shaped(_masked(tf.convert_to_tensor(grad), inside), x)

        return quantize(x)

    def fused_mx_quant(self, element: Element, blocks: Tensor, draw: Tensor) -> Tensor | None:
        @tf.custom_gradient
        def quantize(x: Tensor) -> tuple[Tensor, Function]:
            return shaped(_mx(element, tf.stop_gradient(x), draw), x), lambda grad: grad

        return quantize(blocks)

    def fused_finite_range(self, blocks: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        like = tf.TensorSpec([blocks.shape[0], 1, blocks.shape[2]])
        if like.shape.num_elements() == 1:
            ends = fused_layers.whole_range(blocks, lambda: tuple(tf.reshape(x, []) for x in _finite_range(blocks)))
            low, high, found = (tf.reshape(x, like.shape) for x in ends)
        else:
            low, high, found = _finite_range(blocks)
        return shaped(low, like), shaped(high, like), shaped(found, like)

    def dropout_mask(self, like: Tensor, draw: Tensor, p: float) -> Tensor | None:
        return shaped(_stays(tf.stop_gradient(like), draw, p), like) if self.fuses(like) else None

    def gelu(self, x: Tensor) -> Tensor | None:
        return fused_blocks.gelu(x) if x.dtype == tf.float32 and self.fuses(x) else None

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor | None:
        fits = bias is not None and x.dtype == tf.float32 and self.fuses(x)
        return fused_blocks.layer_norm(x, weight, tf.convert_to_tensor(bias), eps) if fits else None

    def batch_norm(self, x: Tensor, state: Shape, eps: float, momentum: float) -> tuple[Tensor, Tensor, Tensor] | None:
        if x.ndim != 4:
            return None
        weight, bias, mean, variance = state
        y, *batch = tf.raw_ops.FusedBatchNormV3(x=x, scale=weight, offset=bias, mean=[], variance=[], epsilon=eps)
        new_mean, new_variance = tf.stop_gradient(batch[0]), tf.stop_gradient(batch[1])
        return y, mean + (new_mean - mean) * momentum, variance + (new_variance - variance) * momentum
