"""An integer program, as plain data. docs/integers.md defines each operation."""

import dataclasses
from typing import Any, Literal, TypeAlias

from ..backend_api import Array

# How a float input becomes a code: by the scale's reciprocal or by the scale, with ties to even unless it says so.
InputRounding: TypeAlias = Literal["multiply", "divide", "divide, ties away"]


@dataclasses.dataclass(frozen=True)
class Value:
    """A tensor of codes from `qmin` to `qmax`, which stand for (code - zero_point) * scale.

    Masks, indices and other whole numbers have no scale. `shape` is the example's, with None for the batch.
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
    """One operation on the values that `inputs` names. Only "float32" rounding has floats in `arrays`."""

    name: str
    op: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attrs: dict[str, Any]
    arrays: dict[str, Array]
    node: str = ""  # the name of the graph node that this step was lowered from
    # What only an exporter needs, such as the weight scales from which its runtime derives the multipliers.
    _hints: dict[str, Any] = dataclasses.field(default_factory=dict)
    body: tuple["Step", ...] = ()  # of a loop

    def __repr__(self) -> str:
        arrays = {name: f"{x.dtype}{list(x.shape)}" for name, x in self.arrays.items()}
        return f"Step({self.name!r}, {self.op!r}, {self.inputs} -> {self.outputs}, attrs={self.attrs}, arrays={arrays})"


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    steps: tuple[Step, ...]
    values: dict[str, Value]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    arithmetic: str | None = None  # the runtime whose bits the steps give
    input_rounding: InputRounding = "multiply"
