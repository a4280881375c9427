"""The bytes that a layer's weights take: packed at their width, or as a target's file stores them."""

import math

from ..quant.scheme import Scheme, scale_shape
from .catalog import Target

_FLOAT_BYTES = 4


def is_packed(target: Target, op: str, shape: tuple[int, ...], scheme: Scheme) -> bool:
    """Whether the target's file has two weights in each byte."""
    if (op, scheme.granularity) not in target.packs:
        return False
    if target.format == "onnx":
        return scheme.bits <= 4
    # Rows of an odd length would share a byte, which kernels read in different ways.
    has_whole_rows = op != "linear" or shape[0] % 2 == 0
    return has_whole_rows and (scheme.qmax - scheme.qmin if scheme.has_zero_point else scheme.qmax) <= 7


def weight_bytes(shape: tuple[int, ...], scheme: Scheme | None, target: Target | None = None, op: str = "") -> int:
    """The size of the codes and their scales. A file repeats each scale for the bias."""
    count = math.prod(shape)
    if scheme is None:
        return _FLOAT_BYTES * count
    scales, bits = math.prod(scale_shape(scheme, shape) or ()), scheme.bits
    if target is None:
        return (
            math.ceil(count * bits / 8) + _FLOAT_BYTES * scales + math.ceil(scales * bits / 8) * scheme.has_zero_point
        )
    if target.format == "tflite" and op == "embedding":  # its table is stored at the result's scale
        return count + _FLOAT_BYTES
    bits = 4 if is_packed(target, op, shape, scheme) else 8 if scheme.qmax - scheme.qmin < 256 else 16
    repeats = 1 if scheme.granularity == "group" or op == "embedding" else 2
    zero_points = scales * math.ceil(bits / 8) * (scheme.has_zero_point and target.format == "onnx")
    return math.ceil(count * bits / 8) + repeats * _FLOAT_BYTES * scales + zero_points
