"""TensorLayer's quantized layers, with TensorLayer's arguments. They differ mainly in their quantizers."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..._base import checks
from ...backend_api import Array, Tensor
from ...nn.module import Parameter
from ...ops.operators import multiply
from . import functions
from .base import Named, Plain, Rounding, WithBatchNorm, convolution, dense, rounding
from .initializers import Initializer, narrow_truncated_normal, truncated_normal, zeros

Pair = int | Sequence[int]


def _scaled_ternary(x: Tensor) -> Tensor:
    return functions.compute_alpha(x) * functions.ternary_operation(x)


def _dorefa_input(x: Tensor, bits: int) -> Tensor:
    return functions.quantize_active(functions.cabs(x), bits)


def _dorefa(bitW: int, bitA: int) -> tuple[Rounding, Rounding]:
    return rounding(functions.quantize_weight, bitW, "bitW"), rounding(_dorefa_input, bitA, "bitA")


def _overflow(bitW: int, bitA: int) -> tuple[Rounding, Rounding]:
    weights = rounding(functions.quantize_weight_overflow, bitW, "bitW")
    return weights, rounding(functions.quantize_active_overflow, bitA, "bitA")


class _Dense(Plain):
    """A dense layer whose subclass sets the weight quantizer in `_rounding`."""

    _rounding: Any

    def __init__(
        self,
        n_units: int = 100,
        act: Any = None,
        use_gemm: bool = False,
        W_init: Initializer = truncated_normal,
        b_init: Initializer | None = zeros,
        in_channels: int | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(dense(n_units), act, use_gemm, W_init, name)
        self._finish(Rounding(self._rounding), None, b_init, in_channels)


class _Conv2d(Plain):
    """A convolution whose subclass sets the weight quantizer in `_rounding`."""

    _rounding: Any

    def __init__(
        self,
        n_filter: int = 32,
        filter_size: Pair = (3, 3),
        strides: Pair = (1, 1),
        act: Any = None,
        padding: str = "SAME",
        use_gemm: bool = False,
        data_format: str = "channels_last",
        dilation_rate: Pair = (1, 1),
        W_init: Initializer = narrow_truncated_normal,
        b_init: Initializer | None = zeros,
        in_channels: int | None = None,
        name: str | None = None,
    ) -> None:
        geometry = convolution(n_filter, filter_size, strides, padding, data_format, dilation_rate)
        super().__init__(geometry, act, use_gemm, W_init, name)
        self._finish(Rounding(self._rounding), None, b_init, in_channels)


class BinaryDense(_Dense):
    """A dense layer with the weights sign(W)."""

    _rounding = staticmethod(functions.quantize)


class BinaryConv2d(_Conv2d):
    """A convolution with the weights sign(W)."""

    _rounding = staticmethod(functions.quantize)


class TernaryDense(_Dense):
    """A dense layer with the weights compute_alpha(W) * ternary_operation(W)."""

    _rounding = staticmethod(_scaled_ternary)


class TernaryConv2d(_Conv2d):
    """A convolution with the weights compute_alpha(W) * ternary_operation(W)."""

    _rounding = staticmethod(_scaled_ternary)


class DorefaDense(Plain):
    """A DoReFa dense layer, with the input quantize_active(cabs(x)) and the weights quantize_weight(W)."""

    def __init__(
        self,
        bitW: int = 1,
        bitA: int = 3,
        n_units: int = 100,
        act: Any = None,
        use_gemm: bool = False,
        W_init: Initializer = truncated_normal,
        b_init: Initializer | None = zeros,
        in_channels: int | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(dense(n_units), act, use_gemm, W_init, name)
        self._finish(*_dorefa(bitW, bitA), b_init, in_channels)


class DorefaConv2d(Plain):
    """A DoReFa convolution, with the input quantize_active(cabs(x)) and the weights quantize_weight(W)."""

    def __init__(
        self,
        bitW: int = 1,
        bitA: int = 3,
        n_filter: int = 32,
        filter_size: Pair = (3, 3),
        strides: Pair = (1, 1),
        act: Any = None,
        padding: str = "SAME",
        use_gemm: bool = False,
        data_format: str = "channels_last",
        dilation_rate: Pair = (1, 1),
        W_init: Initializer = narrow_truncated_normal,
        b_init: Initializer | None = zeros,
        in_channels: int | None = None,
        name: str | None = None,
    ) -> None:
        geometry = convolution(n_filter, filter_size, strides, padding, data_format, dilation_rate)
        super().__init__(geometry, act, use_gemm, W_init, name)
        self._finish(*_dorefa(bitW, bitA), b_init, in_channels)


class QuanDense(Plain):
    """A dense layer whose input and weights are each quantized over their own min-max range."""

    def __init__(
        self,
        n_units: int = 100,
        act: Any = None,
        bitW: int = 8,
        bitA: int = 8,
        use_gemm: bool = False,
        W_init: Initializer = truncated_normal,
        b_init: Initializer | None = zeros,
        in_channels: int | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(dense(n_units), act, use_gemm, W_init, name)
        self._finish(*_overflow(bitW, bitA), b_init, in_channels)


class QuanConv2d(Plain):
    """A convolution whose input and weights are each quantized over their own min-max range."""

    def __init__(
        self,
        bitW: int = 8,
        bitA: int = 8,
        n_filter: int = 32,
        filter_size: Pair = (3, 3),
        strides: Pair = (1, 1),
        act: Any = None,
        padding: str = "SAME",
        use_gemm: bool = False,
        data_format: str = "channels_last",
        dilation_rate: Pair = (1, 1),
        W_init: Initializer = narrow_truncated_normal,
        b_init: Initializer | None = zeros,
        in_channels: int | None = None,
        name: str | None = None,
    ) -> None:
        geometry = convolution(n_filter, filter_size, strides, padding, data_format, dilation_rate)
        super().__init__(geometry, act, use_gemm, W_init, name)
        self._finish(*_overflow(bitW, bitA), b_init, in_channels)


class QuanDenseWithBN(WithBatchNorm):
    """`QuanDense` with BatchNorm folded in. `is_train` is ignored; the module's training or eval mode applies."""

    def __init__(
        self,
        n_units: int = 100,
        act: Any = None,
        decay: float = 0.9,
        epsilon: float = 1e-5,
        is_train: bool = False,
        bitW: int = 8,
        bitA: int = 8,
        gamma_init: Initializer | None = truncated_normal,
        beta_init: Initializer | None = truncated_normal,
        use_gemm: bool = False,
        W_init: Initializer = truncated_normal,
        W_init_args: Mapping[str, Any] | None = None,
        in_channels: int | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(dense(n_units), act, use_gemm, W_init, name)
        self._finish(_overflow(bitW, bitA), decay, epsilon, (gamma_init, beta_init, W_init_args), in_channels)


class QuanConv2dWithBN(WithBatchNorm):
    """`QuanConv2d` with BatchNorm folded in. `is_train` is ignored; the module's training or eval mode applies."""

    def __init__(
        self,
        n_filter: int = 32,
        filter_size: Pair = (3, 3),
        strides: Pair = (1, 1),
        padding: str = "SAME",
        act: Any = None,
        decay: float = 0.9,
        epsilon: float = 1e-5,
        is_train: bool = False,
        gamma_init: Initializer | None = narrow_truncated_normal,
        beta_init: Initializer | None = narrow_truncated_normal,
        bitW: int = 8,
        bitA: int = 8,
        use_gemm: bool = False,
        W_init: Initializer = narrow_truncated_normal,
        W_init_args: Mapping[str, Any] | None = None,
        data_format: str = "channels_last",
        dilation_rate: Pair = (1, 1),
        in_channels: int | None = None,
        name: str | None = None,
    ) -> None:
        geometry = convolution(n_filter, filter_size, strides, padding, data_format, dilation_rate)
        super().__init__(geometry, act, use_gemm, W_init, name)
        self._finish(_overflow(bitW, bitA), decay, epsilon, (gamma_init, beta_init, W_init_args), in_channels)


class Sign(Named):
    """A layer that applies `quantize`: sign(x), with the gradient clipped to -1..1."""

    def __init__(self, name: str | None = None) -> None:
        super().__init__()
        self._label = name

    def forward(self, x: Tensor) -> Tensor:
        return functions.quantize(x)


class Scale(Named):
    """Multiplies by one trainable value."""

    def __init__(self, init_scale: float = 0.05, name: str | None = "scale") -> None:
        super().__init__()
        self._label, self._init_scale = name, checks.real(init_scale, "init_scale", -np.inf)
        self.scale = Parameter([self._init_scale])

    def _fresh_state(self) -> dict[str, Array]:
        return {"scale": np.array([self._init_scale], np.float32)}

    def forward(self, x: Tensor) -> Tensor:
        return multiply(x, self.scale)
