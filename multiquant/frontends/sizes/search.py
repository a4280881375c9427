"""Finding the input sizes at which a graph is right.

First, a few traces at larger sizes tell whether one graph can serve them. Then a watched trace tells whether the model
decides anything by its sizes. Most models do not, and their graphs are free. For the others, each axis is searched.
"""

import contextlib
import dataclasses
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from ..._base import Error
from ...backend_api import Shape, is_float
from ...ir import signature, size_limits
from ...ir.graph import Graph
from ...ir.size_limits import Limits, SizeRule, in_ranges
from ...passes.generalize import CannotTake, Mismatch, fixed, resized_inputs, with_free_sizes
from ..size_watch import Decision
from ..tracer import Trace, merged
from .judge import Judge, Shapes, TraceAt
from .lengths import Lengths, NoTable
from .lines import Axes, Line, resized

_MIXED_TRIALS = 16


def general_graph(traces: Sequence[Trace], trace_at: TraceAt) -> tuple[Trace, Graph]:
    """The first of the example's traces as the graph has it, and that graph, for as many sizes as it is right at."""
    graph = _without_tables(traces, trace_at)
    ops = [node.operation for node in graph.nodes]
    if graph.fixed_size and any(
        op.multiplies_matrices or op.attends or op.scales_rows or op.takes_indices for op in ops
    ):
        for probes in _other_lengths(graph):
            with contextlib.suppress(NoTable, Mismatch, Error):
                tried = [*traces, *(trace_at(shapes, None) for shapes in probes)]
                if not (found := _with_tables(tried, trace_at))[1].fixed_size:
                    return found
    return traces[0], graph


