"""Exact integer arithmetic on torch tensors."""

from typing import Any

import torch

from multiquant.backend_api import Array, Flag, Function, Tensor, Variable, contract
from multiquant.kernels import fused

from . import numpy_interop, ops, stamps

_ABOVE_ZERO = torch.finfo(torch.float32).tiny


class Exact(contract.Exact):
    def view(self, x: Tensor) -> Array:
        return (x.float() if x.dtype == torch.bfloat16 else x).numpy(force=True)

    def is_zero(self, variable: Variable, in_eval: bool) -> Flag:
        if self.place(variable) is None:
            return ~variable.any()
        if not variable.is_cpu and variable.ndim == 0:  # has_reached spares a GPU further reads
            return not self._runtime.has_reached(variable, _ABOVE_ZERO)
        return not variable.any()

    def asserted(self, x: Tensor, wrong: Tensor, message: str) -> Tensor:
        if torch.compiler.is_compiling():
            torch._assert_async(~wrong, message)
        return x

    def place(self, x: Tensor) -> str | None:
        if not ops.is_eager():
            return None
        return str(x.device) if type(x) in (torch.Tensor, torch.nn.Parameter) and not x.is_meta else None

    def records_gradients(self) -> bool:
        return torch.is_grad_enabled() or ops.in_forward_mode()

    def stamp(self, x: Tensor) -> Any:
        return stamps.stamp(x) or (super().stamp(x) if x.is_cpu else None)

    def lasting(self, x: Tensor) -> Tensor:
        # `data` lets go of a view's base, and a kernel's result is in NumPy's memory.
        return x.data if x.untyped_storage().resizable() else x.clone()

    def product(self, function: Function, x: Tensor, weight: Tensor) -> Tensor:
        # NNPACK and cuDNN may convolve by Winograd's method or by FFT, whose errors only float64 keeps below one half.
        with torch.autocast(x.device.type, enabled=False):
            if x.is_cpu and torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled:
                return function(x, weight)
            return function(x.double(), weight.double()).round().float()

    def scale_and_round(self, x: Tensor, bias: Tensor, factor: Tensor, low: float, high: float) -> Tensor | None:
        return fused.scale_and_round(numpy_interop, x, bias, factor, low, high)
