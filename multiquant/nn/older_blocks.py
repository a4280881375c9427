"""Fitting state without a graph to a transformer, from a release that quantized its blocks like other nodes."""

from collections.abc import Mapping
from typing import Any

from ..backend_api import to_numpy
from ..ir.graph import Graph
from ..ir.names import join
from ..passes.blocks import cores, root_of


def graphs_with_blocks(modules: Mapping[str, Any]) -> dict[str, Graph]:
    return {path: x._graph for path, x in modules.items() if hasattr(x, "_switched_to") and cores(x._graph)}


def changed_quantizers(modules: Mapping[str, Any]) -> set[str]:
    """The paths at which such a release had another quantizer than these models have, or had one and they have none."""
    found = set()
    for path, graph in graphs_with_blocks(modules).items():
        for node in graph.main_nodes:
            is_new = node.rounding == "eval" or node.operation.narrows or node.former_names
            if is_new or (node.rounding is None and graph.target is not None):
                found.add(join(path, f"{node.name}.output_quant"))
    return found


def fitted_to_blocks(
    modules: Mapping[str, Any], given: Mapping[str, Any], state: Mapping[str, Any], targets: Mapping[str, Any]
) -> dict[str, Any]:
    """`state`, which is `given` under the merged names, with what the models' blocks now have and without the rest.

    A new quantizer takes the range of the one that rounded the same value, if that had a minimum and a maximum.
    Traced constants stay the model's own.
    """
    fitted, changed = dict(state), changed_quantizers(modules)
    for path, graph in graphs_with_blocks(modules).items():
        nodes = graph.by_name()
        for node in (node for node in graph.main_nodes if node.output_quant):
            root = root_of(nodes, node.inputs[0]) if node.operation.narrows else node
            sources = [*root.former_names, root.name][::-1] if root else []
            own = join(path, str(node.output_quant))
            names = [name for name in targets if name.startswith(f"{own}.")]
            if own in changed and not fitted.keys() >= set(names):
                keys = ([join(path, f"{x}.output_quant{name.removeprefix(own)}") for name in names] for x in sources)
                found = next(([given[key] for key in each] for each in keys if given.keys() >= set(each)), None)
                fitted |= zip(names, found or [to_numpy(targets[name]) for name in names], strict=True)
            if node.operation.narrows and (gain := join(path, str(node.inputs[1]))) not in fitted:
                fitted[gain] = to_numpy(targets[gain]) * 0 + 1
        for name in (name for name in (*targets, *state) if is_constant(name, path)):
            shape = tuple(targets[name].shape) if name in targets else None
            if shape is None:
                del fitted[name]
            elif getattr(fitted.get(name), "shape", None) != shape:
                fitted[name] = to_numpy(targets[name])
    return {name: x for name, x in fitted.items() if name in targets or str(name).rpartition(".")[0] not in changed}


def has_other_constants(state: Mapping[str, Any], targets: Mapping[str, Any]) -> bool:
    """Such a release kept only the example's part of a table of positions."""
    constants = (name for name in targets if is_constant(name, ""))
    return any(tuple(getattr(state[name], "shape", ())) != tuple(targets[name].shape) for name in constants)


def is_constant(name: Any, path: str) -> bool:
    leaf = str(name).rpartition(".")[2]
    return str(name).startswith(f"{path}." * bool(path)) and leaf.rstrip("_0123456789") == "constant"
