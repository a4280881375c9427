"""Storage for fixed-point recorders and variables on torch."""

from collections.abc import Sequence

import torch

from multiquant.backend_api import Tensor, contract

from . import ops, runtime


class Storage(contract.Storage):
    def copy(self, value: Tensor) -> Tensor:
        return value.detach().clone() if isinstance(value, torch.Tensor) else runtime.tensor(value)

    def is_eager(self, x: Tensor) -> bool:
        return ops.is_eager()

    def fail_later_if(self, wrong: Tensor, message: str, values: Sequence[Tensor]) -> None:
        if torch.compiler.is_compiling():
            torch._assert_async(~wrong.any(), message)
