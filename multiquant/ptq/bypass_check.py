"""Finding layers whose weights a model reads without calling them, so that their quantizers never run."""

import contextlib
import glob
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from .._base import quote_names
from ..backend_api import selection, to_numpy
from ..nn import layer_adapters, state, turns
from ..nn.quantizer import Quantizer
from ..nn.taps import Negation, shadowed

_ROUNDING_ERROR = 1e-3


def check_bypassed(model: Any, called: Collection[Quantizer], float_error: Callable[[], float]) -> str | None:
    """The text of a warning, or None. `float_error` runs the model in float, and compares it with an earlier run."""
    return _of_idle_layers(model, called, float_error) or _of_called_layers(model, called, float_error)


def _of_called_layers(model: Any, called: Collection[Quantizer], float_error: Callable[[], float]) -> str | None:
    """Each layer shows its weight negated, and negates it back for its own use. So only other readers get a change."""
    runtime = selection.runtime()
    sites = [
        (path, layer, site)
        for path, layer in state.modules(model).items()
        for site in layer_adapters.sites_in_use(layer) or ()
        if site.position is None and getattr(layer, site.slot) in called
        if runtime.is_variable(getattr(layer, site.name))
    ]

    def has_reader(some: list[Any]) -> bool:
        with turns.exclusive(model), contextlib.ExitStack() as undo:
            for _, layer, site in some:
                undo.enter_context(shadowed(layer, site.name, -runtime.read(getattr(layer, site.name))))
                undo.enter_context(shadowed(layer, site.slot, Negation(getattr(layer, site.slot))))
            try:
                return float_error() > _ROUNDING_ERROR
            except Exception:  # any model can be here, also one that needs its weight to be a variable
                return False

    if not sites or not has_reader(sites) or has_reader([]):
        return None
    while half := len(sites) // 2:
        sites = sites[:half] if has_reader(sites[:half]) else sites[half:]
    path = sites[0][0]
    return (
        f"The model calls {path!r}, but also reads that layer's weight itself. There it computes in float, but it "
        "would get rounded weights from a packed file. Quantize again with "
        f"overrides={ {glob.escape(path) or '*': 'float'}!r} added to the config, or use mq.quantize."
    )


def _of_idle_layers(model: Any, called: Collection[Quantizer], float_error: Callable[[], float]) -> str | None:
    sites = [
        (path, getattr(layer, site.name), getattr(layer, site.slot))
        for path, layer in state.modules(model).items()
        for site in layer_adapters.sites_in_use(layer) or ()
        if site.position is None and selection.runtime().is_variable(getattr(layer, site.name))
    ]
    in_use = {id(weight) for _, weight, q in sites if q in called or not isinstance(q, Quantizer)}
    idle = {path: weight for path, weight, _ in sites if id(weight) not in in_use}
    if not idle or float_error() > 0:
        return None
    # A layer that the samples do not reach is no fault. Only changing its weight tells the two apart.
    with turns.exclusive(model), contextlib.ExitStack() as undo:
        for weight in {id(weight): weight for weight in idle.values()}.values():
            undo.callback(state.write, weight, values := to_numpy(weight))
            state.write(weight, np.zeros_like(values))
        if float_error() == 0:
            return None
    names = sorted({_pattern_for(path, idle, [path for path, _, _ in sites]) for path in idle})
    overrides = dict.fromkeys(names, "float")
    return (
        f"The model never calls {quote_names(list(idle), 3)}, and reads weights of those layers itself. So it "
        "computes with them in float, but the summary and a packed file round them. "
        f"Quantize again with overrides={overrides!r} added to the config."
    )


def _pattern_for(path: str, idle: Collection[str], paths: list[str]) -> str:
    """One pattern for the same layer of all blocks, if none of them is called."""
    ending = "." + path.rpartition(".")[2]
    alike = [other for other in paths if other.endswith(ending)]
    return f"*{glob.escape(ending)}" if len(alike) > 1 and all(x in idle for x in alike) else glob.escape(path)
