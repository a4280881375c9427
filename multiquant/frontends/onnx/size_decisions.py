"""Telling a `SizeWatch` where a file compares or divides sizes, which may make it act differently at some of them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..size_watch import SizeWatch
from .program import Step

_ORDERS = ("Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Min", "Max", "Clip")
_ROUNDINGS = ("Floor", "Ceil", "Round", "Cast")


def note_decisions(watch: SizeWatch, step: Step, operands: Sequence[Any], example: Mapping[str, Any]) -> None:
    if step.op not in (*_ORDERS, *_ROUNDINGS, "Equal", "Div", "Mod"):
        return
    pairs = [(x, example.get(name, x)) for name, x in zip(step.inputs, operands, strict=True) if x is not None]
    if any(np.shape(x) != np.shape(before) or np.size(x) > 8 for x, before in pairs):
        return  # a range of positions, which the graph has as a table
    (first, first_before), others = pairs[0], pairs[1:]
    if step.op in _ROUNDINGS:
        for value in first[(first != first_before) & (first.dtype.kind == "f")]:
            watch.note(step, "division", float(value), True)
    for second, second_before in others:
        a, b, varies = np.broadcast_arrays(first, second, (first != first_before) | (second != second_before))
        for left, right in zip(a[varies].tolist(), b[varies].tolist(), strict=True):
            if step.op in ("Div", "Mod") and isinstance(left, int) and right:
                watch.note(step, "division", left / right, True)
            elif step.op in _ORDERS or (step.op == "Equal" and right > 0):
                watch.note(step, "equality" if step.op == "Equal" else "order", left - right, True)
