"""A model's modules, quantizers and variables, collected once for all its traces."""

from collections.abc import Callable
from typing import Any

from .. import nn
from ..backend_api import Array, Variable, selection, to_numpy
from ..ir.graph import COUNTER, Graph, StateInfo
from ..ir.model import Model
from ..ir.names import join, scopes_of
from ..nn import quantizer_factory, state
from ..nn.module import RUNTIME
from ..simulate.graph_model import GraphModel
from .example import Example
from .naming import portable


class Inventory:
    """`is_buffer(module, variable)` is given for a native model. It tells statistics from frozen parameters.

    A native model's names are made valid on every backend, and its floats become float32.
    """

    def __init__(
        self, model: Any, is_buffer: Callable[[Any, Variable], bool] | None = None, example: Example | None = None
    ) -> None:
        self.example = example or Example()
        rename = portable if is_buffer else str
        self.modules = {rename(path): module for path, module in state.modules(model).items()}
        self.paths = {id(module): path for path, module in self.modules.items()}
        found = {rename(path): module for path, module in quantizer_factory.quantizers(model).items()}
        self.quantizers = {path: item for path, item in found.items() if found.keys().isdisjoint(scopes_of(path)[:-1])}
        if "" in found:  # a lone quantizer needs a name in its graph
            self.quantizers, self.paths[id(model)] = {"quantizer": model}, "quantizer"
        excluded = quantizer_factory.quantizer_variables(model)
        excluded |= {id(getattr(item, COUNTER, None)) for item in self.modules.values() if isinstance(item, GraphModel)}
        buffers = {
            id(item)
            for module in self.modules.values()
            for item in RUNTIME.members(module)[0].values()
            if (is_buffer(module, item) if is_buffer and not isinstance(module, nn.Module) else RUNTIME.is_buffer(item))
        }
        self.state: dict[str, StateInfo] = {}
        self.variables: dict[str, Variable] = {}
        self.values: dict[str, Array] = {}
        self.built_in: list[str] = []
        for names, variable in state.named_variables(model):
            if is_buffer and selection.part("importer").builds_in(variable):
                self.built_in.append(names[0])
            elif id(variable) not in excluded:
                (name, *aliases), value = map(rename, names), to_numpy(variable)
                value = value.astype("float32", copy=False) if is_buffer and value.dtype.kind == "f" else value
                is_fixed = id(variable) in buffers or value.dtype.kind != "f"
                self.state[name] = StateInfo(value.shape, value.dtype.name, is_fixed, tuple(aliases))
                self.variables[name], self.values[name] = variable, value
        self.names = {id(variable): name for name, variable in self.variables.items()}
        self.frozen = tuple(
            name for name, item in self.variables.items() if not (self.state[name].buffer or RUNTIME.is_trainable(item))
        ) + tuple(join(path, name) for path, item in self.quantizers.items() for name in state.frozen(item))

    def with_quantizers(self, graph: Graph, values: dict[str, Array]) -> Model:
        """A traced graph and its values, with the state of the quantizers that it calls, and the custom ones."""
        values = dict(values)
        for path in graph.quantizers:
            values |= {join(path, name): x for name, x in state.state_dict(self.quantizers[path]).items()}
        own = {path: self.quantizers[path] for path, info in graph.quantizers.items() if info.spec is None}
        return Model(graph, values, own)
