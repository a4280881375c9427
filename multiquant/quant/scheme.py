"""A spec in its role, with every default filled in. `spec.scheme_of` makes one."""

import dataclasses
import math
from typing import Literal, TypeAlias

# When a quantizer's range changes.
#   fixed     Never.
#   per_call  It is measured on each tensor.
#   running   Each training call moves it.
#   once      The first data sets it.
#   learned   The first data sets it, and the optimizer then trains it.
RangeUpdate: TypeAlias = Literal["fixed", "per_call", "running", "once", "learned"]


@dataclasses.dataclass(frozen=True)
class Scheme:
    """It holds plain values only, since compilers read them. The flags are those of its `formats.Format`."""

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

    @property
    def is_symmetric(self) -> bool:
        """Whether the negative of every code is a code too."""
        return self.qmin == -self.qmax

    @property
    def is_static_per_tensor(self) -> bool:
        """Whether one scale, known before the data comes, serves the whole tensor."""
        return self.granularity == "tensor" and self.range_update != "per_call"

    @property
    def needs_data(self) -> bool:
        return not self.for_weights and self.range_update not in ("fixed", "per_call")


def scale_shape(scheme: Scheme, shape: tuple[int, ...] | None) -> tuple[int, ...] | None:
    """The shape of the scales of a tensor of `shape`, or None if `shape` does not tell.

    A `shape` of one axis gives only the channels.
    """
    if scheme.granularity == "tensor":
        return ()
    if shape is None or scheme.granularity == "token":
        return None
    if scheme.granularity == "channel":
        return shape[-1:]
    return (-(-math.prod(shape[:-1]) // scheme.group_size), 1, shape[-1]) if len(shape) > 1 else None
