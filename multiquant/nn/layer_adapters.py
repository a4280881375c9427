"""Helpers for the backends' layer adapters, which insert quantizers into a framework's own layers.

An adapter, in `backends/NAME/layers.py`, lists a layer's quantizer sites (its weights and inputs), and makes the
layer pass each of those tensors through `quantized`. `layerwise/quantize_layers.py` decides which quantizer each
site gets.
"""

import functools
import inspect
import math
import operator
import types
from typing import Any

from ..backend_api import Description as Description
from ..backend_api import (
    Exact,
    Function,
    LayerAdapters,
    Layout,
    Product,
    QuantizerSite,
    Shape,
    Tensor,
    backend_of,
    selection,
    static,
)
from ..ir.layout import NativeLayout
from ..ops.shapes import count
from . import rounded_weights

_EXACT: Exact = selection.part("exact")


def backend_layers() -> LayerAdapters:
    return selection.part("layers")


def weight_site(layer: Any, name: str, layout: Layout, slot: str = "weight_quant") -> QuantizerSite:
    native = layout.view or tuple(getattr(layer, name).shape)
    moved = [native[axis] for axis in _orders(layout.tail, len(native))[0]]
    return QuantizerSite(name, slot, (*moved[: -layout.merged], math.prod(moved[-layout.merged :])), layout)


def native_layout(site: QuantizerSite, shape: Shape) -> NativeLayout:
    """How a weight of this native shape becomes what its quantizer sees."""
    view = site.layout.view or shape
    return NativeLayout(shape).transposed(view, _orders(site.layout.tail, len(view))[0])


def input_site(method: Function, channels: int, layout: Layout) -> QuantizerSite:
    """The site of the first argument of `method`, which is the layer's forward function."""
    return QuantizerSite(list(inspect.signature(method).parameters)[:2][-1], "input_quant", (channels,), layout, 0)


def describe_attention(layer: Any) -> Description:
    """torch's and MindSpore's MultiheadAttention. Its `out_proj` is a separate layer."""
    slots, inputs = {"in_proj_weight": "weight_quant"}, ("query", "key", "value")
    products = {"weight_quant": Product(inputs, has_bias=layer.in_proj_bias is not None)}
    if layer.in_proj_weight is None:
        slots = {"q_proj_weight": "weight_quant", "k_proj_weight": "key_weight_quant"}
        slots["v_proj_weight"] = "value_weight_quant"
        products = {slot: Product((name,)) for slot, name in zip(slots.values(), inputs, strict=True)}
    sites = (
        *(weight_site(layer, name, outputs_first(2), slot) for name, slot in slots.items()),
        QuantizerSite("query", "input_quant", (layer.embed_dim,), Layout(), 0),
        QuantizerSite("key", "key_quant", (layer.kdim,), Layout(), 1),
        QuantizerSite("value", "value_quant", (layer.vdim,), Layout(), 2),
    )
    return Description(sites, products=products)


def outputs_first(ndim: int) -> Layout:
    """The layout of a weight of shape (out, in, *window)."""
    return Layout((*range(2, ndim), 1, 0))


def kernel_layout(shape: tuple[int, ...], transposed: bool, groups: int) -> Layout:
    """The layout of a convolution's weight: (out, in, *window), or (in, out / groups, *window) if it is transposed."""
    if not transposed:
        return outputs_first(len(shape))
    return Layout((*range(3, len(shape) + 1), 1, 0, 2), 2, (groups, shape[0] // groups, *shape[1:]))


def sites_in_use(layer: Any) -> tuple[QuantizerSite, ...] | None:
    """The sites that have a quantizer, or None if `quantize_layers` has not processed this layer."""
    return vars(layer).get("_sites")


def quantized(layer: Any, name: str, x: Tensor) -> Tensor:
    """Pass the layer's weight or input of this name through its quantizer, if it has one."""
    for site in layer._sites:
        if site.name == name:
            if site.position is None and _EXACT.place(x) is not None:
                return _eager_weight(layer, site, x)
            return _through(getattr(layer, site.slot), site.layout, x)
    return x


@static
def _eager_weight(layer: Any, site: QuantizerSite, x: Tensor) -> Tensor:
    quantizer = getattr(layer, site.slot)
    return rounded_weights.kept_or_made(layer, quantizer, x, functools.partial(_through, quantizer, site.layout))


def corrects_bias(layer: Any) -> bool:
    return getattr(getattr(layer, "weight_quant", None), "_corrects_bias", False)


def corrected(layer: Any, bias: Tensor) -> Tensor:
    """The layer's bias, or None, plus any offset that `refine` chose for it."""
    return layer.weight_quant._corrected(bias) if corrects_bias(layer) else bias


def _through(quantizer: Any, layout: Layout, x: Tensor) -> Tensor:
    if len(layout.tail) == 0:
        return quantizer(x)
    b = backend_of(x)
    x = b.asarray(x)
    seen = b.reshape(x, layout.view) if len(layout.view) > 0 else x
    there, back = _orders(layout.tail, seen.ndim)
    moved = b.transpose(seen, there)
    if layout.merged == 1:
        return b.transpose(quantizer(moved), back)
    shape = b.shape(moved)
    y = quantizer(b.reshape(moved, shape[: -layout.merged] + (count(shape[-layout.merged :]),)))
    return b.reshape(b.transpose(b.reshape(y, shape), back), b.shape(x))


@static
def _orders(tail: tuple[int, ...], ndim: int) -> tuple[Shape, Shape]:
    """The permutation that moves `tail` to the end, and its inverse."""
    last = [axis % ndim for axis in tail]
    order = [axis for axis in range(ndim) if axis not in last] + last
    return tuple(order), tuple([order.index(axis) for axis in range(ndim)])


# The rest serves the frameworks that run a layer's own Python at each call.


def with_inputs_quantized(layer: Any, quantize: Function, args: Shape, kwargs: dict[str, Any]) -> Any:
    """The arguments of a call, with `quantize(layer, name, x)` in place of each input that has a site."""
    positional, named = list(args), dict(kwargs)
    for site in layer._sites:
        if site.position is not None and site.position < len(args):
            positional[site.position] = quantize(layer, site.name, args[site.position])
        elif site.position is not None and site.name in kwargs:
            named[site.name] = quantize(layer, site.name, kwargs[site.name])
    return positional, named


def reroute(layer: Any, method: str, function: Function) -> None:
    """Make `layer.method(...)` call `function(layer, ...)`. Its class and the method's signature stay."""
    replacement: Any = functools.partial(function, layer)
    replacement.__wrapped__ = types.MethodType(getattr(type(layer), method), layer)
    vars(layer)[method] = replacement


def call_stand_in(layer: Any, kind: type, method: str, changes: dict[str, Any], args: Any, kwargs: Any) -> Any:
    """Run a method on a shallow copy of the layer with some attributes changed, so that other threads see no change."""
    twin: Any = object.__new__(kind)
    before = {**vars(layer), **changes}
    vars(twin).update(before)
    result = getattr(kind, method)(twin, *args, **kwargs)
    if len(vars(twin)) == len(before) and all(map(operator.is_, vars(twin).values(), before.values())):
        return result
    for name, value in vars(twin).items():
        if name not in changes and (name not in before or before[name] is not value):
            vars(layer)[name] = value
    return result
