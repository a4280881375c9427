"""Holding parts of a model still while the rest trains."""

from typing import Any

from .._base import InvalidType
from ..config.config import check_matches, matches
from ..ir.graph import Graph
from ..ir.names import join, names_of, scopes_of
from ..nn import layer_adapters, quantizer_factory, state
from ..nn.module import RUNTIME, Module
from ..simulate.graph_model import GraphModel


def freeze(model: Any, pattern: str = "*", *, weights: bool = True, ranges: bool = True) -> None:
    """Hold the matching nodes or modules still in training.

    Do it before compiling the model or making a framework's own optimizer, since both take note only once.

    Args:
        pattern: A glob over node and module names, as in a config's overrides.
        weights: Whether to hold their parameters and BatchNorm statistics. A held BatchNorm
            normalises by its running statistics.
        ranges: Whether to hold their quantizers' ranges and learned steps.
    """
    _hold(model, pattern, weights, ranges, True)


def unfreeze(model: Any, pattern: str = "*", *, weights: bool = True, ranges: bool = True) -> None:
    """Release what `freeze` holds, with the same arguments."""
    _hold(model, pattern, weights, ranges, False)


def _hold(model: Any, pattern: str, weights: bool, ranges: bool, held: bool) -> None:
    if not isinstance(pattern, str):
        raise InvalidType(f"The pattern must be a string such as 'body.*', but got {pattern!r:.80}.")
    modules, variables = state.modules(model), state.named_variables(model)
    # For each thing that can be held, by its path: the names that address it.
    addresses = {path: _scopes(path) for path in (*modules, *(name for names, _ in variables for name in names))}
    for prefix, module in modules.items():
        if isinstance(module, GraphModel):
            for path, names in _node_names(module._graph).items():
                addresses[join(prefix, path)] += [join(prefix, name) for name in names]
    check_matches(pattern, sorted({name for names in addresses.values() for name in names}), "The pattern")
    quantizers = quantizer_factory.quantizers(model)

    def is_chosen(path: str) -> bool:
        scopes = _scopes(path)
        owner = next((scope for scope in scopes if scope in quantizers), None)
        wanted = weights if owner is None else ranges
        return wanted and matches(pattern, [*addresses[path], *addresses.get(owner or path, ())])

    for names, variable in variables:
        if any(map(is_chosen, names)):
            owner = modules.get(names[0].rpartition(".")[0])
            if not RUNTIME.is_buffer(variable):
                RUNTIME.set_trainable(variable, not held)
            if RUNTIME.is_buffer(variable):
                if not isinstance(owner, Module):
                    layer_adapters.backend_layers().hold_statistics(owner, held)
                elif not names[0].endswith(("draws", "calls")):
                    owner._held = held


def _scopes(path: str) -> list[str]:
    return ["", *scopes_of(path)]


def _node_names(graph: Graph) -> dict[str, list[str]]:
    """For each variable and quantizer of a graph, the names of the nodes that use it."""
    nodes, names, activations = graph.by_name(), names_of(graph), graph.activations()
    found: dict[str, list[str]] = {}
    for main in graph.main_nodes:
        pending = [main, *(nodes[name] for name in main.fused)]
        main_names = [name for member in pending for name in names[member.name]]
        for node in pending:  # it grows by the nodes that compute the main's weights
            pending += [nodes[x] for x in node.inputs if isinstance(x, str) and x in nodes and x not in activations]
            own_output = node.output_quant if node.rounding not in ("kept", "shared") else None
            for path in (*node.inputs, node.weight_quant, own_output, node.quantizer, *node.inner_quant.values()):
                if isinstance(path, str) and (path in graph.state or path in graph.quantizers):
                    found.setdefault(path, []).extend(main_names)
    return found
