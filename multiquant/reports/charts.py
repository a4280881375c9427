"""Chart geometry for the HTML report, in percent of width and height, so that text keeps its size at any width."""

import math
from typing import Any

import numpy as np

from .rows import Row
from .statistics import ActivationHistogram
from .tables import printable

_MOST_GRID_LINES, _MOST_LABELS, _LONGEST_LABEL = 64, 5, 10
_HARMLESS_DB, _MOST_DB = 50.0, 100.0


def severity(decibels: float | None) -> int:
    """A bar's length, which grows with the error."""
    return 0 if decibels is None else round(100 * min(max(1 - decibels / _HARMLESS_DB, 0), 1))


def error_by_depth(rows: list[Row]) -> dict[str, Any]:
    def shown(key: str) -> list[tuple[int, float]]:
        return [(i, row[key]) for i, row in enumerate(rows) if row[key] is not None and math.isfinite(row[key])]

    series = {key: shown(key) for key in ("sqnr_db", "own_sqnr_db")}
    values = np.clip([value for points in series.values() for _, value in points] or [0.0], -_MOST_DB, _MOST_DB)
    step = 10 if np.ptp(values) < 60 else 20
    low, high = step * math.floor(values.min() / step), step * math.floor(values.max() / step) + step

    def x(index: int) -> float:
        return round(100 * (index + 0.5) / len(rows), 2)

    def y(value: float) -> float:
        return round(100 * (high - min(max(value, low), high)) / (high - low), 2)

    def label(name: str) -> str:
        return printable(name if len(name) <= _LONGEST_LABEL else "…" + name[1 - _LONGEST_LABEL :])

    named = np.linspace(0, len(rows) - 1, len(rows) if len(rows) < 8 else _MOST_LABELS).round().astype(int)
    return {
        "ticks": [(y(value), value) for value in range(low, high + 1, step)],
        "labels": [(x(index), label(rows[index]["name"])) for index in named],
        **{
            key: [(x(i), y(value), f"{printable(rows[i]['name'])}: {value:.1f} dB") for i, value in points]
            for key, points in series.items()
        },
    }


def histogram(spread: ActivationHistogram) -> dict[str, Any] | None:
    if spread.edges is None:
        return None
    low, high = spread.edges[[0, -1]]

    def x(value: float) -> float:
        return round(100 * (value - low) / (high - low), 2)

    # A log scale, because the few values in the tails decide the range.
    heights = np.log1p(spread.counts) / max(np.log1p(spread.counts.max()), 1)
    steps = zip(spread.edges[1:], heights, strict=True)
    chart: dict[str, Any] = {
        "outline": "M0 100" + "".join(f"V{100 - 96 * height:.0f}H{x(edge):g}" for edge, height in steps) + "V100Z",
        "ends": (f"{low:.3g}", f"{high:.3g}"),
        "range": spread.range and tuple(map(x, spread.range)),
        "lines": [],
        "stride": 1,
    }
    if spread.range and spread.levels and spread.grid and spread.grid.is_static_per_tensor:
        stride = chart["stride"] = math.ceil(spread.levels[1] / _MOST_GRID_LINES)
        chart["lines"] = list(map(x, np.linspace(*spread.range, spread.levels[1])[::stride]))
    return chart
