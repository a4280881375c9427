"""A native model's modules, quantizers and variables, under names that are valid on every backend."""

from collections.abc import Callable
from typing import Any

from ... import nn
from ..._base import InvalidValue
from ...backend_api import Array, Variable, to_numpy
from ...ir.graph import StateInfo
from ...ir.names import join, scopes_of
from ...nn import quantizer_factory, state
from ...nn.module import RUNTIME
from ...simulate.graph_model import GraphModel
from ..naming import portable


class Inventory:
    """`is_buffer(module, variable)` is true for state such as running statistics, and false for frozen parameters."""

    def __init__(self, model: Any, is_buffer: Callable[[Any, Variable], bool]) -> None:
        self.modules = {portable(path): module for path, module in state.modules(model).items()}
        for path, module in self.modules.items():
            if isinstance(module, GraphModel):
                raise InvalidValue(
                    f"Cannot trace the graph model at {path!r} as a part of a native model. Put the model that "
                    "it was traced from in its place."
                )
        found = {portable(path): module for path, module in quantizer_factory.quantizers(model).items()}
        self.quantizers = {path: item for path, item in found.items() if found.keys().isdisjoint(scopes_of(path)[:-1])}
        excluded = quantizer_factory.quantizer_variables(model)
        buffers = {
            id(variable)
            for module in self.modules.values()
            for variable in RUNTIME.members(module)[0].values()
            if (RUNTIME.is_buffer(variable) if isinstance(module, nn.Module) else is_buffer(module, variable))
        }
        self.state: dict[str, StateInfo] = {}
        self.variables: dict[str, Variable] = {}
        self.values: dict[str, Array] = {}
        for names, variable in state.named_variables(model):
            if id(variable) not in excluded:
                name, *aliases = map(portable, names)
                value = to_numpy(variable)
                value = value.astype("float32", copy=False) if value.dtype.kind == "f" else value
                is_fixed = id(variable) in buffers or value.dtype.kind != "f"
                self.state[name] = StateInfo(value.shape, value.dtype.name, is_fixed, tuple(aliases))
                self.variables[name], self.values[name] = variable, value
        self.frozen = tuple(
            name
            for name, variable in self.variables.items()
            if not self.state[name].buffer and not RUNTIME.is_trainable(variable)
        ) + tuple(join(path, name) for path, item in self.quantizers.items() for name in state.frozen(item))
