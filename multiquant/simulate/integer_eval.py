"""Running eval mode as the integer program, on the backend's kernels."""

import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from .. import ops
from .._base import InvalidValue
from ..backend_api import Array, Function, Tensor, backend_of, is_float, selection, to_numpy
from ..integer.arithmetic import Device, Exact
from ..integer.interpreter import Interpreter
from ..integer.lowering import lower
from ..ir.model import Model
from ..ir.resolved import NotDeployable
from ..nn import state
from ..passes.resolve import resolve

EXACT: Exact = selection.part("exact")


class _Cache:
    """Caches a model's integer program. Optimizers write variables unnoticed, so each call checks for changes."""

    def __init__(self, model: Any) -> None:
        self.has_no_program = False
        self.module_paths = [tuple(path.split(".")) for path in state.modules(model) if path]
        names = [name for aliases, _ in state.named_variables(model) for name in aliases]
        self._paths = {name: tuple(name.split(".")) for name in names}
        self._values: dict[str, Array] = {}
        self._place: str | None = None
        self._interpreter: Interpreter | None = None

    def interpreter(self, model: Any, like: Tensor) -> Interpreter | None:
        values, place = {name: to_numpy(model._member(path)) for name, path in self._paths.items()}, EXACT.place(like)
        if place == self._place and all(np.array_equal(x, self._values[name]) for name, x in values.items()):
            return self._interpreter
        self._interpreter, self._place = None, None
        try:
            self._interpreter = Interpreter(lower(resolve(Model(model._graph, values))), Device(EXACT, like))
        except InvalidValue as error:
            self.has_no_program = isinstance(error, NotDeployable) and error.permanent
        self._values, self._place = ({}, None) if self.has_no_program else (values, place)
        return self._interpreter


# Kept outside the models, so that copying or pickling a model does not include its cache.
_caches: weakref.WeakKeyDictionary[Any, _Cache] = weakref.WeakKeyDictionary()


def forget_program(model: Any) -> None:
    _caches.pop(model, None)


def run_exactly(model: Any, inputs: Sequence[Tensor], simulate: Function) -> Sequence[Tensor]:
    """Return the integer program's outputs with the float simulation's gradients; without a program, just simulate."""
    cache = _caches.get(model) or _caches.setdefault(model, _Cache(model))
    if cache.has_no_program or not all(_is_idle(model._member(path)) for path in cache.module_paths):
        return simulate(model, inputs)
    b = backend_of(*inputs)
    plain = [b.stop_gradient(b.asarray(x)) for x in inputs]
    has_codes = all(EXACT.place(x) and 0 not in x.shape and not _has_nan(x) for x in plain)
    interpreter = cache.interpreter(model, plain[0]) if has_codes else None
    if interpreter is None:
        return simulate(model, inputs)
    outputs = interpreter.dequantize(interpreter.run(interpreter.quantize(plain)))
    if half := next((b.dtype(x) for x in plain if b.dtype(x) in ("float16", "bfloat16")), None):
        outputs = [b.cast(y, half) if is_float(b.dtype(y)) else y for y in outputs]
    if not EXACT.records_gradients():
        return outputs
    pairs = zip(outputs, simulate(model, inputs), strict=True)
    return [b.straight_through(y, b.cast(near, b.dtype(y))) if is_float(b.dtype(y)) else y for y, near in pairs]


def _is_idle(module: Any) -> bool:
    """Whether a submodule is in eval mode and is not being calibrated."""
    return not getattr(module, "training", False) and getattr(module, "_observer", None) is None


def _has_nan(x: Tensor) -> bool:
    b = backend_of(x)
    return is_float(b.dtype(x)) and bool(ops.sum(b.cast(b.unary("isnan", x), "float32")))
