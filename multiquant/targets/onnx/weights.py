"""Writing quantized weights as integer initializers."""

from typing import Any

import numpy as np

from ...backend_api import Array
from ...ir.resolved import refuse
from ...quant.codes import Weights
from ...quant.scheme import Scheme
from . import remarks
from .writer import Writer

# Without VNNI, x86 kernels add two uint8 * int8 products in 16 bits. Weights up to this size cannot saturate that.
_SAFE_INT8 = 64
_FLOAT8 = {"fp8e4m3": "float8_e4m3fn", "fp8e5m2": "float8_e5m2"}  # ml_dtypes' names, which onnx makes known to NumPy


def float8_dtype(scheme: Scheme) -> str:
    if scheme.format not in _FLOAT8:
        role = "weights" if scheme.for_weights else "activations"
        refuse(f"has {scheme.format} {role}, which ONNX Runtime cannot run. Use fp8e4m3, fp8e5m2 or an integer format")
    return _FLOAT8[scheme.format]


def stored_codes(writer: Writer, weights: Weights, codes: Array, is_summed: bool = True) -> tuple[str, str, int]:
    """Add `codes` as a constant. Returns its name, the dtype that it is read as, and the offset added to each code."""
    scheme = weights.scheme
    if scheme.element is not None:
        return writer.constant(codes, float8_dtype(scheme)), float8_dtype(scheme), 0
    # The casts are folded when the file is loaded, which leaves 8-bit kernels to run.
    if scheme.qmax - scheme.qmin < 16:
        if writer.target is None:
            writer.remark(remarks.FOUR_BITS)
        kind = "int" if scheme.qmin < 0 else "uint"
        return writer.cast(writer.constant(codes, f"{kind}4"), f"{kind}8"), f"{kind}8", 0
    if scheme.bits <= 4 and (codes % 2).all():  # DoReFa's codes are odd, unless a channel is zeroed
        halves = writer.cast(writer.constant((codes + scheme.qmax) // 2, "uint4"), "int32")
        odd = writer.add("Sub", writer.add("Add", halves, halves), writer.constant(scheme.qmax, "int32"))
        return writer.cast(odd, "int8"), "int8", 0
    if codes.dtype == np.int8 and -scheme.qmin > _SAFE_INT8:
        if is_summed:
            writer.remark(remarks.UNSIGNED_WEIGHTS if writer.target is None else remarks.SATURATING)
        if writer.target is None:
            return writer.constant(codes.astype(np.int16) + 128, "uint8"), "uint8", 128
    return writer.constant(codes, codes.dtype.name), codes.dtype.name, 0


def dequantized(writer: Writer, weights: Weights, axes: tuple[int, ...]) -> str:
    """The weights in float, with their axes in the order given."""
    shape = weights.codes.shape
    if weights.scale.ndim == 1:
        codes, dtype, offset = stored_codes(writer, weights, weights.codes.transpose(axes))
        return dequantize(writer, codes, weights.scale, weights.zero_point + offset, dtype, axes.index(len(shape) - 1))
    rows = weights.codes.reshape(-1, shape[-1])
    codes, dtype, offset = stored_codes(writer, weights, rows)
    zero_point = [writer.constant(weights.zero_point + offset, dtype)] if offset or weights.zero_point.any() else []
    size = min(weights.scheme.group_size, len(rows))
    name = writer.add("DequantizeLinear", codes, writer.constant(weights.scale), *zero_point, axis=0, block_size=size)
    if len(shape) == 2:
        return name
    return writer.add("Transpose", writer.add("Reshape", name, writer.integers(shape)), perm=axes)


def dequantize(writer: Writer, codes: str, scale: Array, zero_point: Any, dtype: str, axis: int) -> str:
    zero_point = np.broadcast_to(zero_point, scale.shape)
    if (scale == scale[0]).all() and (zero_point == zero_point[0]).all():
        scale, zero_point = scale[0], zero_point[0]
    given = [] if dtype == "int32" else [writer.constant(zero_point, dtype)]
    return writer.add("DequantizeLinear", codes, writer.constant(scale), *given, **{"axis": axis} if scale.ndim else {})
