"""Quantizing activations in the ONNX graph."""

from typing import Any

import numpy as np

from ...backend_api import Array
from ...ir.resolved import refuse
from ...quant import affine
from ...quant.codes import Grid
from ...quant.grids import SCALE_FLOOR
from . import remarks
from .weights import float8_dtype
from .writer import TensorRef, Writer


def _storage(grid: Grid) -> tuple[str, int]:
    """The dtype that stores the codes, and the offset added to them. It is unsigned, as every CPU has such kernels."""
    bits = 8 if grid.scheme.bits <= 8 else 16
    return f"uint{bits}", 2 ** (bits - 1) if grid.scheme.qmin < 0 else 0


def pair(writer: Writer, x: str, grid: Grid, limits: tuple[int, int] | None = None) -> str:
    """Add a QuantizeLinear and DequantizeLinear pair. Codes are clipped to `limits` if their dtype is wider."""
    dtype, offset = _storage(grid)
    scale, zero_point = writer.constant(grid.scale), writer.constant(grid.zero_point + offset, dtype)
    ends = [] if limits is None else [code + offset for code in limits]
    ends = [] if ends == [0, np.iinfo(dtype).max] else ends
    if ends and dtype == "uint16":  # ONNX Runtime has no uint16 Clip
        x = writer.add("Clip", x, *(writer.constant((end - offset - grid.zero_point) * grid.scale) for end in ends))
    codes = writer.add("QuantizeLinear", x, scale, zero_point)
    if ends and dtype == "uint8":
        codes = writer.add("Clip", codes, *(writer.constant(end, dtype) for end in ends))
    return writer.dequantized(codes, scale, zero_point)


def rounded(
    writer: Writer, x: TensorRef, grid: Grid, limits: tuple[int, int] | None = None, explicitly: bool = False
) -> TensorRef:
    """Add the operators that fake-quantize `x` to `grid`.

    Args:
        explicitly: Round by Mul and Round first, as fake_quant does. QuantizeLinear divides by the scale, which
            differs near ties, and a runtime may fuse it with the operator before it.
    """
    scheme, name = grid.scheme, x.name
    if scheme.element is not None:
        return TensorRef(_in_float8(writer, x, grid), x.order, "float32")
    if scheme.range_update == "per_call":
        return TensorRef(_dynamic(writer, x, grid), x.order, "float32")
    if writer.target is not None and not writer.target.activations.takes(scheme):  # a block's 16 bits
        writer.remark(remarks.UNROUNDED)
        ends = (np.array(limits or (scheme.qmin, scheme.qmax)) - grid.zero_point) * grid.scale
        return TensorRef(_clip(writer, name, *map(writer.constant, ends)), x.order, "float32")
    scale, zero_point = _along_channels(grid.scale, x), _along_channels(grid.zero_point, x)
    if grid.is_binary:
        is_positive = writer.add("GreaterOrEqual", name, writer.constant(0))
        name = writer.add("Where", is_positive, writer.constant(scale), writer.constant(-scale))
    elif not grid.is_static_per_tensor:
        name = snapped(writer, name, scale, (scheme.qmin - zero_point, scheme.qmax - zero_point))
    elif explicitly:
        name = snapped(writer, name, scale)
    if not grid.is_static_per_tensor:
        return TensorRef(name, x.order, "float32")
    return TensorRef(pair(writer, name, grid, limits or (scheme.qmin, scheme.qmax)), x.order, "float32", grid)


def _along_channels(values: Array, x: TensorRef) -> Array:
    return values.reshape([-1 if axis == len(x.order) - 1 else 1 for axis in x.order] if values.ndim else [])


def _in_float8(writer: Writer, x: TensorRef, grid: Grid) -> str:
    """Casts do the rounding, since QuantizeLinear divides. One stored scale also gets the pair that runtimes fuse."""
    dtype, add = float8_dtype(grid.scheme), writer.add
    if grid.scheme.range_update == "per_call":
        scale = _measured(writer, x, grid)[0]
        inverse = add("Reciprocal", scale)
    else:
        scale, inverse = (writer.constant(_along_channels(s, x)) for s in (grid.scale, affine.reciprocal(grid.scale)))
    name = add("Mul", writer.cast(writer.cast(add("Mul", x.name, inverse), dtype), "float32"), scale)
    if grid.scale.shape != ():
        return name
    zero_point = writer.constant(0, dtype)
    return add("DequantizeLinear", add("QuantizeLinear", name, scale, zero_point), scale, zero_point)


