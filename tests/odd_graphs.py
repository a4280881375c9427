"""Seeded random graphs with odd scales, one-sided ranges, huge biases and dead channels. It needs the NumPy backend.

python tests/odd_graphs.py FOLDER SEED ... writes each graph's checkpoint, its inputs and its integer program's outputs.
"""

import dataclasses
import functools
import sys
import warnings

import numpy as np

import multiquant as mq
from multiquant import nn, ops
from multiquant.conformance.graphs import Lambda

# Even seeds keep to what TFLite can express. Odd ones take anything that has an integer form.
WEIGHTS = ["int8/channel"] * 3 + ["int8", "int4/channel", "int4", "int2/channel", "int8/channel/pow2", "int6/mse"]
WEIGHTS += ["ternary/channel", "binary/channel", "uint4/channel"]
ACTIVATIONS = ["uint8"] * 4 + ["int8", "int8/full", "uint8/pow2", "uint7/narrow", "uint4", "int5", "uint8/percentile"]
WIDE_WEIGHTS = ["uint8/channel", "uint8", "int8/full", "int12/channel", "int16", "dorefa3"]
WIDE_ACTIVATIONS = ["uint12", "int16", "uint16", "int11/pow2", "uint2", "uint8/mse"]
SAMPLES = 12


def pick(g, choices):
    return choices[g.integers(len(choices))]


def whole(g, low, high):
    return int(g.integers(low, high + 1))


def pair(g, low, high):
    return whole(g, low, high), whole(g, low, high)


def magnitude(g):
    return 10 ** g.uniform(-6, 4) if g.random() < 0.6 else g.uniform(0.3, 4)


def size_of(x):
    return float(np.sqrt(np.mean(np.square(x, dtype=np.float64)))) or 1.0


def offsets(g, count):
    """In units of the values' spread: ordinary, none, all to one side, or huge in some channels."""
    side, huge = pick(g, (-1, 1)), 10 ** g.uniform(2, 5) * (g.random(count) < 0.5)
    return pick(g, [g.normal(0, 0.5, count)] * 3 + [np.zeros(count), np.full(count, side * 6.0), side * huge])


def gains(g, count):
    """For each channel: alike, or decades apart. Some are 0, and rarely all."""
    spread = 10 ** g.uniform(pick(g, (0, 0, -2, -7)), 0, count)
    return spread * (g.random(count) >= pick(g, [0] * 9 + [0.3] * 6 + [1]))


def with_values(layer, values):
    state = mq.state_dict(layer)
    mq.load_state_dict(layer, state | {name: np.float32(x) for name, x in values.items() if name in state})
    return layer.eval()


def weighted(g, layer, x):
    """The layer with odd weights, and often a BatchNorm and a ReLU."""
    shape, size = layer.weight.shape, magnitude(g)
    weight = g.normal(0, size / size_of(x) / np.sqrt(np.prod(shape[:-1])), shape) * gains(g, shape[-1])
    weight = pick(g, [weight] * 4 + [np.abs(weight), -np.abs(weight)])
    layer = with_values(layer, {"weight": weight, "bias": size * offsets(g, shape[-1])})
    parts = [layer, *([batch_norm(g, layer(x))] if g.random() < 0.35 else [])]
    return nn.Sequential(*parts, *pick(g, ([], [], [nn.ReLU()], [nn.ReLU()], [nn.ReLU6()]))).eval()


def batch_norm(g, x):
    count, size, rows = x.shape[-1], magnitude(g), x.reshape(-1, x.shape[-1])
    gamma = size * gains(g, count) * g.choice([-1, 1, 1], count)
    statistics = {"running_mean": rows.mean(0), "running_var": rows.var(0)}
    return with_values(nn.BatchNorm(count), {"weight": gamma, "bias": size * offsets(g, count), **statistics})


def padding(g, axes):
    return pick(g, ("same", "same", [(1, 1)] * axes, [(1, 2)] * axes))


