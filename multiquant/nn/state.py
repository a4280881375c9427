"""Walking a model, and reading and writing its state."""

import contextlib
import inspect
import itertools
import os
import re
import warnings
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from .._base import InvalidType, InvalidValue, quote_names, trees
from .._base.interrupts import Interrupts
from ..backend_api import Array, Variable, backend_of, numeric_array, selection, to_numpy
from ..integer.model import IntegerModel
from ..ir.names import join, scopes_of
from ..passes.mask_factors import former_quantizers
from . import learned_steps, older_blocks, older_traces, placeholder_scope, refined_state


def check_model(model: Any) -> None:
    if not isinstance(model, selection.runtime().MODULE_TYPE):
        hint = "Make an instance of the class." if isinstance(model, type) else "Derive it from mq.nn.Module."
        if isinstance(model, (str, os.PathLike)):
            hint = "Read a checkpoint with mq.load first, and check the order of the arguments."
        elif inspect.isroutine(model):
            hint = "Call the function, and pass the model that it returns."
        elif isinstance(getattr(model, "model", None), selection.runtime().MODULE_TYPE):
            hint = f"Pass the model attribute of this {type(model).__name__}."
        elif isinstance(model, IntegerModel):
            hint = "Pass the model that mq.convert was given."
        raise InvalidType(f"Expected a model on the {selection.backend()} backend, but got {model!r:.80}. {hint}")


def walk(model: Any, repeat: bool) -> Iterator[tuple[str, Any, dict[str, Variable]]]:
    """Yield (path, module, variables), parents first. With `repeat`, a shared module is yielded at each path."""
    check_model(model)
    runtime = selection.runtime()
    visited: set[int] = set()
    pending: list[tuple[str, Any, tuple[int, ...]]] = [("", model, ())]
    while pending:
        path, module, ancestors = pending.pop()
        if id(module) in (ancestors if repeat else visited):
            continue
        visited.add(id(module))
        variables, children = runtime.members(module)
        yield path, module, variables
        lineage = (*ancestors, id(module))
        pending.extend((join(path, name), child, lineage) for name, child in reversed(children.items()))


def modules(model: Any) -> dict[str, Any]:
    """Every module once, by its first path. The model's own path is ""."""
    return {path: module for path, module, _ in walk(model, repeat=False)}


def modules_at_all_paths(model: Any) -> dict[str, Any]:
    return {path: module for path, module, _ in walk(model, repeat=True)}


def module_paths(model: Any) -> list[list[str]]:
    """For each module, all its paths. The first is the one that `modules` gives."""
    found: dict[int, list[str]] = {}
    for path, module, _ in walk(model, repeat=True):
        found.setdefault(id(module), []).append(path)
    return list(found.values())


def kind_name(module: Any) -> str:
    """The class's name in snake case, which also names a layer that is the whole model."""
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z][a-z])", "_", type(module).__name__).lower()


def named_variables(model: Any) -> list[tuple[list[str], Variable]]:
    """Every variable once, with all its names. The first is the one that it is saved under."""
    is_buffer = selection.runtime().is_buffer
    found: dict[int, tuple[list[str], Variable]] = {}
    for path, module, own in walk(model, repeat=True):
        if _is_pending(module):
            raise InvalidValue(
                f"{type(module).__name__}{f' at {path!r}' if path else ''} has no variables yet, since it takes its "
                "size from its first input. Call the model once first, or give the layer its size."
            )
        for name in sorted(own, key=lambda name, own=own: is_buffer(own[name])):  # type: ignore[misc]
            found.setdefault(id(own[name]), ([], own[name]))[0].append(join(path, name))
    _check_no_strays(model)
    return list(found.values())


def _check_no_strays(model: Any) -> None:
    """Raise if layers are kept in a plain list or dict, where training and saving would miss them."""
    runtime, known = selection.runtime(), modules(model)
    ids = set(map(id, known.values()))
    for path, module in known.items():
        for name, value in vars(module).items() if isinstance(module, runtime.HOST) else ():
            items = trees.leaves(value) if isinstance(value, (list, dict)) and not name.startswith("_") else ()
            if any(isinstance(item, runtime.MODULE_TYPE) and id(item) not in ids for item in items):
                raise InvalidType(
                    f"{join(path, name)!r} is a plain {type(value).__name__} of layers, which would not be "
                    "trained or saved. Use nn.ModuleList."
                )


def _is_pending(module: Any) -> bool:
    return getattr(module, "_pending", False) is True


def has_pending(model: Any) -> bool:
    return any(map(_is_pending, modules(model).values()))


