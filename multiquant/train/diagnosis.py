"""Finding where values that are not finite first appear."""

from typing import Any

import numpy as np

from .._base import trees
from ..backend_api import Function, framework_of, to_numpy
from ..frontends.call_signature import call
from ..inference.batches import Inputs
from ..ir.graph import numbered
from ..ir.names import join
from ..nn.module import RUNTIME
from ..simulate.watching import Watcher, state_restored, watching


class _FirstNotFinite(Watcher):
    def __init__(self) -> None:
        self.first: str | None = None
        self._places: list[tuple[str, str]] = []  # the path and the name of each module that is running

    def module(self, path: str, module: Any, forward: Function, arguments: Any) -> Any:
        if self._places:  # then what the caller computed by itself comes first
            self._note(self._places[-1][1], arguments)
        self._places.append((path, repr(path) if path else f"{type(module).__name__}.forward"))
        result = forward()
        self._note(self._places.pop()[1], result)
        return result

    def computed(self, node: str, y: Any) -> None:
        self._note(repr(join(self._places[-1][0], node)), y)

    def _note(self, place: str, result: Any) -> None:
        if self.first is None and not _is_finite(result):
            self.first = place


def _is_finite(tree: Any) -> bool:
    return all(np.isfinite(to_numpy(leaf)).all() for leaf in trees.leaves(tree) if framework_of(leaf))


def first_not_finite(model: Any, inputs: Inputs) -> str:
    """A sentence on where a batch first gives NaN or infinity. The model's state stays as it is."""
    named = inputs if isinstance(inputs, dict) else {numbered("input", index): x for index, x in enumerate(inputs)}
    for name, x in named.items():
        if not _is_finite(x):
            return f"The batch's {name!r} is not finite to begin with. Clean the data."
    watcher = _FirstNotFinite()
    with state_restored(model), RUNTIME.no_gradients(), watching(model, watcher):
        call(model, inputs, training=True)
    if watcher.first is None:
        return "The model's outputs are finite, so check the labels and the loss function."
    return f"The first node whose output is not finite is {watcher.first}. Check its inputs' range, or lower lr."
