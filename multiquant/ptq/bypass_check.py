"""Finding layers whose weights a model reads itself, which bypasses their quantizers."""

import contextlib
import functools
import glob
import math
from collections.abc import Callable, Collection, Iterator
from typing import Any

import numpy as np

from .._base import quote_names
from ..backend_api import QuantizerSite, selection, to_numpy
from ..nn import layer_adapters, state, turns
from ..nn.quantizer import Quantizer
from ..nn.taps import Negation, shadowed

_ROUNDING_ERROR, _FEW_WEIGHTS = 1e-3, 2**25
_Site = tuple[str, Any, QuantizerSite]


def check_also_read(model: Any, called: Collection[Quantizer], float_error: Callable[[], float]) -> str | None:
    """As `check_bypassed`, for a layer that is called too."""
    sites = [(path, layer, site) for path, layer, site in _weight_sites(model) if getattr(layer, site.slot) in called]
    has_reader = functools.partial(_has_reader, model, float_error)
    sites = next(filter(has_reader, _groups(sites)), [])
    if not sites or has_reader([]):  # which a model that draws random numbers has
        return None
    while half := len(sites) // 2:
        sites = sites[:half] if has_reader(sites[:half]) else sites[half:]
    path = sites[0][0]
    return (
        f"The model calls {path!r}, but also reads that layer's weight itself. There it computes in float, but it "
        "would get rounded weights from a packed file. Quantize again with "
        f"overrides={ {glob.escape(path) or '*': 'float'}!r} added to the config, or use mq.quantize."
    )


def _weight_sites(model: Any) -> list[_Site]:
    """The quantized weights that are variables, and not computed."""
    return [
        (path, layer, site)
        for path, layer in state.modules(model).items()
        for site in layer_adapters.sites_in_use(layer) or ()
        if site.position is None and selection.runtime().is_variable(getattr(layer, site.name))
    ]


def _groups(sites: list[_Site]) -> Iterator[list[_Site]]:
    """A large model's weights are copied a quarter at a time."""
    ends = np.cumsum([math.prod(site.shape) for _, _, site in sites], dtype=np.int64)
    group_of = (ends - 1) // max(ends.max(initial=0) // 4 + 1, _FEW_WEIGHTS)
    return ([sites[index] for index in np.flatnonzero(group_of == group)] for group in np.unique(group_of))


def _has_reader(model: Any, float_error: Callable[[], float], sites: list[_Site]) -> bool:
    """Each layer shows its weight negated, and negates it back for its own use. So only other readers get a change."""
    shown = []
    with turns.exclusive(model), contextlib.ExitStack() as undo:
        try:
            for _, layer, site in sites:
                weight = selection.runtime().read(getattr(layer, site.name))
                undo.enter_context(shadowed(layer, site.name, negated := -weight))
                if getattr(layer, site.name) is negated:  # a property would hide it
                    undo.enter_context(shadowed(layer, site.slot, Negation(getattr(layer, site.slot))))
                    shown.append((layer, site.name, weight))
            is_changed = float_error() > _ROUNDING_ERROR
        except Exception:  # any model can be here, also one that needs its weight to be a variable
            return False
        # A model that sets or clips its weights in each call has spoiled the test.
        return is_changed and all(np.array_equal(to_numpy(getattr(x, name)), -to_numpy(w)) for x, name, w in shown)


def check_bypassed(model: Any, called: Collection[Quantizer], float_error: Callable[[], float]) -> str | None:
    """The text of a warning, or None. `float_error` runs the model in float, and compares it with an earlier run."""
    sites = [(path, getattr(x, site.name), getattr(x, site.slot)) for path, x, site in _weight_sites(model)]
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
