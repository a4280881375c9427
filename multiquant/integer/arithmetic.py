"""Exact integer arithmetic on any framework's float kernels.

Codes are held in float32 tensors, with their zero point subtracted. Each function here stays within the range in
which floats hold whole numbers exactly, and switches to int64 beyond it.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from .. import ops
from .._base import InvalidValue
from ..backend_api import Array, Function, Tensor, backend_of, selection
from ..backend_api import Exact as Exact
from .multipliers import sum_bound

FLOAT32_WHOLE, FLOAT64_WHOLE = 2**24, 2**53
# Operands up to this size stay exact in kernels that multiply in TF32 or bfloat16.
_BYTE = 256


def composed_scale_and_round(x: Tensor, bias: Tensor, factor: Tensor, low: float, high: float) -> Tensor:
    """clip(rint((x + bias) * factor)) as float32. `bias` and `factor` are float64, and run along the last axis."""
    b = backend_of(x)
    return clipped(b.cast(b.unary("round", (b.cast(x, "float64") + bias) * factor), "float32"), low, high)


def clipped(x: Tensor, low: float, high: float) -> Tensor:
    b = backend_of(x)
    return b.where(x < low, b.asarray(float(low), x), b.where(x > high, b.asarray(float(high), x), x))


def wide(x: Tensor) -> Tensor:
    return backend_of(x).cast(x, "float64")


def signs(x: Tensor) -> Tensor:
    return backend_of(x).cast(x >= 0, "float32") * 2.0 - 1.0


class Device:
    """A backend and a device to compute on."""

    def __init__(self, exact: Exact, like: Tensor) -> None:
        self.exact = exact
        self._like = exact.constant(np.zeros((), np.float32), like)

    def constant(self, array: Any, dtype: str = "float32") -> Tensor:
        return self.exact.constant(np.array(array, dtype, order="C"), self._like)


def host_device() -> Device:
    return Device(selection.part("exact", "numpy"), None)


class Product:
    """A convolution or matmul (`function`) of codes, split into parts whose sums are exact in float32 in any order."""

    def __init__(self, device: Device, function: Function, weights: Array, low: int, high: int, groups: int) -> None:
        self._exact, self._function = device.exact, function
        self._splits_input = max(-low, high) > _BYTE
        if self._splits_input:
            low, high = -_BYTE, _BYTE
        digits = [(1, weights)] if np.abs(weights).max() <= _BYTE else [(_BYTE, weights >> 8), (1, weights & 255)]
        self._parts = [
            (place, channels, device.constant(part))
            for place, digit in digits
            for channels, part in _partition(digit, low, high, groups)
        ]

    def __call__(self, x: Tensor) -> Tensor:
        b, digits = backend_of(x), [(1, x)]
        if self._splits_input:
            upper = b.unary("floor", x * (1 / _BYTE))
            digits = [(_BYTE, upper), (1, x - upper * float(_BYTE))]
        total = None
        for (x_place, digit), (place, channels, weight) in itertools.product(digits, self._parts):
            part = self._exact.product(self._function, digit if channels is None else digit[..., channels], weight)
            if len(digits) == len(self._parts) == 1:
                return part
            part = wide(part) if x_place * place == 1 else wide(part) * float(x_place * place)
            total = part if total is None else total + part
        return total


def _partition(weights: Array, low: int, high: int, groups: int) -> Iterator[tuple[slice | None, Array]]:
    """Split the weights until no sum can pass 2^24, and yield each part's input channels (None for all) and weights.

    Where the channels cannot be split, the parts are copies of the weights with some values set to zero.
    """
    pending: list[tuple[int, Array]] = [(0, weights)]
    while pending:
        start, part = pending.pop()
        size = part.shape[-2]
        if sum_bound(part, low, high).max() <= FLOAT32_WHOLE:
            yield None if size == weights.shape[-2] else slice(start, start + size), part
        elif groups == 1 and size > 1:
            pending += [(start, part[..., : size // 2, :]), (start + size // 2, part[..., size // 2 :, :])]
        else:
            rows = np.flatnonzero(part.any(-1))
            first = np.arange(part[..., 0].size).reshape(*part.shape[:-1], 1) < rows[len(rows) // 2]
            pending += [(start, part * first), (start, part * ~first)]


class Requantizer:
    """clip(round((sum((x[i] + bias) * multipliers[i]) + offset) / (divisor * 2^shift))), with ties to even.

    Args:
        bounds: The largest magnitude of each x[i] + bias. Only the first x has the bias.
        limits: The lowest and the highest result, and whether it is just the sum's sign.
    """

    def __init__(
        self,
        device: Device,
        multipliers: Sequence[Array],
        shift: Array,
        bounds: Sequence[Any],
        limits: tuple[int, int, bool],
        *,
        bias: Any = 0,
        offset: Any = 0,
        divides: bool = False,
    ) -> None:
        self._exact, (self._low, self._high, self._binary) = device.exact, limits
        terms = [np.abs(np.asarray(m, np.float64)) * bound for m, bound in zip(multipliers, bounds, strict=True)]
        fits = np.max(sum(terms) + np.abs(np.asarray(offset, np.float64))) < FLOAT64_WHOLE
        # If so, a product too large to be exact in float64 is clipped anyway.
        saturates = (max(-self._low, self._high) + 1) << int(shift.max()) <= FLOAT64_WHOLE
        is_plain = not (divides or self._binary) and shift.ndim < 2
        self._is_direct = is_plain and len(terms) == 1 and not np.any(offset) and (fits or saturates)
        self._in_floats = is_plain and fits
        dtype = "float64" if self._is_direct or self._in_floats else "int64"
        self._multipliers = [device.constant(m, dtype) for m in multipliers]
        self._bias, self._offset = (device.constant(x, dtype) if np.any(x) else None for x in (bias, offset))
        self._zero, self._power = (
            device.constant(0, "float64"),
            device.constant(1 << np.asarray(shift, np.int64), "int64"),
        )
        self._factor = device.constant(
            np.ldexp(np.asarray(multipliers[0] if self._is_direct else 1, np.float64), -shift), "float64"
        )

    def __call__(self, *terms: Tensor, divisor: Tensor = None) -> Tensor:
        b = backend_of(terms[0])
        if self._is_direct:
            bias = self._zero if self._bias is None else self._bias
            return self._scale_and_round(terms[0], bias)
        parts = [b.cast(x, "float64" if self._in_floats else "int64") for x in terms]
        total = (parts[0] if self._bias is None else parts[0] + self._bias) * self._multipliers[0]
        for part, multiplier in zip(parts[1:], self._multipliers[1:], strict=True):
            total = total + part * multiplier
        total = total if self._offset is None else total + self._offset
        if self._in_floats:
            return self._scale_and_round(total, self._zero)
        if self._binary:
            return signs(total)
        return self._quotient(total, self._power if divisor is None else b.cast(divisor, "int64") * self._power)

    def _scale_and_round(self, x: Tensor, bias: Tensor) -> Tensor:
        fast = self._exact.scale_and_round(x, bias, self._factor, self._low, self._high)
        return composed_scale_and_round(x, bias, self._factor, self._low, self._high) if fast is None else fast

    def _quotient(self, total: Tensor, divisor: Tensor) -> Tensor:
        """The rounded, clipped quotient: estimated in floats, and corrected by the exact remainder.

        int64 division is not used, because MindSpore's is wrong above 2^53.
        """
        b = backend_of(total)
        guess = clipped(b.unary("round", b.cast(wide(total) / wide(divisor), "float32")), self._low, self._high)
        odd = b.cast(guess - b.unary("floor", guess * 0.5) * 2.0, "int64")
        excess = (total - b.cast(guess, "int64") * divisor) * 2
        correction = b.cast(excess + odd - divisor > 0, "float32") - b.cast(excess - odd + divisor < 0, "float32")
        return clipped(guess + correction, self._low, self._high)


class TooWide(InvalidValue):
    """A number without a scale that the integer program cannot hold."""


def within_32_bits(x: Tensor, name: str) -> Tensor:
    if 0 not in x.shape and (most := float(ops.max(ops.abs(wide(x))))) >= 2**31:
        raise TooWide(
            f"{name!r} has a whole number of size {most:.0f}, but the integer program holds them in 32 bits. "
            "Use smaller numbers, or give them as floats."
        )
    return x
