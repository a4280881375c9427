"""Exact integer arithmetic on TensorFlow tensors."""

from typing import TYPE_CHECKING

from tensorflow.python.eager import record

from multiquant.backend_api.contract import Array, Function, Tensor
from multiquant.integer.arithmetic import composed_scale_and_round

from . import fused_ops
from .framework import tf
from .xla_function import XlaFunction

_scale_and_round = XlaFunction(composed_scale_and_round)


def place(x: Tensor) -> str | None:
    return x.device if tf.executing_eagerly() else None


def records_gradients() -> bool:
    return record.could_possibly_record()


def constant(array: Array, like: Tensor) -> Tensor:
    with tf.device(like.device):
        return tf.constant(array)


def product(function: Function, x: Tensor, weight: Tensor) -> Tensor:
    if "CPU" in x.device:
        return function(x, weight)
    # cuDNN may convolve by Winograd's method or by FFT, whose errors only float64 keeps below one half.
    return tf.cast(tf.math.rint(function(tf.cast(x, tf.float64), tf.cast(weight, tf.float64))), tf.float32)


def scale_and_round(x: Tensor, bias: Tensor, factor: Tensor, low: float, high: float) -> Tensor:
    return (_scale_and_round if fused_ops.fuses(x) else composed_scale_and_round)(x, bias, factor, low, high)


if TYPE_CHECKING:
    from multiquant.integer.arithmetic import Exact

    from . import exact

    _: Exact = exact
