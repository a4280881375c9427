"""Writing a Hugging Face model from `quantize_layers` in the format of the `compressed-tensors` package."""

import collections
import dataclasses
import importlib
import json
from pathlib import Path
from typing import Any

import torch
from torch import nn

from multiquant._base import InvalidValue, listed, quote_names
from multiquant.backend_api import QuantizerSite, Tensor
from multiquant.ir.names import join, scopes_of
from multiquant.nn import layer_adapters, quantizer_factory
from multiquant.nn.quantizer import Quantizer
from multiquant.quant.formats import FORMATS

_WEIGHTS = "Use int4, uint4, int8 or uint8, with /channel or a group, or fp8e4m3"
_INPUTS = 'Use activations="float", or with 8-bit weights, int8/token/dynamic or fp8e4m3/token/dynamic'


@dataclasses.dataclass(frozen=True)
class _Layer:
    path: str
    module: Any
    weight: QuantizerSite | None

    def quantizer(self, slot: str) -> Any:
        return getattr(self.module, slot, None)

    def rounded(self) -> Tensor:
        weight = self.module.weight
        if self.weight is None:
            return weight
        return layer_adapters.quantized(self.module, "weight", weight.float()).contiguous()


def write(model: Any, folder: Path) -> list[str]:
    """Write the folder, and return notes. The model is in eval mode."""
    layers = [
        _Layer(path, module, next((site for site in sites if site.position is None), None))
        for path, module in model.named_modules()
        if (sites := layer_adapters.sites_in_use(module)) is not None
    ]
    own = quantizer_factory.quantizers(model)
    state = {name: x for name, x in model.state_dict(keep_vars=True).items() if own.keys().isdisjoint(scopes_of(name))}
    tied, is_untied = _tied_alike(layers)
    packed = [x for x in layers if isinstance(x.module, nn.Linear) and x.weight and x.path not in tied]
    _check(layers, packed, own)
    schemes = {layer.path: _scheme(layer) for layer in packed}
    in_float = [layer for layer in layers if layer.weight and layer.path not in schemes]
    changed = {id(x.module.bias): layer_adapters.corrected(x.module, x.module.bias) for x in layers if _has_bias(x)}
    changed |= {id(x.module.weight): x.rounded().to(x.module.weight.dtype) for x in in_float if x.path in tied}
    state = {name: changed.get(id(x), x) for name, x in state.items()}
    state |= {join(x.path, "weight"): x.rounded().to(x.module.weight.dtype) for x in in_float if x.path not in tied}
    for layer in packed:
        del state[join(layer.path, "weight")]
        state |= {join(layer.path, name): x for name, x in _compressed(layer, schemes[layer.path]).items()}
    type(model).save_pretrained(model, folder, state_dict={name: x.detach() for name, x in state.items()})
    config = json.loads((path := folder / "config.json").read_text())
    config["quantization_config"] = _config(model, schemes)
    path.write_text(json.dumps(config | ({"tie_word_embeddings": False} if is_untied else {}), indent=2) + "\n")
    return _notes(in_float) + _half_precision_note(packed)


def read(model: Any, folder: Path) -> Any:
    try:
        loaded, found = type(model).from_pretrained(folder, dtype=model.dtype, output_loading_info=True)
    except (AttributeError, RuntimeError) as error:  # as from a family whose own code expects plain weights
        raise InvalidValue(
            f"transformers cannot load a {type(model).__name__} with these weights in the format 'compressed-tensors' "
            f"({type(error).__name__}: {error!s:.80}), so nothing was written. Try fp8e4m3 weights, which are not "
            "packed, or call mq.save(model, path, packed=True)."
        ) from error
    if wrong := sorted({*found["missing_keys"], *found["unexpected_keys"]}):
        raise InvalidValue(
            f"from_pretrained does not find {quote_names(wrong, 3)} where this {type(model).__name__} has them, so "
            "nothing was written. Leave those layers in float, or call mq.save(model, path, packed=True)."
        )
    return loaded.to(model.device)


