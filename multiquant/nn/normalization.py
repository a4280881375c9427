"""Layers that normalise along the last axis."""

import numpy as np

from .._base import checks
from ..backend_api import Array, Tensor, may_be_true, record, traced
from ..ops import layers
from .module import RUNTIME, Buffer, Module, Parameter


class _Norm(Module):
    def __init__(self, features: int, eps: float) -> None:
        super().__init__()
        self.features = checks.whole(features, "features")
        self.eps = checks.real(eps, "eps", 1e-30)
        self.weight = Parameter(np.ones(self.features))
        self.bias = Parameter(np.zeros(self.features))

    def _fresh_state(self) -> dict[str, Array]:
        ones, zeros = np.ones(self.features), np.zeros(self.features)
        return {"weight": ones, "bias": zeros, "running_mean": zeros, "running_var": ones}


class LayerNorm(_Norm):
    """Layer normalization: gives each vector on the last axis mean 0 and variance 1, then scales and shifts it."""

    def __init__(self, features: int, *, eps: float = 1e-5) -> None:
        super().__init__(features, eps)

    def forward(self, x: Tensor) -> Tensor:
        return layers.layer_norm(x, self.weight, self.bias, eps=self.eps)


class BatchNorm(_Norm):
    """Batch normalization of the last axis: with batch statistics in training, and running statistics in eval mode.

    As in torch, `momentum` is the weight of the new batch, and the running variance is unbiased.
    """

    def __init__(self, features: int, *, eps: float = 1e-5, momentum: float = 0.1) -> None:
        super().__init__(features, eps)
        self.momentum = checks.real(momentum, "momentum", 0, 1)
        self.running_mean = Buffer(np.zeros(self.features))
        self.running_var = Buffer(np.ones(self.features))

    def forward(self, x: Tensor) -> Tensor:
        if traced(x):
            operands = (self.weight, self.bias, self.running_mean, self.running_var)
            return record("batch_norm", x, *operands, eps=self.eps, momentum=self.momentum)
        live = self._live()
        weight, bias = RUNTIME.read(self.weight), RUNTIME.read(self.bias)
        state = (weight, bias, RUNTIME.read(self.running_mean), RUNTIME.read(self.running_var))
        y, mean, variance = layers.batch_norm(x, state, live, self.eps, self.momentum, "BatchNorm")
        if may_be_true(live):
            self._store("running_mean", mean)
            self._store("running_var", variance)
        return y
