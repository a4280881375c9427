"""Exact integer arithmetic on TensorFlow tensors."""

from tensorflow.python.eager import record

from multiquant.backend_api import Array, Function, Tensor, backend_of, contract
from multiquant.integer.arithmetic import composed_scale_and_round

from .framework import tf
from .xla_function import XlaFunction

_scale_and_round = XlaFunction(composed_scale_and_round)


class Exact(contract.Exact):
    def place(self, x: Tensor) -> str | None:
        return x.device if tf.executing_eagerly() else None

    def records_gradients(self) -> bool:
        return record.could_possibly_record()

    def constant(self, array: Array, like: Tensor) -> Tensor:
        with tf.device(like.device):
            return tf.constant(array)

    def product(self, function: Function, x: Tensor, weight: Tensor) -> Tensor:
        if "CPU" in x.device:
            return function(x, weight)
        # cuDNN may convolve by Winograd's method or by FFT, whose errors only float64 keeps below one half.
        return tf.cast(tf.math.rint(function(tf.cast(x, tf.float64), tf.cast(weight, tf.float64))), tf.float32)

    def scale_and_round(self, x: Tensor, bias: Tensor, factor: Tensor, low: float, high: float) -> Tensor | None:
        return _scale_and_round(x, bias, factor, low, high) if backend_of(x).fuses(x) else None
