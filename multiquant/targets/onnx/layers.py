"""Dense layers, convolutions, pooling and embeddings."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ...backend_api import Shape
from ...integer.arithmetics.mlas import has_integer_kernel
from ...integer.builder import value_on
from ...ir.resolved import ResolvedNode, refuse
from ...ops.layers import explicit_padding
from ...quant.codes import Weights
from . import remarks
from .operands import float_matrix, tensor
from .rounding import moved, pair
from .weights import dequantize, stored_codes
from .writer import TensorRef, Writer, channels_first, natural


def runs_in_integers(writer: Writer, node: ResolvedNode) -> bool:
    """Whether the runtime can run this layer with an 8-bit kernel. No other layer may be fused into one."""
    step, grid = writer.steps.get(node.name), node.grids[0]
    return step is not None and grid is not None and has_integer_kernel(step, [value_on(grid, node.name, ())])


def _has_byte_weights(node: ResolvedNode) -> bool:
    """Whether a dense layer's weights suit an 8-bit kernel, whose sums are int32."""
    weights = node.operands[1]
    if not isinstance(weights, Weights) or weights.scale.ndim > 1 or weights.codes.itemsize > 1:
        return False
    return bool(255 * np.abs(weights.centred).sum(0, np.int64).max() < 2**30)


def _could_give_floats(writer: Writer, node: ResolvedNode) -> bool:
    """Whether a dense layer with a float or dynamic result has operands for an 8-bit kernel."""
    source, result = writer.values[x].grid if isinstance(x := node.operands[0], str) else None, node.grids[0]
    has_bytes = source is not None and source.scheme.bits <= 8 and not source.is_binary and _has_byte_weights(node)
    return node.op == "linear" and has_bytes and (result is None or not result.is_static_per_tensor)


def _has_integer_sums(writer: Writer, node: ResolvedNode) -> bool:
    return runs_in_integers(writer, node) or (writer.target is not None and _could_give_floats(writer, node))


def _dynamic_product(writer: Writer, x: str, weights: Weights) -> str:
    """The form that ONNX Runtime fuses into one kernel, together with the measuring of the range."""
    codes, scale, zero_point = writer.codes[x]
    matrix, dtype, offset = stored_codes(writer, weights, weights.codes)
    sums = writer.add("MatMulInteger", codes, matrix, zero_point, writer.constant(weights.zero_point + offset, dtype))
    y = writer.add("Mul", writer.cast(sums, "float32"), writer.add("Mul", scale, writer.constant(weights.scale)))
    return y if weights.bias is None else writer.add("Add", y, writer.constant(weights.bias))


def _bias(writer: Writer, node: ResolvedNode) -> list[str]:
    _, weights, bias = node.operands
    if not isinstance(weights, Weights):
        return [] if bias is None else [tensor(writer, bias)]
    if weights.accumulator_scale is None or weights.bias_codes is None or not _has_integer_sums(writer, node):
        # A binary quantizer treats a sum of exactly 0 as positive, and float rounding must not flip that.
        is_binary = weights.accumulator_scale is not None and node.grids[0] is not None and node.grids[0].is_binary
        return [writer.constant(weights.float_bias + (np.float32(weights.accumulator_scale) / 2 if is_binary else 0))]
    return [dequantize(writer, writer.constant(weights.bias_codes, "int32"), weights.accumulator_scale, 0, "int32", 0)]


def linear(writer: Writer, node: ResolvedNode, finish: Callable[[TensorRef], TensorRef]) -> TensorRef:
    operand, weights, _ = node.operands
    x, shape = tensor(writer, operand), writer.shape(node.results[0])
    grid = writer.values[operand].grid if isinstance(operand, str) else None
    if grid is None and x in writer.codes and _has_byte_weights(node):
        return finish(TensorRef(_dynamic_product(writer, x, weights), natural(len(shape)), "float32"))
    if writer.target is None and _could_give_floats(writer, node):
        writer.remark(remarks.FLOAT_RESULT)
    # Where only the weights are quantized, the runtime may use its kernels for packed weights.
    is_in_float8 = isinstance(operand, str) and operand in writer.in_float8
    may_fuse = _has_integer_sums(writer, node) or (grid is None and node.grids == (None,) and not is_in_float8)
    rows = x if len(shape) == 2 else writer.add("Flatten", x, axis=len(shape) - 1)
    rows = rows if rows == x or grid is None else pair(writer, rows, grid)
    matrix = tensor(writer, weights) if may_fuse else float_matrix(writer, weights)
    y = finish(TensorRef(writer.add("Gemm", rows, matrix, *_bias(writer, node)), (0, 1), "float32"))
    if len(shape) == 2:
        return y
    if shape.count(None) < 2:
        target = writer.integers([size or -1 for size in shape])
    else:
        target = writer.add("Concat", writer.sizes_of(x, 0, -1), writer.integers([-1]), axis=0)
    return TensorRef(moved(writer, y, "Reshape", target), natural(len(shape)), "float32", y.grid)


