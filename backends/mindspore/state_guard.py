"""Layout checks in MindSpore's `load_state_dict`, `load_param_into_net` and `load_checkpoint`."""

from typing import Any

from multiquant.backend_api import Function, contract
from multiquant.nn import layout_guard, learned_steps, state
from multiquant.nn.weight_layouts import layouts_of

from ..wrapping import checked_load, wrap
from .framework import ms, nn
from .runtime import Host


class StateGuard(contract.StateGuard):
    def wrap_calls(self) -> None:
        wrap(Host, "_save_to_state_dict", _marked_save)
        # A native model runs none of our code while it loads, and in load_param_into_net neither does ours.
        wrap(nn.Cell, "load_state_dict", checked_load)
        # Programs import load_param_into_net by name, so only the check that it starts with can be wrapped.
        if hasattr(ms.train.serialization, "_check_load_param_into_net"):
            wrap(ms.train.serialization, "_check_load_param_into_net", _checked_parameters)


def _marked_save(original: Function, cell: Any, destination: Any, prefix: str, keep_vars: bool) -> None:
    original(cell, destination, prefix, keep_vars)
    if (layouts := layouts_of(cell)) is not None and layouts.is_recorded:
        layout_guard.mark_entries(cell, destination, prefix)
    learned_steps.mark_entry(cell, destination, prefix)


def _checked_parameters(original: Function, net: Any, parameter_dict: Any) -> None:
    original(net, parameter_dict)
    entries, prefixes = {}, {""}
    for path, parameter in net.parameters_and_names():
        # MindSpore goes by a parameter's own name, which need not be its path, and then tries it after any prefix.
        ending = (key for key in parameter_dict if key.endswith(parameter.name))
        if (key := parameter.name if parameter.name in parameter_dict else next(ending, None)) is not None:
            entries[path] = parameter_dict[key]
            prefixes.add(key.removesuffix(parameter.name))
    ranges = [key for key in parameter_dict if key.endswith(layout_guard.RANGE)]
    others = {key.removeprefix(prefix): parameter_dict[key] for prefix in prefixes for key in ranges}
    layout_guard.check(net, others | entries)
    by_path = {key.removeprefix(prefix): value for prefix in prefixes for key, value in parameter_dict.items()}
    with state.ready_for(net, by_path | entries):
        pass  # MindSpore loads the values next, and would skip those that have no variable
