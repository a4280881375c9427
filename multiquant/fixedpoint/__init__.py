"""Fixed-point tensors, the quantizers that make them, and recorders of the integers on the way."""

from typing import TYPE_CHECKING

from .._base.lazy import lazy_exports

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

_HOMES = {
    "..quant.recording": "recording",
    ".fixed_point": "FixedPoint",
    ".outputs": "Dequantizer OutputQuantizer",
    ".qfloat": "QFloat",
    ".record_model": "record_quantization_variables",
    ".recorders": "FixedPointRecorder QFloatRecorder TensorRecorder",
    ".variables": "NonTrackFixedPointVariable NonTrackVariable",
    ".weights": "AlignedWeightQuantizer WeightQuantizer",
}
__getattr__, __dir__ = lazy_exports(globals(), _HOMES)
