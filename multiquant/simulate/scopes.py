"""The submodules of a graph model. They hold its variables and quantizers, while the graph does the computing."""

import dataclasses
import threading
import warnings
import weakref
from collections import defaultdict
from typing import Any

from .._base import InvalidType, InvalidValue
from ..backend_api import Function
from ..ir.graph import Graph, Node
from ..ir.names import join, scopes_of
from ..nn import weight_layouts
from ..nn.module import RUNTIME, TOOLS, Module
from ..nn.normalization import RunningStatistics, native_base
from ..nn.quantizer import Quantizer
from ..nn.quantizer_factory import SLOTS
from ..nn.reserved import RESERVED

# The attributes of the frameworks' layers that people change while fine-tuning. A graph has them built in.
_BUILT_IN = ("p", "rate", "keep_prob", "momentum", "eps", "epsilon", "stride", "strides", "padding", "dilation")
_INSTEAD = "Do that to the float model before mq.quantize, or use mq.quantize_layers, which keeps the model's modules."
_OVERRIDE = "Call mq.quantize on the model again, with an override in its Config."
_PLAIN = (bool, int, float, str, type(None))
_OTHER = "the float model's value"  # stands for a function, a container or a tensor, which a copy could not keep


class Link:
    """Where a module is in its graph model. The reference is weak, so that a model's memory is freed at once."""

    def __init__(self, model: Any, path: str) -> None:
        self.model, self.path = weakref.ref(model), path

    def add_hook(self) -> None:
        if (model := self.model()) is not None:
            model._add_hook(self.path)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a copied or unpickled model links its parts again


class Holder(Module):
    """The base of a graph model and its scopes. It refuses the changes that the graph would not follow."""

    # The (name, value) of each attribute of the module that was traced. `forward` may have read any of them.
    _traced_settings: tuple[tuple[str, Any], ...] = ()
    _was_sequence = False

    def __setattr__(self, name: str, value: Any) -> None:
        if not name.startswith("_") and "_ready" in vars(self):
            self._check_change(name, value)
            self._warn_if_traced(name, value)
        super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        self._check_change(name, None)
        super().__delattr__(name)

    def __getitem__(self, key: int | str) -> Any:
        """A part by its place in the float model's container. Some may be missing, so there is no last one."""
        children = RUNTIME.members(self)[1]
        if str(key) not in children:
            raise InvalidValue(
                f"This graph model has no part {self._place(str(key))}. Index it by one of {list(children)}."
            )
        return children[str(key)]

    def __setitem__(self, key: int | str, value: Any) -> None:
        self._refuse(f"replace {self._place(str(key))}")

    def __delitem__(self, key: int | str) -> None:
        self._refuse(f"remove {self._place(str(key))}")

    __iter__ = None  # or Python would iterate by index

    def _check_change(self, name: str, value: Any) -> None:
        child = getattr(self, name, None)
        if child is value:
            return
        if isinstance(child, Scope):
            self._refuse(f"replace or remove {self._place(name)}")
        is_module = isinstance(value, RUNTIME.MODULE_TYPE)
        # The graph has a built-in quantizer's spec, but knows a custom one only by its place.
        if type(child) is Quantizer or (isinstance(child, RUNTIME.MODULE_TYPE) and name in SLOTS and not is_module):
            self._refuse(f"replace or remove the quantizer {self._place(name)}", _OVERRIDE)
        if child is None and (name in SLOTS or isinstance(value, Quantizer)):
            self._refuse(f"add the quantizer {self._place(name)}", _OVERRIDE)
        if child is None and is_module and self._was_sequence:
            warnings.warn(f"A graph model will not run {self._place(name)} after its layers. {_INSTEAD}", stacklevel=3)
        if child is None and name in ("weight", "bias") and hasattr(value, "shape"):
            self._refuse(f"add {self._place(name)}")
        if value is None and hasattr(child, "shape") and name in RUNTIME.members(self)[0]:
            self._refuse(f"prune, parametrize or remove {self._place(name)}")

    def _note_settings(self, original: Any) -> None:
        found = getattr(original, "_traced_settings", None)
        if found is None:
            found = tuple(
                (name, value if isinstance(value, _PLAIN) else _OTHER)
                for name, value in (vars(original) | RUNTIME.members(original)[0]).items()
                if not (name.startswith("_") or name in RESERVED or hasattr(self, name))
            )
        is_sequence = any(kind.__name__.startswith("Sequential") for kind in type(original).__mro__)
        vars(self).update(_traced_settings=found, _was_sequence=getattr(original, "_was_sequence", is_sequence))

    def _warn_if_traced(self, name: str, value: Any) -> None:
        # Only a warning, since the attribute may be the user's own bookkeeping.
        for known, traced in self._traced_settings:
            if known == name and not (isinstance(value, _PLAIN) and value == traced):
                warnings.warn(
                    f"Setting {self._place(name)} to {value!r:.80} does not change what a graph model computes: "
                    f"it was traced with {_OTHER if traced == _OTHER else repr(traced)[:80]}. {_INSTEAD}",
                    stacklevel=3,
                )

    def _check_reparametrizing(self, action: str) -> None:
        self._refuse(f"{action} {'the model' if self._link is None else self._place()}")

    def _restored(self) -> None:
        weight_layouts.mark_variables(self)

    def _place(self, name: str = "") -> str:
        return repr(join("" if self._link is None else self._link.path, name))

    def _refuse(self, action: str, way: str = _INSTEAD) -> None:
        raise InvalidType(f"Cannot {action}: a graph model runs its graph, and not its modules. {way}")


