"""Noticing a range that training has outgrown. Clipped values get no gradient, so the range may never catch up."""

from typing import Any

import numpy as np

from ..backend_api import Function, to_numpy
from ..inference.batches import Batch
from ..inference.predict import evaluating, run
from ..ir.names import place_of
from ..nn import state
from ..nn.quantizer import Quantizer
from ..simulate.watching import Watcher, watching

# A shorter run has had no time to stall, and would notice the cost of the check.
_FEWEST_STEPS = 50
# A value counts as clipped if it has moved by this share of the range's width, and by a step.
_MARGIN = 0.02
_FEWEST_VALUES, _MOST_VALUES = 16, 2**16


def check_stalled(model: Any, batch: Batch, steps: int) -> str | None:
    """The text of a warning about a model that has trained for `steps`, or None."""
    quantizers = {
        path: module
        for path, module in state.modules(model).items()
        if type(module) is Quantizer and module._scheme.is_affine and module._scheme.range_update != "fixed"
    }
    if steps < _FEWEST_STEPS or not quantizers:
        return None
    watcher = _FirstStall(quantizers)
    try:
        with evaluating(model), watching(model, watcher), np.errstate(all="ignore"):
            run(model, batch[0])
    except Exception:  # a model may need other inputs in eval mode, and its training must not be lost to that
        return None
    return watcher.problem


class _FirstStall(Watcher):
    def __init__(self, quantizers: dict[str, Quantizer]) -> None:
        self._quantizers = quantizers
        self.problem: str | None = None

    def quantizer(self, path: str, quantize: Function) -> Any:
        results = quantize()
        if self.problem is None and path in self._quantizers and results[1] is not None:
            x, y = (to_numpy(item).ravel() for item in (quantize.args[0], results[0]))  # type: ignore[attr-defined]
            few = slice(None, None, x.size // _MOST_VALUES | 1)
            self.problem = _judge(path, self._quantizers[path], x[few], y[few], to_numpy(results[1]).max())
        return results


def _judge(path: str, quantizer: Quantizer, x: Any, y: Any, step: float) -> str | None:
    scheme, count = quantizer._scheme, np.count_nonzero(x)
    if count < _FEWEST_VALUES:
        return None
    if scheme.for_weights and not y.any():
        return (
            f"After training, all weights of {place_of(path)} round to 0, so no gradient reaches the layers before "
            "it. That happens if its input is tiny beside its bias. Start the layer before it with larger weights."
        )
    share = np.count_nonzero(np.abs(x - y) > step * max(1, _MARGIN * (scheme.qmax - scheme.qmin))) / count
    if share <= (0.25 if quantizer.spec.bits >= 8 else 0.5):  # with few bits, the best range clips many values
        return None
    rule = "last" if scheme.for_weights else "minmax" if quantizer.spec.bits >= 8 else "ema(0.9)"
    return (
        f"After training, {share:.0%} of the nonzero {quantizer.role} at {place_of(path)} are clipped: they reach "
        f"{np.abs(x).max():.3g}, and '{quantizer.spec}' gives at most {np.abs(y).max():.3g}. Clipped values get no "
        f"gradient, so training stalls. Give them a range that follows them, by ending their spec in '/{rule}'."
    )
