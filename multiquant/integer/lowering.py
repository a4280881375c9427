"""From a resolved graph to an integer program."""

import numpy as np

from .._base import listed
from ..backend_api import is_float
from ..ir.resolved import NotDeployable, Refusal, ResolvedGraph, ResolvedNode, refuse
from ..passes.function_chains import placed_chains
from .builder import Builder, unscaled, value_on
from .ops import LOWERINGS
from .ops.elementwise import lower_chain
from .program import Program, Value


def lower(resolved: ResolvedGraph, kind: type[Builder] = Builder) -> Program:
    """The program, or an error that names the nodes which have no integer form."""
    builder, problems = lower_all(resolved, kind)
    if problems:
        raise NotDeployable(listed("This model is not all integers:", problems), bool(builder.permanently_refused))
    graph = resolved.graph
    return Program(
        tuple(builder.steps),
        {value.name: value for value in builder.values.values()},
        tuple(node.name for node in graph.inputs),
        tuple(builder.values[name].name for name in graph.outputs),
        kind.ARITHMETIC,
        kind.INPUT_ROUNDING,
    )


def lower_all(resolved: ResolvedGraph, kind: type[Builder] = Builder) -> tuple[Builder, dict[str, str]]:
    """Lower every node that has an integer form. Returns the builder, and by name why each other node failed."""
    builder, problems = kind(resolved), dict[str, str]()
    indices = resolved.highest_indices()
    chains = chains_of(resolved)
    inside = {node.name for _, nodes in chains.values() for node in nodes[:-1]}
    for node in (node for node in resolved.nodes if node.name not in inside):
        builder.node = node.name
        try:
            if node.is_input and node.grids == (None,) and node.name in indices and node.dtype != "bool":
                builder.values[node.name] = Value(node.name, node.shape, "int64", None, 0, 0, 2**31 - 1)
                continue
            if node.results[0] in indices and is_float(node.dtype) and not node.only_moves and not node.is_input:
                refuse("computes indices for an embedding in float. Do that before the model, or export to ONNX")
            with np.errstate(all="ignore"):
                if node.name in chains:
                    lower_chain(builder, chains[node.name][1], chains[node.name][0])
                else:
                    (kind.lowerings.get(node.op) or LOWERINGS[node.op])(builder, node)
        except Refusal as problem:
            problems[node.graph_name] = problems.get(node.graph_name) or str(problem)
            if str(problem) and problem.permanent:
                builder.permanently_refused.add(node.graph_name)
            for name, grid in zip(node.results, node.grids, strict=True):
                if grid is not None and grid.is_static_per_tensor:
                    builder.values[name] = value_on(grid, name, node.shape)
                elif not is_float(node.dtype):
                    builder.values[name] = unscaled(name, node.shape, node.dtype)
    return builder, problems


def chains_of(resolved: ResolvedGraph) -> dict[str, tuple[str, list[ResolvedNode]]]:
    """By the name of its last node, each chain's input and nodes."""
    makers = {node.results[0]: node for node in resolved.nodes}
    found = {}
    for source, members in placed_chains(resolved.graph):
        # The resolved graph may have split a node, or have moved padding into a layer.
        if makers.keys() >= set(members) and source in makers[members[0]].sources:
            found[makers[members[-1]].name] = source, [makers[name] for name in members]
    return found
