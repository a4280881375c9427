"""Layers that normalise along the last axis."""

import warnings
from typing import Any

import numpy as np

from .._base import InvalidValue, checks
from ..backend_api import Array, Flag, Tensor, may_be_true, record, static, traced
from ..ops import layers
from ..ops.norms import group_norm, rms_norm
from .module import RUNTIME, TOOLS, Buffer, Module, Parameter
from .state import write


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


class RMSNorm(Module):
    """Scales each vector on the last axis: x / sqrt(mean(x^2) + eps) * weight. The default eps is torch's."""

    def __init__(self, features: int, *, eps: float = 2.0**-23) -> None:
        super().__init__()
        self.features, self.eps = checks.whole(features, "features"), checks.real(eps, "eps", 1e-30)
        self.weight = Parameter(np.ones(self.features))

    def _fresh_state(self) -> dict[str, Array]:
        return {"weight": np.ones(self.features)}

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, eps=self.eps)


class GroupNorm(_Norm):
    """Gives each sample's groups of channels mean 0 and variance 1, then scales and shifts each channel.

    It takes (batch, ..., channels). With a group for each channel, it is instance norm.
    """

    def __init__(self, num_groups: int, num_channels: int, *, eps: float = 1e-5) -> None:
        groups, channels = checks.whole(num_groups, "num_groups"), checks.whole(num_channels, "num_channels")
        if channels % groups:
            raise InvalidValue(f"num_groups={groups} must divide num_channels={channels}.")
        super().__init__(channels, eps)
        self.num_groups, self.num_channels = groups, channels

    def forward(self, x: Tensor) -> Tensor:
        return group_norm(x, self.weight, self.bias, groups=self.num_groups, eps=self.eps)


class RunningStatistics(Module):
    """What a framework's BatchNorm tools use. As in torch, a `momentum` of None averages all batches since a reset."""

    momentum: float | None
    _statistics = ("running_mean", "running_var")
    _batches = 0

    def _is_frozen(self) -> bool:
        return self._held

    def _reset_statistics(self) -> None:
        if self._is_frozen():  # nothing would measure them again
            warnings.warn(
                "A BatchNorm that mq.freeze or freeze_bn_delay has frozen keeps its statistics. To measure them "
                "again, call mq.unfreeze, or quantize without freeze_bn_delay.",
                stacklevel=3,
            )
            return
        self._batches = 0
        for value, name in enumerate(self._statistics):
            write(getattr(self, name), np.full(getattr(self, name).shape, value))

    def _next_momentum(self, live: Flag) -> float:
        if self.momentum is not None:
            return self.momentum
        self._batches += may_be_true(live)
        return 1 / max(self._batches, 1)


def native_base(rank: int | None) -> Any:
    return TOOLS.BATCH_NORMS.get(rank, object)


class BatchNorm(_Norm, RunningStatistics, native_base(None)):  # type: ignore[misc]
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
            _check_momentum(self.momentum)
            operands = (self.weight, self.bias, self.running_mean, self.running_var)
            return record("batch_norm", x, *operands, eps=self.eps, momentum=self.momentum)
        live = self._live()
        weight, bias = RUNTIME.read(self.weight), RUNTIME.read(self.bias)
        state = (weight, bias, RUNTIME.read(self.running_mean), RUNTIME.read(self.running_var))
        y, mean, variance = layers.batch_norm(x, state, live, self.eps, self._next_momentum(live), "BatchNorm")
        if may_be_true(live):
            self._store("running_mean", mean)
            self._store("running_var", variance)
        return y


@static
def _check_momentum(momentum: Any) -> None:
    checks.real(momentum, "momentum", 0, 1)
