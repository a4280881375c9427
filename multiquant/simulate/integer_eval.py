"""Running eval mode as the integer program, on the backend's kernels."""

import threading
import warnings
import weakref
from collections.abc import Sequence
from typing import Any

from .. import ops
from .._base import InvalidValue
from .._base.fingerprints import fingerprint
from ..backend_api import Function, Tensor, backend_of, is_float, selection, to_numpy
from ..integer.arithmetic import Device, Exact, TooWide
from ..integer.interpreter import Interpreter
from ..ir.graph import Graph, Node
from ..ir.mask_inputs import check_masks
from ..ir.model import Model
from ..ir.resolved import NotDeployable
from ..nn import range_watch, state
from ..ops.record import Scale
from ..passes.resolve import resolve
from ..targets.programs import own_program, own_target, takes_float
from .saturation import Saturation

EXACT: Exact = selection.part("exact")


class _Cache:
    """Caches a model's integer program.

    Each call takes a fingerprint of the variables. Version counters would miss writes through `.data` or a NumPy view.
    """

    def __init__(self, model: Any) -> None:
        self.has_no_program = False
        self.module_paths = [tuple(path.split(".")) for path in state.modules(model) if path]
        names = [name for aliases, _ in state.named_variables(model) for name in aliases]
        self._paths = {name: tuple(name.split(".")) for name in names}
        self.input_paths = [_quantizer_of(model._graph, node) for node in model._graph.inputs]
        self._key: tuple[bytes, str | None] | None = None
        self._interpreter: Interpreter | None = None
        self._lock = threading.Lock()
        self.softmaxes = {
            node.result: tuple(node.output_quant.split("."))
            for node in model._graph.nodes
            if node.output_quant and not node.is_input and node.operation.scale is Scale.PROBABILITY
        }
        self.saturation = Saturation(self.softmaxes)

    def interpreter(self, model: Any, like: Tensor) -> Interpreter | None:
        variables = {name: model._member(path) for name, path in self._paths.items()}
        key = fingerprint(map(EXACT.view, variables.values())), EXACT.place(like)
        with self._lock:
            if key != self._key:
                self._build(model, variables, like)
            return self._interpreter

    def _build(self, model: Any, variables: dict[str, Any], like: Tensor) -> None:
        self._interpreter, self._key, self.saturation = None, None, Saturation(self.softmaxes)
        values = {name: to_numpy(variable) for name, variable in variables.items()}
        try:
            self._interpreter = Interpreter(own_program(resolve(Model(model._graph, values))), Device(EXACT, like))
        except InvalidValue as error:
            self.has_no_program = isinstance(error, NotDeployable) and error.permanent
            target = own_target(model._graph)
            if isinstance(error, NotDeployable) and target is not None and not takes_float(target, model._graph):
                text = f"Eval mode runs the float simulation, and not the arithmetic of {target.name!r}. {error}"
                warnings.warn(text, stacklevel=1)
        # Of the copies, because another thread may have written a variable meanwhile.
        self._key = fingerprint(values.values()), EXACT.place(like)


def _quantizer_of(graph: Graph, node: Node) -> tuple[str, ...] | None:
    """The path of an input's quantizer, which may be one that the user placed."""
    placed = (x.quantizer for x in graph.nodes if x.quantizer and x.inputs[:1] == (node.name,))
    path = node.output_quant or next(placed, None)
    return tuple(path.split(".")) if path else None


# Kept outside the models, so that copying or pickling a model does not include its cache.
_caches: weakref.WeakKeyDictionary[Any, _Cache] = weakref.WeakKeyDictionary()


def forget_program(model: Any) -> None:
    _caches.pop(model, None)


def run_exactly(model: Any, inputs: Sequence[Tensor], simulate: Function) -> Sequence[Tensor]:
    """Return the integer program's outputs with the float simulation's gradients; without a program, just simulate."""
    model._check_scopes()
    check_masks(model._graph, inputs)
    cache = _caches.get(model) or _caches.setdefault(model, _Cache(model))
    ports = zip(model._graph.inputs, cache.input_paths, inputs, strict=True)
    seen = ((node.name, model._member(path), x) for node, path, x in ports if path)
    # At the example's size, `calibrate` has judged a flat softmax by what it does to the outputs.
    softmaxes = cache.softmaxes.values() if cache.softmaxes and _is_resized(model._graph, inputs) else ()
    range_watch.see_graph(seen, map(model._member, softmaxes))
    if cache.has_no_program or not all(_is_idle(model._member(path)) for path in cache.module_paths):
        return simulate(model, inputs)
    b = backend_of(*inputs)
    plain = [b.stop_gradient(b.asarray(x)) for x in inputs]
    has_codes = all(EXACT.place(x) and 0 not in x.shape and not _has_nan(x) for x in plain)
    interpreter = cache.interpreter(model, plain[0]) if has_codes else None
    if interpreter is None:
        return simulate(model, inputs)
    try:
        with cache.saturation.watched(lambda: simulate(model, inputs)) as see:
            outputs = interpreter.dequantize(interpreter.run(interpreter.quantize(plain), see=see))
    except TooWide:
        return simulate(model, inputs)
    if half := next((b.dtype(x) for x in plain if b.dtype(x) in ("float16", "bfloat16")), None):
        outputs = [b.cast(y, half) if is_float(b.dtype(y)) else y for y in outputs]
    if not EXACT.records_gradients():
        return outputs
    pairs = zip(outputs, simulate(model, inputs), strict=True)
    return [b.straight_through(y, b.cast(near, b.dtype(y))) if is_float(b.dtype(y)) else y for y, near in pairs]


def _is_resized(graph: Graph, inputs: Sequence[Tensor]) -> bool:
    shapes = (tuple(backend_of(x).asarray(x).shape) for x in inputs)
    return any(node.shape[1:] != shape[1:] for node, shape in zip(graph.inputs, shapes, strict=True))


def _is_idle(module: Any) -> bool:
    """Whether a submodule is in eval mode and is not being calibrated."""
    return not getattr(module, "training", False) and getattr(module, "_observer", None) is None


def _has_nan(x: Tensor) -> bool:
    b = backend_of(x)
    return is_float(b.dtype(x)) and bool(ops.sum(b.cast(b.unary("isnan", x), "float32")))
