"""`Context`, from which the kernel of an integer step is built.

A kernel is made once, by a function of a `Context`. It is called as `kernel(record, *inputs)`, and its inputs and
results are codes minus their zero points. If `record` is not None, it receives the step's intermediate values.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from .._base import InvalidValue
from ..backend_api import Array, Function, Tensor, backend_of
from . import roundings
from .arithmetic import FLOAT32_WHOLE, Device, Requantizer, wide
from .program import Step, Value

_COMMON_ATTRS = (
    *("input_zero_points", "zero_point", "min", "max", "binary"),
    *("accumulator_bits", "rounding", "stored_zero_point"),
)
Record = dict[str, Any]


class Context:
    """A step, its input and result values, and the device to run on."""

    def __init__(self, device: Device, step: Step, values: Mapping[str, Value]) -> None:
        self.device, self.step, self.arrays, self.values = device, step, step.arrays, values
        self.inputs, self.result = [values[name] for name in step.inputs], values[step.outputs[0]]
        self.attrs = {key: value for key, value in step.attrs.items() if key not in _COMMON_ATTRS}
        self.layer = f"Layer {step.name!r}"
        self.rounding: str | None = step.attrs.get("rounding")
        self.stored_zero_point = float(step.attrs.get("stored_zero_point", 0))

    def requantizer(self, bounds: list[Any], multipliers: list[Array] | None = None, **options: Any) -> Function:
        if self.rounding is not None:
            return roundings.requantizer(self.device, self.step, span_of(self.result), options.get("bias", 0))
        multipliers = multipliers or [self.arrays["multiplier"]]
        limits = (*span_of(self.result), self.result.binary)
        return Requantizer(self.device, multipliers, self.arrays["shift"], bounds, limits, **options)

    def weights(self, name: str = "weight") -> Array:
        return self.arrays[name].astype(np.int32) - self.arrays[f"{name}_zero_point"]

    def lookup(self, name: str, first: int, zero_point: int, dtype: str = "float32") -> Function:
        """A function that looks up centred codes in the table `name`, whose entry 0 is for the centred code `first`."""
        table = self.device.constant(self.arrays[name].astype(np.int32) - zero_point, dtype)
        return lambda x: backend_of(x).take(table, backend_of(x).cast(x - float(first), "int64"))

    def check_count(self, count: int, bound: int) -> None:
        if count * max(bound * int(self.arrays["multiplier"]), 1 << int(self.arrays["shift"])) >= 2**62 or not count:
            raise InvalidValue(f"{self.step.name!r} cannot add up {count} values in 64 bits. Use another input size.")

    def check_int32(self, count: int, bound: int) -> None:
        if not 0 < count * max(bound, 128) < 2**31:
            raise InvalidValue(f"{self.step.name!r} cannot add up {count} values in 32 bits. Use another input size.")


def span_of(value: Value) -> tuple[int, int]:
    return value.qmin - value.zero_point, value.qmax - value.zero_point


def exact_product(a: Tensor, b: Tensor, bound: int) -> Tensor:
    return a * b if bound <= FLOAT32_WHOLE else wide(a) * wide(b)


Kernel = Callable[[Context], Function]
