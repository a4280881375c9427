"""State that lasts from call to call, such as a streaming buffer, and is neither trained nor saved."""

from typing import Any

from .._base import InvalidType, InvalidValue
from ..backend_api import Tensor
from . import exact
from .fixed_point import FixedPoint
from .layout import shape_of
from .storage import Holder, Stored, storable


class Untracked(Holder):
    def _float32(self, value: Any) -> Tensor:
        return exact.narrow(storable(value, self._owner))

    def _start(self, validate_shape: bool, *parts: Any) -> None:
        tensors = [self._float32(part) for part in parts]
        if self._stored:  # the first call may have been traced into a graph that never runs
            for stored, x in zip(self._stored, tensors, strict=True):
                stored.start(x)
            return
        shapes = [shape_of(x) for x in tensors]
        if not validate_shape:
            shapes[0] = (None,) * len(shapes[0])
        self._stored = [Stored(x, shape, self._owner) for x, shape in zip(tensors, shapes, strict=True)]

    def _check_started(self, method: str) -> None:
        if not self._stored:
            raise InvalidValue(f"{self._owner} has no value yet. Call init_var before {method}.")

    def _replace(self, *parts: Any) -> None:
        self._check_started("set_var")
        self._write([self._float32(part) for part in parts])

    def reset_var(self) -> None:
        """Set the value to zeros, if there is one."""
        for stored in self._stored:
            stored.clear()


class NonTrackVariable(Untracked):
    """A float32 tensor that a module keeps between calls. It passes no gradient."""

    @property
    def var(self) -> Tensor:
        """A copy of the present value, or None before `init_var`."""
        return self._stored[0].read() if self._stored else None

    def init_var(self, init_value: Any, validate_shape: bool = False) -> None:
        """Set the first value; later calls do nothing. It fixes the rank, and with `validate_shape` the sizes."""
        self._start(validate_shape, init_value)

    def set_var(self, new_value: Any) -> None:
        """Replace the value."""
        self._replace(new_value)


class NonTrackFixedPointVariable(Untracked):
    """A `NonTrackVariable` for a `FixedPoint`. `reset_var` zeroes its `frac_bits` too."""

    _value_bits = 0

    @property
    def var(self) -> FixedPoint | None:
        """A copy of the present value, or None before `init_var`."""
        return self._present("var") if self._stored else None

    def init_var(self, init_value: FixedPoint, validate_shape: bool = False) -> None:
        """As for `NonTrackVariable`. The shape of `frac_bits` is always fixed."""
        self._check_kind(init_value, "init_var")
        if not self._stored:
            self._value_bits = init_value.value_bits
        self._start(validate_shape, init_value.values, init_value.frac_bits)

    def set_var(self, new_value: FixedPoint) -> None:
        """Replace the codes and both widths."""
        self._check_kind(new_value, "set_var")
        self._replace(new_value.values, new_value.frac_bits)
        self._value_bits = new_value.value_bits

    def promote(self, target_value_bits: int) -> FixedPoint:
        """`var.promote`. What is stored stays as it is."""
        return self._present("promote").promote(target_value_bits)

    def expand(self, target_value_bits: int) -> tuple[FixedPoint, Tensor]:
        """`var.expand`. What is stored stays as it is."""
        return self._present("expand").expand(target_value_bits)

    def _present(self, method: str) -> FixedPoint:
        self._check_started(method)
        return FixedPoint._from_parts(self._value_bits, [stored.read() for stored in self._stored])

    def _check_kind(self, value: Any, method: str) -> None:
        if not isinstance(value, FixedPoint):
            raise InvalidType(
                f"{self._owner} takes a FixedPoint in {method}, but got {value!r:.80}. "
                "For a plain tensor, use a NonTrackVariable."
            )
