"""The flash that a model's constants can take, before it has ranges."""

import dataclasses

import numpy as np

from ...ir.model import Model
from ...ir.resolved import ResolvedGraph
from ...passes.resolve import resolve
from ...quant.codes import Grid
from ..catalog import TARGETS
from ..file_formats import Request
from ..programs import fitted, with_any_ranges
from ..sizes import Sizes
from .network import network_for
from .steps_text import most_bytes


def most_other_bytes(model: Model) -> int:
    """All constants but the weights' codes, with the ranges that need most of them."""
    target = TARGETS["c"]
    resolved = _with_costliest_grids(fitted(resolve(with_any_ranges(model)), target))
    network = network_for(Request(resolved, Sizes(resolved, None, target), resolved.graph.outputs, target=target))
    return most_bytes([call for task in (*network.tasks, *network.carrying, *network.resetting) for call in task.calls])


def _with_costliest_grids(resolved: ResolvedGraph) -> ResolvedGraph:
    """With a scale for each quantizer, no rescaling is saved. With the lowest zero point, no ReLU cuts a table."""
    numbers = {path: number for number, path in enumerate(resolved.graph.quantizers, 1)}

    def costliest(grid: Grid | None) -> Grid | None:
        if grid is None or grid.is_binary or not grid.is_static_per_tensor or not grid.scheme.needs_data:
            return grid
        zero_point = np.full_like(grid.zero_point, grid.scheme.qmin) if grid.scheme.has_zero_point else grid.zero_point
        return dataclasses.replace(grid, scale=grid.scale * (1 + numbers[grid.path] * 2.0**-20), zero_point=zero_point)

    nodes = (dataclasses.replace(node, grids=tuple(map(costliest, node.grids))) for node in resolved.nodes)
    return ResolvedGraph(resolved.graph, tuple(nodes))