def build_pending(model: Any, run: Callable[[], Any]) -> None:
    """If some `LazyModule` is still waiting for an input, call `run` in eval mode."""
    if has_pending(model):
        with mode(model, False):
            run()


def variables(model: Any) -> dict[str, Variable]:
    return {names[0]: variable for names, variable in named_variables(model)}


def first_variable(model: Any) -> Variable:
    """A variable that shows which device the model is on, or None."""
    plain = None  # a tensor that is registered as a buffer may have any precision, so it comes last
    for variable in (variable for _, _, own in walk(model, repeat=False) for variable in own.values()):
        if selection.runtime().is_variable(variable):
            return variable
        plain = variable if plain is None else plain
    return plain


def parameters(model: Any) -> dict[str, Variable]:
    """The model's trainable variables, as native objects, by dotted name. A tied variable appears once."""
    is_trainable = selection.runtime().is_trainable
    return {name: variable for name, variable in variables(model).items() if is_trainable(variable)}


def state_dict(model: Any) -> dict[str, Array]:
    """NumPy copies of all parameters and buffers, by dotted name. A tied variable appears once."""
    return {name: to_numpy(variable) for name, variable in variables(model).items()}


def load_state_dict(model: Any, state: Mapping[str, Any]) -> None:
    """`mq.load_state_dict` without its check of layouts, for state that is known to be this kind of model's."""
    if not isinstance(state, Mapping):
        raise InvalidType(f"load_state_dict takes a dict from mq.state_dict, but got {state!r:.80}.")
    for path, module in modules(model).items():
        if _is_pending(module):
            module._build_like(state.get(join(path, module._sized_by[0])))
    with ready_for(model, state):
        _write_all(model, state)


@contextlib.contextmanager
def ready_for(model: Any, state: Mapping[str, Any]) -> Iterator[None]:
    """A block for loading `state`, in which the model has the quantizers and the refined codes that `state` has."""
    from . import tied_tables  # importing it settles the backend

    with (
        Interrupts().deferred(),  # or Ctrl-C could leave half of each state
        tied_tables.as_saved(modules(model), state),
        refined_state.ready_for(modules(model), state, first_variable(model)),
        learned_steps.ready_for(modules(model), state),
    ):
        yield


def _write_all(model: Any, state: Mapping[str, Any]) -> None:
    targets, given, state = variables(model), state, under_merged_names(model, state)
    if state.keys() != targets.keys() or older_blocks.has_other_constants(state, targets):
        state = older_blocks.fitted_to_blocks(modules(model), given, state, targets)
    if layers := once_decomposed(model, state):
        state = _with_whole_layers(state, targets, layers)
    if retraced := older_traces.fitted(modules(model), state, targets):
        state = retraced
    # Earlier releases left these out of the state.
    if kept := [name for name, x in targets.items() if name not in state and selection.part("importer").builds_in(x)]:
        state = {**state, **{name: to_numpy(targets[name]) for name in kept}}
    missing, unknown = [name for name in targets if name not in state], [n for n in state if n not in targets]
    if missing or unknown:
        found = {"it lacks": missing, "the model has no": unknown}
        problems = [f"{words} {quote_names(names)}" for words, names in found.items() if names]
        raise InvalidValue(
            f"The state does not fit this {type(model).__name__}: {', and '.join(problems)}. "
            "Build and quantize the model as the saved one was."
        )
    values = {name: _fitted(name, state[name], to_numpy(variable)) for name, variable in targets.items()}
    runtime = selection.runtime()
    for name, variable in targets.items():
        runtime.write(variable, runtime.tensor(values[name], variable))
    selection.part("tools").state_loaded(modules(model))
    if kept:
        warnings.warn(f"This state lacks the buffers {quote_names(kept)}, so the model keeps its own.", stacklevel=3)
    if retraced:
        warnings.warn(
            "This state is from a release that left out straight-through estimators or made variables constants. The "
            "weights were loaded, but the model keeps its own constants and some ranges. Calibrate the model again.",
            stacklevel=3,
        )
    elif layers:
        warnings.warn(
            f"This state is from a release in which each of {quote_names(layers)} was many nodes. The weights were "
            "loaded, but the quantizers between those nodes were left out. Calibrate the model again.",
            stacklevel=3,
        )
    elif len(state) < len(given) or (older_blocks.graphs_with_blocks(modules(model)) and state.keys() != given.keys()):
        warnings.warn(
            "This state has quantizers between nodes that are now one node or have more bits, and they were left out "
            "or moved. So the model rounds less than the saved one did. Evaluate it again.",
            stacklevel=3,
        )


