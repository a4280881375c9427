"""A loop over time: as the runtime's WHILE, or with its body written out for each time step."""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np

from ...integer.program import Step
from . import moves
from .operations import stored_type
from .writer import TensorRef, TensorType, Writer

_WHOLE_AXIS = (None, None, None)
# Takes a frame and the state, and gives the step's result and the next state.
Advance = Callable[[TensorRef, Sequence[TensorRef]], tuple[TensorRef, list[TensorRef]]]


def loop(
    writer: Writer, step: Step, x: TensorRef, *state: TensorRef, type_: TensorType, add_step: Callable[..., None]
) -> TensorRef:
    attrs, batches = step.attrs, [shape[0] for shape in x.type.trials]

    def row_type(name: str) -> TensorType:
        value = writer.values[name]
        return stored_type(value, tuple((batch, *value.shape[-1:]) for batch in batches))

    def advance(frame: TensorRef, now: Sequence[TensorRef]) -> tuple[TensorRef, list[TensorRef]]:
        writer.tensors |= zip((attrs["frame"], *attrs["state"]), (frame, *now), strict=True)
        for inner in step.body:
            add_step(writer, inner, row_type(inner.outputs[0]))
        writer.scope = step.name
        return writer.tensors[attrs["result"]], [writer.tensors[name] for name in attrs["next_state"]]

    first = list(state) or [_zeros(writer, x, row_type(name)) for name in attrs["state"]]
    is_written_out = x.type.shape[1] == 1 or (writer.target is not None and writer.target.compiler is not None)
    y, last = (_written_out if is_written_out else _while)(writer, x, first, type_, advance)
    writer.tensors |= zip(step.outputs[1:], last[1:], strict=True)
    return y


def _zeros(writer: Writer, x: TensorRef, type_: TensorType) -> TensorRef:
    """Zeros of a type whose leading sizes are those of `x`."""
    zero = writer.constant(np.full(type_.shape[-1], type_.zero_point), type_.dtype, type_.scale, type_.zero_point)
    if None not in type_.shape:
        return writer.constant(np.full(type_.shape, type_.zero_point), type_.dtype, type_.scale, type_.zero_point)
    # A product keeps the shape known before the first operator runs, which the fast kernels need.
    column = moves.sliced(writer, x, (_WHOLE_AXIS, _WHOLE_AXIS if len(type_.shape) == 3 else 0, (0, 1, None)))
    if not writer.in_float:
        column = writer.add("QUANTIZE", [column], dataclasses.replace(type_, trials=column.type.trials))
    return writer.add("MUL", [column, zero], type_, "Mul")


def _written_out(
    writer: Writer, x: TensorRef, state: list[TensorRef], type_: TensorType, advance: Advance
) -> tuple[TensorRef, list[TensorRef]]:
    results, (_, length, features) = [], x.type.shape
    for time in range(length):
        frame = x if length == 1 else moves.sliced(writer, x, (_WHOLE_AXIS, (time, time + 1, None)))
        result, state = advance(moves.reshaped(writer, frame, (-1, features)), state)
        results.append(moves.reshaped(writer, result, (-1, 1, type_.shape[-1])))
    return moves.joined(writer, results, 1), state


def _while(
    writer: Writer, x: TensorRef, state: list[TensorRef], type_: TensorType, advance: Advance
) -> tuple[TensorRef, list[TensorRef]]:
    start, is_fixed = [writer.constant([0]), x, _zeros(writer, x, type_), *state], moves.is_fixed(writer)
    counter, triple, types = start[0].type, TensorType(((3,),), "int32"), [item.type for item in start]
    with writer.subgraph(types) as condition:
        time, sequence = condition.inputs[:2]
        length = writer.constant([x.type.shape[1]]) if is_fixed else moves.sizes_of(writer, sequence, [1])
        condition.outputs.append(writer.add("LESS", [time, length], TensorType(((1,),), "bool")))
    with writer.subgraph(types) as body:
        time, sequence, results, *now = body.inputs
        corner = writer.add("MUL", [time, writer.constant([0, 1, 0])], triple, "Mul", 1)
        one = x.type.reshaped(lambda shape: (shape[0], 1, shape[2]))
        if is_fixed:  # TFLite Micro's GATHER has no 16 bits
            frame = writer.add("SLICE", [sequence, corner, writer.constant(one.shape)], one, "Slice", 2)
        else:
            frame = writer.add("GATHER", [sequence, time], one, "Gather", axis=1)
        result, now = advance(moves.reshaped(writer, frame, (-1, x.type.shape[2])), now)
        result = moves.reshaped(writer, result, (-1, 1, type_.shape[-1]))
        if is_fixed:  # and it cannot write into a tensor
            results = moves.joined(writer, [moves.sliced(writer, results, (_WHOLE_AXIS, (1, None, None))), result], 1)
        else:
            results = writer.add("DYNAMIC_UPDATE_SLICE", [results, result, corner], type_)
        body.outputs += [writer.add("ADD", [time, writer.constant([1])], counter, "Add", 1), sequence, results, *now]
    indices = {"condSubgraphIndex": condition.index, "bodySubgraphIndex": body.index}
    _, _, y, *last = writer.add_with(types, "WHILE", start, "While", **indices)
    return y, last
