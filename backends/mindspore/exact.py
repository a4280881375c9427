"""Exact integer arithmetic on MindSpore tensors."""

from multiquant.backend_api import Array, Tensor, contract
from multiquant.kernels import fused

from . import framework, numpy_interop


class Exact(contract.Exact):
    ALLOWS_THREADS = False  # PyNative mode has one executor for the process, and crashes if two threads use it

    def view(self, x: Tensor) -> Array:
        return (x.float() if x.dtype == framework.ms.bfloat16 else x).asnumpy()

    def records_gradients(self) -> bool:
        return framework.records_gradients()

    def scale_and_round(self, x: Tensor, bias: Tensor, factor: Tensor, low: float, high: float) -> Tensor | None:
        return fused.scale_and_round(numpy_interop, x, bias, factor, low, high)
