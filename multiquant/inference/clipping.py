"""Noticing inputs that do not fit the range that a model was calibrated on."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from .._base import AccuracyWarning
from ..backend_api import Array, Function, to_numpy
from ..nn import state
from ..nn.quantizer import Quantizer
from ..simulate.graph_model import GraphModel
from .batches import Inputs

# A value counts as clipped if it is this share of the range's width beyond an end.
_BEYOND = 0.05
# An input is too small if all of it, in enough values, lies within this share of the range's larger end.
_TOO_SMALL, _FEWEST_VALUES = 1 / 100, 1024
_MOST_VALUES = 2**16


class _Fit:
    """Counts how the values of one input lie in its quantizer's range."""

    def __init__(self, name: str, quantizer: Quantizer) -> None:
        self._name, (self._low, self._high) = name, quantizer.range
        self._nonzero = self._clipped = 0
        self._least, self._most = np.inf, -np.inf

    def add(self, x: Array) -> None:
        if not x.size or x.shape[x.ndim - self._low.ndim :] != self._low.shape:
            return
        self._least = min(self._least, float(np.fmin.reduce(x, None)))
        self._most = max(self._most, float(np.fmax.reduce(x, None)))
        rows = x.reshape(-1, *self._low.shape)
        rows, margin = rows[:: x.size // _MOST_VALUES | 1], _BEYOND * (self._high - self._low)
        self._nonzero += np.count_nonzero(rows)  # zeros fit any range, and fill most of many images
        self._clipped += np.count_nonzero((rows < self._low - margin) | (rows > self._high + margin))

    def problem(self) -> str | None:
        low, high = float(self._low.min()), float(self._high.max())
        if 2 * self._clipped > self._nonzero:
            what = f"{self._clipped / self._nonzero:.0%} of the nonzero values of {self._name} are clipped"
        elif self._nonzero >= _FEWEST_VALUES and max(-self._least, self._most) < _TOO_SMALL * max(-low, high):
            what = f"The values of {self._name} use less than {_TOO_SMALL:.0%} of its range"
        else:
            return None
        return (
            f"{what}: they span {self._least:.3g}..{self._most:.3g}, but the model was calibrated or trained on "
            f"{low:.3g}..{high:.3g}. Scale the inputs as they were scaled then, or calibrate on inputs like these."
        )


def _has_measured_range(module: Any) -> bool:
    return isinstance(module, Quantizer) and module._scheme.needs_data and module._scheme.is_affine


@contextlib.contextmanager
def watching_inputs(model: Any) -> Iterator[Function]:
    """Gives a function to call with each batch's inputs before the model. The block ends with any warning."""
    fits: dict[Any, _Fit] = {}
    with (_of_graph if isinstance(model, GraphModel) else _of_first_quantizer)(model, fits) as see:
        yield see
    if problem := next(filter(None, (fit.problem() for fit in fits.values())), None):
        warnings.warn(problem, AccuracyWarning, stacklevel=4)


@contextlib.contextmanager
def _of_graph(model: GraphModel, fits: dict[Any, _Fit]) -> Iterator[Function]:
    graph = model._graph
    for index, node in enumerate(graph.inputs):
        path = node.output_quant or next((x.quantizer for x in graph.nodes if x.inputs[:1] == (node.name,)), None)
        if path and _has_measured_range(quantizer := model._member(tuple(path.split(".")))):
            fits[index] = _Fit(repr(node.name), quantizer)

    def see(inputs: Inputs) -> None:
        for index, x in enumerate(inputs.values() if isinstance(inputs, dict) else inputs):
            if index in fits:
                fits[index].add(np.asarray(x))

    yield see


@contextlib.contextmanager
def _of_first_quantizer(model: Any, fits: dict[Any, _Fit]) -> Iterator[Function]:
    """Without a graph, the first activation quantizer that a batch reaches stands for the input."""
    quantizers = {path: module for path, module in state.modules(model).items() if _has_measured_range(module)}
    reached: list[str] = []

    def tapped(path: str, quantize: Function) -> Function:
        def tap(x: Any, *args: Any) -> Any:
            if not reached:
                reached.append(path)
                name = f"what reaches {path!r}" if path else "the input"
                (fits.get(path) or fits.setdefault(path, _Fit(name, quantizers[path]))).add(to_numpy(x))
            return quantize(x, *args)

        return tap

    try:
        for path, quantizer in quantizers.items():
            vars(quantizer)["_quantize"] = tapped(path, quantizer._quantize)
        yield lambda inputs: reached.clear()
    finally:
        for quantizer in quantizers.values():
            vars(quantizer).pop("_quantize", None)
