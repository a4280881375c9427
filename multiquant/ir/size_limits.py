"""The input sizes at which a graph is right, for a graph that is right at more than one but not at all of them.

A graph's `size_limits` are alternatives. The inputs must meet all the rules of one alternative.
"""

import dataclasses
import functools
import operator
from collections.abc import Sequence
from typing import Any, TypeAlias

from .._base import InvalidValue
from ..backend_api import Shape
from ..ops.arguments import show


@dataclasses.dataclass(frozen=True)
class SizeRule:
    """The `axes` have one size, which lies in one of the `ranges`."""

    axes: tuple[tuple[int, ...], ...]  # each is (the input's position, the axis)
    ranges: tuple[tuple[int | None, ...], ...]  # each is (first, last, step), where a last of None means no end


Limits: TypeAlias = tuple[tuple[SizeRule, ...], ...]


class WrongSize(InvalidValue):
    """The graph would give other results than the model that it was traced from."""


def as_tuples(limits: Limits) -> tuple[Any, ...]:
    """The form that `check` and `allows` take, which compiled code can hold."""
    return tuple(tuple((rule.axes, rule.ranges) for rule in rules) for rules in limits)


def in_ranges(size: int, ranges: Sequence[Any]) -> bool:
    return any([first <= size <= (last or size) and (size - first) % step == 0 for first, last, step in ranges])


def allows(limits: Sequence[Any], shapes: Sequence[Shape]) -> bool:
    return len(limits) == 0 or any([all([_meets(shapes, axes, ranges) for axes, ranges in rules]) for rules in limits])


def allows_all(limits: Sequence[Any], shapes: Sequence[Shape]) -> bool:
    """Whether shapes are allowed whatever size takes the place of each None."""

    def is_met(axes: Sequence[Any], ranges: Sequence[Any]) -> bool:
        is_open = any(shapes[index][axis] is None for index, axis in axes)
        return len(axes) == 1 and (1, None, 1) in ranges if is_open else _meets(shapes, axes, ranges)

    return not limits or any(all(is_met(*rule) for rule in rules) for rules in limits)


def _meets(shapes: Sequence[Shape], axes: Sequence[Any], ranges: Sequence[Any]) -> bool:
    sizes: list[Any] = [shapes[index][axis] for index, axis in axes]
    known = [size for size in sizes if isinstance(size, int)]  # in a framework's graph, a size may be unknown
    return all([size == known[0] and in_ranges(size, ranges) for size in known])


def refuses(limits: Sequence[Any], shapes: Sequence[Any]) -> Any:
    """`not allows`, as a tensor if some sizes are tensors, as in a TensorFlow graph."""
    refused: Any = len(limits) > 0
    for rules in limits:
        is_met: Any = True
        for axes, ranges in rules:
            size, *others = [shapes[index][axis] for index, axis in axes]
            fits: Any = False
            for first, last, step in ranges:
                fits |= (size >= first) & (size <= (last or size)) & ((size - first) % step == 0)
            is_met = functools.reduce(operator.and_, [size == other for other in others], is_met & fits)
        refused &= is_met ^ True
    return refused


def check(limits: Sequence[Any], shapes: Sequence[Shape], examples: Sequence[Shape]) -> None:
    if not allows(limits, shapes):
        raise WrongSize(
            f"This model cannot take {_listed(shapes)}, because the model that it was traced from computes "
            f"differently there than on the example {_listed(examples)}. The nearest that this model takes is "
            f"{_listed(_nearest(limits, shapes))}. Pad or crop the input, or trace again with an example of its size."
        )


def _listed(shapes: Sequence[Shape]) -> str:
    return " and ".join(map(show, shapes))


def _nearest(limits: Sequence[Any], shapes: Sequence[Shape]) -> list[Shape]:
    candidates = []
    for rules in limits:
        changed, distance = [list(shape) for shape in shapes], 0
        for axes, ranges in rules:
            given = {(index, axis): size for index, axis in axes if isinstance(size := shapes[index][axis], int)}
            wanted = max(given.values(), default=1)
            near = [min(max(wanted + (first - wanted) % step, first), last or 2**62) for first, last, step in ranges]
            size = min((abs(size - wanted), -size, size) for size in near)[-1]
            for (index, axis), old in given.items():
                changed[index][axis], distance = size, distance + abs(size - old)
        candidates.append((distance, list(map(tuple, changed))))
    return min(candidates, key=lambda candidate: candidate[0])[1]


def validate(limits: Limits, examples: Sequence[Shape]) -> None:
    """Check limits that were read from a file."""
    axes = {(index, axis) for index, shape in enumerate(examples) for axis in range(1, len(shape))}
    for rule in (rule for rules in limits for rule in rules):
        are_ranges = all(len(x) == 3 and None not in x[::2] and all(n is None or n > 0 for n in x) for x in rule.ranges)
        if not (are_ranges and rule.ranges and rule.axes and axes.issuperset(rule.axes)):
            raise InvalidValue("its size_limits have an impossible range, or an axis that no input has")
