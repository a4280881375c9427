"""Modules that narrow an accumulator, and that turn fixed-point tensors back into floats."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from .. import ops
from .._base import InvalidType, InvalidValue
from ..backend_api import Array, Tensor, Traced, backend_of, to_numpy
from ..nn.lazy import LazyModule
from ..nn.module import RUNTIME, Buffer, Module
from ..ops.arguments import differ, show
from ..quant.spec import Spec, scheme_of
from . import exact
from .fixed_point import FixedPoint, rescaled
from .qfloat import QFloat, product
from .qtensor import QTensor
from .recorders import FixedPointRecorder, TensorRecorder
from .weights import WidthQuantizer

_CALIBRATION = {"per-tensor": "int8/tensor/minmax", "per-axis": "int8/channel/minmax"}


class OutputQuantizer(WidthQuantizer, LazyModule):
    """Narrows a `FixedPoint` or `QFloat` to a `FixedPoint` of `bitwidth` bits that spans `range_max`.

    A `QFloat`'s scales are first multiplied by `rescaling_rate`, quantized, and multiplied into its
    codes. `qscales` records those scales, and `shift` the shift that follows. Both buffers are saved
    and start at 1. `mq.calibrate` sets `range_max` to the greatest magnitude seen; training leaves it.
    The gradient goes straight through the rounding and the saturation.

    Args:
        axis: "per-tensor", or "per-axis" for a range for each index of the last of three or more axes.
        scale_bits: The width of the quantized scales.
        buffer_bitwidth: The value bits at which the product with them saturates.
    """

    _sized_by = ("range_max", -1)
    _observer: Any = None  # as in nn.Quantizer

    def __init__(
        self,
        bitwidth: int = 8,
        signed: bool = True,
        axis: str = "per-tensor",
        scale_bits: int = 8,
        buffer_bitwidth: int = 32,
        *,
        name: str = "",
    ) -> None:
        super().__init__(bitwidth, signed, name)
        if not isinstance(axis, str) or axis not in _CALIBRATION:
            raise InvalidValue(f"OutputQuantizer's axis must be 'per-tensor' or 'per-axis', but got {axis!r:.80}.")
        self.axis, self._scheme = axis, scheme_of(Spec.parse(_CALIBRATION[axis]), "activations")
        self.scale_bits = exact.width(scale_bits, "scale_bits")
        self.buffer_bitwidth = exact.width(buffer_bitwidth, "buffer_bitwidth")
        self.qscales = FixedPointRecorder(self._prefix + "qscales")
        self.shift = TensorRecorder(self._prefix + "shift")
        self._start(1 if axis == "per-tensor" else None)

    def _build(self, size: int) -> None:
        self._scale_shape: tuple[int, ...] = (size,) if self.axis == "per-axis" else ()
        self.range_max = Buffer(np.ones(self._scale_shape))
        self.rescaling_rate = Buffer(np.ones(self._scale_shape))

    def _size_of(self, x: Any) -> int:
        self._check(x)
        return x.shape[-1]

    @property
    def frac_bits(self) -> Tensor:
        """The fractional bits of the outputs, or None while a per-axis quantizer has not seen its channels."""
        return None if self._pending else FixedPoint.max_frac_bits(self.value_bits, RUNTIME.read(self.range_max))

    def forward(self, inputs: FixedPoint | QFloat) -> FixedPoint:
        self._check(inputs)
        self._build_once(inputs.shape[-1] if inputs.ndim else 1)  # if called by keyword
        codes, frac_bits = self._codes(inputs._map(self._native))
        wanted = self.frac_bits if self._observer is None else self._observe(exact.shifted(codes, -frac_bits))
        outputs, shift = rescaled(codes, frac_bits, wanted, self.value_bits)
        self.shift(shift)
        return outputs

    def _codes(self, inputs: FixedPoint | QFloat) -> tuple[Tensor, Tensor]:
        """The codes with their scales applied, and their `frac_bits`. float64 lets them pass 2^24."""
        if isinstance(inputs, FixedPoint):
            return exact.wide(inputs.values), inputs.frac_bits
        if inputs.value_bits > self.buffer_bitwidth:
            raise InvalidValue(
                f"OutputQuantizer got {inputs.value_bits} value bits, more than its buffer_bitwidth of "
                f"{self.buffer_bitwidth}. Raise that, or promote the input less."
            )
        scales = product(inputs.scales, RUNTIME.read(self.rescaling_rate))
        qscales = self.qscales(QFloat.quantize_scales(scales, self.scale_bits))
        codes = exact.wide(inputs.values) * exact.wide(qscales.values)
        saturated = exact.saturate(ops.stop_gradient(codes), self.buffer_bitwidth)
        return backend_of(codes).straight_through(saturated, codes), inputs.frac_bits + qscales.frac_bits

    def _check(self, inputs: Any) -> None:
        if not isinstance(inputs, (FixedPoint, QFloat)):
            raise InvalidType(
                f"OutputQuantizer takes a FixedPoint or a QFloat, but got {inputs!r:.80}. "
                "Quantize floats with FixedPoint.quantize."
            )
        if inputs.value_bits <= self.value_bits:
            raise InvalidValue(
                f"OutputQuantizer narrows to {self.value_bits} value bits, but its input has only "
                f"{inputs.value_bits}. Promote the operands before accumulating, or leave the quantizer out."
            )
        if self.axis == "per-axis" and inputs.ndim < 3:
            raise InvalidValue(
                f"A per-axis OutputQuantizer needs three or more axes, but got shape {show(inputs.shape)}. "
                "Use axis='per-tensor'."
            )
        if self.axis == "per-axis" and not self._pending and differ(inputs.shape[-1], self._scale_shape[0]):
            raise InvalidValue(
                f"This OutputQuantizer has ranges for {self._scale_shape[0]} channels, but got shape "
                f"{show(inputs.shape)}. Give each tensor a quantizer of its own."
            )

    def _observe(self, reals: Tensor) -> Tensor:
        """Pass the magnitudes to `calibrate`. Return `frac_bits` that span them, so later layers see no clipping."""
        sizes = np.abs(to_numpy(exact.narrow(reals)))
        self._observer.add(sizes)
        axes = tuple(range(sizes.ndim - len(self._scale_shape)))
        ranges = np.asarray(sizes.max(axes, initial=0, where=np.isfinite(sizes)))
        return FixedPoint.max_frac_bits(self.value_bits, self._native(ranges))

    def _adopt(self, found: dict[str, Array]) -> None:
        if found:  # of magnitudes, only the maximum says anything
            RUNTIME.write(self.range_max, RUNTIME.tensor(found["max"], self.range_max))


@dataclasses.dataclass
class _Several:
    """Hides a list from Keras, which refuses one that holds both tensors and other things."""

    items: Sequence[Any]


class Dequantizer(Module):
    """`to_float` of a fixed-point tensor, or of each in a list. Floats pass as they are.

    After a call, `frac_bits` and `scales` are recorders, or lists of them, with None where an input has none.
    """

    def __init__(self, *, name: str = "") -> None:
        super().__init__()
        self._prefix = f"{name}/" if name else ""
        self._kinds: Any = None
        self.frac_bits: Any = None
        self.scales: Any = None

    def __call__(self, inputs: Any, **kwargs: Any) -> Any:
        return super().__call__(_Several(inputs) if isinstance(inputs, (list, tuple)) else inputs, **kwargs)

    def forward(self, inputs: Any) -> Any:
        several = isinstance(inputs, _Several)
        items = inputs.items if several else [inputs]
        kinds = several, tuple([type(x) if isinstance(x, QTensor) else None for x in items])
        if kinds != self._kinds:
            frac_bits = [self._recorder("frac_bits", isinstance(x, QTensor)) for x in items]
            scales = [self._recorder("scales", isinstance(x, QFloat)) for x in items]
            self.frac_bits, self.scales = (frac_bits, scales) if several else (frac_bits[0], scales[0])
            self._kinds = kinds
        if not several:
            return self._to_float(inputs, self.frac_bits, self.scales)
        return [self._to_float(*parts) for parts in zip(items, self.frac_bits, self.scales, strict=True)]

    def _recorder(self, name: str, needed: bool) -> TensorRecorder | None:
        return TensorRecorder(self._prefix + name) if needed else None

    def _to_float(self, x: Any, frac_bits: Any, scales: Any) -> Tensor:
        if not isinstance(x, (FixedPoint, QFloat)):
            return x if isinstance(x, Traced) else self._native(x)
        x = x._map(self._native)
        frac_bits(x.frac_bits)
        if isinstance(x, QFloat):
            scales(x.scales)
        return x.to_float()
