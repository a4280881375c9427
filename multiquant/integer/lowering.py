"""From a resolved graph to an integer program."""

import numpy as np

from .._base import listed
from ..ir.resolved import NotDeployable, Refusal, ResolvedGraph, refuse
from .builder import Builder, value_on
from .ops import LOWERINGS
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
    builder, problems = kind(resolved), {}
    indices = resolved.highest_indices()
    for node in resolved.nodes:
        builder.node = node.name
        try:
            if node.is_input and node.grids == (None,) and node.name in indices:
                builder.values[node.name] = Value(node.name, node.shape, "int64", None, 0, 0, 2**31 - 1)
                continue
            if node.results[0] in indices and not node.only_moves and not node.is_input:
                refuse("computes indices for an embedding. Do that before the model, or export to ONNX")
            with np.errstate(all="ignore"):
                (kind.lowerings.get(node.op) or LOWERINGS[node.op])(builder, node)
        except Refusal as problem:
            problems[node.name] = str(problem)
            if str(problem) and problem.permanent:
                builder.permanently_refused.add(node.name)
            for name, grid in zip(node.results, node.grids, strict=True):
                if grid is not None and grid.is_static_per_tensor:
                    builder.values[name] = value_on(grid, name, node.shape)
    return builder, problems
