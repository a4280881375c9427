"""Values kept between calls on torch, as plain tensors."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch

from multiquant.backend_api.contract import Shape, Tensor

from . import runtime


def keep(value: Tensor, shape: Shape) -> Tensor:
    return _copy(value)


def start(kept: Tensor, value: Tensor) -> None:
    """`keep` has had the values already."""


def read(kept: Tensor) -> Tensor:
    return kept.clone()


def replace(kept: Tensor, value: Tensor) -> Tensor:
    return _copy(value)


def _copy(value: Tensor) -> Tensor:
    return value.detach().clone() if isinstance(value, torch.Tensor) else runtime.tensor(value)


def is_eager(x: Tensor) -> bool:
    return not (torch.compiler.is_compiling() or torch.jit.is_tracing() or torch._C._are_functorch_transforms_active())


def fail_later_if(wrong: Tensor, message: str, values: Sequence[Tensor]) -> None:
    if torch.compiler.is_compiling():
        torch._assert_async(~wrong.any(), message)


if TYPE_CHECKING:
    from multiquant.fixedpoint.value_checks import Storage

    from . import storage

    _: Storage = storage