def _has_bias(layer: _Layer) -> bool:
    return layer_adapters.corrects_bias(layer.module) and not isinstance(layer.module, nn.Embedding)


def _tied_alike(layers: list[_Layer]) -> tuple[set[str], bool]:
    """The paths of the layers that share a weight and round it alike, and whether any round one differently."""
    by_weight = collections.defaultdict(list)
    for layer in (layer for layer in layers if hasattr(layer.module, "weight")):
        by_weight[id(layer.module.weight)].append(layer)
    groups = [group for group in by_weight.values() if len(group) > 1]
    alike = [group for group in groups if all(torch.equal(group[0].rounded(), x.rounded()) for x in group[1:])]
    return {layer.path for group in alike for layer in group}, len(alike) < len(groups)


def _check(layers: list[_Layer], packed: list[_Layer], quantizers: dict[str, Any]) -> None:
    problems = {
        x.path: text for x in layers if layer_adapters.sites_in_use(x.module) and (text := _problem(x, x in packed))
    }
    placed = {join(x.path, site.slot) for x in layers for site in layer_adapters.sites_in_use(x.module) or ()}
    problems |= {
        path: "is a quantizer of the model's own. Remove it"
        for path in quantizers
        if placed.isdisjoint(scopes_of(path))
    }
    if problems:
        raise InvalidValue(listed("The target 'compressed-tensors' cannot hold this model:", problems))
    if not packed:
        raise InvalidValue(
            "This model has no quantized nn.Linear layer, and the target 'compressed-tensors' compresses no others. "
            "Pass what mq.quantize_layers returns."
        )


def _problem(layer: _Layer, is_packed: bool) -> str | None:
    weights, inputs = layer.quantizer("weight_quant"), layer.quantizer("input_quant")
    is_dense = layer.weight is None or len(layer.weight.shape) == 2
    if is_dense and not isinstance(layer.module, (nn.Linear, nn.Embedding, nn.modules.conv._ConvNd)):
        kind = type(layer.module).__name__
        return f"is a {kind}, which transformers cannot load in this format. Call mq.save(model, path, packed=True)"
    if "parametrizations" in layer.module._modules or not isinstance(layer.module.weight, nn.Parameter):
        return "computes its weight from other parameters. Make it a plain one, or leave the layer in float"
    if not is_packed:
        has_inputs_only = inputs is not None and weights is None
        return 'rounds its inputs but not its weights. Give it activations="float"' if has_inputs_only else None
    if {type(weights), type(inputs)} - {Quantizer, type(None)}:
        return "has a custom quantizer. Use a spec in its place"
    spec = weights.spec
    is_integer = FORMATS[spec.format].is_integer and spec.bits in (4, 8) and spec.granularity != "tensor"
    if not is_integer and (spec.format != "fp8e4m3" or spec.granularity == "group"):
        return f"has '{spec}' weights. {_WEIGHTS}"
    if layer.module.in_features % (spec.group_size or 1):
        return f"has {layer.module.in_features} inputs, and groups of {spec.group_size}. Use a size that divides them"
    if inputs is None:
        return None
    given = inputs.spec
    is_alike = (given.format, given.bits) == (spec.format, spec.bits) in (("int", 8), ("fp8e4m3", 8))
    if not is_alike or given.granularity == "channel" or spec.granularity == "group" or given.pow2:
        return f"has '{given}' inputs with '{spec}' weights. {_INPUTS}"
    return None


def _package(name: str) -> Any:
    return importlib.import_module(f"compressed_tensors.{name}")


