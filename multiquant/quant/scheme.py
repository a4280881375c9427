"""`Scheme`: a spec resolved for weights or for activations, with every default filled in by `spec.scheme_of`."""

import dataclasses
import math
from typing import Literal, TypeAlias

from .elements import Element

# When a quantizer's range changes.
#   fixed     Never.
#   per_call  At every call, from that call's tensor alone (dynamic quantization).
#   running   At every training call, blended with the earlier range.
#   once      Once, from the first data.
#   learned   Initialized from the first data, and then trained by the optimizer (LSQ).
RangeUpdate: TypeAlias = Literal["fixed", "per_call", "running", "once", "learned"]


@dataclasses.dataclass(frozen=True)
class Scheme:
    """A quantizer's resolved settings, as plain values that compilers can read. `formats.Format` has the flags.

    The codes of a float format are the values of its `element`. A block format has the granularity "group" for
    weights, and "block", along the last axis, for activations.
    """

    format: str
    bits: int
    qmin: int
    qmax: int
    granularity: str
    group_size: int
    rule: str
    rule_args: tuple[float, ...]
    stochastic: bool
    pow2: bool
    for_weights: bool
    range_update: RangeUpdate
    is_affine: bool
    is_binary: bool
    has_zero_point: bool
    is_fusable: bool  # whether the fused training kernels implement it
    element: Element | None = None
    block_scale: str = ""

    @property
    def is_symmetric(self) -> bool:
        """Whether the code range is symmetric around 0."""
        return self.qmin == -self.qmax

    @property
    def is_static_per_tensor(self) -> bool:
        """Whether the whole tensor has whole-number codes, with a single scale that is known before inference."""
        return self.granularity == "tensor" and self.range_update != "per_call" and self.element is None

    @property
    def has_accumulator(self) -> bool:
        """Whether a layer with such weights can sum whole numbers, with one scale for each output."""
        return self.granularity != "group" and self.element is None

    @property
    def needs_data(self) -> bool:
        return not self.for_weights and self.range_update not in ("fixed", "per_call")


def scale_shape(scheme: Scheme, shape: tuple[int, ...] | None) -> tuple[int, ...] | None:
    """The shape of the scales of a tensor of `shape`, or None if `shape` does not tell.

    A 1-D `shape` is just the number of channels.
    """
    if scheme.granularity == "tensor":
        return ()
    if shape is None or scheme.granularity in ("token", "block"):
        return None
    if scheme.granularity == "channel":
        return shape[-1:]
    return (-(-math.prod(shape[:-1]) // scheme.group_size), 1, shape[-1]) if len(shape) > 1 else None
