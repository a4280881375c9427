"""Layers that are native modules of the selected backend."""

import importlib
from typing import TYPE_CHECKING, Any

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


def __getattr__(name: str) -> Any:
    # The classes derive from the backend's module class, so the first use of one fixes the choice of backend.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    for home in ("module", "containers", "layers", "normalization", "quantizer", "recurrent", "weighted"):
        members = vars(importlib.import_module(f".{home}", __name__))
        globals().update({key: members[key] for key in __all__ if key in members})
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
