"""A TFLite file's inputs and outputs."""

import dataclasses

import numpy as np

from ...integer.program import Value
from ...ir.resolved import refuse
from . import moves
from .operations import clamped, type_of
from .writer import TensorRef, TensorType, Writer


def _port_type(writer: Writer, value: Value | None, type_: TensorType) -> TensorType:
    if value is None and writer.interface.io != "float":
        refuse(f'has no stored range, which io="{writer.interface.io}" needs. Use io="float", or give it "uint8"')
    if value is None or value.scale is None or writer.in_float:
        return type_
    if writer.interface.io == "float":
        return TensorType(type_.trials, "float32")
    return dataclasses.replace(type_, dtype=writer.interface.io, zero_point=writer.interface.zero_point(value))


def add_input(writer: Writer, name: str) -> TensorRef:
    value, writer.scope, order = writer.values.get(name), name, writer.interface.orders.get(name)
    floats = TensorType(tuple(trial[name] for trial in writer.sizes.trials), "float32")
    type_ = floats if value is None else type_of(writer, value, name)
    type_ = type_ if order is None else type_.reshaped(lambda shape: [shape[axis] for axis in order])
    port = x = writer.tensor(_port_type(writer, value, type_), "input")
    if port.type != type_:
        x = writer.add("QUANTIZE", [port], type_)
    x = x if value is None or value.scale is None or writer.in_float else clamped(writer, x, value)
    writer.tensors[name] = x if order is None else moves.transposed(writer, x, np.argsort(order).tolist())
    writer.ports.add(port.index)
    return port


def add_output(writer: Writer, name: str, result: str) -> TensorRef:
    value, writer.scope = writer.values.get(result), name
    x, order = writer.tensors[value.name if value else result], writer.interface.orders.get(name)
    x = x if order is None else moves.transposed(writer, x, order)
    if (type_ := _port_type(writer, value, x.type)) != x.type:
        return writer.add("QUANTIZE" if type_.scale else "DEQUANTIZE", [x], type_)
    if x.index in writer.ports:
        x = moves.reshaped_like(writer, x, x)  # a copy, since a tensor has only one name
    writer.ports.add(x.index)
    return x
