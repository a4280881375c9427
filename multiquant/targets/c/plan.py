"""A model as calls of the C kernels, before it has places in the arena or any text."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...backend_api import Array
from ...integer.program import Value
from ...quant.codes import code_dtype

Sizes = tuple[int, ...]
# By the field names of a struct in `kernels/`: numbers, Places, Tables, and the Fields of inner structs.
Fields = dict[str, Any]


@dataclasses.dataclass(frozen=True, eq=False)
class Block:
    """Bytes in the arena."""

    size: int


@dataclasses.dataclass(frozen=True)
class Place:
    block: Block
    offset: int = 0


@dataclasses.dataclass(frozen=True, eq=False)
class Table:
    """Constants in flash.

    Attributes:
        most_bytes: Its size with the least favourable ranges. It is 0 for weights, which `Storage` counts.
        weight_sums: For a bias, the sums by which the portable kernels correct it.
    """

    items: Array
    most_bytes: int
    weight_sums: Array | None = None


@dataclasses.dataclass(frozen=True)
class Codes:
    """A value in the arena. Unsigned codes are stored as signed ones, so they move down by half their dtype's span."""

    value: Value
    block: Block
    shape: Sizes
    strides: Sizes  # in bytes

    @classmethod
    def new(cls, value: Value, shape: Sequence[int]) -> "Codes":
        width = width_of(value)
        return cls(value, Block(math.prod(shape) * width), tuple(shape), strides_of(shape, width))

    @property
    def width(self) -> int:
        return width_of(self.value)

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def is_contiguous(self) -> bool:
        axes = zip(self.shape, self.strides, strides_of(self.shape, self.width), strict=True)
        return all(size == 1 or stride == wanted for size, stride, wanted in axes)

    def stored(self, code: Any) -> Any:
        return code - 2 ** (8 * self.width - 1) * self.value.dtype.startswith("u")

    @property
    def zero_point(self) -> int:
        return self.stored(self.value.zero_point)

    @property
    def limits(self) -> Fields:
        return {"low": self.stored(self.value.qmin), "high": self.stored(self.value.qmax)}

    @property
    def tensor(self) -> Fields:
        place = {"at": Place(self.block), "bytes": self.width, "zero_point": self.zero_point}
        return place | self.limits | {"is_binary": self.value.binary}

    def transposed(self, order: Sequence[int]) -> "Codes":
        shape, strides = (tuple(x[axis] for axis in order) for x in (self.shape, self.strides))
        return dataclasses.replace(self, shape=shape, strides=strides)


@dataclasses.dataclass(frozen=True)
class Call:
    """`needs` has the values of the macros that the kernel reads. A file defines each as the largest of any call."""

    kernel: str
    fields: Fields
    needs: dict[str, int] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True, eq=False)
class Task:
    """The calls of one step.

    Attributes:
        writes: Its results, and then its scratch memory.
        leads: For each input that the first result may overlap, by how many bytes that has to start below it.
    """

    title: str
    calls: Sequence[Call]
    reads: Sequence[Block]
    writes: Sequence[Block]
    leads: dict[Block, int] = dataclasses.field(default_factory=dict)


def width_of(value: Value) -> int:
    return min(np.dtype(value.dtype).itemsize, 4)


def strides_of(shape: Sequence[int], width: int = 1) -> Sizes:
    return tuple(width * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def broadcast_strides(shape: Sequence[int], to: Sequence[int]) -> Sizes:
    own = [stride * (size > 1) for size, stride in zip(shape, strides_of(shape), strict=True)]
    return (*[0] * (len(to) - len(shape)), *own)


def constants(values: Any, most_bytes: int | None = None) -> Fields:
    """The narrowest type that holds the values, and only one of them if all are equal."""
    given = np.asarray(values).ravel()
    items = given[:1] if (given == given[0]).all() else given
    items = items.astype(code_dtype(min(int(items.min()), -1), int(items.max())))  # the kernels read only signed ones
    table = Table(items, given.nbytes if most_bytes is None else most_bytes)
    return {"items": table, "bytes": items.itemsize, "step": len(items) > 1}


def merged_axes(shape: Sequence[int], *strides: Sequence[int]) -> list[list[int]]:
    """From the innermost, each axis's size and strides. Axes that one loop can cover become one."""
    axes: list[list[int]] = []
    for size, *steps in reversed(list(zip(shape, *strides, strict=True))):
        if axes and steps == [axes[-1][0] * step for step in axes[-1][1:]]:
            axes[-1][0] *= size
        elif size > 1:
            axes.append([size, *steps])
    return axes


def walk(axes: Sequence[Sequence[int]]) -> Fields:
    rows = np.array([[*axis, 0, 0][:4] for axis in axes], np.int32).ravel()
    return {"axes": Table(rows, rows.nbytes) if axes else 0, "rank": len(axes)}


def walking(kernel: str, fields: Fields, **walks: Sequence[Sequence[int]]) -> Call:
    most = max(1, *map(len, walks.values()))
    return Call(kernel, fields | {name: walk(axes) for name, axes in walks.items()}, {"MOST_AXES": most})
