"""What each module knows about the layout of its variables."""

import dataclasses
import math
from typing import Any

from ..backend_api import Shape, selection
from ..ir.graph import Graph, StateInfo, states_by_owner
from . import layout_marks, state
from .layer_adapters import backend_layers
from .layout_marks import Mark
from .module import Module
from .weighted import Embedding, Weighted

_ATTRIBUTE = "_weight_layouts"
SEEN = "seen"  # the variable that every quantizer with a measured range has


@dataclasses.dataclass(frozen=True)
class WeightLayouts:
    """Kept by a graph model and each of its scopes, since each can load state by itself.

    Attributes:
        weights: The module's own variables that a native model has, or would have, in another layout.
        is_recorded: Whether the graph knows the native model's layouts. One from an `mq.nn` model or from a file of
            version 0.1.0 does not.
        is_activation_quantizer: Whether the module is one that a config placed, which no native model has.
    """

    weights: dict[str, StateInfo]
    is_recorded: bool
    is_activation_quantizer: bool

    def __post_init__(self) -> None:
        if self.is_recorded:
            selection.part("state_guard").install()

    def __reduce__(self) -> tuple[Any, ...]:  # so that unpickling installs the guard too
        return WeightLayouts, (self.weights, self.is_recorded, self.is_activation_quantizer)


def layouts_of(module: Any) -> WeightLayouts | None:
    return vars(module).get(_ATTRIBUTE)


def rearranged(module: Any) -> dict[str, StateInfo]:
    """The module's own variables to which tracing gave another layout."""
    layouts = layouts_of(module)
    return layouts.weights if layouts is not None and layouts.is_recorded else {}


def is_square(info: StateInfo) -> bool:
    """Whether a rearranged variable has the same shape in the graph as in the native model."""
    return info.native is not None and info.native.shape == info.shape


def attach(model: Any, graph: Graph) -> None:
    """Give a new graph model and its modules their `WeightLayouts`."""
    by_owner, is_recorded = states_by_owner(weights_of(graph)), has_record(graph)
    placed = {path for path, info in graph.quantizers.items() if not info.user_placed and info.role != "weights"}
    for path, module, _ in state.walk(model, repeat=False):
        if is_recorded or by_owner[path]:
            setattr(module, _ATTRIBUTE, WeightLayouts(by_owner[path], is_recorded, path in placed))
        mark_variables(module)


def mark_variables(module: Any) -> None:
    """Mark the module's own rearranged variables, for dicts that hold the variables themselves. A copy has no marks."""
    if names := rearranged(module):
        variables = selection.runtime().members(module)[0]
        for name in names.keys() & variables.keys():
            layout_marks.put(variables[name], Mark.REARRANGED)


def has_record(graph: Graph) -> bool:
    return any(info.native for info in graph.state.values())


def weights_of(graph: Graph) -> dict[str, StateInfo]:
    """By all their names, the variables that tracing rearranged or, without a record of that, the layers' weights."""
    if has_record(graph):
        names = [name for name, info in graph.state.items() if info.native and info.native.differs_from(info.shape)]
    else:
        users = graph.users()
        names = [name for name, info in graph.state.items() if _is_weight(name, users[name]) and _has_order(info.shape)]
    return {alias: graph.state[name] for name in names for alias in (name, *graph.state[name].aliases)}


def _is_weight(name: str, users: list[Any]) -> bool:
    # An embedding has no bias, and has the same layout everywhere.
    return bool(users) and all(
        node and node.operation.is_layer and node.operation.has_bias and node.inputs[1] == name for node in users
    )


def _has_order(shape: Shape) -> bool:
    return len(shape) > 1 and math.prod(shape) > 1


def mark_for(module: Any, name: str, shape: Shape) -> Mark | None:
    """The mark for one of a module's own variables, or None if its layout is everywhere the same."""
    if (layouts := layouts_of(module)) is not None:
        if name in layouts.weights:
            return Mark.REARRANGED if layouts.is_recorded else Mark.OUTPUTS_LAST
        return Mark.QUANTIZER if layouts.is_activation_quantizer and name == SEEN else None
    if not _has_order(shape):
        return None
    if isinstance(module, Module):
        is_layer = isinstance(module, Weighted) and not isinstance(module, Embedding)
        return Mark.OUTPUTS_LAST if is_layer and name == "weight" else None
    description = backend_layers().describe(module)
    for site in description.sites if description else ():
        is_outputs_last = site.layout.tail in ((), (len(shape) - 1,), (-1,))
        if site.position is None and site.name.lstrip("_") == name and not is_outputs_last:
            return Mark.NATIVE
    return Mark.CUSTOM
