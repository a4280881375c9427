"""Dense layers and convolutions, and the steps that match the integer program best when written as convolutions."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from ...backend_api import Array, Shape
from ...integer.program import Step
from ...ir.resolved import refuse
from ...ops.layers import explicit_padding
from . import remarks
from .moves import as_image, from_image, padded, reshaped, reshaped_like
from .writer import TensorRef, TensorType, Writer

_TOP, _BIAS_TOP = 127, 2**30
# XNNPACK takes multipliers from 2^-32 to below 256, and a dead layer's lie outside. Clamping them changes no result:
# every sum still rounds to 0 at the lower end, and every sum but 0 still saturates at the upper end.
_MULTIPLIERS = np.array([2.0**-32 * (1 + 2.0**-20), 255.5])
# It also rounds accumulator * multiplier to int32 before it clips, and a negative product beyond that wraps around.
_MOST_STEPS = 2**31 - 2**16
# XNNPACK's VNNI kernels hold 16 times the accumulator of a layer with 4-bit weights, in int32.
_MOST_INT4_SUM = 2**27
# Adds a layer's weights and bias. It takes the codes in the operator's layout, and the axis of their outputs.
Parameters = Callable[[Array, int], list[TensorRef]]


def _real(step: Step, name: str = "multiplier") -> Array:
    return np.ldexp(step.arrays[name].astype(np.float64), -step.arrays["shift"])


def _parameters(
    writer: Writer, x: TensorRef, type_: TensorType, scale: Array, bias: Array, dtype: str = "int8"
) -> Parameters:
    """TFLite requires bias scale = input scale * weight scale."""

    def add(codes: Array, axis: int) -> list[TensorRef]:
        unit = type_.scale / x.type.scale
        multiplier = np.clip((scale[:1] if (scale == scale[0]).all() else scale) / unit, *_MULTIPLIERS)
        # A bias that saturates the output for any input can be smaller. If that is not enough, the layer is dead.
        sums = 255.0 * np.abs(np.moveaxis(codes, axis, 0).reshape(len(bias), -1)).sum(1, np.float64)
        small_bias = np.clip(bias, -(reach := sums + np.ceil(256 / multiplier)), reach)
        most = _MOST_STEPS / np.maximum(sums + np.abs(small_bias), 1)
        multiplier = np.minimum(multiplier, most if multiplier.size > 1 else most.min())
        stored = (multiplier * unit).astype(np.float32)
        weights = writer.constant(codes, dtype, stored, axis=axis if stored.size > 1 else 0)
        return [weights, writer.constant(small_bias, "int32", stored * np.float32(x.type.scale))]

    return add


def _codes(writer: Writer, step: Step) -> Array:
    codes = step.arrays["weight"].astype(np.int32) - step.arrays["weight_zero_point"]
    if np.abs(codes).max() > _TOP:
        fix = writer.override_hint(step.name, "weights", "int8/channel")
        refuse(f"has weights that are not symmetric codes from -127 to 127. Use {fix}")
    if step.attrs["accumulator_bits"] > 32:
        refuse("has sums that int32 cannot hold. Give it or its input fewer bits")
    return codes


def fits_int4_kernels(codes: Array, bias: Array) -> bool:
    return bool((255 * np.abs(codes).sum(0, np.int64) + np.abs(np.asarray(bias, np.int64))).max() < _MOST_INT4_SUM)


def dense(writer: Writer, step: Step, x: TensorRef, type_: TensorType, activation: int) -> TensorRef:
    codes, scale, bias = _codes(writer, step), writer.weight_scales[step.name], step.arrays["bias"]
    # Rows of an odd length would share a byte, which kernels read in different ways.
    packs = np.abs(codes).max() <= 7 and len(codes) % 2 == 0 and fits_int4_kernels(codes, bias)
    if packs:
        writer.remark(remarks.PACKED)
    if packs and np.ptp(scale):
        writer.remark(remarks.PACKED_BY_CHANNEL)
    parameters = _parameters(writer, x, type_, scale, bias, "int4" if packs else "int8")
    return fully_connected(writer, x, type_, parameters(codes.T, 0), activation)


def fully_connected(
    writer: Writer, x: TensorRef, type_: TensorType, parameters: list[TensorRef], activation: int
) -> TensorRef:
    keeps = len(type_.shape) != 2
    version = 10 if parameters[0].type.dtype == "int4" else 5 if keeps else 4
    options = {"fusedActivationFunction": activation, "keepNumDims": keeps}
    return writer.add("FULLY_CONNECTED", [x, *parameters], type_, "FullyConnected", version, **options)


def windows(writer: Writer, x: TensorRef, step: Step, size: Shape, fill: int) -> tuple[TensorRef, dict[str, int]]:
    """Returns `x` as an image and the operator's options. Padding is explicit if neither SAME nor VALID matches it."""
    attrs, lead = step.attrs, 2 - len(size)
    stride, dilation = (1,) * lead + attrs["stride"], (1,) * lead + attrs.get("dilation", (1,) * len(size))
    window = tuple((length - 1) * gap + 1 for length, gap in zip((1,) * lead + size, dilation, strict=True))
    pairs = attrs["padding"] if isinstance(attrs["padding"], str) else ((0, 0),) * lead + attrs["padding"]
    x = as_image(writer, x)
    # With a dynamic size, "same" padding depends on the size modulo the stride, so try every remainder.
    sizes = [[size] if size else range(1, step + 1) for size, step in zip(x.type.shape[1:3], stride, strict=True)]
    cases = [(height, width) for height in sizes[0] for width in sizes[1]]
    is_same = pairs != "valid" and all(pairs in ("same", explicit_padding("same", x, window, stride)) for x in cases)
    if not is_same and pairs != "valid" and np.any(pairs):
        x = padded(writer, x, ((0, 0), *pairs, (0, 0)), fill)
    options = {
        "padding": schema.Padding.SAME if is_same else schema.Padding.VALID,
        "strideH": stride[0],
        "strideW": stride[1],
    }
    return x, options | (
        {"dilationHFactor": dilation[0], "dilationWFactor": dilation[1]} if "dilation" in attrs else {}
    )


