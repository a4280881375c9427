"""A file's inputs and outputs."""

import dataclasses

from ...backend_api.dispatch import is_float
from ...integer.builder import refuse, value_on
from ...passes.resolve import Unit
from ...quant.codes import Grid
from ..file_formats import Port, int8_offset
from .rounding import arranged, rounded, snapped
from .writer import TensorRef, Writer, natural


def _as_int8(port: Port, grid: Grid | None) -> Port:
    if grid is None or not grid.is_static_per_tensor or grid.scheme.bits > 8:
        refuse('has no stored range of up to 8 bits, which io="int8" needs. Use io="float", or give it "uint8"')
    value = value_on(grid, port.name, port.shape)
    return dataclasses.replace(port, dtype="int8", scale=value.scale, zero_point=value.zero_point + int8_offset(value))


def add_input(writer: Writer, unit: Unit, io: str) -> Port:
    port, grid = Port(unit.name, writer.sizes.inputs[unit.name], unit.node.dtype), unit.grids[0]
    x = TensorRef(unit.name, natural(len(port.shape)), port.dtype)
    if io == "int8" and is_float(port.dtype):
        port = _as_int8(port, grid)
        name = writer.add(
            "DequantizeLinear", x.name, writer.constant(port.scale), writer.constant(port.zero_point, "int8")
        )
        x = dataclasses.replace(x, name=name)
    apart = io == "float"
    if apart and grid is not None and grid.is_static_per_tensor and not grid.is_binary and port.shape[1:][-1:] == (1,):
        # ONNX Runtime multiplies value by value along a last axis of one.
        last = writer.integers([-1])
        name = snapped(writer, writer.add("Squeeze", x.name, last), grid.scale)
        x, apart = dataclasses.replace(x, name=writer.add("Unsqueeze", name, last)), False
    writer.values[unit.name] = x if grid is None else rounded(writer, x, grid, apart=apart)
    return port


def add_output(writer: Writer, name: str, result: str, io: str) -> Port:
    x, writer.scope = writer.values[result], name
    port, source = Port(name, writer.shape(result), x.dtype), arranged(writer, x, natural(len(x.order)))
    if io == "float" or not is_float(x.dtype):
        writer.add_with([name], "Identity", source)
        return port
    port = _as_int8(port, x.grid)
    writer.add_with(
        [name], "QuantizeLinear", source, writer.constant(port.scale), writer.constant(port.zero_point, "int8")
    )
    return port