def _other_lengths(graph: Graph) -> Iterator[list[Sequence[Shape]]]:
    """Sets of input shapes to trace at. The later ones are for an example that is near its model's longest."""
    example = [node.shape[1:] for node in graph.inputs]
    for first, second in (
        (lambda size: 2 * size, lambda size: 3 * size + 1),
        (lambda size: 2 * size, lambda size: 4 * size),
        (lambda size: max(size // 2, 2), lambda size: max(size - 1, 2)),
    ):
        probes = [resized_inputs(graph, resize) for resize in (first, second)]
        if example not in probes:
            # An image's last axis is that of the second probe, which tells its height and width apart.
            grown = [
                [axis for axis, size in enumerate(new) if size != old[axis]]
                for old, new in zip(example, probes[0], strict=True)
            ]
            oblong = [
                tuple(
                    wide[i] if len(axes) > 1 and i == axes[-1] and is_float(node.dtype) else size
                    for i, size in enumerate(shape)
                )
                for node, axes, shape, wide in zip(graph.inputs, grown, *probes, strict=True)
            ]
            yield [*probes, *[oblong] * (oblong != probes[0])]


def _with_tables(traces: Sequence[Trace], trace_at: TraceAt) -> tuple[Trace, Graph]:
    lengths = Lengths(traces, trace_at)
    traces = list(map(lengths.rewritten, traces))
    search = _Search(Judge(graph := merged(traces), traces, lengths.trace_at))
    apart = search.verdicts_apart()
    if False in apart or search.broadcasts_wrongly(trace_at) or search.is_needed():
        graph = search.limited_graph(are_tied=apart == {None})
    return traces[0], graph


def _without_tables(traces: Sequence[Trace], trace_at: TraceAt) -> Graph:
    traces, count, wrong_at = list(traces), len(traces), list[Any]()

    def merge_in(shapes: Sequence[Shape]) -> Graph:
        try:
            traces.append(trace_at(shapes, None))
            return merged(traces)
        except (Mismatch, Error) as problem:
            if not isinstance(problem, CannotTake):
                wrong_at.append(tuple(shapes))
                del traces[count:]
            raise

    graph = with_free_sizes(merged(traces), merge_in)
    if graph.fixed_size:
        return graph
    search = _Search(judge := Judge(graph, traces, trace_at))
    if wrong_at:
        judge.verdicts |= dict.fromkeys(wrong_at, False)
        return search.limited_graph() if search.axes else fixed(merged(traces[:count]), None)
    return search.limited_graph() if search.axes and (search.is_needed() or search.slips_at_one(trace_at)) else graph


class _Search:
    def __init__(self, judge: Judge) -> None:
        self._judge, self._stride = judge, _total_stride(judge.graph)
        inputs, accepted = judge.graph.inputs, signature.accepted(judge.graph)[1]
        free = [
            (index, axis) for index, shape in enumerate(accepted) for axis in range(1, len(shape)) if not shape[axis]
        ]
        # The last axis of a (batch, n) input holds either a signal of any length, or features that a layer fixes.
        flat = [
            (index, axis) for index, axis in free if len(inputs[index].shape) == 2 and is_float(inputs[index].dtype)
        ]
        for axes in _grouped(flat, self._size):
            if not judge.runs(resized(judge.example, axes, 2 * self._size(axes[0]))):
                free = [axis for axis in free if axis not in axes]
        self.axes: Axes = tuple(free)

    def _size(self, axis: tuple[int, int]) -> int:
        return self._judge.example[axis[0]][axis[1] - 1] or 0

    def _rank(self, axis: tuple[int, int]) -> int:
        """The axis's place among the free axes of its input."""
        return sum(other[0] == axis[0] and other < axis for other in self.axes)

    def _each(self, size_for: Callable[[int, int], int]) -> Shapes:
        """The shapes with `size_for(the example's size, the axis's rank)` on each free axis."""
        shapes = self._judge.example
        for axis in self.axes:
            shapes = resized(shapes, (axis,), size_for(self._size(axis), self._rank(axis)))
        return shapes

    def is_needed(self) -> bool:
        judge, unit = self._judge, math.lcm(self._stride, 2)
        even_and_oblong = self._each(lambda size, rank: (-(-size // unit) + 1 + rank) * unit)
        for shapes in (even_and_oblong, self._each(lambda size, rank: 2 * size)):
            watch, is_right = judge.watched(shapes)
            if watch.decisions or (not is_right and judge.verdict(shapes) is not None):
                return True
            if is_right:
                break
        else:
            return True
        if not watch.was_read:
            return False
        # A size that went into NumPy or `math` was not followed, so try both ends.
        ends = (self._each(lambda size, rank: self._stride * (1 + rank)), self._each(_much_larger))
        return any(judge.verdict(shapes) is False for shapes in ends if judge.can_afford(shapes))

    def verdicts_apart(self) -> set[bool | None]:
        """Those at which one free axis alone is a little shorter than in the example."""
        judge = self._judge
        return {judge.verdict(resized(judge.example, (axis,), max(self._size(axis) - 1, 2))) for axis in self.axes}

    def broadcasts_wrongly(self, trace_at: TraceAt) -> bool:
        """Whether inputs that had one length by chance share their positions, which a length of 1 would not refuse."""
        judge = self._judge
        for axis in (
            axis for axis in self.axes if any(x != axis and self._size(x) == self._size(axis) for x in self.axes)
        ):
            shorter, single = (resized(judge.example, (axis,), size) for size in (max(self._size(axis) - 1, 2), 1))
            if judge.verdict(shorter) is None and judge.runs(single):
                with contextlib.suppress(Error):
                    trace_at(shorter, None)
                    if judge.verdict(single) is False:
                        return True
        return False

    def slips_at_one(self, trace_at: TraceAt) -> bool:
        """Whether a graph that fails on an oblong input is wrong where a feature map has one row, which broadcasts."""
        judge = self._judge
        for axis in self.axes:
            longer = resized(judge.example, (axis,), self._size(axis) + 2 * self._stride)
            single = resized(judge.example, (axis,), self._stride)
            if not judge.runs(longer) and judge.runs(single):
                with contextlib.suppress(Error):
                    trace_at(longer, None)
                    if judge.verdict(single) is False:
                        return True
        return False

    def limited_graph(self, are_tied: bool = False) -> Graph:
        """Search with ever fewer axes tied together: all of one size, those that inputs have in common, and none.

        Args:
            are_tied: Whether the graph itself refuses other sizes on axes that had one size in the example.
        """
        judge, is_surprising = self._judge, False in self._judge.verdicts.values()
        own = judge.refuse_new_decisions()
        keys = (self._size, lambda axis: (self._size(axis), self._rank(axis)), lambda axis: axis)
        partitions = list(dict.fromkeys(_grouped(self.axes, key) for key in keys[: 1 if are_tied else None]))
        lines = {axes: Line(judge, axes, self._stride) for axes in dict.fromkeys(itertools.chain(*partitions))}
        are_followed = {place for place, _ in own} <= {place for line in lines.values() for place in line.places}
        for line in lines.values():
            line.is_known &= are_followed
            line.period = math.lcm(*(other.period for other in lines.values() if set(other.axes) <= set(line.axes)))
            line.is_known &= not is_surprising or line.period > 1 or bool(line.thresholds)
        ranges: dict[Axes, Any] = {}
        for axes, line in lines.items():
            # What was not followed has shown no effect while these axes grew together with others.
            line.is_known |= False not in judge.verdicts.values() and any(set(axes) < set(tied) for tied in ranges)
            ranges[axes] = line.ranges()
        limits: list[tuple[SizeRule, ...]] = []
        is_free = not any(line.end or not line.has_pattern for line in lines.values())
        for groups in partitions:
            chosen = [lines[axes] for axes in groups]
            can_mix = self._can_mix(chosen, own)
            limits += self._alternatives(chosen, ranges, can_mix)
            is_free &= can_mix
        if is_free and False not in judge.verdicts.values():
            return judge.graph
        if all(first == last for found in ranges.values() for first, last, _ in found) and _is_one_size(limits):
            return fixed(judge.graph, None)
        return dataclasses.replace(judge.graph, size_limits=tuple(limits))

    def _can_mix(self, lines: Sequence[Line], own: dict[Any, Decision]) -> bool:
        """Whether a few trials can tell if the graph is right at all mixtures of the lines' sizes.

        They can if each decision depends on one line, or if there is only a threshold, such as one on the area.
        """
        if len(lines) == 1 or not own:
            return True
        moved = [self._judge.own_decisions(line.at(line.example + line.step))[0] for line in lines]
        counts = {key: sum(made.get(key, old) != old for made in moved) for key, old in own.items()}
        varying = {(key[0], own[key].kind) for key, count in counts.items() if count}
        return max(counts.values()) < 2 or [kind for _, kind in varying] == ["order"]

    def _alternatives(self, lines: Sequence[Line], ranges: dict[Axes, Any], can_mix: bool) -> Limits:
        """Any mixture of the lines' sizes, if that holds. Otherwise each line alone."""
        own = tuple(SizeRule(line.axes, ranges[line.axes]) for line in lines)
        if len(own) == 1:
            return (own,)
        at_example = [SizeRule(line.axes, ((line.example, line.example, 1),)) for line in lines]
        alone = tuple((*at_example[:index], rule, *at_example[index + 1 :]) for index, rule in enumerate(own))
        if not can_mix:
            return alone
        if self._holds(own):
            return (own,)
        # A limit on the area still leaves a box, whose corner is the largest square.
        tied = [next(found for axes, found in ranges.items() if set(line.axes) <= set(axes)) for line in lines]
        box = tuple(SizeRule(line.axes, found) for line, found in zip(lines, tied, strict=True))
        return (box, *alone) if box != own and self._holds(box) else alone

    def _holds(self, rules: Sequence[SizeRule]) -> bool:
        """Try the corners and some mixtures of the rules' sizes."""
        judge, random = self._judge, np.random.default_rng(0)
        choices = [self._tried_sizes(rule) for rule in rules]
        corners = itertools.islice(itertools.product(*((sizes[0], sizes[-1]) for sizes in choices)), _MIXED_TRIALS)
        count = _MIXED_TRIALS if False in judge.verdicts.values() else 2
        mixtures = ([sizes[random.integers(len(sizes))] for sizes in choices] for _ in range(count))
        for sizes in itertools.chain(corners, mixtures):
            shapes = judge.example
            for rule, size in zip(rules, sizes, strict=True):
                shapes = resized(shapes, rule.axes, size)  # type: ignore[arg-type]
            if judge.can_afford(shapes) and judge.verdict(shapes) is False:
                return False
        limits = size_limits.as_tuples((tuple(rules),))
        wrong = (shapes for shapes, verdict in judge.verdicts.items() if verdict is False)
        return not any(size_limits.allows(limits, [(2, *shape) for shape in shapes]) for shapes in wrong)

    def _tried_sizes(self, rule: SizeRule) -> list[int]:
        index, axis = rule.axes[0]
        tried = {shapes[index][axis - 1] or 0 for shapes in self._judge.verdicts}
        return sorted(size for size in tried if in_ranges(size, rule.ranges))


def _much_larger(size: int, rank: int) -> int:
    """A multiple of at least 256 for an input's first free axis, and a small multiple for the others."""
    return 2 * size if rank else size * max(4, 256 // max(size, 1) + 1)


def _is_one_size(limits: Sequence[Sequence[SizeRule]]) -> bool:
    return all(len(rule.ranges) == 1 for rules in limits for rule in rules)


def _grouped(axes: Iterable[tuple[int, int]], key: Callable[[tuple[int, int]], Any]) -> tuple[Axes, ...]:
    groups = defaultdict(list)
    for axis in axes:
        groups[key(axis)].append(axis)
    return tuple(map(tuple, groups.values()))


def _total_stride(graph: Graph) -> int:
    """The distance between two input sizes at which all strides round alike."""
    strides: dict[Any, int] = defaultdict(lambda: 1)
    for node in graph.nodes:
        before = math.lcm(*(strides[x] for x in node.inputs if isinstance(x, str)))
        factor = math.gcd(before, *(node.attrs.get("factor") or (1,)))
        slices = node.attrs.get("index") if isinstance(node.attrs.get("index"), tuple) else ()
        steps = [item[2] or 1 for item in slices or () if isinstance(item, tuple)]
        strides[node.name] = before // factor * math.lcm(*node.attrs.get("stride", ()), *steps)
    total = math.lcm(*strides.values())
    # Strides that reshapes undo would add up, so no stride counts beyond the example's size.
    largest = max(size or 1 for node in graph.inputs for size in node.shape)
    return total if total <= max(largest, 64) else math.gcd(total, 64)