def dense(g, x):
    return weighted(g, nn.Linear(x.shape[-1], whole(g, 1, 8), bias=g.random() < 0.8), x)


def conv(g, x):
    axes, channels = x.ndim - 2, x.shape[-1]
    groups = pick(g, [1, 1, channels, channels if channels % 2 else 2])
    options = pick(g, ({}, {"stride": pair(g, 1, 2)[:axes]}, {"dilation": 2, "padding": "same"}))
    options = {"padding": padding(g, axes), "groups": groups, "bias": g.random() < 0.8} | options
    outputs = groups * whole(g, 1, 6 if groups == 1 else 2)
    return weighted(g, (nn.Conv1d, nn.Conv2d)[axes - 1](channels, outputs, pair(g, 1, 3)[:axes], **options), x)


def pool(g, x):
    kind = pick(g, (nn.MaxPool2d, nn.AvgPool2d))
    return kind(pair(g, 2, 3), stride=pair(g, 1, 2), padding=pick(g, ("same", [(1, 1)] * 2)))


def lstm(g, x):
    layer = nn.LSTM(x.shape[-1], whole(g, 1, 4))
    state = {name: g.normal(0, 0.7, values.shape) for name, values in mq.state_dict(layer).items()}
    state["weight_ih"] *= gains(g, state["weight_ih"].shape[-1]) / size_of(x)
    return Lambda(lambda x, layer: layer(x)[0], with_values(layer, state))


def with_constant(g, x):
    count = pick(g, (1, x.shape[-1]))
    factor = np.float32(magnitude(g) / size_of(x) * g.choice([-1, 1], count) * 10 ** g.uniform(-2, 0, count))
    offset, dying = np.float32(size_of(x) * offsets(g, count)), np.float32(factor * gains(g, count))
    return pick(g, [lambda x: x * dying, lambda x: x / (1 / factor), lambda x: x + offset, lambda x: offset - x])


def function(g, x):
    low, high = np.quantile(x, [0.2, 0.8]).tolist()
    plain = [ops.relu, ops.relu6, ops.gelu, ops.silu, ops.hardswish, ops.sigmoid, ops.tanh, ops.abs, ops.sign]
    others = [ops.leaky_relu, ops.floor, lambda x: -x, lambda x: ops.clip(x, low, high), lambda x: ops.maximum(x, low)]
    return pick(g, plain + others + [ops.exp, lambda x: x**2] * bool(np.abs(x).max() < 10))


def reduction(g, x):
    axis, keeps = pick(g, (1, x.ndim - 1, tuple(range(1, x.ndim - 1)))), bool(g.random() < 0.5)
    return functools.partial(pick(g, (ops.mean, ops.mean, ops.sum, ops.max, ops.min)), axis=axis, keepdims=keeps)


def softmax(g, x):
    return functools.partial(ops.softmax, axis=whole(g, 1, x.ndim - 1))


def move(g, x):
    widths, fill = [(0, 0)] + [pair(g, 0, 1) for _ in x.shape[1:]], pick(g, (0.0, float(x.mean())))
    order, shift = (0, *(1 + g.permutation(x.ndim - 1)).tolist()), whole(g, -3, 3)
    moves = [
        lambda x: ops.pad(x, widths, constant_values=fill),
        lambda x: ops.transpose(x, order),
        lambda x: ops.roll(x, shift, 1),
        lambda x: x[..., ::2],
        lambda x: ops.reshape(x, (x.shape[0], -1, x.shape[-1])),
        ops.flatten,
    ]
    return pick(g, moves)


def enlarge(g, x):
    return functools.partial(pick(g, (ops.upsample, ops.resize)), factor=2)


def join(g, a, b):
    joins = [lambda a, b: ops.concat([a, b])] * 3
    if a.shape == b.shape:
        joins += [lambda a, b: a + b, lambda a, b: ops.relu(a + b), lambda a, b: a - b, lambda a, b: a * b] * 2
        joins += [ops.maximum, ops.minimum]
    return pick(g, joins)


