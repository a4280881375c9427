"""Storage for fixed-point recorders and variables: TensorFlow variables that a graph can write and no layer tracks."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from multiquant.backend_api import Shape, Tensor, contract

from .framework import tf


class _Kept:
    def __init__(self, value: Tensor, shape: Shape) -> None:
        self.variable = _variable(value, shape)
        self.waits: Any = None  # a variable that is true until the graph has run and given the first value


def _unshared(value: Any) -> Any:
    """TensorFlow takes over the memory of an array that is aligned to 64 bytes, and its owner may write to it later."""
    return value.copy() if isinstance(value, np.ndarray) else value


def _variable(value: Any, shape: Shape) -> Any:
    # Only a function's first trace may create variables, even under init_scope. Another thread is outside all traces.
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(tf.Variable, _unshared(value), trainable=False, shape=tf.TensorShape(shape)).result()


class Storage(contract.Storage):
    @tf.autograph.experimental.do_not_convert
    def keep(self, value: Tensor, shape: Shape) -> _Kept:
        if not tf.is_symbolic_tensor(value):
            return _Kept(value, shape)
        kept = _Kept(np.zeros([size or 0 for size in value.shape], value.dtype.as_numpy_dtype), shape)
        kept.waits = _variable(True, ())
        self.start(kept, value)
        return kept

    @tf.autograph.experimental.do_not_convert
    def start(self, kept: _Kept, value: Tensor) -> None:
        if kept.waits is not None and kept.variable.shape.is_compatible_with(value.shape):
            self.replace(kept, tf.cond(kept.waits.read_value(), lambda: tf.identity(value), kept.variable.read_value))

    def read(self, kept: _Kept) -> Tensor:
        return tf.stop_gradient(kept.variable.read_value())

    def replace(self, kept: _Kept, value: Tensor) -> _Kept:
        kept.variable.assign(tf.stop_gradient(_unshared(value)))
        if kept.waits is not None:
            kept.waits.assign(False)
        return kept

    def is_eager(self, x: Tensor) -> bool:
        return tf.executing_eagerly()

    def fail_later_if(self, wrong: Tensor, message: str, values: Sequence[Tensor]) -> None:
        tf.raw_ops.Assert(condition=~tf.reduce_any(wrong), data=[tf.constant(message), *values])
