"""Replacing a checkpoint's quantized weights with their codes, for `save(packed=True)`."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from .._base import InvalidValue
from ..backend_api import Array, backend_of
from ..ir import packed, packed_scales
from ..ir.checkpoint import Checkpoint
from ..ir.graph import states_by_owner
from ..ir.model import Model
from ..ir.names import join
from ..ir.weights import GraphWeights
from ..layerwise import coverage
from ..nn import layer_adapters, state
from ..nn.quantizer import Quantizer
from ..passes.resolve import resolve
from ..quant import codes
from ..quant.refinement import FROM_CODES, WEIGHT_OFFSET

_WIDEST_IN_HALF = 8  # a 16-bit float cannot hold the values of wider codes


class _Rounded(NamedTuple):
    """A weight as the quantizer at `path` sees it. `scale` is the deployed one, if that is known."""

    path: str
    seen: Array
    description: packed.PackedWeight
    scale: Array | None = None


def with_packed_weights(model: Any, saved: Checkpoint) -> Checkpoint:
    """A variable is left out only if all that reads it is a quantizer, and each of those gets its codes."""
    modules, values, stored = state.modules(model), dict(saved.state), states_by_owner(saved.state)
    descriptions = {}
    for path, seen, description, deployed in _of_layers(model, saved) if saved.graph is None else _of_graph(saved):
        scheme = modules[path]._scheme
        if not np.isfinite(seen).all():
            raise InvalidValue(f"The weights at {path!r} hold NaN or infinity, which have no code. Save them unpacked.")
        scale, zero_point = codes.grid_for(scheme, stored[path], seen)
        pinned = codes.pinned_range(scheme, stored[path], seen)
        if compact := packed_scales.compact(scheme, stored[path] | pinned):
            for replaced in packed_scales.expanded(scheme, compact):
                del values[join(path, replaced)]
        values |= {join(path, name): x for name, x in (compact or pinned).items()}
        if deployed is not None and (deployed != scale).any():
            scale = values[join(path, packed.WIDENED_SCALE)] = deployed
        centred = codes.centred_codes(scheme, stored[path], seen, scale, zero_point)
        values[join(path, packed.CODES)] = packed.to_bits(
            scheme, centred + codes.spread(scheme, zero_point, seen.shape)
        )
        for name in (description.variable, join(path, WEIGHT_OFFSET), join(path, FROM_CODES)):
            values.pop(name or "", None)
        descriptions[path] = description
    if not descriptions:
        raise InvalidValue(
            f"This {type(model).__name__} has no quantized weights to pack. "
            "Save it without packed=True, or pass what mq.quantize or mq.quantize_layers returns."
        )
    return dataclasses.replace(saved, state=values, packed=descriptions)


def _of_graph(saved: Checkpoint) -> Iterator[_Rounded]:
    assert saved.graph is not None
    weights, scales = GraphWeights(saved.graph), defaultdict[str, list[Any]](list)
    for node in resolve(Model(saved.graph, saved.state)).nodes:
        for operand in node.operands:
            if isinstance(operand, codes.Weights):
                scales[operand.path].append(operand.own_scale)
    for name, paths in weights.packable().items():
        # Biases may widen the scale of a shared quantizer in different ways.
        if all(np.all(scale == scales[path][0]) for path in paths for scale in scales[path]):
            for path in paths:
                seen = weights.seen(path, saved.state.__getitem__).values
                variable = name if weights.uses[path][0].source == name else None
                yield _Rounded(path, seen, packed.PackedWeight(seen.shape, variable), next(iter(scales[path]), None))


def _of_layers(model: Any, saved: Checkpoint) -> Iterator[_Rounded]:
    variables = {id(variable): names for names, variable in state.named_variables(model)}
    places, found = defaultdict[str, int](int), defaultdict[str, list[_Rounded]](list)
    modules = state.modules(model)
    paths = {id(modules[own[0]]): own for own in state.module_paths(model)}
    for layer_paths in paths.values():
        layer = modules[layer_paths[0]]
        for site in getattr(coverage.describe(layer), "sites", ()):
            quantizer = getattr(layer, site.slot, None)
            variable: Any = getattr(layer, site.name) if site.position is None else None
            if id(variable) not in variables or type(quantizer) is not Quantizer or not quantizer._keeps_grid:
                continue
            if site.is_borrowed:
                places[variables[id(variable)][0]] += len(layer_paths)
                continue
            is_single = backend_of(variable).dtype(backend_of(variable).asarray(variable)) == "float32"
            is_own = paths[id(quantizer)] == [join(path, site.slot) for path in layer_paths]
            if is_own and (is_single or quantizer.spec.bits <= _WIDEST_IN_HALF):
                name, native = variables[id(variable)][0], layer_adapters.native_layout(site, tuple(variable.shape))
                seen = native.to_graph(saved.state[name].astype(np.float32, copy=False), site.shape)
                found[name].append(
                    _Rounded(paths[id(quantizer)][0], seen, packed.PackedWeight(site.shape, name, native))
                )
                places[name] += len(layer_paths)
    for names in variables.values():
        if places[names[0]] == len(names):
            yield from found[names[0]]
