"""The numba kernels on torch's CPU tensors, and torch's own BatchNorm and loss."""

from torch.nn import functional

from multiquant.backend_api import Shape, Tensor
from multiquant.kernels.fused import HAS_NUMBA, NumbaKernels

from . import numpy_interop, ops


class Kernels(NumbaKernels):
    interop = numpy_interop

    def fuses(self, x: Tensor) -> bool:
        return HAS_NUMBA and ops.is_concrete(x) and x.numel() > 0

    def batch_norm(self, x: Tensor, state: Shape, eps: float, momentum: float) -> tuple[Tensor, Tensor, Tensor] | None:
        mean, variance = state[2].clone(), state[3].clone()
        rows = ops.nchw(x) if x.ndim == 4 else x.reshape(-1, x.shape[-1])
        y = functional.batch_norm(rows, mean, variance, state[0], state[1], True, momentum, eps)
        return ops.nhwc(y) if x.ndim == 4 else y.reshape(x.shape), mean, variance

    def class_loss(self, log_p: Tensor, labels: Tensor) -> Tensor | None:
        return functional.nll_loss(log_p, labels)