def _scheme(layer: _Layer) -> Any:
    schema = _package("quantization")

    def arguments(quantizer: Any) -> Any:
        spec, scheme = quantizer.spec, quantizer._scheme
        return schema.QuantizationArgs(
            num_bits=spec.bits,
            type="float" if scheme.element else "int",
            symmetric=not scheme.has_zero_point,
            strategy=spec.granularity,
            group_size=spec.group_size,
            dynamic=not scheme.for_weights and scheme.range_update == "per_call",
        )

    weights, inputs = layer.quantizer("weight_quant"), layer.quantizer("input_quant")
    scheme = schema.QuantizationScheme(
        targets=["Linear"], weights=arguments(weights), input_activations=inputs and arguments(inputs)
    )
    scheme.format = _package("compressors.format").infer_module_format(nn.Linear, scheme)
    return scheme


def _compressed(layer: _Layer, scheme: Any) -> dict[str, Tensor]:
    """The package rounds the weights again, and finds the same codes because they lie on their grid."""
    weight, quantizer, inputs = layer.module.weight, layer.quantizer("weight_quant"), layer.quantizer("input_quant")
    scale, zero_point = torch.broadcast_tensors(*quantizer._grid(weight.float().T, False))
    shape = (1,) if quantizer.spec.granularity == "tensor" else (-1, len(weight))
    if scale.numel() == 1 and len(shape) == 2:  # a fixed range
        groups = weight.shape[1] // (quantizer.spec.group_size or weight.shape[1])
        scale, zero_point = (x.reshape(1, 1).expand(groups, len(weight)) for x in (scale, zero_point))
    scale, zero_point = (x.reshape(shape).t().contiguous() for x in (scale, zero_point))
    given = {"weight": layer.rounded(), "weight_scale": scale}
    if quantizer._scheme.has_zero_point:  # the package's codes are signed
        given["weight_zero_point"] = (zero_point - 2 ** (quantizer.spec.bits - 1)).to(torch.int8)
    found = _package("compressors").BaseCompressor.get_value_from_registry(scheme.format.value).compress(given, scheme)
    if inputs is not None and not scheme.input_activations.dynamic:
        inputs(weight[:1])  # which raises if it has no range yet
        found["input_scale"] = torch.as_tensor(inputs.scale).reshape(1)
    return {name: (x.to(weight.dtype) if name.endswith("scale") else x).contiguous() for name, x in found.items()}


def _config(model: Any, schemes: dict[str, Any]) -> dict[str, Any]:
    paths = collections.defaultdict(list)
    for path, scheme in schemes.items():
        paths[scheme.model_dump_json()].append(path)
    groups = [schemes[names[0]] for names in paths.values()]
    if len(groups) > 1:  # vLLM may match a class before the names of the layers that it fuses
        groups = [
            group.model_copy(update={"targets": names}) for group, names in zip(groups, paths.values(), strict=True)
        ]
    formats = {group.format.value for group in groups}
    config = _package("quantization").QuantizationConfig(
        config_groups={f"group_{index}": group for index, group in enumerate(groups)},
        format=formats.pop() if len(formats) == 1 else "mixed-precision",
        quantization_status="compressed",
        ignore=[path for path, x in model.named_modules() if isinstance(x, nn.Linear) and path not in schemes],
    )
    return config.model_dump(mode="json")


def _notes(in_float: list[_Layer]) -> list[str]:
    notes = []
    if in_float:
        notes.append(
            f"The weights of {quote_names([layer.path for layer in in_float], 3)} are rounded, but stored as floats: "
            "transformers loads no packed embedding, tied head or convolution."
        )
    if unrounded := [layer.path for layer in in_float if layer.quantizer("input_quant") is not None]:
        notes.append(f"The inputs of {quote_names(unrounded, 3)} are not rounded in the exported model.")
    return notes


def _half_precision_note(packed: list[_Layer]) -> list[str]:
    types = {x.module.weight.dtype for x in packed if x.quantizer("input_quant") is not None} - {torch.float32}
    return [
        f"transformers rounds the inputs in {str(dtype).removeprefix('torch.')}, and multiquant in float32. The two "
        "can differ by about as much as the rounding itself, so evaluate the exported model."
        for dtype in types
    ]
