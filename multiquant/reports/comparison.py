"""`Comparison`, the result of `mq.compare`, which shows as a text table or an HTML page."""

import os
from typing import Any

from ..accuracy.noise import OutputNoise
from ..quant.spec import Spec
from . import charts, pages, tables
from .rows import Row, first_cells
from .statistics import ActivationHistogram

_HEADER = ("name", "op", "weights", "activations", "own dB", "accumulated dB", "clipped", "levels", "bytes")
_SHOWN_FIRST = 12


class Comparison:
    """Each node's quantization error. Prints as a table with the worst nodes first, and shows as a page in notebooks.

    Attributes:
        rows: A dict for each node, worst first, with the keys of `summary` and these: `own_sqnr_db` (the SQNR of the
            model's output with only this node's error), `sqnr_db` (the SQNR of this node's output against the
            reference), `clipped` (the fraction of values clipped), `levels` (the number of codes in use) and
            `levels_available`. If `measured_among` is above 1, `own_sqnr_db` is an even share of the error of that
            many neighbouring nodes. A figure that does not apply is None.
        outputs: The signal-to-quantization-noise ratio (SQNR) against the reference, in dB, of each output, and of each
            branch that is concatenated into one. The keys are such as "output" and "output[sigmoid]".
        sqnr_db: The lowest of those.
        notes: A sentence for each branch or output that has collapsed to a few codes, and for other things to know.
        overrides: Suggested specs for the worst nodes, to add to the config's `overrides`.
    """

    def __init__(
        self,
        rows: list[Row],
        noise: OutputNoise,
        overrides: dict[str, Any],
        notes: list[str],
        samples: int,
        spreads: dict[str, ActivationHistogram],
    ) -> None:
        self.rows = sorted(rows, key=lambda row: (row["own_sqnr_db"] is None, row["own_sqnr_db"]))
        self.outputs, self.sqnr_db, self.overrides, self.notes = noise.by_name, noise.decibels, overrides, notes
        self._by_depth, self._samples, self._spreads = rows, samples, spreads

    def __repr__(self) -> str:
        table = tables.as_text(_HEADER, list(map(_cells, self.rows)), _HEADER[4:])
        advice = f"Try overrides={self.overrides!r}" if self.overrides else "No override is suggested."
        overall = f"The output's SQNR is {pages.decibels(self.sqnr_db)} dB, over {self._samples:,} samples."
        lines = [table, *map(tables.printable, self._remarks()), f"{overall} {advice}", self._caution()]
        return "\n".join(lines)

    def _remarks(self) -> list[str]:
        remarks = list(self.notes)
        if len(self.outputs) > 1:
            worst = sorted(self.outputs.items(), key=lambda item: item[1])[:_SHOWN_FIRST]
            figures = ", ".join(f"{name} {pages.decibels(value)}" for name, value in worst)
            remarks.append(f"Each output and branch has its own SQNR, and the lowest counts: {figures}.")
        if any((row["measured_among"] or 1) > 1 for row in self.rows):
            remarks.append("A figure after ~ is an even share of the error of several neighbouring nodes.")
        return remarks

    def _caution(self) -> str:
        specs = [spec for specs in self.overrides.values() for spec in specs.values()]
        if all(Spec.parse(spec).bits <= 8 for spec in specs):
            return ""
        return (
            "TFLite takes no more than 8 bits. A need for more often means that channels differ widely in size, "
            "so try standardizing each input feature first.\n"
        )

    def _repr_html_(self) -> str:
        return pages.in_notebook(self._page, lambda: tables.as_html(_HEADER, list(map(_cells, self.rows)), _HEADER[4:]))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the report as a self-contained HTML file, which needs no scripts and no network."""
        pages.save(self._page, path)

    def _page(self) -> str:
        nodes = [
            {
                "cells": dict(zip(_HEADER, map(tables.printable, _cells(row)), strict=True)),
                "severity": charts.severity(row["own_sqnr_db"]),
                "histogram": charts.histogram(self._spreads[row["name"]]) if row["name"] in self._spreads else None,
            }
            for row in self.rows
        ]
        return pages.render(
            "comparison.html",
            header=_HEADER,
            nodes=nodes,
            shown=_SHOWN_FIRST,
            sqnr=pages.decibels(self.sqnr_db),
            samples=f"{self._samples:,}",
            size=f"{sum(row['bytes'] for row in self.rows):,}",
            overrides=self.overrides,
            caution=self._caution(),
            remarks=list(map(tables.printable, self._remarks())),
            depth=charts.error_by_depth(self._by_depth),
        )


def _cells(row: Row) -> list[str]:
    return [
        *first_cells(row),
        "~" * ((row["measured_among"] or 1) > 1) + pages.decibels(row["own_sqnr_db"]),
        pages.decibels(row["sqnr_db"]),
        "" if row["clipped"] is None else f"{row['clipped']:.2%}",
        "" if row["levels"] is None else f"{row['levels']:,} / {row['levels_available']:,}",
        f"{row['bytes']:,}" if row["bytes"] else "",
    ]
