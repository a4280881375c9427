"""What MindSpore's hooks need, and the loops that find layers by their class."""

import os
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Any

from multiquant.backend_api import contract

from ..scoped import temporarily
from . import checkpointing
from .framework import nn


class Tools(contract.Tools):
    HAS_HOOKS = True
    DROPOUT: type = nn.Dropout
    is_checkpointing = staticmethod(checkpointing.is_active)

    def has_hooks(self, module: Any) -> bool:
        return any((module._forward_hook, module._forward_pre_hook, module._backward_hook, module._backward_pre_hook))

    def forward_hooks(self, module: Any) -> list[Any]:
        return [*module._forward_pre_hook, *module._forward_hook]

    def without_compilers(self, modules: Iterable[Any]) -> AbstractContextManager[Any]:
        return temporarily(os.environ, MS_JIT="0")

    def variables_changed(self, modules: Mapping[str, Any]) -> None:
        # Compiled graphs and checkpoints tell parameters apart by name.
        for path, module in modules.items():
            for name in getattr(module, "_refinement", ()):
                getattr(module, name).name = f"{_prefix(modules, path)}{path}.{name}"


def _prefix(modules: Mapping[str, Any], path: str) -> str:
    """What the cells around the model have put before the names of the parameters in the layer of this quantizer."""
    layer = path.rpartition(".")[0]
    for name, parameter in modules[layer].parameters_and_names():
        own = f"{layer}.{name}".lstrip(".")
        if parameter.name.endswith(own):
            return str(parameter.name.removesuffix(own))
    return ""
