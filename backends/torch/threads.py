"""Running a kernel on torch's own OpenMP threads. A second pool would wait for cores on which those still spin."""

import ctypes
import itertools
import os
from collections.abc import Callable
from typing import Any

import torch

_Body = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


def _find_openmp() -> Any:
    """GNU's entry point, which Intel's and LLVM's libraries have too."""
    try:
        start = ctypes.CDLL(torch._C.__file__).GOMP_parallel
    except (OSError, AttributeError):
        return None
    start.argtypes, start.restype = (_Body, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint), None
    return start


_start = _find_openmp()
if hasattr(os, "register_at_fork"):  # a child has none of the threads that OpenMP would wait for
    os.register_at_fork(after_in_child=lambda: globals().update(_start=None))


def spread(work: Callable[[int, int], None], tasks: int, most_threads: int) -> None:
    threads = torch.get_num_threads()
    shares = min(threads, most_threads)
    if _start is None or shares < 2:
        work(0, tasks)
        return
    waiting = iter(list(itertools.pairwise(share * tasks // shares for share in range(shares + 1))))
    outcomes: list[BaseException | None] = []

    def body(_: Any) -> None:
        try:
            for first, last in waiting:
                work(first, last)
                outcomes.append(None)
        except BaseException as error:  # it cannot pass through C
            outcomes.append(error)

    # All threads, even if some find nothing to do: OpenMP would end those that a team leaves out.
    _start(_Body(body), None, threads, 0)
    for outcome in outcomes:
        if outcome is not None:
            raise outcome
    for first, last in waiting:  # if a signal came before `try`
        work(first, last)
