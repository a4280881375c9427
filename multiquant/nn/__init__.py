"""Layers that are native modules of the selected backend."""

from typing import TYPE_CHECKING

from .._base.lazy import lazy_exports

if TYPE_CHECKING:
    from .containers import ModuleList, Sequential
    from .layers import AvgPool2d, Dropout, Flatten, GlobalAvgPool, MaxPool2d, ReLU, ReLU6
    from .module import Buffer, Module, Parameter
    from .normalization import BatchNorm, LayerNorm
    from .quantizer import Quantizer
    from .recurrent import LSTM
    from .weighted import Conv1d, Conv2d, Embedding, Linear

__all__ = [
    "LSTM",
    "AvgPool2d",
    "BatchNorm",
    "Buffer",
    "Conv1d",
    "Conv2d",
    "Dropout",
    "Embedding",
    "Flatten",
    "GlobalAvgPool",
    "LayerNorm",
    "Linear",
    "MaxPool2d",
    "Module",
    "ModuleList",
    "Parameter",
    "Quantizer",
    "ReLU",
    "ReLU6",
    "Sequential",
]


_HOMES = {
    ".containers": "ModuleList Sequential",
    ".layers": "AvgPool2d Dropout Flatten GlobalAvgPool MaxPool2d ReLU ReLU6",
    ".module": "Buffer Module Parameter",
    ".normalization": "BatchNorm LayerNorm",
    ".quantizer": "Quantizer",
    ".recurrent": "LSTM",
    ".weighted": "Conv1d Conv2d Embedding Linear",
}
__getattr__, __dir__ = lazy_exports(globals(), _HOMES)
