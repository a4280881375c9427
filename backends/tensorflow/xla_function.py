"""Functions that XLA compiles, inside eager code or a plain graph."""

from typing import Any

from multiquant.backend_api import Function, Tensor

from .framework import tf


class XlaFunction:
    """A function that XLA compiles. It is traced once for each rank, so that new sizes need no new trace.

    Its arguments are tensors, hashable settings, and tuples of those.
    """

    def __init__(self, function: Function) -> None:
        self._function = function
        self._traced: dict[tuple[Any, ...], Function] = {}

    def __call__(self, *args: Any) -> Any:
        tensors: list[Tensor] = []
        key = _described(args, tensors)
        if key not in self._traced:
            self._traced[key] = self._trace(key, tensors)
        return self._traced[key](*tensors)

    def _trace(self, key: tuple[Any, ...], tensors: list[Tensor]) -> Function:
        def run(*tensors: Tensor) -> Any:
            return self._function(*_filled(key, iter(tensors)))

        specs = [tf.TensorSpec([None] * x.shape.rank, x.dtype) for x in tensors]
        with tf.init_scope():
            return tf.function(run, jit_compile=True, autograph=False).get_concrete_function(*specs)


def _described(value: Any, tensors: list[Tensor]) -> Any:
    if tf.is_tensor(value):
        tensors.append(value)
        return f"tensor {value.dtype.name} {value.shape.rank}"
    return tuple([_described(item, tensors) for item in value]) if isinstance(value, tuple) else value


def _filled(key: Any, tensors: Any) -> Any:
    if isinstance(key, tuple):
        return tuple([_filled(item, tensors) for item in key])
    return next(tensors) if isinstance(key, str) and key.startswith("tensor ") else key


def shaped(x: Tensor, like: Any) -> Tensor:
    """Give an XLA function's result the static shape of `like`. The function was traced without sizes."""
    x.set_shape(like.shape)
    return x
