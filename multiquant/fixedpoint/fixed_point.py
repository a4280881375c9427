"""Integers with a binary point."""

import numbers
import operator
from collections.abc import Sequence
from typing import Any, Self

from .. import ops
from .._base import InvalidValue
from ..backend_api import Function, Tensor, backend_of
from ..ops.arguments import check_broadcast, show
from . import exact, layout
from .exact import shifted, together, wide
from .qtensor import QTensor
from .value_checks import refuse_if


class FixedPoint(QTensor):
    """The real numbers `values / 2^frac_bits`.

    Every result saturates to -2^value_bits .. 2^value_bits - 1, and keeps the left operand's widths
    unless its method says otherwise. Rounding and saturation pass the gradient on unchanged.

    Args:
        values: The codes. They are held in float32, so one past 2^24 is refused in eager mode.
        value_bits: The width without the sign.
        frac_bits: One whole number, or one for each index of the last axis. It may be negative.
    """

    values: Tensor
    value_bits: int
    frac_bits: Tensor

    def __init__(self, values: Any, value_bits: int, frac_bits: Any) -> None:
        self.value_bits = exact.width(value_bits)
        codes = exact.settle(exact.wide_codes(values, "The values of a FixedPoint"), self.value_bits)
        codes, self.frac_bits = together(codes, _frac_bits(frac_bits, codes))
        self.values = codes + ops.zeros_like(self.frac_bits) if codes.ndim == 0 else codes

    def _parts(self) -> tuple[int, tuple[Tensor, ...]]:
        return self.value_bits, (self.values, self.frac_bits)

    @classmethod
    def _from_parts(cls, value_bits: int, tensors: Sequence[Tensor]) -> Self:
        made = cls.__new__(cls)
        made.value_bits, (made.values, made.frac_bits) = value_bits, tensors
        return made

    def __repr__(self) -> str:
        return f"FixedPoint({self.values}, value_bits={self.value_bits}, frac_bits={self.frac_bits})"

    @property
    def per_tensor(self) -> bool:
        """Whether one `frac_bits` serves all values."""
        return layout.is_single(self.frac_bits)

    @staticmethod
    def max_frac_bits(value_bits: int, ranges: Any, clamp: bool = True) -> Tensor:
        """value_bits - ceil(log2(ranges)): the finest grid that spans `ranges`. `clamp` caps it at `value_bits`."""
        bits, ranges = float(exact.width(value_bits)), exact.as_float32(ranges, "ranges")
        if not clamp:
            refuse_if(ranges <= 0.0, "max_frac_bits needs ranges above 0 when clamp is False, but got {}.", ranges)
            return exact.narrow(bits - exact.ceil_log2(ranges))
        refuse_if(ranges < 0.0, "max_frac_bits got the ranges {}. Give magnitudes, which are not negative.", ranges)
        return ops.clip(bits - exact.ceil_log2(ranges), None, bits)

    @staticmethod
    def quantize(x: Any, value_bits: int, frac_bits: Any = None) -> "FixedPoint":
        """rint(x * 2^frac_bits), with ties to even.

        Without `frac_bits`, it is 0 if `x` is all integers, and else the most that span `x`.
        """
        value_bits, x = exact.width(value_bits), exact.real_numbers(x, "The x of FixedPoint.quantize")
        if frac_bits is not None:
            return quantized(x, value_bits, _frac_bits(frac_bits, x))
        sizes = ops.abs(ops.stop_gradient(exact.narrow(x)))
        finest = FixedPoint.max_frac_bits(value_bits, ops.max(sizes))
        return quantized(x, value_bits, ops.where(ops.max(sizes - ops.floor(sizes)) == 0.0, 0.0, finest))

    def to_float(self) -> Tensor:
        """values / 2^frac_bits, in float32."""
        return exact.narrow(shifted(self.values, -self.frac_bits))

    def promote(self, bits: int) -> "FixedPoint":
        """The same numbers with `bits` value bits, to make room for a sum or product."""
        return FixedPoint._from_parts(self._wider(bits, "promote"), (self.values, self.frac_bits))

    def _wider(self, bits: int, method: str) -> int:
        if exact.width(bits, f"The bits of {method}") < self.value_bits:
            raise InvalidValue(
                f"{method} got {bits} bits, but the tensor has {self.value_bits} already. "
                "To narrow it, use rescale or an OutputQuantizer."
            )
        return int(bits)

    def rescale(self, frac_bits: Any, value_bits: int | None = None) -> tuple["FixedPoint", Tensor]:
        """Round to other widths, with ties upwards. Returns the result and the shift, new `frac_bits` minus old."""
        return self._rescale(_frac_bits(frac_bits, self.values), value_bits)

    def _rescale(self, frac_bits: Tensor, value_bits: int | None) -> tuple["FixedPoint", Tensor]:
        bits = self.value_bits if value_bits is None else exact.width(value_bits)
        values, old, new = together(self.values, self.frac_bits, frac_bits)
        return rescaled(wide(values), old, new, bits)

    def upscale(self, frac_bits: Any, value_bits: int | None = None) -> tuple["FixedPoint", Tensor]:
        """`rescale`, to no fewer fractional bits."""
        old, new = together(self.frac_bits, _frac_bits(frac_bits, self.values))
        refuse_if(new < old, "upscale cannot lower frac_bits from {} to {}. Use downscale or rescale.", old, new)
        return self._rescale(new, value_bits)

    def downscale(self, frac_bits: Any) -> tuple["FixedPoint", Tensor]:
        """`rescale`, to no more fractional bits."""
        old, new = together(self.frac_bits, _frac_bits(frac_bits, self.values))
        refuse_if(new > old, "downscale cannot raise frac_bits from {} to {}. Use upscale or rescale.", old, new)
        return self._rescale(new, None)

    def expand(self, value_bits: int) -> tuple["FixedPoint", Tensor]:
        """`upscale` of every channel to the greatest `frac_bits`, which makes the tensor `per_tensor`."""
        return self._rescale(ops.max(self.frac_bits), self._wider(value_bits, "expand"))

    def align(self, other: "FixedPoint", value_bits: int | None = None) -> tuple["FixedPoint", Tensor]:
        """`upscale` to the greater of this tensor's and `other`'s `frac_bits`."""
        if not isinstance(other, FixedPoint):
            raise InvalidValue(f"align takes a FixedPoint, but got {other!r:.80}. To name the bits, use upscale.")
        check_broadcast(self.shape, layout.shape_of(other.frac_bits), "align")
        return self._rescale(ops.maximum(*together(self.frac_bits, other.frac_bits)), value_bits)

    def shift(self, s: Any) -> "FixedPoint":
        """floor(values * 2^s), at the same `frac_bits`."""
        bits = exact.whole_numbers(s, "A shift")
        check_broadcast(self.shape, layout.shape_of(bits), "A shift")
        return self._with(shifted(self.values, bits), self.frac_bits, ops.floor)

    def __lshift__(self, s: Any) -> "FixedPoint":
        return self.shift(_distance(s, "<<"))

    def __rshift__(self, s: Any) -> "FixedPoint":
        """The same codes with `s` more fractional bits, so that nothing is lost."""
        bits = _distance(s, ">>")
        if bits.ndim > self.frac_bits.ndim:
            raise InvalidValue(
                f"a >> s adds s to frac_bits, but their shapes are {show(layout.shape_of(bits))} and "
                f"{show(layout.shape_of(self.frac_bits))}. Use a.shift(-s), which moves the codes."
            )
        layout.check_per_channel(bits, self.values, "The s of a >> s")
        values, frac_bits, bits = together(self.values, self.frac_bits, bits)
        return FixedPoint._from_parts(self.value_bits, (values, exact.narrow(frac_bits + bits)))

    def _with(self, result: Tensor, frac_bits: Tensor, rounding: Function | None = None) -> "FixedPoint":
        return settled(result, self.value_bits, frac_bits, rounding)

    def _operands(self, other: Any, operation: str, wanted: str = "a FixedPoint") -> list[Tensor]:
        """Both tensors' codes in float64, and both `frac_bits`, in one framework."""
        if not isinstance(other, FixedPoint):
            self._refuse(operation, other, wanted)
        if operation != "a @ b":
            check_broadcast(self.shape, other.shape, operation)
        a, b, a_bits, b_bits = together(self.values, other.values, self.frac_bits, other.frac_bits)
        return [wide(a), wide(b), a_bits, b_bits]

    def _aligned(self, other: Any, operation: str, wanted: str = "a FixedPoint") -> list[Tensor]:
        a, b, a_bits, b_bits = self._operands(other, operation, wanted)
        problem = operation + " needs equal frac_bits, but got {} and {}. Align each operand with the other first."
        refuse_if(ops.abs(a_bits - b_bits) > 0.0, problem, a_bits, b_bits)
        return [a, b]

    def _terms(self, other: Any, operation: str) -> list[Tensor]:
        if not _is_int(other):
            return self._aligned(other, operation, "a FixedPoint or an int")
        return [wide(self.values), ops.round(self._number(other) * exact.power_of_two(self.frac_bits))]

    def _number(self, number: int) -> Tensor:
        return backend_of(self.values).asarray(float(number), wide(self.frac_bits))

    def __add__(self, other: "FixedPoint | int") -> "FixedPoint":
        a, b = self._terms(other, "a + b")
        return self._with(a + b, self.frac_bits)

    def __sub__(self, other: "FixedPoint | int") -> "FixedPoint":
        a, b = self._terms(other, "a - b")
        return self._with(a - b, self.frac_bits)

    def __mul__(self, other: "FixedPoint") -> "FixedPoint":
        if isinstance(other, QTensor) and not isinstance(other, FixedPoint):
            return NotImplemented
        a, b, a_bits, b_bits = self._operands(other, "a * b", "a FixedPoint or a QFloat")
        return self._with(a * b, a_bits + b_bits)

    def __matmul__(self, other: "FixedPoint") -> "FixedPoint":
        if isinstance(other, QTensor) and not isinstance(other, FixedPoint):
            return NotImplemented
        a, b, a_bits, b_bits = self._operands(other, "a @ b", "a FixedPoint or a QFloat")
        if min(self.ndim, other.ndim) < 2:
            raise InvalidValue(
                f"a @ b needs two or more axes on each side, but got shapes {show(self.shape)} and "
                f"{show(other.shape)}. Add one by indexing with None."
            )
        if not self.per_tensor or not layout.is_per_column(b_bits):
            raise InvalidValue("a @ b cannot sum over an axis along which frac_bits vary. Call expand first.")
        return self._with(ops.matmul(a, b), a_bits + b_bits)

    def __truediv__(self, other: "FixedPoint | int") -> "FixedPoint":
        """The quotient of the codes, truncated towards 0, with the difference of the `frac_bits`."""
        if _is_int(other):
            a, b, frac_bits = wide(self.values), self._number(other), self.frac_bits  # type: ignore[arg-type]
        else:
            a, b, a_bits, b_bits = self._operands(other, "a / b", "a FixedPoint or an int")
            frac_bits = a_bits - b_bits
        refuse_if(b == 0.0, "a / b got a divisor with a code of 0: {}.", b)
        # Up to 2^24, a correctly rounded quotient never reaches the next whole number.
        quotient = backend_of(a).divide(exact.narrow(a), exact.narrow(b))
        return self._with(wide(quotient), frac_bits, exact.truncate)

    def _compare(self, relation: Function, other: Any) -> Tensor:
        a, b, a_bits, b_bits = self._operands(other, "A comparison")
        return relation(shifted(a, -a_bits), shifted(b, -b_bits))

    def __eq__(self, other: object) -> Tensor:
        return self._compare(operator.eq, other)

    def __ne__(self, other: object) -> Tensor:
        return ~(self == other)

    def __lt__(self, other: "FixedPoint") -> Tensor:
        return self._compare(operator.lt, other)

    def __le__(self, other: "FixedPoint") -> Tensor:
        return self._compare(operator.le, other)

    def __gt__(self, other: "FixedPoint") -> Tensor:
        return self._compare(operator.gt, other)

    def __ge__(self, other: "FixedPoint") -> Tensor:
        return self._compare(operator.ge, other)

    __hash__ = QTensor.__hash__

    def abs(self) -> "FixedPoint":
        """The absolute values. The lowest code saturates to the highest."""
        return self._with(ops.abs(wide(self.values)), self.frac_bits)

    __abs__ = abs

    def clamp(self, lo: "FixedPoint | None" = None, hi: "FixedPoint | None" = None) -> "FixedPoint":
        """Limit the codes by bounds with the same `frac_bits`. Either may be None."""
        result = self
        if lo is not None:
            result = self._with(ops.clip(*self._aligned(lo, "clamp")), self.frac_bits)
        if hi is not None:
            codes, bound = result._aligned(hi, "clamp")
            result = self._with(ops.clip(codes, None, bound), self.frac_bits)
        return result

    def floor(self) -> "FixedPoint":
        """The whole numbers at or below these, with no fractional bits."""
        return self._with(shifted(self.values, -self.frac_bits), self._no_bits(), ops.floor)

    @property
    def sign(self) -> "FixedPoint":
        """-1, 0 or 1, with no fractional bits."""
        return self._with(wide(ops.sign(self.values)), self._no_bits())

    def _no_bits(self) -> Tensor:
        return backend_of(self.values).asarray(0.0, self.values)

    def __getitem__(self, index: Any) -> "FixedPoint":
        index, b = layout.full_index(index, self.shape), backend_of(self.values)
        values, frac_bits = b.index(self.values, index), layout.index_per_channel(self.frac_bits, index)
        return FixedPoint._from_parts(self.value_bits, together(values, frac_bits))


