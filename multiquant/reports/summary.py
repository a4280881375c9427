"""A table of what is quantized, and how."""

import html
from typing import Any

from . import tables
from .rows import COLUMNS, Row, first_cells, graph_rows


class Summary:
    """How each node or layer is quantized. Prints as a table.

    Each of `rows` is a dict with the keys: name; op; weights and activations (a spec, "float", or None if there are
    none); range (the output's (min, max), or None); bytes (the size of the packed weights and their scales); fused (the
    nodes fused into this one); note (why something stays float, and whether weights are refined).
    """

    def __init__(self, rows: list[Row]) -> None:
        self.rows = rows

    def _cells(self) -> list[list[str]]:
        return [
            [
                *first_cells(row),
                "" if row["range"] is None else "{:.4g} .. {:.4g}".format(*row["range"]),
                f"{row['bytes']:,}" if row["bytes"] else "",
                row["note"],
            ]
            for row in self.rows
        ]

    def _total(self) -> str:
        return f"{sum(row['bytes'] for row in self.rows):,} bytes of weights and scales"

    def __repr__(self) -> str:
        return f"{tables.as_text(COLUMNS, self._cells(), ['bytes'])}\n{self._total()}\n"

    def _repr_html_(self) -> str:
        return f"{tables.as_html(COLUMNS, self._cells(), ['bytes'])}<p>{html.escape(self._total())}</p>"


def summary(model: Any) -> Summary:
    """A table of specs, ranges and weight sizes, with a row per node of a graph model, or else per layer."""
    from ..simulate.graph_model import GraphModel  # importing these settles the backend
    from .layer_rows import layer_rows

    if not isinstance(model, GraphModel):
        return Summary(layer_rows(model))
    return Summary(graph_rows(model._as_data(), quantized=model._config is not None))
