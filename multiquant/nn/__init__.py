"""Layers that are native modules of the selected backend."""

from typing import TYPE_CHECKING

from .._base.lazy import lazy_exports

if TYPE_CHECKING:
    from .containers import ModuleList, Sequential
    from .layers import AvgPool2d, Dropout, Flatten, GlobalAvgPool, MaxPool2d, PReLU, ReLU, ReLU6
    from .module import Buffer, Module, Parameter
    from .normalization import BatchNorm, GroupNorm, LayerNorm
    from .quantizer import Quantizer
    from .recurrent import GRU, LSTM
    from .weighted import Conv1d, Conv2d, ConvTranspose1d, ConvTranspose2d, Embedding, Linear

__all__ = [
    "GRU",
    "LSTM",
    "AvgPool2d",
    "BatchNorm",
    "Buffer",
    "Conv1d",
    "Conv2d",
    "ConvTranspose1d",
    "ConvTranspose2d",
    "Dropout",
    "Embedding",
    "Flatten",
    "GlobalAvgPool",
    "GroupNorm",
    "LayerNorm",
    "Linear",
    "MaxPool2d",
    "Module",
    "ModuleList",
    "PReLU",
    "Parameter",
    "Quantizer",
    "ReLU",
    "ReLU6",
    "Sequential",
]


_HOMES = {
    ".containers": "ModuleList Sequential",
    ".layers": "AvgPool2d Dropout Flatten GlobalAvgPool MaxPool2d PReLU ReLU ReLU6",
    ".module": "Buffer Module Parameter",
    ".normalization": "BatchNorm GroupNorm LayerNorm",
    ".quantizer": "Quantizer",
    ".recurrent": "GRU LSTM",
    ".weighted": "Conv1d Conv2d ConvTranspose1d ConvTranspose2d Embedding Linear",
}
__getattr__, __dir__ = lazy_exports(globals(), _HOMES)
