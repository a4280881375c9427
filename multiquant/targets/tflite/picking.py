"""The steps that move blocks of pixels, or pick codes by their index."""

import dataclasses
import math
from typing import Any

import numpy as np

from ...integer.program import Step
from ...ir.resolved import refuse
from ...ops.blocks import rearrangement
from . import moves
from .writer import TensorRef, TensorType, Writer


def blocks(writer: Writer, step: Step, x: TensorRef, *, type_: TensorType) -> TensorRef:
    block, order, spreads = step.attrs["block"], step.attrs["order"], step.op == "depth_to_space"
    # Vela has neither operator, and TFLite Micro has them only for 8 bits.
    has_operator = x.type.dtype == "int8" and not (writer.target and writer.target.compiler)
    if has_operator and order == "DCR" and len(block) == 2 and block[0] == block[1]:
        options = "DepthToSpace" if spreads else "SpaceToDepth"
        return writer.add(step.op.upper(), [x], type_, options, 2, blockSize=block[0])
    axes, last = rearrangement(step.op, x.type.trials[0], block, order)[1], len(block) + 1
    split = x.type.reshaped(lambda shape: rearrangement(step.op, shape, block, order)[0])
    area, (down, across) = math.prod(block), (1, *block)[-2:]
    terms: list[Any] = [-1, down, (last - 1, 1, across), across, (last, 1, 1)]
    result = [*((axis, 1, size) for axis, size in enumerate((1, *block))), (last, area, 1)]
    if spreads:
        depth = (last, 1, area)
        terms = [-1, (last - 1, 1, 1), *([depth, down, across] if order == "CRD" else [down, across, depth])]
        result = [*((axis, size, 1) for axis, size in enumerate((1, *block))), depth]
    y = moves.transposed(writer, moves.reshaped_by(writer, x, split, x, terms), axes)
    return moves.reshaped_by(writer, y, type_, x, result)


def channel_shuffle(writer: Writer, step: Step, x: TensorRef, *, type_: TensorType) -> TensorRef:
    if (channels := type_.shape[-1]) is None:
        refuse("shuffles a free number of channels. Fix that size in shapes=")
    runs = moves.reshaped(writer, x, (-1, step.attrs["groups"], channels // step.attrs["groups"]))
    return moves.reshaped_like(writer, moves.transposed(writer, runs, (0, 2, 1)), x)


def flip(writer: Writer, step: Step, x: TensorRef, *, type_: TensorType) -> TensorRef:
    axis, rank = step.attrs["axis"], len(type_.shape)
    if writer.target and writer.target.most_sliced_axes and rank > writer.target.most_sliced_axes:
        shape = type_.trials[0]
        rows = moves.reshaped(writer, x, (math.prod(shape[:axis]), shape[axis], -1))
        return moves.reshaped_like(writer, _reversed(writer, rows, 1), x)
    return _reversed(writer, x, axis)


def _reversed(writer: Writer, x: TensorRef, axis: int) -> TensorRef:
    rank = len(x.type.shape)
    zeros, strides = writer.constant([0] * rank), writer.constant(np.where(np.arange(rank) == axis, -1, 1))
    whole = dict.fromkeys(("beginMask", "endMask"), 2**rank - 1)
    return writer.add("STRIDED_SLICE", [x, zeros, zeros, strides], x.type, "StridedSlice", **whole)


def take(writer: Writer, step: Step, x: TensorRef, indices: TensorRef, *, type_: TensorType) -> TensorRef:
    return writer.add("GATHER", [x, indices], type_, "Gather", axis=step.attrs["axis"])


def take_along(writer: Writer, step: Step, x: TensorRef, indices: TensorRef, *, type_: TensorType) -> TensorRef:
    """GATHER pairs the leading axes of its operands, so any later axes of the indices have to come first."""
    axis, rank = step.attrs["axis"], len(type_.shape)
    if set(indices.type.shape[axis + 1 :]) <= {1}:
        rows = indices.type.reshaped(lambda shape: shape[: axis + 1])
        indices = moves.reshaped_by(writer, indices, rows, indices, [(kept, 1, 1) for kept in range(axis + 1)])
        return writer.add("GATHER", [x, indices], type_, "Gather", 5, axis=axis, batchDims=axis)
    if writer.target is not None and "transpose" not in (writer.target.on_indices or ["transpose"]):
        refuse("needs the op transpose on its indices, which the runtime lacks. Gather along the last axis")
    order = [*range(axis), *range(axis + 1, rank), axis]
    inputs = [moves.transposed(writer, item, order) for item in (x, indices)]
    moved = dataclasses.replace(type_, trials=inputs[1].type.trials)
    y = writer.add("GATHER", inputs, moved, "Gather", 5, axis=rank - 1, batchDims=rank - 1)
    return moves.transposed(writer, y, np.argsort(order).tolist())


def resize_nearest(writer: Writer, step: Step, x: TensorRef, *like: TensorRef, type_: TensorType) -> TensorRef:
    coordinates, size = step.attrs["coordinates"], moves.new_size(writer, (x, *like)[-1], type_, step.attrs["factor"])
    options = {"alignCorners": coordinates == "align_corners", "halfPixelCenters": coordinates == "half_pixel"}
    return writer.add("RESIZE_NEAREST_NEIGHBOR", [x, size], type_, "ResizeNearestNeighbor", **options)


def argmax(writer: Writer, step: Step, x: TensorRef, *, type_: TensorType) -> TensorRef:
    axis = step.attrs["axis"]
    if x.type.dtype == "int32" and writer.target is not None and "argmax" in writer.target.only_8_bits:
        refuse("needs the op argmax on whole numbers, which the runtime lacks. Convert them to floats first")
    if x.type.dtype == "int16" and not writer.in_float:
        if writer.target is not None and "argmax" in writer.target.only_8_bits:
            fix = writer.override_hint(step.inputs[0], "activations", "uint8")
            refuse(f"needs the op argmax, which the runtime has only for 8 bits. Give its input those, as with {fix}")
        x = writer.add("CAST", [x], TensorType(x.type.trials, "int32"))
    bare = TensorType(x.type.trials, "int32").reshaped(lambda shape: shape[:axis] + shape[axis + 1 :])
    y = writer.add("ARG_MAX", [x, writer.constant([axis])], bare, "ArgMax", 2, outputType=2)
    return moves.expanded(writer, y, axis) if step.attrs["keepdims"] else y
