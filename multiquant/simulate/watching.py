"""Hooks into a call of any model, in either mode. A graph model then runs its float simulation, node by node.

To run a part of a graph, or to get a layer's inputs, use `cursor.Cursor`.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from .._base import trees
from ..backend_api import Function, Tensor
from ..nn import state
from ..nn.module import Module
from ..nn.quantizer import Quantizer


class Watcher:
    """The hooks. A subclass overrides those that it needs."""

    def module(self, path: str, module: Any, forward: Function, arguments: Any) -> Any:
        """Wraps each call of a module. `forward()` runs the module."""
        return forward()

    def quantizer(self, path: str, quantize: Function) -> Any:
        """Wraps each call of a quantizer. `quantize()` runs it, and returns the quantized tensor first."""
        return quantize()

    def computed(self, node: str, y: Tensor) -> None:
        """Receives a graph node's result before the node's output quantizer."""

    def finished(self, node: str, y: Tensor) -> None:
        """Receives a graph node's result after the node's output quantizer."""


class _Calls:
    """Takes the place of a tracer, to receive each module's call."""

    def __init__(self, watcher: Watcher, paths: dict[int, str]) -> None:
        self._watcher, self._paths = watcher, paths

    def call(self, module: Any, args: Any, kwargs: Any) -> Any:
        args, kwargs = trees.map_leaves(module._native, (args, kwargs))
        forward = functools.partial(module.forward, *args, **kwargs)
        return self._watcher.module(self._paths[id(module)], module, forward, (args, kwargs))


@contextlib.contextmanager
def watching(model: Any, watcher: Watcher) -> Iterator[None]:
    def tapped(path: str, method: Function) -> Function:
        return lambda *args: watcher.quantizer(path, functools.partial(method, *args))

    modules = {path: module for path, module in state.modules(model).items() if isinstance(module, Module)}
    calls = _Calls(watcher, {id(module): path for path, module in modules.items()})
    try:
        for path, module in modules.items():
            vars(module).update(_tracer=calls, _watcher=watcher)
            if isinstance(module, Quantizer):
                vars(module)["_quantize"] = tapped(path, module._quantize)
        yield
    finally:
        for module in modules.values():
            for name in ("_tracer", "_watcher", "_quantize"):
                vars(module).pop(name, None)


@contextlib.contextmanager
def state_restored(model: Any) -> Iterator[None]:
    before = state.state_dict(model)
    try:
        yield
    finally:
        state.load_state_dict(model, before)
