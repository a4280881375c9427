"""A tensor that is kept between calls, outside every model's state."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .._base import InvalidType, InvalidValue
from ..backend_api import Shape, Storage, Tensor, backend_of, framework_of, is_float, selection
from ..ops.arguments import differ, show
from . import exact
from .layout import shape_of


def _storage() -> Storage:
    return selection.part("storage")


class Stored:
    """One stored tensor. `shape` has None for each size that may change, and `owner` names the holder in errors."""

    def __init__(self, value: Tensor, shape: Shape, owner: str) -> None:
        self._shape, self._owner, self._dtype = shape, owner, backend_of(value).dtype(value)
        self._kept = _storage().keep(value, shape)

    @classmethod
    def zeros(cls, like: Tensor, owner: str) -> "Stored":
        """Zeros like a tensor. They are made in NumPy, so that a graph which records nothing gains no nodes."""
        shape, dtype = shape_of(like), backend_of(like).dtype(like)
        return cls(np.zeros([size or 0 for size in shape], "float32" if is_float(dtype) else dtype), shape, owner)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Stored":
        return Stored(self.read(), self._shape, self._owner)

    def start(self, value: Tensor) -> None:
        _storage().start(self._kept, value)

    def read(self) -> Tensor:
        return _storage().read(self._kept)

    def check(self, value: Tensor) -> None:
        shape, dtype = shape_of(value), backend_of(value).dtype(value)
        if len(shape) != len(self._shape) or any([differ(a, b) for a, b in zip(shape, self._shape, strict=True)]):
            raise InvalidValue(
                f"{self._owner} got shape {show(shape)}, but its first value fixed the shape {show(self._shape)}. "
                "Keep to that shape, or use a new one for each."
            )
        if dtype != self._dtype and not is_float(self._dtype):
            raise InvalidType(f"{self._owner} got {dtype}, but its first value was {self._dtype}. Keep to that type.")

    def write(self, value: Tensor) -> None:
        self._kept = _storage().replace(self._kept, backend_of(value).cast(value, self._dtype))

    def clear(self) -> None:
        value = self.read()
        self.write(backend_of(value).zeros_like(value))


def storable(value: Any, owner: str) -> Tensor:
    """`value` as an array, or as a tensor of the selected backend."""
    x = exact.as_tensor(value, f"The value for {owner[0].lower()}{owner[1:]}")
    if framework_of(x) not in ("", selection.backend()):
        raise InvalidType(
            f"{owner} got a {framework_of(x)} tensor, but the backend is {selection.backend()}. Pass mq.to_numpy(x)."
        )
    return x


class Holder:
    """The base of recorders and non-tracked variables, which store one tensor or the parts of a fixed-point one."""

    def __init__(self, name: str = "") -> None:
        if not isinstance(name, str):
            raise InvalidType(f"The name of a {type(self).__name__} must be a string, but got {name!r:.80}.")
        self._owner = f"The {type(self).__name__}" + (f" {name!r}" if name else "")
        self.name = name
        self._stored: list[Stored] = []

    def _write(self, tensors: Sequence[Tensor]) -> None:
        """Store all the parts or, if one does not fit, none."""
        for stored, x in zip(self._stored, tensors, strict=True):
            stored.check(x)
        for stored, x in zip(self._stored, tensors, strict=True):
            stored.write(x)
