"""Quantizers on Keras's own layers."""

import functools
import math
import warnings
from collections.abc import Mapping
from typing import Any

from keras.src.backend.common import AutocastScope, get_autocast_scope

from multiquant._base import InvalidValue
from multiquant.backend_api import Description, Layout, Product, QuantizerSite, Tensor, Window, contract
from multiquant.nn import layer_adapters
from multiquant.nn.layer_adapters import input_site, weight_site

from . import layer_names, tools
from .framework import keras, tf
from .host import Host, is_buffer
from .layers_copy import copy_model

_NATIVE = keras.layers
_PLAIN = (_NATIVE.Conv1D, _NATIVE.Conv2D, _NATIVE.Conv3D)
_TRANSPOSED = (_NATIVE.Conv1DTranspose, _NATIVE.Conv2DTranspose, _NATIVE.Conv3DTranspose)
_DEPTHWISE = (_NATIVE.DepthwiseConv1D, _NATIVE.DepthwiseConv2D)
_SEPARABLE = (_NATIVE.SeparableConv1D, _NATIVE.SeparableConv2D)
# The attention layers are made of EinsumDense layers.
_COVERED = (_NATIVE.Dense, _NATIVE.EinsumDense, _NATIVE.Embedding, *_PLAIN, *_TRANSPOSED, *_DEPTHWISE, *_SEPARABLE)
_ATTENTION = (_NATIVE.MultiHeadAttention, _NATIVE.GroupQueryAttention)
_BY_MULTIPLIER = Layout((-2, -1), 2)


class LayerAdapters(contract.LayerAdapters):
    match_names = staticmethod(layer_names.match_names)

    def copy_model(self, model: Any) -> Any:
        return copy_model(model, {})

    def describe(self, layer: Any) -> Description | None:
        if isinstance(layer, (*_COVERED, *_ATTENTION)) and not layer.built:
            return Description(is_built=False)
        if not isinstance(layer, _COVERED):
            return None
        if layer.quantization_mode is not None:
            return Description(obstacle=f"Keras has quantized it to {layer.quantization_mode}")
        if "call" in vars(layer) and layer_adapters.sites_in_use(layer) is None:
            return Description(obstacle="other code has replaced its call")
        sites = _sites(layer)
        return Description(sites, products={} if isinstance(layer, _NATIVE.Embedding) else _products(layer, sites))

    def attach(self, layer: Any, quantizers: Mapping[str, Any]) -> None:
        was_locked, layer._tracker.locked = layer._tracker.locked, False
        for slot, quantizer in quantizers.items():
            layer._tracker.untrack(getattr(layer, slot, None))
            layer._delete_tracking(slot)
            setattr(layer, slot, quantizer)
        layer._tracker.locked = was_locked
        for variable in (*layer._trainable_variables, *layer._non_trainable_variables):
            variable._is_buffer = False
        layer_adapters.reroute(layer, "call", _call)
        layer_adapters.reroute(layer, "quantize", _quantize_natively)
        layer_adapters.reroute(layer, "save_own_variables", _save_own_variables)

    def finish(self, model: Any, modules: Mapping[str, Any]) -> None:
        for variable in model.variables:  # or a frozen weight would pass for a buffer
            variable._is_buffer = is_buffer(variable)
        for module in modules.values():
            if not isinstance(module, Host):
                vars(module)["__deepcopy__"] = functools.partial(copy_model, module)
        tools.wrap_configs()

    def is_training(self, layer: Any) -> bool:
        return bool(getattr(layer._get_call_context(), "training", None))

    def hold_statistics(self, layer: Any, held: bool) -> None:
        if isinstance(layer, _NATIVE.BatchNormalization):
            layer._trainable = not held


def _weight(layer: Any, name: str, layout: Layout, slot: str = "weight_quant") -> QuantizerSite:
    """Some layers keep the variable behind a property, which adds LoRA's product to it."""
    return weight_site(layer, f"_{name}" if f"_{name}" in vars(layer) else name, layout, slot)


def _sites(layer: Any) -> tuple[QuantizerSite, ...]:
    call = type(layer).call
    if isinstance(layer, _NATIVE.Embedding):
        return (_weight(layer, "embeddings", Layout()),)
    if isinstance(layer, _NATIVE.EinsumDense):
        return _einsum_sites(layer)
    if isinstance(layer, _NATIVE.Dense):
        return _weight(layer, "kernel", Layout()), input_site(call, layer.kernel.shape[0], Layout())
    layout = Layout((1,)) if layer.data_format == "channels_first" else Layout()
    if isinstance(layer, _SEPARABLE):
        return (
            _weight(layer, "pointwise_kernel", Layout()),
            _weight(layer, "depthwise_kernel", _BY_MULTIPLIER, "depthwise_quant"),
            input_site(call, layer.depthwise_kernel.shape[-2], layout),
        )
    shape = layer.kernel.shape
    if isinstance(layer, _DEPTHWISE):
        return _weight(layer, "kernel", _BY_MULTIPLIER), input_site(call, shape[-2], layout)
    if isinstance(layer, _TRANSPOSED):
        return _weight(layer, "kernel", Layout((-1, -2))), input_site(call, shape[-1], layout)
    return _weight(layer, "kernel", Layout()), input_site(call, shape[-2] * layer.groups, layout)


