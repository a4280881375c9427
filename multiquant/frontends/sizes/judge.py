"""Whether a graph is right at one size of its inputs."""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from ..._base import Error
from ...backend_api import Array, Shape
from ...ir.graph import Graph
from ...ops.record import Scale
from ...passes.generalize import Mismatch, first_failing
from ..size_watch import Decision, SizeWatch
from ..tracer import Trace, merged

# Traces the model on a batch of two, with these per-sample shapes. It raises an Error if the model fails.
TraceAt: TypeAlias = Callable[[Sequence[Shape], SizeWatch | None], Trace]
Shapes: TypeAlias = tuple[Shape, ...]

# The values in the largest tensor, up to which a size is traced, and up to which two graphs are run.
MOST_TRACED, _MOST_COMPUTED = 2**24, 2**21


class Judge:
    """`graph` was merged from `traces`, of which the first is the example's.

    Attributes:
        verdicts: By per-sample shapes: True if the graph is right, False if it is wrong or the model fails, and None
            if the graph refuses those sizes anyway.
    """

    def __init__(self, graph: Graph, traces: Sequence[Trace], trace_at: TraceAt) -> None:
        self.graph, self._traces, self._trace_at = graph, traces, trace_at
        self.verdicts: dict[Shapes, bool | None] = {_shapes_of(trace.graph): True for trace in traces}
        self.example = _shapes_of(graph)
        self._watches: dict[Shapes, tuple[SizeWatch, bool]] = {}
        self._own: dict[Any, Decision] | None = None

    def verdict(self, shapes: Shapes) -> bool | None:
        if shapes not in self.verdicts:
            self.verdicts[shapes] = self._keeps_to_the_example(shapes) if self.runs(shapes) else None
        return self.verdicts[shapes]

    def watched(self, shapes: Shapes) -> tuple[SizeWatch, bool]:
        """A watch of the sizes that are not the example's, and whether the graph was right in that trace."""
        if shapes not in self._watches:
            watch = SizeWatch(self._traces[0].shapes)
            self._watches[shapes] = watch, self._is_right(shapes, watch)
        return self._watches[shapes]

    def refuse_new_decisions(self) -> dict[Any, Decision]:
        """Returns the model's own decisions on the example. From now on, a size at which it makes others is wrong.

        The search cannot know where those turn, as for the second comparison in `h == 20 and w == 28`.
        """
        made, is_right = self.own_decisions(self.example)
        self._own = made if is_right else None  # watching may disturb a model
        return made

    def own_decisions(self, shapes: Shapes) -> tuple[dict[Any, Decision], bool]:
        """The model's own decisions with all free sizes watched, and whether the graph is right there."""
        watch = SizeWatch(self._free_shapes)
        return watch.own, self._is_right(shapes, watch)

    @functools.cached_property
    def _free_shapes(self) -> dict[str, Shape]:
        """The example's shapes, with None for each size that followed the input's."""
        first, _, *larger = (trace.shapes for trace in self._traces)  # the second differs only in its batch
        return {
            name: tuple(
                size if all(other.get(name, ())[axis : axis + 1] == (size,) for other in larger) else None
                for axis, size in enumerate(shape)
            )
            for name, shape in first.items()
        }

    def _keeps_to_the_example(self, shapes: Shapes) -> bool:
        if self._own is None:
            return self._is_right(shapes, None)
        made, is_right = self.own_decisions(shapes)
        return is_right and (made.keys() <= self._own.keys() or self._has_one_position(shapes))

    def _has_one_position(self, shapes: Shapes) -> bool:
        """Models treat that apart, without their masks and tables, so only the results can be compared."""
        return any(node.operation.counts_places for node in self.graph.nodes) and 1 in itertools.chain(*shapes)

    def can_afford(self, shapes: Shapes, most: int = MOST_TRACED) -> bool:
        growth = max(math.prod(new) / max(math.prod(old), 1) for new, old in zip(shapes, self.example, strict=True))
        return growth <= 5 or growth * max(map(math.prod, self._traces[0].shapes.values())) <= most

    def runs(self, shapes: Shapes) -> bool:
        """Whether the graph gets through its own checks of shapes."""
        return first_failing(self.graph, shapes) is None

    def _is_right(self, shapes: Shapes, watch: SizeWatch | None) -> bool:
        try:
            trace = self._trace_at(shapes, watch)
        except Error:
            return False
        return self.matches(trace, shapes)

    def matches(self, trace: Trace, shapes: Shapes, batch: int = 2) -> bool:
        """Whether the graph computes what `trace` does, which was made at these sizes."""
        try:
            general = merged([*self._traces, trace])
            pairs = zip(general.nodes, self.graph.nodes, strict=True)
            if all(repr((a.attrs, a.inputs)) == repr((b.attrs, b.inputs)) for a, b in pairs):
                return True
        except Mismatch:
            pass
        # A trace may differ and still compute the same, as when it leaves out a transpose of an axis of size 1.
        is_alike = _computations(trace, batch) == _computations(self._traces[0], batch)
        is_alike |= self._has_one_position(shapes)
        whole = tuple((max(batch // 2, 1), *shape) for shape in shapes)
        return is_alike and self.can_afford(whole, _MOST_COMPUTED) and self._agrees(trace, shapes, batch)

    @functools.cached_property
    def _values(self) -> dict[str, Array]:
        """The variables, with random numbers for each parameter that starts as zeros and would hide a difference."""
        values, random = dict(self._traces[0].values), np.random.default_rng(0)
        for name, info in self.graph.state.items():
            if not info.buffer and not values[name].any():
                values[name] = random.uniform(0.1, 0.5, info.shape).astype(info.dtype)
        return values

    def _agrees(self, trace: Trace, shapes: Shapes, batch: int) -> bool:
        random, inputs = np.random.default_rng(0), []
        for node, shape in zip(self.graph.inputs, shapes, strict=True):
            x = random.normal(size=(batch, *shape))
            inputs.append((x if np.dtype(node.dtype).kind == "f" else x > 0).astype(node.dtype))
        values = trace.values | {name: x for name, x in self._values.items() if name not in trace.constants}
        ours: list[int] = []
        theirs: list[int] = []
        runs = _results(self.graph, self._values, inputs, ours), _results(trace.graph, values, inputs, theirs)
        try:
            with np.errstate(all="ignore"):
                for pair, (other, is_output) in zip(*runs, strict=True):
                    # A model's `squeeze()` also removes a batch axis of size 1, which changes no value.
                    a, b = (np.squeeze(x) if batch == 1 else x for x in (pair[0], other))
                    # A layer may compute extra values that are cropped later.
                    if not (_is_close(a, b) if a.shape == b.shape else not is_output):
                        return False
        except (Error, IndexError, ValueError):
            return False
        return ours == theirs  # the maximum of random numbers seldom shows that a few more went into it


def _shapes_of(graph: Graph) -> Shapes:
    return tuple(node.shape[1:] for node in graph.inputs)


def _computations(trace: Trace, batch: int) -> list[Any]:
    """What a trace does besides moving, picking and averaging values, with its numbers and variables."""
    found: list[Any] = [trace.graph.packing]
    spreading = _spreading(trace.graph) if batch == 1 else ()
    for node in (node for node in trace.graph.nodes if node.name not in spreading):
        op = node.operation
        if op.scale not in (Scale.KEEP, Scale.JOIN, Scale.REROUND) or op.clamp or op.is_identity or node.quantizer:
            given = [x for x in node.inputs if not isinstance(x, str) or x in trace.graph.state]
            found.append((node.op, given, [x for x in node.attrs.values() if isinstance(x, float)], node.quantizer))
    return found


def _spreading(graph: Graph) -> set[str]:
    """The nodes that spread a value over the batch by adding zeros, which a batch of one may not need."""
    zeros: set[str] = set()
    for node in graph.nodes:
        operands = {x for x in node.inputs if isinstance(x, str)}
        if node.op == "zeros_like" or (operands and operands <= zeros):
            zeros.add(node.name)
    return zeros | {node.name for node in graph.nodes if zeros.intersection(node.inputs)}


def _results(
    graph: Graph, values: Mapping[str, Array], inputs: Sequence[Array], reduced: list[int]
) -> Iterator[tuple[Array, bool]]:
    """Run a graph without its quantizers. Yields each layer's result with False, and then each output with True.

    For each reduction of several values, it adds to `reduced` how many go into one result.
    """
    known: dict[Any, Any] = {**values, **{node.name: x for node, x in zip(graph.inputs, inputs, strict=True)}}
    reads = Counter((*graph.outputs, *(x for node in graph.nodes for x in node.inputs)))
    for node in graph.nodes[len(inputs) :]:
        operands: list[Any] = [known[x] if isinstance(x, str) else x for x in node.inputs]
        known[node.name] = operands[0] if node.quantizer else node.operation.run(*operands, **node.attrs)
        if "keepdims" in node.attrs and (count := np.size(operands[0]) // max(np.size(known[node.name]), 1)) > 1:
            reduced.append(count)
        if node.operation.is_layer:
            yield known[node.name], False
        reads.subtract(node.inputs)
        for name in {x for x in node.inputs if isinstance(x, str) and not reads[x]}:
            del known[name]
    yield from ((np.asarray(known[name]), True) for name in graph.outputs)


def _is_close(a: Array, b: Array) -> bool:
    a, b = a.astype(np.float64), b.astype(np.float64)
    largest = np.abs(a[np.isfinite(a)]).max(initial=0)
    return np.allclose(a, b, rtol=0, atol=1e-5 * largest, equal_nan=True) and not (a.size and np.isnan(a).all())