def snapped(writer: Writer, x: str, scale: Array, ends: tuple[Array, Array] | None = None) -> str:
    """Round `x` to multiples of `scale`. If given, `ends` are the lowest and highest multiple, in steps."""
    steps = writer.add("Round", writer.add("Mul", x, writer.constant(affine.reciprocal(scale))))
    steps = steps if ends is None else _clip(writer, steps, *map(writer.constant, ends))
    return writer.add("Mul", steps, writer.constant(scale))


def _clip(writer: Writer, x: str, low: str, high: str) -> str:
    return writer.add("Min", writer.add("Max", x, low), high)


def _dynamic(writer: Writer, x: TensorRef, grid: Grid) -> str:
    """Dynamic quantization, as in `quant.grids.grid_of`. DynamicQuantizeLinear covers only per-tensor uint8."""
    scheme, add, constant = grid.scheme, writer.add, writer.constant
    if not scheme.is_affine:
        refuse(f"has {scheme.format} values whose scale is measured at each call. Use a stored range")
    if (scheme.qmin, scheme.qmax, scheme.granularity, scheme.pow2) == (0, 255, "tensor", False):
        if writer.target is not None:
            results = [writer.name(label) for label in ("codes", "scale", "zero_point")]
            return writer.dequantized(*writer.add_with(results, "DynamicQuantizeLinear", x.name))
        writer.remark(remarks.DYNAMIC)
    (scale, low), qmin, qmax = _measured(writer, x, grid), constant(scheme.qmin), constant(scheme.qmax)
    if scheme.has_zero_point:
        zero_point = add("Min", add("Sub", qmin, add("Round", add("Div", low, scale))), qmax)
        qmin, qmax = add("Sub", qmin, zero_point), add("Sub", qmax, zero_point)
    return add("Mul", _clip(writer, add("Round", add("Mul", x.name, add("Reciprocal", scale))), qmin, qmax), scale)


def _measured(writer: Writer, x: TensorRef, grid: Grid) -> tuple[str, str]:
    """The scale of a dynamic range, and its lower end."""
    scheme, add, constant, last = grid.scheme, writer.add, writer.constant, len(x.order) - 1
    skipped = {"tensor": [], "channel": [last], "token": range(last)}[scheme.granularity]
    axes = writer.integers([index for index, axis in enumerate(x.order) if axis not in skipped])
    low = add("Min", add("ReduceMin", x.name, axes, noop_with_empty_axes=1), constant(0))
    high = add("Max", add("ReduceMax", x.name, axes, noop_with_empty_axes=1), constant(0))
    qmin, qmax = constant(scheme.qmin), constant(scheme.qmax)
    if scheme.has_zero_point:
        scale = add("Div", add("Sub", high, low), constant(scheme.qmax - scheme.qmin))
    else:
        scale = add("Max", add("Div", low, qmin), add("Div", high, qmax))
    scale = add("Max", scale, constant(SCALE_FLOOR))
    if scheme.pow2:
        exact = writer.cast(scale, "float64")
        shifted = add("Mul", exact, constant(2.0**53, "float64"))
        scale = add("Max", writer.cast(add("Sub", add("Add", shifted, exact), shifted), "float32"), scale)
    return scale, low


def arranged(writer: Writer, x: TensorRef, order: tuple[int, ...]) -> str:
    """The name of `x` with its axes in `order`. This is the only place where an activation is transposed."""
    if x.order == order:
        return x.name
    permutation = tuple(x.order.index(axis) for axis in order)
    if (x.name, permutation) not in writer.rearranged:
        writer.rearranged[x.name, permutation] = moved(writer, x, "Transpose", perm=permutation)
    return writer.rearranged[x.name, permutation]


def moved(writer: Writer, x: TensorRef, op: str, *operands: str, **attributes: Any) -> str:
    """Add an operator that only rearranges `x`, so that a layer after it still gets codes."""
    if x.grid is None and x.name in writer.codes:  # the range is dynamic, and measuring it again would change it
        codes, *grid = writer.codes[x.name]
        return writer.dequantized(writer.add(op, codes, *operands, **attributes), *grid)
    name = writer.add(op, x.name, *operands, **attributes)
    return name if x.grid is None else pair(writer, name, x.grid)
