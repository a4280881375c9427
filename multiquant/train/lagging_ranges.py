"""Noticing moving averages that training has left far behind, as it does after a new layer was calibrated."""

import collections
from typing import Any

import numpy as np

from ..backend_api import to_numpy
from ..nn.quantizer import Quantizer
from ..ptq.ranges import place_of
from ..simulate.graph_model import GraphModel

_MOST_LAG = 2.5


class LaggingRanges:
    """The change of an average over some steps tells the mean range of their batches, with no further run.

    That needs the number of updates, so it takes only those quantizers of a graph model that run once in a step.
    """

    def __init__(self, model: Any) -> None:
        nodes = model._graph.nodes if isinstance(model, GraphModel) else ()
        calls = collections.Counter(node.output_quant for node in nodes if node.rounding not in (None, "kept"))
        found = {path: model._member(tuple(path.split("."))) for path, count in calls.items() if path and count == 1}
        self._averages = {
            path: q
            for path, q in found.items()
            if type(q) is Quantizer and q._scheme.rule == "ema" and q._scheme.is_affine
        }
        self._before = self._sums()

    def _sums(self) -> dict[str, tuple[float, float]]:
        """Each range's width, and its average before it is debiased."""
        widths = {path: to_numpy(q.max).astype(float) - to_numpy(q.min) for path, q in self._averages.items()}
        return {path: (np.max(x), np.max(x * to_numpy(self._averages[path].seen))) for path, x in widths.items()}

    def check(self, steps: int) -> str | None:
        """The text of a warning about the steps since this object was made, or None."""
        lags = {}
        for path, (width, total) in self._sums().items():
            kept = self._averages[path]._scheme.rule_args[0] ** steps
            if width > 0 and kept < 1:
                lags[path] = (total - kept * self._before[path][1]) / (1 - kept) / width
        worst = max(lags, key=lags.__getitem__, default=None)
        if worst is None or lags[worst] <= _MOST_LAG:
            return None
        return (
            f"In the last epoch, the values at {place_of(worst)} spanned {lags[worst]:.1f} times their range. Clipped "
            "values get no gradient, so training stalls. Call mq.calibrate and train on, or use a quicker average, "
            "as in activations='uint8/ema(0.9)'."
        )
