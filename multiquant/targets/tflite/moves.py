"""Operators that only rearrange codes."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...backend_api import Pairs, Shape
from ...integer.program import Step
from ...ir.resolved import refuse
from ...ops.shapes import size_terms
from ..catalog import MOST_TFLITE_AXES
from .writer import TensorRef, TensorType, Writer


def is_fixed(writer: Writer) -> bool:
    """If so, RESHAPE stands for the operators that add or drop an axis, since it alone needs no copy."""
    return writer.target is not None and writer.target.has_fixed_sizes


def reshaped(writer: Writer, x: TensorRef, shape: Shape) -> TensorRef:
    """`shape` may have one -1, which is spelled out if that size is fixed."""
    type_ = x.type.reshaped(lambda old: np.broadcast_to(0, old).reshape(shape).shape)
    return writer.add("RESHAPE", [x, writer.constant([size or -1 for size in type_.shape])], type_)


def expanded(writer: Writer, x: TensorRef, axis: int) -> TensorRef:
    type_ = x.type.reshaped(lambda shape: (*shape[:axis], 1, *shape[axis:]))
    if is_fixed(writer):
        return reshaped(writer, x, type_.shape)
    return writer.add("EXPAND_DIMS", [x, writer.constant(axis)], type_)


def as_image(writer: Writer, x: TensorRef) -> TensorRef:
    return x if len(x.type.shape) == 4 else expanded(writer, x, 1)


def from_image(writer: Writer, y: TensorRef, type_: TensorType) -> TensorRef:
    if len(type_.shape) == 4:
        return y
    if is_fixed(writer):
        return reshaped(writer, y, type_.shape)
    return writer.add("SQUEEZE", [y], type_, "Squeeze", squeezeDims=[1])


def _shape_of(writer: Writer, x: TensorRef) -> TensorRef:
    return writer.add("SHAPE", [x], TensorType(((len(x.type.shape),),), "int32"), "Shape", outType=2)


def reshaped_like(writer: Writer, y: TensorRef, x: TensorRef) -> TensorRef:
    shape = x.type.shape
    target = writer.constant([size or -1 for size in shape]) if shape.count(None) < 2 else _shape_of(writer, x)
    return writer.add("RESHAPE", [y, target], dataclasses.replace(y.type, trials=x.type.trials))


def sizes_of(writer: Writer, x: TensorRef, axes: Sequence[int]) -> TensorRef:
    return writer.add(
        "GATHER", [_shape_of(writer, x), writer.constant(axes)], TensorType(((len(axes),),), "int32"), "Gather", 1
    )


def reshaped_by(writer: Writer, x: TensorRef, type_: TensorType, like: TensorRef, terms: Sequence[Any]) -> TensorRef:
    """Each term is a size, or (axis, times, over) for a multiple or part of a size of `like`."""
    if type_.shape.count(None) < 2:
        return writer.add("RESHAPE", [x, writer.constant([size or -1 for size in type_.shape])], type_)
    axes, times, over = zip(*(term if isinstance(term, tuple) else (0, 0, 1) for term in terms), strict=True)
    sizes = sizes_of(writer, like, axes)
    sizes = writer.add("MUL", [sizes, writer.constant(times)], sizes.type, "Mul", 1)
    sizes = writer.add("FLOOR_DIV", [sizes, writer.constant(over)], sizes.type) if max(over) > 1 else sizes
    fixed = writer.constant([0 if isinstance(term, tuple) else term for term in terms])
    return writer.add("RESHAPE", [x, writer.add("ADD", [sizes, fixed], sizes.type, "Add", 1)], type_)


def reshape(writer: Writer, step: Step, x: TensorRef, type_: TensorType) -> TensorRef:
    return reshaped_by(writer, x, type_, x, size_terms(step.attrs.get("shape", (None, -1))))


def joined(writer: Writer, inputs: Sequence[TensorRef], axis: int) -> TensorRef:
    most = (writer.target and writer.target.most_joined) or len(inputs)
    if len(inputs) > most:
        return joined(writer, [joined(writer, inputs[i : i + most], axis) for i in range(0, len(inputs), most)], axis)
    count = max(len(x.type.trials) for x in inputs)  # a constant has one
    trials = (
        (*shapes[0][:axis], sum(shape[axis] or 0 for shape in shapes), *shapes[0][axis + 1 :])
        for shapes in zip(*((x.type.trials * count)[:count] for x in inputs), strict=True)
    )
    type_ = dataclasses.replace(inputs[0].type, trials=tuple(trials))
    return inputs[0] if len(inputs) == 1 else writer.add("CONCATENATION", inputs, type_, "Concatenation", axis=axis)


def transposed(writer: Writer, x: TensorRef, axes: Sequence[int]) -> TensorRef:
    if x.index in writer.transposes:
        x, earlier = writer.transposes[x.index]
        axes = [earlier[axis] for axis in axes]
    if list(axes) == sorted(axes):
        return x
    type_ = x.type.reshaped(lambda shape: [shape[axis] for axis in axes])
    moved = [axis for axis in axes if x.type.shape[axis] != 1]
    if is_fixed(writer) and moved == sorted(moved):
        y = reshaped(writer, x, type_.shape)
    elif is_fixed(writer) and len(axes) > MOST_TFLITE_AXES:
        y = reshaped(writer, _transposed_in_runs(writer, x, axes), type_.shape)
    elif x.type.dtype in ("bool", "int32") and writer.target is not None and "take" in writer.target.only_8_bits:
        y = _by_way_of_floats(writer, x, axes, type_)
    else:
        y = writer.add("TRANSPOSE", [x, writer.constant(axes)], type_)
    writer.transposes[y.index] = x, axes
    return y


def _transposed_in_runs(writer: Writer, x: TensorRef, axes: Sequence[int]) -> TensorRef:
    """With the axes that stay neighbours merged, since TFLite Micro transposes at most five."""
    shape, starts = (
        x.type.trials[0],
        [axis for axis, before in zip(axes, (None, *axes), strict=False) if axis - 1 != before],
    )
    if len(starts) > MOST_TFLITE_AXES:
        refuse(f"reorders more than {MOST_TFLITE_AXES} axes. Use two transposes")
    sizes = [math.prod(shape[start:stop]) for start, stop in itertools.pairwise([*sorted(starts), len(shape)])]
    return transposed(writer, reshaped(writer, x, tuple(sizes)), [sorted(starts).index(start) for start in starts])


def _by_way_of_floats(writer: Writer, x: TensorRef, axes: Sequence[int], type_: TensorType) -> TensorRef:
    """TFLite Micro transposes no masks and no whole numbers."""
    if x.type.dtype != "bool":
        refuse("reorders the axes of whole numbers, which the runtime cannot. Convert them to floats before the model")
    ones = writer.add("CAST", [x], TensorType(x.type.trials, "float32"))
    moved = writer.add("TRANSPOSE", [ones, writer.constant(axes)], TensorType(type_.trials, "float32"))
    return writer.add(
        "NOT_EQUAL", [writer.add("CAST", [moved], TensorType(type_.trials, "int32")), writer.constant(0)], type_
    )


def padded(writer: Writer, x: TensorRef, widths: Pairs, fill: int) -> TensorRef:
    type_ = x.type.reshaped(lambda shape: [size + sum(pair) for size, pair in zip(shape, widths, strict=True)])
    if fill == type_.zero_point:
        return writer.add("PAD", [x, writer.constant(widths)], type_)
    code = writer.constant(fill, type_.dtype, type_.scale, type_.zero_point)
    return writer.add("PADV2", [x, writer.constant(widths), code], type_)


def _as_int32(position: int) -> int:
    return min(max(position, -(2**30)), 2**30)  # with room for the runtime to add a size


def sliced(writer: Writer, x: TensorRef, index: Sequence[Any]) -> TensorRef:
    items = [item for item in index if item is not None]
    if any(item != (None, None, None) for item in items):
        items += [(None, None, None)] * (len(x.type.shape) - len(items))
        cuts = [(item, item + 1 or None, 1) if isinstance(item, int) else item for item in items]
        begin, end, strides = (
            [_as_int32(cut[part] or default) for cut in cuts] for part, default in enumerate((0, 0, 1))
        )
        masks = {
            "beginMask": sum(1 << axis for axis, cut in enumerate(cuts) if cut[0] is None),
            "endMask": sum(1 << axis for axis, cut in enumerate(cuts) if cut[1] is None),
            "shrinkAxisMask": sum(1 << axis for axis, item in enumerate(items) if isinstance(item, int)),
        }
        picks = tuple(item if isinstance(item, int) else slice(*item) for item in items)
        cut = x.type.reshaped(lambda shape: np.broadcast_to(0, shape)[picks].shape)
        x = writer.add("STRIDED_SLICE", [x, *map(writer.constant, (begin, end, strides))], cut, "StridedSlice", **masks)
    for axis, item in enumerate(item for item in index if not isinstance(item, int)):
        x = expanded(writer, x, axis) if item is None else x
    return x


def roll(writer: Writer, step: Step, x: TensorRef, type_: TensorType) -> TensorRef:
    shift, axis = step.attrs["shift"], step.attrs["axis"]
    # A size that is equal in all trials, as after x[:, :4], may still change with a free size of the input.
    is_free = axis == 0 or any(None in shape[1:] for shape in writer.sizes.inputs.values())
    if (size := type_.shape[axis]) and not is_free:
        places = writer.constant(np.roll(np.arange(size), shift))
    else:
        vector = TensorType(tuple((shape[axis],) for shape in type_.trials), "int32")
        size = writer.add(
            "GATHER", [_shape_of(writer, x), writer.constant(axis)], TensorType(((),), "int32"), "Gather", 1
        )
        places = writer.add("RANGE", [writer.constant(0), size, writer.constant(1)], vector)
        places = writer.add("ADD", [places, writer.constant(-shift)], vector, "Add", 1)
        places = writer.add("FLOOR_MOD", [places, size], vector)
    return writer.add("GATHER", [x, places], type_, "Gather", axis=axis)


def upsample(writer: Writer, step: Step, x: TensorRef, type_: TensorType) -> TensorRef:
    if len(type_.shape) > 4:
        refuse("upsamples more than two axes. Reshape it to (batch, height, width, channels) first")
    x, factors = as_image(writer, x), (1, *step.attrs["factor"])[-2:]
    image = x.type.reshaped(lambda shape: (shape[0], shape[1] * factors[0], shape[2] * factors[1], shape[3]))
    target = new_size(writer, x, image, factors)
    # With half-pixel centres, float32 rounding cannot move a position into the previous pixel.
    y = writer.add("RESIZE_NEAREST_NEIGHBOR", [x, target], image, "ResizeNearestNeighbor", halfPixelCenters=True)
    return from_image(writer, y, type_)


def new_size(writer: Writer, like: TensorRef, image: TensorType, factors: Sequence[int] | None) -> TensorRef:
    if None not in image.shape[1:3]:
        return writer.constant(image.shape[1:3])
    sizes = sizes_of(writer, like, [1, 2])
    return writer.add("MUL", [sizes, writer.constant(factors)], sizes.type, "Mul", 1) if factors else sizes


def resize(writer: Writer, step: Step, x: TensorRef, *like: TensorRef, type_: TensorType, activation: int) -> TensorRef:
    factors, coordinates = step.attrs["factor"], step.attrs["coordinates"]
    if (x.type.scale, x.type.zero_point) != (type_.scale, type_.zero_point):
        refuse("is a resize whose scale is not its input's. Give its input a uintN spec, and the node no override")
    # A computed size leaves the operator to LiteRT's own kernel, whose 10-bit ratio drifts unless it is exact.
    if None in type_.shape[1:3] and (like or coordinates == "align_corners" or any(512 % n for n in factors)):
        refuse("resizes at a free size by a ratio that need not be a power of two. Fix the size in shapes=")
    options = {"alignCorners": coordinates == "align_corners", "halfPixelCenters": coordinates == "half_pixel"}
    return writer.add(
        "RESIZE_BILINEAR", [x, new_size(writer, (x, *like)[-1], type_, factors)], type_, "ResizeBilinear", 3, **options
    )
