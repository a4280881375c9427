"""Fixed-point tensors, the quantizers that make them, and recorders of the integers on the way."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ..quant.recording import recording
    from .fixed_point import FixedPoint
    from .outputs import Dequantizer, OutputQuantizer
    from .qfloat import QFloat
    from .record_model import record_quantization_variables
    from .recorders import FixedPointRecorder, QFloatRecorder, TensorRecorder
    from .variables import NonTrackFixedPointVariable, NonTrackVariable
    from .weights import AlignedWeightQuantizer, WeightQuantizer

__all__ = [
    "AlignedWeightQuantizer",
    "Dequantizer",
    "FixedPoint",
    "FixedPointRecorder",
    "NonTrackFixedPointVariable",
    "NonTrackVariable",
    "OutputQuantizer",
    "QFloat",
    "QFloatRecorder",
    "TensorRecorder",
    "WeightQuantizer",
    "record_quantization_variables",
    "recording",
]

# Names load at first use, because some of these modules select the backend and import its framework.
_HOMES = {
    "AlignedWeightQuantizer": ".weights",
    "Dequantizer": ".outputs",
    "FixedPoint": ".fixed_point",
    "FixedPointRecorder": ".recorders",
    "NonTrackFixedPointVariable": ".variables",
    "NonTrackVariable": ".variables",
    "OutputQuantizer": ".outputs",
    "QFloat": ".qfloat",
    "QFloatRecorder": ".recorders",
    "TensorRecorder": ".recorders",
    "WeightQuantizer": ".weights",
    "record_quantization_variables": ".record_model",
    "recording": "..quant.recording",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(_HOMES[name], __name__), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
