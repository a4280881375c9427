"""Weights that a checkpoint stores as codes at their real width. docs/checkpoints.md has the format."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from .._base import InvalidValue
from ..backend_api import Array, Shape
from ..quant import elements
from ..quant import state as range_state
from ..quant.codes import spread
from ..quant.formats import FORMATS
from ..quant.refinement import FROM_CODES, WEIGHT_OFFSET
from ..quant.scheme import Scheme, scale_shape
from ..quant.spec import Spec, scheme_of
from . import packed_scales
from .graph import Graph, states_by_owner
from .layout import NativeLayout
from .weights import GraphWeights

# Under a quantizer's path. The second is there only if a bias has widened the scale.
CODES, WIDENED_SCALE = "codes", "widened_scale"


@dataclasses.dataclass(frozen=True)
class PackedWeight:
    """The weight of one quantizer.

    Attributes:
        shape: As the quantizer sees the weight.
        variable: The variable that is left out of the file. None if the graph computes the weight from another.
        native: Without a graph, the layout of that variable.
    """

    shape: tuple[int, ...]
    variable: str | None
    native: NativeLayout | None = None


def to_bits(scheme: Scheme, codes: Array) -> Array:
    """Bytes with `scheme.bits` bits for each code. The lowest code becomes 0, the next 1, and so on."""
    if scheme.element is not None:
        return packed_scales.to_bits(elements.places_of(scheme.element, codes), scheme.bits)
    return packed_scales.to_bits((codes - scheme.qmin) // FORMATS[scheme.format].weight_spacing, scheme.bits)


def from_bits(scheme: Scheme, packed: Array, shape: Shape) -> Array:
    levels = packed_scales.from_bits(packed, scheme.bits, shape)
    if scheme.element is not None:
        return elements.values_of(scheme.element)[levels]
    return levels.astype(np.float32) * FORMATS[scheme.format].weight_spacing + scheme.qmin


def unpacked(
    state: Mapping[str, Array], packed: Mapping[str, PackedWeight], specs: Mapping[str, str], graph: Graph | None
) -> dict[str, Array]:
    """The whole state, with weights that their quantizers round to the stored codes."""
    try:
        with np.errstate(all="ignore"):
            return _unpacked(dict(state), packed, specs, None if graph is None else GraphWeights(graph))
    except (KeyError, IndexError, TypeError) as error:
        raise InvalidValue(f"its packed weights do not fit the rest ({error!r:.80})") from None


def _unpacked(
    state: dict[str, Array], packed: Mapping[str, PackedWeight], specs: Mapping[str, str], weights: GraphWeights | None
) -> dict[str, Array]:
    stored, values = states_by_owner(state), {}
    for path, weight in packed.items():
        scheme = scheme_of(Spec.parse(specs[path]), "weights")
        codes = from_bits(scheme, state.pop(f"{path}.{CODES}"), weight.shape)
        if packed_scales.SCALES in stored[path]:
            compact = {name: state.pop(f"{path}.{name}") for name in packed_scales.NAMES if name in stored[path]}
            stored[path] = packed_scales.expanded(scheme, compact)
            state |= {f"{path}.{name}": value for name, value in stored[path].items()}
        scale, zero_point = range_state.stored_grid(scheme, stored[path])
        scale = state.pop(f"{path}.{WIDENED_SCALE}", scale)
        if {np.shape(scale), np.shape(zero_point)} - {(), weight.shape[-1:], scale_shape(scheme, weight.shape)}:
            raise InvalidValue(f"the scales of {path!r} do not fit its packed codes")
        values[path] = (codes - spread(scheme, zero_point, weight.shape)) * spread(scheme, scale, weight.shape)
        if weight.variable is None or weight.variable in state:
            continue
        if weights is None:
            state[weight.variable] = np.ascontiguousarray(_layout(weight).to_native(values[path]))
        else:
            inner, outer = weights.split(path, state.__getitem__)
            state[weight.variable] = np.where((inner == 0) | (outer == 0), 0, values[path] / inner)
    for path, weight in packed.items():
        if weights is None:
            seen = _layout(weight).to_graph(state[str(weight.variable)], weight.shape)
        else:
            seen = weights.seen(path, state.__getitem__).values
        state[f"{path}.{WEIGHT_OFFSET}"] = values[path] - seen.reshape(weight.shape)
        state[f"{path}.{FROM_CODES}"] = np.ones((), np.float32)
    return state


def _layout(weight: PackedWeight) -> NativeLayout:
    if weight.native is None or not weight.native.can_give(weight.shape):
        raise InvalidValue(f"the layout of {weight.variable!r} does not fit its packed codes")
    return weight.native
