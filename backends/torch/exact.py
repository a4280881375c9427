"""Exact integer arithmetic on torch tensors."""

from typing import TYPE_CHECKING

import torch

from multiquant.backend_api.contract import Array, Function, Tensor
from multiquant.integer.arithmetic import composed_scale_and_round

from . import ops, storage


def place(x: Tensor) -> str | None:
    if not storage.is_eager(x):
        return None
    return str(x.device) if type(x) in (torch.Tensor, torch.nn.Parameter) and not x.is_meta else None


def records_gradients() -> bool:
    return torch.is_grad_enabled()


def constant(array: Array, like: Tensor) -> Tensor:
    return torch.from_numpy(array).to(like.device)


def product(function: Function, x: Tensor, weight: Tensor) -> Tensor:
    # NNPACK and cuDNN may convolve by Winograd's method or by FFT, whose errors only float64 keeps below one half.
    with torch.autocast(x.device.type, enabled=False):
        if x.is_cpu and torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled:
            return function(x, weight)
        return function(x.double(), weight.double()).round().float()


def scale_and_round(x: Tensor, bias: Tensor, factor: Tensor, low: float, high: float) -> Tensor:
    if not ops.fuses(x) or x.shape[-1:] != torch.broadcast_shapes(x.shape[-1:], factor.shape):
        return composed_scale_and_round(x, bias, factor, low, high)
    return ops.FUSED.scale_and_round(x, bias, factor, low, high)


if TYPE_CHECKING:
    from multiquant.integer.arithmetic import Exact

    from . import exact

    _: Exact = exact
