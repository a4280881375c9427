"""The numba kernels on MindSpore's CPU tensors, and MindSpore's own BatchNorm."""

import functools

from multiquant.backend_api import Shape, Tensor
from multiquant.kernels.fused import HAS_NUMBA, NumbaKernels

from . import numpy_interop
from .framework import is_compiling, ops
from .ops import nchw, nhwc

_batch_norm = functools.cache(lambda eps, momentum: ops.BatchNorm(True, eps, momentum))


class Kernels(NumbaKernels):
    interop = numpy_interop

    def fuses(self, x: Tensor) -> bool:
        return HAS_NUMBA and not is_compiling() and x.size > 0 and x.device == "CPU"

    def batch_norm(self, x: Tensor, state: Shape, eps: float, momentum: float) -> tuple[Tensor, Tensor, Tensor] | None:
        if x.ndim != 4 or is_compiling():
            return None
        mean, variance = state[2] * 1, state[3] * 1  # copies, since the operator writes into them
        y = _batch_norm(eps, momentum)(nchw(x), state[0], state[1], mean, variance)[0]
        return nhwc(y), mean, variance
