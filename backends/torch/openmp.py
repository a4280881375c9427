"""torch's OpenMP threads, for the kernels to run on."""

import ctypes
import os

import torch


def _find_entry(library: str) -> int:
    """The address of GNU's entry point, which Intel's and LLVM's libraries have too, or 0."""
    try:
        return ctypes.cast(ctypes.CDLL(library).GOMP_parallel, ctypes.c_void_p).value or 0
    except (OSError, AttributeError):
        return 0


_entry = _find_entry(torch._C.__file__)
if hasattr(os, "register_at_fork"):  # a child has none of the threads that OpenMP would wait for
    os.register_at_fork(after_in_child=lambda: globals().update(_entry=0))


def entry_and_threads() -> tuple[int, int]:
    return _entry, torch.get_num_threads() if _entry else 1
