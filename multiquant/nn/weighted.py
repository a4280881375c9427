"""Layers with weights, which can have weight and input quantizers."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._base import InvalidValue, checks, rng
from ..backend_api import Array, Pairs, Shape, Tensor, static
from ..ops import layers
from ..ops.transposed import conv_transpose
from .layer_adapters import corrected, quantized
from .layers import parse_padding
from .module import RUNTIME, Module, Parameter
from .quantizer_factory import QuantizerSource, make_quantizer


class Weighted(Module):
    """Base of layers with one weight, which has output channels last and starts uniform in +-1 / sqrt(fan-in)."""

    _has_placed_weight = False  # whether `quantize_layers` made the weight's quantizer

    def __init__(
        self,
        shape: tuple[int, ...],
        fan_in: int,
        bias: bool,
        weight_quant: QuantizerSource,
        input_quant: QuantizerSource = None,
        input_channels: int = 0,
    ) -> None:
        super().__init__()
        self._bound = 1 / math.sqrt(fan_in)
        self.weight = Parameter(self._draw(shape))
        self.bias = Parameter(np.zeros(shape[-1])) if bias else None
        self.weight_quant = make_quantizer(weight_quant, "weights", shape, "weight_quant")
        self.input_quant = make_quantizer(input_quant, "activations", (input_channels,), "input_quant")

    def _draw(self, shape: tuple[int, ...]) -> Array:
        return rng.generator().uniform(-self._bound, self._bound, shape)

    def _fresh_state(self) -> dict[str, Array]:
        return {"weight": self._draw(tuple(self.weight.shape)), "bias": np.zeros(self.weight.shape[-1])}

    def _quantized_weight(self) -> Tensor:
        if self.weight_quant is None:
            return self.weight
        if self._has_placed_weight and self._tracer is None:
            return quantized(self, "weight", RUNTIME.read(self.weight))
        return self.weight_quant(self.weight)

    def _quantized_input(self, x: Tensor) -> Tensor:
        return x if self.input_quant is None else self.input_quant(x)


class Linear(Weighted):
    """A dense layer: x @ weight + bias, along the last axis. The weight has shape (in_features, out_features)."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        bias: bool = True,
        weight_quant: QuantizerSource = None,
        input_quant: QuantizerSource = None,
    ) -> None:
        shape = checks.whole(in_features, "in_features"), checks.whole(out_features, "out_features")
        super().__init__(shape, shape[0], bias, weight_quant, input_quant, shape[0])
        self.in_features, self.out_features = shape

    def forward(self, x: Tensor) -> Tensor:
        return layers.linear(self._quantized_input(x), self._quantized_weight(), corrected(self, self.bias))


class _Conv(Weighted):
    _axes: int

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | Sequence[int],
        *,
        stride: int | Sequence[int] = 1,
        padding: Any = "valid",
        dilation: int | Sequence[int] = 1,
        groups: int = 1,
        bias: bool = True,
        weight_quant: QuantizerSource = None,
        input_quant: QuantizerSource = None,
    ) -> None:
        inputs, outputs = checks.whole(in_channels, "in_channels"), checks.whole(out_channels, "out_channels")
        size, groups = checks.per_axis(kernel_size, "kernel_size", self._axes), checks.whole(groups, "groups")
        if inputs % groups or outputs % groups:
            raise InvalidValue(f"groups={groups} must divide both in_channels={inputs} and out_channels={outputs}.")
        shape = (*size, inputs // groups, outputs)
        super().__init__(shape, math.prod(shape[:-1]), bias, weight_quant, input_quant, inputs)
        self.in_channels, self.out_channels, self.kernel_size, self.groups = inputs, outputs, size, groups
        self.stride = checks.per_axis(stride, "stride", self._axes)
        self.dilation = checks.per_axis(dilation, "dilation", self._axes)
        self.padding = parse_padding(padding, self._axes)

    def forward(self, x: Tensor) -> Tensor:
        return layers.conv(
            self._quantized_input(x),
            self._quantized_weight(),
            corrected(self, self.bias),
            stride=self.stride,
            padding=self.padding,
            dilation=self.dilation,
            groups=self.groups,
            layer="Conv1d" if self._axes == 1 else "Conv2d",
        )


class Conv1d(_Conv):
    """A convolution over (batch, length, channels). The weight is (size, in / groups, out).

    `padding` is "valid", "same" (TensorFlow's rule, at any stride), or numbers.
    """

    _axes = 1


class Conv2d(_Conv):
    """A convolution over (batch, height, width, channels). The weight is (kh, kw, in / groups, out).

    `padding` is "valid", "same" (TensorFlow's rule, at any stride), or numbers.
    """

    _axes = 2


class _ConvTranspose(_Conv):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | Sequence[int],
        *,
        stride: int | Sequence[int] = 1,
        padding: Any = "valid",
        output_padding: int | Sequence[int] = 0,
        dilation: int | Sequence[int] = 1,
        groups: int = 1,
        bias: bool = True,
        weight_quant: QuantizerSource = None,
        input_quant: QuantizerSource = None,
    ) -> None:
        super().__init__(
            in_channels,
            out_channels,
            kernel_size,
            stride=stride,
            padding=padding,
            dilation=dilation,
            groups=groups,
            bias=bias,
            weight_quant=weight_quant,
            input_quant=input_quant,
        )
        self.output_padding = checks.per_axis(output_padding, "output_padding", self._axes, minimum=0)

    def forward(self, x: Tensor) -> Tensor:
        return conv_transpose(
            self._quantized_input(x),
            self._quantized_weight(),
            corrected(self, self.bias),
            stride=self.stride,
            padding=_crops(self.padding, self.output_padding, self.kernel_size, self.stride, self.dilation),
            dilation=self.dilation,
            groups=self.groups,
            layer="ConvTranspose1d" if self._axes == 1 else "ConvTranspose2d",
        )


@static
def _crops(padding: layers.Padding, added: Shape, size: Shape, stride: Shape, dilation: Shape) -> Pairs:
    pairs = ((0, 0),) * len(size) if isinstance(padding, str) else padding
    if padding == "same":
        totals = [(length - 1) * gap + 1 - step for length, gap, step in zip(size, dilation, stride, strict=True)]
        pairs = tuple([(max(total, 0) // 2, total - max(total, 0) // 2) for total in totals])
    return tuple([(before, after - more) for (before, after), more in zip(pairs, added, strict=True)])


class ConvTranspose1d(_ConvTranspose):
    """A transposed convolution over (batch, length, channels). The weight is (size, in / groups, out).

    The length becomes (n - 1) * stride + (size - 1) * dilation + 1, less the `padding` at both ends, plus
    `output_padding`. With padding="same" it becomes n * stride, as in Keras.
    """

    _axes = 1


class ConvTranspose2d(_ConvTranspose):
    """A transposed convolution over (batch, height, width, channels). The weight is (kh, kw, in / groups, out).

    Each size becomes (n - 1) * stride + (kernel_size - 1) * dilation + 1, less the `padding` at both ends, plus
    `output_padding`. With padding="same" it becomes n * stride, as in Keras.
    """

    _axes = 2


class Embedding(Weighted):
    """Looks up rows of a (num_embeddings, features) table by integer index."""

    def __init__(self, num_embeddings: int, features: int, *, weight_quant: QuantizerSource = None) -> None:
        shape = checks.whole(num_embeddings, "num_embeddings"), checks.whole(features, "features")
        super().__init__(shape, shape[0], False, weight_quant)
        self.num_embeddings, self.features = shape

    def forward(self, x: Tensor) -> Tensor:
        return layers.embedding(x, self._quantized_weight())
