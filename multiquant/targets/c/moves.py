"""The calls for steps that only pick, rearrange or join codes."""

import dataclasses
import itertools

import numpy as np

from ...integer.program import Step
from .plan import Call, Codes, strides_of
from .planner import Planner, Rule, copy, in_place


def _reshape(planner: Planner, step: Step) -> None:
    (x,), shape = planner.inputs(step), planner.shape_of(step)
    planner.view(step, dataclasses.replace(x, shape=shape, strides=strides_of(shape, x.width)))


def _transpose(planner: Planner, step: Step) -> None:
    planner.view(step, planner.codes[step.inputs[0]].transposed(step.attrs["axes"]))


def _slice(planner: Planner, step: Step) -> None:
    x, y = planner.codes[step.inputs[0]], planner.result(step)
    axes, start, strides = zip(x.shape, x.strides, strict=True), 0, []
    for item in step.attrs["index"]:
        size, stride = (1, 0) if item is None else next(axes)
        if isinstance(item, int):
            start += item % size * stride
        else:
            picked = range(size)[slice(*item or (None,))]
            start += picked.start * stride
            strides.append(picked.step * stride)
    part = dataclasses.replace(x, shape=y.shape, strides=(*strides, *(stride for _, stride in axes)))
    planner.add(step, [copy(part, y, start)])


def _concat(planner: Planner, step: Step) -> None:
    parts, y, axis = [planner.codes[name] for name in step.inputs], planner.result(step), step.attrs["axis"]
    starts = itertools.accumulate((x.shape[axis] * y.strides[axis] for x in parts), initial=0)
    planner.add(step, [copy(x, y, to=start) for x, start in zip(parts, starts, strict=False)])


def fill(y: Codes, code: int) -> Call:
    return Call("fill", {"y": y.tensor, "count": y.count, "centred": code - y.value.zero_point})


def _pad(planner: Planner, step: Step) -> None:
    x, y = planner.codes[step.inputs[0]], planner.result(step)
    corner = int(np.dot([before for before, _ in step.attrs["pad_width"]], y.strides))
    planner.add(step, [fill(y, step.attrs["code"]), copy(x, y, to=corner)])


def _roll(planner: Planner, step: Step) -> None:
    x, y, axis = planner.codes[step.inputs[0]], planner.result(step), step.attrs["axis"]
    shift = step.attrs["shift"] % x.shape[axis]
    rest, calls = x.shape[axis] - shift, []
    for start, to, size in ((0, shift, rest), (rest, 0, shift))[: 1 + (shift > 0)]:
        part = dataclasses.replace(x, shape=(*x.shape[:axis], size, *x.shape[axis + 1 :]))
        calls.append(copy(part, y, start * x.strides[axis], to * y.strides[axis]))
    planner.add(step, calls)


def _upsample(planner: Planner, step: Step) -> None:
    x, y = planner.codes[step.inputs[0]], planner.result(step)
    shape = tuple(size for pair in zip(x.shape, (1, *step.attrs["factor"], 1), strict=True) for size in pair)
    repeated = dataclasses.replace(x, shape=shape, strides=tuple(size for stride in x.strides for size in (stride, 0)))
    planner.add(step, [copy(repeated, dataclasses.replace(y, shape=shape, strides=strides_of(shape, y.width)))])


def clamp(x: Codes, y: Codes) -> Call:
    return Call("clamp", {"x": x.tensor, "y": y.tensor, "count": y.count})


def _clamp(planner: Planner, step: Step) -> None:
    (x,), y = planner.inputs(step), planner.result(step)
    planner.add(step, [clamp(x, y)], leads=in_place(y, x))


RULES: dict[str, Rule] = {
    **dict.fromkeys(("reshape", "flatten"), _reshape),
    "transpose": _transpose,
    "slice": _slice,
    "concat": _concat,
    "pad": _pad,
    "roll": _roll,
    "upsample": _upsample,
    "clamp": _clamp,
}
