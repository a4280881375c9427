"""Loading the state of a graph that an earlier release traced without its straight-through estimators."""

from collections.abc import Iterable, Mapping
from typing import Any

from ..backend_api import Variable, to_numpy
from ..ir.names import join, scopes_of


def graphs_without_ranges(modules: Mapping[str, Any], names: Iterable[str]) -> list[str]:
    """The paths of the graph models for which `names` has ranges, but none for their straight-through estimators."""
    scopes, found = {scope for name in names for scope in scopes_of(str(name))}, []
    for path, module in modules.items():
        if hasattr(module, "_switched_to"):
            nodes = [node for node in module._graph.nodes if node.output_quant]
            known = [node for node in nodes if join(path, node.output_quant) in scopes]
            if known and any(x.operation.is_estimator for x in nodes) > any(x.operation.is_estimator for x in known):
                found.append(path)
    return found


def with_own_quantizers(state: Mapping[str, Any], targets: Mapping[str, Variable], paths: list[str]) -> dict[str, Any]:
    """Those graphs keep their constants, and their values for the activation quantizers that the state lacks."""

    def is_constant(name: str) -> bool:
        return name.rpartition(".")[2].startswith("constant")

    def is_made(name: str) -> bool:
        return not {"", *scopes_of(name)}.isdisjoint(paths) and (".output_quant." in name or is_constant(name))

    own = {
        name: to_numpy(x) for name, x in targets.items() if is_made(name) and (name not in state or is_constant(name))
    }
    return {name: value for name, value in state.items() if name in targets or not is_made(str(name))} | own
