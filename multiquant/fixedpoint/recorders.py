"""Recorders, which keep the last tensor that passed through them while recording was on."""

from typing import Any, Generic, TypeVar

from .._base import InvalidType
from ..backend_api import Tensor
from ..quant.recording import is_recording
from .fixed_point import FixedPoint
from .qfloat import QFloat
from .qtensor import QTensor
from .storage import Holder, Stored, storable

_Input = TypeVar("_Input")
_Kind = TypeVar("_Kind", bound=QTensor)


class _Recorder(Holder):
    @property
    def recording(self) -> bool:
        """Whether a call made now, in this thread, would be recorded."""
        return is_recording()

    def _see(self, *parts: Any) -> bool:
        """Record the parts if recording is on, and return whether it is. The first call fixes their shapes."""
        if self._stored and not self.recording:
            return False
        tensors = [storable(part, self._owner) for part in parts]
        self._stored = self._stored or [Stored.zeros(x, self._owner) for x in tensors]
        if not self.recording:
            return False
        self._write(tensors)
        return True


class TensorRecorder(_Recorder):
    """Returns the tensor that it is called on, and keeps a copy while `recording` is on.

    The first call fixes the shape. The record is neither trained nor saved.
    """

    @property
    def value(self) -> Tensor:
        """The last record: None before any call, and zeros while no call was recorded."""
        return self._stored[0].read() if self._stored else None

    def __call__(self, inputs: _Input) -> _Input:
        self._see(inputs)
        return inputs


class _PartsRecorder(_Recorder, Generic[_Kind]):
    _kind: type[_Kind]
    _value_bits: int | None = None

    def __call__(self, inputs: Any) -> Any:
        if not isinstance(inputs, self._kind):
            raise InvalidType(
                f"{self._owner} takes a {self._kind.__name__}, but got {inputs!r:.80}. "
                "TensorRecorder, FixedPointRecorder and QFloatRecorder each take their own kind."
            )
        value_bits, tensors = inputs._parts()
        if self._see(*tensors):
            self._value_bits = value_bits
        return inputs

    @property
    def value(self) -> _Kind | None:
        """The last record, or None."""
        if self._value_bits is None:
            return None
        return self._kind._from_parts(self._value_bits, [stored.read() for stored in self._stored])


class FixedPointRecorder(_PartsRecorder[FixedPoint]):
    """A `TensorRecorder` for a `FixedPoint`: its codes and both its widths. `value` is the last record, or None."""

    _kind = FixedPoint


class QFloatRecorder(_PartsRecorder[QFloat]):
    """A `TensorRecorder` for a `QFloat`: its codes, widths and scales. `value` is the last record, or None."""

    _kind = QFloat
