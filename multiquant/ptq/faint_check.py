"""Whether the calibration samples that are much smaller than the rest have lost their accuracy."""

from typing import Any

import numpy as np

from ..accuracy.noise import FAR_OFF, OutputNoise
from ..backend_api import Array, is_float
from ..nn.quantizer import Quantizer
from ..simulate.graph_model import GraphModel
from ..simulate.hooks import has_hooks
from .layers_check import Runs, approximating_quantizers
from .samples import Faint

_NOTABLE_PROBABILITY = 0.1


def check_faint(model: Any, faint: Faint | None) -> str | None:
    """The text of a warning, or None."""
    if faint is None or isinstance(model, Quantizer) or not (paths := approximating_quantizers(model)):
        return None
    if isinstance(model, GraphModel) and has_hooks(model, True):
        return None
    try:
        runs = Runs(model, (faint.inputs, None), paths)
    except Exception:  # it may take a fixed batch size
        return None
    noise, pairs = OutputNoise(), zip(runs.expected, runs.outputs(runs.order), strict=True)
    noise.add(runs.expected, [y if _says_the_same(y, found) else found for y, found in pairs])
    if noise.relative_error < FAR_OFF or runs.are_random():
        return None
    return (
        f"{faint.number} of the samples stay within {faint.peak:.3g}, but share their ranges with others that reach "
        f"{faint.usual:.3g}. On those samples the quantized model is far from the float model: {noise.describe()}. "
        "Bring all samples to one scale, or give the activations more bits."
    )


def _says_the_same(expected: Array, found: Array) -> bool:
    """Silent samples rightly get one answer, so an error that is large beside their spread may not matter."""
    if not is_float(expected.dtype.name) or not expected.size:
        return True
    if expected.min() >= 0 and expected.max() <= 1:
        return bool(np.abs(found - expected).max() < _NOTABLE_PROBABILITY)
    return expected.ndim == 0 or expected[0].size == 1