def under_merged_names(model: Any, entries: Mapping[str, Any], prefixes: Iterable[str] = ("",)) -> dict[str, Any]:
    """Rename or drop the entries, by dotted name, of the quantizers that a graph had before its nodes were merged."""
    moved = {
        join(prefix, join(path, old)): new and join(prefix, join(path, new))
        for path, module in modules(model).items()
        if hasattr(module, "_switched_to")
        for (old, new), prefix in itertools.product(former_quantizers(module._graph).items(), prefixes)
    }
    renamed = {}
    for name, entry in entries.items():
        old = next((scope for scope in scopes_of(str(name)) if scope in moved), None)
        if old is None or moved[old]:
            renamed[name if old is None else f"{moved[old]}{name.removeprefix(old)}"] = entry
    return renamed


def once_decomposed(model: Any, names: Iterable[str]) -> list[str]:
    """The paths of the layers that are one node, but inside which `names` has the quantizers of further nodes."""
    known = modules(model)
    layers = [
        join(path, node.module)
        for path, module in known.items()
        if hasattr(module, "_switched_to")
        for node in module._graph.nodes
        if node.module and (node.operation.was_unrolled or node.operation.decomposed_as)
    ]
    strays = [scope for name in names for scope in scopes_of(str(name)) if scope.endswith("output_quant")]
    around = {outer for scope in strays if scope not in known for outer in scopes_of(scope)[:-2]}
    return [layer for layer in dict.fromkeys(layers) if layer in around]


def _with_whole_layers(state: Mapping[str, Any], targets: Mapping[str, Variable], layers: list[str]) -> dict[str, Any]:
    """Inside those layers, the state gets the model's shapes, and its values for the quantizers that it lacks."""
    inside = tuple(f"{layer}." for layer in layers)
    fitted = {name: value for name, value in state.items() if not str(name).startswith(inside)}
    for name, variable in ((name, item) for name, item in targets.items() if name.startswith(inside)):
        is_constant = name.rpartition(".")[2].startswith("constant")
        if name in state and not is_constant:
            is_alike = np.size(state[name]) == np.prod(variable.shape)
            fitted[name] = np.reshape(state[name], tuple(variable.shape)) if is_alike else state[name]
        elif is_constant or "_quant." in name:
            fitted[name] = to_numpy(variable)
    return fitted


def write(variable: Variable, array: Array) -> None:
    """Assign `array` to a variable, keeping the variable's dtype and device."""
    b, runtime = backend_of(variable), selection.runtime()
    runtime.write(variable, b.cast(runtime.tensor(array, variable), b.dtype(b.asarray(variable))))


def _fitted(name: str, value: Any, current: Array) -> Array:
    array = numeric_array(value, f"The state's {name!r}")
    if array.shape != current.shape or not np.can_cast(array.dtype, current.dtype, "same_kind"):
        is_rearranged = array.shape != current.shape and array.size == current.size and array.ndim > 1
        raise InvalidValue(
            f"The state's {name!r} is {array.dtype} of shape {array.shape}, but the model's is "
            f"{current.dtype} of shape {current.shape}. Build the model as the saved one was."
            + " Between a native model and its graph model, use mq.copy_weights."
            * is_rearranged
        )
    return array.astype(current.dtype)


@contextlib.contextmanager
def mode(model: Any, training: bool) -> Iterator[None]:
    """Put every module in training or eval mode for the block, and restore each module's mode afterwards."""
    runtime = selection.runtime()
    before = [(module, getattr(module, "training", training)) for module in modules(model).values()]
    try:
        for module, _ in before:
            runtime.set_training(module, training)
        with placeholder_scope.allowed(not training):  # tracing, building and calibration run uncalibrated models
            yield
    finally:
        for module, was_training in before:
            runtime.set_training(module, was_training)


def frozen(model: Any) -> tuple[str, ...]:
    """The names of the parameters that do not train."""
    runtime = selection.runtime()
    named = variables(model).items()
    return tuple(name for name, item in named if not runtime.is_buffer(item) and not runtime.is_trainable(item))


def held(model: Any) -> tuple[str, ...]:
    """The paths of the modules whose ranges or BatchNorm statistics are frozen."""
    return tuple(path for path, module in modules(model).items() if getattr(module, "_held", False))


def set_frozen(model: Any, frozen: Container[str], held: Container[str]) -> None:
    runtime = selection.runtime()
    for name, variable in variables(model).items():
        if not runtime.is_buffer(variable):
            runtime.set_trainable(variable, name not in frozen)
    for path, module in modules(model).items():
        if hasattr(module, "_held") and module._held != (path in held):
            module._held = path in held