class _Calling(threading.local):
    scope: Any = None
    body: Any = None


_calling = _Calling()


def call_with_body(scope: Module, body: Function, args: Any, kwargs: Any) -> Any:
    """Call a scope with its hooks, and with `body` as its `forward`."""
    before = _calling.scope, _calling.body
    _calling.scope, _calling.body = scope, body
    try:
        return scope(*args, **kwargs)
    finally:
        _calling.scope, _calling.body = before


class Scope(Holder):
    """A container that stands in for a submodule of the traced model, so that variables keep their dotted names."""

    _SETTABLE: tuple[str, ...] = ()

    def _describe(self, node: Node) -> None:
        """Take the attributes of the framework's layer that this scope passes for."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if _calling.scope is not self:
            way = "Register a forward hook on it" if TOOLS.HAS_HOOKS else "Make it an output of the float model"
            self._refuse(f"call {self._place()} by itself", f"{way} to get its result, or use mq.quantize_layers.")
        body, _calling.scope = _calling.body, None
        return body(*args, **kwargs)

    def _check_alone(self, action: str) -> None:
        self._refuse(f"{action} {self._place()}")

    def _check_change(self, name: str, value: Any) -> None:
        super()._check_change(name, value)
        if self._link is None or isinstance(value, RUNTIME.MODULE_TYPE) or hasattr(value, "shape"):
            return
        if isinstance(value, float) and value == vars(self).get(name):
            return
        if name == "use_batch_statistics":
            self._refuse(f"set {self._place(name)}", "To hold a BatchNorm's statistics, use mq.freeze.")
        if name in ("forward", "activity_regularizer") or (name in _BUILT_IN and name not in self._SETTABLE):
            self._refuse(f"set {self._place(name)}")


class _NormScope(Scope, RunningStatistics):
    """Stands in for a BatchNorm, in a framework whose tools find BatchNorms by their class."""

    _SETTABLE = ("momentum",)

    def _describe(self, node: Node) -> None:
        mean, variance = (str(name).rpartition(".")[2] for name in node.inputs[3:5])
        self._statistics = mean, variance
        settings = {"momentum": node.attrs["momentum"], "eps": node.attrs["eps"], "weight": None, "bias": None}
        for name, value in settings.items():
            if not hasattr(self, name):
                self._attach(name, value)

    def _is_frozen(self) -> bool:
        model = self._link and self._link.model()
        return self._held or (model is not None and model._has_frozen_norms())


class BatchNorm1dScope(_NormScope, native_base(2)):  # type: ignore[misc]
    pass


class BatchNorm2dScope(_NormScope, native_base(4)):  # type: ignore[misc]
    pass


class DropoutScope(Scope, TOOLS.DROPOUT):  # type: ignore[name-defined]
    def _describe(self, node: Node) -> None:
        self._attach("p", node.attrs["p"])


def new_scope(layer: Node | None) -> Scope:
    if layer is None:
        return Scope()
    if layer.operation.state != "statistics":
        return DropoutScope()
    return BatchNorm2dScope() if len(layer.shape) == 4 else BatchNorm1dScope()


def is_norm_attribute(name: str) -> bool:
    """Whether the scope of a BatchNorm needs this name for itself."""
    return name in ("momentum", "eps", "weight", "bias") or hasattr(BatchNorm2dScope, name)


def with_momentum(node: Node, momenta: dict[str, float | None]) -> Node:
    """The node with its scope's momentum, if it is a BatchNorm and that is a number."""
    momentum = momenta.get(str(node.inputs[3]).rpartition(".")[0]) if node.operation.state == "statistics" else None
    return node if momentum is None else dataclasses.replace(node, attrs=node.attrs | {"momentum": float(momentum)})


def batch_norms(graph: Graph) -> dict[str, Node]:
    """A BatchNorm node for each scope that is to pass for the framework's BatchNorm: one with one set of statistics."""
    found = defaultdict(list)
    for node in graph.nodes if TOOLS.BATCH_NORMS else ():
        if node.operation.state == "statistics":
            found[str(node.inputs[3]).rpartition(".")[0]].append(node)
    return {
        path: first
        for path, (first, *others) in found.items()
        if path and str(first.inputs[4]).rpartition(".")[0] == path and join(path, "momentum") not in graph.state
        if all(node.inputs[3:5] == first.inputs[3:5] and node.attrs == first.attrs for node in others)
    }


def dropouts(graph: Graph) -> dict[str, Node]:
    """A node for each scope that is to pass for the framework's dropout: one that draws, and holds nothing else."""
    drawing = [node for node in graph.nodes if node.operation.state == "counter" or node.operation.attends]
    counters = {str(node.inputs[-1]): node for node in drawing if node.inputs[-1]}
    if not counters or TOOLS.DROPOUT is object:
        return {}
    others = {*graph.state, *graph.quantizers, *(call.module for call in graph.boundaries)} - counters.keys()
    parents = {scope for name in others for scope in scopes_of(name)[:-1]}
    parents |= {node.module for node in graph.nodes if node.operation.state != "counter"}
    found = {name.rpartition(".")[0]: node for name, node in counters.items()}
    return {path: node for path, node in found.items() if path and path not in parents}
