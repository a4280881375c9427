"""Runs the numba kernels as gradient functions, on zero-copy views of MindSpore's tensors."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from multiquant.backend_api import Array, Tensor, Variable
from multiquant.kernels.fused import composed_norm_gradients

from . import nchw_views
from .framework import GradientFunction, mint, ms, records_gradients

openmp = None  # MindSpore's thread pool takes no outside work, and a second pool would compete with it
as_stored, channels_last = nchw_views.as_stored, nchw_views.channels_last
_LARGE = 2**20


def empty(shape: tuple[int, ...]) -> Array:
    """Large arrays come from MindSpore's pool. That never shrinks, so other memory would add to the peak."""
    return mint.empty(shape, dtype=ms.float32).asnumpy() if math.prod(shape) >= _LARGE else np.empty(shape, np.float32)


def view(x: Tensor) -> Array:
    return np.asarray(x.asnumpy(), order="C")


def memory(variables: Sequence[Variable]) -> list[Array] | None:
    if not all([item.dtype == ms.float32 and item.device == "CPU" for item in variables]):
        return None
    arrays = [item.asnumpy() for item in variables]
    is_own = all([array.ctypes.data == item.data_ptr() for array, item in zip(arrays, variables, strict=True)])
    return arrays if is_own else None


def tensor(array: Array) -> Tensor:
    return ms.Tensor.from_numpy(array) if array.ndim else ms.Tensor(array)


# Unlike a Cell with a bprop, these can carry arrays to the backward pass without making them outputs.
class _Round(GradientFunction):
    @staticmethod
    def forward(ctx: Any, round_pass: Any, values: Array, x: Tensor, scale: Tensor) -> Tensor:
        y, inside = round_pass.forward(values)
        ctx.saved = round_pass, inside, values.copy() if ctx.needs_input_grad[3] else None
        return tensor(y)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None, Tensor, Tensor]:
        (round_pass, inside, values), incoming = ctx.saved, view(grad)
        scale_grad = None if values is None else tensor(round_pass.scale_gradient(incoming, values))
        if records_gradients():  # a second derivative is being taken
            return None, None, mint.where(ms.Tensor(inside), grad, 0.0), scale_grad
        masked = round_pass.input_gradient(incoming, inside)
        return None, None, grad if masked is None else tensor(masked), scale_grad


class _Normalize(GradientFunction):
    @staticmethod
    def forward(
        ctx: Any, norm_pass: Any, values: Array, x: Tensor, weight: Tensor, bias: Tensor, step: Tensor
    ) -> Tensor:
        ctx.norm_pass, ctx.learns = norm_pass, step is not None
        ctx.save_for_backward(x, weight, bias)
        return tensor(norm_pass.forward(values))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        grads = [tensor(values) for values in ctx.norm_pass.gradients(view(grad), view(ctx.saved_tensors[0]))]
        if records_gradients():
            grads[:3] = composed_norm_gradients(ctx.norm_pass, grad, *ctx.saved_tensors)
        return None, None, *grads[:3], grads[3] if ctx.learns else None


class _Replace(GradientFunction):
    @staticmethod
    def forward(ctx: Any, values: Array, x: Tensor) -> Tensor:
        return tensor(values)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        return None, grad


round, normalize, replace = _Round.apply, _Normalize.apply, _Replace.apply
