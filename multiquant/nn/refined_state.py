"""Refined quantizers have more variables than fresh ones, so loading state may have to add or remove some."""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from ..backend_api import Tools, Variable, selection, to_numpy
from ..ir.names import join
from ..quant.refinement import FROM_CODES, NAMES, WEIGHT_OFFSET

Modules = Mapping[str, Any]
FROM_PACKED = "This model comes from a packed file, which has no float weights"
USE_UNPACKED = "Use the model that was saved, or one from a file that is not packed."


def refined(modules: Modules) -> dict[str, Any]:
    return {path: module for path, module in modules.items() if getattr(module, "_is_refined", False)}


def has_float_weights(modules: Modules) -> bool:
    """False for a model from a packed file, whose weights are already rounded."""
    return not any(FROM_CODES in quantizer._refinement for quantizer in refined(modules).values())


def warn_if_from_codes(modules: Modules, consequence: str, stacklevel: int) -> None:
    if not has_float_weights(modules):
        warnings.warn(f"{FROM_PACKED}, so {consequence}. {USE_UNPACKED}", stacklevel=stacklevel + 1)


def announce(modules: Modules) -> None:
    """Tell the framework, and any graph model, that quantizers have gained or lost variables."""
    tools: Tools = selection.part("tools")
    tools.variables_changed(modules)
    for module in modules.values():
        if hasattr(module, "_forget_program"):
            module._forget_program()


def clear(modules: Modules, is_stale: Callable[[Any], bool] = lambda quantizer: True) -> None:
    if quantizers := list(filter(is_stale, refined(modules).values())):
        for quantizer in quantizers:
            quantizer._set_refinement({})
        announce(modules)


@contextlib.contextmanager
def ready_for(modules: Modules, state: Mapping[str, Any], like: Variable) -> Iterator[None]:
    """Give each weight quantizer the variables that `state` has for it, and go back if the block raises.

    Offsets belong to their weights. So they are removed if `state` has the layer's weights without any. New
    variables go on the device of `like`.
    """
    weighted = {str(name).rpartition(".")[0] for name, value in state.items() if len(getattr(value, "shape", ())) > 1}
    before = {}
    try:
        for path, module in modules.items():
            if not hasattr(module, "_set_refinement") or module.role != "weights":
                continue
            given = {name: state[join(path, name)] for name in NAMES if join(path, name) in state}
            is_meant = WEIGHT_OFFSET in given or path.rpartition(".")[0] in weighted or _has_range(path, state)
            if is_meant and tuple(given) != module._refinement:
                before[module] = {name: to_numpy(getattr(module, name)) for name in module._refinement}
                wanted = given if WEIGHT_OFFSET in given else {}
                module._set_refinement({name: np.zeros(tuple(np.shape(x))) for name, x in wanted.items()}, like)
        if before:
            announce(modules)
        yield
    except BaseException:
        for module, arrays in before.items():
            module._set_refinement(arrays, like)
        if before:
            announce(modules)
        raise


def _has_range(path: str, state: Mapping[str, Any]) -> bool:
    return join(path, "min") in state or join(path, "step") in state
