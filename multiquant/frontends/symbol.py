"""What `forward` sees in place of tensors while it is traced."""

import abc
import dataclasses
import operator
import sys
from collections.abc import Iterator
from typing import Any, NoReturn

from .._base import InvalidAttribute, InvalidValue
from ..backend_api import Array, Function, Traced
from .call_sites import CallSites
from .size_watch import SizeWatch


@dataclasses.dataclass(eq=False)
class ModuleCall:
    """One call of a module."""

    path: str
    label: str  # as in Net.forward
    is_layer: bool  # whether one of the call's nodes is named after the module's path


class Owner(abc.ABC):
    """A tracer, which records the operations on its symbols. `stack` has the calls that are running."""

    def __init__(self, root: ModuleCall) -> None:
        self.read_sizes = False
        self.watch: SizeWatch | None = None
        self.stack, self.sites = [root], CallSites()

    @abc.abstractmethod
    def record(self, op: str, operands: tuple[Any, ...], attrs: dict[str, Any]) -> Any: ...

    def shape_of(self, symbol: "Symbol") -> tuple[int, ...]:
        """What `symbol.shape` gives."""
        return symbol.value.shape

    def watched_shape(self, symbol: "Symbol", depth: int = 1) -> tuple[int, ...]:
        """A shape for deciding something by its sizes. The code that decides is `depth` calls up."""
        shape = symbol.value.shape
        return shape if self.watch is None else self.watch.sizes_of(symbol, shape, sys._getframe(depth))

    def place(self) -> str:
        call = self.stack[-1]
        return call.label + (f" (module {call.path!r})" if call.path else "")

    def refuse(self, problem: str) -> NoReturn:
        raise InvalidValue(f"Cannot trace {self.place()}: {problem}.")


def _binary(op: str, swapped: bool = False, **attrs: Any) -> Function:
    def method(self: "Symbol", other: Any) -> Any:
        return self.record(op, (other, self) if swapped else (self, other), attrs)

    return method


def _in_place(op: str) -> Function:
    def method(self: "Symbol", other: Any) -> Any:
        result = self.record(op, (self, other), {})
        self.overwritten = True
        return result

    return method


def _unary(op: str) -> Function:
    return lambda self: self.record(op, (self,), {})


class Symbol(Traced):
    """A node's output or a variable. It carries a NumPy value, only to know shapes and dtypes."""

    # Make NumPy and TensorFlow leave `array * symbol` to the symbol.
    __array_ufunc__ = None
    __array_priority__ = 1000
    overwritten = False

    def __init__(self, tracer: Owner, name: str, value: Array, from_input: bool) -> None:
        self.tracer, self.name, self.value, self.from_input = tracer, name, value, from_input

    def record(self, op: str, operands: tuple[Any, ...], attrs: dict[str, Any]) -> Any:
        return self.tracer.record(op, operands, attrs)

    def refuse(self, problem: str) -> NoReturn:
        self.tracer.refuse(problem)

    @property
    def shape(self) -> tuple[int, ...]:
        self.tracer.read_sizes |= self.from_input
        return self.tracer.shape_of(self)

    @property
    def ndim(self) -> int:
        return self.value.ndim

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator["Symbol"]:
        return (self[index] for index in range(len(self)))

    def __repr__(self) -> str:
        return f"<traced {self.name}>"

    __add__, __radd__ = _binary("add"), _binary("add", True)
    __sub__, __rsub__ = _binary("subtract"), _binary("subtract", True)
    __mul__, __rmul__ = _binary("multiply"), _binary("multiply", True)
    __truediv__, __rtruediv__ = _binary("divide"), _binary("divide", True)
    __pow__, __rpow__ = _binary("power"), _binary("power", True)
    __matmul__, __rmatmul__ = _binary("matmul"), _binary("matmul", True)
    __and__, __rand__ = _binary("logical_and"), _binary("logical_and", True)
    __or__, __ror__ = _binary("logical_or"), _binary("logical_or", True)
    __lt__, __gt__ = _binary("compare", relation="<"), _binary("compare", True, relation="<")
    __le__, __ge__ = _binary("compare", relation="<="), _binary("compare", True, relation="<=")
    __eq__, __ne__ = _binary("compare", relation="=="), _binary("compare", relation="!=")
    __neg__, __invert__, __abs__ = _unary("negative"), _unary("logical_not"), _unary("abs")
    __iadd__, __isub__, __imul__, __itruediv__ = map(_in_place, ("add", "subtract", "multiply", "divide"))
    __hash__ = object.__hash__

    def __getitem__(self, index: Any) -> Any:
        items = list(index) if isinstance(index, tuple) else [index]
        if dots := [position for position, item in enumerate(items) if item is Ellipsis]:
            named = sum(item is not None and item is not Ellipsis for item in items)
            items[dots[0] : dots[0] + 1] = [slice(None)] * (self.ndim - named)
        return self.record("slice", (self,), {"index": tuple(map(self._index_item, items))})

    def _index_item(self, item: Any) -> Any:
        if isinstance(item, slice):
            start, stop, step = map(self._index_item, (item.start, item.stop, item.step))
            if step is not None and step < 1:
                self.refuse(f"it slices with a step of {step}, and torch has only positive steps")
            return start, stop, step
        if item is not None and (isinstance(item, Symbol) or getattr(item, "ndim", None) or isinstance(item, list)):
            self.refuse("it indexes with a tensor or a list. Use slices, ops.where or nn.Embedding")
        return None if item is None else operator.index(item)

    def __setitem__(self, index: Any, value: Any) -> NoReturn:
        self.refuse("it writes into a tensor, which TensorFlow cannot do. Use ops.where or ops.concat")

    def _read_values(self, *args: Any, **kwargs: Any) -> NoReturn:
        self.refuse(
            f"it reads the values of {self.name!r} in Python (as in `if x > 0`, float(x) or a call outside "
            "mq.ops), but a graph has to be the same for all values. Compute both cases, and pick with ops.where"
        )

    __bool__ = __float__ = __int__ = __index__ = __array__ = item = tolist = numpy = asnumpy = _read_values

    def __getattr__(self, name: str) -> NoReturn:
        raise InvalidAttribute(
            f"Cannot trace {self.tracer.place()}: it uses the tensor attribute .{name}, which is not the same on "
            "every backend. Use operators, slices, .shape, .ndim and the functions of mq.ops."
        )
