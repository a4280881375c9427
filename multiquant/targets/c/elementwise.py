"""The calls for steps that work value by value."""

import dataclasses
from collections.abc import Callable

import numpy as np

from ...integer.ops.masks import RELATIONS
from ...integer.program import Step
from .plan import Call, Codes, Fields, Place, broadcast_strides, constants, merged_axes, walking
from .planner import Planner, Rule, in_place

# With a smaller shift, a code times `add_bytes`'s gain would not fit int32.
_LEAST_SUM_SHIFT = 10


def _pairwise(kernel: str, inputs: list[Codes], y: Codes, fields: Fields, third: tuple[int, ...] = ()) -> Call:
    """`third` is the shape of the constants. A step with one input reads it twice."""
    a, b = inputs[0], inputs[-1]
    axes = merged_axes(y.shape, *(broadcast_strides(shape, y.shape) for shape in (a.shape, b.shape, third)))
    return walking(kernel, {"a": a.tensor, "b": b.tensor, "y": y.tensor} | fields, places=axes)


def _working_in_place(call_for: Callable[[Step, list[Codes], Codes], Call]) -> Rule:
    def rule(planner: Planner, step: Step) -> None:
        inputs, y = planner.inputs(step), planner.result(step)
        planner.add(step, [call_for(step, inputs, y)], leads=in_place(y, *inputs))

    return rule


def _affine(step: Step, inputs: list[Codes], y: Codes) -> Call:
    if call := _sum_of_bytes(step, inputs, y):
        return call
    multipliers, offset, shift = (step.arrays[name] for name in ("multiplier", "offset", "shift"))
    fields = {
        "first": constants(multipliers[0]),
        "second": constants(multipliers[1] if len(inputs) == 2 else 0, 4),
        "offset": constants(offset),
        "shift": constants(shift, np.size(shift)),
    }
    return _pairwise("affine", inputs, y, fields, np.shape(offset))


def _sum_of_bytes(step: Step, inputs: list[Codes], y: Codes) -> Call | None:
    multipliers = step.arrays["multiplier"].ravel().tolist()
    are_alike = all((x.count, x.width) == (y.count, 1) for x in (*inputs, y))
    if not are_alike or not len(inputs) == len(multipliers) == 2 or step.arrays["offset"].any() or y.value.binary:
        return None
    shift = step.arrays["shift"].item()
    raised = max(0, min(32 - shift, 31 - max(map(abs, multipliers)).bit_length()))
    if shift + raised < _LEAST_SUM_SHIFT:
        return None
    fields = {"output": Place(y.block), "count": y.count, "gain": 1 << (32 - shift - raised)}
    for name, x, multiplier in zip(("first", "second"), inputs, multipliers, strict=True):
        fields |= {name: Place(x.block), f"{name}_zero_point": x.zero_point, f"{name}_multiplier": multiplier << raised}
    return Call("add_bytes", fields | {"output_zero_point": y.zero_point} | y.limits)


def _multiply(step: Step, inputs: list[Codes], y: Codes) -> Call:
    return _pairwise("multiply", inputs, y, {name: step.arrays[name].item() for name in ("multiplier", "shift")})


def _choose(step: Step, inputs: list[Codes], y: Codes) -> Call:
    return _pairwise("choose", inputs, y, {"takes_larger": step.op in ("maximum", "logical_or")})


def _whole(step: Step, inputs: list[Codes], y: Codes) -> Call:
    return _affine(dataclasses.replace(step, arrays=step.arrays | {"shift": np.zeros((), np.int32)}), inputs, y)


def _divide(step: Step, inputs: list[Codes], y: Codes) -> Call:
    return _pairwise("quotient", inputs, y, {name: step.arrays[name].item() for name in ("multiplier", "shift")})


def _prelu(step: Step, inputs: list[Codes], y: Codes) -> Call:
    (above, below), shift = step.arrays["multiplier"], step.arrays["shift"]
    fields = {"above": constants(above), "below": constants(below), "shift": constants(shift, np.size(shift))}
    return _pairwise("prelu", inputs, y, fields, np.shape(shift))


def _compare(step: Step, inputs: list[Codes], y: Codes) -> Call:
    """A mask's negation is its comparison with 0."""
    holds, threshold = RELATIONS[step.attrs.get("relation", "==")], step.arrays.get("threshold", np.int32(0))
    first, second = (*step.arrays.get("multiplier", [1]), 0)[:2]
    truths = sum(holds(side, 0) << bit for bit, side in enumerate((-1, 0, 1)))
    fields = {"first": first, "second": second, "truths": truths, "threshold": constants(threshold)}
    return _pairwise("compare", inputs, y, fields, np.shape(threshold))


def _where(step: Step, inputs: list[Codes], y: Codes) -> Call:
    axes = merged_axes(y.shape, *(broadcast_strides(x.shape, y.shape) for x in inputs))
    tensors = {name: x.tensor for name, x in zip(("mask", "a", "b", "y"), (*inputs, y), strict=True)}
    return walking("either", tensors, places=axes)


def _look_up(planner: Planner, step: Step) -> None:
    (x,), y = planner.inputs(step), planner.result(step)
    table = planner.table(step, y.stored(step.arrays["table"].astype(np.int32)), step.arrays["table"].nbytes)
    call = Call("look_up", {"x": x.tensor, "y": y.tensor, "count": y.count, "table": table})
    planner.add(step, [call], leads=in_place(y, x))


RULES: dict[str, Rule] = {
    "affine": _working_in_place(_affine),
    "multiply": _working_in_place(_multiply),
    "whole": _working_in_place(_whole),
    "whole_product": _working_in_place(lambda step, xs, y: _pairwise("multiply", xs, y, {"multiplier": 1, "shift": 0})),
    "divide": _working_in_place(_divide),
    "prelu": _working_in_place(_prelu),
    **dict.fromkeys(("maximum", "minimum", "logical_or", "logical_and"), _working_in_place(_choose)),
    **dict.fromkeys(("compare", "logical_not"), _working_in_place(_compare)),
    "where": _working_in_place(_where),
    "table": _look_up,
}
