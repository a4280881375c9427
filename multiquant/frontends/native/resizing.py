"""The frameworks' resizing, written with a graph's operations. `channels` is the axis of the activations' channels."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ... import ops
from ...backend_api import Tensor
from . import shapes
from .layers import with_channels_last
from .recorder import Missing


def resize(x: Tensor, sizes: Any, factors: Sequence[float], channels: int, mode: str, **options: bool) -> Tensor:
    """To these sizes or, if they are None, by these factors. `mode` and `options` are those of `ops.resize`."""

    def resized(x: Tensor) -> Tensor:
        if x.ndim not in (3, 4):
            raise Missing(f"of a tensor with {x.ndim} axes")
        if sizes is None and mode.startswith("nearest") and not np.mod(factors, 1).any():
            return ops.upsample(x, list(map(int, factors)))
        wanted = np.multiply(x.shape[1:-1], factors) if sizes is None else np.array(shapes.whole_numbers(sizes))
        if (wanted % 1).any():  # the frameworks then place pixels by the factor, and not by the sizes
            raise Missing(f"by the factors {list(factors)}, which give no whole size (pass size= instead)")
        if x.ndim == 4:
            return ops.resize(x, wanted.astype(int).tolist(), mode=mode, **options)
        return ops.resize(x[:, None], (1, int(wanted[0])), mode=mode, **options)[:, 0]

    return with_channels_last(resized, x, channels)


def scaled_sizes(x: Tensor, factors: Sequence[float]) -> list[int]:
    """The spatial sizes of a channels-first tensor, times the factors and rounded down."""
    pairs = zip(shapes.lengths(x)[2:], x.shape[2:], factors, strict=True)
    return [int((watched if factor % 1 else size) * factor) for watched, size, factor in pairs]
