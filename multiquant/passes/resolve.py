"""A graph as it is deployed: constants are computed, weights are codes, and each result has its grid.

The integer program and both exporters are made from this, so they have one source for scales.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from .._base.errors import InvalidValue, some
from ..backend_api.contract import Array
from ..backend_api.dispatch import is_float
from ..ir.graph import COUNTER, Graph, Node, Operand, states_by_owner, unique
from ..ir.operations import OPERATIONS
from ..ops.layers import norm_factor
from ..ops.recurrent import LSTM_RESULTS
from ..quant import folding
from ..quant.codes import Grid, Weights, activation_grid, deployed_weights, rounded
from ..quant.scheme import Scheme

_IDENTITIES = ("quantize", "dropout", "stop_gradient", "clip_gradient")


class NotDeployable(InvalidValue):
    """A model has no integer form. If that `permanent`, its graph is to blame, whatever its state may become."""

    def __init__(self, message: str, permanent: bool = True) -> None:
        super().__init__(message)
        self.permanent = permanent


@dataclasses.dataclass(frozen=True)
class Call:
    op: str
    operands: tuple[Any, ...]  # a value's name, an array, a number, Weights or None
    attrs: dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Unit:
    """A node that depends on the inputs, with those fused into it."""

    name: str
    call: Call
    after: tuple[Call, ...]  # a ReLU, and a BatchNorm that is not in the weights; each lacks its first operand
    results: tuple[str, ...]
    grids: tuple[Grid | None, ...]  # for each result; None leaves it as it is
    node: Node  # the last one, which has the first result's shape and dtype
    inner: dict[str, Grid] = dataclasses.field(default_factory=dict)  # an LSTM's, by place

    @property
    def sources(self) -> list[str]:
        return [operand for operand in self.call.operands if isinstance(operand, str)]

    def limits(self, grid: Grid) -> tuple[int, int]:
        """The codes that a fused ReLU leaves."""
        ops = [call.op for call in self.after]
        low = int(grid.zero_point) if {"relu", "relu6"}.intersection(ops) else grid.scheme.qmin
        return low, int(grid.codes(np.array(6, np.float32))) if "relu6" in ops else grid.scheme.qmax

    @property
    def moves(self) -> bool:
        """Whether it only picks or rearranges values, so that rounding may as well come before it."""
        return self.call.op in ("identity", "concat") or OPERATIONS[self.call.op].kind == "moves"


@dataclasses.dataclass(frozen=True)
class ResolvedGraph:
    graph: Graph
    units: tuple[Unit, ...]

    def fix(self, name: str, role: str, spec: str) -> str:
        """What gives a unit another spec. No override reaches a quantizer that is written into the model."""
        unit = next(unit for unit in self.units if unit.name == name)
        holders = unit.grids if role == "activations" else unit.call.operands
        for path in (x.path for x in holders if isinstance(x, (Grid, Weights))):
            if self.graph.quantizers[path].user_placed:
                return f'"{spec}" for the model\'s own quantizer {path!r}'
        return f'overrides={{"{name.partition("@")[0]}": {{"{role}": "{spec}"}}}}'

    def highest_indices(self) -> dict[str, int]:
        """The values that lead to an embedding, each with the highest index that all their tables have."""
        found: dict[str, int] = {}
        for unit in reversed(self.units):
            operands, highest = unit.call.operands, found.get(unit.results[0])
            if unit.call.op == "embedding" and not isinstance(operands[1], str):
                highest = len(getattr(operands[1], "codes", operands[1])) - 1
            if highest is not None:
                found |= {name: min(highest, found.get(name, highest)) for name in unit.sources}
        return found


def resolve(graph: Graph, state: Mapping[str, Array]) -> ResolvedGraph:
    if own := [path for path, info in graph.quantizers.items() if info.spec is None]:
        raise NotDeployable(
            f"The quantizer at {some(own)} is its author's own module, whose integers cannot be known. "
            "Use a spec in its place."
        )
    activations = graph.activations()
    if fixed := [name for name in graph.outputs if name not in activations]:
        raise NotDeployable(f"The output {some(fixed)} does not depend on the inputs. Do not return it from forward.")
    with np.errstate(all="ignore"):
        resolver = _Resolver(graph, state)
        for node in graph.units:
            if node.name not in activations:
                resolver.add_constant(node)
            elif node.op != "item":
                resolver.add_unit(node)
    return ResolvedGraph(graph, tuple(_rounded_early(resolver.units, graph)))


def waiting_quantizers(graph: Graph, state: Mapping[str, Array]) -> list[str]:
    """Those that have been trained, but not for as long as their delay."""
    calls = {path: state.get(f"{path}.calls" if q.user_placed else COUNTER, 0) for path, q in graph.quantizers.items()}
    return [path for path, info in graph.quantizers.items() if calls[path] < info.delay]


class _Resolver:
    def __init__(self, graph: Graph, state: Mapping[str, Array]) -> None:
        self.units: list[Unit] = []
        self._graph, self._nodes, self._users = graph, graph.by_name(), graph.users()
        values = {name: x.astype(np.float32, copy=False) if x.dtype.kind == "f" else x for name, x in state.items()}
        self.constants = {name: values[name] for name in graph.state}
        self._stored = states_by_owner(values)
        self._schemes = {path: info.scheme for path, info in graph.quantizers.items() if info.scheme}
        self._by_path: dict[str, Grid] = {}
        self._grids: dict[Operand, Grid | None] = {}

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
        if node.op == "stochastic_round":
            raise NotDeployable(f"{node.name!r} draws random numbers in eval mode too. Use a stochastic spec instead.")
        operands = self._operands(node)
        if path := node.weight_quant or node.attrs.get("quantizer"):
            index = 0 if node.op == "quantize" else 1
            operands[index] = rounded(self._scheme(path), self._stored[path], operands[index])
        self.constants[node.name] = OPERATIONS[node.op].run(*operands, **node.attrs)

    def add_unit(self, node: Node) -> None:
        operands, members = self._operands(node), [self._nodes[name] for name in node.fused]
        after = [Call(member.op, tuple(self._operands(member)[1:]), member.attrs) for member in members]
        self._check_finite(node, [*operands, *(x for call in after for x in call.operands)])
        path = node.attrs["quantizer"] if node.op == "quantize" else node.output_quant
        grid = self._grid(path) if path and (node.rounding != "kept" or self._grid(path).is_static_per_tensor) else None
        results: tuple[str, ...] = (node.result,)
        grids: tuple[Grid | None, ...] = (grid,)
        inner = {place: self._grid(path) for place, path in node.inner_quant.items() if place != "recurrent"}
        if node.op == "lstm":
            operands[1] = self._weights(node, 1, node.weight_quant, operands[3], None)
            operands[2] = self._weights(node, 2, node.inner_quant.get("recurrent"), None, None)
            items = {user.attrs["index"]: user.name for user in self._users[node.name] if user}
            results = tuple(items.get(i) or unique(f"{node.name}.{x}", self._nodes) for i, x in enumerate(LSTM_RESULTS))
            grids = tuple(inner.get(place) for place in LSTM_RESULTS)
        elif OPERATIONS[node.op].kind == "layer" and not isinstance(operands[1], str):
            norm = after.pop(0) if node.weight_quant and after and after[0].op == "batch_norm" else None
            operands[1] = self._weights(node, 1, node.weight_quant, operands[2] if operands[2:] else None, norm)
        call = (
            Call("identity", (operands[0],), {})
            if node.op in _IDENTITIES
            else Call(node.op, tuple(operands), node.attrs)
        )
        self.units.append(Unit(node.name, call, tuple(after), results, grids, self._nodes[node.result], inner))
        self._grids |= zip(results, grids, strict=True)

    def _check_finite(self, node: Node, operands: list[Any]) -> None:
        has_weights = OPERATIONS[node.op].kind in ("layer", "recurs") or node.op == "batch_norm"
        if has_weights and not all(np.isfinite(x).all() for x in operands if isinstance(x, np.ndarray)):
            raise InvalidValue(f"{node.name!r} has weights that are NaN or infinite. Train again, with a lower lr.")

    def _weights(self, node: Node, index: int, path: str | None, bias: Any, norm: Call | None) -> Any:
        """An operand as Weights, or as it is if it has no quantizer."""
        name, widen = str(node.inputs[index]), path is not None
        if path is None and name in self._nodes and self._nodes[name].op == "quantize":
            name, path = str(self._nodes[name].inputs[0]), self._nodes[name].attrs["quantizer"]
        if path is None or name not in self.constants or isinstance(bias, str):
            return self._operands(node)[index]
        scheme, factor = self._scheme(path), None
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


def _rounded_early(units: list[Unit], graph: Graph) -> list[Unit]:
    """Round a float result where it is made, if nothing but quantizers ever sees it.

    A result that several quantizers read is made once for each.
    """
    wanted: dict[str, list[Grid | None]] = defaultdict(list, {name: [None] for name in graph.outputs})
    targets: dict[str, list[Grid | None]] = {}
    for unit in reversed(units):
        found = list(dict.fromkeys(wanted[unit.results[0]]))
        is_free = unit.grids == (None,) and is_float(unit.node.dtype) and found and None not in found
        targets[unit.name] = found if is_free and (len(found) == 1 or unit.call.op != "input") else [unit.grids[0]]
        makes_zeros = unit.call.op in ("pad", "relu", "zeros_like")
        for grid in targets[unit.name]:
            passes = (
                unit.moves and grid is not None and grid.is_static_per_tensor and not (grid.is_binary and makes_zeros)
            )
            for source in unit.sources:
                wanted[source].append(grid if passes else None)

    placed, versions = [], dict[tuple[str, Grid | None], str]()
    for unit in units:
        for grid in targets[unit.name]:
            name, result = unit.name, unit.results[0]
            if grid is not None and len(targets[unit.name]) > 1:
                name, versions[result, grid] = f"{name}@{grid.path}", f"{result}@{grid.path}"
            operands = tuple(versions.get((x, grid), x) if isinstance(x, str) else x for x in unit.call.operands)
            placed.append(
                dataclasses.replace(
                    unit,
                    name=name,
                    call=dataclasses.replace(unit.call, operands=operands),
                    results=(versions.get((result, grid), result), *unit.results[1:]),
                    grids=(grid, *unit.grids[1:]),
                )
            )
    return placed
