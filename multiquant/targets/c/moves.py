"""The calls for steps that only pick, rearrange or join codes."""

import dataclasses
import itertools
import math

import numpy as np

from ...integer.program import Step
from ...ops.blocks import rearrangement
from ...ops.resizing import nearest_places
from .plan import Call, Codes, Fields, Place, broadcast_strides, constants, strides_of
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


def _flip(planner: Planner, step: Step) -> None:
    x, y, axis = planner.codes[step.inputs[0]], planner.result(step), step.attrs["axis"]
    backwards = dataclasses.replace(x, strides=(*x.strides[:axis], -x.strides[axis], *x.strides[axis + 1 :]))
    planner.add(step, [copy(backwards, y, (x.shape[axis] - 1) * x.strides[axis])])


def _rearranged(planner: Planner, step: Step) -> None:
    """A step that is a reshape, a transpose and another reshape."""
    (x,), y = planner.inputs(step), planner.result(step)
    split: tuple[int, ...]
    axes: tuple[int, ...]
    if step.op == "channel_shuffle":
        groups = step.attrs["groups"]
        split, axes = (x.count // x.shape[-1], groups, x.shape[-1] // groups), (0, 2, 1)
    else:
        split, axes, _ = rearrangement(step.op, x.shape, step.attrs["block"], step.attrs["order"])
    moved = dataclasses.replace(x, shape=split, strides=strides_of(split, x.width)).transposed(axes)
    planner.add(
        step, [copy(moved, dataclasses.replace(y, shape=moved.shape, strides=strides_of(moved.shape, y.width)))]
    )


def _resize_nearest(planner: Planner, step: Step) -> None:
    (x,), y = planner.inputs(step), planner.result(step)
    fields = {"from": Place(x.block), "to": Place(y.block), "run": x.shape[3] * x.width, "batch": x.shape[0]}
    for size, places, old, new in zip(("height", "width"), ("rows", "columns"), x.shape[1:], y.shape[1:], strict=False):
        table = constants(nearest_places(old, new, step.attrs["coordinates"], np.zeros(0)).astype(np.int32))
        fields |= {size: old, f"new_{size}": new, places: table}
    planner.add(step, [Call("nearest", fields)])


def _take(planner: Planner, step: Step) -> None:
    (x, indices), y, axis = planner.inputs(step), planner.result(step), step.attrs["axis"]
    outer, inner = math.prod(x.shape[:axis]), math.prod(x.shape[axis + 1 :])
    length = y.count // (outer * inner)
    strides: tuple[int, ...] = (0, 1, 0)
    if step.op == "take_along":
        strides = broadcast_strides((outer, length, math.prod(indices.shape[axis + 1 :])), (outer, length, inner))
    fields: Fields = {"x": x.tensor, "indices": indices.tensor, "y": y.tensor}
    fields |= {"outer": outer, "size": x.shape[axis], "inner": inner, "length": length}
    fields |= zip(("outer_stride", "length_stride", "inner_stride"), strides, strict=True)
    planner.add(step, [Call("pick", fields)])


def _constant(planner: Planner, step: Step) -> None:
    y, codes = planner.result(step), step.arrays["codes"]
    table = constants(codes.astype(np.int64) - y.value.zero_point, codes.size * min(2 * y.width, 4))
    planner.add(step, [Call("recall", {"y": y.tensor, "count": y.count, "codes": table})])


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
    "flip": _flip,
    **dict.fromkeys(("depth_to_space", "space_to_depth", "channel_shuffle"), _rearranged),
    "resize_nearest": _resize_nearest,
    **dict.fromkeys(("take", "take_along"), _take),
    "constant": _constant,
    "clamp": _clamp,
}
