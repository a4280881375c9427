"""From a model to its `ResolvedGraph`."""

import dataclasses
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from .._base import InvalidValue, quote_names
from ..backend_api import Array, is_float
from ..ir.graph import COUNTER, Graph, Node, states_by_owner, unique
from ..ir.model import Model
from ..ir.resolved import FusedOp, NotDeployable, ResolvedGraph, ResolvedNode
from ..ops.layers import norm_factor
from ..quant import folding
from ..quant.codes import Grid, activation_grid, deployed_weights, rounded
from ..quant.refinement import BIAS_OFFSET
from ..quant.scheme import Scheme
from .sub_pixel import in_sub_pixel_form


def resolve(model: Model) -> ResolvedGraph:
    graph = model.graph
    if own := [path for path, info in graph.quantizers.items() if info.spec is None]:
        raise NotDeployable(
            f"The quantizer at {quote_names(own)} is its author's own module, whose integers cannot be known. "
            "Use a spec in its place."
        )
    activations = graph.activations()
    if fixed := [name for name in graph.outputs if name not in activations]:
        raise NotDeployable(
            f"The output {quote_names(fixed)} does not depend on the inputs. Do not return it from forward."
        )
    surrogates = graph.surrogates()
    with np.errstate(all="ignore"):
        resolver = _Resolver(graph, model.values)
        for node in (node for node in graph.main_nodes if node.name not in surrogates):
            if node.name not in activations:
                resolver.add_constant(node)
            elif node.result_index is None:
                resolver.add_node(node)
    nodes = _rounded_early(resolver.nodes, graph)
    return ResolvedGraph(graph, tuple(part for node in nodes for part in in_sub_pixel_form(node)))


def waiting_quantizers(model: Model) -> list[str]:
    """The quantizers whose delay has not passed."""
    graph, state = model.graph, model.values
    calls = {path: state.get(f"{path}.calls" if q.user_placed else COUNTER, 0) for path, q in graph.quantizers.items()}
    return [path for path, info in graph.quantizers.items() if calls[path] < info.delay]


