"""`Plan`: a graph prepared for execution, with every look-up done in advance so that compilers can trace it."""

import dataclasses
from typing import Any

from ..backend_api import Function
from ..ir import signature
from ..ir.graph import Graph, Node, Operand
from ..quant import folding
from ..quant.grids import bias_code_limit
from .scopes import batch_norms
from .slopes import replacements
from .unmasked import unmasked

Path = tuple[str, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Call:
    """A node's float computation, with the fields of its `Op` that the runner needs."""

    operands: tuple[tuple[str, Any], ...]  # each is ("value", slot), ("state", path) or ("literal", number)
    attrs: dict[str, Any]
    run: Function
    run_rounded: Function | None
    weight_places: tuple[str | None, ...]
    state: str | None
    clamp: tuple[float, float] | None
    asks_momentum: bool  # whether the scope of a BatchNorm has its momentum, in place of `attrs`


@dataclasses.dataclass(frozen=True, eq=False)
class QuantizerUse:
    """A step's reference to a quantizer module."""

    path: Path
    is_custom: bool  # a user's module, and not an nn.Quantizer
    delay: int  # in calls of the model


@dataclasses.dataclass(frozen=True, eq=False)
class PlanStep:
    """A node, together with the nodes fused into it."""

    name: str
    slot: int  # where the result goes
    call: Call
    norm: Call | None  # a BatchNorm that is folded into the weights
    rest: tuple[Call, ...]
    weights: QuantizerUse | None
    plain_weights: bool  # whether the quantizer sees the weights without the BatchNorm folded in
    bias_limit: float  # 0 if the bias stays float
    feeds_binary: bool
    inner: dict[str, QuantizerUse]
    output: QuantizerUse | None
    rounding: str  # as `Node.rounding`, or "inner" for a result that was already rounded inside the op
    is_unmasked: bool  # whether clipped values keep their gradient
    gives_grid: bool  # whether the result has one scale, known in advance
    lends_scale: bool  # whether a later step rounds by that scale, and sends a gradient to it
    squashing: str  # "softmax" or "sigmoid" if that op makes an output of the graph, and otherwise ""
    frees: tuple[int, ...]  # the slots of values that no later step reads


@dataclasses.dataclass(frozen=True, eq=False)
class Plan:
    steps: tuple[PlanStep, ...]
    slots: int  # how many values are alive at most; the inputs come first
    accepted: tuple[Any, ...]  # the arguments for `signature.check_shapes`
    keywords: tuple[Any, ...]  # as `signature.keywords_of` gives them
    input_dtypes: tuple[str, ...]
    outputs: tuple[tuple[str, Any], ...]
    packing: Any
    counts_calls: bool
    freeze_bn_delay: int | None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a copied or unpickled model makes its plan again


def make_plan(graph: Graph) -> Plan:
    nodes, main, inputs, users = graph.by_name(), graph.main_nodes, graph.inputs, graph.users()
    last_reads = {x: node.name for node in main for x in node.inputs if x in nodes and x not in graph.outputs}
    slots = {node.name: index for index, node in enumerate(inputs)}
    count, vacant, steps = len(slots), list[int](), []
    grid_bits: dict[Operand, int] = {}  # the bit width of each value with a static per-tensor scale
    norms, replaced, passing = batch_norms(graph), replacements(nodes), unmasked(graph)
    lent = {node.output_quant for node in main if node.rounding == "shared"}
    for node in main:
        frees = tuple({slots[x] for x in node.inputs if isinstance(x, str) and last_reads.get(x) == node.name})
        vacant += frees
        if node.result not in slots:
            slots[node.result], count = (vacant.pop(), count) if vacant else (count, count + 1)
        weights, output = (graph.quantizers.get(path or "") for path in (node.weight_quant, node.result_quantizer))
        weight_scheme, output_scheme = weights and weights.scheme, output and output.scheme
        input_bits = grid_bits.get(node.inputs[0], 0) if node.inputs else 0
        if node.rounding in ("kept", "shared") and node.result_index is None:
            grid_bits[node.result] = input_bits
        elif node.rounding != "deferred" and output_scheme and output_scheme.is_static_per_tensor:
            grid_bits[node.result] = output_scheme.bits
        has_accumulator = bool(weight_scheme and weight_scheme.has_accumulator and input_bits)
        rest = [_call(graph, nodes[name], slots, norms, replaced) for name in node.fused]
        step = PlanStep(
            name=node.name,
            slot=slots[node.result],
            call=_call(graph, node, slots, norms, replaced),
            norm=rest.pop(0) if weight_scheme and rest and rest[0].state == "statistics" else None,
            rest=tuple(rest),
            weights=_use(graph, node.weight_quant) if node.weight_quant else None,
            plain_weights=bool(
                weights and weight_scheme and folding.sees_plain_weights(weight_scheme, weights.user_placed)
            ),
            bias_limit=bias_code_limit(input_bits, weight_scheme.bits) if weight_scheme and has_accumulator else 0.0,
            feeds_binary=has_accumulator and node.operation.is_layer and _feeds_binary(graph, node, users),
            inner={place: _use(graph, path) for place, path in node.inner_quant.items()},
            output=_use(graph, node.result_quantizer) if node.result_quantizer else None,
            rounding="own" if node.quantizer else (node.rounding or "") if node.result_index is None else "inner",
            is_unmasked=node.name in passing and node.rounding == "own",
            gives_grid=bool(grid_bits.get(node.result)),
            lends_scale=bool(
                node.result_quantizer in lent and output_scheme and output_scheme.range_update == "learned"
            ),
            squashing=node.op if node.op in ("softmax", "sigmoid") and node.name in graph.outputs and not rest else "",
            frees=frees,
        )
        steps.append(step)
    return Plan(
        steps=tuple(steps),
        slots=count,
        accepted=signature.accepted(graph),
        keywords=signature.keywords_of(graph),
        input_dtypes=tuple(node.dtype for node in inputs),
        outputs=tuple(_operand(graph, name, slots) for name in graph.outputs),
        packing=graph.packing,
        counts_calls=graph.counts_calls,
        freeze_bn_delay=graph.freeze_bn_delay,
    )


def _feeds_binary(graph: Graph, node: Node, users: dict[str, list[Node | None]]) -> bool:
    """Whether nothing but the sign of a node's result is used."""
    if path := node.result_quantizer:
        scheme = graph.quantizers[path].scheme
        return scheme is not None and scheme.is_binary
    return all(
        user is not None and (user.keeps_grid or bool(user.quantizer)) and _feeds_binary(graph, user, users)
        for user in users[node.result]
    )


def _operand(graph: Graph, operand: Operand, slots: dict[str, int]) -> tuple[str, Any]:
    if not isinstance(operand, str):
        return "literal", operand
    # A value that only passes between fused nodes has no slot.
    return ("state", tuple(operand.split("."))) if operand in graph.state else ("value", slots.get(operand))


def _call(
    graph: Graph, node: Node, slots: dict[str, int], norms: dict[str, Node], replaced: dict[str, Function]
) -> Call:
    op, operands = node.operation, tuple(_operand(graph, x, slots) for x in node.inputs)
    attrs = node.attrs | {"layer": f"Layer {node.name!r}"} if op.has_parameters else node.attrs
    asks_momentum = op.state == "statistics" and str(node.inputs[3]).rpartition(".")[0] in norms
    places = tuple(x.place for x in op.weights)
    run = replaced.get(node.name, op.run)
    run_rounded = None if op.attends and not node.attrs["p"] else op.run_rounded
    return Call(operands, attrs, run, run_rounded, places, op.state, op.clamp, asks_momentum)


def _use(graph: Graph, path: str) -> QuantizerUse:
    info = graph.quantizers[path]
    return QuantizerUse(tuple(path.split(".")), info.spec is None, 0 if info.user_placed else info.delay)
