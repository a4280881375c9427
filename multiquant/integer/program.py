"""An integer program, as plain data. docs/integers.md defines each operation."""

import dataclasses
from typing import Any

from ..backend_api import Array


@dataclasses.dataclass(frozen=True)
class Value:
    """A tensor of codes from `qmin` to `qmax`, which stand for (code - zero_point) * scale.

    Indices for an embedding have no scale. `shape` is the example's, with None for the batch.
    """

    name: str
    shape: tuple[int | None, ...]
    dtype: str
    scale: float | None
    zero_point: int
    qmin: int
    qmax: int
    binary: bool = False  # whether the only codes are -1 and 1

    @property
    def _max_offset(self) -> int:
        """The largest distance of a code from the zero point."""
        return max(self.qmax - self.zero_point, self.zero_point - self.qmin)


@dataclasses.dataclass(frozen=True, eq=False)
class Step:
    """One operation on the values that `inputs` names. `attrs` and `arrays` hold no floats."""

    name: str
    op: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attrs: dict[str, Any]
    arrays: dict[str, Array]
    node: str = ""  # the name of the graph node that this step was lowered from

    def __repr__(self) -> str:
        arrays = {name: f"{x.dtype}{list(x.shape)}" for name, x in self.arrays.items()}
        return f"Step({self.name!r}, {self.op!r}, {self.inputs} -> {self.outputs}, attrs={self.attrs}, arrays={arrays})"


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    steps: tuple[Step, ...]
    values: dict[str, Value]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
