"""A table of what is quantized, and how."""

import html
from typing import Any

from ..ir.signature import why_fixed
from . import tables
from .rows import COLUMNS, Row, first_cells, graph_rows

_COUNTS = ("bytes", "macs")


class Summary:
    """How each node or layer is quantized. Prints as a table.

    Each of `rows` is a dict with the keys: name; op; weights and activations (a spec, "float", or None if there are
    none); range (the output's (min, max), or None); bytes (the size of the weights and their scales: packed, or as the
    config's target stores them); macs (the multiply-adds for one sample, or None without a graph); fused (the nodes
    fused into this one); note (why something stays float, and whether weights are refined).
    """

    def __init__(self, rows: list[Row], target: str | None = None, fixing: str = "") -> None:
        self.rows, self._target, self._fixing = rows, target, fixing

    def _cells(self) -> list[list[str]]:
        return [
            [
                *first_cells(row),
                "" if row["range"] is None else "{:.4g} .. {:.4g}".format(*row["range"]),
                *(f"{row[key]:,}" if row[key] else "" for key in _COUNTS),
                row["note"],
            ]
            for row in self.rows
        ]

    def _total(self) -> str:
        size, macs = (sum(row[key] or 0 for row in self.rows) for key in _COUNTS)
        stored = f" on the target {self._target}" * (self._target is not None)
        return f"{size:,} bytes of weights and scales{stored}" + f", and {macs:,} multiply-adds for a sample" * bool(
            macs
        )

    def __repr__(self) -> str:
        return f"{tables.as_text(COLUMNS, self._cells(), _COUNTS)}\n{self._total()}\n" + f"{self._fixing}\n" * bool(
            self._fixing
        )

    def _repr_html_(self) -> str:
        lines = "".join(f"<p>{html.escape(text)}</p>" for text in (self._total(), self._fixing) if text)
        return tables.as_html(COLUMNS, self._cells(), _COUNTS) + lines


def summary(model: Any) -> Summary:
    """A table of specs, ranges and weight sizes, with a row per node of a graph model, or else per layer."""
    from ..simulate.graph_model import GraphModel  # importing these settles the backend
    from .layer_rows import layer_rows

    if not isinstance(model, GraphModel):
        return Summary(layer_rows(model))
    rows = graph_rows(model._as_data(), quantized=model._config is not None)
    return Summary(rows, model._graph.target, why_fixed(model._graph))
