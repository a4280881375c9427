"""`Search`, the result of `mq.search`, which shows as a text table or an HTML page."""

import math
import os
from typing import Any

import numpy as np

from .._base import InvalidValue, as_path
from ..config.config import Config
from ..reports import pages, tables
from ..simulate.graph_model import GraphModel

Row = dict[str, Any]
_LAYERS, _TRIED = ("layer", "bits", "bytes"), ("bytes", "estimated dB", "measured dB", "changed", "drop", "")
_MOST_DB, _SIZE_LABELS = 100.0, 4


class Search:
    """The bits that `search` chose. Prints as a table, and shows as a page in notebooks.

    Attributes:
        model: The quantized and refined model.
        config: The config with which `mq.quantize` gives each layer these bits again.
        bytes: The size of the model's packed weights, their scales and the biases.
        rows: A dict for each choice along the curve, smallest first, with these keys: `bytes`; `bits` (by layer);
            `estimated_sqnr_db` (the SQNR of the outputs if the layers' errors add up, with activations in float);
            `chosen`; and, for the choices that were refined, the measured `sqnr_db`, `changed` and `drop`.
            A figure that was not measured is None. SQNRs are those of a final softmax's input, if there is one.
    """

    def __init__(
        self, model: GraphModel, config: Config, rows: list[Row], sizes: dict[str, int], budget: int | None
    ) -> None:
        self._chosen = next(row for row in rows if row["chosen"])
        self.model, self.config, self.bytes, self.rows = model, config, self._chosen["bytes"], rows
        self._sizes, self._budget = sizes, budget

    def _layer_cells(self) -> list[list[str]]:
        return [[tables.printable(x), str(bits), f"{self._sizes[x]:,}"] for x, bits in self._chosen["bits"].items()]

    def _tried_cells(self) -> list[list[str]]:
        return [
            [
                f"{row['bytes']:,}",
                *(pages.decibels(row[key]) for key in ("estimated_sqnr_db", "sqnr_db")),
                *("" if row[key] is None else f"{row[key]:z.1%}" for key in ("changed", "drop")),
                "chosen" * row["chosen"],
            ]
            for row in self.rows
            if row["sqnr_db"] is not None
        ]

    def __repr__(self) -> str:
        row, table = self._chosen, tables.as_text(_LAYERS, self._layer_cells(), _LAYERS[1:])
        sentences = [
            f"With the biases and any other weights, that is {self.bytes:,} bytes.",
            f"The output's SQNR is {pages.decibels(row['sqnr_db'])} dB on held-out samples.",
        ]
        if row["changed"] is not None:
            drop = "" if row["drop"] is None else f", and accuracy drops by {100 * row['drop']:z.1f} points"
            sentences.append(f"{row['changed']:.1%} of the predictions change{drop}.")
        return f"{table}\n{' '.join(sentences)}\n"

    def _repr_html_(self) -> str:
        return pages.in_notebook(self._page, lambda: tables.as_html(_LAYERS, self._layer_cells(), _LAYERS[1:]))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the page as a self-contained HTML file, which needs no scripts and no network."""
        if as_path(path).suffix.lower() not in (".html", ".htm"):
            raise InvalidValue(
                f"save writes a page, so end {str(path)!r} in .html. For the model, call mq.save(result.model, path), "
                "and for its bits, result.config.save(path)."
            )
        pages.save(self._page, path)

    def _page(self) -> str:
        tried = self._tried_cells()
        columns = [index for index in range(len(_TRIED)) if any(cells[index] for cells in tried)]
        return pages.render(
            "search.html",
            size=f"{self.bytes:,}",
            budget=None if self._budget is None else f"{self._budget:,}",
            sqnr=pages.decibels(self._chosen["sqnr_db"]),
            curve=_curve(self.rows, self._budget),
            header=[_TRIED[index] for index in columns],
            tried=[[cells[index] for index in columns] for cells in tried],
            layers=self._layer_cells(),
            widest=max(8, *self._chosen["bits"].values()),
        )


def _curve(rows: list[Row], budget: int | None) -> dict[str, Any]:
    """The chart of SQNR against size, in percent of its width and height."""
    figures = [row[key] for row in rows for key in ("estimated_sqnr_db", "sqnr_db") if row[key] is not None]
    values = np.clip([value for value in figures if math.isfinite(value)] or [0.0], -_MOST_DB, _MOST_DB)
    low, high = 10 * math.floor(values.min() / 10), 10 * math.floor(values.max() / 10) + 10
    first, last = rows[0]["bytes"], rows[-1]["bytes"]

    def x(size: float) -> float:
        return round(100 * (size - first) / (last - first), 2) if last > first else 50.0

    def y(value: float) -> float:
        return round(100 * (high - min(max(value, low), high)) / (high - low), 2)

    def points(key: str) -> list[tuple[float, float, str, bool]]:
        return [
            (x(row["bytes"]), y(row[key]), f"{row['bytes']:,} bytes: {pages.decibels(row[key])} dB", row["chosen"])
            for row in rows
            if row[key] is not None
        ]

    unit, name = next(((size, name) for size, name in ((1e6, "MB"), (1e3, "kB")) if first >= size), (1, "B"))
    return {
        "ticks": [(y(value), value) for value in range(low, high + 1, 10)],
        "labels": [
            (x(size), f"{size / unit:.3g} {name}") for size in np.unique(np.linspace(first, last, _SIZE_LABELS))
        ],
        "estimated": points("estimated_sqnr_db"),
        "measured": points("sqnr_db"),
        "budget": x(budget) if budget is not None and budget <= last else None,
    }
