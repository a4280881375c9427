"""Finds the layers that `quantize_layers` covers, whether they are from `mq.nn` or from the framework."""

from typing import Any

from ..backend_api import Description, Layout, Product, QuantizerSite, Window
from ..nn.layer_adapters import backend_layers, sites_in_use, weight_site
from ..nn.module import Module
from ..nn.weighted import Conv1d, Conv2d, ConvTranspose1d, ConvTranspose2d, Embedding, Linear


def describe(module: Any) -> Description | None:
    """Describe a dense, convolution, embedding or attention layer. Return None for any other module."""
    if isinstance(module, Module):
        return _describe_ours(module)
    found = backend_layers().describe(module)
    if found is not None and sites_in_use(module) is None:
        for site in found.sites:
            if getattr(module, site.slot, None) is not None:
                return Description(obstacle=f"has a {site.slot} of its own")
    if found is not None and (borrowed := tuple(site for site in sites_in_use(module) or () if site.is_borrowed)):
        return Description(borrowed)
    return found


def _describe_ours(module: Module) -> Description | None:
    if not isinstance(module, (Linear, Conv1d, Conv2d, ConvTranspose1d, ConvTranspose2d, Embedding)):
        return None
    weight = weight_site(module, "weight", Layout())
    if isinstance(module, Embedding):
        return Description((weight,))
    channels = module.in_features if isinstance(module, Linear) else module.in_channels
    window = None
    if not isinstance(module, Linear):
        is_transposed = isinstance(module, (ConvTranspose1d, ConvTranspose2d))
        window = Window(
            module.kernel_size, module.stride, module.dilation, module.padding, module.groups, is_transposed
        )
    return Description(
        (weight, QuantizerSite("x", "input_quant", (channels,), Layout(), 0)),
        products={"weight_quant": Product(("x",), window, module.bias is not None)},
    )
