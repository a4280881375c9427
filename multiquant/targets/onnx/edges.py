"""A file's inputs and outputs."""

import dataclasses

from ...backend_api import is_float
from ...integer.builder import value_on
from ...ir.resolved import ResolvedNode, refuse
from ...quant.codes import Grid
from ..file_formats import Port, int8_offset
from .rounding import arranged, rounded, snapped
from .writer import TensorRef, Writer, natural


def _as_int8(port: Port, grid: Grid | None) -> Port:
    if grid is None or not grid.is_static_per_tensor or grid.scheme.bits > 8:
        refuse('has no stored range of up to 8 bits, which io="int8" needs. Use io="float", or give it "uint8"')
    value = value_on(grid, port.name, port.shape)
    return dataclasses.replace(port, dtype="int8", scale=value.scale, zero_point=value.zero_point + int8_offset(value))


def add_input(writer: Writer, node: ResolvedNode, io: str) -> Port:
    port, grid = Port(node.name, writer.sizes.inputs[node.name], node.dtype), node.grids[0]
    x = TensorRef(node.name, natural(len(port.shape)), port.dtype)
    if io == "int8" and is_float(port.dtype):
        port = _as_int8(port, grid)
        name = writer.add(
            "DequantizeLinear", x.name, writer.constant(port.scale), writer.constant(port.zero_point, "int8")
        )
        x = dataclasses.replace(x, name=name)
    explicitly = io == "float"
    if (
        explicitly
        and grid is not None
        and grid.is_static_per_tensor
        and not grid.is_binary
        and port.shape[1:][-1:] == (1,)
    ):
        # ONNX Runtime's Mul is not vectorized if the last axis has size 1, so squeeze that axis first.
        last = writer.integers([-1])
        name = snapped(writer, writer.add("Squeeze", x.name, last), grid.scale)
        x, explicitly = dataclasses.replace(x, name=writer.add("Unsqueeze", name, last)), False
    writer.values[node.name] = x if grid is None else rounded(writer, x, grid, explicitly=explicitly)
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
