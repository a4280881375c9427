"""The overrides that `compare` suggests."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np

from ..accuracy.collapse import Collapse
from ..accuracy.overrides import Overrides, as_overrides
from ..backend_api import Array
from ..ir.graph import QuantizerInfo
from ..ir.model import Model
from ..quant.grids import SCALE_FLOOR
from ..quant.spec import Spec, scheme_of
from ..targets.catalog import Target
from ..targets.programs import own_target
from .rows import Row

# Overrides are suggested for the few nodes that cause most of the error, unless their SQNR is high enough.
_MOST_SUGGESTIONS, _SHARE_OF_ERROR, _HARMLESS_DB = 5, 0.95, 35.0
_DB_PER_BIT, _NOTABLE_CLIPPING = 6.0, 1e-3


def suggested_overrides(
    model: Model, rows: list[Row], own_by_role: Callable[[str], dict[str, float]], collapses: Sequence[Collapse]
) -> Overrides:
    """`own_by_role` takes a node's name, and gives the SQNR that each role of its quantizers alone would leave."""
    nodes, found = model.graph.by_name(), defaultdict[str, dict[str, str]](dict)
    for name, row in _worst(rows).items():
        node, own = nodes[name], own_by_role(name)
        paths = {"weights": node.weight_quant, "activations": node.inner_quant.get("output", node.result_quantizer)}
        weight = model.values.get(str(node.inputs[1])) if node.weight_quant else None
        limit = min(min(own.values()) + 2 * _DB_PER_BIT, max(min(own.values()), _HARMLESS_DB + _DB_PER_BIT))
        for role, decibels in own.items():
            is_to_blame = decibels <= limit or (role == "activations" and _clips(row))
            info = model.graph.quantizers.get(paths[role] or "")
            if is_to_blame and info and (spec := _wider(info, decibels, row, weight)):
                found[name][role] = spec
    for collapse in reversed(collapses):
        found[collapse.node]["activations"] = collapse.spec
    if target := own_target(model.graph):
        kept = {
            name: {role: x for role, x in specs.items() if _is_taken(target, role, x)} for name, specs in found.items()
        }
        return as_overrides(model.graph, {name: specs for name, specs in kept.items() if specs})
    return as_overrides(model.graph, found)


def _is_taken(target: Target, role: str, text: str) -> bool:
    if role == "weights":
        return target.weights.takes(scheme_of(Spec.parse(text), role))
    return target.activations.takes(scheme_of(target.conventions.adapted(Spec.parse(text)), role))


def _clips(row: Row) -> bool:
    return (row["clipped"] or 0) > _NOTABLE_CLIPPING


def _worst(rows: list[Row]) -> dict[str, Row]:
    ranked = sorted((row for row in rows if row["own_sqnr_db"] is not None), key=lambda row: row["own_sqnr_db"])
    powers = [10 ** (-max(row["own_sqnr_db"], -300) / 10) for row in ranked]
    return {
        row["name"]: row
        for index, row in enumerate(ranked[:_MOST_SUGGESTIONS])
        if row["own_sqnr_db"] < _HARMLESS_DB and sum(powers[:index]) < _SHARE_OF_ERROR * sum(powers)
    }


def _wider(info: QuantizerInfo, decibels: float, row: Row, weight: Array | None) -> str | None:
    """A more precise spec to suggest, or None. It stays at 8 bits, which every runtime has, if that may be enough."""
    scheme = info.scheme
    if scheme is None or info.user_placed:
        return None
    gain = (8 - scheme.bits) * _DB_PER_BIT
    if scheme.for_weights and scheme.granularity == "tensor" and weight is not None:
        peaks = np.abs(weight).reshape(-1, weight.shape[-1]).max(0) + SCALE_FLOOR
        gain += 20 * math.log10(peaks.max() / np.median(peaks))
    clips = not scheme.for_weights and _clips(row) and scheme.rule != "minmax"
    if scheme.bits == 16 and not clips:
        return "float"
    is_enough = gain > 0 and decibels + gain > _HARMLESS_DB - 2 * _DB_PER_BIT
    bits = 8 if is_enough or (clips and scheme.bits == 8) else 16
    return (f"int{bits}/channel" if scheme.for_weights else f"uint{bits}/minmax") + "/pow2" * scheme.pow2
