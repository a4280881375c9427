"""A copy of a model shares its functions, so a lambda that uses `self` would go on calling the original's layers."""

import contextlib
import types
from typing import Any

from ..nn import state


def rebind_closures(model: Any, copy: Any) -> None:
    """Make the functions in the copy's attributes use the copy's modules and variables."""
    twins: dict[int, Any] = {}
    for parts_of in (state.modules, state.variables):
        copied = parts_of(copy)
        twins |= {id(part): copied[path] for path, part in parts_of(model).items() if path in copied}
    for module in state.modules(copy).values():
        for name, value in list(vars(module).items()):
            if not name.endswith("hooks") and (rebound := _rebound(value, twins)) is not value:
                vars(module)[name] = rebound


def _rebound(value: Any, twins: dict[int, Any]) -> Any:
    """`value` itself, if it holds no function that refers to the original."""
    if isinstance(value, (list, dict)) or type(value) is tuple:  # Keras wraps the first two
        old = list(value.values()) if isinstance(value, dict) else value
        new = [_rebound(item, twins) if isinstance(item, types.FunctionType) else item for item in old]
        if all(a is b for a, b in zip(old, new, strict=True)):
            return value
        if isinstance(value, dict):
            return dict(zip(value, new, strict=True))
        return new if isinstance(value, list) else tuple(new)
    if not isinstance(value, types.FunctionType):
        return value
    cells, defaults = list(value.__closure__ or ()), value.__defaults__ or ()
    is_changed = any(id(item) in twins for item in defaults)
    for index, cell in enumerate(cells):
        with contextlib.suppress(ValueError):  # an empty cell
            if id(cell.cell_contents) in twins:
                cells[index], is_changed = types.CellType(twins[id(cell.cell_contents)]), True
    if not is_changed:
        return value
    defaults = tuple(twins.get(id(item), item) for item in defaults)
    made = types.FunctionType(value.__code__, value.__globals__, value.__name__, defaults, tuple(cells))
    made.__kwdefaults__ = value.__kwdefaults__
    vars(made).update(vars(value))
    return made