def _depthwise(
    writer: Writer, x: TensorRef, type_: TensorType, codes: Array, parameters: Parameters, **options: Any
) -> TensorRef:
    """`codes` are (height, width, outputs)."""
    inputs, options["depthMultiplier"] = [x, *parameters(codes[None], 3)], codes.shape[-1] // x.type.shape[-1]
    version = 7 if inputs[1].type.dtype == "int4" else 0
    return writer.add("DEPTHWISE_CONV_2D", inputs, type_, "DepthwiseConv2D", version, **options)


def conv(writer: Writer, step: Step, x: TensorRef, type_: TensorType, activation: int) -> TensorRef:
    """The weights are never packed: LiteRT's kernels for 4-bit convolutions round differently."""
    parameters = _parameters(writer, x, type_, writer.weight_scales[step.name], step.arrays["bias"])
    return convolution(writer, step, x, type_, _codes(writer, step), parameters, activation)


def convolution(
    writer: Writer, step: Step, x: TensorRef, type_: TensorType, codes: Array, parameters: Parameters, activation: int
) -> TensorRef:
    x, options = windows(writer, x, step, codes.shape[:-2], x.type.zero_point)
    options["fusedActivationFunction"], groups = activation, step.attrs["groups"]
    image = type_ if codes.ndim == 4 else type_.reshaped(lambda shape: (shape[0], 1, *shape[1:]))
    codes = codes if codes.ndim == 4 else codes[None]
    if groups > 1 and codes.shape[2] == 1:
        y = _depthwise(writer, x, image, codes[:, :, 0], parameters, **options)
    else:
        inputs = [x, *parameters(codes.transpose(3, 0, 1, 2), 0)]
        version = 7 if inputs[1].type.dtype == "int4" else 6 if groups > 1 else 0
        y = writer.add("CONV_2D", inputs, image, "Conv2D", version, **options)
    return from_image(writer, y, type_)


def pool(writer: Writer, step: Step, x: TensorRef, type_: TensorType, activation: int) -> TensorRef:
    size, is_max, channels = step.attrs["size"], step.op == "max_pool2d", x.type.shape[-1]
    own = {"filterHeight": size[0], "filterWidth": size[1]}
    image, options = windows(writer, x, step, size, x.type.limits[0] if is_max else x.type.zero_point)
    if is_max:
        return writer.add("MAX_POOL_2D", [image], type_, "Pool2D", **options, **own)
    if channels is None:
        refuse("pools with a free number of channels. Fix that size in shapes=")
    sizes = x.type.shape[1:3]
    if step.attrs["padding"] != "same" or (
        None not in sizes and not np.any(explicit_padding("same", sizes, size, step.attrs["stride"]))
    ):
        # A convolution with ones rounds ties as the integer program does; the runtime's pooling does not.
        share, ones = np.array([1 / math.prod(size)]), np.ones((*size, channels))
        return _depthwise(
            writer, image, type_, ones, _parameters(writer, x, type_, share, np.zeros(channels)), **options
        )
    if (x.type.scale, x.type.zero_point) != (type_.scale, type_.zero_point):
        refuse('pools with "same" padding onto a grid of its own. Remove the override that names it')
    return writer.add("AVERAGE_POOL_2D", [image], type_, "Pool2D", **options, **own)


def scaled(writer: Writer, step: Step, x: TensorRef, type_: TensorType, activation: int) -> TensorRef:
    """x * factor + offset, as a depthwise convolution over the axes that the constants span."""
    factor, offset = np.broadcast_arrays(_real(step)[0], _real(step, "offset"))
    spanned = len(np.trim_zeros(np.array(factor.shape) - 1, "f"))
    is_image = len(type_.shape) == 4 and spanned <= 1 and type_.shape[-1] is not None
    tail = type_.shape[len(type_.shape) - (1 if is_image else spanned) :]
    if None in tail:
        refuse("has a constant along an axis of free size. Fix that size in shapes=")
    factor, offset = (np.broadcast_to(a.reshape(a.shape[a.ndim - spanned :]), tail).ravel() for a in (factor, offset))
    # Steps of the output for one unit of the accumulator.
    unit = np.maximum(np.maximum(np.abs(factor) / _TOP, np.abs(offset) / _BIAS_TOP), 2.0**-30)
    parameters = _parameters(writer, x, type_, unit * type_.scale / x.type.scale, np.rint(offset / unit))
    return by_channel(writer, x, type_, np.rint(factor / unit), parameters, activation)


def by_channel(
    writer: Writer, x: TensorRef, type_: TensorType, codes: Array, parameters: Parameters, activation: int
) -> TensorRef:
    """A depthwise convolution with one weight for each of the last `len(codes)` values of `x`."""
    options = {"padding": schema.Padding.VALID, "strideH": 1, "strideW": 1, "fusedActivationFunction": activation}
    if type_.shape[3:] == codes.shape:
        return _depthwise(writer, x, type_, codes[None, None], parameters, **options)
    flat = reshaped(writer, x, (1, -1, 1, len(codes)))
    rows = dataclasses.replace(type_, trials=flat.type.trials)
    return reshaped_like(writer, _depthwise(writer, flat, rows, codes[None, None], parameters, **options), x)
