"""Recipes for the ops that have no integer step. `conformance/graphs.py` has those of all other ops."""

from multiquant import ops, quant
from multiquant.conformance import graphs

_FUNCTIONS = {
    "resize_cubic": lambda x: ops.resize(x[..., None], (5, 4), mode="bicubic"),
    "fake_quant": lambda x: quant.fake_quant(x, 0.11, 1, -8, 7),
    "fake_quant_min_max": lambda x: quant.fake_quant_min_max(x, -1.1, 1.3, bits=4),
    "binary": quant.binary,
    "ternary": quant.ternary,
    "dorefa_weight": lambda x: quant.dorefa_weight(x, 3),
    "dorefa_activation": lambda x: quant.dorefa_activation(x, 3),
    "stochastic_round": lambda x: quant.stochastic_round(x, seed=5),
    "stop_gradient": lambda x: ops.stop_gradient(x) + ops.elementwise.clip_gradient(x),
}
RECIPES = {
    name: lambda g, function=function: (graphs.Lambda(function), [(2, 3)]) for name, function in _FUNCTIONS.items()
}
