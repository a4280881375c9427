"""What MindSpore's hooks need."""

from typing import Any

from multiquant.backend_api import contract


class Tools(contract.Tools):
    HAS_HOOKS = True

    def has_hooks(self, module: Any) -> bool:
        return any((module._forward_hook, module._forward_pre_hook, module._backward_hook, module._backward_pre_hook))

    def forward_hooks(self, module: Any) -> list[Any]:
        return [*module._forward_pre_hook, *module._forward_hook]