class _Resolver:
    def __init__(self, graph: Graph, state: Mapping[str, Array]) -> None:
        self.nodes: list[ResolvedNode] = []
        self._graph, self._nodes, self._users = graph, graph.by_name(), graph.users()
        values = {name: x.astype(np.float32, copy=False) if x.dtype.kind == "f" else x for name, x in state.items()}
        self.constants = {name: values[name] for name in graph.state}
        self._stored = states_by_owner(values)
        self._schemes = {path: info.scheme for path, info in graph.quantizers.items() if info.scheme}
        self._by_path: dict[str, Grid] = {}
        self._grids: dict[Any, Grid | None] = {}

    def _scheme(self, path: str) -> Scheme:
        if self._schemes[path].needs_data and not self._stored[path]["seen"].any():
            raise InvalidValue(
                f"The quantizer {path!r} has seen no data, so its range is only a placeholder. "
                "Call mq.calibrate(model, inputs) on finite data first, or mq.fit(model, data)."
            )
        return self._schemes[path]

    def _grid(self, path: str) -> Grid:
        if path not in self._by_path:
            self._by_path[path] = activation_grid(path, self._scheme(path), self._stored[path])
        return self._by_path[path]

    def _operands(self, node: Node) -> list[Any]:
        return [self.constants.get(x, x) if isinstance(x, str) else x for x in node.inputs]

    def add_constant(self, node: Node) -> None:
        if node.operation.is_random:
            raise NotDeployable(f"{node.name!r} draws random numbers in eval mode too. Use a stochastic spec instead.")
        operands = self._operands(node)
        if path := node.weight_quant or node.quantizer:
            index = 0 if node.quantizer else 1
            operands[index] = rounded(self._scheme(path), self._stored[path], operands[index])
        op = node.operation
        self.constants[node.name] = np.asarray(
            operands[0] if op.is_identity else op.run(*operands, **node.attrs), node.dtype if op.is_identity else None
        )

    def add_node(self, node: Node) -> None:
        op, operands, members = node.operation, self._operands(node), [self._nodes[name] for name in node.fused]
        fused = [FusedOp(member.operation, tuple(self._operands(member)[1:]), member.attrs) for member in members]
        self._check_finite(node, [*operands, *(x for member in fused for x in member.operands)])
        path = node.result_quantizer
        grid = self._grid(path) if path and (node.rounding != "kept" or self._grid(path).is_static_per_tensor) else None
        inner = {key: self._grid(path) for key, path in node.inner_quant.items() if not self._schemes[path].for_weights}
        bias = operands[len(op.weights) + 1] if op.has_bias else None
        for index, path in node.weight_quantizers.items():
            if not isinstance(operands[index], str):
                norm = fused.pop(0) if path and fused and fused[0].operation.folds else None
                operands[index] = self._weights(node, index, path, bias if index == 1 else None, norm)
        picked = {user.result_index: user.name for user in self._users[node.name] if user}
        grids = {
            picked.get(index) or unique(f"{node.name}.{result.place}", self._nodes): inner.get(result.place)
            for index, result in enumerate(op.results)
        } or {node.result: grid}
        self._grids |= grids
        last = self._nodes[node.result]
        kept = tuple(operands[:1] if op.is_identity and isinstance(operands[0], str) else operands)
        results = tuple(grids), tuple(grids.values()), last.shape, last.dtype
        self.nodes.append(ResolvedNode(node.name, node.op, kept, node.attrs, tuple(fused), *results, inner))

    def _check_finite(self, node: Node, operands: list[Any]) -> None:
        if node.operation.has_parameters and not all(
            np.isfinite(x).all() for x in operands if isinstance(x, np.ndarray)
        ):
            raise InvalidValue(f"{node.name!r} has weights that are NaN or infinite. Train again, with a lower lr.")

    def _weights(self, node: Node, index: int, path: str | None, bias: Any, norm: FusedOp | None) -> Any:
        """The operand at `index` as quantized `Weights`, or unchanged if it has no quantizer."""
        name, widen = str(node.inputs[index]), path is not None
        if path is None and name in self._nodes and self._nodes[name].quantizer:
            name, path = str(self._nodes[name].inputs[0]), self._nodes[name].quantizer
        if path is None or name not in self.constants or isinstance(bias, str):
            return self._operands(node)[index]
        scheme, factor = self._scheme(path), None
        if widen and index == 1 and (offset := self._stored[path].get(BIAS_OFFSET)) is not None:
            bias = offset if bias is None else bias + offset
        if norm is not None:
            gamma, beta, mean, variance = norm.operands
            factor = norm_factor(gamma, variance, norm.attrs["eps"])
            bias = folding.folded_bias(bias, factor, beta, mean)
            self._check_finite(node, [factor, bias])
        return deployed_weights(
            path,
            scheme,
            self._stored[path],
            self.constants[name],
            bias,
            factor=factor,
            plain=folding.sees_plain_weights(scheme, self._graph.quantizers[path].user_placed),
            source=self._grids.get(node.inputs[0]) if index == 1 else None,
            widen=widen,
        )


def _rounded_early(nodes: list[ResolvedNode], graph: Graph) -> list[ResolvedNode]:
    """Quantize a float result at the node that produces it, if only quantizers read that result.

    A node whose result goes to several quantizers is duplicated, once for each.
    """
    wanted: dict[str, list[Grid | None]] = defaultdict(list, {name: [None] for name in graph.outputs})
    targets: dict[str, list[Grid | None]] = {}
    for node in reversed(nodes):
        found = list(dict.fromkeys(wanted[node.results[0]]))
        is_free = node.grids == (None,) and is_float(node.dtype) and found and None not in found
        targets[node.name] = found if is_free and (len(found) == 1 or not node.is_input) else [node.grids[0]]
        for grid in targets[node.name]:
            passes = (
                node.only_moves
                and grid is not None
                and grid.is_static_per_tensor
                and not (grid.is_binary and node.operation.makes_zeros)
            )
            for source in node.sources[: 1 if node.operation.following else None]:
                wanted[source].append(grid if passes else None)

    placed, versions = [], dict[tuple[str, Grid | None], str]()
    for node in nodes:
        for grid in targets[node.name]:
            name, result = node.name, node.results[0]
            if grid is not None and len(targets[node.name]) > 1:
                name, versions[result, grid] = f"{name}@{grid.path}", f"{result}@{grid.path}"
            operands = tuple(versions.get((x, grid), x) if isinstance(x, str) else x for x in node.operands)
            placed.append(
                dataclasses.replace(
                    node,
                    name=name,
                    operands=operands,
                    results=(versions.get((result, grid), result), *node.results[1:]),
                    grids=(grid, *node.grids[1:]),
                    origin=node.name,
                )
            )
    return placed
