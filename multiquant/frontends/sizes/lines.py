"""Searching one line of sizes: some axes share a size that runs from 1 up, and the others stay as in the example."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from typing import Any, TypeAlias

from .judge import Judge, Shapes
from .watch import Decision

Axes: TypeAlias = tuple[tuple[int, int], ...]  # each is (the input's position, the axis)
Range: TypeAlias = tuple[int, int | None, int]

# Every size up to the first is traced, and up to the second if the model's decisions are not all known.
_DENSE, _DENSE_IF_UNKNOWN = 12, 64
_LONGEST_PERIOD, _LARGEST_SIZE = 256, 2**20


def resized(shapes: Shapes, axes: Axes, size: int) -> Shapes:
    return tuple(
        tuple(size if (index, axis) in axes else old for axis, old in enumerate(shape, 1))
        for index, shape in enumerate(shapes)
    )


@dataclasses.dataclass
class Line:
    """What the model's decisions tell about a line. `stride` is the graph's total stride.

    Attributes:
        period: The model acts alike at sizes that are this far apart, unless a threshold lies between them.
        thresholds: The sizes at which a comparison turns.
        equalities: The places of the tests for equality that depend on this line's size.
        is_known: Whether all decisions could be followed.
        end: The first threshold that is too large to trace. No size from there on is accepted.
    """

    judge: Judge
    axes: Axes
    stride: int
    period: int = 1
    thresholds: set[int] = dataclasses.field(default_factory=set)
    equalities: set[Any] = dataclasses.field(default_factory=set)
    is_known: bool = True
    end: int | None = None

    def __post_init__(self) -> None:
        index, axis = self.axes[0]
        self.example: int = self.judge.example[index][axis - 1] or 0
        for _, decision, slope in self._slopes(self.stride):
            self.is_known &= decision.kind != "unknown"
            if decision.kind == "division":
                self.period = math.lcm(self.period, Fraction(slope).limit_denominator(_LARGEST_SIZE).denominator)
            elif slope == 0:  # two sizes that grow together may still differ by their rounding
                self.period = math.lcm(self.period, self.stride)
        if self.period > _LONGEST_PERIOD:
            self.thresholds.add(self.period)
            self.period, self.is_known = 1, False
        step = math.lcm(self.stride, self.period)
        for place, decision, slope in self._slopes(step):
            if decision.kind in ("order", "equality") and slope:
                turn = self.example + step - decision.value / slope
                self.thresholds |= {round(turn)} if 1 <= turn < _LARGEST_SIZE else set()
                self.equalities |= {place} if decision.kind == "equality" else set()
        self.end = min((size for size in self.thresholds if not self.judge.can_afford(self.at(size))), default=None)

    def at(self, size: int) -> Shapes:
        return resized(self.judge.example, self.axes, size)

    def _slopes(self, step: int) -> Iterator[tuple[Any, Decision, float]]:
        """Each decision at one step above the example, and by how much its value grows with the size."""
        near, far = (self.judge.watched(self.at(self.example + steps * step)).decisions for steps in (1, 2))
        for place, decision in near.items():
            if place in far and math.isfinite(decision.value):
                yield place, decision, (far[place].value - decision.value) / step

    def ranges(self) -> tuple[Range, ...]:
        """The sizes at which the graph is right. Between two right sizes of one residue, the others count as right."""

        def is_right(size: int) -> bool:
            return bool(self.judge.verdict(self.at(size)))

        dense = _DENSE if self.is_known else _DENSE_IF_UNKNOWN
        period = self.period if self.is_known else self._period_of(list(map(is_right, range(dense // 2, dense))))
        near = [size for size in self.thresholds if size < (self.end or _LARGEST_SIZE)]
        far = 2 * max(dense, period, *near)
        far = far if self.judge.can_afford(self.at(far)) else max(dense, *near, 0) + 2 * period
        windows = [range(1, dense + period), range(far, far + period)]
        windows += [range(max(size - period, 1), size + period + 1) for size in near]
        index, axis = self.axes[0]
        known = [size for shapes in self.judge.verdicts if shapes == self.at(size := shapes[index][axis - 1] or 0)]
        sizes = sorted({*known, *itertools.chain(*windows)})
        found: list[Range] = []
        for residue in range(period):
            column = _with_turns([size for size in sizes if size % period == residue], period, is_right)
            for is_run, group in itertools.groupby(column, is_right):
                first, last = (run := list(group))[0], run[-1]
                beyond = self.end and max(last, self.end - 1 - (self.end - 1 - last) % period)
                found += [(first, beyond if last == column[-1] else last, period)] * is_run
        return _joined(found, period)

    def _period_of(self, verdicts: list[bool]) -> int:
        """The period, given the verdicts at consecutive sizes. Without a sign of one, the line ends there."""
        for period in range(1, len(verdicts) // 2 + 1):
            if verdicts[period:] == verdicts[:-period]:
                return math.lcm(self.period, period)
        self.period = math.lcm(self.period, self.stride)
        if self.period < len(verdicts):
            self.end = min(self.end or _DENSE_IF_UNKNOWN, _DENSE_IF_UNKNOWN)
        return self.period


def _joined(ranges: Sequence[Range], period: int) -> tuple[Range, ...]:
    """Join ranges that together have a shorter step."""
    ranges = sorted(ranges, key=lambda item: item[0])
    if 1 < len(ranges) <= period and period % len(ranges) == 0:
        step, first, lasts = period // len(ranges), ranges[0][0], sorted(item[1] or 0 for item in ranges)
        ends_evenly = not any(lasts) or (lasts[0] and lasts == list(range(lasts[0], lasts[0] + period, step)))
        if ends_evenly and [item[0] for item in ranges] == list(range(first, first + period, step)):
            return ((first, lasts[-1] or None, step),)
    return tuple(ranges)


def _with_turns(sizes: Sequence[int], step: int, is_right: Callable[[int], bool]) -> list[int]:
    """The sizes, and between each two whose verdicts differ, the two neighbours at which the verdict turns."""
    found = set(sizes)
    for low, high in itertools.pairwise(sizes):
        while is_right(low) != is_right(high) and high - low > step:
            middle = low + (high - low) // step // 2 * step
            low, high = (middle, high) if is_right(middle) == is_right(low) else (low, middle)
            found.add(middle)
    return sorted(found)
