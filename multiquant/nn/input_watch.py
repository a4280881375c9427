"""Finding the quantizers that a model's inputs reach, so that `predict` can tell whether the inputs fit them.

A watch belongs to one thread and changes nothing in the model, so threads can share the model.
"""

import contextlib
import threading
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from ..backend_api import Exact, Tensor, selection
from ..quant import state
from ..quant.clipping import InputFit

_EXACT: Exact = selection.part("exact")


class InputWatch:
    """Without a graph, the first activation quantizer that a batch reaches stands for the input.

    Any quantizer may be the first on the way of a further input. So with several inputs, the first batch is
    measured at all of them.
    """

    def __init__(self) -> None:
        self.fits: dict[tuple[str, str | None], InputFit] = {}
        self._paths: dict[int, str] = {}
        self._follows_all = False

    @contextlib.contextmanager
    def of_batch(self, modules: Mapping[str, Any], float_inputs: int) -> Iterator[None]:
        self._follows_all = float_inputs > 1 and not self._paths
        self._paths = self._paths or {id(module): path for path, module in modules.items()}
        before, _current.watch = _current.watch, self
        try:
            yield
        finally:
            _current.watch = before

    def _add(self, quantizer: Any, x: Tensor, name: str | None) -> None:
        path = self._paths.get(id(quantizer))
        if path is None or not _has_fixed_grid(quantizer):
            return
        if (path, name) not in self.fits:
            scheme, label = quantizer._scheme, repr(name) if name else _name_of(path)
            grid = state.stored_grid(scheme, quantizer._snapshot())
            steps = 1 if scheme.element is None else round(1 / (scheme.element.least_step or min(scheme.element.gaps)))
            self.fits[path, name] = InputFit(label, grid[0] / steps, grid[1], scheme.qmin * steps, scheme.qmax * steps)
        self.fits[path, name].add(_EXACT.view(x))


def _has_fixed_grid(quantizer: Any) -> bool:
    is_built_in = hasattr(quantizer, "_snapshot")
    return is_built_in and quantizer._scheme.is_affine and quantizer._scheme.range_update != "per_call"


def _name_of(path: str) -> str:
    layer = path.removesuffix("input_quant").removesuffix(".")
    return f"the input of {layer!r}" if layer else "the input"


class _Current(threading.local):
    watch: InputWatch | None = None  # None also once the batch's inputs have been seen


_current = _Current()


def see_quantizer(quantizer: Any, x: Tensor) -> None:
    """Report an eager call of an activation quantizer in eval mode."""
    if (watch := _current.watch) is not None:
        watch._add(quantizer, x, None)
        _current.watch = watch if watch._follows_all else None


def see_graph(inputs: Iterable[tuple[str, Any, Tensor]]) -> None:
    """Report an eager call of a graph model in eval mode, by the name, quantizer and value of each input."""
    if (watch := _current.watch) is not None:
        for name, quantizer, x in inputs:
            watch._add(quantizer, x, name)
            _current.watch = None
