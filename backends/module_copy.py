"""A deep copy of an `nn.Module`, for the frameworks whose own copy loses state or fails."""

import copy
from collections.abc import Callable
from typing import Any


def copy_module(module: Any, memo: dict[int, Any], copy_variable: Callable[[Any], Any]) -> Any:
    """Make a new native module, and give it deep copies of the attributes that the user's code set."""
    kind: Any = type(module)
    twin = kind.__new__(kind)
    memo[id(module)] = twin
    twin._reset()
    for name, value in module._user_attributes().items():
        if id(value) not in memo and (variable := copy_variable(value)) is not None:
            memo[id(value)] = variable
        twin._attach(name, copy.deepcopy(value, memo))
    twin._set_training(module.training)
    return twin