def settled(result: Tensor, value_bits: int, frac_bits: Tensor, rounding: Function | None = None) -> FixedPoint:
    return FixedPoint._from_parts(value_bits, together(exact.settle(result, value_bits, rounding), frac_bits))


def quantized(x: Tensor, value_bits: int, frac_bits: Tensor) -> FixedPoint:
    return settled(shifted(x, frac_bits), value_bits, frac_bits, ops.round)


def rescaled(codes: Tensor, old: Tensor, new: Tensor, value_bits: int) -> tuple[FixedPoint, Tensor]:
    """Move float64 codes from `old` to `new` fractional bits. Returns the result and the shift."""
    shift = exact.narrow(new - old)
    problem = f"Going from {{}} to {{}} fractional bits would shift every code out of {value_bits} value bits."
    refuse_if(shift >= float(value_bits), problem + " Ask for more value bits or fewer fractional ones.", old, new)
    return settled(shifted(codes, shift), value_bits, new, exact.round_half_up), shift


def _frac_bits(given: Any, values: Tensor) -> Tensor:
    bits = exact.whole_numbers(given, "frac_bits")
    layout.check_per_channel(bits, values, "frac_bits")
    return bits


def _distance(s: Any, symbol: str) -> Tensor:
    bits = exact.whole_numbers(s, "A shift")
    refuse_if(bits < 0.0, f"a {symbol} s got s = {{}}, which is negative. a.shift(s) takes either sign.", bits)
    return bits


def _is_int(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)
