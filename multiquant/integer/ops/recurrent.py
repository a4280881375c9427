"""The LSTM and the GRU."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ... import ops
from ...backend_api import Array, Function, Tensor
from ...ir.resolved import ResolvedNode, refuse
from ...ops import layers
from ...ops.recurrent import check_sequence, check_state
from ...quant.codes import Weights
from ..arithmetic import Product, Requantizer, wide
from ..builder import Builder, Lowering, scale_of, value_on
from ..context import Context, Kernel, Record, exact_product, span_of
from ..multipliers import fixed_point, sum_bound
from ..program import Step, Value
from ..tables import table_of

_MOST_SHIFT, _WIDE_BITS = 61, 52


class Cell:
    """What the lowering of a recurrent node starts from.

    Attributes:
        values: By place, the activations inside the node and its results.
        inputs: The sequence, and then the initial state if it has one.
    """

    def __init__(self, builder: Builder, node: ResolvedNode) -> None:
        op, (batch, _, size) = node.operation, node.shape
        self.builder, self.node = builder, node
        self.weights, self.recurrent = builder.weights(node, 1), builder.weights(node, 2)
        places = [*(x.place for x in op.inner), *(x.place for x in reversed(op.results))]
        self.grids = {place: builder.grid(node, node.inner.get(place)) for place in places}
        if any(grid.is_binary for grid in self.grids.values()):
            refuse("has binary activations, which a recurrent layer's integer form does not take. Use 2 bits or more")
        self.values = {place: value_on(grid, place, ()) for place, grid in self.grids.items()}
        for result, name, shape in zip(op.results, node.results, (node.shape, (batch, size)), strict=False):
            self.values[result.place] = value_on(self.grids[result.place], name, shape)
        state = node.operands[-len(op.results) :]
        self.inputs = [builder.source(x) for x in (node.operands[0], *state) if x is not None]
        if any(isinstance(x, str) for x in node.operands[3 : -len(state)]):
            refuse("has a bias that depends on the input. Export to ONNX, which has float")
        if self.weights.accumulator_scale is None or self.weights.bias_codes is None:
            refuse("")

    def first(self, index: int) -> Value:
        """The initial state, which may have other scales than the state that is fed back between time steps."""
        fed_back = self.values[self.node.operation.results[index].place]
        return self.inputs[1 + index] if len(self.inputs) > 1 else fed_back

    def products(self, finest: float) -> tuple[dict[str, Array], list[Any], list[Any]]:
        """The weights' arrays, and the scale and bound of three sums: of the input, of h, and of the initial h."""
        weights: Any = self.weights
        states = self.values["output"], self.first(0)
        steps: list[Any] = [
            np.asarray(weights.accumulator_scale, np.float64),
            *(np.asarray(self.recurrent.scale, np.float64) * scale_of(h) for h in states),
        ]
        bounds = [self.builder.accumulator(weights, self.inputs[0])]
        bounds += [self.builder.accumulator(self.recurrent, h) for h in states]
        # A dead channel has huge bias codes on a tiny scale, whose multiplier would round to 0 beside the others.
        size = np.abs(np.asarray(weights.bias_codes, np.float64))
        is_dead = (size > 2**24) & ((bounds[0] - size) * steps[0] < finest / 1024)
        coarser = np.where(is_dead, size / 2**16, 1.0)
        steps[0], bounds[0] = steps[0] * coarser, np.where(is_dead, 2**16, bounds[0])
        arrays = {
            "weight": np.where(is_dead, weights.zero_point, weights.codes).astype(weights.codes.dtype),
            "weight_zero_point": weights.zero_point,
            "bias": np.rint(weights.bias_codes / coarser).astype(weights.bias_codes.dtype),
            "recurrent": self.recurrent.codes,
            "recurrent_zero_point": self.recurrent.zero_point,
        }
        return arrays, steps, bounds

    def scaling(
        self, place: str, steps: Sequence[Any], bounds: Sequence[Any], offset: Any = None, bits: int = 31
    ) -> dict[str, Array]:
        """The arrays that bring a sum of terms, whose units are `steps`, to the codes of `place`."""
        unit, addend = scale_of(self.values[place]), 0.0 if offset is None else offset
        found = fixed_point([step / unit for step in steps], bounds, addend / unit, most_shift=_MOST_SHIFT, bits=bits)
        arrays = dict(zip((f"{place}_multiplier", f"{place}_offset", f"{place}_shift"), found, strict=True))
        return {name: x for name, x in arrays.items() if offset is not None or not name.endswith("offset")}

    def of_products(self, place: str, *terms: Sequence[Value]) -> dict[str, Array]:
        steps = [np.prod(list(map(scale_of, factors))) for factors in terms]
        return self.scaling(place, steps, [np.prod([x._max_offset for x in factors]) for factors in terms])

    def table(self, function: Function, source: str, result: str) -> Array:
        return np.asarray(table_of(function, self.values[source], self.grids[result], self.values[result]))

    def add_step(self, arrays: dict[str, Array]) -> None:
        node, names = self.node, tuple(x.name for x in self.inputs)
        attrs = {"input_zero_points": tuple(x.zero_point for x in self.inputs)} | node.attrs
        attrs |= {place: (value.zero_point, value.qmin, value.qmax) for place, value in self.values.items()}
        self.builder.steps.append(Step(node.name, node.op, names, node.results, attrs, arrays, node.name))
        self.builder.values |= {x.name: x for x in (self.values[result.place] for result in node.operation.results)}


