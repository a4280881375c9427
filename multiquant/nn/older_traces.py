"""Loading the state of a graph that an earlier release traced without its estimators, or with variables built in."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ..backend_api import Variable, to_numpy
from ..ir.graph import Graph
from ..ir.names import join
from .older_blocks import is_constant


def fitted(modules: Mapping[str, Any], state: Mapping[str, Any], targets: Mapping[str, Variable]) -> dict[str, Any]:
    """Such state, made to fit the model. The result is empty for any other state."""
    found: dict[str, Any] = {}
    for path, module in modules.items():
        if hasattr(module, "_switched_to"):
            graph = module._graph
            found |= _for_estimators(graph, path, state, targets) | _for_built_in(graph, path, state, targets)
    return found and {name: x for name, x in state.items() if name in targets or not _is_made(str(name))} | found


def _is_made(name: str) -> bool:
    return is_constant(name, "") or ".output_quant." in name


def _for_estimators(
    graph: Graph, path: str, state: Mapping[str, Any], targets: Mapping[str, Variable]
) -> dict[str, Any]:
    surrogates = graph.surrogates()
    added = [node for node in graph.nodes if node.operation.is_estimator or node.name in surrogates]
    quantizers = tuple(f"{join(path, str(node.output_quant))}." for node in added if node.rounding == "own")
    if not added or any(str(name).startswith(quantizers) for name in state):
        return {}
    found = {name: to_numpy(x) for name, x in targets.items() if name.startswith(quantizers)}
    for variable in {x for node in added for x in node.inputs if isinstance(x, str) and x in graph.state}:
        name, info = join(path, variable), graph.state[variable]
        if name not in state and info.buffer:  # its value was built in
            found[name] = to_numpy(targets[name])
        elif name in state and np.shape(state[name]) != info.shape == np.shape(np.squeeze(state[name])):
            found[name] = np.squeeze(state[name])
    constants = [join(path, name) for name in graph.state if is_constant(name, "")]
    return found and found | {name: to_numpy(targets[name]) for name in constants}


def _for_built_in(graph: Graph, path: str, state: Mapping[str, Any], targets: Mapping[str, Variable]) -> dict[str, Any]:
    """Such state has more constants than the graph. Later nodes had other numbers, so no range can be trusted."""
    has_more = any(name not in targets and is_constant(name, path) for name in state)
    if not has_more or not any(x.native for x in graph.state.values()):
        return {}
    own = [name for name in targets if not path or name.startswith(f"{path}.")]
    lacking = {join(path, name) for name, info in graph.state.items() if info.buffer} - state.keys()
    kept = {name: to_numpy(targets[name]) for name in own if _is_made(name) or name in lacking}
    return {name: state[name] for name in own if name in state} | kept
