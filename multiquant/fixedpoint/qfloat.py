"""Fixed-point numbers times a real scale."""

import numbers
from collections.abc import Sequence
from typing import Any, Self

from .. import ops
from .._base import InvalidType, InvalidValue, checks
from ..backend_api import Tensor, backend_of
from ..ops.arguments import check_broadcast
from . import exact, layout
from .exact import together
from .fixed_point import FixedPoint, quantized
from .qtensor import QTensor
from .value_checks import refuse_if


class QFloat(QTensor):
    """The real numbers `fp.to_float() * scales`. The scales pass gradients.

    Args:
        scales: One number, or one for each index of the last axis.
    """

    fp: FixedPoint
    scales: Tensor

    def __init__(self, fp: FixedPoint, scales: Any) -> None:
        if not isinstance(fp, FixedPoint):
            raise InvalidType(f"QFloat takes a FixedPoint, but got {fp!r:.80}. For floats, use QFloat.quantize.")
        scales = exact.as_float32(scales, "scales")
        layout.check_per_channel(scales, fp.values, "scales")
        values, frac_bits, self.scales = together(fp.values, fp.frac_bits, scales)
        self.fp = FixedPoint._from_parts(fp.value_bits, (values, frac_bits))

    def _parts(self) -> tuple[int, tuple[Tensor, ...]]:
        return self.value_bits, (self.values, self.frac_bits, self.scales)

    @classmethod
    def _from_parts(cls, value_bits: int, tensors: Sequence[Tensor]) -> Self:
        made = cls.__new__(cls)
        made.fp, made.scales = FixedPoint._from_parts(value_bits, tensors[:2]), tensors[2]
        return made

    def __repr__(self) -> str:
        return f"QFloat({self.fp}, scales={self.scales})"

    @property
    def values(self) -> Tensor:
        return self.fp.values

    @property
    def value_bits(self) -> int:
        return self.fp.value_bits

    @property
    def frac_bits(self) -> Tensor:
        return self.fp.frac_bits

    @property
    def per_tensor(self) -> bool:
        """Whether one scale and one `frac_bits` serve all values."""
        return self.fp.per_tensor and layout.is_single(self.scales)

    @staticmethod
    def max_frac_bits(value_bits: int, ranges: Any, scales: Any, clamp: bool = True) -> Tensor:
        """`FixedPoint.max_frac_bits` of ranges / scales."""
        steps = divided(exact.as_float32(ranges, "ranges"), ops.abs(_usable(scales)))
        return FixedPoint.max_frac_bits(value_bits, steps, clamp)

    @staticmethod
    def optimal_scales(ranges: Any, value_bits: int) -> Tensor:
        """ranges / (2^value_bits - 1): the scales at which the highest code stands for the range."""
        highest = 2.0 ** checks.whole(exact.width(value_bits), "value_bits") - 1
        return divided(exact.as_float32(ranges, "ranges"), exact.as_float32(highest, "value_bits"))

    @staticmethod
    def quantize(x: Any, value_bits: int, scales: Any, frac_bits: Any = 0) -> "QFloat":
        """`FixedPoint.quantize` of x / scales."""
        x, scales = exact.as_float32(x, "The x of QFloat.quantize"), _usable(scales)
        layout.check_per_channel(scales, x, "scales")
        return QFloat(FixedPoint.quantize(divided(x, scales), value_bits, frac_bits), scales)

    @staticmethod
    def quantize_scales(scales: Any, scale_bits: int) -> FixedPoint:
        """Each scale as a code of `scale_bits` bits, with as many fractional bits as suit it."""
        scales, bits = _usable(scales), exact.width(scale_bits, "scale_bits")
        return quantized(scales, bits, FixedPoint.max_frac_bits(bits, ops.abs(scales), clamp=False))

    def to_float(self) -> Tensor:
        """fp.to_float() * scales, in float32."""
        return product(self.fp.to_float(), self.scales)

    def to_fixed_point(self, scale_bits: int = 8) -> tuple[FixedPoint, FixedPoint]:
        """Return `fp` times the quantized scales, and the quantized scales. Promote first, to make room."""
        scales = QFloat.quantize_scales(self.scales, scale_bits)
        return self.fp * scales, scales

    def promote(self, bits: int) -> "QFloat":
        """`FixedPoint.promote`, at the same scales."""
        return QFloat(self.fp.promote(bits), self.scales)

    def upscale(self, frac_bits: Any, value_bits: int | None = None) -> tuple["QFloat", Tensor]:
        """`FixedPoint.upscale`, at the same scales."""
        fp, shift = self.fp.upscale(frac_bits, value_bits)
        return QFloat(fp, self.scales), shift

    def expand(self, value_bits: int) -> tuple["QFloat", Tensor]:
        """`FixedPoint.expand`, at the same scales."""
        fp, shift = self.fp.expand(value_bits)
        return QFloat(fp, self.scales), shift

    def _term(self, other: Any, operation: str) -> FixedPoint:
        if not isinstance(other, QFloat):
            self._refuse(operation, other, "a QFloat")
        check_broadcast(self.shape, other.shape, operation)
        ours, theirs = together(self.scales, other.scales)
        problem = operation + " needs equal scales, but got {} and {}. Quantize one operand with the other's scales."
        refuse_if((ours < theirs) | (ours > theirs), problem, ours, theirs)
        return other.fp

    def __add__(self, other: "QFloat") -> "QFloat":
        return QFloat(self.fp + self._term(other, "a + b"), self.scales)

    def __sub__(self, other: "QFloat") -> "QFloat":
        return QFloat(self.fp - self._term(other, "a - b"), self.scales)

    def _factor(self, left: Any, operation: str) -> tuple[FixedPoint, Tensor]:
        """The codes of a left operand, and the scales of its product with this tensor."""
        if not isinstance(left, (FixedPoint, QFloat)):
            self._refuse(operation, left, "a FixedPoint or a QFloat on its left")
        if not left.per_tensor:
            raise InvalidValue(
                f"{operation} with a QFloat on the right needs a per-tensor left operand, but got a per-axis one. "
                "Expand it first, or pass it through a per-tensor OutputQuantizer."
            )
        if operation == "a @ b" and not layout.is_per_column(self.scales):
            raise InvalidValue(
                "a @ b cannot sum over an axis along which the scales vary. Quantize b by its last axis."
            )
        return (left.fp, product(left.scales, self.scales)) if isinstance(left, QFloat) else (left, self.scales)

    def __rmul__(self, left: "FixedPoint | QFloat") -> "QFloat":
        fp, scales = self._factor(left, "a * b")
        return QFloat(fp * self.fp, scales)

    def __rmatmul__(self, left: "FixedPoint | QFloat") -> "QFloat":
        fp, scales = self._factor(left, "a @ b")
        return QFloat(fp @ self.fp, scales)

    def __mul__(self, other: "QFloat") -> "QFloat":
        if not isinstance(other, QFloat):
            self._refuse("a * b", other, "a QFloat on its right")
        return other.__rmul__(self)

    def __matmul__(self, other: "QFloat") -> "QFloat":
        if not isinstance(other, QFloat):
            self._refuse("a @ b", other, "a QFloat on its right")
        return other.__rmatmul__(self)

    def __truediv__(self, other: FixedPoint | float) -> "QFloat":
        """A number divides the scales, and a per-tensor `FixedPoint` the codes."""
        if isinstance(other, FixedPoint):
            if not other.per_tensor:
                raise InvalidValue("a / b of a QFloat needs a per-tensor divisor, but got a per-axis one. Expand it.")
            return QFloat(self.fp / other, self.scales)
        if isinstance(other, bool) or not isinstance(other, numbers.Real):
            self._refuse("a / b", other, "a number or a FixedPoint")
        if other == 0:
            raise InvalidValue("a / b of a QFloat got a divisor of 0.")
        return QFloat(self.fp, divided(self.scales, exact.as_float32(other, "A divisor")))

    def __getitem__(self, index: Any) -> "QFloat":
        index = layout.full_index(index, self.shape)
        scales = exact.narrow(layout.index_per_channel(self.scales, index))
        return QFloat._from_parts(self.value_bits, (*self.fp[index]._parts()[1], scales))


def _usable(scales: Any) -> Tensor:
    scales = exact.as_float32(scales, "scales")
    refuse_if(scales == 0.0, "A scale of 0 gives no codes, but got the scales {}. Set a floor, such as 1e-6.", scales)
    return scales


def divided(a: Tensor, b: Tensor) -> Tensor:
    a, b = together(a, b)
    check_broadcast(layout.shape_of(a), layout.shape_of(b), "A division by scales")
    return exact.narrow(backend_of(a).divide(a, b))


def product(a: Tensor, b: Tensor) -> Tensor:
    a, b = together(a, b)
    return exact.narrow(backend_of(a).optimization_barrier(a * b))
