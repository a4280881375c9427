"""The arithmetic of the LSTM and the GRU."""

from typing import Any

from .._base import InvalidValue
from ..backend_api import Function, Shape, Tensor, backend_of, record, static, traced
from . import attributes
from .arguments import as_float, differ, show
from .elementwise import sigmoid, tanh
from .layers import check_input, linear
from .record import PER_SAMPLE, Attrs, Inner, Op, Result, Scale, Weight
from .shapes import stack


def lstm(
    x: Tensor, weight_ih: Tensor, weight_hh: Tensor, bias: Tensor, h: Tensor, c: Tensor, *, layer: str = "LSTM"
) -> tuple[Tensor, Tensor]:
    """Returns the hidden state of every time step, and the last cell state. `h` and `c` may be None, for zeros."""
    if traced(x):
        return record("lstm", x, weight_ih, weight_hh, bias, h, c)
    return run_lstm((x, weight_ih, weight_hh, bias, h, c), {"layer": layer}, _unrounded, None)


def _unrounded(context: Any, place: str, x: Tensor) -> Tensor:
    return x


def run_lstm(operands: tuple[Tensor, ...], attrs: Attrs, rounding: Function, context: Any) -> tuple[Tensor, Tensor]:
    """The LSTM, with a call of `rounding(context, place, x)` wherever an integer runtime would requantize."""
    x, weight_ih, weight_hh, bias, h, c = operands
    b, size, layer = backend_of(x, weight_ih), weight_hh.shape[0], attrs["layer"]
    from_inputs = _from_inputs(x, weight_ih, bias, layer)
    if h is None:
        h = b.zeros_like(from_inputs[:, 0, :size])
        c = h
    check_state((b.shape(b.asarray(h)), b.shape(b.asarray(c))), (b.shape(from_inputs)[0], size), layer)
    outputs: tuple[Tensor, ...] = ()
    for step in range(from_inputs.shape[1]):
        gates = rounding(context, "gates", from_inputs[:, step] + linear(h, weight_hh))
        opened = rounding(context, "sigmoid", sigmoid(gates))
        candidate = rounding(context, "tanh", tanh(gates[:, 2 * size : 3 * size]))
        c = rounding(context, "cell", opened[:, size : 2 * size] * c + opened[:, :size] * candidate)
        h = rounding(context, "output", opened[:, 3 * size :] * rounding(context, "tanh", tanh(c)))
        outputs = outputs + (h,)
    return stack(outputs, 1), c


def _from_inputs(x: Tensor, weight: Tensor, bias: Tensor, layer: str) -> Tensor:
    b = backend_of(x, weight)
    x = as_float(b.asarray(x, weight))
    check_sequence(b.shape(x), layer)
    check_input(b.shape(x), None, weight.shape[0], layer)
    return linear(x, weight, bias)


def gru(
    x: Tensor,
    weight_ih: Tensor,
    weight_hh: Tensor,
    bias_ih: Tensor,
    bias_hh: Tensor,
    h: Tensor,
    *,
    update_first: bool,
    layer: str = "GRU",
) -> tuple[Tensor]:
    """Returns the hidden state of every time step. The gates are in the order r, z, n, or if `update_first` z, r, n."""
    if traced(x):
        return record("gru", x, weight_ih, weight_hh, bias_ih, bias_hh, h, update_first=update_first)
    attrs = {"layer": layer, "update_first": update_first}
    return run_gru((x, weight_ih, weight_hh, bias_ih, bias_hh, h), attrs, _unrounded, None)


def run_gru(operands: tuple[Tensor, ...], attrs: Attrs, rounding: Function, context: Any) -> tuple[Tensor]:
    x, weight_ih, weight_hh, bias_ih, bias_hh, h = operands
    b, size = backend_of(x, weight_ih), weight_hh.shape[0]
    from_inputs = _from_inputs(x, weight_ih, bias_ih, attrs["layer"])
    h = b.zeros_like(from_inputs[:, 0, :size]) if h is None else as_float(b.asarray(h, from_inputs))
    check_state((b.shape(h),), (b.shape(from_inputs)[0], size), attrs["layer"])
    outputs: tuple[Tensor, ...] = ()
    for step in range(from_inputs.shape[1]):
        now, fed_back = from_inputs[:, step], linear(h, weight_hh, bias_hh)
        gates = rounding(context, "gates", now[:, : 2 * size] + fed_back[:, : 2 * size])
        opened = rounding(context, "sigmoid", sigmoid(gates))
        halves = (opened[:, :size], opened[:, size:])
        reset, update = (halves[1], halves[0]) if attrs["update_first"] else halves
        total = rounding(context, "candidate", now[:, 2 * size :] + reset * fed_back[:, 2 * size :])
        candidate = rounding(context, "tanh", tanh(total))
        h = rounding(context, "output", candidate + update * (h - candidate))
        outputs = outputs + (h,)
    return (stack(outputs, 1),)


@static
def check_sequence(shape: Shape, layer: str) -> None:
    if len(shape) != 3 or not isinstance(shape[1], int) or shape[1] == 0:
        raise InvalidValue(
            f"{layer} takes (batch, time, features), but got shape {show(shape)}. "
            "It needs one or more steps, and in a compiled graph a known number of them."
        )


@static
def check_state(shapes: tuple[Shape, ...], wanted: Shape, layer: str) -> None:
    for shape in shapes:
        if len(shape) != 2 or differ(shape[0], wanted[0]) or differ(shape[1], wanted[1]):
            state = "(h, c), each" if len(shapes) > 1 else "h"
            raise InvalidValue(f"{layer} takes a state {state} of shape {show(wanted)}, but got {show(shape)}.")


_SQUASHED = (Inner("sigmoid", Scale.PROBABILITY), Inner("tanh", Scale.SIGNED_UNIT))
RECORDS = (
    Op(
        "lstm",
        lstm,
        axes=PER_SAMPLE,
        weights=(Weight(2), Weight(2, "recurrent")),
        has_bias=True,
        results=(Result("outputs", "output"), Result("cell", "cell")),
        inner=(Inner("gates", width=4), *_SQUASHED),
        run_rounded=run_lstm,
    ),
    Op(
        "gru",
        gru,
        axes=PER_SAMPLE,
        attrs={"update_first": attributes.flag},
        weights=(Weight(2), Weight(2, "recurrent")),
        has_bias=True,
        results=(Result("outputs", "output"),),
        inner=(Inner("gates", width=2), Inner("candidate"), Inner("sigmoid", Scale.PROBABILITY, 2), _SQUASHED[1]),
        run_rounded=run_gru,
        was_unrolled=True,
    ),
)
