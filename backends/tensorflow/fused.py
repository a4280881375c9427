"""The composed definitions as XLA islands: one pass each, inside eager code or a plain graph."""

from typing import Any

from multiquant.contract import Function, Tensor
from multiquant.quant import affine, statistics

from .framework import tf

# Below this many values, entering XLA costs more than fusing saves.
_WORTHWHILE = 16384


class Island:
    """A function compiled once for each number of axes, so that new sizes need no new trace."""

    def __init__(self, function: Function) -> None:
        self._function = function
        self._traced: dict[tuple[Any, ...], Function] = {}

    def __call__(self, *args: Any) -> Any:
        tensors = [arg for arg in args if tf.is_tensor(arg)]
        key = tuple((arg.dtype, arg.ndim) if tf.is_tensor(arg) else arg for arg in args)
        if key not in self._traced:
            self._traced[key] = self._trace(key)
        return self._traced[key](*tensors)

    def _trace(self, key: tuple[Any, ...]) -> Function:
        def run(*tensors: Tensor) -> Any:
            remaining = iter(tensors)
            return self._function(*[next(remaining) if isinstance(item, tuple) else item for item in key])

        specs = [tf.TensorSpec([None] * item[1], item[0]) for item in key if isinstance(item, tuple)]
        with tf.init_scope():
            return tf.function(run, jit_compile=True, autograph=False).get_concrete_function(*specs)


def _values_and_mask(*args: Any) -> tuple[Tensor, Tensor]:
    y, inside = affine.values_and_mask(*args)
    return y, tf.cast(inside, tf.uint8)


def _mask(grad: Tensor, inside: Tensor) -> Tensor:
    return tf.where(inside > 0, grad, 0.0)


def _weighted_slope(grad: Tensor, x: Tensor, inverse: Tensor, *rest: Any) -> Tensor:
    weighted = grad * affine.scale_slope(x, inverse, *rest)
    axes = tf.raw_ops.BroadcastGradientArgs(s0=tf.shape(x), s1=tf.shape(inverse))[1]
    return tf.reshape(tf.reduce_sum(weighted, axes), tf.shape(inverse))


_forward = Island(_values_and_mask)
_input_gradient = Island(_mask)
_scale_gradient = Island(_weighted_slope)
_finite_range = Island(statistics.composed_finite_range)


def fuses(x: Tensor) -> bool:
    size = x.shape.num_elements()
    return x.shape.rank is not None and (size is None or size >= _WORTHWHILE)


def fake_quant(
    x: Tensor, scale: Tensor, zero_point: Tensor, draw: Tensor, qmin: float, qmax: float, learn: bool
) -> Tensor:
    zero_point = tf.stop_gradient(zero_point)

    @tf.custom_gradient
    def quantize(x: Tensor, scale: Tensor) -> tuple[Tensor, Function]:
        x, scale = tf.stop_gradient(x), tf.stop_gradient(scale)
        rest = (affine.reciprocal(scale), zero_point, draw, qmin, qmax)
        y, inside = _forward(x, scale, *rest)

        def backward(grad: Tensor) -> tuple[Tensor, Tensor]:
            grad = tf.convert_to_tensor(grad)
            # Flat, since XLA vectorises a short last axis poorly.
            x_grad = tf.reshape(_input_gradient(tf.reshape(grad, [-1]), tf.reshape(inside, [-1])), tf.shape(grad))
            return _shaped(x_grad, x.shape), _shaped(_scale_gradient(grad, x, *rest), scale.shape) if learn else None

        return _shaped(y, x.shape), backward

    return quantize(x, scale)


def finite_range(blocks: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    shape = tf.TensorShape([blocks.shape[0], 1, blocks.shape[2]])
    low, high, found = _finite_range(blocks)
    return _shaped(low, shape), _shaped(high, shape), _shaped(found, shape)


def _shaped(x: Tensor, shape: Any) -> Tensor:
    x.set_shape(shape)
    return x
