"""What `FixedPoint` and `QFloat` share."""

from collections.abc import Sequence
from typing import Any, NoReturn, Self

from .._base import InvalidType
from ..backend_api import Function, Shape, Tensor
from .layout import shape_of


class QTensor:
    """Integer codes, and what turns them into real numbers. Operations make new ones, and change none."""

    __array_ufunc__ = None  # or NumPy would apply its operators element by element

    def _parts(self) -> tuple[int, tuple[Tensor, ...]]:
        """The number of value bits, and the tensors, codes first."""
        raise NotImplementedError

    @classmethod
    def _from_parts(cls, value_bits: int, tensors: Sequence[Tensor]) -> Self:
        """The inverse of `_parts`. It checks and computes nothing."""
        raise NotImplementedError

    def to_float(self) -> Tensor:
        """The real numbers that the codes stand for, in float32."""
        raise NotImplementedError

    def _map(self, function: Function) -> Self:
        value_bits, tensors = self._parts()
        return self._from_parts(value_bits, [function(x) for x in tensors])

    @property
    def shape(self) -> Shape:
        return shape_of(self._parts()[1][0])

    @property
    def ndim(self) -> int:
        return len(self.shape)

    # With these two, `tf.function` takes and returns such a tensor.
    def __tf_flatten__(self) -> tuple[int, tuple[Tensor, ...]]:
        return self._parts()

    @classmethod
    def __tf_unflatten__(cls, value_bits: int, tensors: Sequence[Tensor]) -> Self:
        return cls._from_parts(value_bits, tensors)

    @property
    def __array_interface__(self) -> NoReturn:
        # NumPy would make an array of objects. With `__array__`, TensorFlow would take this for an array.
        raise InvalidType(
            f"A {type(self).__name__} was used as a plain tensor. Take its to_float() or its values, "
            "or end the model with a Dequantizer."
        )

    def _refuse(self, operation: str, other: Any, wanted: str) -> NoReturn:
        raise InvalidType(
            f"{operation} of a {type(self).__name__} takes {wanted}, but got the {type(other).__name__} "
            f"{other!r:.60}. FixedPoint.quantize and QFloat.quantize make such operands."
        )
