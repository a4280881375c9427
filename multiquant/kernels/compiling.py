"""How kernels are compiled.

numba's cache notices changes only in a kernel's own file, so keep a kernel's helpers in that file.
"""

from typing import Any

from numba import njit

OPTIONS = {"nogil": True, "error_model": "numpy"}
inlined = njit(inline="always")


def kernel(function: Any) -> Any:
    try:
        return njit(cache=True, **OPTIONS)(function)
    except RuntimeError:  # no writable folder for the cache
        return njit(**OPTIONS)(function)
