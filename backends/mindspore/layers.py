"""Quantizers on MindSpore's own layers.

`mindspore.jit` cannot give a layer another weight for one call. But each layer keeps the operator
that it applies in an attribute, and a method that quantizes the operands first can take that place.
"""

import copy
import types
from collections.abc import Mapping
from typing import Any

from multiquant._base import InvalidValue
from multiquant.backend_api import Description, Function, Layout, Product, QuantizerSite, Tensor, Window, contract
from multiquant.nn import layer_adapters
from multiquant.nn.layer_adapters import corrected, quantized, weight_site

from ..module_copy import rebound
from .framework import mint, nn, ops
from .precision import FLAGS
from .runtime import Host, is_buffer

# For each kind of layer, the attribute that holds its operator.
_OPERATORS = {
    nn.Dense: "matmul",
    nn.Linear: "dense",
    nn.Conv1d: "conv2d",
    nn.Conv2d: "conv2d",
    nn.Conv3d: "conv3d",
    nn.Conv1dTranspose: "conv2d_transpose",
    nn.Conv2dTranspose: "conv2d_transpose",
    nn.Conv3dTranspose: "conv3d_transpose",
    mint.nn.Conv1d: "conv1d",
    mint.nn.Conv2d: "conv2d",
    mint.nn.Conv3d: "conv3d",
    nn.Embedding: "gather",
}
_KINDS = (*_OPERATORS, mint.nn.Embedding, nn.MultiheadAttention)
_UNREACHED = (nn.EmbeddingLookup, mint.nn.ConvTranspose2d)
_TRANSPOSED = (nn.Conv1dTranspose, nn.Conv2dTranspose, nn.Conv3dTranspose)
_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.SyncBatchNorm)


class LayerAdapters(contract.LayerAdapters):
    def copy_model(self, model: Any) -> Any:
        for parameter in model.get_parameters():
            if parameter.has_init:  # or the two would draw their values separately
                parameter.init_data()
        memo: dict[int, Any] = {}
        try:
            twin = _copy(model, memo)
        except TypeError as error:
            raise InvalidValue(
                f"quantize_layers works on a copy, but copy.deepcopy fails on this {type(model).__name__} "
                f"({error!s:.200}). Call recompute(), or set such an attribute, on the quantized model instead."
            ) from error
        for old, new in zip(model.get_parameters(), twin.get_parameters(), strict=True):
            for hook in old.hooks():
                new.requires_grad = True  # a frozen parameter keeps hooks, but takes none
                new.register_hook(rebound(hook, memo))
                new.requires_grad = old.requires_grad
        return twin

    def describe(self, layer: Any) -> Description | None:
        if isinstance(layer, _UNREACHED):
            return Description(obstacle="its operator cannot be reached")
        kind = next((kind for kind in _KINDS if isinstance(layer, kind)), None)
        if kind is None:
            return None
        if type(layer).construct is not kind.construct:
            return Description(obstacle="has its own construct")
        if kind is nn.Conv3d and layer.group > 1:
            return Description(obstacle="MindSpore runs it group by group")
        if kind is nn.MultiheadAttention:
            return layer_adapters.describe_attention(layer)
        sites = _sites(layer)
        return Description(sites, products={"weight_quant": _product_of(layer)} if len(sites) > 1 else {})

    def attach(self, layer: Any, quantizers: Mapping[str, Any]) -> None:
        for slot, quantizer in quantizers.items():
            layer._cells.pop(slot, None)
            if quantizer is not None:
                setattr(layer, slot, quantizer)
                # It has missed any earlier `to_float`, and so would not shield its ranges from that.
                quantizer.add_flags_recursive(**{name: True for name in FLAGS if layer.get_flags().get(name)})
        for parameter in layer.get_parameters(expand=False):
            parameter._is_buffer = False
        if layer_adapters.sites_in_use(layer) is None:
            _reroute(layer)

    def finish(self, model: Any, modules: Mapping[str, Any]) -> None:
        for parameter in model.get_parameters():  # or a frozen weight would pass for a buffer
            parameter._is_buffer = is_buffer(parameter)
        # Optimizers and compiled graphs tell parameters apart by name.
        for path, module in modules.items():
            for site in layer_adapters.sites_in_use(module) or ():
                for name, parameter in () if site.is_borrowed else getattr(module, site.slot).parameters_and_names():
                    parameter.name = ".".join(filter(None, (path, site.slot, name)))
        if not isinstance(model, Host):
            vars(model)["__deepcopy__"] = types.MethodType(_copy, model)

    def hold_statistics(self, layer: Any, held: bool) -> None:
        if isinstance(layer, _NORMS):
            layer.use_batch_statistics = False if held else None


def _copy(model: Any, memo: dict[int, Any]) -> Any:
    """`copy.deepcopy`, but keeping the parameters' names and buffer flags, which it loses."""
    if isinstance(model, Host):
        twin = copy.deepcopy(model, memo)
    else:
        kind: Any = type(model)
        twin = memo[id(model)] = kind.__new__(kind)
        twin.__setstate__(copy.deepcopy(model.__getstate__(), memo))
    for old, new in zip(model.get_parameters(), twin.get_parameters(), strict=True):
        new.name, new._is_buffer = old.name, is_buffer(old)
    return twin


