"""Layout checks in torch's `load_state_dict`."""

from typing import Any

import torch

from multiquant.backend_api import Function, contract
from multiquant.nn import layout_guard, layout_marks, learned_steps
from multiquant.nn.weight_layouts import layouts_of

from ..wrapping import checked_load, wrap
from .runtime import Host


class StateGuard(contract.StateGuard):
    def wrap_calls(self) -> None:
        wrap(Host, "_save_to_state_dict", _marked_save)
        # A native model runs none of our code while it loads, and torch has no global hook for that.
        wrap(torch.nn.Module, "load_state_dict", checked_load)


def _marked_save(original: Function, module: Any, destination: Any, prefix: str, keep_vars: bool) -> None:
    original(module, destination, prefix, keep_vars)
    if (layouts := layouts_of(module)) is not None and layouts.is_recorded and not keep_vars:
        layout_guard.mark_entries(module, destination, prefix, layout_marks.put_lasting)
    if not keep_vars:
        learned_steps.mark_entry(module, destination, prefix, is_lasting=True)
