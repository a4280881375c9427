"""A graph with every look-up done in advance, in a form that compilers can read."""

import dataclasses
from typing import Any

from ..contract import Function
from ..dispatch import is_float
from ..ir.graph import Graph, Node, Operand
from ..ir.operations import OPERATIONS
from ..quant import folding
from ..quant.grids import bias_code_limit

Path = tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class Call:
    """A node's float work. Each operand is ("value", name), ("state", path) or ("literal", number)."""

    op: str
    run: Function
    operands: tuple[tuple[str, Any], ...]
    attrs: dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Site:
    """A quantizer where it is used."""

    path: Path
    is_own: bool  # a user's module, and not an nn.Quantizer
    delay: int  # in calls of the model


@dataclasses.dataclass(frozen=True)
class Step:
    """A node with those fused into it."""

    result: str
    call: Call
    norm: Call | None  # a BatchNorm that is folded into the weights
    rest: tuple[Call, ...]
    source: str  # the first operand's name, by which its grid is found
    weights: Site | None
    plain_weights: bool
    bias_limit: float  # 0 if the bias stays float
    output: Site | None
    rounding: str
    gives_grid: bool  # whether the result has one scale, known in advance
    frees: tuple[str, ...]  # values that no later step reads


@dataclasses.dataclass(frozen=True)
class Plan:
    steps: tuple[Step, ...]
    input_names: tuple[str, ...]
    input_dtypes: tuple[str, ...]
    input_shapes: tuple[tuple[int | None, ...], ...]
    input_examples: tuple[tuple[int | None, ...], ...]
    outputs: tuple[tuple[str, Any], ...]
    packing: Any
    counts_calls: bool
    freeze_bn_delay: int | None


def make_plan(graph: Graph) -> Plan:
    nodes, units = graph.by_name(), graph.units
    last_reads = {operand: node.name for node in units for operand in node.inputs if operand in nodes}
    grid_bits: dict[Operand, int] = {}
    steps = []
    for node in units:
        frees = tuple({str(x): 0 for x in node.inputs if last_reads.get(x) == node.name and x not in graph.outputs})
        steps.append(_step(graph, node, [nodes[name] for name in node.fused], grid_bits, frees))
    inputs = graph.inputs
    return Plan(
        steps=tuple(steps),
        input_names=tuple(node.name for node in inputs),
        input_dtypes=tuple(node.dtype for node in inputs),
        input_shapes=tuple(node.shape if graph.fixed_size else _free_shape(node) for node in inputs),
        input_examples=tuple(node.shape for node in inputs),
        outputs=tuple(_operand(graph, name) for name in graph.outputs),
        packing=graph.packing,
        counts_calls=graph.counts_calls,
        freeze_bn_delay=graph.freeze_bn_delay,
    )


def _free_shape(node: Node) -> tuple[int | None, ...]:
    has_channels = len(node.shape) > 2 and is_float(node.dtype)
    return (None,) * (len(node.shape) - 1) + (node.shape[-1] if has_channels else None,)


def _step(graph: Graph, node: Node, members: list[Node], grid_bits: dict[Operand, int], frees: tuple[str, ...]) -> Step:
    source = node.inputs[0] if node.inputs else None
    weights = graph.quantizers.get(node.weight_quant or "")
    scheme = weights.scheme if weights else None
    norm = members.pop(0) if scheme and members and members[0].op == "batch_norm" else None
    has_accumulator = scheme and scheme.granularity != "group" and source in grid_bits

    output = graph.quantizers.get(node.output_quant or node.attrs.get("quantizer") or "")
    if node.rounding in ("kept", "shared"):
        if source in grid_bits:
            grid_bits[node.result] = grid_bits[source]
    elif node.rounding != "deferred" and output and output.scheme and output.scheme.has_one_grid:
        grid_bits[node.result] = output.scheme.bits
    return Step(
        result=node.result,
        call=_call(graph, node),
        norm=None if norm is None else _call(graph, norm),
        rest=tuple(_call(graph, member) for member in members),
        source=str(source),
        weights=_site(graph, node.weight_quant),
        plain_weights=bool(weights and scheme and folding.sees_plain_weights(scheme, weights.written)),
        bias_limit=bias_code_limit(grid_bits[source], scheme.bits) if scheme and has_accumulator else 0.0,
        output=_site(graph, node.attrs["quantizer"] if node.op == "quantize" else node.output_quant),
        rounding="own" if node.op == "quantize" else node.rounding or "",
        gives_grid=node.result in grid_bits,
        frees=frees,
    )


def _operand(graph: Graph, operand: Operand) -> tuple[str, Any]:
    if not isinstance(operand, str):
        return "literal", operand
    return ("state", tuple(operand.split("."))) if operand in graph.state else ("value", operand)


def _call(graph: Graph, node: Node) -> Call:
    operation = OPERATIONS[node.op]
    named = {"layer": f"Layer {node.name!r}"} if operation.kind == "layer" or node.op == "layer_norm" else {}
    return Call(node.op, operation.run, tuple(_operand(graph, x) for x in node.inputs), node.attrs | named)


def _site(graph: Graph, name: str | None) -> Site | None:
    if name is None:
        return None
    info = graph.quantizers[name]
    return Site(tuple(name.split(".")), info.spec is None, 0 if info.written else info.delay)
