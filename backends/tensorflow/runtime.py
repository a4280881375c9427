"""Modules and variables on TensorFlow."""

import contextlib
import functools
from typing import Any

from multiquant.backend_api import Array, Tensor, Variable
from multiquant.backend_api.selection import wants_gpu

from . import host
from .framework import keras, tf

HOST: type = host.Host
MODULE_TYPE: type = keras.layers.Layer
is_buffer = host.is_buffer


def version() -> str:
    return str(tf.__version__)


@functools.cache
def devices() -> list[str]:
    return ["cpu", "gpu"] if tf.config.list_physical_devices("GPU") else ["cpu"]


def _placed() -> contextlib.AbstractContextManager[Any]:
    has_gpu = "gpu" in devices()
    return tf.device("/CPU:0") if not wants_gpu(has_gpu) and has_gpu else contextlib.nullcontext()


def tensor(array: Array, like: Variable = None) -> Tensor:
    with _placed():
        return tf.constant(array.copy())


def variable(array: Array, trainable: bool, buffer: bool, like: Variable = None) -> Variable:
    with _placed():
        return host.new_variable(array.copy(), trainable, buffer)


def is_variable(value: Any) -> bool:
    return isinstance(value, keras.Variable)


def is_trainable(variable: Variable) -> bool:
    return variable.trainable


def set_trainable(variable: Variable, trainable: bool) -> None:
    variable.trainable = trainable


def read(variable: Variable) -> Tensor:
    return tf.convert_to_tensor(variable)


def write(variable: Variable, value: Tensor) -> None:
    variable.assign(value)


def has_reached(variable: Variable, level: float) -> bool:
    return tf.executing_eagerly() and "CPU" in (value := read(variable)).device and bool(value.numpy() >= level)


def members(module: Any) -> tuple[dict[str, Variable], dict[str, Any]]:
    if isinstance(module, host.Host):
        items = module._user_attributes()
    else:
        public = {name: value for name, value in vars(module).items() if not name.startswith("_")}
        named = {id(value) for value in public.values()}
        tracked = [*module._trainable_variables, *module._non_trainable_variables, *module._layers]
        items = public | {item.name: item for item in tracked if id(item) not in named}
    return (
        {name: value for name, value in items.items() if is_variable(value)},
        {name: value for name, value in items.items() if isinstance(value, keras.layers.Layer)},
    )


def set_training(module: Any, mode: bool) -> None:
    if isinstance(module, host.Host):  # other Keras layers have no mode of their own
        module._set_training(mode)
