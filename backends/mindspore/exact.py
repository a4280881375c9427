"""Exact integer arithmetic on MindSpore tensors."""

from multiquant.backend_api import Tensor, contract
from multiquant.kernels import fused

from . import framework, numpy_interop


class Exact(contract.Exact):
    def records_gradients(self) -> bool:
        return framework.records_gradients()

    def scale_and_round(self, x: Tensor, bias: Tensor, factor: Tensor, low: float, high: float) -> Tensor | None:
        return fused.scale_and_round(numpy_interop, x, bias, factor, low, high)
