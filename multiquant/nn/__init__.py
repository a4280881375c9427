"""Layers that are native modules of the selected backend."""

from typing import TYPE_CHECKING

from .._base.lazy import lazy_exports

if TYPE_CHECKING:
    from .attention import MultiheadAttention
    from .containers import ModuleList, Sequential
    from .layers import AvgPool2d, Dropout, Flatten, GlobalAvgPool, MaxPool2d, PReLU, ReLU, ReLU6
    from .module import Buffer, Module, Parameter
    from .normalization import BatchNorm, GroupNorm, LayerNorm, RMSNorm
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
    "MultiheadAttention",
    "PReLU",
    "Parameter",
    "Quantizer",
    "RMSNorm",
    "ReLU",
    "ReLU6",
    "Sequential",
]


_HOMES = {
    ".attention": "MultiheadAttention",
    ".containers": "ModuleList Sequential",
    ".layers": "AvgPool2d Dropout Flatten GlobalAvgPool MaxPool2d PReLU ReLU ReLU6",
    ".module": "Buffer Module Parameter",
    ".normalization": "BatchNorm GroupNorm LayerNorm RMSNorm",
    ".quantizer": "Quantizer",
    ".recurrent": "GRU LSTM",
    ".weighted": "Conv1d Conv2d ConvTranspose1d ConvTranspose2d Embedding Linear",
}
__getattr__, __dir__ = lazy_exports(globals(), _HOMES)
