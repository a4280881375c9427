"""How kernels are compiled. numba's cache notices changes only in a kernel's own file, so keep its helpers there."""

from typing import Any

from numba import njit

inlined = njit(inline="always")


def kernel(function: Any) -> Any:
    options = {"nogil": True, "error_model": "numpy"}
    try:
        return njit(cache=True, **options)(function)
    except RuntimeError:  # no writable folder for the cache
        return njit(**options)(function)
