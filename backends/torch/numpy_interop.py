"""Runs the numba kernels as autograd functions, on zero-copy views of torch's tensors."""

import ctypes
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from multiquant.backend_api import Array, Tensor, Variable
from multiquant.kernels.fused import composed_norm_gradients

from .openmp import entry_and_threads

openmp = entry_and_threads
tensor = torch.from_numpy
_ALIGNMENT = 64


def empty(shape: tuple[int, ...]) -> Array:
    """Allocated by NumPy, which asks for huge pages. It is aligned as torch's memory is, since sums depend on that."""
    memory = np.empty(4 * math.prod(shape) + _ALIGNMENT, np.uint8)
    return np.ndarray(shape, np.float32, memory, -ctypes.addressof(ctypes.c_char.from_buffer(memory.data)) % _ALIGNMENT)


def view(x: Tensor) -> Array:
    x = x.float() if x.dtype is torch.bfloat16 else x  # which NumPy lacks
    return (x.detach() if x.requires_grad else x).contiguous().numpy()


def memory(variables: Sequence[Variable]) -> list[Array] | None:
    if all([item.is_cpu and item.dtype is torch.float32 and item.is_contiguous() for item in variables]):
        return [(item.detach() if item.requires_grad else item).numpy() for item in variables]
    return None


def as_stored(x: Tensor) -> tuple[Tensor, bool]:
    return x, False  # copying to NHWC memory pays, since torch convolves faster on it


def channels_last(x: Tensor) -> Tensor:
    return x


class _Round(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, round_pass: Any, values: Array, x: Tensor, scale: Tensor) -> Tensor:
        y, inside = round_pass.forward(values)
        ctx.round_pass = round_pass
        learns = scale is not None and scale.requires_grad
        ctx.save_for_backward(tensor(inside), x if learns else None)
        return tensor(y)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None, Tensor, Tensor]:
        inside, x = ctx.saved_tensors
        scale_grad = None if x is None else tensor(ctx.round_pass.scale_gradient(view(grad), view(x)))
        if not ctx.needs_input_grad[2]:
            return None, None, None, scale_grad
        if grad.requires_grad or _is_batched(grad):  # as for a second derivative, or a whole Jacobian
            return None, None, torch.where(inside, grad, 0.0), scale_grad
        masked = ctx.round_pass.input_gradient(view(grad), inside.numpy())
        return None, None, grad if masked is None else tensor(masked), scale_grad


def _is_batched(grad: Tensor) -> bool:
    return torch._C._functorch.is_legacy_batchedtensor(grad) or torch._C._functorch.is_batchedtensor(grad)


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, norm_pass: Any, values: Array, x: Tensor, weight: Tensor, bias: Tensor, step: Tensor
    ) -> Tensor:
        ctx.norm_pass = norm_pass
        ctx.save_for_backward(x, weight, bias)
        return tensor(norm_pass.forward(values))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        saved, learns, grads = ctx.saved_tensors, ctx.needs_input_grad[5], [None] * 4
        is_plain = not torch.is_grad_enabled() and not _is_batched(grad)
        if is_plain or learns:
            grads = [tensor(values) for values in ctx.norm_pass.gradients(view(grad), view(saved[0]))]
        if not is_plain:
            grads[:3] = composed_norm_gradients(ctx.norm_pass, grad, *saved)
        return None, None, *grads[:3], grads[3] if learns else None


class _Replace(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Array, x: Tensor) -> Tensor:
        return tensor(values)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        return None, grad


# These skip `Function.apply`'s Python wrapper. It serves only function transforms, which `fuses` has ruled out.
round, normalize, replace = (super(torch.autograd.Function, kind).apply for kind in (_Round, _Normalize, _Replace))
