"""Quantizers as pure functions, with straight-through gradients, on any framework's tensors."""

from .affine import fake_quant
from .low_bit import binary, dorefa_activation, dorefa_weight, ternary
from .min_max import fake_quant_min_max
from .stochastic import stochastic_round

__all__ = [
    "binary",
    "dorefa_activation",
    "dorefa_weight",
    "fake_quant",
    "fake_quant_min_max",
    "stochastic_round",
    "ternary",
]
