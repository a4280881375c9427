"""What MindSpore's hooks need."""

from collections.abc import Mapping
from typing import Any

from multiquant.backend_api import contract


class Tools(contract.Tools):
    HAS_HOOKS = True

    def has_hooks(self, module: Any) -> bool:
        return any((module._forward_hook, module._forward_pre_hook, module._backward_hook, module._backward_pre_hook))

    def forward_hooks(self, module: Any) -> list[Any]:
        return [*module._forward_pre_hook, *module._forward_hook]

    def variables_changed(self, modules: Mapping[str, Any]) -> None:
        # Compiled graphs and checkpoints tell parameters apart by name.
        for path, module in modules.items():
            for name in getattr(module, "_refinement", ()):
                getattr(module, name).name = f"{path}.{name}"
