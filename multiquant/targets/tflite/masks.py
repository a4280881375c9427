"""The steps on masks and whole numbers. Comparisons go through int32, since those of codes lose fine scales."""

import functools

import numpy as np

from ...backend_api import Array
from ...integer.program import Step
from .writer import TensorRef, TensorType, Writer, broadcast

RELATIONS = {"<": "LESS", "<=": "LESS_EQUAL", ">": "GREATER", ">=": "GREATER_EQUAL", "==": "EQUAL", "!=": "NOT_EQUAL"}


def _as_int32(writer: Writer, x: TensorRef) -> TensorRef:
    return x if x.type.dtype == "int32" else writer.add("CAST", [x], TensorType(x.type.trials, "int32"))


def _with(writer: Writer, op: str, x: TensorRef, y: TensorRef) -> TensorRef:
    """A sum or a product in int32."""
    return writer.add(op.upper(), [x, y], broadcast(x.type, y.type), op, 1)


def _scaled(writer: Writer, x: TensorRef, multiplier: Array) -> TensorRef:
    y = _as_int32(writer, x)
    y = _with(writer, "Add", y, writer.constant(-x.type.zero_point)) if x.type.zero_point else y
    return (
        y
        if np.all(multiplier == 1) and np.size(multiplier) == 1
        else _with(writer, "Mul", y, writer.constant(multiplier))
    )


def compare(writer: Writer, step: Step, *inputs: TensorRef, type_: TensorType) -> TensorRef:
    if "threshold" in step.arrays:
        sides = [_as_int32(writer, inputs[0]), writer.constant(step.arrays["threshold"] + inputs[0].type.zero_point)]
    else:
        sides = [_scaled(writer, x, m) for x, m in zip(inputs, step.arrays["multiplier"], strict=True)]
    return writer.add(RELATIONS[step.attrs["relation"]], sides, type_)


def logic(writer: Writer, step: Step, *inputs: TensorRef, type_: TensorType) -> TensorRef:
    return writer.add(step.op.upper(), inputs, type_)


def where(writer: Writer, step: Step, mask: TensorRef, a: TensorRef, b: TensorRef, *, type_: TensorType) -> TensorRef:
    if type_.dtype == "bool":
        others = writer.add("LOGICAL_NOT", [mask], mask.type)
        parts = [writer.add("LOGICAL_AND", [x, y], broadcast(x.type, y.type)) for x, y in ((mask, a), (others, b))]
        return writer.add("LOGICAL_OR", parts, type_)
    if type_.dtype == "int32":  # TFLite Micro selects only codes and floats
        chosen = _as_int32(writer, mask)
        others = _with(writer, "Add", _with(writer, "Mul", chosen, writer.constant(-1)), writer.constant(1))
        return writer.add("ADD", [_with(writer, "Mul", chosen, a), _with(writer, "Mul", others, b)], type_, "Add", 1)
    return writer.add("SELECT_V2", [mask, a, b], type_)


def whole(writer: Writer, step: Step, *inputs: TensorRef, type_: TensorType) -> TensorRef:
    terms = [_scaled(writer, x, m) for x, m in zip(inputs, step.arrays["multiplier"], strict=True)]
    terms += [writer.constant(step.arrays["offset"])] * bool(step.arrays["offset"].any())
    return functools.reduce(functools.partial(_with, writer, "Add"), terms)


def whole_product(writer: Writer, step: Step, a: TensorRef, b: TensorRef, *, type_: TensorType) -> TensorRef:
    return _with(writer, "Mul", _as_int32(writer, a), _as_int32(writer, b))


def whole_cumsum(writer: Writer, step: Step, x: TensorRef, *, type_: TensorType) -> TensorRef:
    return writer.add("CUMSUM", [_as_int32(writer, x), writer.constant(step.attrs["axis"])], type_, "Cumsum")
