"""What TensorLayer's layers have in common."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from ... import ops
from ..._base import InvalidValue, checks
from ...backend_api import Array, Function, Shape, Tensor, Traced, may_be_true, select, static, traced
from ...nn.lazy import LazyModule
from ...nn.module import RUNTIME, Buffer, Module, Parameter
from ...ops import layers
from ...ops.arguments import show
from . import functions, initializers
from .initializers import Initializer


class Named(Module):
    """A module with TensorLayer's `name`, by which its helpers find layers and variables."""

    _label: str | None = None

    @property
    def name(self) -> str:
        return self._label or vars(self).get("_default_name") or type(self).__name__.lower()

    @name.setter
    def name(self, value: str) -> None:  # Keras assigns every layer a unique name
        vars(self)["_default_name"] = value


class Rounding(Module):
    """Wraps one of TensorLayer's quantization functions as a module, for use as `weight_quant` or `input_quant`."""

    def __init__(self, function: Function, *arguments: int) -> None:
        super().__init__()
        self._function, self._arguments = function, arguments

    def forward(self, x: Tensor) -> Tensor:
        return self._function(x, *self._arguments)


@dataclasses.dataclass(frozen=True, eq=False)
class Geometry:
    """A layer's shape arguments. It describes a dense layer if `size` is empty, and otherwise a convolution."""

    outputs: int
    size: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()
    dilation: tuple[int, ...] = ()
    padding: str = ""
    channels_first: bool = False


def dense(n_units: int) -> Geometry:
    return Geometry(checks.whole(n_units, "n_units"))


def convolution(n_filter: int, size: Any, strides: Any, padding: str, data_format: str, dilation: Any) -> Geometry:
    if str(padding).upper() not in ("SAME", "VALID"):
        raise InvalidValue(f"padding must be 'SAME' or 'VALID', but got {padding!r}.")
    if data_format not in ("channels_last", "channels_first"):
        raise InvalidValue(f"data_format must be 'channels_last' or 'channels_first', but got {data_format!r}.")
    return Geometry(
        checks.whole(n_filter, "n_filter"),
        checks.per_axis(size, "filter_size", 2),
        checks.per_axis(strides, "strides", 2),
        checks.per_axis(dilation, "dilation_rate", 2),
        padding.lower(),
        data_format == "channels_first",
    )


def _softplus(x: Tensor) -> Tensor:
    return ops.maximum(x, 0.0) + ops.log(1.0 + ops.exp(-ops.abs(x)))


_ACTIVATIONS = {"relu": ops.relu, "relu6": ops.relu6, "softplus": _softplus, "tanh": ops.tanh, "sigmoid": ops.sigmoid}


def _activation(act: Any) -> tuple[Function | None, float | None]:
    """Parse `act` into (function, leaky ReLU slope). At most one of the two is not None."""
    if act is None or callable(act):
        return act, None
    if isinstance(act, str) and act in _ACTIVATIONS:
        return _ACTIVATIONS[act], None
    if isinstance(act, str) and (match := re.fullmatch(r"(?:leaky_relu|lrelu)([0-9]*\.?[0-9]+)?", act)):
        return None, float(match[1] or 0.2)
    raise InvalidValue(
        f"act must be a function, or one of {', '.join(_ACTIVATIONS)}, leaky_relu, lrelu0.2, but got {act!r}."
    )


