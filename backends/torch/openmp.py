"""Finds torch's OpenMP runtime, so that the numba kernels can run on torch's threads."""

import ctypes
import os

import torch


def _find_entry(library: str) -> int:
    """The address of GOMP_parallel, which Intel's and LLVM's OpenMP also export, or 0 if it cannot be found."""
    try:
        return ctypes.cast(ctypes.CDLL(library).GOMP_parallel, ctypes.c_void_p).value or 0
    except (OSError, AttributeError):
        return 0


_entry = _find_entry(torch._C.__file__)
if hasattr(os, "register_at_fork"):  # a forked child lacks the threads that OpenMP would wait for
    os.register_at_fork(after_in_child=lambda: globals().update(_entry=0))


def entry_and_threads() -> tuple[int, int]:
    return _entry, torch.get_num_threads() if _entry else 1
