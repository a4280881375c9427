"""Storage for fixed-point recorders and variables on MindSpore, where they do not run under `mindspore.jit`."""

from multiquant.backend_api import Tensor, contract

from . import runtime
from .framework import ms, ops


class Storage(contract.Storage):
    def copy(self, value: Tensor) -> Tensor:
        return ops.stop_gradient(value).copy() if isinstance(value, ms.Tensor) else runtime.tensor(value)