def _sites(layer: Any) -> tuple[QuantizerSite, ...]:
    if isinstance(layer, (nn.Embedding, mint.nn.Embedding)):
        return (weight_site(layer, "embedding_table" if isinstance(layer, nn.Embedding) else "weight", Layout()),)
    shape = tuple(layer.weight.shape)
    layout = layer_adapters.kernel_layout(shape, isinstance(layer, _TRANSPOSED), getattr(layer, "group", 1))
    channels, given = (shape[1], Layout()) if len(shape) == 2 else (layer.in_channels, Layout((1 - len(shape),)))
    return weight_site(layer, "weight", layout), QuantizerSite("x", "input_quant", (channels,), given, 0)


def _product_of(layer: Any) -> Product:
    size, has_bias = tuple(layer.weight.shape[2:]), getattr(layer, "bias", None) is not None
    if not size:
        return Product(("x",), None, has_bias)

    def per_axis(value: Any, count: int = len(size)) -> tuple[int, ...]:
        return (value,) * count if isinstance(value, int) else tuple(value)[-count:]

    padding = getattr(layer, "pad_mode", layer.padding)
    if padding == "pad":  # nn's layers have two numbers for each axis, and mint's have one
        ends = per_axis(layer.padding, 2 * len(size))
        padding = tuple(zip(ends[::2], ends[1::2], strict=True))
    elif not isinstance(padding, str):
        padding = tuple((end, end) for end in per_axis(padding))
    groups, is_transposed = getattr(layer, "group", getattr(layer, "groups", 1)), isinstance(layer, _TRANSPOSED)
    window = Window(size, per_axis(layer.stride), per_axis(layer.dilation), padding, groups, is_transposed)
    return Product(("x",), window, has_bias)


def _reroute(layer: Any) -> None:
    own = vars(layer)
    if isinstance(layer, (nn.MultiheadAttention, mint.nn.Embedding)):
        own["construct"] = types.MethodType(_attend if isinstance(layer, nn.MultiheadAttention) else _embed, layer)
        return
    name = next(name for kind, name in _OPERATORS.items() if isinstance(layer, kind))
    method: Function = _product
    if isinstance(layer, nn.Embedding):
        name, method = ("array_mul", _one_hot_product) if layer.use_one_hot else (name, _look_up)
    own["_operator"], own[name] = own[name], types.MethodType(method, layer)


# What follows are methods of the layers. The compiler needs their first argument to be spelled `self`.


def _product(self: Any, x: Tensor, weight: Tensor, *rest: Any) -> Tensor:
    y = self._operator(quantized(self, "x", x), quantized(self, "weight", weight), *rest)
    offset = corrected(self, None)
    return y if offset is None else y + offset.astype(y.dtype).reshape((-1,) + (1,) * (weight.ndim - 2))


def _look_up(self: Any, table: Tensor, indices: Tensor, axis: int) -> Tensor:
    return self._operator(quantized(self, "embedding_table", table), indices, axis)


def _one_hot_product(self: Any, one_hot: Tensor, table: Tensor) -> Tensor:
    return self._operator(one_hot, quantized(self, "embedding_table", table))


def _embed(self: Any, input: Tensor) -> Tensor:
    table = quantized(self, "weight", self.weight)
    return ops.embedding(input, table, self.padding_idx, self.max_norm, self.norm_type, self.scale_grad_by_freq)


def _attend(
    self: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_padding_mask: Tensor = None,
    need_weights: bool = True,
    attn_mask: Tensor = None,
    average_attn_weights: bool = True,
) -> tuple[Tensor, ...]:
    inputs = (quantized(self, "query", query), quantized(self, "key", key), quantized(self, "value", value))
    swaps = self.batch_first and query.ndim == 3
    if swaps:
        inputs = (inputs[0].swapaxes(0, 1), inputs[1].swapaxes(0, 1), inputs[2].swapaxes(0, 1))
    packed = self._qkv_same_embed_dim
    # MindSpore's attention never calls out_proj. So it gets an identity matrix, and out_proj runs after it.
    attended, weights = ops.function.nn_func.multi_head_attention_forward(
        inputs[0],
        inputs[1],
        inputs[2],
        self.embed_dim,
        self.num_heads,
        quantized(self, "in_proj_weight", self.in_proj_weight) if packed else None,
        corrected(self, self.in_proj_bias),
        self.bias_k,
        self.bias_v,
        self.add_zero_attn,
        self.dropout,
        ops.eye(self.embed_dim, dtype=self.out_proj.weight.dtype),
        None,
        training=self.training,
        key_padding_mask=key_padding_mask,
        attn_mask=attn_mask,
        use_separate_proj_weight=not packed,
        q_proj_weight=None if packed else quantized(self, "q_proj_weight", self.q_proj_weight),
        k_proj_weight=None if packed else quantized(self, "k_proj_weight", self.k_proj_weight),
        v_proj_weight=None if packed else quantized(self, "v_proj_weight", self.v_proj_weight),
        average_attn_weights=average_attn_weights,
        dtype=self.dtype,
    )
    y = self.out_proj(attended.swapaxes(0, 1) if swaps else attended)
    return (y, weights) if need_weights else (y,)
