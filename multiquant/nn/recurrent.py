"""The LSTM and GRU layers."""

import math

import numpy as np

from .._base import InvalidType, checks, rng
from ..backend_api import Array, Tensor, static
from ..ops.recurrent import gru, lstm
from .module import Module, Parameter
from .quantizer_factory import QuantizerSource, make_quantizer


class _Recurrent(Module):
    _gates: int
    _biases: tuple[str, ...]
    weight_ih: Tensor
    weight_hh: Tensor

    def __init__(self, input_size: int, hidden_size: int, *, weight_quant: QuantizerSource = None) -> None:
        super().__init__()
        self.input_size = checks.whole(input_size, "input_size")
        self.hidden_size = checks.whole(hidden_size, "hidden_size")
        start = self._fresh_state()
        for name, value in start.items():
            setattr(self, name, Parameter(value))
        self.weight_quant = make_quantizer(weight_quant, "weights", start["weight_ih"].shape, "weight_quant")
        self.recurrent_quant = make_quantizer(weight_quant, "weights", start["weight_hh"].shape, "weight_quant")

    def _fresh_state(self) -> dict[str, Array]:
        width = self._gates * self.hidden_size

        def draw(fan_in: int) -> Array:
            return rng.generator().uniform(-1 / math.sqrt(fan_in), 1 / math.sqrt(fan_in), (fan_in, width))

        weights = {"weight_ih": draw(self.input_size), "weight_hh": draw(self.hidden_size)}
        return weights | {name: np.zeros(width) for name in self._biases}

    def _quantized_weights(self) -> tuple[Tensor, Tensor]:
        weight_ih = self.weight_ih if self.weight_quant is None else self.weight_quant(self.weight_ih)
        return weight_ih, self.weight_hh if self.recurrent_quant is None else self.recurrent_quant(self.weight_hh)


class LSTM(_Recurrent):
    """An LSTM layer. Takes (batch, time, features) and an optional state (h, c), and returns (outputs, (h, c)).

    `weight_ih` is (input_size, 4 * hidden_size) and `weight_hh` is (hidden_size, 4 * hidden_size),
    with the gates in the order i, f, g, o. There is one `bias`. `weight_quant` applies to both weights.
    """

    _gates, _biases = 4, ("bias",)
    bias: Tensor

    def forward(self, x: Tensor, state: tuple[Tensor, Tensor] | None = None) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        _check_pair(state is None or (isinstance(state, (tuple, list)) and len(state) == 2))
        _check_tensor(not isinstance(x, tuple))
        h, c = (None, None) if state is None else state
        weight_ih, weight_hh = self._quantized_weights()
        outputs, c = lstm(x, weight_ih, weight_hh, self.bias, h, c)
        return outputs, (outputs[:, -1], c)


class GRU(_Recurrent):
    """A GRU layer. Takes (batch, time, features) and an optional state h, and returns (outputs, h).

    Formula: with a = x @ weight_ih + bias_ih and b = h @ weight_hh + bias_hh, each in three parts r, z and n:
        r = sigmoid(a_r + b_r), z = sigmoid(a_z + b_z), n = tanh(a_n + r * b_n), and the new h is (1 - z) * n + z * h.

    That is torch's, and Keras's with reset_after=True. `weight_quant` applies to both weights.
    """

    _gates, _biases = 3, ("bias_ih", "bias_hh")
    bias_ih: Tensor
    bias_hh: Tensor

    def forward(self, x: Tensor, state: Tensor = None) -> tuple[Tensor, Tensor]:
        _check_single(not isinstance(state, tuple))
        _check_tensor(not isinstance(x, tuple))
        weight_ih, weight_hh = self._quantized_weights()
        outputs = gru(x, weight_ih, weight_hh, self.bias_ih, self.bias_hh, state, update_first=False)[0]
        return outputs, outputs[:, -1]


@static
def _check_single(is_single: bool) -> None:
    if not is_single:
        raise InvalidType("A GRU's state is one tensor. Call it as gru(x, h).")


@static
def _check_pair(is_pair: bool) -> None:
    if not is_pair:
        raise InvalidType("An LSTM's state is a pair. Call it as lstm(x, (h, c)).")


@static
def _check_tensor(is_tensor: bool) -> None:
    if not is_tensor:
        raise InvalidType("A recurrent layer returns (outputs, state). To stack them, pass on only the outputs.")
