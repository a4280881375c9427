"""`mq.state_dict` and `mq.load_state_dict`: a model's state, with what is known about its layout."""

from collections.abc import Mapping
from typing import Any

from ..backend_api import Array, numeric_array
from . import layout_guard
from . import state as plain


def state_dict(model: Any) -> dict[str, Array]:
    """NumPy copies of all parameters and buffers, by dotted name. A tied variable appears once."""
    entries = plain.state_dict(model)
    for path, module in plain.modules(model).items():
        layout_guard.mark_entries(module, entries, f"{path}." if path else "")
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
    plain.load_state_dict(model, state)
