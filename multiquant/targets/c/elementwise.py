"""The calls for steps that work value by value."""

import numpy as np

from ...integer.program import Step
from .plan import Call, Codes, Fields, Place, broadcast_strides, constants, merged_axes, walking
from .planner import Planner, Rule, in_place

# With a smaller shift, a code times `add_bytes`'s gain would not fit int32.
_LEAST_SUM_SHIFT = 10


def _add_pairwise(planner: Planner, step: Step, kernel: str, fields: Fields, third: tuple[int, ...] = ()) -> None:
    """`third` is the shape of the constants. A step with one input reads it twice."""
    inputs, y = planner.inputs(step), planner.result(step)
    a, b = inputs[0], inputs[-1]
    axes = merged_axes(y.shape, *(broadcast_strides(shape, y.shape) for shape in (a.shape, b.shape, third)))
    call = walking(kernel, {"a": a.tensor, "b": b.tensor, "y": y.tensor} | fields, places=axes)
    planner.add(step, [call], leads=in_place(y, a, b))


def _affine(planner: Planner, step: Step) -> None:
    inputs, y = planner.inputs(step), planner.result(step)
    if call := _sum_of_bytes(step, inputs, y):
        planner.add(step, [call], leads=in_place(y, *inputs))
        return
    multipliers, offset, shift = (step.arrays[name] for name in ("multiplier", "offset", "shift"))
    fields = {
        "first": constants(multipliers[0]),
        "second": constants(multipliers[1] if len(inputs) == 2 else 0, 4),
        "offset": constants(offset),
        "shift": constants(shift, np.size(shift)),
    }
    _add_pairwise(planner, step, "affine", fields, np.shape(offset))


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


def _multiply(planner: Planner, step: Step) -> None:
    _add_pairwise(planner, step, "multiply", {name: step.arrays[name].item() for name in ("multiplier", "shift")})


def _choose(planner: Planner, step: Step) -> None:
    _add_pairwise(planner, step, "choose", {"takes_larger": step.op == "maximum"})


def _look_up(planner: Planner, step: Step) -> None:
    (x,), y = planner.inputs(step), planner.result(step)
    table = planner.table(step, y.stored(step.arrays["table"].astype(np.int32)), step.arrays["table"].nbytes)
    call = Call("look_up", {"x": x.tensor, "y": y.tensor, "count": y.count, "table": table})
    planner.add(step, [call], leads=in_place(y, x))


RULES: dict[str, Rule] = {
    "affine": _affine,
    "multiply": _multiply,
    **dict.fromkeys(("maximum", "minimum"), _choose),
    "table": _look_up,
}
