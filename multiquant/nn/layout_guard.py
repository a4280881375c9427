"""Refusing state that is in the other layout: a native model's in a graph model, or the reverse.

Both have the same names, and a square weight has the same shape too. What tells them apart is the marks on the
arrays, the entries that only one of the two can have, and the values that the model holds now.
"""

import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, NoReturn

import numpy as np

from .._base import InvalidValue, quote_names
from ..backend_api import Shape, Variable, to_numpy
from ..ir.graph import StateInfo
from ..ir.names import join, scopes_of
from . import layout_marks, state
from .layout_marks import Mark, clash, mark_of
from .module import RUNTIME, Module
from .weight_layouts import SEEN, is_square, layouts_of, mark_for, rearranged

THE_WAY = "mq.copy_weights(source, destination) moves weights between a native model and its graph model."
RANGE = f".output_quant.{SEEN}"  # how the name of an activation quantizer's entry ends


class WrongLayout(InvalidValue, RuntimeError):
    """Also a RuntimeError, which torch and MindSpore raise for state that does not fit."""


class _Target(NamedTuple):
    """A variable of the model that is being loaded."""

    module: Any
    leaf: str
    variable: Variable

    def mark(self) -> Mark | None:
        shape = _shape(self.variable)
        return None if shape is None else mark_for(self.module, self.leaf, shape)


def refuse(names: Iterable[str], into_ours: bool, has: str = "has") -> NoReturn:
    theirs, wanted = ("a native model's", "multiquant's") if into_ours else ("multiquant's", "the framework's")
    raise WrongLayout(
        f"The state {has} {quote_names(names)} in {theirs} layout, but this model needs {wanted}, in which the "
        f"axes have another order. Load the state into the kind of model that saved it. {THE_WAY}"
    )


def mark_entries(
    module: Any, entries: Mapping[str, Any], prefix: str, put: Callable[[Any, Mark], None] = layout_marks.put
) -> None:
    """Mark the entries that hold the module's own variables."""
    for name in RUNTIME.members(module)[0]:
        value = entries.get(prefix + name)
        if (shape := _shape(value)) is not None and (mark := mark_for(module, name, shape)) is not None:
            put(value, mark)


def check(model: Any, entries: Mapping[str, Any], may_assume: bool = True) -> None:
    """Raise if some of the entries are in another layout than the model's.

    Args:
        entries: State for some or all of the model's variables, by dotted name.
        may_assume: If nothing shows the layout, whether to warn and assume the model's.
    """
    modules, targets = dict[str, Any](), dict[str, _Target]()
    for path, module, variables in state.walk(model, repeat=True):
        modules[path] = module
        targets |= {join(path, leaf): _Target(module, leaf, variable) for leaf, variable in variables.items()}
    given = {name: entries[name] for name in targets if name in entries and _shape(entries[name]) is not None}
    marked = {name: mark for name, value in given.items() if (mark := mark_of(value)) is not None}
    if wrong := [name for name, mark in marked.items() if clash(mark, targets[name].mark())]:
        refuse(wrong, into_ours=isinstance(targets[wrong[0]].module, Module))
    # The ranges of activations that this model does not quantize. They come from a quantized graph model.
    strays = {
        name: value
        for name, value in entries.items()
        if isinstance(name, str) and name.endswith(RANGE) and name not in targets
    }
    if traced := {name.removesuffix(RANGE).rpartition(".")[0] for name in strays}:
        suspects = [name for name in given if name not in marked and traced.intersection(["", *scopes_of(name)])]
        _check_native_weights({name: targets[name] for name in suspects}, given)
    graphs: dict[str, dict[str, _Target]] = {}
    ours = {path for path, module in modules.items() if layouts_of(module) is not None}
    for name, target in targets.items():
        if (layouts := layouts_of(target.module)) is not None and layouts.is_recorded:
            outermost = next(path for path in ("", *scopes_of(name)) if path in ours)
            graphs.setdefault(outermost, {})[name] = target
    for path, own in graphs.items():
        has_stray = any(mark_of(x) is None and path in ("", *scopes_of(name)) for name, x in strays.items())
        _check_graph(own, given, has_stray, may_assume)


def _check_native_weights(targets: dict[str, _Target], given: dict[str, Any]) -> None:
    """Refuse a graph model's weights, unless those that are not square show that the user has converted them."""
    weights = {name: tuple(item.variable.shape) for name, item in targets.items() if item.mark() is Mark.NATIVE}
    oblong = [name for name, shape in weights.items() if shape != (*shape[2:], shape[1], shape[0])]
    is_converted = oblong and all(_shape(given[name]) == weights[name] for name in oblong)
    if weights and not is_converted:
        refuse(weights, into_ours=False, has="has a graph model's quantizers, so it seems to have")


def _check_graph(targets: dict[str, _Target], given: dict[str, Any], has_stray: bool, may_assume: bool) -> None:
    """Check the entries for one graph model, or for one scope that loads state by itself."""
    weights = {name: info for name, item in targets.items() if (info := rearranged(item.module).get(item.leaf))}
    unmarked = {name: given[name] for name in targets if name in given and mark_of(given[name]) is None}
    found = {
        name: _layout_of(x, targets[name].variable, weights[name]) for name, x in unmarked.items() if name in weights
    }
    if native := [name for name in found if found[name] == "native"]:
        refuse(native, into_ours=True)
    ranges = [name for name, item in targets.items() if item.mark() is Mark.QUANTIZER]
    unknown = [name for name in found if found[name] == "unknown"]
    # A marked entry proves nothing about the others, which were put beside it from elsewhere.
    if not unknown or has_stray or "ours" in found.values() or any(name in unmarked for name in ranges):
        return
    is_whole = {id(weights[name]) for name in found} == set(map(id, weights.values()))
    if not may_assume or (is_whole and ranges and not any(name in given for name in ranges)):
        refuse(unknown, into_ours=True, has="is a float model's, so it seems to have")
    warnings.warn(
        f"Nothing in this state shows the layout of {quote_names(unknown)}, so it is read as multiquant's. If it "
        f"is a native model's, the weights are loaded transposed. {THE_WAY}",
        stacklevel=4,
    )


def _layout_of(entry: Any, variable: Variable, info: StateInfo) -> str:
    """Returns "native" or "ours" if the entry shows that, "harmless" if it does not matter, or else "unknown"."""
    assert info.native is not None
    if _shape(entry) != info.shape:
        return "native" if _shape(entry) == info.native.shape else "harmless"  # the loader refuses it
    if not is_square(info):
        return "ours"
    try:
        value, now = to_numpy(entry), to_numpy(variable)
    except (RuntimeError, TypeError):  # one has no values, as on torch's meta device
        return "unknown"
    converted = info.native.to_graph(value, info.shape)
    if np.array_equal(value, now) or np.array_equal(value, converted):
        return "harmless"
    return "native" if np.array_equal(converted, now) else "unknown"


def _shape(value: Any) -> Shape | None:
    try:
        return tuple(value.shape)
    except (AttributeError, RuntimeError, TypeError):  # it is no array, or a lazy layer's weight without a size
        return None
