"""Layout checks in Keras's `set_weights` and `load_weights`, which go by the variables' order and not by name."""

import re
from typing import Any

import numpy as np

from multiquant.backend_api import Function, contract
from multiquant.nn import layout_guard, state
from multiquant.nn.weight_layouts import is_square, layouts_of, rearranged

from ..wrapping import wrap
from .host import Host

# An entry in a weights file that is no variable. A native layer counts its entries, and so refuses it.
_MARKER = "multiquant_layout"


class StateGuard(contract.StateGuard):
    def wrap_calls(self) -> None:
        wrap(Host, "get_weights", _get_weights)
        wrap(Host, "set_weights", _set_weights)
        wrap(Host, "save_own_variables", _save_own_variables)
        wrap(Host, "load_own_variables", _load_own_variables)


def _is_from_native(layer: Any) -> bool:
    layouts = layouts_of(layer)
    return layouts is not None and layouts.is_recorded


def _by_name(layer: Any, arrays: Any) -> dict[str, Any]:
    given = {id(variable): array for variable, array in zip(layer.weights, arrays, strict=True)}
    return {name: given[id(variable)] for name, variable in state.variables(layer).items() if id(variable) in given}


def _get_weights(original: Function, layer: Any) -> Any:
    arrays = original(layer)
    if _is_from_native(layer):
        entries = {name: array for name, array in _by_name(layer, arrays).items() if isinstance(array, np.ndarray)}
        for path, module in state.modules(layer).items():
            layout_guard.mark_entries(module, entries, f"{path}." if path else "")
    return arrays


def _set_weights(original: Function, layer: Any, weights: Any) -> Any:
    if _is_from_native(layer):
        given, own = ([tuple(item.shape) for item in items] for items in (weights, layer.weights))
        if given != own:
            raise layout_guard.WrongLayout(
                f"set_weights got {len(given)} arrays, which do not fit the {len(own)} variables of this graph model "
                f"in number, order or shape. {layout_guard.THE_WAY}"
            )
        layout_guard.check(layer, _by_name(layer, weights))
    return original(layer, weights)


def _square_weights(layer: Any) -> list[str]:
    return [name for name, info in rearranged(layer).items() if is_square(info)]


def _save_own_variables(original: Function, layer: Any, store: Any) -> None:
    original(layer, store)
    if _square_weights(layer):
        store[_MARKER] = np.ones((), np.float32)


def _load_own_variables(original: Function, layer: Any, store: Any) -> None:
    if not _is_from_native(layer):
        return original(layer, store)
    keys = list(store.keys())
    if keys and _MARKER not in keys and (names := _square_weights(layer)):
        # Files of version 0.1.0 have no marker, but Keras has stored the name of the layer that it saved.
        saved_by = getattr(getattr(store, "_h5_entry_group", None), "attrs", {}).get("name", "scope")
        if not re.fullmatch(r"(scope|graph_model)(_[0-9]+)?", saved_by):
            layout_guard.refuse(names, into_ours=True)
    try:
        return original(layer, {key: store[key] for key in keys if key != _MARKER})
    except ValueError as error:
        raise layout_guard.WrongLayout(f"{error} {layout_guard.THE_WAY}") from None
