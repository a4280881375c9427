"""The reference for values. It has no gradients."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from multiquant.backend_api import Array, Function, Pairs, Shape, Tensor
from multiquant.backend_api.operands import number_dtype, plain_array

# The frameworks make NaN and infinity without a warning, and so does this backend.
_quiet = np.errstate(all="ignore")


def asarray(value: Any, like: Tensor = None) -> Tensor:
    if isinstance(value, (np.ndarray, np.generic)) and value.dtype.kind in "biuf":
        return np.asarray(value)
    if isinstance(value, (int, float)):
        return np.asarray(value, number_dtype(value, dtype(like) if hasattr(like, "dtype") else None))
    return plain_array(value)


def to_numpy(x: Tensor) -> Array:
    return np.array(x)


def is_concrete(x: Tensor) -> bool:
    return True


def dtype(x: Tensor) -> str:
    return x.dtype.name


@_quiet
def cast(x: Tensor, dtype: str) -> Tensor:
    return x.astype(dtype, copy=False)


def shape(x: Tensor) -> Shape:
    return x.shape


def arange(size: Any, like: Tensor) -> Tensor:
    return np.arange(size, dtype=np.int64)


_erf = np.vectorize(math.erf, otypes=[np.float64])


def _gelu(x: Tensor) -> Tensor:
    return (x * (1 + _erf(x / math.sqrt(2))) / 2).astype(x.dtype)


_UNARY: dict[str, Function] = {
    "relu": lambda x: np.maximum(x, 0),
    "relu6": lambda x: np.clip(x, 0, 6),
    "gelu": _gelu,
    "erf": lambda x: _erf(x).astype(x.dtype),
    "silu": lambda x: x / (1 + np.exp(-x)),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "round": np.rint,
    **{name: getattr(np, name) for name in ("tanh", "exp", "log", "sin", "cos", "sqrt", "abs", "sign", "floor")},
    "isnan": np.isnan,
    "isfinite": np.isfinite,
}
_BITWISE: dict[str, Function] = {"and": np.bitwise_and, "xor": np.bitwise_xor, "shift_right": np.right_shift}


@_quiet
def unary(name: str, x: Tensor) -> Tensor:
    return _UNARY[name](x)


def bitwise(name: str, x: Tensor, other: Any) -> Tensor:
    return _BITWISE[name](x, other)


@_quiet
def divide(a: Tensor, b: Tensor) -> Tensor:
    return a / b


@_quiet
def exact_sqrt(x: Tensor) -> Tensor:
    return np.sqrt(x)


def optimization_barrier(x: Tensor) -> Tensor:
    return x


def where(condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return np.where(condition, a, b)


def update_if(condition: Tensor, update: Function, settings: Any, x: Tensor, state: Shape) -> Any:
    return update(settings, x, state) if condition else state


@_quiet
def reduce(name: str, x: Tensor, axes: tuple[int, ...], keepdims: bool) -> Tensor:
    if name in ("sum", "mean") and x.dtype.kind == "f":
        # NumPy adds along outer axes one by one, which in float32 drifts more than the frameworks do.
        total = np.sum(x, axes, np.float64, keepdims=keepdims)
        return (total if name == "sum" else total / math.prod(x.shape[axis] for axis in axes)).astype(x.dtype)
    return getattr(np, name)(x, axis=axes, keepdims=keepdims)


@_quiet
def softmax(x: Tensor, axis: int, log: bool) -> Tensor:
    shifted = x - x.max(axis, keepdims=True)
    total = np.exp(shifted).sum(axis, keepdims=True)
    return shifted - np.log(total) if log else np.exp(shifted) / total


def sort(x: Tensor, axis: int) -> Tensor:
    return np.sort(x, axis)


def take(table: Tensor, indices: Tensor) -> Tensor:
    return np.take(table, indices, axis=0)


@_quiet
def matmul(a: Tensor, b: Tensor) -> Tensor:
    return a @ b


def reshape(x: Tensor, shape: Shape) -> Tensor:
    return np.reshape(x, shape)


def index(x: Tensor, index: tuple[Any, ...]) -> Tensor:
    return x[index]


def transpose(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    return np.transpose(x, axes)


def concat(tensors: Sequence[Tensor], axis: int) -> Tensor:
    return np.concatenate(tensors, axis)


def pad(x: Tensor, widths: Pairs, value: float) -> Tensor:
    return np.pad(x, widths, constant_values=value) if np.any(widths) else x


def zeros_like(x: Tensor) -> Tensor:
    return np.zeros_like(x)


def _windows(x: Tensor, size: Shape, stride: Shape, dilation: Shape) -> Tensor:
    """A view of shape (batch, height, width, channels, window height, window width)."""
    extent = [(length - 1) * step + 1 for length, step in zip(size, dilation, strict=True)]
    view = np.lib.stride_tricks.sliding_window_view(x, tuple(extent), axis=(1, 2))
    return view[:, :: stride[0], :: stride[1], :, :: dilation[0], :: dilation[1]]


def _taps(windows: Tensor) -> Iterator[tuple[tuple[int, ...], Tensor]]:
    for position in np.ndindex(windows.shape[-2:]):
        yield position, windows[..., position[0], position[1]]


@_quiet
def conv2d(x: Tensor, weight: Tensor, stride: Shape, padding: Pairs, dilation: Shape, groups: int) -> Tensor:
    windows = _windows(pad(x, ((0, 0), *padding, (0, 0)), 0), weight.shape[:2], stride, dilation)
    inputs, outputs = weight.shape[2:]
    if inputs == 1 and groups > 1:
        return sum(np.repeat(tap, outputs // groups, -1) * weight[position][0] for position, tap in _taps(windows))
    rows = math.prod(windows.shape[:3])
    parts = [
        np.moveaxis(part, 3, 5).reshape(rows, math.prod(kernel.shape[:3])) @ kernel.reshape(-1, kernel.shape[3])
        for part, kernel in zip(np.split(windows, groups, 3), np.split(weight, groups, 3), strict=True)
    ]
    return (parts[0] if groups == 1 else np.concatenate(parts, 1)).reshape(*windows.shape[:3], outputs)


@_quiet
def pool2d(name: str, x: Tensor, size: Shape, stride: Shape) -> Tensor:
    taps = [tap for _, tap in _taps(_windows(x, size, stride, (1, 1)))]
    return np.max(taps, axis=0) if name == "max" else np.mean(taps, axis=0)


def stop_gradient(x: Tensor) -> Tensor:
    return x


def straight_through(value: Tensor, surrogate: Tensor) -> Tensor:
    return value


def clip_gradient(x: Tensor) -> Tensor:
    return x
