"""The integer form of an LSTM."""

import numpy as np

from .. import ops
from ..ops.recurrent import LSTM_PLACES
from ..passes.resolve import Unit
from .builder import Builder, refuse, scale_of, value_on
from .multipliers import fixed_point
from .program import Step
from .tables import table_of

_MOST_SHIFT = 61


def lower_lstm(builder: Builder, unit: Unit) -> None:
    operands, shape = unit.call.operands, unit.node.shape
    weights, recurrent = builder.weights(unit, 1), builder.weights(unit, 2)
    grids = {place: builder.grid(unit, unit.inner.get(place)) for place in LSTM_PLACES}
    if any(grid.is_binary for grid in grids.values()):
        refuse("has binary activations, which an LSTM's integer form does not take. Use 2 bits or more")
    gates, sigmoid, tanh = (value_on(grids[place], place, ()) for place in LSTM_PLACES[:3])
    h = value_on(grids["output"], unit.results[0], shape)
    c = value_on(grids["cell"], unit.results[1], (shape[0], shape[2]))
    inputs = [builder.source(x) for x in (operands[0], *operands[4:]) if x is not None]
    # The state that comes in may lie on other grids than the one that goes round.
    x, first_h, first_c = inputs if len(inputs) == 3 else (inputs[0], h, c)
    if weights.step is None or weights.bias_codes is None:
        refuse("")

    arrays = {
        "weight": weights.codes,
        "weight_zero_point": weights.zero_point,
        "bias": weights.bias_codes,
        "recurrent": recurrent.codes,
        "recurrent_zero_point": recurrent.zero_point,
    }
    steps = [np.float64(weights.step), *(np.float64(recurrent.scale) * scale_of(state) for state in (h, first_h))]
    bounds = [builder.accumulator(weights, x), *(builder.accumulator(recurrent, state) for state in (h, first_h))]
    arrays["gates_multiplier"], _, arrays["gates_shift"] = fixed_point(
        [step / scale_of(gates) for step in steps], bounds, most_shift=_MOST_SHIFT
    )
    for place, result, others in (("cell", c, (tanh, c, first_c)), ("output", h, (tanh,))):
        arrays[f"{place}_multiplier"], _, arrays[f"{place}_shift"] = fixed_point(
            [scale_of(sigmoid) * scale_of(other) / scale_of(result) for other in others],
            [sigmoid._max_offset * other._max_offset for other in others],
            most_shift=_MOST_SHIFT,
        )
    for name, function, source, result in (
        ("sigmoid_table", ops.sigmoid, gates, sigmoid),
        ("tanh_table", ops.tanh, gates, tanh),
        ("cell_table", ops.tanh, c, tanh),
    ):
        arrays[name] = np.asarray(table_of(function, source, grids[result.name], result))

    values = zip(LSTM_PLACES, (gates, sigmoid, tanh, c, h), strict=True)
    attrs = {place: (value.zero_point, value.qmin, value.qmax) for place, value in values}
    names, zero_points = tuple(x.name for x in inputs), tuple(x.zero_point for x in inputs)
    builder.steps.append(
        Step(unit.name, "lstm", names, unit.results, {"input_zero_points": zero_points} | attrs, arrays)
    )
    builder.values |= {h.name: h, c.name: c}
