"""Quantizers on torch's own layers."""

import copy
import dis
import inspect
import types
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize

from multiquant._base import InvalidValue
from multiquant.backend_api import Description, Layout, Product, QuantizerSite, Tensor, Window, contract
from multiquant.nn import layer_adapters
from multiquant.nn.layer_adapters import input_site, weight_site

from ..module_copy import rebound
from . import pretrained

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_EMBEDDINGS = (nn.Embedding, nn.EmbeddingBag)


class LayerAdapters(contract.LayerAdapters):
    def copy_model(self, model: Any) -> Any:
        # deepcopy refuses a tensor that is part of a graph, as pruning leaves one in each layer.
        results = [item for module in model.modules() for item in vars(module).values() if torch.is_tensor(item)]
        memo = {id(item): item.detach().clone() for item in results if not item.is_leaf}
        try:
            twin = copy.deepcopy(model, memo)
        except (TypeError, RuntimeError) as error:
            raise InvalidValue(
                f"quantize_layers works on a copy, but copy.deepcopy fails on this {type(model).__name__} "
                f"({error!s:.200}). Take that attribute off the model, and put it back afterwards."
            ) from error
        for parameter in model.parameters():
            if id(parameter) in memo:
                _copy_gradient_hooks(parameter, memo)
        return twin

    def describe(self, layer: Any) -> Description | None:
        if isinstance(layer, nn.MultiheadAttention):
            if type(layer).forward is not nn.MultiheadAttention.forward:
                return Description(obstacle="has its own forward")
            return layer_adapters.describe_attention(layer)
        # GPT-2's Conv1D is a dense layer whose weight is (in, out).
        if not (isinstance(layer, (nn.Linear, *_CONVOLUTIONS, *_EMBEDDINGS)) or pretrained.is_a(layer, "Conv1D")):
            return None
        if nn.parameter.is_lazy(layer.weight):
            return Description(is_built=False)
        obstacle = _obstacle(layer)
        if obstacle:
            return Description(obstacle=obstacle)
        sites = _sites(layer)
        return Description(sites, products={"weight_quant": _product(layer, sites[1].name)} if sites[1:] else {})

    def attach(self, layer: Any, quantizers: Mapping[str, Any]) -> None:
        for slot, quantizer in quantizers.items():
            setattr(layer, slot, quantizer)
        if quantizers.get("weight_quant") is not None and _assigns_to_weight(layer):
            warnings.warn(
                f"{type(layer).__name__}.forward assigns to self.weight.data. In a quantized layer that changes only "
                "the rounded copy for one call, so the stored weight is not constrained. Compute with the result, as "
                "in F.linear(x, self.weight * self.mask), or use torch.nn.utils.parametrize.",
                stacklevel=4,
            )
        layer_adapters.reroute(layer, "forward", _attend if isinstance(layer, nn.MultiheadAttention) else _forward)

    def finish(self, model: Any, modules: Mapping[str, Any]) -> None:
        pretrained.warn_when_saved(modules.values())
        # In eval mode, these two classes bypass their layers and pass the float weights to one fused kernel.
        for module in modules.values():
            if isinstance(module, nn.TransformerEncoderLayer):
                module.activation_relu_or_gelu = 0
            elif isinstance(module, nn.TransformerEncoder):
                module.use_nested_tensor = False

    def hold_statistics(self, layer: Any, held: bool) -> None:
        if isinstance(layer, nn.modules.batchnorm._BatchNorm):
            if held:
                layer_adapters.reroute(layer, "forward", _forward_in_eval)
            elif getattr(vars(layer).get("forward"), "func", None) is _forward_in_eval:
                del layer.forward


def _copy_gradient_hooks(parameter: Any, memo: dict[int, Any]) -> None:
    twin = memo[id(parameter)]
    for register, hooks in (
        (torch.Tensor.register_hook, parameter._backward_hooks),
        (torch.Tensor.register_post_accumulate_grad_hook, parameter._post_accumulate_grad_hooks),
    ):
        for hook in (hooks or {}).values():
            register(twin.requires_grad_(), rebound(hook, memo))  # a frozen parameter keeps hooks, but takes none
            twin.requires_grad_(parameter.requires_grad)


