"""Exact integer arithmetic on MindSpore tensors."""

from typing import TYPE_CHECKING

import numpy as np

from multiquant.backend_api.contract import Array, Function, Tensor
from multiquant.integer.arithmetic import composed_scale_and_round

from . import ops
from .framework import is_compiling, ms
from .framework import records_gradients as records_gradients


def place(x: Tensor) -> str | None:
    return None if is_compiling() else "default"  # a process has one device


def constant(array: Array, like: Tensor) -> Tensor:
    return ms.Tensor(array)


def product(function: Function, x: Tensor, weight: Tensor) -> Tensor:
    return function(x, weight)


def scale_and_round(x: Tensor, bias: Tensor, factor: Tensor, low: float, high: float) -> Tensor:
    if not ops.fuses(x) or x.shape[-1:] != np.broadcast_shapes(x.shape[-1:], factor.shape):
        return composed_scale_and_round(x, bias, factor, low, high)
    return ops.FUSED.scale_and_round(x, bias, factor, low, high)


if TYPE_CHECKING:
    from multiquant.integer.arithmetic import Exact

    from . import exact

    _: Exact = exact