def _window(writer: Writer, node: ResolvedNode, size: Shape) -> dict[str, Any]:
    attrs, source = node.attrs, node.operands[0]
    stride, dilation = attrs["stride"], attrs.get("dilation", (1,) * len(size))
    window = tuple((length - 1) * step + 1 for length, step in zip(size, dilation, strict=True))
    sizes = (writer.shape(source) if isinstance(source, str) else np.shape(source))[1:-1]
    found = {"kernel_shape": size, "strides": stride} | ({"dilations": dilation} if max(dilation) > 1 else {})
    varies = [
        length is None and step > 1 and extent > 1 for length, step, extent in zip(sizes, stride, window, strict=True)
    ]
    if attrs["padding"] != "same" or not any(varies):
        pairs = explicit_padding(attrs["padding"], tuple(length or 1 for length in sizes), window, stride)
        return found | {"pads": [before for before, _ in pairs] + [after for _, after in pairs]}
    if max(dilation) > 1 or any(step > extent for step, extent in zip(stride, window, strict=True)):
        refuse('has "same" padding with gaps between or within its windows, at a free size. Fix the size in shapes=')
    return found | {"auto_pad": "SAME_UPPER"}


def conv(writer: Writer, node: ResolvedNode) -> TensorRef:
    x, weights, _ = node.operands
    kernel = writer.shape(weights) if isinstance(weights, str) else np.shape(getattr(weights, "codes", weights))
    rank = len(kernel)
    inputs = tensor(writer, x, channels_first(rank)), tensor(writer, weights, (rank - 1, rank - 2, *range(rank - 2)))
    attributes = _window(writer, node, kernel[:-2]) | {"group": node.attrs["groups"]}
    return TensorRef(writer.add("Conv", *inputs, *_bias(writer, node), **attributes), channels_first(rank), "float32")


def conv_transpose(writer: Writer, node: ResolvedNode) -> TensorRef:
    """For weights that are no integers or have groups of scales. Any others have been resolved to a convolution's."""
    (x, weights, bias), attrs, rank = node.operands, node.attrs, len(node.shape)
    shape = writer.shape(weights) if isinstance(weights, str) else np.shape(getattr(weights, "codes", weights))
    groups, (*size, inputs, outputs) = attrs["groups"], shape
    kernel = writer.add("Reshape", tensor(writer, weights), writer.integers([-1, inputs, groups, outputs // groups]))
    kernel = writer.add("Transpose", kernel, perm=(2, 1, 3, 0))
    kernel = writer.add("Reshape", kernel, writer.integers([groups * inputs, outputs // groups, *size]))
    before, after = zip(*attrs["padding"], strict=True)
    options = {"strides": attrs["stride"], "dilations": attrs["dilation"], "group": groups}
    order = channels_first(rank)
    y = writer.add(
        "ConvTranspose", tensor(writer, x, order), kernel, pads=[*before, *np.maximum(after, 0).tolist()], **options
    )
    if min(after) < 0:
        y = writer.add("Pad", y, writer.integers([0] * (rank + 2) + np.maximum(np.negative(after), 0).tolist()))
    bias = weights.float_bias if isinstance(weights, Weights) else bias
    return TensorRef(y if bias is None else writer.add("Add", y, tensor(writer, bias, order)), order, "float32")


def pool(writer: Writer, node: ResolvedNode) -> TensorRef:
    (source,), order, size = node.operands, channels_first(4), node.attrs["size"]
    x, window, channels = tensor(writer, source, order), _window(writer, node, size), writer.shape(source)[-1]
    if node.op == "max_pool2d":
        return TensorRef(writer.add("MaxPool", x, **window), order, "float32")
    counts_all = node.attrs["padding"] != "same" or not any(window.get("pads", [1]))
    if not counts_all or node.name not in writer.steps or channels is None:
        return TensorRef(writer.add("AveragePool", x, count_include_pad=int(counts_all), **window), order, "float32")
    # A convolution with ones rounds ties as the integer program does; the runtime's pooling does not.
    ones, share = writer.constant(np.ones((channels, 1, *size)), "int8"), np.array([1 / math.prod(size)], np.float32)
    name = writer.add("Conv", x, dequantize(writer, ones, share, 0, "int8", 0), group=channels, **window)
    return TensorRef(name, order, "float32")


def embedding(writer: Writer, node: ResolvedNode) -> TensorRef:
    operand, weights = node.operands
    indices, rank = tensor(writer, operand, dtype="int64"), len(writer.shape(node.results[0]))
    if not isinstance(weights, Weights) or not weights.scheme.has_accumulator:
        return TensorRef(writer.add("Gather", tensor(writer, weights), indices), natural(rank), "float32")
    codes, dtype, offset = stored_codes(writer, weights, weights.codes, is_summed=False)
    rows = writer.add("Gather", codes, indices)
    name = dequantize(writer, rows, weights.scale, weights.zero_point + offset, dtype, rank - 1)
    return TensorRef(name, natural(rank), "float32")
