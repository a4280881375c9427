"""Showing `predict` the values that reach a model's quantizers, so that it can tell whether they fit the ranges.

A watch belongs to one thread and changes nothing in the model, so threads can share the model.
"""

import contextlib
import math
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from ..backend_api import Array, Exact, Tensor, selection
from ..ir.names import place_of
from ..quant import state
from ..quant.clipping import FEWEST_STEPS_INSIDE, InnerFit, InputFit, ProbabilityFit

_EXACT: Exact = selection.part("exact")
_MOST_VALUES_INSIDE = 2**16


class RangeWatch:
    """Measures every batch at the inputs, and the first batch of each shape inside the model too.

    Without a graph, the first activation quantizer that a batch reaches stands for the input. Any quantizer may be the
    first on the way of a further input. So with several inputs, the first batch counts as an input at all of them.
    """

    def __init__(self) -> None:
        self._inputs: dict[tuple[str, str | None], InputFit] = {}
        self._inner: list[InputFit] = []
        self._paths: dict[int, str] = {}
        self._shapes: set[Any] = set()
        self._softmaxes: set[int] = set()
        self.at_size: str | None = None  # a warning of lost accuracy at a larger size, if no range explains it
        self._follows_all = self._awaits_input = self.looks_inside = False

    @property
    def fits(self) -> list[InputFit]:
        """Causes come before their effects."""
        return [*self._inputs.values(), *self._inner]

    @contextlib.contextmanager
    def of_batch(self, modules: Mapping[str, Any], arrays: Sequence[Array]) -> Iterator[None]:
        self._follows_all = sum(x.dtype.kind == "f" for x in arrays) > 1 and not self._paths
        self._paths = self._paths or {id(module): path for path, module in modules.items()}
        shapes = tuple(x.shape[1:] for x in arrays)
        self._awaits_input, self.looks_inside = True, shapes not in self._shapes and not self._inner
        self._shapes.add(shapes)
        before, _current.watch = _current.watch, self
        try:
            yield
        finally:
            _current.watch = before

    def _add_input(self, quantizer: Any, x: Tensor, name: str | None) -> None:
        path = self._paths.get(id(quantizer))
        if path is None or not _has_fixed_grid(quantizer):
            return
        if (path, name) not in self._inputs:
            self._inputs[path, name] = InputFit(repr(name) if name else _as_input(path), *_grid_of(quantizer))
        self._inputs[path, name].add(_EXACT.view(x))

    def _add_inner(self, quantizer: Any, x: Tensor) -> None:
        path, scheme = self._paths.get(id(quantizer)), quantizer._scheme
        if path is None or not _has_fixed_grid(quantizer):
            return
        if scheme.qmax - scheme.qmin < FEWEST_STEPS_INSIDE or any(path == known for known, _ in self._inputs):
            return
        kinds = [InnerFit] * (scheme.range_update != "fixed") + [ProbabilityFit] * (id(quantizer) in self._softmaxes)
        for kind in kinds:
            fit = kind(place_of(path), *_grid_of(quantizer))
            fit.add(some_samples(x))
            if fit.problem():
                self._inner.append(fit)
                self.looks_inside = False


def some_samples(x: Tensor) -> Array:
    """A few of a large tensor's samples, since the whole may have to come from a GPU."""
    size = math.prod(x.shape)
    is_large = size > _MOST_VALUES_INSIDE and len(x.shape) > 1
    return _EXACT.view(x[:: -(-size // _MOST_VALUES_INSIDE)] if is_large else x)


def _has_fixed_grid(quantizer: Any) -> bool:
    is_built_in = hasattr(quantizer, "_snapshot")
    return is_built_in and quantizer._scheme.is_affine and quantizer._scheme.range_update != "per_call"


def _grid_of(quantizer: Any) -> tuple[Array, Array, int, int]:
    """The scale, the zero point and the limits of the codes. A float format counts in its smallest steps."""
    scheme = quantizer._scheme
    scale, zero_point = state.stored_grid(scheme, quantizer._snapshot())
    steps = 1 if scheme.element is None else round(1 / (scheme.element.least_step or min(scheme.element.gaps)))
    return scale / steps, zero_point, scheme.qmin * steps, scheme.qmax * steps


def _as_input(path: str) -> str:
    layer = path.removesuffix("input_quant").removesuffix(".")
    return f"the input of {layer!r}" if layer else "the input"


class _Current(threading.local):
    watch: RangeWatch | None = None


_current = _Current()


def looks_inside() -> bool:
    return _current.watch is not None and _current.watch.looks_inside


def see_quantizer(quantizer: Any, x: Tensor) -> None:
    """Report an eager call of an activation quantizer in eval mode."""
    if (watch := _current.watch) is None:
        return
    if watch._awaits_input:
        watch._add_input(quantizer, x, None)
        watch._awaits_input = watch._follows_all
    elif watch.looks_inside:
        watch._add_inner(quantizer, x)


def see_graph(inputs: Iterable[tuple[str, Any, Tensor]], softmaxes: Iterable[Any]) -> None:
    """Report an eager call of a graph model in eval mode, by the name, quantizer and value of each input.

    Args:
        softmaxes: The quantizers of the graph's probabilities.
    """
    if (watch := _current.watch) is None:
        return
    watch._softmaxes.update(map(id, softmaxes))
    if watch._awaits_input:
        for name, quantizer, x in inputs:
            watch._add_input(quantizer, x, name)
            watch._awaits_input = False
