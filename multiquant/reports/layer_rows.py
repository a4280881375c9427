"""The summary of a model that has no graph: a row for each layer."""

import math
from typing import Any

from ..backend_api import backend_of
from ..ir.names import join, scopes_of
from ..layerwise import coverage
from ..nn import layer_adapters, quantizer_factory, state
from ..nn.module import RUNTIME, Module
from ..nn.quantizer import Quantizer
from ..targets.storage import packed_bytes
from .rows import Row, add_note, describe_range, new_row

_SLOTS = {"weight": "weight_quant", "weight_ih": "weight_quant", "weight_hh": "recurrent_quant"}
_BYTES = {"float16": 2, "bfloat16": 2, "float64": 8}


def layer_rows(model: Any) -> list[Row]:
    modules, quantizers = state.modules(model), quantizer_factory.quantizers(model)
    by_layers = any("_by_layers" in vars(module) or "_sites" in vars(module) for module in modules.values())
    shown: set[str] = set()  # the quantizers that are already shown in their layer's row
    counted: dict[tuple[Any, ...], str] = {}
    rows = []
    for path, module in modules.items():
        own, children = RUNTIME.members(module)
        layer = coverage.describe(module) if by_layers or not isinstance(module, Module) else None
        is_hidden = path in shown or any(scope in quantizers for scope in scopes_of(path)[:-1])
        is_weight_slot = path.rpartition(".")[2] in _SLOTS.values()
        if is_hidden or is_weight_slot or (children and not own and path not in quantizers and layer is None):
            continue
        row = new_row(path or state.kind_name(module), state.kind_name(module))
        row["activations"] = _spec(module if path in quantizers else None)
        if layer is not None and layer.sites:
            shown.update(join(path, site.slot) for site in layer.sites)
            _describe_layer(row, module, layer, counted)
        elif path in quantizers:
            _describe_quantizer(row, module)
        elif isinstance(module, Module) and (not by_layers or getattr(module, "weight_quant", None) is not None):
            _describe_slots(row, module)
        else:
            _describe_float(row, module, layer)
        rows.append(row)
    return rows


def _describe_layer(
    row: Row, module: Any, layer: layer_adapters.Description, counted: dict[tuple[Any, ...], str]
) -> None:
    reason = (
        "not quantized: see mq.quantize_layers"
        if layer_adapters.sites_in_use(module) is None
        else "float by the config"
    )
    row["activations"] = None
    for site in reversed(layer.sites):  # reversed, so that the row ends up with the first weight and the first input
        quantizer = getattr(module, site.slot, None)
        if quantizer is None:
            is_partly = any(getattr(module, other.slot, None) is not None for other in layer.sites)
            add_note(row, f"{'weights' if site.position is None else 'inputs'} {reason}" if is_partly else reason)
        if site.position is not None:
            row["activations"] = _spec(quantizer)
            _describe_quantizer(row, quantizer)
            continue
        row["weights"], weight = _spec(quantizer), getattr(module, site.name)
        add_note(row, "weights refined" * getattr(quantizer, "_is_refined", False))
        # Tied weights are stored once only if they are rounded alike.
        key = (id(weight), None if quantizer is None else (row["weights"], site.layout))
        is_variable = RUNTIME.is_variable(weight)
        if is_variable and (first := counted.setdefault(key, row["name"])) != row["name"]:
            add_note(row, f"weights counted at {first}")
        elif isinstance(quantizer, Quantizer):
            row["bytes"] += packed_bytes(site.shape, quantizer._scheme)
        else:
            row["bytes"] += _float_bytes(weight)
    covered = [getattr(module, site.name) for site in layer.sites if site.position is None]
    for name, variable in _parameters(module).items():
        if "bias" not in name and len(variable.shape) > 1 and not any(variable is weight for weight in covered):
            row["bytes"] += _float_bytes(variable)
            add_note(row, f"{name} stays float: no weight of a known layer")


def _describe_float(row: Row, module: Any, layer: layer_adapters.Description | None) -> None:
    if layer is not None and not layer.is_built:
        row["weights"], row["note"] = "float", "has no weights yet"
    elif (parameters := _parameters(module)) or layer is not None:
        row["weights"] = "float"
        row["bytes"] = sum(_float_bytes(item) for item in parameters.values() if len(item.shape) > 1)
        add_note(row, "no dense, convolution or embedding layer" if layer is None else layer.obstacle)


def _describe_slots(row: Row, module: Any) -> None:
    own = RUNTIME.members(module)[0]
    for name, slot in _SLOTS.items():
        if name in own and hasattr(module, slot):
            quantizer = getattr(module, slot)
            row["weights"] = _spec(quantizer)
            scheme = quantizer._scheme if isinstance(quantizer, Quantizer) else None
            row["bytes"] += packed_bytes(tuple(own[name].shape), scheme)
            if quantizer is None:
                add_note(row, "not quantized: see mq.quantize")


def _describe_quantizer(row: Row, quantizer: Any) -> None:
    if isinstance(quantizer, Quantizer) and quantizer.spec.format != "float":
        describe_range(row, quantizer._scheme, state.state_dict(quantizer))


def _parameters(module: Any) -> dict[str, Any]:
    return {name: item for name, item in RUNTIME.members(module)[0].items() if not RUNTIME.is_buffer(item)}


def _float_bytes(weight: Any) -> int:
    return _BYTES.get(backend_of(weight).dtype(weight), 4) * math.prod(weight.shape)


def _spec(quantizer: Any) -> str:
    return "float" if quantizer is None else str(quantizer.spec) if isinstance(quantizer, Quantizer) else "own"
