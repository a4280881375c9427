"""Values kept between calls, as arrays."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from multiquant.backend_api.contract import Shape, Tensor


def keep(value: Tensor, shape: Shape) -> Tensor:
    return np.array(value)


def start(kept: Tensor, value: Tensor) -> None:
    """`keep` has had the values already."""


def read(kept: Tensor) -> Tensor:
    return np.array(kept)


def replace(kept: Tensor, value: Tensor) -> Tensor:
    return np.array(value)


def is_eager(x: Tensor) -> bool:
    return True


def fail_later_if(wrong: Tensor, message: str, values: Sequence[Tensor]) -> None:
    """NumPy builds no graphs."""


if TYPE_CHECKING:
    from multiquant.fixedpoint.value_checks import Storage

    from . import storage

    _: Storage = storage
