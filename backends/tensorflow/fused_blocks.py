"""GELU and LayerNorm as XLA functions. Their gradients are XLA functions too, which TensorFlow can differentiate."""

import math
from typing import Any

from multiquant.backend_api import Function, Tensor

from .framework import tf
from .xla_function import XlaFunction, shaped


def _below(x: Tensor) -> Tensor:
    """The share of a normal distribution that lies below `x`."""
    return 0.5 + 0.5 * tf.math.erf(x * math.sqrt(0.5))


_gelu = XlaFunction(lambda x: x * _below(x))
_gelu_gradient = XlaFunction(lambda grad, x: grad * (_below(x) + x * tf.exp(-0.5 * x * x) / math.sqrt(math.tau)))


@tf.custom_gradient
def gelu(x: Tensor) -> tuple[Tensor, Function]:
    return shaped(_gelu(tf.stop_gradient(x)), x), lambda grad: shaped(_gelu_gradient(tf.convert_to_tensor(grad), x), x)


def _standardized(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    centred = x - tf.reduce_mean(x, -1, keepdims=True)
    factor = tf.math.rsqrt(tf.reduce_mean(tf.square(centred), -1, keepdims=True) + eps)
    return centred * factor, factor


_layer_norm = XlaFunction(lambda x, weight, bias, eps: _standardized(x, eps)[0] * weight + bias)


@XlaFunction
def _norm_gradients(grad: Tensor, x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, ...]:
    (normal, factor), scaled, rows = _standardized(x, eps), grad * weight, list(range(x.ndim - 1))
    mean, along = (tf.reduce_mean(terms, -1, keepdims=True) for terms in (scaled, scaled * normal))
    return (scaled - mean - normal * along) * factor, tf.reduce_sum(grad * normal, rows), tf.reduce_sum(grad, rows)


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    @tf.custom_gradient
    def normalized(*sources: Tensor) -> tuple[Tensor, Function]:
        def backward(grad: Tensor) -> list[Any]:
            return list(map(shaped, _norm_gradients(tf.convert_to_tensor(grad), *sources[:2], eps), sources))

        return shaped(_layer_norm(*map(tf.stop_gradient, sources), eps), sources[0]), backward

    return normalized(x, weight, bias)
