"""The geometry of a convolution or a pool, and how far its result may overlap its input."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...ops.layers import explicit_padding
from .plan import Codes


@dataclasses.dataclass(frozen=True)
class Window:
    """As in kernels/window.c."""

    batch: int
    height: int
    width: int
    channels: int
    out_height: int
    out_width: int
    out_channels: int
    kernel_height: int
    kernel_width: int
    stride_down: int
    stride_across: int
    dilation_down: int
    dilation_across: int
    pad_top: int
    pad_left: int
    groups: int

    @property
    def pixels(self) -> int:
        return self.batch * self.out_height * self.out_width

    def lead(self, x: Codes, y: Codes, at_once: int = 1, reads_first: bool = False) -> int:
        """How far below the input the result must start, so that it overwrites only what has been read.

        The kernel takes `at_once` pixels at a time. If `reads_first`, it has all their inputs before it writes.
        """
        image, row, column = np.ix_(range(self.batch), range(self.out_height), range(self.out_width))
        top = np.maximum(row * self.stride_down - self.pad_top, 0)
        left = np.clip(column * self.stride_across - self.pad_left, 0, self.width)
        starts = ((image * self.height + top) * self.width + left).ravel() * self.channels * x.width
        still_needed = np.minimum.accumulate(np.append(starts, x.block.size)[::-1])[::-1]
        firsts = np.arange(0, self.pixels, at_once)
        ends = np.minimum(firsts + at_once, self.pixels)
        written = ends * self.out_channels * y.width
        return max(0, int((written - still_needed[ends if reads_first else firsts]).max()))


def window_of(x: Codes, y: Codes, kernel: Sequence[int], attrs: dict[str, Any]) -> Window:
    """`kernel` has a size for each spatial axis, and none for a dense layer."""
    if not kernel:
        rows = math.prod(x.shape[:-1])
        return Window(1, 1, rows, x.shape[-1], 1, rows, y.shape[-1], 1, 1, 1, 1, 1, 1, 0, 0, 1)
    stride, dilation = attrs["stride"], attrs.get("dilation", (1, 1))
    reach = tuple((size - 1) * gap + 1 for size, gap in zip(kernel, dilation, strict=True))
    before = [pair[0] for pair in explicit_padding(attrs["padding"], x.shape[1:-1], reach, stride)]

    def both(sizes: Sequence[Any], missing: int = 1) -> tuple[int, int]:
        return (missing, *sizes)[-2], sizes[-1]

    sizes = (x.shape[0], *both(x.shape[1:-1]), x.shape[-1], *both(y.shape[1:-1]), y.shape[-1])
    return Window(*sizes, *both(kernel), *both(stride), *both(dilation), *both(before, 0), attrs.get("groups", 1))
