"""Primitives on MindSpore tensors. `mindspore.jit` reads all of this as source."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from multiquant.backend_api import Array, Function, Pairs, Shape, Tensor, is_float, static
from multiquant.backend_api.operands import number_dtype, plain_array

from . import nchw_views, precision
from .framework import is_compiling, mint, ms, nn
from .framework import ops as native

_NAMES = ("float32", "int64", "bool", "float64", "int32", "float16", "bfloat16", "int16", "int8", "uint8")
_DTYPES = {name: getattr(ms, name) for name in (*_NAMES, "uint16", "uint32", "uint64")}


@static
def _constant(value: Any) -> Tensor:
    return ms.Tensor(plain_array(value).copy())


@static
def _dtype_name(kind: Any) -> str:
    return str(kind).lower()


def asarray(value: Any, like: Tensor = None) -> Tensor:
    if isinstance(value, ms.Tensor):
        return value
    if isinstance(value, (int, float)):
        return ms.Tensor(value, _DTYPES[number_dtype(value, dtype(like) if isinstance(like, ms.Tensor) else None)])
    return _constant(value)


def to_numpy(x: Tensor) -> Array:
    return np.array((x.float() if x.dtype == ms.bfloat16 else x).asnumpy())


def is_concrete(x: Tensor) -> bool:
    return not is_compiling()


def dtype(x: Tensor) -> str:
    return _dtype_name(x.dtype)


def cast(x: Tensor, dtype: str) -> Tensor:
    return x if x.dtype == _DTYPES[dtype] else native.cast(x, _DTYPES[dtype])


def shape(x: Tensor) -> Shape:
    return x.shape


def arange(size: Any, like: Tensor) -> Tensor:
    return native.arange(0, size, 1, dtype=ms.int64)


def _keep_nan(x: Tensor, y: Tensor) -> Tensor:
    return mint.where(native.isnan(x), native.stop_gradient(x), y)


def _relu(x: Tensor) -> Tensor:
    # MindSpore's ReLU turns NaN into 0. Searching for a NaN is quicker than always selecting.
    if is_compiling() or x.device != "CPU" or x.dtype != ms.float32:
        return _keep_nan(x, native.relu(x))
    return _keep_nan(x, native.relu(x)) if np.isnan(x.asnumpy().min(initial=0)) else native.relu(x)


def _tanh(x: Tensor) -> Tensor:
    # MindSpore's tanh is a rational approximation that is off by 1e-4 towards the tails.
    return mint.where(native.abs(x) > 2.0, native.sigmoid(x * 2.0) * 2.0 - 1.0, native.tanh(x))


def _relu6(x: Tensor) -> Tensor:
    return mint.where(x <= 0, 0.0, mint.where(x >= 6, 6.0, x))


def _gelu(x: Tensor) -> Tensor:
    return x * (native.erf(x * math.sqrt(0.5)) + 1.0) * 0.5


def _sign(x: Tensor) -> Tensor:
    return _keep_nan(x, native.sign(x))


def _silu(x: Tensor) -> Tensor:
    return x * native.sigmoid(x)


_UNARY = {
    "relu": _relu,
    "tanh": _tanh,
    "relu6": _relu6,
    "gelu": _gelu,
    "sign": _sign,
    "silu": _silu,
    **{name: getattr(native, name) for name in ("sigmoid", "exp", "log", "sin", "cos", "erf", "sqrt", "abs")},
    **{name: getattr(native, name) for name in ("round", "floor", "isnan", "isfinite")},
}
_BITWISE = {"and": native.BitwiseAnd(), "xor": native.BitwiseXor(), "shift_right": native.RightShift()}


def unary(name: str, x: Tensor) -> Tensor:
    if is_compiling():
        return _UNARY[name](x)
    stored, is_nchw = nchw_views.as_stored(x)
    return nhwc(_UNARY[name](stored)) if is_nchw else _UNARY[name](x)


def bitwise(name: str, x: Tensor, other: Any) -> Tensor:
    return _BITWISE[name](x, asarray(other, x))


def divide(a: Tensor, b: Tensor) -> Tensor:
    return a / b


def exact_sqrt(x: Tensor) -> Tensor:
    return native.sqrt(x)


def optimization_barrier(x: Tensor) -> Tensor:
    return x


def where(condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return mint.where(condition, a, b)


def update_if(condition: Tensor, update: Function, settings: Any, x: Tensor, state: Shape) -> Any:
    if condition:
        return update(settings, x, state)
    return state


_REDUCE = {"sum": native.sum, "mean": native.mean, "min": native.amin, "max": native.amax}


def reduce(name: str, x: Tensor, axes: tuple[int, ...], keepdims: bool) -> Tensor:
    result = _REDUCE[name](x, axes, keepdims)
    if name in ("min", "max") and is_float(dtype(x)):  # MindSpore's kernels drop NaN
        return mint.where(native.any(native.isnan(x), axes, keepdims), math.nan, result)
    return result


def softmax(x: Tensor, axis: int, log: bool) -> Tensor:
    return native.log_softmax(x, axis) if log else native.softmax(x, axis)


def sort(x: Tensor, axis: int) -> Tensor:
    return native.sort(x, axis)[0]


def take(table: Tensor, indices: Tensor) -> Tensor:
    return native.gather(table, indices, 0)


def matmul(a: Tensor, b: Tensor) -> Tensor:
    if not is_compiling():
        a, b = precision.operands(a, b)
    return native.matmul(a, b)


def reshape(x: Tensor, shape: Shape) -> Tensor:
    return native.reshape(x, shape)


def index(x: Tensor, index: tuple[Any, ...]) -> Tensor:
    # On a CPU, the gradient of a slice with a step fails on the inner axes. That of a gather works.
    plain, steps = _without_steps(index)
    x = x[plain]
    for axis, step in steps:
        x = native.gather(x, native.arange(0, x.shape[axis], step), axis)
    return x


@static
def _without_steps(index: tuple[Any, ...]) -> tuple[tuple[Any, ...], Pairs]:
    axes = [item for item in index if not isinstance(item, int)]
    steps = [(axis, item.step) for axis, item in enumerate(axes) if item is not None and (item.step or 1) > 1]
    return tuple([slice(item.start, item.stop) if isinstance(item, slice) else item for item in index]), tuple(steps)


def transpose(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    return native.transpose(x, axes)


def concat(tensors: Sequence[Tensor], axis: int) -> Tensor:
    return native.concat(tuple(tensors), axis)


def pad(x: Tensor, widths: Pairs, value: float) -> Tensor:
    # By concatenation, since the padding operator takes only some ranks and dtypes.
    for axis in range(len(widths)):
        before, after = widths[axis]
        parts = [x]
        if before > 0:
            parts = [native.full(x.shape[:axis] + (before,) + x.shape[axis + 1 :], value, dtype=x.dtype)] + parts
        if after > 0:
            parts = parts + [native.full(x.shape[:axis] + (after,) + x.shape[axis + 1 :], value, dtype=x.dtype)]
        if len(parts) > 1:
            x = concat(parts, axis)
    return x


def zeros_like(x: Tensor) -> Tensor:
    return native.zeros_like(x)


# The CPU kernels take only channels first.
def nchw(x: Tensor) -> Tensor:
    if is_compiling():
        return native.transpose(x, (0, 3, 1, 2))
    stored, is_nchw = nchw_views.as_stored(x)
    return stored if is_nchw else native.transpose(x, (0, 3, 1, 2))


def nhwc(x: Tensor) -> Tensor:
    return native.transpose(x, (0, 2, 3, 1)) if is_compiling() else nchw_views.channels_last(x)


def conv2d(x: Tensor, weight: Tensor, stride: Shape, padding: Pairs, dilation: Shape, groups: int) -> Tensor:
    if not is_compiling():
        x, weight = precision.operands(x, weight)
    (top, bottom), (left, right) = padding
    if top != bottom or left != right:
        x, top, left = pad(x, ((0, 0),) + padding + ((0, 0),), 0.0), 0, 0
    kernel = native.transpose(weight, (3, 2, 0, 1))
    y = native.conv2d(nchw(x), kernel, None, stride, "pad", (top, left), dilation, groups)
    return nhwc(y)


def pool2d(name: str, x: Tensor, size: Shape, stride: Shape) -> Tensor:
    pool = native.MaxPool(size, stride) if name == "max" else native.AvgPool(size, stride)
    return nhwc(pool(nchw(x)))


def stop_gradient(x: Tensor) -> Tensor:
    return native.stop_gradient(x)


class _StraightThrough(nn.Cell):
    def construct(self, value: Tensor, surrogate: Tensor) -> Tensor:
        return value * 1

    def bprop(self, value: Tensor, surrogate: Tensor, out: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
        return native.zeros_like(value), grad


_straight_through = _StraightThrough()


def straight_through(value: Tensor, surrogate: Tensor) -> Tensor:
    value = native.stop_gradient(value)
    if not is_compiling():
        return _straight_through(value, surrogate)
    # A compiled backward pass mixes up the outputs of different calls of one cell with a bprop, so use a sum. It is
    # exact for a finite surrogate. One that is not finite keeps its gradient only if it equals the value.
    fixed = native.stop_gradient(surrogate)
    passed = mint.where((fixed == value) | (native.isnan(fixed) & native.isnan(value)), surrogate, value)
    return mint.where(native.isfinite(fixed), value + (surrogate - fixed), passed)


class _ClipGradient(nn.Cell):
    def construct(self, x: Tensor) -> Tensor:
        return x * 1

    def bprop(self, x: Tensor, out: Tensor, grad: Tensor) -> tuple[Tensor]:
        return (mint.where(grad < -1, -1.0, mint.where(grad > 1, 1.0, grad)),)


_clip_gradient = _ClipGradient()


def clip_gradient(x: Tensor) -> Tensor:
    return _clip_gradient(x)
