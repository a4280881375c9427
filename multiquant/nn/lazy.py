"""Modules that take a size from their first input."""

from typing import Any

import numpy as np

from .module import Module


class LazyModule(Module):
    # The variable and the axis from which the size can be read when a saved state is loaded.
    _sized_by: tuple[str, int]

    def _start(self, size: int | None) -> None:
        """Call this at the end of `__init__`. If `size` is None, building waits for the first input."""
        self._pending = True
        if size is not None:
            self._build_once(size)

    def _build(self, size: int) -> None:
        raise NotImplementedError

    def _build_once(self, size: int) -> None:
        if self._pending:
            self._build(size)
            self._pending = False

    def _build_like(self, saved: Any) -> None:
        axis = self._sized_by[1]
        if saved is not None and np.ndim(saved) >= abs(axis):
            self._build_once(np.shape(saved)[axis])

    def _size_of(self, x: Any) -> int:
        return x.shape[-1]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._pending and args:
            self._build_once(self._size_of(args[0]))
        return super().__call__(*args, **kwargs)
