"""Copying and pickling an `nn.Module`, for the frameworks whose own ways lose state or fail."""

import copy
import types
from collections.abc import Callable
from typing import Any


def copy_module(module: Any, memo: dict[int, Any], copy_variable: Callable[[Any], Any]) -> Any:
    """Make a new native module, and give it deep copies of the attributes that the user's code set."""
    twin = memo[id(module)] = blank(type(module))
    for name, value in module._user_attributes().items():
        if id(value) not in memo and (variable := copy_variable(value)) is not None:
            memo[id(value)] = variable
        twin._attach(name, copy.deepcopy(value, memo))
    twin._set_training(module.training)
    twin._restored()
    return twin


def blank(kind: Any) -> Any:
    made = kind.__new__(kind)
    made._reset()
    return made


def rebound(hook: Any, memo: dict[int, Any]) -> Any:
    """The hook for a copied model. A method of one of the model's parts becomes that of the part's copy."""
    is_own = isinstance(hook, types.MethodType) and id(hook.__self__) in memo
    return types.MethodType(hook.__func__, memo[id(hook.__self__)]) if is_own else hook
