"""Operators that only rearrange codes."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from ...backend_api.contract import Pairs
from ...integer.builder import refuse
from ...integer.program import Step
from .writer import TensorRef, TensorType, Writer


def expanded(writer: Writer, x: TensorRef, axis: int) -> TensorRef:
    form = x.form.reshaped(lambda shape: (*shape[:axis], 1, *shape[axis:]))
    return writer.add("EXPAND_DIMS", [x, writer.constant(axis)], form)


def as_image(writer: Writer, x: TensorRef) -> TensorRef:
    return x if len(x.form.shape) == 4 else expanded(writer, x, 1)


def from_image(writer: Writer, y: TensorRef, form: TensorType) -> TensorRef:
    return y if len(form.shape) == 4 else writer.add("SQUEEZE", [y], form, "Squeeze", squeezeDims=[1])


def _shape_of(writer: Writer, x: TensorRef) -> TensorRef:
    return writer.add("SHAPE", [x], TensorType(((len(x.form.shape),),), "int32"), "Shape", outType=2)


def reshaped_like(writer: Writer, y: TensorRef, x: TensorRef) -> TensorRef:
    shape = x.form.shape
    target = writer.constant([size or -1 for size in shape]) if shape.count(None) < 2 else _shape_of(writer, x)
    return writer.add("RESHAPE", [y, target], dataclasses.replace(y.form, trials=x.form.trials))


def reshape(writer: Writer, step: Step, x: TensorRef, form: TensorType) -> TensorRef:
    if form.shape.count(None) < 2:
        return writer.add("RESHAPE", [x, writer.constant([size or -1 for size in form.shape])], form)
    wanted, vector = step.attrs.get("shape", (None, -1)), TensorType(((len(form.shape),),), "int32")
    places = writer.constant([axis if size is None else 0 for axis, size in enumerate(wanted)])
    kept = writer.add("GATHER", [_shape_of(writer, x), places], vector, "Gather", 1)
    kept = writer.add("MUL", [kept, writer.constant([size is None for size in wanted])], vector, "Mul", 1)
    target = writer.add("ADD", [kept, writer.constant([size or 0 for size in wanted])], vector, "Add", 1)
    return writer.add("RESHAPE", [x, target], form)


def transposed(writer: Writer, x: TensorRef, axes: Sequence[int]) -> TensorRef:
    form = x.form.reshaped(lambda shape: [shape[axis] for axis in axes])
    return writer.add("TRANSPOSE", [x, writer.constant(axes)], form)


def padded(writer: Writer, x: TensorRef, widths: Pairs, fill: int) -> TensorRef:
    form = x.form.reshaped(lambda shape: [size + sum(pair) for size, pair in zip(shape, widths, strict=True)])
    if fill == form.zero_point:
        return writer.add("PAD", [x, writer.constant(widths)], form)
    code = writer.constant(fill, form.dtype, form.scale, form.zero_point)
    return writer.add("PADV2", [x, writer.constant(widths), code], form)


def _as_int32(position: int) -> int:
    return min(max(position, -(2**30)), 2**30)  # with room for the runtime to add a size


def take_slice(writer: Writer, step: Step, x: TensorRef, form: TensorType) -> TensorRef:
    index = step.attrs["index"]
    items = [item for item in index if item is not None]
    if any(item != (None, None, None) for item in items):
        items += [(None, None, None)] * (len(x.form.shape) - len(items))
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
        cut = x.form.reshaped(lambda shape: np.broadcast_to(0, shape)[picks].shape)
        x = writer.add("STRIDED_SLICE", [x, *map(writer.constant, (begin, end, strides))], cut, "StridedSlice", **masks)
    for axis, item in enumerate(item for item in index if not isinstance(item, int)):
        x = expanded(writer, x, axis) if item is None else x
    return x


def upsample(writer: Writer, step: Step, x: TensorRef, form: TensorType) -> TensorRef:
    if len(form.shape) > 4:
        refuse("upsamples more than two axes. Reshape it to (batch, height, width, channels) first")
    x, factors = as_image(writer, x), (1, *step.attrs["factor"])[-2:]
    image = x.form.reshaped(lambda shape: (shape[0], shape[1] * factors[0], shape[2] * factors[1], shape[3]))
    if None in image.shape[1:3]:
        pair = TensorType(((2,),), "int32")
        sizes = writer.add("GATHER", [_shape_of(writer, x), writer.constant([1, 2])], pair, "Gather", 1)
        target = writer.add("MUL", [sizes, writer.constant(factors)], pair, "Mul", 1)
    else:
        target = writer.constant(image.shape[1:3])
    # From pixels' centres, a position that float32 rounds down cannot fall into the pixel before.
    y = writer.add("RESIZE_NEAREST_NEIGHBOR", [x, target], image, "ResizeNearestNeighbor", halfPixelCenters=True)
    return from_image(writer, y, form)
