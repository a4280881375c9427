"""The LSTM."""

import functools
from typing import Any

import numpy as np

from ... import ops
from ...backend_api import Function, Tensor
from ...ir.resolved import ResolvedNode, refuse
from ...ops import layers
from ...ops.recurrent import check_sequence, check_state
from ..arithmetic import Product, Requantizer
from ..builder import Builder, Lowering, scale_of, value_on
from ..context import Context, Kernel, Record, exact_product, span_of
from ..multipliers import fixed_point, sum_bound
from ..program import Step
from ..tables import table_of

_MOST_SHIFT = 61
_PLACES = ("gates", "sigmoid", "tanh", "cell", "output")


def _lower_lstm(builder: Builder, node: ResolvedNode) -> None:
    operands, shape = node.operands, node.shape
    weights, recurrent = builder.weights(node, 1), builder.weights(node, 2)
    grids = {place: builder.grid(node, node.inner.get(place)) for place in _PLACES}
    if any(grid.is_binary for grid in grids.values()):
        refuse("has binary activations, which an LSTM's integer form does not take. Use 2 bits or more")
    gates, sigmoid, tanh = (value_on(grids[place], place, ()) for place in _PLACES[:3])
    h = value_on(grids["output"], node.results[0], shape)
    c = value_on(grids["cell"], node.results[1], (shape[0], shape[2]))
    inputs = [builder.source(x) for x in (operands[0], *operands[4:]) if x is not None]
    # The initial state may have other scales than the state that is fed back between time steps.
    x, first_h, first_c = inputs if len(inputs) == 3 else (inputs[0], h, c)
    if weights.accumulator_scale is None or weights.bias_codes is None:
        refuse("")

    arrays = {
        "weight": weights.codes,
        "weight_zero_point": weights.zero_point,
        "bias": weights.bias_codes,
        "recurrent": recurrent.codes,
        "recurrent_zero_point": recurrent.zero_point,
    }
    steps: list[Any] = [
        np.float64(weights.accumulator_scale),
        *(np.float64(recurrent.scale) * scale_of(state) for state in (h, first_h)),
    ]
    bounds = [builder.accumulator(weights, x), *(builder.accumulator(recurrent, state) for state in (h, first_h))]
    # A dead channel has huge bias codes on a tiny scale, whose multiplier would round to 0 beside the recurrent one.
    size = np.abs(np.float64(weights.bias_codes))
    is_dead = (size > 2**24) & ((bounds[0] - size) * steps[0] < scale_of(gates) / 1024)
    coarser = np.where(is_dead, size / 2**16, 1.0)
    arrays["weight"] = np.where(is_dead, weights.zero_point, weights.codes).astype(weights.codes.dtype)
    arrays["bias"] = np.rint(weights.bias_codes / coarser).astype(weights.bias_codes.dtype)
    steps[0], bounds[0] = steps[0] * coarser, np.where(is_dead, 2**16, bounds[0])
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

    values = zip(_PLACES, (gates, sigmoid, tanh, c, h), strict=True)
    attrs = {place: (value.zero_point, value.qmin, value.qmax) for place, value in values}
    names, zero_points = tuple(x.name for x in inputs), tuple(x.zero_point for x in inputs)
    builder.steps.append(
        Step(node.name, "lstm", names, node.results, {"input_zero_points": zero_points} | attrs, arrays, node.name)
    )
    builder.values |= {h.name: h, c.name: c}


def _lstm_kernel(context: Context) -> Function:
    device, arrays, attrs = context.device, context.arrays, context.attrs
    spans = {place: (attrs[place][1] - attrs[place][0], attrs[place][2] - attrs[place][0]) for place in _PLACES}
    x_span, *given = map(span_of, context.inputs)
    h_spans, c_spans = ([spans[x], *given[i : i + 1]] for i, x in enumerate(("output", "cell")))
    h_span = min(low for low, _ in h_spans), max(high for _, high in h_spans)
    reach = max(abs(end) for span in (*spans.values(), *c_spans) for end in span)
    weights, recurrent_weights = context.weights(), context.weights("recurrent")
    from_x = Product(device, layers.linear, weights, *x_span, 1)
    from_h = Product(device, layers.linear, recurrent_weights, *h_span, 1)
    sums = [sum_bound(weights, *x_span) + np.abs(arrays["bias"]), sum_bound(recurrent_weights, *h_span)]

    def requantizer(place: str, rows: list[int], bounds: list[Any], bias: Any = 0) -> Requantizer:
        multipliers, shift = list(arrays[f"{place}_multiplier"][rows]), arrays[f"{place}_shift"]
        return Requantizer(device, multipliers, shift, bounds, (*spans[place], False), bias=bias)

    to_gates = [requantizer("gates", [0, row], sums, arrays["bias"]) for row in (2, 1)]
    to_cell = [requantizer("cell", [0, row], [reach**2] * 2) for row in (2, 1)]
    to_output = requantizer("output", [0], [reach**2])
    sigmoid = context.lookup("sigmoid_table", spans["gates"][0], attrs["sigmoid"][0])
    tanh = context.lookup("tanh_table", spans["gates"][0], attrs["tanh"][0])
    cell_tanh = context.lookup("cell_table", spans["cell"][0], attrs["tanh"][0])
    features, size, times = len(weights), len(recurrent_weights), functools.partial(exact_product, bound=reach**2)

    def run(record: Record | None, x: Tensor, h: Tensor = None, c: Tensor = None) -> tuple[Tensor, Tensor]:
        check_sequence(tuple(x.shape), context.layer)
        layers.check_input(tuple(x.shape), None, features, context.layer)
        if h is None:
            h = c = device.constant(np.zeros((x.shape[0], size)))
        check_state(tuple(h.shape), tuple(c.shape), (x.shape[0], size), context.layer)
        inputs, outputs, history = from_x(x), [], []
        for time in range(x.shape[1]):
            fed_back = from_h(h)
            gates = to_gates[time > 0](inputs[:, time], fed_back)
            i, f, _, o = ops.split(sigmoid(gates), 4)
            c = to_cell[time > 0](times(i, tanh(gates[:, 2 * size : 3 * size])), times(f, c))
            h = to_output(times(o, cell_tanh(c)))
            outputs.append(h)
            if record is not None:
                history.append((fed_back, gates + attrs["gates"][0], c + attrs["cell"][0]))
        if record is not None:
            record["accumulator"] = inputs.astype(np.int64) + arrays["bias"]
            for name, parts in zip(("recurrent_accumulator", "gates", "cell"), zip(*history, strict=True), strict=True):
                record[name] = np.stack(parts, 1).astype(np.int64)
        return ops.stack(outputs, 1), c

    return run


LOWERINGS: dict[str, Lowering] = {"lstm": _lower_lstm}
KERNELS: dict[str, Kernel] = {"lstm": _lstm_kernel}
