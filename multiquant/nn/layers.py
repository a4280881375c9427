"""Layers without weights to quantize."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from .. import ops
from .._base import InvalidValue, checks, rng
from ..backend_api import Array, Tensor, backend_of, may_be_true, record, traced
from ..ops import layers, noise
from ..ops.elementwise import prelu
from .module import RUNTIME, TOOLS, Buffer, Module, Parameter


def parse_padding(padding: Any, axes: int) -> layers.Padding:
    if isinstance(padding, str):
        if padding.lower() not in ("valid", "same"):
            raise InvalidValue(f"padding must be 'valid', 'same' or numbers, but got {padding!r}.")
        return padding.lower()
    entries = tuple(padding) if isinstance(padding, (tuple, list)) else (padding,) * axes
    if len(entries) != axes:
        raise InvalidValue(
            f"padding must be one number, or a number or (before, after) for each of {axes} axes, but got {padding!r}."
        )
    pairs = (checks.per_axis(entry, "padding", 2, minimum=0) for entry in entries)
    return tuple((before, after) for before, after in pairs)


class ReLU(Module):
    """max(x, 0)."""

    def forward(self, x: Tensor) -> Tensor:
        return ops.relu(x)


class ReLU6(Module):
    """min(max(x, 0), 6)."""

    def forward(self, x: Tensor) -> Tensor:
        return ops.relu6(x)


class PReLU(Module):
    """x where x > 0, and weight * x elsewhere. It learns one slope, or one for each channel of the last axis."""

    def __init__(self, num_parameters: int = 1, *, init: float = 0.25) -> None:
        super().__init__()
        self.num_parameters = checks.whole(num_parameters, "num_parameters")
        self.init = checks.real(init, "PReLU's init", -math.inf)
        self.weight = Parameter(self._fresh_state()["weight"])

    def _fresh_state(self) -> dict[str, Array]:
        return {"weight": np.full(self.num_parameters, self.init)}

    def forward(self, x: Tensor) -> Tensor:
        return prelu(x, self.weight)


class Flatten(Module):
    """Flattens all axes except the batch axis."""

    def forward(self, x: Tensor) -> Tensor:
        return ops.flatten(x)


class GlobalAvgPool(Module):
    """The mean over all axes between the batch and the channels."""

    def forward(self, x: Tensor) -> Tensor:
        return layers.global_avg_pool(x)


class _Pool2d(Module):
    def __init__(
        self, kernel_size: int | Sequence[int], *, stride: int | Sequence[int] | None = None, padding: Any = "valid"
    ) -> None:
        super().__init__()
        self.kernel_size = checks.per_axis(kernel_size, "kernel_size", 2)
        self.stride = self.kernel_size if stride is None else checks.per_axis(stride, "stride", 2)
        self.padding = parse_padding(padding, 2)
        if not isinstance(self.padding, str) and (np.max(self.padding, axis=1) >= self.kernel_size).any():
            raise InvalidValue(
                f"padding={padding!r} would leave a window of {self.kernel_size} without values. Make it smaller."
            )


class MaxPool2d(_Pool2d):
    """The maximum of each window. `stride` defaults to `kernel_size`."""

    def forward(self, x: Tensor) -> Tensor:
        return layers.max_pool2d(x, size=self.kernel_size, stride=self.stride, padding=self.padding)


class AvgPool2d(_Pool2d):
    """The mean of each window. Explicit padding counts as zeros in the mean; "same" padding is left out of it."""

    def forward(self, x: Tensor) -> Tensor:
        return layers.avg_pool2d(x, size=self.kernel_size, stride=self.stride, padding=self.padding)


class Dropout(Module, TOOLS.DROPOUT):  # type: ignore[name-defined]
    """In training, zeroes each value with probability `p`, and scales the rest by 1 / (1 - p)."""

    def __init__(self, p: float = 0.5) -> None:
        super().__init__()
        self.p = checks.real(p, "Dropout's p", 0, 1)
        self.draws = Buffer(np.int64(rng.new_stream()))

    def forward(self, x: Tensor) -> Tensor:
        if traced(x):
            return record("dropout", x, self.draws, p=self.p)
        return run_dropout(x, self, "draws", self.p)


def next_count(owner: Module, name: str, live: Any) -> Tensor:
    """Add 1 to the counter variable `name` if `live` is true, and return the count."""
    count = RUNTIME.read(getattr(owner, name))
    if not may_be_true(live):
        return count
    count = count + (1 if isinstance(live, bool) else backend_of(count).cast(live, "int64"))
    owner._store(name, count)
    return count


def run_dropout(x: Tensor, owner: Module, counter: str, p: float) -> Tensor:
    live = owner._mode()
    return noise.dropout(x, next_count(owner, counter, live), live, p) if may_be_true(live) else x
