"""`mq.state_dict` and `mq.load_state_dict`: a model's state, with what is known about its layout."""

import warnings
from collections.abc import Mapping
from typing import Any

from .._base import InvalidValue, quote_names
from ..backend_api import Array, numeric_array
from . import layout_guard, learned_steps
from . import state as plain
from .layer_adapters import backend_layers
from .module import Module


def state_dict(model: Any) -> dict[str, Array]:
    """NumPy copies of all parameters and buffers, by dotted name. A tied variable appears once."""
    entries = plain.state_dict(model)
    for path, module in plain.modules(model).items():
        layout_guard.mark_entries(module, entries, f"{path}." if path else "")
        learned_steps.mark_entry(module, entries, f"{path}." if path else "")
    return entries


def load_state_dict(model: Any, state: Mapping[str, Any]) -> None:
    """Set all parameters and buffers. If any name, shape or layout differs from the model's, raise and change nothing.

    To move weights between a native model and its graph model, use `mq.copy_weights`.
    """
    if isinstance(state, Mapping):
        state = {
            name: numeric_array(value, f"The state's {name!r}") if isinstance(value, (list, tuple)) else value
            for name, value in state.items()
        }
        layout_guard.check(model, state)
        _check_places(model, list(state))
    plain.load_state_dict(model, state)


def _check_places(model: Any, names: list[str]) -> None:
    """Notice state whose order shows that its automatic layer names belong to other layers in this model."""
    modules = plain.modules_at_all_paths(model)
    if all(isinstance(module, Module) for module in modules.values()) or plain.has_pending(model):
        return
    own = list(plain.variables(model))
    if names == own or set(names) != set(own):
        return
    renamed = backend_layers().match_names(names, own, modules)
    if [renamed.get(name) for name in names] != own:
        return
    problem = (
        f"The state has {quote_names([name for name in names if renamed[name] != name])} in another order than the "
        "model. Keras numbers layers as they are made, so these names may mean other layers here. Use mq.save and "
        "mq.load(path, into=model), which pair layers by their place, or give the layers names of your own."
    )
    if names != sorted(names):
        raise InvalidValue(problem)
    warnings.warn(f"{problem} The state was loaded by name, since it may only have been sorted.", stacklevel=3)
