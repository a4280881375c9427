"""Running a file that was exported for one batch size at another, since a graph has to take them all.

Its constants have that size built in. They are guessed from a run at the file's own size, and the result is checked.
"""

import itertools
import math
import operator
from collections.abc import Mapping
from typing import Any

import numpy as np

from ...backend_api import Shape
from ..native.recorder import Missing
from ..native.shapes import whole_numbers
from ..symbol import Symbol
from .program import Step
from .shape_rules import takes_all


class FixedBatch:
    """`shapes` has each value's shape at the file's batch size. This run's batch is `factor` times as large."""

    def __init__(self, shapes: Mapping[str, Shape], size: int, factor: int) -> None:
        self._shapes, self._size, self._factor = shapes, size, factor
        # For a value whose batch is merged into an axis: the size of what comes before the batch in that axis.
        self._before: dict[str, int] = {}

    def _axis(self, name: str, x: Any) -> int | None:
        own = self._shapes.get(name, ())
        pairs = zip(x.shape, own, strict=False) if isinstance(x, Symbol) else ()
        return next((axis for axis, (now, then) in enumerate(pairs) if now != then), None)

    def operands(self, step: Step, given: list[Any]) -> list[Any]:
        found = [
            (name, x, axis)
            for name, x in zip(step.inputs, given, strict=True)
            if (axis := self._axis(name, x)) is not None
        ]
        if not found:
            return given
        name, x, axis = found[0]
        if x is given[0] and axis in _combined_axes(step, given):
            raise Missing("across the samples of a batch")
        self._before |= dict.fromkeys(step.outputs, self._before.get(name, 1))
        result = list(self._shapes.get(step.outputs[0], ()))
        if step.op == "Reshape":
            result[self._reshaped_axis(name, axis, step.outputs[0])] *= self._factor
            return [x, np.array(result)]
        if step.op == "Expand":
            result[axis - x.ndim] = x.shape[axis]
            return [x, np.array(result)]
        if step.op == "Resize" and len(given) > 3 and np.size(given[3]) == x.ndim and axis == 0:
            return [*given[:3], np.array([len(x), *result[1:]])]
        if step.op == "Slice" and result[axis] == self._shapes[name][axis]:
            axes = whole_numbers(given[3]) if len(given) > 3 and given[3] is not None else range(len(given[1]))
            return [x, given[1], np.where(np.mod(axes, x.ndim) == axis, x.shape[axis], given[2]), *given[3:]]
        if step.op == "Gather" and x is given[0] and step.attrs.get("axis", 0) % x.ndim == axis:
            if takes_all(given[1], self._shapes[name][axis]) and given[1].shape[:1] == (self._size,):
                return [x, np.arange(x.shape[axis]).reshape(-1, *given[1].shape[1:])]
        elif step.op == "ScatterND" and x is given[0] and isinstance(places := given[1], np.ndarray):
            if axis < places.shape[-1] == places.ndim - 1 and places.shape[axis] == self._size:
                shift = (np.arange(places.shape[-1]) == axis) * self._size
                return [x, np.concatenate([places + shift * i for i in range(self._factor)], axis), given[2]]
        elif step.op == "Concat" and step.attrs["axis"] % x.ndim != axis:  # as for a class token
            return [self._repeated(item, axis) for item in given]
        return given

    def _repeated(self, x: Any, axis: int) -> Any:
        return np.concatenate([x] * self._factor, axis) if isinstance(x, np.ndarray) else x

    def _reshaped_axis(self, name: str, axis: int, result: str) -> int:
        source, target = self._shapes[name], self._shapes[result]
        outer, self._before[result] = math.prod(source[:axis]) * self._before.get(name, 1), 1
        starts = list(itertools.accumulate(target, operator.mul, initial=1))[:-1]
        fitting = [place for place, start in enumerate(starts) if start == outer]
        if own := [place for place in fitting if target[place] == self._size]:
            return own[0]
        # A matrix product reads the last axis, so the batch joins the one before it.
        if fitting and not (0 < fitting[0] == len(target) - 1 and target[-1] == source[-1]):
            return fitting[0]
        place = max((place for place, start in enumerate(starts) if start < outer), default=0)
        self._before[result] = outer // starts[place]
        return place


def _combined_axes(step: Step, operands: list[Any]) -> list[int]:
    """The axes along which a step mixes values. Samples with like statistics would hide that from the check."""
    rank, attrs, second = operands[0].ndim, step.attrs, (*operands, None)[1]
    if step.op.startswith("Reduce") or step.op == "CumSum":
        given = attrs.get("axes", second)
        axes = () if given is None else whole_numbers(given)
        return [axis % rank for axis in axes or range(0 if attrs.get("noop_with_empty_axes") else rank)]
    if "flattened_from" in attrs or step.op in ("LayerNormalization", "RMSNormalization"):
        return list(range(attrs.get("flattened_from", attrs.get("axis", -1)) % rank, rank))
    defaults = {"Softmax": -1, "LogSoftmax": -1, "LpNormalization": -1, "ArgMax": 0, "ArgMin": 0}
    return [attrs.get("axis", defaults[step.op]) % rank] if step.op in defaults else []
