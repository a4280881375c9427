"""The calls for sums, extremes, pools, softmax and resizing."""

import dataclasses
import math

import numpy as np

from ...integer.program import Step
from .plan import Call, Codes, Fields, merged_axes, strides_of, walking
from .planner import Planner, Rule, in_place
from .windows import window_of


def _fields(step: Step, x: Codes, y: Codes) -> Fields:
    scaling = {name: step.arrays[name].item() for name in ("multiplier", "shift") if name in step.arrays}
    return {"x": x.tensor, "y": y.tensor} | scaling


def _reduce(planner: Planner, step: Step) -> None:
    (x,), y = planner.inputs(step), planner.result(step)
    is_reduced = np.isin(range(len(x.shape)), np.mod(step.attrs["axis"], len(x.shape)))
    results, terms = (
        merged_axes(np.where(which, x.shape, 1).tolist(), strides_of(x.shape)) for which in (~is_reduced, is_reduced)
    )
    if step.op in ("min", "max"):
        kernel, fields = "extreme", {"takes_larger": int(step.op == "max")}
    else:
        kernel, fields = "add_up", {"divisor": x.count // y.count if step.op == "mean" else 1}
    planner.add(step, [walking(kernel, _fields(step, x, y) | fields, results=results, terms=terms)])


def _pool(planner: Planner, step: Step) -> None:
    (x,), y = planner.inputs(step), planner.result(step)
    window = window_of(x, y, step.attrs["size"], step.attrs)
    fields = _fields(step, x, y) | {"shape": dataclasses.asdict(window)}
    if step.op == "max_pool2d":
        call = Call("max_pool", fields)
    else:
        call = Call("average_pool", fields | {"counts_padding": step.attrs["padding"] != "same"})
    planner.add(step, [call], leads={x.block: window.lead(x, y)})


def _softmax(planner: Planner, step: Step) -> None:
    (x,), y, table = planner.inputs(step), planner.result(step), step.arrays["table"]
    axis, powers = step.attrs["axis"] % len(x.shape), table[: np.count_nonzero(table) + 1]
    sizes = {"outer": math.prod(x.shape[:axis]), "length": x.shape[axis], "inner": math.prod(x.shape[axis + 1 :])}
    fields = (
        _fields(step, x, y) | sizes | {"farthest": len(powers) - 1, "powers": planner.table(step, powers, table.nbytes)}
    )
    planner.add(step, [Call("softmax", fields)], leads=in_place(y, x) if sizes["inner"] == 1 else {})


def _resize(planner: Planner, step: Step) -> None:
    (x,), y = planner.inputs(step), planner.result(step)
    fields = _fields(step, x, y) | {"batch": x.shape[0], "channels": x.shape[3]}
    for name, n, m in zip(("down", "across"), x.shape[1:], y.shape[1:], strict=False):
        start, stride, unit = {
            "half_pixel": (n - m, 2 * n, 2 * m),
            "align_corners": (0, n - 1, max(m - 1, 1)),
            "asymmetric": (0, n, m),
        }[step.attrs["coordinates"]]
        fields[name] = {"size": n, "new_size": m, "start": start, "step": stride, "unit": unit}
    planner.add(step, [Call("resize", fields)])


RULES: dict[str, Rule] = {
    **dict.fromkeys(("sum", "mean", "min", "max"), _reduce),
    **dict.fromkeys(("max_pool2d", "avg_pool2d"), _pool),
    "softmax": _softmax,
    "resize": _resize,
}
