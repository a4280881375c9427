"""Exact integer arithmetic on MindSpore tensors."""

from multiquant.backend_api import Array, Function, Tensor, contract
from multiquant.kernels import fused

from . import framework, numpy_interop, precision


class Exact(contract.Exact):
    ALLOWS_THREADS = False  # PyNative mode has one executor for the process, and crashes if two threads use it

    def view(self, x: Tensor) -> Array:
        return (x.float() if x.dtype == framework.ms.bfloat16 else x).asnumpy()

    def records_gradients(self) -> bool:
        return framework.records_gradients()

    def product(self, function: Function, x: Tensor, weight: Tensor) -> Tensor:
        with precision.full():
            return function(x, weight)

    def scale_and_round(self, x: Tensor, bias: Tensor, factor: Tensor, low: float, high: float) -> Tensor | None:
        return fused.scale_and_round(numpy_interop, x, bias, factor, low, high)