def _einsum_sites(layer: Any) -> tuple[QuantizerSite, ...]:
    """Treat an EinsumDense as a dense layer: the kernel's summed axes are its inputs, and the others its outputs."""
    operands, result = layer.equation.replace(" ", "").split("->")
    given, kernel = operands.split(",")
    summed = [axis for axis, letter in enumerate(kernel) if letter not in result]
    kept = [axis for axis, letter in enumerate(kernel) if letter in result]
    weight = _weight(layer, "kernel", Layout((*summed, *kept), len(kept)) if kept else Layout())
    features = [axis for axis in summed or kept if kernel[axis] in given]
    leading = given.partition("...")[0]
    letters = [kernel[axis] for axis in features]
    tail = tuple(given.index(letter) - (0 if letter in leading else len(given)) for letter in letters)
    channels = math.prod(layer.kernel.shape[axis] for axis in features)
    return weight, input_site(type(layer).call, channels, Layout(tail, len(tail)))


def _products(layer: Any, sites: tuple[QuantizerSite, ...]) -> dict[str, Product]:
    given, outputs = sites[-1], sites[0].shape[-1]
    inputs, has_bias = (given.name,), layer.bias is not None and math.prod(layer.bias.shape) == outputs
    if isinstance(layer, _NATIVE.EinsumDense):
        operands, result = layer.equation.replace(" ", "").split("->")
        letters, kernel = operands.split(",")
        kept = [letter for letter in kernel if letter in result]
        if not kept or set(kernel).intersection(letters) != set(kernel).difference(kept):
            return {}  # it is no dense layer
        has_bias = has_bias and kept == [letter for letter in result if letter in kept]
    if isinstance(layer, (_NATIVE.Dense, _NATIVE.EinsumDense)):
        return {"weight_quant": Product(inputs, None, has_bias)}
    size, dilation = layer.kernel_size, layer.dilation_rate
    padding = (((size[0] - 1) * dilation[0], 0),) if layer.padding == "causal" else layer.padding
    groups = given.shape[0] if isinstance(layer, (*_DEPTHWISE, *_SEPARABLE)) else getattr(layer, "groups", 1)
    window = Window(size, layer.strides, dilation, padding, groups, isinstance(layer, _TRANSPOSED))
    if isinstance(layer, _SEPARABLE):
        pointwise = Product(inputs, None, has_bias, after="depthwise_quant")
        return {"depthwise_quant": Product(inputs, window), "weight_quant": pointwise}
    return {"weight_quant": Product(inputs, window, has_bias)}


def _quantize_natively(layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    if layer._sites:  # Keras would stop running `call`, and so these quantizers
        raise InvalidValue(
            f"Keras cannot quantize {layer.name!r}, because that would bypass the quantizers that quantize_layers "
            "gave it. Call Keras's quantize on the float model, or use mq.quantize and mq.export for a smaller file."
        )
    return type(layer).quantize(layer, *args, **kwargs)


def _save_own_variables(layer: Any, /, store: Any) -> None:
    if getattr(layer, "lora_enabled", False) and any(site.position is None for site in layer._sites):
        warnings.warn(
            "Keras saves a LoRA layer with its adapter merged into the weight. The quantized layer rounds only the "
            "weight, so after loading it will round the adapter too, and compute something else. Use mq.save.",
            stacklevel=2,
        )
    type(layer).save_own_variables(layer, store)


def _quantized_input(layer: Any, name: str, x: Tensor) -> Tensor:
    return layer_adapters.quantized(layer, name, tf.identity(x))  # drops the Keras mask, which the layer handles


def _quantized_weight(layer: Any, name: str) -> Tensor:
    """Under mixed precision, the float32 weight is quantized first and cast afterwards."""
    variable = getattr(layer, name)
    with AutocastScope(None):
        rounded = layer_adapters.quantized(layer, name, tf.convert_to_tensor(variable))
    return variable._maybe_autocast(rounded) if isinstance(variable, keras.Variable) else _autocast(rounded)


def _autocast(x: Tensor) -> Tensor:
    return x if (scope := get_autocast_scope()) is None else scope.maybe_cast(x)


@tf.autograph.experimental.do_not_convert
def _call(layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = layer_adapters.with_inputs_quantized(layer, _quantized_input, args, kwargs)
    changes = {site.name: _quantized_weight(layer, site.name) for site in layer._sites if site.position is None}
    if layer_adapters.corrects_bias(layer):
        changes["bias"] = layer_adapters.corrected(layer, tf.convert_to_tensor(layer.bias))
    return layer_adapters.call_stand_in(layer, type(layer), "call", changes, args, kwargs)
