"""Primitives on TensorFlow tensors."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from multiquant._base import InvalidType
from multiquant.backend_api import Array, Function, Pairs, Shape, Tensor
from multiquant.backend_api.operands import number_dtype, plain_array

from .framework import keras, tf


def asarray(value: Any, like: Tensor = None) -> Tensor:
    if isinstance(value, tf.Tensor):
        return value
    if isinstance(value, (int, float)):
        return tf.constant(value, number_dtype(value, dtype(like) if hasattr(like, "__tf_tensor__") else None))
    if isinstance(value, keras.KerasTensor):
        raise InvalidType(
            "mq.ops and mq.quant take real tensors, but got a symbolic Keras one. "
            "Make the call inside an mq.nn.Module or a Keras layer."
        )
    return tf.convert_to_tensor(value if hasattr(value, "__tf_tensor__") else plain_array(value))


def to_numpy(x: Tensor) -> Array:
    x = asarray(x)
    return np.array((tf.cast(x, tf.float32) if x.dtype == tf.bfloat16 else x).numpy())


def is_concrete(x: Tensor) -> bool:
    return tf.executing_eagerly() and "CPU" in x.device


def dtype(x: Tensor) -> str:
    return tf.as_dtype(x.dtype).name


def cast(x: Tensor, dtype: str) -> Tensor:
    return x if x.dtype == dtype else tf.cast(x, dtype)


def shape(x: Tensor) -> Shape:
    sizes = tuple(x.shape)
    if None not in sizes:
        return sizes
    actual = tf.shape(x)
    return tuple([actual[axis] if size is None else size for axis, size in enumerate(sizes)])


def arange(size: Any, like: Tensor) -> Tensor:
    return tf.range(tf.cast(size, tf.int64))


def _relu6(x: Tensor) -> Tensor:
    if tuple(map(int, tf.__version__.split(".")[:2])) >= (2, 22):
        return tf.nn.relu6(x)
    return tf.where(tf.math.is_nan(x), tf.stop_gradient(x), tf.nn.relu6(x))  # an older XLA turns NaN into a number


_UNARY: dict[str, Function] = {
    "relu": tf.nn.relu,
    "relu6": _relu6,
    "gelu": lambda x: tf.nn.gelu(x),  # looked up late, because tracing replaces it
    "silu": lambda x: x * tf.sigmoid(x),
    "round": tf.math.rint,
    "sign": lambda x: tf.where(tf.math.is_nan(x), tf.stop_gradient(x), tf.sign(x)),
    "isnan": tf.math.is_nan,
    "isfinite": tf.math.is_finite,
    **{name: getattr(tf.math, name) for name in ("sigmoid", "tanh", "exp", "log", "sqrt", "abs", "floor")},
    **{name: getattr(tf.math, name) for name in ("sin", "cos", "erf")},
}
_BITWISE = {"and": tf.bitwise.bitwise_and, "xor": tf.bitwise.bitwise_xor, "shift_right": tf.bitwise.right_shift}


def unary(name: str, x: Tensor) -> Tensor:
    return _UNARY[name](x)


def bitwise(name: str, x: Tensor, other: Any) -> Tensor:
    return _BITWISE[name](x, asarray(other, x))


def divide(a: Tensor, b: Tensor) -> Tensor:
    # Graphs turn some divisions into a product with the reciprocal. In float64, that still rounds to the same float32.
    return tf.cast(tf.cast(a, tf.float64) / tf.cast(b, tf.float64), tf.float32)


def exact_sqrt(x: Tensor) -> Tensor:
    return tf.cast(tf.sqrt(tf.cast(x, tf.float64)), tf.float32)


def optimization_barrier(x: Tensor) -> Tensor:
    # No optimiser sees through this select, so none folds constants or forms an FMA across it.
    return x if tf.executing_eagerly() else tf.where(tf.math.is_nan(x), tf.constant(math.nan, x.dtype), x)


def where(condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return tf.where(condition, a, b)


def cond(condition: Tensor, if_true: Function, if_false: Function) -> Any:
    """`tf.cond`, kept as one node. By default it is lowered, and then each node of the untaken branch is visited."""
    results = tf.cond(condition, if_true, if_false)
    if not tf.executing_eagerly():
        node = results[0].op.inputs[0].op if results[0].op.type == "Identity" else results[0].op
        if node.type in ("If", "StatelessIf"):
            node._set_attr("_lower_using_switch_merge", tf.compat.v1.AttrValue(b=False))
    return results


def update_if(condition: Tensor, update: Function, settings: Any, x: Tensor, state: Shape) -> Any:
    return cond(condition, lambda: update(settings, x, state), lambda: state)


def reduce(name: str, x: Tensor, axes: tuple[int, ...], keepdims: bool) -> Tensor:
    result = getattr(tf, "reduce_" + name)(x, axes, keepdims)
    if name in ("min", "max") and x.dtype.is_floating:  # XLA drops NaN
        return tf.where(tf.reduce_any(tf.math.is_nan(x), axes, keepdims), asarray(math.nan, x), result)
    return result


def softmax(x: Tensor, axis: int, log: bool) -> Tensor:
    return tf.nn.log_softmax(x, axis) if log else tf.nn.softmax(x, axis)


def sort(x: Tensor, axis: int) -> Tensor:
    return tf.sort(x, axis)


@tf.custom_gradient
def _with_dense_gradient(x: Tensor) -> tuple[Tensor, Function]:
    return tf.identity(x), lambda grad: tf.convert_to_tensor(grad)


def take(table: Tensor, indices: Tensor) -> Tensor:
    return tf.gather(_with_dense_gradient(table), indices)


def matmul(a: Tensor, b: Tensor) -> Tensor:
    return tf.matmul(a, b)


def reshape(x: Tensor, shape: Shape) -> Tensor:
    return tf.reshape(x, shape if len(shape) else tf.constant([], tf.int32))


def index(x: Tensor, index: tuple[Any, ...]) -> Tensor:
    return x[index]


def transpose(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    return tf.transpose(x, axes)


def concat(tensors: Sequence[Tensor], axis: int) -> Tensor:
    return tf.concat(list(tensors), axis)


def pad(x: Tensor, widths: Pairs, value: float) -> Tensor:
    return tf.pad(x, widths, constant_values=tf.cast(value, x.dtype))


def zeros_like(x: Tensor) -> Tensor:
    return tf.zeros_like(x)


def _undilated(weight: Tensor, dilation: Shape) -> Tensor:
    """The same filter with its gaps written out as zeros."""
    height, width, inputs, outputs = weight.shape
    gaps = [(0, 0), (0, dilation[0] - 1), (0, 0), (0, dilation[1] - 1), (0, 0), (0, 0)]
    spread = tf.pad(weight[:, None, :, None], gaps)
    spread = tf.reshape(spread, (height * dilation[0], width * dilation[1], inputs, outputs))
    return spread[: (height - 1) * dilation[0] + 1, : (width - 1) * dilation[1] + 1]


def _dense_conv(x: Tensor, weight: Tensor, stride: Shape, dilation: Shape) -> Tensor:
    if dilation == (1, 1):
        return tf.nn.conv2d(x, weight, stride, "VALID")
    if stride == (1, 1):
        return tf.nn.convolution(x, weight, padding="VALID", dilations=dilation)
    return tf.nn.conv2d(x, _undilated(weight, dilation), stride, "VALID")


def conv2d(x: Tensor, weight: Tensor, stride: Shape, padding: Pairs, dilation: Shape, groups: int) -> Tensor:
    # On a CPU, tf.nn.conv2d has no gradient with groups or dilation unless oneDNN is on.
    widths = [[0, 0], list(padding[0]), list(padding[1]), [0, 0]]
    known = all([isinstance(width, int) for pair in padding for width in pair])
    if groups == 1 and dilation == (1, 1) and known:
        return tf.nn.conv2d(x, weight, stride, widths)
    x = tf.pad(x, widths)
    height, width, inputs, outputs = weight.shape
    if inputs == 1 and groups > 1:
        kernel = _undilated(tf.reshape(weight, (height, width, groups, outputs // groups)), dilation)
        step = math.gcd(*stride)  # depthwise_conv2d needs equal strides
        y = tf.nn.depthwise_conv2d(x, kernel, (1, step, step, 1), "VALID")
        return y if stride[0] == stride[1] else y[:, :: stride[0] // step, :: stride[1] // step]
    pairs = zip(tf.split(x, groups, -1), tf.split(weight, groups, -1), strict=True)
    return tf.concat([_dense_conv(part, kernel, stride, dilation) for part, kernel in pairs], -1)


def pool2d(name: str, x: Tensor, size: Shape, stride: Shape) -> Tensor:
    return (tf.nn.max_pool2d if name == "max" else tf.nn.avg_pool2d)(x, size, stride, "VALID")


def stop_gradient(x: Tensor) -> Tensor:
    return tf.stop_gradient(x)


@tf.custom_gradient
def _straight_through(value: Tensor, surrogate: Tensor) -> tuple[Tensor, Function]:
    return tf.identity(value), lambda grad: (None, grad)


def straight_through(value: Tensor, surrogate: Tensor) -> Tensor:
    return _straight_through(tf.stop_gradient(value), surrogate)


@tf.custom_gradient
def clip_gradient(x: Tensor) -> Tensor:
    return tf.identity(x), lambda grad: tf.clip_by_value(grad, -1, 1)
