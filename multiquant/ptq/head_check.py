"""Whether rounding a language model's head or embedding has cost too much.

Logits share a large offset, which hides such an error from a comparison of their values. So this compares the
distributions over the next token.
"""

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
import scipy.special

from ..backend_api import Array
from ..layerwise import heads
from ..nn import state
from ..nn.quantizer import Quantizer

# A mean KL divergence of d raises the perplexity by a factor of about e^d.
_MOST_DIVERGENCE = 0.1


def check_head(
    model: Any, expected: Sequence[Array], outputs_with: Callable[[Collection[Quantizer]], Sequence[Array]]
) -> str | None:
    """The text of a warning, or None. `outputs_with` runs the model with only the given quantizers."""
    layers = heads.vocabulary_layers(state.modules(model))
    rounded = {quantizer: layer for layer in reversed(layers) if (quantizer := layer.quantizer) is not None}
    at = next((i for i, y in enumerate(expected) if rounded and y.shape[-1:] == layers[0].site.shape[-1:]), None)
    if at is None:
        return None

    def divergence(active: Collection[Quantizer]) -> float:
        p, q = (scipy.special.log_softmax(y, -1) for y in (expected[at], outputs_with(active)[at]))
        return float(np.nansum(np.exp(p) * (p - q), -1).mean())

    if not (total := divergence(rounded)) > _MOST_DIVERGENCE:
        return None
    worst = max(rounded, key=lambda quantizer: divergence([quantizer])) if len(rounded) > 1 else next(iter(rounded))
    blamed = [layer for layer in layers if layer.quantizer is worst]
    spec = "int8/channel" if worst.spec.bits < 8 or worst._scheme.element else "float"
    repair = "" if worst._is_refined else " To keep its bits, call mq.refine in place of mq.calibrate."
    return (
        f"The quantized model is far from the float model: the '{worst.spec}' weights of {blamed[0].path!r} raise its "
        f"perplexity to about {math.exp(min(total, 20)):.3g} times the float model's, even with all other layers in "
        f"float. Quantize again with {heads.overrides_for(blamed, spec)} added to the config.{repair}"
    )
