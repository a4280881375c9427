"""Python's operators as functions, for graphs, with the same promotion and errors on every backend."""

from typing import Any

import numpy as np

from ..backend_api import Tensor, backend_of, record, static, traced
from . import attributes
from .arguments import as_float, as_pair, check_broadcast
from .record import ELEMENTWISE, PER_SAMPLE, Attrs, Axes, Op, Scale


def _pair(a: Tensor, b: Tensor, symbol: str) -> tuple[Tensor, Tensor]:
    a, b = as_pair(a, b)
    backend = backend_of(a)
    check_broadcast(backend.shape(a), backend.shape(b), symbol)
    return a, b


def add(a: Tensor, b: Tensor) -> Tensor:
    if traced(a, b):
        return record("add", a, b)
    a, b = _pair(a, b, "a + b")
    return a + b


def subtract(a: Tensor, b: Tensor) -> Tensor:
    a, b = _pair(a, b, "a - b")
    return a - b


def multiply(a: Tensor, b: Tensor) -> Tensor:
    if traced(a, b):
        return record("multiply", a, b)
    a, b = _pair(a, b, "a * b")
    return a * b


def divide(a: Tensor, b: Tensor) -> Tensor:
    if traced(a, b):
        return record("divide", a, b)
    a, b = _pair(a, b, "a / b")
    a, b, backend = as_float(a), as_float(b), backend_of(a)
    return backend.divide(a, b) if backend.dtype(a) == "float32" else a / b


def power(a: Tensor, b: Tensor) -> Tensor:
    a, b = _pair(a, b, "a ** b")
    return a**b


def negative(x: Tensor) -> Tensor:
    return -backend_of(x).asarray(x)


def compare(a: Tensor, b: Tensor, *, relation: str) -> Tensor:
    a, b = _pair(a, b, "A comparison")
    if relation in ("==", "!="):
        return a == b if relation == "==" else a != b
    return a < b if relation == "<" else a <= b


def logical_and(a: Tensor, b: Tensor) -> Tensor:
    a, b = _pair(a, b, "a & b")
    return a & b


def logical_or(a: Tensor, b: Tensor) -> Tensor:
    a, b = _pair(a, b, "a | b")
    return a | b


def logical_not(x: Tensor) -> Tensor:
    return ~backend_of(x).asarray(x)


def take_slice(x: Tensor, *, index: tuple[Any, ...]) -> Tensor:
    """Each item of `index` is a position, None for a new axis, or (start, stop, step)."""
    b = backend_of(x)
    return b.index(b.asarray(x), _python_index(index))


@static
def _python_index(index: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple([slice(*item) if isinstance(item, tuple) else item for item in index])


WHOLE_AXIS = (None, None, None)


class _SliceAxes(Axes):
    def keeps_samples_apart(self, attrs: Attrs, ndim: int) -> bool:
        return all(item in (WHOLE_AXIS, (0, None, None)) for item in attrs["index"][:1])

    def before_transpose(self, attrs: Attrs, order: tuple[int, ...]) -> Attrs | None:
        index = attrs["index"] + (WHOLE_AXIS,) * len(order)
        return None if None in index else {"index": tuple(index[axis] for axis in np.argsort(order))}

    def dropped(self, attrs: Attrs) -> tuple[int, ...]:
        return tuple(axis for axis, item in enumerate(attrs["index"]) if isinstance(item, int))


def _is_index(index: Any) -> bool:
    position, step = attributes.optional(attributes.int64), attributes.optional(attributes.whole(1, 2**63 - 1))
    return isinstance(index, tuple) and all(
        position(x) or (attributes.each(position, 3)(x) and step(x[2])) for x in index
    )


RECORDS = (
    Op("add", add, Scale.NEW, ELEMENTWISE, is_arithmetic=True, commutes=True, adds=True, mask="carries"),
    Op("subtract", subtract, Scale.NEW, ELEMENTWISE, is_arithmetic=True, mask="carries"),
    Op("multiply", multiply, Scale.NEW, ELEMENTWISE, is_arithmetic=True, commutes=True, mask="makes"),
    Op("narrow", multiply, Scale.NEW, PER_SAMPLE, narrows=True),
    Op("divide", divide, Scale.NEW, ELEMENTWISE, is_arithmetic=True),
    Op("power", power, Scale.NEW, ELEMENTWISE),
    Op("negative", negative, Scale.NEW, ELEMENTWISE, is_arithmetic=True),
    Op(
        "compare",
        compare,
        Scale.NEW,
        ELEMENTWISE,
        {"relation": attributes.one_of("<", "<=", "==", "!=")},
        compares=True,
    ),
    Op("logical_and", logical_and, Scale.NEW, ELEMENTWISE),
    Op("logical_or", logical_or, Scale.NEW, ELEMENTWISE),
    Op("logical_not", logical_not, Scale.NEW, ELEMENTWISE),
    Op("slice", take_slice, Scale.KEEP, _SliceAxes(), {"index": _is_index}),
)