def _lower_lstm(builder: Builder, node: ResolvedNode) -> None:
    cell = Cell(builder, node)
    sigmoid, tanh, c = (cell.values[place] for place in ("sigmoid", "tanh", "cell"))
    arrays, steps, bounds = cell.products(scale_of(cell.values["gates"]))
    arrays |= cell.scaling("gates", steps, bounds)
    arrays |= cell.of_products("cell", (sigmoid, tanh), (sigmoid, c), (sigmoid, cell.first(1)))
    arrays |= cell.of_products("output", (sigmoid, tanh))
    arrays["sigmoid_table"] = cell.table(ops.sigmoid, "gates", "sigmoid")
    arrays["tanh_table"] = cell.table(ops.tanh, "gates", "tanh")
    arrays["cell_table"] = cell.table(ops.tanh, "cell", "tanh")
    cell.add_step(arrays)


def recurrent_bias(builder: Builder, node: ResolvedNode, recurrent: Weights) -> Array:
    """A GRU's second bias, in float."""
    bias = np.zeros(recurrent.codes.shape[-1]) if node.operands[4] is None else np.asarray(node.operands[4], np.float64)
    builder.check_finite(bias)
    return np.asarray(bias)


def _lower_gru(builder: Builder, node: ResolvedNode) -> None:
    cell = Cell(builder, node)
    gates, candidate, sigmoid, tanh, h = (cell.values[x] for x in ("gates", "candidate", "sigmoid", "tanh", "output"))
    arrays, steps, bounds = cell.products(min(scale_of(gates), scale_of(candidate)))
    bias, split = recurrent_bias(builder, node, cell.recurrent), 2 * len(cell.recurrent.codes)
    arrays |= cell.scaling("gates", [x[:split] for x in steps], [x[:split] for x in bounds], bias[:split])
    # The reset gate multiplies the sum from h, and the bias that belongs to it.
    gain, reach = scale_of(sigmoid), float(sigmoid._max_offset)
    steps = [steps[0][split:], *(x[split:] * gain for x in (*steps[1:], bias))]
    bounds = [bounds[0][split:], *(x[split:] * reach for x in bounds[1:]), reach]
    if np.max(bounds[1:3]) >= 2**53:
        refuse("has sums beyond 2^53. Use fewer bits", permanent=False)
    arrays |= cell.scaling("candidate", steps, bounds)
    # The terms share a shift, so beside the bias, a wide sum from h may be left with a multiplier of a few bits.
    if np.any(bounds[1] > np.ldexp(2.0, arrays["candidate_shift"])):  # its rounding could cost more than a code
        arrays |= cell.scaling("candidate", steps, bounds, bits=_WIDE_BITS)
    arrays |= cell.of_products("output", (tanh,), (sigmoid, h), (sigmoid, cell.first(0)), (sigmoid, tanh))
    if (one := round(1 / gain)) > 2**8 and one * gain == 1:
        # n - z * n has to cancel as z nears 1, or the difference adds up over time.
        multipliers = arrays["output_multiplier"]
        multipliers[3] = min(multipliers[3], (2**31 - 1) // one)
        multipliers[0] = multipliers[3] * one
    arrays["sigmoid_table"] = cell.table(ops.sigmoid, "gates", "sigmoid")
    arrays["tanh_table"] = cell.table(ops.tanh, "candidate", "tanh")
    cell.add_step(arrays)


class _Parts:
    """What the kernels share. Wherever there is a pair, it is for the first time step and for the others."""

    def __init__(self, context: Context) -> None:
        self._context, arrays = context, context.arrays
        places = {place: item for place, item in context.attrs.items() if isinstance(item, tuple)}
        self.spans = {place: (low - zero, high - zero) for place, (zero, low, high) in places.items()}
        x_span, *given = map(span_of, context.inputs)
        h_spans = [self.spans["output"], *given[:1]]
        h_span = min(low for low, _ in h_spans), max(high for _, high in h_spans)
        self.reach = max(abs(end) for span in (*self.spans.values(), *given) for end in span)
        weights, recurrent = context.weights(), context.weights("recurrent")
        self.from_x = Product(context.device, layers.linear, weights, *x_span, 1)
        self.from_h = Product(context.device, layers.linear, recurrent, *h_span, 1)
        self.sums = [sum_bound(weights, *x_span) + np.abs(arrays["bias"]), sum_bound(recurrent, *h_span)]
        self.features, self.size = len(weights), len(recurrent)
        self.times = functools.partial(exact_product, bound=self.reach**2)

    def requantizer(self, place: str, rows: list[int], bounds: list[Any], bias: Any = 0) -> Requantizer:
        arrays, limits = self._context.arrays, (*self.spans[place], False)
        multipliers, shift = list(arrays[f"{place}_multiplier"][rows]), arrays[f"{place}_shift"]
        offset = arrays.get(f"{place}_offset", 0)
        return Requantizer(self._context.device, multipliers, shift, bounds, limits, bias=bias, offset=offset)

    def lookup(self, table: str, source: str, result: str) -> Function:
        return self._context.lookup(table, self.spans[source][0], self._context.attrs[result][0])

    def over_time(self, advance: Callable[..., Any], states: int) -> Function:
        """`advance` takes (whether it is a later step, the sums from x and from h, *state).

        It gives the next state, and by place the codes to record.
        """
        context = self._context

        def run(record: Record | None, x: Tensor, *state: Tensor) -> tuple[Tensor, ...]:
            check_sequence(tuple(x.shape), context.layer)
            layers.check_input(tuple(x.shape), None, self.features, context.layer)
            state = state or (context.device.constant(np.zeros((x.shape[0], self.size))),) * states
            check_state(tuple(tuple(item.shape) for item in state), (x.shape[0], self.size), context.layer)
            inputs, outputs, history = self.from_x(x), [], []
            for time in range(x.shape[1]):
                fed_back = self.from_h(state[0])
                state, inner = advance(time > 0, inputs[:, time], fed_back, *state)
                outputs.append(state[0])
                if record is not None:
                    codes = {place: item + context.attrs[place][0] for place, item in inner.items()}
                    history.append({"recurrent_accumulator": fed_back} | codes)
            if record is not None:
                record["accumulator"] = inputs.astype(np.int64) + context.arrays["bias"]
                record |= {name: np.stack([x[name] for x in history], 1).astype(np.int64) for name in history[0]}
            return ops.stack(outputs, 1), *state[1:]

        return run


def _lstm_kernel(context: Context) -> Function:
    parts = _Parts(context)
    size, times, product = parts.size, parts.times, parts.reach**2
    to_gates = [parts.requantizer("gates", [0, row], parts.sums, context.arrays["bias"]) for row in (2, 1)]
    to_cell = [parts.requantizer("cell", [0, row], [product] * 2) for row in (2, 1)]
    to_output = parts.requantizer("output", [0], [product])
    sigmoid, tanh = parts.lookup("sigmoid_table", "gates", "sigmoid"), parts.lookup("tanh_table", "gates", "tanh")
    cell_tanh = parts.lookup("cell_table", "cell", "tanh")

    def advance(is_later: bool, from_x: Tensor, from_h: Tensor, h: Tensor, c: Tensor) -> Any:
        gates = to_gates[is_later](from_x, from_h)
        i, f, _, o = ops.split(sigmoid(gates), 4)
        c = to_cell[is_later](times(i, tanh(gates[:, 2 * size : 3 * size])), times(f, c))
        return (to_output(times(o, cell_tanh(c))), c), {"gates": gates, "cell": c}

    return parts.over_time(advance, 2)


def _gru_kernel(context: Context) -> Function:
    parts, bias = _Parts(context), context.arrays["bias"]
    split, times, reach, (of_x, of_h) = 2 * parts.size, parts.times, parts.reach, parts.sums
    to_gates = [parts.requantizer("gates", [0, row], [of_x[:split], of_h[:split]], bias[:split]) for row in (2, 1)]
    bounds = [of_x[split:], of_h[split:] * float(reach), reach]
    to_candidate = [parts.requantizer("candidate", [0, row, 3], bounds, bias[split:]) for row in (2, 1)]
    to_output = [parts.requantizer("output", [0, row, 3], [reach, reach**2, reach**2]) for row in (2, 1)]
    sigmoid, tanh = parts.lookup("sigmoid_table", "gates", "sigmoid"), parts.lookup("tanh_table", "candidate", "tanh")

    def advance(is_later: bool, from_x: Tensor, from_h: Tensor, h: Tensor) -> Any:
        gates = to_gates[is_later](from_x[:, :split], from_h[:, :split])
        r, z = ops.split(sigmoid(gates), 2)[:: -1 if context.attrs["update_first"] else 1]
        candidate = to_candidate[is_later](from_x[:, split:], wide(r) * wide(from_h[:, split:]), r)
        n = tanh(candidate)
        return (to_output[is_later](n, times(z, h), -times(z, n)),), {"gates": gates, "candidate": candidate}

    return parts.over_time(advance, 1)


LOWERINGS: dict[str, Lowering] = {"lstm": _lower_lstm, "gru": _lower_gru}
KERNELS: dict[str, Kernel] = {"lstm": _lstm_kernel, "gru": _gru_kernel}
