"""How kernels are compiled.

numba's cache notices changes only in a kernel's own file, so keep a kernel's helpers in that file.
"""

import contextlib
from typing import Any

from numba import njit
from numba.core.caching import FunctionCache

OPTIONS = {"nogil": True, "error_model": "numpy"}
inlined = njit(inline="always")


class _Cache(FunctionCache):
    """With numba's own, a full disk ends the call that compiled the kernel."""

    def save_overload(self, sig: Any, data: Any) -> None:
        try:
            super().save_overload(sig, data)
        except OSError:
            with contextlib.suppress(OSError):
                self.flush()  # the index is written first, and may now point to the code of an older kernel


def kernel(function: Any) -> Any:
    compiled = njit(**OPTIONS)(function)
    with contextlib.suppress(RuntimeError):  # no writable folder for the cache
        compiled._cache = _Cache(function)
    return compiled
