"""Freeing the length of a model whose constants grow with it, as positions, rotary tables and causal masks do.

The model is traced once at the longest length. Its constants there become tables, which the graph reads by position.
"""

import bisect
import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..._base import Error
from ...backend_api import Array, Shape
from ...ir.graph import Node
from ...ir.model import Model
from ...ops.operators import WHOLE_AXIS
from ...passes.editing import Edit
from ...passes.generalize import CannotTake, resized_inputs
from ..size_watch import SizeWatch
from ..tracer import Trace
from .judge import TraceAt

# The longest length without a table of positions to tell it, and with one. A longer example raises both.
_USUAL_MOST, _MOST = 2048, 8192
_MOST_TABLE_VALUES = 2**24


class Length(NamedTuple):
    """An axis of a value that the graph computes."""

    name: str
    axis: int


class NoTable(Exception):
    """Something depends on a size in another way."""


def shapes_of(trace: Trace) -> dict[str, Shape]:
    graph = trace.graph
    return {name: info.shape for name, info in graph.state.items()} | {node.name: node.shape for node in graph.nodes}


def _outline(trace: Trace) -> list[Any]:
    return [(node.name, node.op, repr(node.inputs), len(node.shape)) for node in trace.graph.nodes]


class Lengths:
    """What follows which length. `traces` are the example's at two batch sizes, and then some at other lengths."""

    def __init__(self, traces: Sequence[Trace], trace_at: TraceAt) -> None:
        self._first, self._trace_at, self._shapes = traces[0], trace_at, list(map(shapes_of, traces))
        if any(_outline(trace) != _outline(self._first) for trace in traces):
            raise NoTable
        graph = self._first.graph
        self._activations, self._users = graph.activations(), graph.users()
        self._constants = {name: axes for name in self._first.constants if (axes := self._growing(name))}
        # The constants whose largest entry grows as their length does, unlike the buckets of relative positions.
        self._counting = {
            name
            for name, axes in self._constants.items()
            if len({float(x.values[name].max()) - x.values[name].shape[min(axes)] for x in traces}) == 1
        }
        self._slices: dict[str, tuple[int, Length]] = {}
        self._reshapes: dict[str, tuple[Any, ...]] = {}
        for versions in zip(*(trace.graph.nodes for trace in traces), strict=True):
            if any(repr(node.attrs) != repr(versions[0].attrs) for node in versions):
                self._note(versions)
        self._tables: dict[str, Array] = {}
        self._most: dict[Length, int] = {}
        if self._constants or self._slices:
            self._find_longest()
        elif not self._reshapes:
            raise NoTable

    def _sizes(self, name: str) -> list[Shape]:
        return list(zip(*(shapes[name] for shapes in self._shapes), strict=True))

    def _length(self, sizes: Shape) -> Length | None:
        """The first axis that has these sizes in the traces. A further reader must not keep a layer from fusing."""
        for node in self._first.graph.nodes:
            is_fused = any(x and (x.operation.folds or x.operation.clamp) for x in self._users[node.name])
            can_tell = node.name in self._activations and not node.operation.results and (node.is_input or not is_fused)
            if can_tell and sizes[0] == sizes[1] and sizes in (found := self._sizes(node.name)):
                return Length(node.name, found.index(sizes))
        return None

    def _growing(self, name: str) -> dict[int, Length]:
        if len({len(shapes.get(name, ())) for shapes in self._shapes}) > 1:
            raise NoTable
        found = {axis: self._length(sizes) for axis, sizes in enumerate(self._sizes(name)) if len(set(sizes)) > 1}
        is_weight = any(x and x.operation.has_parameters and name in x.inputs[1:] for x in self._users[name])
        if None in found.values() or (found and is_weight):
            raise NoTable
        return found  # type: ignore[return-value]

    def _note(self, versions: Sequence[Node]) -> None:
        node, source = versions[0], str(versions[0].inputs[0])
        if node.op == "slice" and node.name not in self._activations:
            cuts = [
                i
                for i, items in enumerate(zip(*(x.attrs["index"] for x in versions), strict=False))
                if len(set(items)) > 1
            ]
            axes, index = self._growing(node.name), node.attrs["index"]
            starts = {
                (x.attrs["index"][cut][0] or 0, x.attrs["index"][cut][2] or 1)
                for x in versions
                for cut in cuts
                if isinstance(index[cut], tuple)
            }
            if len(axes) != 1 or len(cuts) != 1 or len(starts) != 1 or min(starts)[0] < 0:
                raise NoTable
            self._slices[node.name] = cuts[0], *axes.values()  # type: ignore[assignment]
        elif node.op == "reshape" and node.operation.generalize:
            operands, results = ([shapes[name] for shapes in self._shapes] for name in (source, node.name))
            if node.operation.generalize([x.attrs for x in versions], operands, results) is None:
                shape = [x[0] if len(set(x)) == 1 else self._length(x) or -1 for x in self._sizes(node.name)]
                if shape.count(-1) > 1:
                    raise NoTable
                self._reshapes[node.name] = tuple(shape)

    def _followed(self) -> set[Length]:
        return {x for axes in self._constants.values() for x in axes.values()} | {x for _, x in self._slices.values()}

    def _room(self, trace: Trace) -> Iterator[int]:
        """For each variable that is read by position, how many of its rows come after those of this trace."""
        shapes = shapes_of(trace)
        for node in trace.graph.nodes:
            op = node.operation
            if node.name in self._slices:
                cut = self._slices[node.name][0]
                axis = sum(item is not None for item in node.attrs["index"][:cut])
                rows = shapes[str(node.inputs[0])][axis]
                yield rows - (rows if node.attrs["index"][cut][1] is None else node.attrs["index"][cut][1])
            elif op.takes_indices or op.picks_by_index:
                places, table = map(str, node.inputs[:: 1 if op.takes_indices else -1])
                if places in self._counting and table not in self._activations:
                    yield shapes[table][node.attrs.get("axis", 0)] - 1 - int(trace.values[places].max())

    def _find_longest(self) -> None:
        graph, shapes = self._first.graph, self._shapes[0]
        free = sorted({size for shape in resized_inputs(graph, lambda size: -size) for size in shape if size < 0})
        example, inner = -free[0], max(shapes[x.name][x.axis] for x in self._followed())
        room = min(self._room(self._first), default=None)
        wanted = min(inner + room, _MOST) if room is not None and room >= 0 else _USUAL_MOST
        found: dict[int, Trace | None] = {}

        def fails(size: int) -> bool:
            if size not in found:
                found[size] = None
                # Lengths that differ in the example have to differ here too, or their constants would be shared.
                with contextlib.suppress(Error, NoTable):
                    trace = self._trace_at(resized_inputs(graph, lambda old: max(size - free.index(-old), old)), None)
                    if _outline(trace) == _outline(self._first) and min(self._room(trace), default=0) >= 0:
                        self._take_tables(trace)
                        found[size] = trace if self._fits(self._first) else None
            return found[size] is None

        sizes = range(example, max(wanted * example // inner, example) + 1)
        count = bisect.bisect(sizes, False, key=fails) if fails(sizes[-1]) else len(sizes)
        if (longest := found[sizes[max(count - 1, 0)]]) is None:
            raise NoTable
        self._take_tables(longest)
        if self._slices and min(self._room(longest)) == 1:
            self._take_last_row(resized_inputs(longest.graph, lambda size: size + 1), longest)

    def _take_last_row(self, shapes: Sequence[Shape], longest: Trace) -> None:
        """A slice of a whole table is no node, so the trace at the table's own length has another outline."""
        with contextlib.suppress(Error, NoTable, KeyError):
            self._take_tables(self._trace_at(shapes, None))
            if self._fits(longest):
                return
        self._take_tables(longest)

    def _take_tables(self, trace: Trace) -> None:
        shapes = shapes_of(trace)
        self._most = {x: shapes[x.name][x.axis] for x in self._followed()}
        for name, axes in self._constants.items():
            whole = trace.values[name]
            if any(whole.shape[axis] != self._most[x] for axis, x in axes.items()):
                raise NoTable
            by_distance = _by_distance(whole, min(axes)) if _is_square(axes) else None
            if by_distance is None and whole.size > _MOST_TABLE_VALUES:
                raise NoTable
            self._tables[name] = whole if by_distance is None else by_distance

    def _fits(self, trace: Trace) -> bool:
        """Whether the trace's constants are what the tables give at its lengths."""
        shapes = shapes_of(trace)
        for name, axes in self._constants.items():
            table, given = self._tables[name], trace.values.get(name)
            if given is None or not shapes.keys() >= {x.name for x in axes.values()}:
                return False
            table = _as_matrix(table, min(axes)) if table.ndim < len(self._shapes[0][name]) else table
            part = table[
                tuple(slice(shapes[axes[i].name][axes[i].axis] if i in axes else None) for i in range(table.ndim))
            ]
            if part.shape != given.shape or not np.allclose(part, given, 1e-6, 1e-6, equal_nan=True):
                return False
        return True

    def _follow_their_lengths(self, shapes: dict[str, Shape]) -> bool:
        """Whether each slice and reshape has the length that it had in the first traces by more than chance."""
        pairs = [(name, *item) for name in self._slices for item in self._growing(name).items()]
        pairs += [(name, *item) for name, target in self._reshapes.items() for item in enumerate(target)]
        return all(shapes[name][axis] == shapes[x.name][x.axis] for name, axis, x in pairs if isinstance(x, Length))

    def trace_at(self, shapes: Sequence[Shape], watch: SizeWatch | None) -> Trace:
        return self.rewritten(self._trace_at(shapes, watch))

    def rewritten(self, trace: Trace) -> Trace:
        """The trace, with positions in place of what grows. One that they do not explain stays as it is."""
        if _outline(trace) != _outline(self._first):
            return trace
        shapes = shapes_of(trace)
        if any(shapes[x.name][x.axis] > most for x, most in self._most.items()):
            raise CannotTake("The sequence is longer than the tables of its positions.")
        if not (self._fits(trace) and self._follow_their_lengths(shapes)):
            return trace
        edit, done, read = Edit(Model(trace.graph, trace.values)), set[str](), dict[str, str]()

        def places(length: Length, pairs: bool = False) -> str:
            if length.name not in done:
                raise NoTable
            attrs = {"axis": length.axis, "most": self._most.get(length), "pairs": pairs}
            return edit.add(
                "positions", [length.name], attrs, (shapes[length.name][length.axis],) * (1 + pairs), "int64"
            )

        for node in trace.graph.nodes:
            edit.anchor = node
            for name in (x for x in dict.fromkeys(node.inputs) if x in self._constants):
                if name not in read:
                    axes, read[name] = self._constants[name], edit.constant(self._tables[name], name)
                    is_pairs = self._tables[name].ndim < len(shapes[name])
                    for axis in [min(axes)] if is_pairs else axes:
                        at, shape = places(axes[axis], is_pairs), edit.shape(read[name])
                        shape = (*shape[:axis], *edit.shape(at), *shape[axis + 1 :])
                        read[name] = edit.add("take", [read[name], at], {"axis": axis}, shape, edit.dtype(name))
                edit.rewire(node, name, read[name])
            if node.name in self._slices:
                self._take_for_slice(edit, node, places(self._slices[node.name][1]))
            elif node.name in self._reshapes:
                target = self._reshapes[node.name]
                counters = [places(x) for x in target if isinstance(x, Length)]
                attrs = {"shape": tuple(None if isinstance(x, Length) else x for x in target)}
                edit.change(node, "reshape_along", [edit.nodes[node.name].inputs[0], *counters], attrs)
            done.add(node.name)
        edited = edit.finish()
        return dataclasses.replace(trace, graph=edited.graph, values=edited.values)

    def _take_for_slice(self, edit: Edit, node: Node, places: str) -> None:
        index, cut, source = list(node.attrs["index"]), self._slices[node.name][0], node.inputs[0]
        axis = sum(not isinstance(item, int) for item in index[:cut])
        index[cut] = (index[cut][0] or None, None, index[cut][2] if index[cut][2] != 1 else None)
        if any(item != WHOLE_AXIS for item in index):
            shape = node.operation.run(np.broadcast_to(0, edit.shape(source)), index=tuple(index)).shape
            source = edit.add("slice", [source], {"index": tuple(index)}, shape, node.dtype)
        edit.change(node, "take", [source, places], {"axis": axis})


def _is_square(axes: dict[int, Length]) -> bool:
    return len(axes) == 2 and len(set(axes.values())) == 1 and max(axes) - min(axes) == 1


def _as_matrix(table: Array, axis: int) -> Array:
    windows = np.lib.stride_tricks.sliding_window_view(table, (table.shape[axis] + 1) // 2, axis)
    return np.flip(np.moveaxis(windows, -1, axis + 1), axis)


def _by_distance(matrix: Array, axis: int) -> Array | None:
    """If each entry depends only on its column less its row: one entry for each such distance, the lowest first."""
    first_column, first_row = np.take(matrix, 0, axis + 1), np.take(matrix, 0, axis)
    table = np.concatenate([np.flip(np.delete(first_column, 0, axis), axis), first_row], axis)
    return table if np.array_equal(_as_matrix(table, axis), matrix) else None
