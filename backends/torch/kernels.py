"""The numba kernels on torch's CPU tensors, and torch's own norms, attention and loss."""

import torch
from torch.nn import functional

from multiquant.backend_api import Shape, Tensor
from multiquant.kernels.fused import HAS_NUMBA, NumbaKernels

from . import numpy_interop, ops


class Kernels(NumbaKernels):
    interop = numpy_interop

    def fuses(self, x: Tensor) -> bool:
        return HAS_NUMBA and ops.is_concrete(x) and x.numel() > 0 and not ops.in_forward_mode()

    def power_below(self, x: Tensor, least: float) -> Tensor | None:
        if not ops.is_eager() and not torch.compiler.is_compiling():  # tracers and vmap cannot reinterpret bits
            return None
        return (x.view(torch.int32) & 0x7F800000).view(torch.float32).clamp(min=least)

    def batch_norm(self, x: Tensor, state: Shape, eps: float, momentum: float) -> tuple[Tensor, Tensor, Tensor] | None:
        mean, variance = state[2].clone(), state[3].clone()
        rows = ops.nchw(x) if x.ndim == 4 else x.reshape(-1, x.shape[-1])
        y = functional.batch_norm(rows, mean, variance, state[0], state[1], True, momentum, eps)
        return ops.nhwc(y) if x.ndim == 4 else y.reshape(x.shape), mean, variance

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor | None:
        is_alike = bias is None or getattr(bias, "dtype", None) == x.dtype
        return functional.layer_norm(x, weight.shape, weight, bias, eps) if is_alike else None

    def attention(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor, causal: bool, scale: float) -> Tensor | None:
        if scale <= 0 or (mask is not None and mask.ndim < 2):  # some kernels take the root of the scale
            return None
        return functional.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, scale=scale)

    def class_loss(self, log_p: Tensor, labels: Tensor) -> Tensor | None:
        return functional.nll_loss(log_p, labels)
