"""Searching one line of sizes: some axes share a size that runs from 1 up, and the others stay as in the example."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from fractions import Fraction
from typing import Any, TypeAlias

from ..size_watch import Decision
from .judge import Judge, Shapes

Axes: TypeAlias = tuple[tuple[int, int], ...]  # each is (the input's position, the axis)
Range: TypeAlias = tuple[int, int | None, int]

# If some decisions could not be followed, this many consecutive sizes have to show a period.
_WINDOW = 32
# Each residue is also traced at a size of at least this, to find a threshold that was not followed.
_FAR = 256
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
        places: The places of the decisions that were followed.
        is_known: Whether all decisions could be followed.
        has_pattern: Whether a period is known. Without one, only the sizes that were traced are accepted.
        end: The first threshold that is too large to trace. No size from there on is accepted.
    """

    judge: Judge
    axes: Axes
    stride: int
    period: int = 1
    thresholds: set[int] = dataclasses.field(default_factory=set)
    places: set[Any] = dataclasses.field(default_factory=set)
    is_known: bool = True
    has_pattern: bool = True
    end: int | None = None

    def __post_init__(self) -> None:
        index, axis = self.axes[0]
        self.example: int = self.judge.example[index][axis - 1] or 0
        self._follow(self.example)
        beyond = max(self.thresholds, default=0)
        if beyond > self.example and self.judge.can_afford(self.at(beyond)):
            self._follow(beyond)  # there, a `max` or `min` may pass on another size
        self.end = min((size for size in self.thresholds if not self.judge.can_afford(self.at(size))), default=None)

    @property
    def step(self) -> int:
        return math.lcm(self.stride, self.period)

    def at(self, size: int) -> Shapes:
        return resized(self.judge.example, self.axes, size)

    def _follow(self, start: int) -> None:
        step = 0
        # A quotient that is divided again has an even slope only in steps of the first division's period.
        while step != (step := self.step):
            for _, decision, slope in self._slopes(start, step):
                self.is_known &= decision.kind != "unknown"
                if decision.kind == "division":
                    self.period = math.lcm(self.period, Fraction(slope).limit_denominator(_LARGEST_SIZE).denominator)
                elif slope == 0:  # two sizes that grow together may still differ by their rounding
                    self.period = self.step
            if self.period > _LONGEST_PERIOD:
                self.period, self.has_pattern = 1, False
                return
        for (place, _), decision, slope in self._slopes(start, step):
            self.places.add(place)
            if decision.kind in ("order", "equality") and slope:
                turn = start + step - decision.value / slope
                self.thresholds |= {round(turn)} if 1 <= turn < _LARGEST_SIZE else set()

    def _slopes(self, start: int, step: int) -> Iterator[tuple[Any, Decision, float]]:
        """Each decision at one step above `start`, and by how much its value grows with the size."""
        near, far = (self.judge.watched(self.at(start + steps * step))[0].decisions for steps in (1, 2))
        for key, decision in near.items():
            if key in far and math.isfinite(decision.value):
                yield key, decision, (far[key].value - decision.value) / step

    def is_right(self, size: int) -> bool:
        return bool(self.judge.verdict(self.at(size)))

    def ranges(self) -> tuple[Range, ...]:
        """The sizes at which the graph is right. Between two right sizes of one residue, the others count as right."""
        if not (self.is_known and self.has_pattern):
            self._look_for_period()
        period, (index, axis) = self.period, self.axes[0]
        known = [size for shapes in self.judge.verdicts if shapes == self.at(size := shapes[index][axis - 1] or 0)]
        if not self.has_pattern:
            return _runs(filter(self.is_right, known))
        near = [size for size in self.thresholds if size < (self.end or _LARGEST_SIZE)]
        windows = [range(max(size - period, 1), size + period + 1) for size in (1, *near)]
        windows.append(range(self.example, self.example + period))
        sizes = sorted({*known, *itertools.chain(*windows)})
        far = max(2 * max(period, *near, 0), _FAR)
        far = far if self.judge.can_afford(self.at(far)) else max(*near, self.example, 0) + 2 * period
        found: list[Range] = []
        for residue in range(period):
            column = [size for size in sizes if size % period == residue]
            if far > column[-1] and self.judge.verdict(self.at(column[-1])) is not False:
                column.append(far + (residue - far) % period)
            column = _with_turns(column, period, self.is_right)
            for is_run, group in itertools.groupby(column, self.is_right):
                first, last = (run := list(group))[0], run[-1]
                beyond = self.end and max(last, self.end - 1 - (self.end - 1 - last) % period)
                found += [(first, beyond if last == column[-1] else last, period)] * is_run
        return _joined(found, period)

    def _look_for_period(self) -> None:
        start = max(self.example, _WINDOW)
        verdicts = [self.is_right(size) for size in (*range(1, _WINDOW), *range(start, start + _WINDOW))][-_WINDOW:]
        periods = [n for n in range(1, _WINDOW // 2 + 1) if verdicts[n:] == verdicts[:-n]]
        if periods:
            self.period = math.lcm(self.period, periods[0])
        elif math.lcm(self.period, self.stride) > _WINDOW // 2:
            self.period = math.lcm(self.period, self.stride)
        else:
            self.has_pattern = False


def _runs(sizes: Iterable[int]) -> tuple[Range, ...]:
    groups = itertools.groupby(enumerate(sorted(set(sizes))), lambda pair: pair[1] - pair[0])
    return tuple((run[0][1], run[-1][1], 1) for run in (list(group) for _, group in groups))


def _joined(ranges: Sequence[Range], period: int) -> tuple[Range, ...]:
    """The same sizes in fewer ranges, where that is easy."""
    ranges = sorted(ranges, key=lambda item: item[0])
    if all(last for _, last, _ in ranges):
        runs = _runs(size for first, last, step in ranges for size in range(first, (last or 0) + 1, step))
        return min(runs, tuple(ranges), key=len)
    if len(ranges) <= period and period % len(ranges) == 0 and not any(last for _, last, _ in ranges):
        step, first = period // len(ranges), ranges[0][0]
        if [item[0] for item in ranges] == list(range(first, first + period, step)):
            return ((first, None, step),)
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
