"""What `backends/NAME/records.py` must provide: values kept between calls, and checks in a graph."""

import functools
from collections.abc import Sequence
from typing import Any, Protocol

from .._base.errors import InvalidValue
from ..backend_api import selection
from ..backend_api.contract import Shape, Tensor
from ..backend_api.dispatch import backend_of, framework_of, to_numpy


class Storage(Protocol):
    def keep(self, value: Tensor, shape: Shape) -> Any:
        """Storage for a copy of `value`, which no module, optimizer or checkpoint tracks.

        `value` may be an array. `shape` has None for each size that may change later.
        """

    def start(self, kept: Any, value: Tensor) -> None:
        """Store `value` only if the first one was a graph's, and that graph has not run."""

    def read(self, kept: Any) -> Tensor:
        """A copy, without gradient."""

    def replace(self, kept: Any, value: Tensor) -> Any:
        """Store a copy of a tensor or array, and return the storage to use from now on."""

    def is_eager(self, x: Tensor) -> bool:
        """Whether the values can be read now, from whichever device."""

    def fail_later_if(self, wrong: Tensor, message: str, values: Sequence[Tensor]) -> None:
        """Make the graph being built fail when any of `wrong` holds, if the framework can."""


@functools.cache  # which also keeps AutoGraph out of the import machinery
def tensor_storage() -> Storage:
    return selection.part("storage")


def is_eager(x: Tensor) -> bool:
    return backend_of(x).is_concrete(x) or (framework_of(x) == selection.backend() and tensor_storage().is_eager(x))


def refuse_if(wrong: Tensor, problem: str, *values: Tensor) -> None:
    """Fail if any of `wrong` holds. `problem` has a {} for each of `values`."""
    if is_eager(wrong):
        if to_numpy(wrong).any():
            raise InvalidValue(problem.format(*map(_shown, values)))
    elif framework_of(wrong) == selection.backend():
        tensor_storage().fail_later_if(wrong, problem.format(*["(see below)"] * len(values)), values)


def _shown(x: Tensor) -> str:
    array = to_numpy(x)
    text = ", ".join([f"{value:.8g}" for value in array.ravel()[:8]]) + ", ..." * (array.size > 8)
    return f"[{text}]" if array.ndim else text
