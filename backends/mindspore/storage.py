"""Values kept between calls on MindSpore, as plain tensors."""

from multiquant.backend_api import contract
from multiquant.backend_api.contract import Tensor

from . import runtime
from .framework import ms, ops


class Storage(contract.Storage):
    def copy(self, value: Tensor) -> Tensor:
        return ops.stop_gradient(value).copy() if isinstance(value, ms.Tensor) else runtime.tensor(value)
