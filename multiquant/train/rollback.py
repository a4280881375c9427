"""Taking back what a forward pass in training mode has changed."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..backend_api import Variable, selection, to_numpy
from ..nn import state
from ..nn.module import RUNTIME
from .resuming import draws_counter


class Rollback:
    """Covers buffers, such as ranges, BatchNorm's statistics and counters, and also learned step sizes."""

    def __init__(self, model: Any) -> None:
        self._counter = draws_counter()
        self._places: list[tuple[Any, list[str]]] = []
        for module in state.modules(model).values():
            is_quantizer, own = hasattr(module, "_observer"), RUNTIME.members(module)[0]
            if names := [name for name, variable in own.items() if is_quantizer or RUNTIME.is_buffer(variable)]:
                self._places.append((module, names))

    def _variables(self) -> list[Variable]:
        """Looked up each time, since a forward pass on torch replaces buffers. One that has gone is None."""
        found = [self._counter]
        for module, names in self._places:
            found.extend(map(RUNTIME.members(module)[0].get, names))
        return found

    def copies(self) -> list[Any]:
        return RUNTIME.copies(self._variables())

    def restore(self, copies: Sequence[Any]) -> None:
        if not selection.part("storage").is_eager(self._counter):  # a step that is being compiled has changed nothing
            return
        for variable, copy in zip(self._variables(), copies, strict=True):
            if variable is None or copy is None:
                continue
            now, before = to_numpy(variable), to_numpy(copy)
            if now.shape == before.shape and not np.array_equal(now, before):  # a cache may have grown
                state.write(variable, before)
