"""Exact integer arithmetic on NumPy arrays."""

from typing import TYPE_CHECKING

import numpy as np

from multiquant.backend_api.contract import Array, Function, Tensor


def place(x: Tensor) -> str | None:
    return "cpu"


def records_gradients() -> bool:
    return False


def constant(array: Array, like: Tensor) -> Tensor:
    return array


def product(function: Function, x: Tensor, weight: Tensor) -> Tensor:
    return function(x, weight)


def scale_and_round(x: Tensor, bias: Tensor, factor: Tensor, low: float, high: float) -> Tensor:
    y = np.asarray(np.add(x, bias, dtype=np.float64) * factor)
    return np.clip(np.rint(y, out=y), low, high, out=y).astype(np.float32)


if TYPE_CHECKING:
    from multiquant.integer.arithmetic import Exact

    from . import exact

    _: Exact = exact