class Weighted(Named, LazyModule):
    """y = act(op(x', W') + b), where x' = input_quant(x) and W' = weight_quant(W)."""

    _sized_by = ("weight", -2)
    weight: Any

    def __init__(self, geometry: Geometry, act: Any, use_gemm: bool, W_init: Initializer, name: str | None) -> None:
        super().__init__()
        if use_gemm:
            raise InvalidValue(f"{type(self).__name__} got use_gemm=True, which TensorLayer never had. Leave it out.")
        self._geometry, self._label, self._W_init = geometry, name, initializers.checked(W_init, "W_init")
        self.act, self._slope = _activation(act)

    def _initial_values(self, size: int) -> dict[str, Array]:
        raise NotImplementedError

    def _build(self, size: int) -> None:
        self.in_channels = checks.whole(size, "in_channels")
        for name, value in self._initial_values(size).items():
            setattr(self, name, Buffer(value) if name.startswith("moving") else Parameter(value))

    def _fresh_state(self) -> dict[str, Array]:
        return self._initial_values(self.in_channels)

    def _weight_values(self, size: int, arguments: Mapping[str, Any] | None = None) -> Array:
        shape = (*self._geometry.size, size, self._geometry.outputs)
        return initializers.draw(self._W_init, shape, "W_init", arguments)

    def _size_of(self, x: Any) -> int:
        _check_rank(tuple(x.shape), len(self._geometry.size), type(self).__name__)
        return x.shape[1 if self._geometry.channels_first else -1]

    @property
    def W(self) -> Any:
        return self.weight

    def _product(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        shape = self._geometry
        if len(shape.size) == 0:
            return layers.linear(x, weight, bias, layer="This dense layer")
        return layers.conv(
            x, weight, bias, stride=shape.strides, padding=shape.padding, dilation=shape.dilation, groups=1
        )

    def _linear_part(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, x: Tensor) -> Tensor:
        if not traced(x):
            _check_rank(tuple(x.shape), len(self._geometry.size), "This layer")
        if self._geometry.channels_first:
            y = ops.transpose(self._linear_part(ops.transpose(x, (0, 2, 3, 1))), (0, 3, 1, 2))
        else:
            y = self._linear_part(x)
        if self._slope is not None:
            return ops.where(y > 0.0, y, y * self._slope)
        return y if self.act is None else self.act(y)


@static
def _check_rank(shape: Shape, spatial: int, layer: str) -> None:
    if len(shape) != spatial + 2:
        fix = "Add the missing axes." if spatial else "Use flatten_reshape first."
        raise InvalidValue(f"{layer} takes a tensor of {spatial + 2} axes, but got shape {show(shape)}. {fix}")


class Plain(Weighted):
    def _finish(self, weights: Rounding, inputs: Rounding | None, b_init: Any, in_channels: int | None) -> None:
        self.weight_quant, self.input_quant, self.bias = weights, inputs, None
        self._b_init = initializers.checked(b_init, "b_init", optional=True)
        self._start(in_channels)

    def _initial_values(self, size: int) -> dict[str, Array]:
        values = {"weight": self._weight_values(size)}
        if self._b_init is not None:
            values["bias"] = initializers.draw(self._b_init, (self._geometry.outputs,), "b_init")
        return values

    @property
    def b(self) -> Any:
        return self.bias

    def _linear_part(self, x: Tensor) -> Tensor:
        x = x if self.input_quant is None else self.input_quant(x)
        return self._product(x, self.weight_quant(self.weight), self.bias)


class WithBatchNorm(Weighted):
    """A layer with BatchNorm folded in: the float layer's batch statistics in training, else their moving averages."""

    moving_mean: Any
    moving_variance: Any

    def _finish(
        self,
        quantizers: tuple[Rounding, Rounding],
        decay: float,
        epsilon: float,
        inits: tuple[Any, Any, Mapping[str, Any] | None],
        in_channels: int | None,
    ) -> None:
        self.weight_quant, self.input_quant = quantizers
        self.decay, self.epsilon = checks.real(decay, "decay", 0, 1), checks.real(epsilon, "epsilon", 1e-30)
        self._gamma_init = initializers.checked(inits[0], "gamma_init", optional=True)
        self._beta_init = initializers.checked(inits[1], "beta_init", optional=True)
        self._W_init_args = dict(inits[2] or {})
        self.gamma = self.beta = None
        self._start(in_channels)

    def _initial_values(self, size: int) -> dict[str, Array]:
        shape = (self._geometry.outputs,)
        values = {"weight": self._weight_values(size, self._W_init_args)}
        for name, init in (("gamma", self._gamma_init), ("beta", self._beta_init)):
            if init is not None:
                values[name] = initializers.draw(init, shape, f"{name}_init")
        return values | {name: np.ones(shape, np.float32) for name in ("moving_mean", "moving_variance")}

    def _linear_part(self, x: Tensor) -> Tensor:
        if isinstance(x, Traced):
            x.refuse("its two passes have no graph form. Use a plain layer and nn.BatchNorm, which mq.quantize folds")
        mean, variance, live = RUNTIME.read(self.moving_mean), RUNTIME.read(self.moving_variance), self._live()
        if may_be_true(live):
            batch_mean, batch_variance = layers.moments(
                self._product(x, self.weight, None), tuple(range(x.ndim - 1)), False
            )
            self._store("moving_mean", select(live, self._blend(mean, batch_mean), mean))
            self._store("moving_variance", select(live, self._blend(variance, batch_variance), variance))
            mean, variance = select(live, batch_mean, mean), select(live, batch_variance, variance)
        gamma = 1.0 if self.gamma is None else self.gamma
        bias = None if self.beta is None else functions.bias_fold(self.beta, gamma, mean, variance, self.epsilon)
        weight = self.weight_quant(functions.w_fold(self.weight, gamma, variance, self.epsilon))
        return self._product(self.input_quant(x), weight, bias)

    def _blend(self, moving: Tensor, batch: Tensor) -> Tensor:
        return moving * self.decay + ops.stop_gradient(batch) * (1.0 - self.decay)


def rounding(function: Function, bits: int, name: str) -> Rounding:
    functions.steps_of(bits, name)
    return Rounding(function, bits)