def makers_for(x, is_wide):
    makers = [dense, dense, with_constant, function, function, move, batch_norm, softmax]
    makers += [conv, conv, reduction] * (x.ndim > 2) + [conv, pool, pool] * (x.ndim == 4)
    return makers + [enlarge] * (x.ndim == 4 and x[0].size < 200) + [lstm] * (x.ndim == 3 and is_wide)


def random_input(g):
    shape = (SAMPLES, *pick(g, [pair(g, 3, 6)] * 3 + [(whole(g, 2, 6),), ()]), whole(g, 1, 6))
    x = g.normal(size=shape) * gains(g, shape[-1]).clip(1e-3)
    return np.float32(magnitude(g) * pick(g, (x, x, np.abs(x), -np.abs(x), x + 8, x - 8)))


def float_model(g, is_wide):
    """Each part reads earlier values, and is made to suit them. What no part reads is an output."""
    values = [random_input(g)]
    if g.random() < 0.25:
        values.append(np.float32(g.normal(0, magnitude(g), values[0].shape)))
    inputs, parts, reads = tuple(values), [], []
    for _ in range(whole(g, 4, 9)):
        at = len(values) - 1 if g.random() < 0.75 else whole(g, 0, len(values) - 1)
        partners = [i for i, y in enumerate(values) if i != at and y.shape[:-1] == values[at].shape[:-1]]
        alike = [i for i in partners if values[i].shape == values[at].shape]
        places = (at, pick(g, alike or partners)) if partners and g.random() < 0.35 else (at,)
        maker = join if len(places) == 2 else pick(g, makers_for(values[at], is_wide))
        part = maker(g, *(values[i] for i in places))
        parts.append(part if isinstance(part, nn.Module) else Lambda(part))
        reads.append(places)
        values.append(parts[-1](*(values[i] for i in places)))
    ends = [i for i in range(len(values)) if not any(i in places for places in reads)]

    def forward(*arguments):
        found = list(arguments[: len(inputs)])
        for part, places in zip(arguments[len(inputs) :], reads, strict=True):
            found.append(part(*(found[i] for i in places)))
        return tuple(found[i] for i in reversed(ends))

    return Lambda(forward, *parts).eval(), inputs


@dataclasses.dataclass(frozen=True)
class OddGraph:
    model: object  # calibrated, and in eval mode
    inputs: tuple  # the calibration samples, and then as many that reach beyond them
    is_wide: bool


def odd_graph(seed, target=None):
    g, is_wide = np.random.default_rng(seed), seed % 2 == 1
    with warnings.catch_warnings(action="ignore"):  # most of these models lose much accuracy, and are told so
        model, inputs = float_model(g, is_wide)
        weights, activations = WEIGHTS + WIDE_WEIGHTS * is_wide, ACTIVATIONS + WIDE_ACTIVATIONS * is_wide
        if target in ("litert", "tflite-micro"):
            weights = WEIGHTS
        layers = [f"parts.{i}" for i, part in enumerate(model.parts) if isinstance(part, nn.Sequential)]
        overrides = {
            name: {"weights": pick(g, weights), "activations": pick(g, activations)}
            for name in layers
            if g.random() < 0.3
        }
        config = mq.Config(pick(g, weights), pick(g, activations), overrides=overrides, target=target)
        q = mq.calibrate(mq.quantize(model, config, example=inputs), inputs).eval()
    beyond = [np.float32(x + g.normal(0, x.std(), x.shape)) for x in inputs]
    return OddGraph(q, tuple(map(np.concatenate, zip(inputs, beyond, strict=True))), is_wide)


if __name__ == "__main__":
    for seed in sys.argv[2:]:
        graph = odd_graph(int(seed))
        mq.save(graph.model, f"{sys.argv[1]}/{seed}.safetensors")
        np.savez(f"{sys.argv[1]}/{seed}-inputs", *graph.inputs)
        np.savez(f"{sys.argv[1]}/{seed}-outputs", *mq.convert(graph.model)(*graph.inputs))
