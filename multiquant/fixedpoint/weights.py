"""Modules that turn float weights into fixed-point tensors."""

from typing import Any

from .. import ops
from .._base import InvalidValue, checks
from ..backend_api import Shape, Tensor
from ..nn.module import Module
from ..ops.arguments import check_broadcast, one_axis, show
from . import exact, layout
from .fixed_point import FixedPoint, quantized
from .qfloat import QFloat, divided
from .qtensor import QTensor
from .recorders import FixedPointRecorder, QFloatRecorder, TensorRecorder

_LEAST_SCALE = 1e-6


class WidthQuantizer(Module):
    """The base of the quantizers that have a bit width. `name` is the prefix of their recorders' names."""

    def __init__(self, bitwidth: int, signed: bool, name: str) -> None:
        super().__init__()
        self.signed = bool(signed)
        self.bitwidth = checks.whole(bitwidth, "bitwidth", minimum=1 + self.signed, maximum=32)
        self.value_bits = self.bitwidth - self.signed
        self._prefix = f"{name}/" if name else ""

    def _floats(self, weights: Any) -> Tensor:
        if isinstance(weights, QTensor):
            raise InvalidValue(
                f"{type(self).__name__} takes float weights, but got a {type(weights).__name__}. "
                "To narrow one, use an OutputQuantizer."
            )
        return self._native(exact.as_float32(weights, "The weights"))


class WeightQuantizer(WidthQuantizer):
    """Quantizes weights by their greatest magnitude r, and records the result in `qweights`.

    Formula: a `QFloat` with no fractional bits and the scales max(r / (2^value_bits - 1), 1e-6).
    Gradient: straight through the rounding; the scales pass theirs on to the greatest weights.

    Args:
        signed: Whether one of the bits is the sign. Without it, negative weights still stay negative.
        axis: The axis that has an r for each index, or None for one r. It is the last one, or for a
            depthwise kernel (..., channels, 1) the one before. A vector has one r.
        fp_quantizer: Give a `FixedPoint` with the most fractional bits that span r instead.
    """

    def __init__(
        self,
        bitwidth: int = 4,
        signed: bool = True,
        axis: int | None = -1,
        fp_quantizer: bool = False,
        *,
        name: str = "",
    ) -> None:
        super().__init__(bitwidth, signed, name)
        self.axis = None if axis is None else checks.whole(axis, "axis", minimum=-64)
        self.fp_quantizer = bool(fp_quantizer)
        self.qweights = (FixedPointRecorder if fp_quantizer else QFloatRecorder)(self._prefix + "qweights")

    def forward(self, inputs: Tensor) -> FixedPoint | QFloat:
        weights = self._floats(inputs)
        ranges = _ranges(weights, _channel_axis(self.axis, layout.shape_of(weights)))
        if self.fp_quantizer:
            return self.qweights(quantized(weights, self.value_bits, FixedPoint.max_frac_bits(self.value_bits, ranges)))
        scales = ops.clip(QFloat.optimal_scales(ranges, self.value_bits), _LEAST_SCALE)
        return self.qweights(QFloat.quantize(weights, self.value_bits, scales))


class AlignedWeightQuantizer(WidthQuantizer):
    """Quantizes weights, such as a bias, so that they can be added to a `QFloat`.

    They are rounded to `bitwidth` bits at the other's scales, and shifted left to its widths.
    `qweights` records the result, and `shift` the distance. Above 4 bits each index of the last
    axis has a shift of its own. The gradient goes straight through the rounding.
    """

    def __init__(self, bitwidth: int = 8, signed: bool = True, *, name: str = "") -> None:
        super().__init__(bitwidth, signed, name)
        self.qweights = QFloatRecorder(self._prefix + "qweights")
        self.shift = TensorRecorder(self._prefix + "shift")

    def __call__(self, inputs: Tensor, other: QFloat, **kwargs: Any) -> Any:
        return super().__call__(inputs, other=other, **kwargs)  # Keras refuses tensors and others side by side

    def forward(self, inputs: Tensor, other: QFloat) -> QFloat:
        weights = self._floats(inputs)
        if not isinstance(other, QFloat):
            raise InvalidValue(
                f"AlignedWeightQuantizer aligns with a QFloat, but got {other!r:.80}. "
                "Wrap a FixedPoint as QFloat(x, 1.0)."
            )
        other = other._map(self._native)
        check_broadcast(layout.shape_of(weights), other.shape, "AlignedWeightQuantizer")
        ranges = _ranges(weights, weights.ndim - 1 if self.bitwidth > 4 and weights.ndim else None)
        frac_bits = ops.minimum(QFloat.max_frac_bits(self.value_bits, ranges, other.scales), other.frac_bits)
        short = quantized(divided(weights, other.scales), self.value_bits, frac_bits)
        aligned, shift = short._rescale(other.frac_bits, other.value_bits)
        self.shift(shift)
        return self.qweights(QFloat(aligned, other.scales))


def _channel_axis(axis: int | None, shape: Shape) -> int | None:
    if axis is None or len(shape) < 2:
        return None
    found, last = one_axis(axis, len(shape), "WeightQuantizer"), len(shape) - 1
    if found != last and not (found == last - 1 and len(shape) > 2 and shape[-1] == 1):
        raise InvalidValue(
            f"WeightQuantizer got axis={axis} for shape {show(shape)}, but scales lie along the last axis, or for a "
            "depthwise kernel (..., channels, 1) the one before. Transpose the weights, or use axis=-1 or None."
        )
    return found


def _ranges(weights: Tensor, axis: int | None) -> Tensor:
    """The greatest magnitudes, shaped to broadcast against the weights."""
    if axis is None:
        return ops.max(ops.abs(weights))
    return ops.max(ops.abs(weights), tuple(range(axis)))  # any axis after it has size 1
