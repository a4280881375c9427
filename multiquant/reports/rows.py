"""The rows of a summary, and building them for a graph model: one row per node."""

import math
from collections.abc import Container, Mapping
from typing import Any

import numpy as np

from ..backend_api import Array, is_float
from ..ir.graph import Graph, Node, states_by_owner
from ..ir.model import Model
from ..passes.blocks import positional
from ..passes.function_chains import placed_chains
from ..passes.value_uses import ValueUses
from ..quant.refinement import WEIGHT_OFFSET
from ..quant.scheme import Scheme
from ..quant.state import stored_range
from ..targets.programs import own_target
from ..targets.storage import Storage

COLUMNS = ("name", "op", "weights", "activations", "range", "bytes", "macs", "note")
Row = dict[str, Any]


def new_row(name: str, op: str) -> Row:
    return dict.fromkeys(COLUMNS) | {"name": name, "op": op, "bytes": 0, "note": "", "fused": {}}


def first_cells(row: Row) -> list[str]:
    """The text of the columns that every table starts with: name, op, weights and activations."""
    ops = " + ".join([row["op"], *row["fused"].values()])
    return [row["name"], ops, row["weights"] or "", row["activations"] or ""]


def describe_range(row: Row, scheme: Scheme | None, state: Mapping[str, Array]) -> None:
    """Fill in the widest range over all channels, or say why there is none."""
    if scheme is None or scheme.range_update == "per_call":
        return
    if scheme.needs_data and not state["seen"].any():
        add_note(row, "has seen no data")
        return
    low, high = stored_range(scheme, state)
    row["range"] = float(np.min(low)), float(np.max(high))


def add_note(row: Row, note: str) -> None:
    row["note"] = "; ".join(dict.fromkeys(filter(None, [*row["note"].split("; "), note])))


def graph_rows(model: Model, quantized: bool) -> list[Row]:
    graph = model.graph
    nodes, activations, uses = graph.by_name(), graph.activations(), ValueUses(model)
    mains = {node.result: node.name for node in graph.main_nodes}
    reasons: list[tuple[Container[str], str]] = [
        (uses.requantized, "quantized by the model's own quantizer"),
        (uses.indices, "indices"),
        (positional(graph), "read from a table by position"),
        (_beside_products(graph), "float formats round only the inputs of products"),
        (uses.masked, "masked scores for a softmax"),
        *((chain.members[:-1], f"part of the table of {mains[chain.members[-1]]}") for chain in placed_chains(graph)),
    ]
    states, storage = states_by_owner(model.values), Storage(graph, own_target(graph))
    counted: dict[tuple[Any, ...], str] = {}
    rows, surrogates = [], graph.surrogates()
    for node in graph.main_nodes:
        if node.name not in activations or node.name in surrogates:
            continue
        row = new_row(node.name, node.op) | {"fused": {name: nodes[name].op for name in node.fused}}
        row["macs"] = _multiply_adds(graph, node, nodes)
        for index, path in reversed(node.weight_quantizers.items()):  # the row shows the first weight's spec
            if node.inputs[index] not in activations:
                _describe_weights(row, graph, node, nodes, counted, index, path, storage)
                add_note(row, "weights refined" * (WEIGHT_OFFSET in states.get(path or "", ())))
        path = node.result_quantizer or node.inner_quant.get("output")
        if path is not None:
            info = graph.quantizers[path]
            row["activations"] = info.spec or "own"
            describe_range(row, info.scheme, states.get(path, {}))
        elif is_float(nodes[node.result].dtype):
            row["activations"] = "float"
        if quantized and "float" in (row["weights"], row["activations"]):
            reason = next((text for names, text in reasons if node.result in names and row["weights"] != "float"), None)
            add_note(row, reason or "float by the config")
        rows.append(row)
    return rows


def _beside_products(graph: Graph) -> set[str]:
    has_floats = any(x.scheme and x.scheme.element and x.role == "activations" for x in graph.quantizers.values())
    return {node.result for node in graph.main_nodes if has_floats and not node.operation.narrows}


def _describe_weights(
    row: Row,
    graph: Graph,
    node: Node,
    nodes: dict[str, Node],
    counted: dict[Any, str],
    index: int,
    path: str | None,
    storage: Storage,
) -> None:
    weight = str(node.inputs[index])
    if weight in nodes and nodes[weight].quantizer:
        weight, path = str(nodes[weight].inputs[0]), nodes[weight].quantizer
    info = graph.quantizers.get(path or "")
    row["weights"] = "float" if info is None else info.spec or "own"
    first = counted.setdefault((weight, path), node.name)
    if first != node.name:
        add_note(row, f"weights counted at {first}")
        return
    shape = graph.state[weight].shape if weight in graph.state else nodes[weight].shape
    sizes = tuple(size or 1 for size in shape)
    row["bytes"] += storage.bytes(node, sizes, info.scheme if info else None)


def _multiply_adds(graph: Graph, node: Node, nodes: dict[str, Node]) -> int:
    """For one sample of the example's size: each result takes one for each input of each matrix or kernel."""
    shapes = [(graph.state.get(x) or nodes[x]).shape if isinstance(x, str) else () for x in node.inputs]
    op, places = node.operation, math.prod(size or 1 for size in node.shape[:-1])
    if op.multiplies_matrices:
        return places * math.prod(size or 1 for size in (*node.shape[-1:], *shapes[0][-1:]))
    if op.is_transposed:  # each input takes them
        places = math.prod(size or 1 for size in shapes[0][:-1])
    weights = () if op.takes_indices else shapes[1 : len(op.weights) + 1]
    return places * sum(math.prod(size or 1 for size in shape) for shape in weights)
