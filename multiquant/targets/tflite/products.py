"""The steps that a transformer's blocks add: products of two tensors, and positions."""

import dataclasses

import numpy as np

from ...integer.program import Step
from ...ir.operations import OPERATIONS
from . import moves
from .writer import TensorRef, TensorType, Writer


def batch_matmul(writer: Writer, a: TensorRef, b: TensorRef, type_: TensorType, is_swapped: bool) -> TensorRef:
    """With `is_swapped`, `b` has its last two axes swapped. TFLite Micro would otherwise keep a copy of it for good."""
    if not is_swapped and moves.is_fixed(writer):
        rank = len(b.type.shape)
        b, is_swapped = moves.transposed(writer, b, (*range(rank - 2), rank - 1, rank - 2)), True
    version = 3 if type_.dtype == "int16" else 1
    return writer.add("BATCH_MATMUL", [a, b], type_, "BatchMatMul", version, adjY=is_swapped)


def matmul(writer: Writer, step: Step, a: TensorRef, b: TensorRef, *, type_: TensorType, activation: int) -> TensorRef:
    return batch_matmul(writer, a, b, type_, step.attrs.get("is_swapped", False))


def squares(writer: Writer, step: Step, x: TensorRef, *, type_: TensorType, activation: int) -> TensorRef:
    rows = moves.reshaped(writer, x, (-1, 1, x.type.shape[-1]))
    sums = dataclasses.replace(type_, trials=tuple((*shape[:2], 1) for shape in rows.type.trials))
    return moves.reshaped(writer, batch_matmul(writer, rows, rows, sums, True), type_.shape)


def positions(writer: Writer, step: Step, like: TensorRef, *, type_: TensorType) -> TensorRef:
    attrs = {key: step.attrs[key] for key in OPERATIONS["positions"].attrs}
    if None not in type_.shape:
        return writer.constant(OPERATIONS["positions"].run(np.broadcast_to(0, like.type.trials[0]), **attrs))
    places = counted(writer, like, attrs["axis"])
    if not attrs["pairs"]:
        return places
    shifted = writer.add("ADD", [places, writer.constant(attrs["most"] - 1)], places.type, "Add", 1)
    return writer.add("SUB", [shifted, moves.expanded(writer, places, 1)], type_, "Sub", 1)


def counted(writer: Writer, x: TensorRef, axis: int) -> TensorRef:
    """0, 1, 2, ... for each place along an axis."""
    vector = TensorType(tuple((shape[axis],) for shape in x.type.trials), "int32")
    if (size := x.type.shape[axis]) is not None:
        return writer.constant(np.arange(size))
    size = moves.reshaped(writer, moves.sizes_of(writer, x, [axis % len(x.type.shape)]), ())
    return writer.add("RANGE", [writer.constant(0), size, writer.constant(1)], vector)


def reshape_along(writer: Writer, step: Step, x: TensorRef, *counters: TensorRef, type_: TensorType) -> TensorRef:
    if type_.shape.count(None) < 2:
        return moves.reshaped_by(writer, x, type_, x, ())
    lengths = (moves.sizes_of(writer, counter, [0]) for counter in counters)
    sizes = [next(lengths) if size is None else writer.constant([size]) for size in step.attrs["shape"]]
    return writer.add("RESHAPE", [x, moves.joined(writer, sizes, 0)], type_)
