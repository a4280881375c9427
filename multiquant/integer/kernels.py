"""How each step of a program runs. A kernel is made once, and then takes and gives codes less their zero points."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from .. import ops
from .._base.errors import InvalidValue
from ..backend_api.contract import Array, Function, Tensor
from ..backend_api.dispatch import backend_of
from ..ir.operations import OPERATIONS
from ..ops import layers, recurrent
from .arithmetic import FLOAT32_WHOLE, Device, Product, Requantizer, clipped, wide
from .multipliers import sum_bound
from .program import Step, Value
from .tables import SOFTMAX_ONE

_COMMON_ATTRS = ("input_zero_points", "zero_point", "min", "max", "binary", "accumulator_bits")
# Gets what a step computes on the way, by name, while recording. Only NumPy runs record.
Notes = dict[str, Any] | None


class Context:
    """A step with all that its kernel is made from."""

    def __init__(self, device: Device, step: Step, values: Mapping[str, Value]) -> None:
        self.device, self.step, self.arrays = device, step, step.arrays
        self.inputs, self.result = [values[name] for name in step.inputs], values[step.outputs[0]]
        self.attrs = {key: value for key, value in step.attrs.items() if key not in _COMMON_ATTRS}
        self.layer = f"Layer {step.name!r}"

    def requantizer(self, bounds: list[Any], **options: Any) -> Requantizer:
        multiplier = self.arrays["multiplier"]
        multipliers = list(multiplier) if self.step.op == "affine" else [multiplier]
        limits = (*_span(self.result), self.result.binary)
        return Requantizer(self.device, multipliers, self.arrays["shift"], bounds, limits, **options)

    def weights(self, name: str = "weight") -> Array:
        return self.arrays[name].astype(np.int32) - self.arrays[f"{name}_zero_point"]

    def lookup(self, name: str, first: int, zero_point: int) -> Function:
        """A table whose first entry is for the centred code `first`."""
        table = self.device.constant(self.arrays[name].astype(np.int32) - zero_point)
        return lambda x: backend_of(x).take(table, backend_of(x).cast(x - float(first), "int64"))

    def check_count(self, count: int, bound: int) -> None:
        if count * max(bound * int(self.arrays["multiplier"]), 1 << int(self.arrays["shift"])) >= 2**62 or not count:
            raise InvalidValue(f"{self.step.name!r} cannot add up {count} values in 64 bits. Use another input size.")


def _span(value: Value) -> tuple[int, int]:
    return value.qmin - value.zero_point, value.qmax - value.zero_point


def _layer(context: Context) -> Function:
    weights, bias, span = context.weights(), context.arrays["bias"], _span(context.inputs[0])
    function = functools.partial(OPERATIONS[context.step.op].run, **context.attrs, layer=context.layer)
    product = Product(context.device, function, weights, *span, context.attrs.get("groups", 1))
    requantize = context.requantizer([sum_bound(weights, *span) + np.abs(np.int64(bias))], bias=bias)
    rank, features = None if weights.ndim == 2 else weights.ndim, weights.shape[-2] * context.attrs.get("groups", 1)

    def run(notes: Notes, x: Tensor) -> Tensor:
        layers.check_input(tuple(x.shape), rank, features, context.layer)
        sums = product(x)
        if notes is not None:
            notes["accumulator"] = sums.astype(bias.dtype) + bias
        return requantize(sums)

    return run


def _embedding(context: Context) -> Function:
    weights = context.weights()
    table, requantize = context.device.constant(weights), context.requantizer([np.abs(weights).max(0)])

    def run(notes: Notes, indices: Tensor) -> Tensor:
        rows = layers.embedding(indices, table, layer=context.layer)
        if notes is not None:
            notes["accumulator"] = rows.astype(np.int32)
        return requantize(rows)

    return run


def _affine(context: Context) -> Function:
    offset, multipliers = context.arrays["offset"], context.arrays["multiplier"]
    requantize = context.requantizer([x._max_offset for x in context.inputs], offset=offset)

    def run(notes: Notes, *terms: Tensor) -> Tensor:
        for term in terms:
            for other in (offset, terms[0]):
                ops.arguments.check_broadcast(tuple(term.shape), tuple(other.shape), repr(context.step.name))
        if notes is not None:
            notes["accumulator"] = sum(x.astype(np.int64) * m for x, m in zip(terms, multipliers, strict=True)) + offset
        return requantize(*terms)

    return run


def _exact_product(a: Tensor, b: Tensor, bound: int) -> Tensor:
    return a * b if bound <= FLOAT32_WHOLE else wide(a) * wide(b)


def _multiply(context: Context) -> Function:
    bound = math.prod(x._max_offset for x in context.inputs)
    requantize = context.requantizer([bound])

    def run(notes: Notes, a: Tensor, b: Tensor) -> Tensor:
        ops.arguments.check_broadcast(tuple(a.shape), tuple(b.shape), repr(context.step.name))
        product = _exact_product(a, b, bound)
        if notes is not None:
            notes["accumulator"] = product.astype(np.int64)
        return requantize(product)

    return run


def _table(context: Context) -> Function:
    lookup = context.lookup("table", _span(context.inputs[0])[0], context.result.zero_point)
    return lambda notes, x: lookup(x)


def _reduction(context: Context) -> Function:
    requantize, reach = context.requantizer([0], divides=True), context.inputs[0]._max_offset

    def run(notes: Notes, x: Tensor) -> Tensor:
        count = math.prod(x.shape[axis] for axis in context.attrs["axis"])
        context.check_count(count, reach)
        sums = ops.sum(x if count * reach <= FLOAT32_WHOLE else wide(x), **context.attrs)
        if notes is not None:
            notes["accumulator"] = np.asarray(sums, np.int64)
        return requantize(sums, divisor=context.device.constant(count if context.step.op == "mean" else 1, "int64"))

    return run


def _avg_pool(context: Context) -> Function:
    size, stride, padding = (context.attrs[key] for key in ("size", "stride", "padding"))
    requantize = context.requantizer([0], divides=True)

    def window_sums(x: Tensor, ones: Tensor) -> Tensor:
        return layers.conv(
            x, ones, stride=stride, padding=padding, dilation=(1, 1), groups=ones.shape[-1], layer=context.layer
        )

    @functools.cache
    def product(channels: int) -> Product:
        ones = np.ones((*size, 1, channels), np.int32)
        return Product(context.device, window_sums, ones, *_span(context.inputs[0]), groups=0)

    def run(notes: Notes, x: Tensor) -> Tensor:
        sums, counts = product(x.shape[-1])(x), math.prod(size)
        if padding == "same":
            counts = window_sums(np.ones((1, *x.shape[1:3], 1), np.float32), np.ones((*size, 1, 1), np.float32))
        if notes is not None:
            notes["accumulator"] = sums.astype(np.int64)
        return requantize(sums, divisor=context.device.constant(counts, "int64"))

    return run


def _softmax(context: Context) -> Function:
    lookup, axis = context.lookup("table", 0, 0), context.attrs["axis"]
    requantize = context.requantizer([SOFTMAX_ONE], divides=True)

    def run(notes: Notes, x: Tensor) -> Tensor:
        if x.shape[axis] * SOFTMAX_ONE << int(context.arrays["shift"]) >= 2**62:
            context.check_count(x.shape[axis], 2**62)
        powers = lookup(ops.max(x, axis, keepdims=True) - x)
        if notes is not None:
            notes["accumulator"] = powers.astype(np.int32)
        return requantize(powers, divisor=ops.sum(wide(powers), axis, keepdims=True))

    return run


def _lstm(context: Context) -> Function:
    device, arrays, attrs = context.device, context.arrays, context.attrs
    spans = {
        place: (attrs[place][1] - attrs[place][0], attrs[place][2] - attrs[place][0]) for place in recurrent.LSTM_PLACES
    }
    x_span, *given = map(_span, context.inputs)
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
    size, times = len(recurrent_weights), functools.partial(_exact_product, bound=reach**2)

    def run(notes: Notes, x: Tensor, h: Tensor = None, c: Tensor = None) -> tuple[Tensor, Tensor]:
        recurrent.check_sequence(tuple(x.shape), context.layer)
        layers.check_input(tuple(x.shape), None, len(weights), context.layer)
        if h is None:
            h = c = device.constant(np.zeros((x.shape[0], size)))
        recurrent.check_state(tuple(h.shape), tuple(c.shape), (x.shape[0], size), context.layer)
        inputs, outputs, history = from_x(x), [], []
        for time in range(x.shape[1]):
            fed_back = from_h(h)
            gates = to_gates[time > 0](inputs[:, time], fed_back)
            i, f, _, o = ops.split(sigmoid(gates), 4)
            c = to_cell[time > 0](times(i, tanh(gates[:, 2 * size : 3 * size])), times(f, c))
            h = to_output(times(o, cell_tanh(c)))
            outputs.append(h)
            if notes is not None:
                history.append((fed_back, gates + attrs["gates"][0], c + attrs["cell"][0]))
        if notes is not None:
            notes["accumulator"] = inputs.astype(np.int64) + arrays["bias"]
            for name, parts in zip(("recurrent_accumulator", "gates", "cell"), zip(*history, strict=True), strict=True):
                notes[name] = np.stack(parts, 1).astype(np.int64)
        return ops.stack(outputs, 1), c

    return run


def _clamp(context: Context) -> Function:
    low, high = _span(context.result)
    return lambda notes, x: ops.clip(x, low, high) if context.result.scale is None else clipped(x, low, high)


def _pad(context: Context) -> Function:
    fill = context.attrs["code"] - context.result.zero_point
    return lambda notes, x: ops.pad(x, context.attrs["pad_width"], constant_values=fill)


def _unchanged(context: Context) -> Function:
    """The float operation, which only picks codes."""
    return lambda notes, *inputs: OPERATIONS[context.step.op].run(*inputs, **context.attrs)


_PICKS = ("reshape", "flatten", "transpose", "slice", "upsample", "max_pool2d", "min", "max")
KERNELS: dict[str, Callable[[Context], Function]] = {
    **dict.fromkeys(("linear", "conv1d", "conv2d"), _layer),
    "embedding": _embedding,
    "lstm": _lstm,
    "affine": _affine,
    "multiply": _multiply,
    "table": _table,
    "softmax": _softmax,
    "avg_pool2d": _avg_pool,
    **dict.fromkeys(("mean", "sum"), _reduction),
    "clamp": _clamp,
    "pad": _pad,
    **dict.fromkeys((*_PICKS, "concat", "maximum", "minimum"), _unchanged),
}
