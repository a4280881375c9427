"""A graph with every look-up done in advance, in a form that compilers can read."""

import dataclasses
from typing import Any

from ..backend_api.contract import Function
from ..ir import signature
from ..ir.graph import Graph, Node, Operand
from ..ir.names import moves
from ..ir.operations import OPERATIONS
from ..quant import folding
from ..quant.grids import bias_code_limit

Path = tuple[str, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Call:
    """A node's float work. Each operand is ("value", slot), ("state", path) or ("literal", number)."""

    op: str
    run: Function
    operands: tuple[tuple[str, Any], ...]
    attrs: dict[str, Any]


@dataclasses.dataclass(frozen=True, eq=False)
class QuantizerUse:
    """A quantizer where it is used."""

    path: Path
    is_custom: bool  # a user's module, and not an nn.Quantizer
    delay: int  # in calls of the model


@dataclasses.dataclass(frozen=True, eq=False)
class PlanStep:
    """A node with those fused into it."""

    name: str
    slot: int  # where the result goes
    call: Call
    norm: Call | None  # a BatchNorm that is folded into the weights
    rest: tuple[Call, ...]
    weights: QuantizerUse | None
    plain_weights: bool
    bias_limit: float  # 0 if the bias stays float
    feeds_binary: bool
    inner: dict[str, QuantizerUse]
    output: QuantizerUse | None
    rounding: str
    gives_grid: bool  # whether the result has one scale, known in advance
    lends_scale: bool  # whether a later step rounds by that scale, and sends a gradient to it
    frees: tuple[int, ...]  # the slots of values that no later step reads


@dataclasses.dataclass(frozen=True, eq=False)
class Plan:
    steps: tuple[PlanStep, ...]
    slots: int  # how many values are alive at most; the inputs come first
    accepted: tuple[Any, ...]  # what `signature.check_shapes` holds the inputs to
    input_dtypes: tuple[str, ...]
    outputs: tuple[tuple[str, Any], ...]
    packing: Any
    counts_calls: bool
    freeze_bn_delay: int | None


def make_plan(graph: Graph) -> Plan:
    nodes, units, inputs = graph.by_name(), graph.units, graph.inputs
    last_reads = {x: node.name for node in units for x in node.inputs if x in nodes and x not in graph.outputs}
    slots = {node.name: index for index, node in enumerate(inputs)}
    count, vacant = len(slots), list[int]()
    grid_bits: dict[Operand, int] = {}
    steps, users = [], graph.users()
    lent = {node.output_quant for node in units if node.rounding == "shared"}
    for node in units:
        frees = tuple({slots[x] for x in node.inputs if isinstance(x, str) and last_reads.get(x) == node.name})
        vacant += frees
        if node.result not in slots:
            slots[node.result], count = (vacant.pop(), count) if vacant else (count, count + 1)
        steps.append(_step(graph, node, [nodes[name] for name in node.fused], grid_bits, slots, frees, users, lent))
    return Plan(
        steps=tuple(steps),
        slots=count,
        accepted=signature.accepted(graph),
        input_dtypes=tuple(node.dtype for node in inputs),
        outputs=tuple(_operand(graph, name, slots) for name in graph.outputs),
        packing=graph.packing,
        counts_calls=graph.counts_calls,
        freeze_bn_delay=graph.freeze_bn_delay,
    )


def _step(
    graph: Graph,
    node: Node,
    members: list[Node],
    grid_bits: dict[Operand, int],
    slots: dict[str, int],
    frees: tuple[int, ...],
    users: dict[str, list[Node | None]],
    lent: set[str | None],
) -> PlanStep:
    source = node.inputs[0] if node.inputs else None
    weights = graph.quantizers.get(node.weight_quant or "")
    scheme = weights.scheme if weights else None
    norm = members.pop(0) if scheme and members and members[0].op == "batch_norm" else None
    has_accumulator = scheme and scheme.granularity != "group" and source in grid_bits

    output_path = node.output_quant or node.attrs.get("quantizer") or ""
    output = graph.quantizers.get(output_path)
    if node.rounding in ("kept", "shared") and node.op != "item":
        if source in grid_bits:
            grid_bits[node.result] = grid_bits[source]
    elif node.rounding != "deferred" and output and output.scheme and output.scheme.is_static_per_tensor:
        grid_bits[node.result] = output.scheme.bits
    return PlanStep(
        name=node.name,
        slot=slots[node.result],
        call=_call(graph, node, slots),
        norm=None if norm is None else _call(graph, norm, slots),
        rest=tuple(_call(graph, member, slots) for member in members),
        weights=_site(graph, node.weight_quant),
        plain_weights=bool(weights and scheme and folding.sees_plain_weights(scheme, weights.user_placed)),
        bias_limit=bias_code_limit(grid_bits[source], scheme.bits) if scheme and has_accumulator else 0.0,
        feeds_binary=bool(has_accumulator) and node.op != "lstm" and _feeds_binary(graph, node, users),
        inner={place: _site_at(graph, path) for place, path in node.inner_quant.items()},
        output=_site(graph, node.attrs["quantizer"] if node.op == "quantize" else node.output_quant),
        rounding="own" if node.op == "quantize" else "item" if node.op == "item" else node.rounding or "",
        gives_grid=node.result in grid_bits,
        lends_scale=bool(output_path in lent and output and output.scheme and output.scheme.range_update == "learned"),
        frees=frees,
    )


def _feeds_binary(graph: Graph, node: Node, users: dict[str, list[Node | None]]) -> bool:
    """Whether nothing but the sign of a node's result is used."""
    if path := node.output_quant or node.attrs.get("quantizer"):
        scheme = graph.quantizers[path].scheme
        return scheme is not None and scheme.format == "binary"
    return all(
        user is not None and (moves(user) or user.op == "quantize") and _feeds_binary(graph, user, users)
        for user in users[node.result]
    )


def _operand(graph: Graph, operand: Operand, slots: dict[str, int]) -> tuple[str, Any]:
    if not isinstance(operand, str):
        return "literal", operand
    # A value that only passes between fused nodes has no slot.
    return ("state", tuple(operand.split("."))) if operand in graph.state else ("value", slots.get(operand))


def _call(graph: Graph, node: Node, slots: dict[str, int]) -> Call:
    operation = OPERATIONS[node.op]
    named = (
        {"layer": f"Layer {node.name!r}"} if operation.kind in ("layer", "recurs") or node.op == "layer_norm" else {}
    )
    return Call(node.op, operation.run, tuple(_operand(graph, x, slots) for x in node.inputs), node.attrs | named)


def _site(graph: Graph, name: str | None) -> QuantizerUse | None:
    return None if name is None else _site_at(graph, name)


def _site_at(graph: Graph, name: str) -> QuantizerUse:
    info = graph.quantizers[name]
    return QuantizerUse(tuple(name.split(".")), info.spec is None, 0 if info.user_placed else info.delay)