def _obstacle(layer: Any) -> str:
    if "forward" in vars(layer) and layer_adapters.sites_in_use(layer) is None:
        return "other code has replaced its forward"
    if type(layer.weight) not in (torch.Tensor, nn.Parameter) or not layer.weight.is_floating_point():
        return "its weight is no plain float tensor"
    if layer.weight.is_meta or layer.weight.numel() == 0:
        return "its weight has no values"
    return "has sparse gradients" if isinstance(layer, _EMBEDDINGS) and layer.sparse else ""


def _assigns_to_weight(layer: Any) -> bool:
    """Whether the layer's forward has `weight.data = ...`, or an assignment such as `weight.data *= ...`."""
    code = getattr(inspect.unwrap(type(layer).forward), "__code__", None)
    steps = dis.get_instructions(code) if code else ()
    listing = " ".join(f"{step.opname}:{step.argval}" for step in steps)
    return "LOAD_ATTR:weight STORE_ATTR:data" in listing or "LOAD_ATTR:weight COPY:1 LOAD_ATTR:data" in listing


def _sites(layer: Any) -> tuple[QuantizerSite, ...]:
    shape, forward = tuple(layer.weight.shape), type(layer).forward
    if isinstance(layer, _EMBEDDINGS):
        return (weight_site(layer, "weight", Layout()),)
    if isinstance(layer, _CONVOLUTIONS):
        layout = layer_adapters.kernel_layout(shape, layer.transposed, layer.groups)
        return weight_site(layer, "weight", layout), input_site(forward, layer.in_channels, Layout((1 - len(shape),)))
    weight = weight_site(layer, "weight", layer_adapters.outputs_first(2) if isinstance(layer, nn.Linear) else Layout())
    return weight, input_site(forward, weight.shape[0], Layout())


def _product(layer: Any, name: str) -> Product:
    window = None
    if isinstance(layer, _CONVOLUTIONS):
        padding = layer.padding if isinstance(layer.padding, str) else tuple((size, size) for size in layer.padding)
        window = Window(layer.kernel_size, layer.stride, layer.dilation, padding, layer.groups, layer.transposed)
    return Product((name,), window, layer.bias is not None)


def _quantized(layer: Any, name: str, x: Tensor) -> Tensor:
    y = layer_adapters.quantized(layer, name, x)
    # A convolution's result takes the memory format of its operands, and a later `view` relies on that.
    return y if x.ndim < 3 or y.stride() == x.stride() else torch.empty_like(x).copy_(y)


def _is_pruned(layer: Any, name: str) -> bool:
    return f"{name}_mask" in layer._buffers and f"{name}_orig" in layer._parameters


def _run(layer: Any, changes: dict[str, Any], args: Any, kwargs: Any) -> Any:
    kind = type(layer)
    if "parametrizations" in layer._modules:  # these are properties of a subclass, which cannot be shadowed
        kind = parametrize.type_before_parametrizations(layer)
        changes = {name: getattr(layer, name) for name in layer.parametrizations} | changes
    args, kwargs = layer_adapters.with_inputs_quantized(layer, _quantized, args, kwargs)
    for site in layer._sites:
        if site.position is None:
            weight = changes[site.name] if site.name in changes else getattr(layer, site.name)
            changes[site.name] = _quantized(layer, site.name, weight)
            if _is_pruned(layer, site.name) and getattr(getattr(layer, site.slot), "_is_refined", False):
                # Offsets that `refine` chose before the pruning would bring weights back.
                changes[site.name] = changes[site.name] * getattr(layer, f"{site.name}_mask")
    if layer_adapters.corrects_bias(layer) and not isinstance(layer, _EMBEDDINGS):  # which may borrow a quantizer
        name = "in_proj_bias" if isinstance(layer, nn.MultiheadAttention) else "bias"
        changes[name] = layer_adapters.corrected(layer, changes[name] if name in changes else getattr(layer, name))
    return layer_adapters.call_stand_in(layer, kind, "forward", changes, args, kwargs)


def _forward(layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    return _run(layer, {}, args, kwargs)


def _attend(layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    # torch's attention never calls out_proj, but reads its weight. So it gets an identity, and out_proj runs after it.
    like = layer.out_proj.weight
    eye = torch.eye(like.shape[1], dtype=like.dtype, device=like.device)
    identity = types.SimpleNamespace(weight=eye, bias=like.new_zeros(like.shape[1]))
    attended, weights = _run(layer, {"out_proj": identity}, args, kwargs)
    return layer.out_proj(attended), weights


def _forward_in_eval(layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    return layer_adapters.call_stand_in(layer, type(layer), "forward", {"training": False}, args, kwargs)
