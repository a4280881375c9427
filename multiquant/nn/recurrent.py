"""The LSTM layer."""

import math

import numpy as np

from .._base import InvalidType, checks, rng
from ..backend_api import Array, Tensor, static
from ..ops.recurrent import lstm
from .module import Module, Parameter
from .quantizer_factory import QuantizerSource, make_quantizer


class LSTM(Module):
    """An LSTM layer. Takes (batch, time, features) and an optional state (h, c), and returns (outputs, (h, c)).

    `weight_ih` is (input_size, 4 * hidden_size) and `weight_hh` is (hidden_size, 4 * hidden_size),
    with the gates in the order i, f, g, o. There is one `bias`. `weight_quant` applies to both weights.
    """

    def __init__(self, input_size: int, hidden_size: int, *, weight_quant: QuantizerSource = None) -> None:
        super().__init__()
        self.input_size = checks.whole(input_size, "input_size")
        self.hidden_size = checks.whole(hidden_size, "hidden_size")
        start = self._fresh_state()
        self.weight_ih, self.weight_hh = Parameter(start["weight_ih"]), Parameter(start["weight_hh"])
        self.bias = Parameter(start["bias"])
        self.weight_quant = make_quantizer(weight_quant, "weights", start["weight_ih"].shape, "weight_quant")
        self.recurrent_quant = make_quantizer(weight_quant, "weights", start["weight_hh"].shape, "weight_quant")

    def _fresh_state(self) -> dict[str, Array]:
        def draw(fan_in: int) -> Array:
            return rng.generator().uniform(
                -1 / math.sqrt(fan_in), 1 / math.sqrt(fan_in), (fan_in, 4 * self.hidden_size)
            )

        return {
            "weight_ih": draw(self.input_size),
            "weight_hh": draw(self.hidden_size),
            "bias": np.zeros(4 * self.hidden_size),
        }

    def forward(self, x: Tensor, state: tuple[Tensor, Tensor] | None = None) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        _check_pair(state is None or (isinstance(state, (tuple, list)) and len(state) == 2))
        _check_tensor(not isinstance(x, tuple))
        h, c = (None, None) if state is None else state
        weight_ih = self.weight_ih if self.weight_quant is None else self.weight_quant(self.weight_ih)
        weight_hh = self.weight_hh if self.recurrent_quant is None else self.recurrent_quant(self.weight_hh)
        outputs, c = lstm(x, weight_ih, weight_hh, self.bias, h, c)
        return outputs, (outputs[:, -1], c)


@static
def _check_pair(is_pair: bool) -> None:
    if not is_pair:
        raise InvalidType("An LSTM's state is a pair. Call it as lstm(x, (h, c)).")


@static
def _check_tensor(is_tensor: bool) -> None:
    if not is_tensor:
        raise InvalidType("An LSTM returns (outputs, state). To stack them, pass on only the outputs, in a forward.")
