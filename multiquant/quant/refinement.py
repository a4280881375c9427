"""The state that `refine` adds to a weight quantizer.

The float weights stay as they are. The quantizer adds an offset to them, which puts each at the centre of its chosen
code, and it keeps its scale. So a model without its quantizers is still the original, and training starts from the
chosen codes.
"""

from collections.abc import Iterable, Mapping

import numpy as np

from ..backend_api import Array
from .scheme import Scheme
from .state import SETTLED

WEIGHT_OFFSET = "weight_offset"
BIAS_OFFSET = "bias_offset"  # added to the layer's own bias, before any BatchNorm
FROM_CODES = "from_codes"  # present if the weights were rebuilt from a packed file, and so are not the float model's
NAMES = (WEIGHT_OFFSET, BIAS_OFFSET, FROM_CODES)


def with_offset(stored: Mapping[str, Array], x: Array) -> Array:
    return x + stored[WEIGHT_OFFSET] if WEIGHT_OFFSET in stored else x


def state_for_grid(scheme: Scheme, scale: Array, zero_point: Array) -> dict[str, Array]:
    """The range variables that give this scale, to within rounding, and this zero point."""
    if scheme.range_update == "fixed":
        return {}
    if scheme.range_update == "learned":
        found = {"step": scale, "zero": zero_point, "seen": np.array(SETTLED)}
    else:
        found = {"min": (scheme.qmin - zero_point) * scale, "max": (scheme.qmax - zero_point) * scale}
    return {name: np.asarray(value, np.float32) for name, value in found.items()}


def quantizers_with(name: str, variables: Iterable[str], quantizers: Iterable[str]) -> list[str]:
    """The paths of the quantizers that have the variable `name`, given the dotted names of all variables."""
    known = set(variables)
    return [path for path in quantizers if f"{path}.{name}" in known]
