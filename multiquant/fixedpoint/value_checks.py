"""Checks on tensors' values: at once in eager mode, and as assertions in a graph."""

from .._base import InvalidValue
from ..backend_api import Tensor, backend_of, framework_of, selection, to_numpy


def is_eager(x: Tensor) -> bool:
    return backend_of(x).is_concrete(x) or (
        framework_of(x) == selection.backend() and selection.part("storage").is_eager(x)
    )


def refuse_if(wrong: Tensor, problem: str, *values: Tensor) -> None:
    """Fail if any of `wrong` holds. `problem` has a {} for each of `values`."""
    if is_eager(wrong):
        if to_numpy(wrong).any():
            raise InvalidValue(problem.format(*map(_shown, values)))
    elif framework_of(wrong) == selection.backend():
        selection.part("storage").fail_later_if(wrong, problem.format(*["(see below)"] * len(values)), values)


def _shown(x: Tensor) -> str:
    array = to_numpy(x)
    text = ", ".join([f"{value:.8g}" for value in array.ravel()[:8]]) + ", ..." * (array.size > 8)
    return f"[{text}]" if array.ndim else text
