"""Putting a check around a method, for the backends' `StateGuard`s."""

import functools
from collections.abc import Mapping
from typing import Any

from multiquant.backend_api import Function
from multiquant.nn import layout_guard, state


def wrap(owner: Any, name: str, wrapper: Function) -> None:
    """From now on, `owner.name(...)` calls `wrapper(original, ...)`."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, wrapped)


def checked_load(original: Function, module: Any, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
    """A wrapper for `load_state_dict`, which torch and MindSpore define alike."""
    if not isinstance(state_dict, Mapping):
        return original(module, state_dict, *args, **kwargs)
    layout_guard.check(module, state_dict)
    with state.ready_for(module, state_dict):
        return original(module, state_dict, *args, **kwargs)
