"""Noting what a model's Python code does with its input's sizes.

In a watched trace, a size that follows the input's is a subclass of int. It computes as usual, and notes each
comparison and division, since those are what makes a model act differently at some sizes.
"""

import contextlib
import math
import operator
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any, Literal, NamedTuple

from ..backend_api import Function, Shape

_FRAMEWORKS = ("torch", "keras", "tensorflow", "mindspore", "numpy")


class Decision(NamedTuple):
    """For a comparison, `value` is the difference of the two sides. For a division, it is the quotient.

    "unknown" is a use of a size whose consequences cannot be followed, such as `int(size)`.
    """

    kind: Literal["order", "equality", "division", "unknown"]
    value: float = 0


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def is_users(frame: FrameType) -> bool:
    return _package(frame) not in (*_FRAMEWORKS, "multiquant")


class SizeWatch:
    """Watches one trace. `example` has each value's shape on the example, and any other size is watched.

    Attributes:
        decisions: By the place in the code and the number of the visit, so that two traces can be compared.
        own: Those that the model's own code made.
        was_read: Whether the model's own code got a size that follows the input's.
    """

    def __init__(self, example: Mapping[str, Shape]) -> None:
        self.decisions: dict[Any, Decision] = {}
        self.own: dict[Any, Decision] = {}
        self.was_read = False
        self._example, self._visits = example, Counter[Any]()

    def sizes_of(self, symbol: Any, shape: Shape, reader: FrameType) -> tuple[Any, ...]:
        """The `shape` of a symbol's tensor, with a watched number for each size that is not the example's."""
        if symbol is None or not symbol.from_input:
            return tuple(shape)
        before = self._example.get(symbol.name, ())
        sizes: list[Any] = [size if before[i : i + 1] == (size,) else self.number(size) for i, size in enumerate(shape)]
        self.was_read |= is_users(reader) and any(isinstance(size, _Watched) for size in sizes)
        if reader.f_code.co_name == "__len__" and any(isinstance(size, _Watched) for size in sizes[:1]):
            self.note("len", "unknown", 0)  # `len` turns its result into a plain int
        return tuple(sizes)

    def number(self, value: Any, is_positive: bool = True) -> Any:
        if type(value) not in (int, float):
            return value
        made: Any = (_Whole if type(value) is int else _Real)(value)
        made.watch, made.is_positive = self, is_positive
        return made

    def note(self, place: Any, kind: Any, value: float, is_own: bool = False) -> None:
        self._visits[place] += 1
        self.decisions[place, self._visits[place]] = Decision(kind, value)
        if is_own:
            self.own[place, self._visits[place]] = Decision(kind, value)

    def note_bound(self, size: int, bound: int) -> None:
        """Note that a trace holds only while `size` stays within `bound`, if it is within that now."""
        if isinstance(size, _Watched) and size.real <= bound:
            self.note(("bound", bound), "order", size.real - bound)

    @contextlib.contextmanager
    def reading(self, owner: Any, symbol_of: Function, wrap: Function = tuple) -> Iterator[None]:
        """Make the `shape` of a framework's tensors give watched sizes, and note `len`. `wrap` makes a shape."""
        shape_property, length = owner.shape, owner.__len__

        def read(tensor: Any) -> Any:
            shape, reader = shape_property.__get__(tensor), sys._getframe(1)
            module = str(reader.f_globals.get("__name__"))
            is_importer = module.startswith("multiquant.frontends") or ".importer" in module
            symbol = None if is_importer else symbol_of(tensor)
            return shape if symbol is None else wrap(self.sizes_of(symbol, tuple(shape), reader))

        def __len__(tensor: Any) -> Any:
            self.sizes_of(symbol_of(tensor), tuple(shape_property.__get__(tensor)), sys._getframe())
            return length(tensor)

        patches = {"shape": property(read, getattr(shape_property, "fset", None)), "__len__": __len__}
        before = dict(vars(owner))
        try:
            for name, patch in patches.items():
                setattr(owner, name, patch)
            yield
        finally:
            for name in patches:
                setattr(owner, name, before[name]) if name in before else delattr(owner, name)


