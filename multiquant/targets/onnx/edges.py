"""A file's inputs and outputs."""

import dataclasses

from ...backend_api import Shape, is_float
from ...integer.builder import value_on
from ...ir.resolved import ResolvedNode, refuse
from ...quant.codes import Grid
from ..file_formats import Port
from .rounding import arranged, rounded, snapped
from .writer import TensorRef, Writer, natural


def _port(writer: Writer, name: str, shape: Shape, dtype: str, grid: Grid | None) -> tuple[Port, tuple[int, ...]]:
    """The port with this default name, and the order of its axes."""
    interface, order = writer.interface, writer.interface.orders.get(name, natural(len(shape)))
    port = Port(interface.name(name), tuple(shape[axis] for axis in order), dtype)
    if interface.io == "float" or not is_float(dtype):
        return port, order
    if grid is None or not grid.is_static_per_tensor:
        refuse(f'has no stored range, which io="{interface.io}" needs. Use io="float", or give it "uint8"')
    value = value_on(grid, name, shape)
    return dataclasses.replace(
        port, dtype=interface.io, scale=value.scale, zero_point=interface.zero_point(value)
    ), order


def add_input(writer: Writer, node: ResolvedNode) -> Port:
    grid = node.grids[0]
    port, order = _port(writer, node.name, writer.sizes.inputs[node.name], node.dtype, grid)
    x = TensorRef(port.name, order, node.dtype)
    if port.scale is not None:
        name = writer.add(
            "DequantizeLinear", x.name, writer.constant(port.scale), writer.constant(port.zero_point, port.dtype)
        )
        x = dataclasses.replace(x, name=name)
    # A target's eval mode divides by the scale, as QuantizeLinear does.
    explicitly = port.scale is None and writer.target is None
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


def add_output(writer: Writer, name: str, result: str) -> Port:
    x, writer.scope = writer.values[result], name
    port, order = _port(writer, name, writer.shape(result), x.dtype, x.grid)
    source = arranged(writer, x, order)
    if port.scale is None:
        writer.add_with([port.name], "Identity", source)
    else:
        grid = writer.constant(port.scale), writer.constant(port.zero_point, port.dtype)
        writer.add_with([port.name], "QuantizeLinear", source, *grid)
    return port
