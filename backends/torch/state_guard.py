"""Layout checks in torch's `load_state_dict`."""

from typing import Any

import torch

from multiquant._base import InvalidValue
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
        wrap(torch.optim.Optimizer, "load_state_dict", _checked_optimizer_load)


def _checked_optimizer_load(original: Function, optimizer: Any, state_dict: Any) -> Any:
    """torch does not check the shapes, and a fused step would read the moments in the wrong order."""
    saved = [key for group in state_dict.get("param_groups", ()) for key in group["params"]]
    own = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    for key, parameter in zip(saved, own, strict=True) if len(saved) == len(own) else ():
        for value in state_dict["state"].get(key, {}).values():
            shapes = tuple(getattr(value, "shape", ())), tuple(parameter.shape)
            if shapes[0] != shapes[1] and sorted(shapes[0]) == sorted(shapes[1]):
                raise InvalidValue(
                    f"The optimizer's state for parameter {key} has the shape {shapes[0]}, and the parameter "
                    f"{shapes[1]}. A graph model and its float model have different layouts, so start a new optimizer."
                )
    return original(optimizer, state_dict)


def _marked_save(original: Function, module: Any, destination: Any, prefix: str, keep_vars: bool) -> None:
    original(module, destination, prefix, keep_vars)
    if (layouts := layouts_of(module)) is not None and layouts.is_recorded and not keep_vars:
        layout_guard.mark_entries(module, destination, prefix, layout_marks.put_lasting)
    if not keep_vars:
        learned_steps.mark_entry(module, destination, prefix, is_lasting=True)
