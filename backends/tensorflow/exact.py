"""Exact integer arithmetic on TensorFlow tensors."""

import traceback
from typing import Any

import numpy as np
from keras.src.backend.common.symbolic_scope import in_symbolic_scope
from tensorflow.python.eager import record

from multiquant.backend_api import Array, Flag, Function, Tensor, Variable, backend_of, contract
from multiquant.integer.arithmetic import composed_scale_and_round

from .framework import keras, tf
from .xla_function import XlaFunction

_scale_and_round = XlaFunction(composed_scale_and_round)
_FEW = 64  # so few values may be copied on their way to NumPy


def _evaluating_model() -> Any:
    """The Keras model whose predict or evaluate is tracing, and so will run the graph before anything can train."""
    frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name in ("predict_step", "test_step"))
    return next((model for frame in frames if isinstance(model := frame.f_locals.get("self"), keras.Model)), None)


class _Memory:
    """TensorFlow never writes a buffer that has a second owner, so its address stands for its values."""

    def __init__(self, x: Tensor) -> None:
        self._held, self._key = x, (np.asarray(x).ctypes.data, tuple(x.shape), x.dtype)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Memory) and self._key == other._key


class Exact(contract.Exact):
    HAS_OPEN_SIZES = True
    TRAINING_HINT = (
        "In a training loop of your own, call the model with training=True. "
        "Keras's fit does that only if the model's call method has a training argument."
    )

    def view(self, x: Tensor) -> Array:
        x = tf.convert_to_tensor(x)
        return np.asarray(x) if "CPU" in x.device and x.dtype != tf.bfloat16 else self._ops.to_numpy(x)

    @tf.autograph.experimental.do_not_convert
    def is_zero(self, variable: Variable, in_eval: bool) -> Flag:
        if not tf.executing_eagerly():
            if in_symbolic_scope():  # Keras is only finding shapes
                return False
            with tf.init_scope():
                now = super().is_zero(variable, in_eval) if tf.executing_eagerly() else None
            if now is False:
                return False
            if now and in_eval and (model := _evaluating_model()) is not None:
                # The caller raises. A tf.function whose first trace made variables and raised returns None ever after.
                model.predict_function = model.test_function = None
                return True
        return super().is_zero(variable, in_eval)

    def asserted(self, x: Tensor, wrong: Tensor, message: str) -> Tensor:
        # Without the dependency, a training step could update the weights before it fails.
        with tf.control_dependencies([tf.raw_ops.Assert(condition=~wrong, data=[tf.constant(message)])]):
            return tf.identity(x)

    def place(self, x: Tensor) -> str | None:
        return x.device if tf.executing_eagerly() else None

    def records_gradients(self) -> bool:
        return record.could_possibly_record()

    def stamp(self, x: Tensor) -> Any:
        x = tf.convert_to_tensor(x)
        if "CPU" not in x.device:
            return None
        return _Memory(x) if x.shape.num_elements() > _FEW else super().stamp(x)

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
