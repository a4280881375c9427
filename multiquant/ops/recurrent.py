"""The LSTM's arithmetic."""

from typing import Any

from .._base import InvalidValue
from ..backend_api import Function, Shape, Tensor, backend_of, record, static, traced
from .arguments import as_float, differ, show
from .elementwise import sigmoid, tanh
from .layers import check_input, linear
from .record import PER_SAMPLE, Inner, Op, Result, Scale, Weight
from .shapes import stack


def lstm(
    x: Tensor, weight_ih: Tensor, weight_hh: Tensor, bias: Tensor, h: Tensor, c: Tensor, *, layer: str = "LSTM"
) -> tuple[Tensor, Tensor]:
    """Returns the hidden state of every time step, and the last cell state. `h` and `c` may be None, for zeros."""
    if traced(x):
        return record("lstm", x, weight_ih, weight_hh, bias, h, c)
    return run_lstm((x, weight_ih, weight_hh, bias, h, c), layer, _unrounded, None)


def _unrounded(context: Any, place: str, x: Tensor) -> Tensor:
    return x


def run_lstm(operands: tuple[Tensor, ...], layer: str, rounding: Function, context: Any) -> tuple[Tensor, Tensor]:
    """The LSTM, with a call of `rounding(context, place, x)` wherever an integer runtime would requantize."""
    x, weight_ih, weight_hh, bias, h, c = operands
    b, size = backend_of(x, weight_ih), weight_hh.shape[0]
    x = as_float(b.asarray(x, weight_ih))
    check_sequence(b.shape(x), layer)
    check_input(b.shape(x), None, weight_ih.shape[0], layer)
    from_inputs = linear(x, weight_ih, bias)
    if h is None:
        h = b.zeros_like(from_inputs[:, 0, :size])
        c = h
    check_state(b.shape(b.asarray(h)), b.shape(b.asarray(c)), (b.shape(x)[0], size), layer)
    outputs: tuple[Tensor, ...] = ()
    for step in range(x.shape[1]):
        gates = rounding(context, "gates", from_inputs[:, step] + linear(h, weight_hh))
        opened = rounding(context, "sigmoid", sigmoid(gates))
        candidate = rounding(context, "tanh", tanh(gates[:, 2 * size : 3 * size]))
        c = rounding(context, "cell", opened[:, size : 2 * size] * c + opened[:, :size] * candidate)
        h = rounding(context, "output", opened[:, 3 * size :] * rounding(context, "tanh", tanh(c)))
        outputs = outputs + (h,)
    return stack(outputs, 1), c


@static
def check_sequence(shape: Shape, layer: str) -> None:
    if len(shape) != 3 or not isinstance(shape[1], int) or shape[1] == 0:
        raise InvalidValue(
            f"{layer} takes (batch, time, features), but got shape {show(shape)}. "
            "It needs one or more steps, and in a compiled graph a known number of them."
        )


@static
def check_state(h: Shape, c: Shape, wanted: Shape, layer: str) -> None:
    for shape in (h, c):
        if len(shape) != 2 or differ(shape[0], wanted[0]) or differ(shape[1], wanted[1]):
            raise InvalidValue(f"{layer} takes a state (h, c), each of shape {show(wanted)}, but got {show(shape)}.")


RECORDS = (
    Op(
        "lstm",
        lstm,
        axes=PER_SAMPLE,
        weights=(Weight(2), Weight(2, "recurrent")),
        has_bias=True,
        results=(Result("outputs", "output"), Result("cell", "cell")),
        inner=(Inner("gates", width=4), Inner("sigmoid", Scale.PROBABILITY), Inner("tanh", Scale.SIGNED_UNIT)),
        run_rounded=run_lstm,
    ),
)
