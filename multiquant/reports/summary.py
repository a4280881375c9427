"""A table of what is quantized, and how."""

import html
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..backend_api.contract import Array
from ..backend_api.dispatch import is_float
from ..ir.graph import Graph, Node, states_by_owner
from ..ir.operations import OPERATIONS
from ..passes.value_uses import ValueUses
from ..quant.scheme import Scheme, scale_shape
from ..quant.state import stored_range
from . import tables

_COLUMNS = ("name", "op", "weights", "activations", "range", "bytes", "note")
Row = dict[str, Any]


class Summary:
    """Prints as a table. Each of `rows` is a dict of:

    name, op; weights and activations (specs, "float", or None where there are none); range (the
    output's (min, max), or None); bytes (packed weights and their scales); fused (the nodes that
    share the row); note (why something stays float).
    """

    def __init__(self, rows: list[Row]) -> None:
        self.rows = rows

    def _cells(self) -> list[list[str]]:
        return [
            [
                row["name"],
                " + ".join([row["op"], *row["fused"].values()]),
                row["weights"] or "",
                row["activations"] or "",
                "" if row["range"] is None else "{:.4g} .. {:.4g}".format(*row["range"]),
                f"{row['bytes']:,}" if row["bytes"] else "",
                row["note"],
            ]
            for row in self.rows
        ]

    def _total(self) -> str:
        return f"{sum(row['bytes'] for row in self.rows):,} bytes of weights and scales"

    def __repr__(self) -> str:
        return f"{tables.as_text(_COLUMNS, self._cells(), ['bytes'])}\n{self._total()}\n"

    def _repr_html_(self) -> str:
        return f"{tables.as_html(_COLUMNS, self._cells(), ['bytes'])}<p>{html.escape(self._total())}</p>"


def summary(model: Any) -> Summary:
    """What each node of a traced or quantized model, or each layer of another, has been given."""
    from ..simulate.graph_model import GraphModel  # importing these settles the backend
    from .layer_rows import layer_rows

    if not isinstance(model, GraphModel):
        return Summary(layer_rows(model))
    parts = model._as_data()
    return Summary(graph_rows(parts.graph, parts.values, quantized=parts.config is not None))


def new_row(name: str, op: str) -> Row:
    return dict.fromkeys(_COLUMNS) | {"name": name, "op": op, "bytes": 0, "note": "", "fused": {}}


def weight_bytes(shape: tuple[int, ...], scheme: Scheme | None) -> int:
    if scheme is None:
        return 4 * math.prod(shape)
    scales = math.prod(scale_shape(scheme, shape) or ())
    zero_points = math.ceil(scales * scheme.bits / 8) if scheme.format == "uint" else 0
    return math.ceil(math.prod(shape) * scheme.bits / 8) + 4 * scales + zero_points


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


def graph_rows(graph: Graph, values: Mapping[str, Array], quantized: bool) -> list[Row]:
    nodes, activations, uses = graph.by_name(), graph.activations(), ValueUses(graph, values)
    reasons = [
        (uses.requantized, "quantized by the model's own quantizer"),
        (uses.indices, "indices"),
        (uses.masked, "masked scores for a softmax"),
    ]
    states = states_by_owner(values)
    counted: dict[tuple[Any, ...], str] = {}
    rows = []
    for node in graph.units:
        if node.name not in activations:
            continue
        row = new_row(node.name, node.op) | {"fused": {name: nodes[name].op for name in node.fused}}
        if OPERATIONS[node.op].kind == "layer" and node.inputs[1] not in activations:
            _describe_weights(row, graph, node, nodes, counted, 1, node.weight_quant)
        if node.op == "lstm":
            _describe_weights(row, graph, node, nodes, counted, 2, node.inner_quant.get("recurrent"))
            _describe_weights(row, graph, node, nodes, counted, 1, node.weight_quant)
        path = node.output_quant or node.attrs.get("quantizer") or node.inner_quant.get("output")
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


def _describe_weights(
    row: Row, graph: Graph, node: Node, nodes: dict[str, Node], counted: dict[Any, str], index: int, path: str | None
) -> None:
    weight = str(node.inputs[index])
    if weight in nodes and nodes[weight].op == "quantize":
        weight, path = str(nodes[weight].inputs[0]), nodes[weight].attrs["quantizer"]
    info = graph.quantizers.get(path or "")
    row["weights"] = "float" if info is None else info.spec or "own"
    first = counted.setdefault((weight, path), node.name)
    if first != node.name:
        add_note(row, f"weights counted at {first}")
        return
    shape = graph.state[weight].shape if weight in graph.state else nodes[weight].shape
    row["bytes"] += weight_bytes(tuple(size or 1 for size in shape), info.scheme if info else None)
