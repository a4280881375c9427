"""Values kept between calls on MindSpore, as plain tensors."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from multiquant.backend_api.contract import Shape, Tensor

from . import runtime
from .framework import is_compiling, ms, ops


def keep(value: Tensor, shape: Shape) -> Tensor:
    return _copy(value)


def start(kept: Tensor, value: Tensor) -> None:
    """`keep` has had the values already."""


def read(kept: Tensor) -> Tensor:
    return kept.copy()


def replace(kept: Tensor, value: Tensor) -> Tensor:
    return _copy(value)


def _copy(value: Tensor) -> Tensor:
    return ops.stop_gradient(value).copy() if isinstance(value, ms.Tensor) else runtime.tensor(value)


def is_eager(x: Tensor) -> bool:
    return not is_compiling()


def fail_later_if(wrong: Tensor, message: str, values: Sequence[Tensor]) -> None:
    """Fixed-point tensors do not run under `mindspore.jit`."""


if TYPE_CHECKING:
    from multiquant.fixedpoint.value_checks import Storage

    from . import storage

    _: Storage = storage
