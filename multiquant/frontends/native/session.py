"""One run of a native model, in which the framework's operations become nodes."""

import contextlib
import dataclasses
import functools
import inspect
import itertools
import threading
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from ... import nn
from ..._base import Error, trees
from ...backend_api import Array, Function, Importer, Tensor, backend_of, framework_of, is_float, recording_in, to_numpy
from ...ir.graph import QuantizerInfo
from ...ir.operations import OPERATIONS
from ...ir.shapes import placeholder
from ...nn.layer_adapters import sites_in_use
from ...nn.module import RUNTIME
from ..call_log import CallLog, locate_native
from ..inventory import Inventory
from ..symbol import ModuleCall, Symbol
from ..tracer import is_layer, quantizer_info, restore, symbol_names
from . import elementwise
from .estimators import record_deployable
from .recorder import MISSING, Missing, Recorder

_CONTAINERS = (dict, list, OrderedDict, defaultdict)
ACTIVATION_HOOK = "a hook on the gradient of a tensor inside the model"
CUSTOM_GRADIENT = "a custom gradient function, for which there is mq.ops.straight_through"
RANDOM_DRAWS = "its own random draws"


class Session:
    """Runs the model's own Python on the framework's tensors, and marks each tensor with its symbol in the graph.

    A tensor is live if it depends on an input or a parameter. Operations on live tensors become nodes. All others
    are simply computed, and their results become constants.
    """

    def __init__(self, importer: Importer, inventory: Inventory, batch_axes: Mapping[int, int], training: bool) -> None:
        self._importer, self._inventory, self._model = importer, inventory, inventory.modules[""]
        self.recorder = Recorder(self._call_of("", self._model), batch_axes, training)
        self.quantizers: dict[str, QuantizerInfo] = {}
        self.lowest_precision = "float32"
        self.dropped: dict[str, None] = {}  # what the model does that a graph does not, in the order found
        self.with_gradients = False
        self.forced_draw: float | None = None  # takes the place of the model's uniform random numbers
        self.refusal: Error | None = None  # as it was raised, since frameworks wrap what passes through them
        self._watcher, self._thread = importer.WATCHER(self), threading.get_ident()
        self.log = CallLog(self.recorder.nodes, lambda x: locate_native(self.recorder, x, self._symbol(x)))

    def run(self, inputs: Sequence[Array], with_gradients: bool = False) -> Any:
        """Run the model, and return its outputs as symbols and arrays."""
        self.with_gradients = with_gradients
        for name, variable in self._inventory.variables.items():
            self._watcher.mark(variable, self.recorder.symbol(name, self._inventory.values[name]))
        tensors = [self._importer.tensor(self._model, x) for x in inputs]
        for tensor in tensors:
            self.recorder.inputs.append(self.recorder.add("input", (), {}, _like(tensor)))
            self._watcher.mark(tensor, self.recorder.inputs[-1])
        given = self._inventory.example.given(tensors)
        with self._intercepting_calls(), self._watcher.watching(), recording_in(self), np.errstate(all="ignore"):
            if with_gradients:
                result = self._importer.call_with_gradients(self, self._model, given)
            else:
                result = self._importer.call(self._model, given, self.recorder.training)
        return self.lift(as_tree(result))

    def refuse(self, problem: str) -> NoReturn:
        try:
            self.recorder.refuse(problem)
        except Error as error:
            self.refusal = error
            raise

    def refuse_reading(self) -> NoReturn:
        """Stop the import, because Python is about to read the values of a live tensor."""
        self.refuse(
            "it reads a tensor's values in Python (as in `if x > 0`, x.item() or x.numpy()), but a graph has to "
            "be the same for all values. Pick with `where`, or use mq.quantize_layers, which needs no graph"
        )

    def guard(self, read: Function) -> Function:
        """Wrap a method that reads a tensor's values, so that it refuses live tensors."""

        def guarded(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
            return self.refuse_reading() if self.is_live(tensor) else read(tensor, *args, **kwargs)

        return guarded

    def check_write(self, tensor: Tensor) -> None:
        """Refuse an in-place write to this tensor if it is one of the model's variables."""
        symbol = self._symbol(tensor)
        if symbol is None or (self.recorder.training and symbol.value.dtype.kind == "i"):
            return  # an integer written in training is a BatchNorm's count of batches
        if symbol.name in self._inventory.state:
            self.refuse(
                f"it changes its variable {symbol.name!r}, which in a graph only BatchNorm and quantizers can do. "
                "Use mq.quantize_layers, which needs no graph"
            )

    def outdate(self, tensor: Tensor, written: Tensor) -> None:
        """Make this tensor unusable in the graph, because its memory was changed through the view `written`."""
        what = {"what": "a write through another view of a tensor"}
        self._watcher.mark(tensor, self.recorder.add(MISSING, [self._symbol(written)], what, _like(tensor)))

    def _symbol(self, value: Any) -> Symbol | None:
        return self._watcher.mark_of(value) if _is_tensor(value) else None

    def is_live(self, tree: Any) -> bool:
        """Whether any tensor in the tree depends on an input or a parameter."""
        state = self._inventory.state
        symbols = (symbol for symbol in map(self._symbol, trees.leaves(tree)) if symbol is not None)
        return any(symbol.name not in state or not state[symbol.name].buffer for symbol in symbols)

    def lift(self, tree: Any) -> Any:
        """Replace each tensor in the tree with its symbol or, if it has none, with an array or a number."""

        def lifted(value: Any) -> Any:
            if not _is_tensor(value):
                return value
            if (symbol := self._symbol(value)) is not None:
                return symbol
            array = to_numpy(value)
            return array.item() if array.ndim == 0 else array

        return trees.map_leaves(lifted, tree)

    def lower(self, tree: Any, like: Tensor) -> Any:
        """Replace each symbol in the tree with a placeholder tensor that is marked with it."""

        def lowered(value: Any) -> Any:
            if not isinstance(value, Symbol):
                return value
            tensor = self._watcher.stand_in(value.shape, like)
            self._watcher.mark(tensor, value)
            return tensor

        return trees.map_leaves(lowered, tree)

    def operation(
        self,
        name: str,
        rule: Function | None,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        run: Callable[[], Any],
        may_skip: bool = True,
    ) -> Any:
        """Record one of the framework's operations, and give its result.

        Args:
            rule: Translates the operation. It gets symbols for tensors, and returns None for a result that it lacks.
            run: Computes the result.
            may_skip: Return placeholder tensors without calling `run`, if all the results are floats.
        """
        if not self.is_live((args, kwargs)):
            return run()
        lifted, symbols = self.lift((tuple(args), dict(kwargs))), None
        try:
            symbols = None if rule is None else rule(*lifted[0], **lifted[1])
        except Missing as missing:
            name += f" {missing}"
        except (Error, TypeError):  # a form of it that the rule does not know
            name += " with these arguments"
        flat = list(symbols) if isinstance(symbols, (tuple, list)) else [symbols]
        like = _first_float((args, kwargs))
        self._note_precision(like)
        if may_skip and like is not None and all(_is_float_symbol(item) for item in flat):
            return self.lower(symbols, like)
        result = run()
        operands = [item for item in trees.leaves(lifted) if isinstance(item, Symbol)]
        for tensor, symbol in zip(trees.leaves(result), itertools.chain(flat, itertools.repeat(None)), strict=False):
            if _is_tensor(tensor) and not isinstance(symbol, np.ndarray):
                what = name if symbols is None else f"a further result of {name}"
                lacking = symbol is None
                self._watcher.mark(
                    tensor, self.recorder.add(MISSING, operands, {"what": what}, _like(tensor)) if lacking else symbol
                )
        return result

    def follows(self, values: Any) -> bool:
        return threading.get_ident() == self._thread and self.is_live(values)

    def record(self, op: str, operands: tuple[Any, ...], attrs: dict[str, Any]) -> Tensor:
        """Record one of our own operations, which the model has called on the framework's tensors."""
        if OPERATIONS[op].is_random and attrs["seed"] is None:
            self.refuse(
                f"it calls mq.quant.{op} without a seed, so its graph cannot be checked against it. "
                "Pass seed=, or use an mq.nn.Quantizer with a stochastic spec"
            )
        lifted = self.lift(tuple(to_numpy(x) if isinstance(x, (list, tuple)) else x for x in operands))
        symbol, like = record_deployable(self.recorder, op, lifted, attrs), _first_float(operands)
        self._note_precision(like)
        self._note_gradients()
        if like is not None and _is_float_symbol(symbol):
            return self.lower(symbol, like)
        # The framework computes with whole numbers for real, so they must be valid as indices.
        result, first = self._importer.tensor(self._model, np.array(symbol.value)), next(filter(_is_tensor, operands))
        if not _is_float_symbol(symbol) and not OPERATIONS[op].ranks:
            result = backend_of(first).cast(result, backend_of(first).dtype(first))
        self._watcher.mark(result, symbol)
        return result

    def _note_gradients(self) -> None:
        """For what is recorded whole, and so is hidden from the watcher."""
        if self.with_gradients and (what := self._importer.gradient_stop()):
            self.dropped[what] = None

    def _note_precision(self, like: Tensor) -> None:
        if like is not None and backend_of(like).dtype(like) in ("float16", "bfloat16"):
            self.lowest_precision = backend_of(like).dtype(like)

    def cast(self, name: str, x: Tensor, result: Tensor) -> Tensor:
        """Record an operation that has converted `x` to the dtype of `result`."""
        rule = functools.partial(elementwise.cast, kind=_like(result).dtype.kind)
        return self.operation(name, rule, (x,), {}, lambda: result, may_skip=False)

    @contextlib.contextmanager
    def _intercepting_calls(self) -> Iterator[None]:
        """Route every module's calls through this session. Afterwards, undo that and any attributes the run set."""
        with contextlib.ExitStack() as stack:
            for path, module in self._inventory.modules.items():
                stack.callback(restore, module, dict(vars(module)))
                # Containers that a call may change in place, such as a table of buffers or a cache.
                containers = [(x, _entries(x)) for x in vars(module).values() if type(x) in _CONTAINERS]
                stack.callback(_refill, containers)
                if isinstance(module, nn.Module) and (path in self._inventory.quantizers or is_layer(module)):
                    vars(module)["_tracer"] = self
                else:
                    vars(module)[self._method(module)] = self._wrapped(path, module)
            yield
            self._check_variables()

    def _check_variables(self) -> None:
        for module in self._inventory.modules.values():
            for name, variable in RUNTIME.members(module)[0].items():
                if (symbol := self._symbol(variable)) is not None and symbol.from_input:
                    self.refuse(f"it replaces its variable {name!r}. Use mq.quantize_layers, which needs no graph")

    def _method(self, module: Any) -> str:
        return "forward" if isinstance(module, nn.Module) else self._importer.METHOD

    def _call_of(self, path: str, module: Any) -> ModuleCall:
        method = self._method(module)
        function = getattr(type(module), method, None)  # a TorchScript module's class has none
        if isinstance(module, nn.Module):
            is_whole = is_layer(module)
        else:
            is_own = (getattr(function, "__module__", None) or "").startswith(self._importer.PACKAGE)
            is_whole = function in self._importer.LAYERS or (is_own and not RUNTIME.members(module)[1])
        return ModuleCall(path, f"{type(module).__name__}.{method}", is_whole and path != "")

    def _wrapped(self, path: str, module: Any) -> Function:
        original = getattr(module, self._method(module))
        rule = self._importer.LAYERS.get(getattr(original, "__func__", original))
        rule = None if sites_in_use(module) else rule  # a rule would bypass the quantizers of `quantize_layers`

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if path in self._inventory.quantizers:
                return self.call(module, args, kwargs)
            call, given = self._call_of(path, module), self._names((args, kwargs))
            with self.recorder.inside(call), self.recorder.sites.call(path, not call.is_layer, given) as returned:
                with self.log.call(path, args, kwargs) as logged:
                    result = None if rule is None else self._translate_layer(rule, module, args, kwargs)
                    result = logged(original(*args, **kwargs) if result is None else result)
                returned.update(self._names(result))
            return result

        return wrapper

    def _names(self, tree: Any) -> set[str]:
        return symbol_names(list(map(self._symbol, trees.leaves(tree))))

    def _translate_layer(self, rule: Function, layer: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Translate a whole layer by its rule. None means that its operations are to be recorded one by one."""
        variables = RUNTIME.members(layer)[0]
        like = _first_float((args, kwargs, variables))
        if like is None or not self.is_live((args, kwargs, variables)):
            return None
        self._note_precision(like)
        self._note_gradients()
        lifted = self.lift((tuple(args), kwargs))
        try:
            return self.lower(rule(self, layer, *lifted[0], **lifted[1]), like)
        except (Missing, TypeError):  # TypeError is for arguments that the rule does not know
            return None

    def call(self, module: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Call a quantizer or an `mq.nn` layer inside a native model. These take symbols directly."""
        if "training" in kwargs and "training" not in inspect.signature(module.forward).parameters:  # Keras's mode
            given, rest = kwargs["training"], {name: x for name, x in kwargs.items() if name != "training"}
            follows_mode = isinstance(module, nn.Dropout) or getattr(module, "_held", None) is False
            if self.recorder.training and given is False and follows_mode:
                self.dropped["training=False for an mq.nn layer or a quantizer, for which there is mq.freeze"] = None
            return self.call(module, args, rest)
        path, own = self._inventory.paths[id(module)], RUNTIME.members(module)[0]
        lifted = self.lift((tuple(args), kwargs))
        self._note_gradients()
        with self.recorder.inside(self._call_of(path, module)):
            if path in self._inventory.quantizers:
                result = self._quantized(path, module, *lifted[0], *lifted[1].values())
            else:
                before = dict(vars(module))
                vars(module).update(self.lift(own))
                with self.log.call(path, args, kwargs) as logged:
                    result = logged(module.forward(*lifted[0], **lifted[1]))
                for name in own:  # the model may go on to read them, as it does a tied weight
                    vars(module).update({name: before[name]}) if name in before else vars(module).pop(name)
        if symbol_names((args, kwargs)):
            return result
        return self.lower(result, _first_float((args, kwargs, own)))

    def _quantized(self, path: str, module: Any, x: Any) -> Any:
        info = quantizer_info(path, module)
        if info.spec == "float":
            return x
        self.quantizers[path] = info
        return self.recorder.record("quantize", (x,), {"quantizer": path})


@contextlib.contextmanager
def patched(owner: Any, name: str, wrap: Callable[[Function], Function]) -> Iterator[None]:
    """Wrap a framework function that the watcher cannot see. Other threads still get the original.

    Use it only during `capture_native`, whose lock keeps two threads from patching at once.
    """
    original, was_own, before = getattr(owner, name), name in vars(owner), vars(owner).get(name)
    wrapped, thread = wrap(original), threading.get_ident()

    def patch(*args: Any, **kwargs: Any) -> Any:
        return (wrapped if threading.get_ident() == thread else original)(*args, **kwargs)

    setattr(owner, name, patch)
    try:
        yield
    finally:
        setattr(owner, name, before) if was_own else delattr(owner, name)


def _entries(container: Any) -> list[tuple[Any, Any]]:
    return list(container.items() if isinstance(container, dict) else enumerate(container)) if container else []


def _refill(containers: list[tuple[Any, list[tuple[Any, Any]]]]) -> None:
    for container, entries in containers:
        now = _entries(container)
        if (now or entries) and [id(x) for _, x in now] != [id(x) for _, x in entries]:
            container.clear()
            container.update(entries) if isinstance(container, dict) else container.extend(x for _, x in entries)


def as_tree(result: Any) -> Any:
    """Convert output objects, such as Hugging Face's, to plain dicts, lists and tuples."""
    if isinstance(result, Mapping):
        return {key: as_tree(item) for key, item in result.items()}
    if dataclasses.is_dataclass(result):
        return {field.name: as_tree(getattr(result, field.name)) for field in dataclasses.fields(result)}
    if isinstance(result, (tuple, list)):
        return (list if isinstance(result, list) else tuple)(map(as_tree, result))
    return result


def _is_tensor(value: Any) -> bool:
    return not isinstance(value, Symbol) and framework_of(value) != ""


def _is_float_symbol(value: Any) -> bool:
    return isinstance(value, Symbol) and value.value.dtype.kind == "f"


def _first_float(tree: Any) -> Tensor:
    return next((x for x in trees.leaves(tree) if _is_tensor(x) and is_float(backend_of(x).dtype(x))), None)


def _like(tensor: Tensor) -> Array:
    dtype = backend_of(tensor).dtype(tensor)
    return placeholder(tuple(tensor.shape), "float32" if is_float(dtype) else "bool" if dtype == "bool" else "int64")
