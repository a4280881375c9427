"""How far one backend's arrays are from the reference's, and how far they may be. docs/backends.md has the bounds."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from ...backend_api import Array

# An array may be off by this share of its size, plus NOISE_FACTOR times what a nudge does to it on the reference.
BOUNDS = {"outputs": 1e-4, "gradients": 1e-3, "state": 1e-4}
NOISE_FACTOR = 4.0
# The relative size of a nudge. It is some 100 times float32's rounding error, so it tips every value that rounding can.
NUDGE = 3e-5
# A gradient or a mean that cancels to 0 is all rounding error, so it is measured against the node's other arrays too.
_SHARE_OF_NODE = 0.01
# Backends differ in whether they keep denormal numbers.
_SMALLEST_SIZE = 1e-30


class Key(NamedTuple):
    kind: str  # a key of BOUNDS
    node: str | None  # None for the model as a whole
    what: str  # as a message names it
    place: int | None  # among the results or the pins; None for a variable


Arrays = dict[Key, Array]


@dataclasses.dataclass(frozen=True)
class Expected:
    array: Array
    size: float
    allowed: float  # as a share of `size`


@dataclasses.dataclass(frozen=True)
class Difference:
    key: Key
    share: float  # of the expected size; infinite if `mismatch` is set
    allowed: float
    mismatch: str | None = None  # what is wrong, if no number can say it

    @property
    def is_allowed(self) -> bool:
        return self.share <= self.allowed


def nudge_factors(x: Array, trial: int) -> Array:
    """Factors near 1. Equal values get equal ones, so ties stay ties. Trials 2n and 2n + 1 go opposite ways."""
    if x.dtype.kind != "f":
        return np.ones_like(x)
    noise = np.sin(x.astype(np.float32).view(np.uint32) * (trial // 2 + 1.0))
    return np.asarray(1 + NUDGE * (-1) ** trial * noise, np.float32)


def expectations(arrays: Arrays, nudged: Iterable[Arrays]) -> dict[Key, Expected]:
    noise: dict[Key, float] = defaultdict(float)
    for trial in nudged:
        for key in arrays.keys() & trial.keys():
            if trial[key].shape == arrays[key].shape:
                noise[key] = max(noise[key], _distance(trial[key], arrays[key]))
    of_node: dict[tuple[str, str | None], float] = defaultdict(float)
    for key, x in arrays.items():
        if key.kind != "outputs" and x.dtype.kind == "f":
            of_node[key.kind, key.node] = max(of_node[key.kind, key.node], _distance(x, 0))
    found = {}
    for key, x in arrays.items():
        size = max(_distance(x, 0), _SHARE_OF_NODE * of_node[key.kind, key.node], _SMALLEST_SIZE)
        bound = BOUNDS[key.kind] if x.dtype.kind == "f" else 0.0
        found[key] = Expected(x, size, bound + NOISE_FACTOR * noise[key] / size)
    return found


def _distance(a: Array, b: Array | float) -> float:
    """The Euclidean distance, over the places where both are finite."""
    gaps = np.subtract(a, b, dtype=np.float64)
    return float(np.linalg.norm(gaps[np.isfinite(gaps)]))


def differences(arrays: Arrays, expected: dict[Key, Expected]) -> Iterator[Difference]:
    """A kind that only one side has is left out, since NumPy has no gradients."""
    kinds = {key.kind for key in arrays} & {key.kind for key in expected}
    for key in (key for key in expected | arrays if key.kind in kinds):
        if key not in arrays or key not in expected:
            yield Difference(key, math.inf, 0.0, f"exists only {'here' if key in arrays else 'on the reference'}")
        elif mismatch := _mismatch(arrays[key], expected[key].array):
            yield Difference(key, math.inf, 0.0, mismatch)
        else:
            wanted = expected[key]
            yield Difference(key, _distance(arrays[key], wanted.array) / wanted.size, wanted.allowed)


def _mismatch(x: Array, wanted: Array) -> str | None:
    if x.shape != wanted.shape or (x.dtype.kind == "f") != (wanted.dtype.kind == "f"):
        return f"is {x.dtype} of shape {x.shape}, and not {wanted.dtype} of shape {wanted.shape}"
    odd = ~(np.isfinite(x) & np.isfinite(wanted))
    return None if np.array_equal(x[odd], wanted[odd], equal_nan=True) else "has NaN or infinity in other places"