def unwatched(value: Any) -> Any:
    return value.real if isinstance(value, _Watched) else value


def _note(size: Any, decision: Decision) -> None:
    frame = sys._getframe(2)
    # Frameworks convert and hash sizes all the time, without acting on them.
    if decision.kind != "unknown" or is_users(frame):
        size.watch.note((frame.f_code, frame.f_lasti), *decision, is_users(frame))


def _comparison(compare: Function, kind: Any) -> Function:
    def method(self: Any, other: Any) -> Any:
        if not isinstance(other, (int, float)):
            return NotImplemented
        is_watched = isinstance(other, _Watched)
        is_settled = self.is_positive and not is_watched and other <= 0
        checks_operands = kind == "equality" and is_watched and _package(sys._getframe(1)) in _FRAMEWORKS
        if not is_settled and not checks_operands:
            _note(self, Decision(kind, self.real - other.real))
        return compare(self.real, other.real)

    return method


def _arithmetic(function: Function, swapped: bool) -> Function:
    def method(self: Any, other: Any) -> Any:
        if not isinstance(other, (int, float)):
            return NotImplemented
        left, right = (other, self) if swapped else (self, other)
        a, b = left.real, right.real
        result = function(a, b)
        if function in _DIVISIONS and isinstance(right, _Watched):
            _note(self, Decision("order", a - b))
            _note(self, Decision("unknown", a / b))
        elif function in _DIVISIONS:
            _note(self, Decision("division", a / b))
        elif function is operator.mul and isinstance(result, float):
            _note(self, Decision("division", result))
        elif function not in (operator.add, operator.sub, operator.mul):
            _note(self, Decision("unknown", a - b))
        if function is divmod:
            return tuple(self.watch.number(part, False) for part in result)
        grows = function in (operator.add, operator.mul) and getattr(other, "is_positive", other.real > 0)
        return self.watch.number(result, self.is_positive and grows)

    return method


def _unary(function: Function) -> Function:
    return lambda self, *digits: self.watch.number(function(self.real, *digits), False)


def _conversion(function: Function) -> Function:
    def method(self: Any) -> Any:
        _note(self, Decision("unknown", self.real))
        return function(self.real)

    return method


class _Watched:
    real: Any  # the plain number
    watch: SizeWatch
    is_positive: bool  # at any size of the input

    def __bool__(self) -> bool:
        if not self.is_positive:
            _note(self, Decision("equality", self.real))
        return bool(self.real)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return type(self.real), (self.real,)

    def __abs__(self) -> Any:
        _note(self, Decision("order", self.real))
        return self.watch.number(abs(self.real), False)


_function: Any
_DIVISIONS = (operator.floordiv, operator.truediv, operator.mod, divmod)
_OTHERS = (operator.add, operator.sub, operator.mul, operator.pow)
_BITWISE = (operator.and_, operator.or_, operator.xor, operator.rshift, operator.lshift)
for _function in (*_DIVISIONS, *_OTHERS, *_BITWISE):
    _name = _function.__name__.rstrip("_")
    setattr(_Watched, f"__{_name}__", _arithmetic(_function, False))
    setattr(_Watched, f"__r{_name}__", _arithmetic(_function, True))
for _name in ("lt", "le", "gt", "ge", "eq", "ne"):
    _kind = "equality" if _name in ("eq", "ne") else "order"
    setattr(_Watched, f"__{_name}__", _comparison(getattr(operator, _name), _kind))
for _function in (operator.neg, round, math.floor, math.ceil, math.trunc):
    setattr(_Watched, f"__{_function.__name__}__", _unary(_function))
for _function in (int, float, hash):
    setattr(_Watched, f"__{_function.__name__}__", _conversion(_function))

_Whole, _Real = type("Size", (_Watched, int), {}), type("Ratio", (_Watched, float), {})
