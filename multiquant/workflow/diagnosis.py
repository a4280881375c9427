"""Finding where values that are not finite first appear."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .. import trees
from ..dispatch import framework_of, to_numpy
from ..ir.graph import numbered
from ..nn import state
from ..nn.module import RUNTIME, Module


class _Watcher:
    """Takes the place of a tracer, to see each module's result as soon as it is made."""

    def __init__(self, model: Any) -> None:
        self.first: str | None = None
        self._paths = {id(module): path for path, module in state.modules(model).items()}
        self._places: list[tuple[str, str]] = []  # the path and the name of each module that is running

    def call(self, module: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        path = self._paths[id(module)]
        if self._places:  # then what the caller computed by itself comes first
            self._note(self._places[-1][1], (args, kwargs))
        self._places.append((path, repr(path) if path else f"{type(module).__name__}.forward"))
        result = module.forward(*args, **kwargs)
        self._note(self._places.pop()[1], result)
        return result

    def see(self, node: str, result: Any) -> None:
        self._note(repr(state.join(self._places[-1][0], node)), result)

    def _note(self, place: str, result: Any) -> None:
        if self.first is None and not _is_finite(result):
            self.first = place


def _is_finite(tree: Any) -> bool:
    return all(np.isfinite(to_numpy(leaf)).all() for leaf in trees.leaves(tree) if framework_of(leaf))


def first_not_finite(model: Any, inputs: Sequence[Any]) -> str:
    """A sentence on where a batch first gives NaN or infinity. The model's state stays as it is."""
    for index, x in enumerate(inputs):
        if not _is_finite(x):
            return f"The batch's {numbered('input', index)!r} is not finite to begin with. Clean the data."
    watcher, before = _Watcher(model), state.state_dict(model)
    watched = [module for module in state.modules(model).values() if isinstance(module, Module)]
    try:
        for module in watched:
            vars(module).update(_tracer=watcher, _watcher=watcher)
        with RUNTIME.no_gradients():
            model(*inputs)
    finally:
        for module in watched:
            del vars(module)["_tracer"], vars(module)["_watcher"]
        state.load_state_dict(model, before)
    if watcher.first is None:
        return "The model's outputs are finite, so check the labels and the loss function."
    return f"The first node whose output is not finite is {watcher.first}. Check its inputs' range, or lower lr."
