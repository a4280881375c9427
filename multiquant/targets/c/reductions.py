"""The calls for sums, extremes, pools, softmax, norms and resizing."""

import dataclasses
import math

import numpy as np

from ...integer.program import Step
from .plan import Call, Codes, Fields, constants, merged_axes, strides_of, walking
from .planner import Planner, Rule, in_place
from .windows import window_of


def _fields(step: Step, x: Codes, y: Codes) -> Fields:
    scaling = {
        name: step.arrays[name].item() for name in ("multiplier", "shift") if np.size(step.arrays.get(name, ())) == 1
    }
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


def _along_axis(planner: Planner, step: Step) -> None:
    (x,), y, arrays = planner.inputs(step), planner.result(step), step.arrays
    axis, kernel = (
        step.attrs["axis"] % len(x.shape),
        {"cumsum": "running_sum", "whole_cumsum": "running_sum", "argmax": "arg_max"}.get(step.op, step.op),
    )
    fields = _fields(step, x, y) | {"length": x.shape[axis]}
    fields |= {"outer": math.prod(x.shape[:axis]), "inner": math.prod(x.shape[axis + 1 :])}
    fields |= {"multiplier": 1, "shift": 0} if step.op == "whole_cumsum" else {}
    if "table" in arrays:
        powers = arrays["table"][: np.count_nonzero(arrays["table"]) + 1]
        fields |= {"farthest": len(powers) - 1, "powers": planner.table(step, powers, arrays["table"].nbytes)}
    if step.op == "log_softmax":
        fields |= zip(("from_distance", "from_log"), arrays["multiplier"].tolist(), strict=True)
    planner.add(step, [Call(kernel, fields)], leads=in_place(y, x) if fields["inner"] == 1 else {})


def _norm(planner: Planner, step: Step) -> None:
    (x,), y, shift = planner.inputs(step), planner.result(step), step.arrays["shift"]
    shape, axes, by_channel = x.shape, step.attrs.get("axis"), (0,) * len(x.shape)
    if step.op == "group_norm":
        width = x.shape[-1] // step.attrs["groups"]
        shape, axes = (x.shape[0], math.prod(x.shape[1:-1]), step.attrs["groups"], width), (1, 3)
        by_channel = (0, 0, width, 1)
    elif step.op != "normalize":
        axes, by_channel = (-1,), (*by_channel[1:], 1)
    is_reduced = np.isin(range(len(shape)), [axis % len(shape) for axis in axes or ()])
    sizes = [np.where(which, shape, 1).tolist() for which in (~is_reduced, is_reduced)]
    groups, terms = (merged_axes(part, strides_of(shape), by_channel) for part in sizes)
    fields = {"x": x.tensor, "y": y.tensor, "count": math.prod(sizes[1])}
    fields |= {"averages": step.op != "normalize", "centres": step.op in ("group_norm", "layer_norm")}
    fields |= {name: constants(step.arrays[name]) for name in ("multiplier", "offset")}
    fields |= {"eps": constants(step.attrs["eps"]), "shift": constants(shift, shift.size)}
    planner.add(step, [walking("normalize", fields, groups=groups, terms=terms)])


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
    **dict.fromkeys(("softmax", "log_softmax", "cumsum", "whole_cumsum", "argmax"), _along_axis),
    **dict.fromkeys(("group_norm", "layer_norm", "rms_norm", "normalize"), _norm),
    "resize": _resize,
}
