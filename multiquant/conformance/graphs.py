"""Seeded random models: one for each operation that has an integer form, and whole nets."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .. import nn, ops
from ..backend_api import Array, Function
from ..config.config import Config
from ..nn.state import load_state_dict, state_dict
from ..ops.elementwise import erf
from ..ops.picking import take_along
from ..ptq.calibrate import calibrate_unchecked
from ..workflow.quantize import quantize

Generator = np.random.Generator
# A model, and the shape of one sample of each of its inputs.
Recipe = tuple[Any, list[tuple[int, ...]]]
_ROWS = 11


class Lambda(nn.Module):
    """Calls `function(*inputs, *layers)`."""

    def __init__(self, function: Function, *layers: Any) -> None:
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(layers)

    def forward(self, *inputs: Any) -> Any:
        return self.function(*inputs, *self.parts)


class Positional(nn.Module):
    """Adds a table's first rows to what it has normalized, with the batch and the length on one axis."""

    def __init__(self, features: int) -> None:
        super().__init__()
        self.table, self.norm = nn.Parameter(np.sin(np.arange(12 * features)).reshape(12, -1)), nn.LayerNorm(features)

    def forward(self, x: Any) -> Any:
        return ops.reshape(self.norm(ops.reshape(x, (-1, x.shape[2]))), x.shape) + self.table[: x.shape[1]]


def _whole(g: Generator, low: int, high: int) -> int:
    return int(g.integers(low, high + 1))


def _pair(g: Generator, low: int, high: int) -> tuple[int, int]:
    return _whole(g, low, high), _whole(g, low, high)


def _image(g: Generator, channels: int = 0) -> tuple[int, ...]:
    return (*_pair(g, 7, 10), channels or _whole(g, 2, 6))


def _padding(g: Generator, axes: int, most: int = 2) -> Any:
    return ("valid", "same", [_pair(g, 0, most) for _ in range(axes)])[_whole(g, 0, 2)]


def _conv(g: Generator, axes: int, groups: int, width: int, dilation: int = 1) -> Recipe:
    size, stride = _pair(g, 1, 3)[:axes], _pair(g, 1, 3)[:axes]
    layer = (nn.Conv1d, nn.Conv2d)[axes - 1](
        groups * width,
        groups * _whole(g, 1, 3),
        size,
        stride=stride,
        padding=_padding(g, axes),
        dilation=dilation,
        groups=groups,
    )
    return layer, [_image(g, groups * width)[2 - axes :]]


def _pool(g: Generator, kind: Any) -> Recipe:
    return kind(_pair(g, 2, 3), stride=_pair(g, 1, 3), padding=_padding(g, 2, 1)), [_image(g)]


def _resize(g: Generator) -> Recipe:
    options: dict[str, Any] = {"size": _pair(g, 1, 20)} if g.random() < 0.5 else {"factor": _pair(g, 1, 4)}
    options |= ({}, {"align_corners": True}, {"half_pixel": False})[_whole(g, 0, 2)]
    return Lambda(functools.partial(ops.resize, **options)), [_image(g)]


def _on_image(function: Function) -> Callable[[Generator], Recipe]:
    return lambda g: (Lambda(function), [_image(g)])


def _on_two(function: Function) -> Callable[[Generator], Recipe]:
    def recipe(g: Generator) -> Recipe:
        shape = _image(g)
        return Lambda(function), [shape, shape if g.random() < 0.6 else (1, 1, shape[-1])]

    return recipe


def _with_constant(function: Function) -> Callable[[Generator], Recipe]:
    def recipe(g: Generator) -> Recipe:
        shape = _image(g)
        constant = g.uniform(0.3, 2, shape[_whole(g, 0, 3) :]).astype(np.float32) * g.choice([-1, 1]).item()
        return Lambda(lambda x: function(x, constant)), [shape]

    return recipe


def _lstm(x: Any, *rest: Any) -> Any:
    outputs, (_, c) = rest[-1](x, rest[:-1] or None)
    return outputs, c


def _conv_transpose(g: Generator, axes: int, groups: int, dilation: int = 1) -> Recipe:
    layer = (nn.ConvTranspose1d, nn.ConvTranspose2d)[axes - 1](
        2 * groups,
        groups * _whole(g, 1, 3),
        _pair(g, 1, 4)[:axes],
        stride=_pair(g, 1, 3)[:axes] if g.random() < 0.4 else 2,
        padding=_padding(g, axes),
        output_padding=_pair(g, 0, 1)[:axes],
        dilation=dilation,
        groups=groups,
    )
    return nn.Sequential(layer, nn.ReLU()), [_image(g, 2 * groups)[2 - axes :]]


def _blocks(g: Generator, function: Function) -> Recipe:
    block, order = ((2, 2), (2, 3), (3,))[_whole(g, 0, 2)], ("CRD", "DCR")[_whole(g, 0, 1)]
    return Lambda(functools.partial(function, block=block, order=order)), [(4, 6, 12)[2 - len(block) :]]


def _nearest(g: Generator) -> Recipe:
    options = ({"mode": "nearest"}, {"mode": "nearest-exact"}, {"mode": "nearest", "align_corners": True})
    return _on_image(functools.partial(ops.resize, size=_pair(g, 2, 20), **options[_whole(g, 0, 2)]))(g)


def _masks(a: Any, b: Any) -> Any:
    mask = ((a < 0.3) & (a >= b)) | ~(b != 0.0)
    return ops.where(mask, a, -2.0), ops.where(a > 0.5, b, a)


def _at_the_largest(x: Any, axis: int) -> Any:
    """Picks by computed indices: from a second tensor, and from a constant."""
    places = ops.argmax(x, axis, keepdims=True)
    table = np.linspace(-1, 2, 12, dtype=np.float32)
    return take_along(ops.flip(x, 1), places, axis=axis), ops.take(table, 11 - places)


def _along_an_axis(function: Function) -> Callable[[Generator], Recipe]:
    return lambda g: _on_image(functools.partial(function, axis=_whole(g, 1, 3)))(g)


def _group_norm(g: Generator) -> Recipe:
    return nn.GroupNorm(int(g.choice([1, 2, 6])), 6), [_image(g, 6)[_whole(g, 0, 1) :]]


def _gru(g: Generator) -> Recipe:
    return Lambda(lambda x, *rest: rest[-1](x, *rest[:-1])[0], nn.GRU(3, 4)), [(_whole(g, 1, 5), 3), (4,)][
        : _whole(g, 1, 2)
    ]


def _attention(g: Generator) -> Recipe:
    """As the op, or written out with a bias, and with one of the ways to hide a key."""
    kind, causal, bias = _whole(g, 0, 3), bool(_whole(g, 0, 1)), np.float32(g.normal(size=(2, 4, 5)))

    def attend(q: Any, k: Any, v: Any, flags: Any) -> Any:
        if kind < 2:
            return ops.attention(q, k, v, mask=flags > 0.0 if kind else None, causal=causal)
        scores = q @ ops.transpose(k, (0, 1, 3, 2)) * 0.3 + bias
        hidden = ops.where(flags > 0.0, scores, -1e9) if kind == 2 else scores + ops.where(flags > 0.0, 0.0, -1e4)
        return ops.softmax(hidden) @ v

    return Lambda(attend), [(2, 4, 3), (2, 5, 3), (2, 5, 6), (1, 4, 5)]


def _masked_softmax(g: Generator) -> Recipe:
    axis, low = _whole(g, 1, 3), (-np.inf, -1e9)[_whole(g, 0, 1)]
    return Lambda(lambda x: ops.softmax(x + ops.where(x < 1.0, 0.0, low), axis)), [_image(g)]


def _beside_a_norm(x: Any, dense: Any, norm: Any) -> Any:
    y = x * 1.3
    return dense(y), norm(y)


def _counts(x: Any, table: Any) -> Any:
    """Numbers the positive values from 1 up, as some models number the tokens that are no padding."""
    flags = ops.argmax(ops.stack([-x, x], -1))
    return table(ops.cumsum(flags, 1) * flags)


OPERATIONS: dict[str, Callable[[Generator], Recipe]] = {
    "dense": lambda g: (nn.Linear(17, _whole(g, 1, 9)), [(*_pair(g, 1, 4)[: _whole(g, 0, 2)], 17)]),
    "dense with ReLU6": lambda g: (nn.Sequential(nn.Linear(9, 8), nn.BatchNorm(8), nn.ReLU6()), [(9,)]),
    "conv1d": lambda g: _conv(g, 1, _whole(g, 1, 2), 3, _whole(g, 1, 2)),
    "conv2d": lambda g: _conv(g, 2, 1, 3),
    "grouped conv2d": lambda g: _conv(g, 2, 2, 3),
    "depthwise conv2d": lambda g: _conv(g, 2, 4, 1, _whole(g, 1, 2)),
    "dilated conv2d": lambda g: _conv(g, 2, 1, 2, _whole(g, 2, 3)),
    "add": _on_two(lambda a, b: a + b),
    "subtract": _on_two(lambda a, b: ops.relu(a - b)),
    "multiply": _on_two(lambda a, b: a * b),
    "maximum": _on_two(ops.maximum),
    "minimum": _on_two(ops.minimum),
    "add a constant": _with_constant(lambda x, constant: constant - x),
    "multiply by a constant": _with_constant(lambda x, constant: x * constant),
    "divide by a constant": _with_constant(lambda x, constant: x / constant),
    "negative": _on_image(lambda x: -x),
    "batch_norm": lambda g: (nn.BatchNorm(5), [_image(g, 5)[_whole(g, 0, 2) :]]),
    "concat": lambda g: (Lambda(lambda a, b: (ops.concat([a, b, a], axis=1), a, b)), [_image(g)] * 2),
    "split": lambda g: (Lambda(lambda x: ops.split(x, 2)), [_image(g, 6)]),
    "slice": _on_image(lambda x: x[:, 1:-1:2, None, -3, 1:]),
    "transpose": _on_image(lambda x: ops.transpose(x, (0, 2, 3, 1))),
    "reshape": _on_image(lambda x: (ops.reshape(x, (x.shape[0], -1, x.shape[-1])), ops.flatten(x))),
    "pad": _on_image(lambda x: ops.pad(x, [(0, 0), (1, 2), (0, 1), (2, 0)])),
    "pad with a constant": _on_image(lambda x: ops.pad(x, [(0, 0), (1, 2), (0, 1), (0, 0)], constant_values=9)),
    "roll": lambda g: _on_image(functools.partial(ops.roll, shift=_whole(g, -12, 12), axis=_whole(g, 1, 3)))(g),
    "upsample": lambda g: (Lambda(lambda x: ops.upsample(x, 3)), [_image(g)[_whole(g, 0, 1) :]]),
    "resize": _resize,
    "max_pool2d": lambda g: _pool(g, nn.MaxPool2d),
    "avg_pool2d": lambda g: _pool(g, nn.AvgPool2d),
    "mean": lambda g: (nn.GlobalAvgPool(), [_image(g)[_whole(g, 0, 1) :]]),
    "sum": _on_image(lambda x: ops.sum(x, (1, 3), keepdims=True)),
    "max and min": _on_image(lambda x: (ops.max(x, 1), ops.min(x, (2, 3), keepdims=True))),
    "zeros_like": _on_image(ops.zeros_like),
    **{name: _on_image(getattr(ops, name)) for name in ("relu", "relu6", "gelu", "silu", "hardswish", "sigmoid")},
    **{name: _on_image(getattr(ops, name)) for name in ("tanh", "exp", "abs", "sign", "round", "floor")},
    "straight_through": _on_image(lambda x: ops.straight_through(ops.floor(x), ops.tanh(x))),
    "leaky_relu": lambda g: (Lambda(functools.partial(ops.leaky_relu, slope=g.uniform(-0.5, 1.5))), [_image(g)]),
    "sqrt": _on_image(lambda x: ops.sqrt(ops.relu(x))),
    "log": _on_image(lambda x: ops.log(ops.relu(x))),
    "power": _on_image(lambda x: x**2),
    "clip": _on_image(lambda x: (ops.clip(x, -0.4, 0.7), ops.maximum(x, 0.2))),
    "softmax": lambda g: (Lambda(functools.partial(ops.softmax, axis=_whole(g, 1, 3))), [_image(g)]),
    "embedding": lambda g: (nn.Embedding(_ROWS, _whole(g, 2, 9)), [(5,)]),
    "lstm": lambda g: (Lambda(_lstm, nn.LSTM(3, 4)), [(_whole(g, 1, 5), 3), (4,), (4,)][: 1 + 2 * _whole(g, 0, 1)]),
    "gru": _gru,
    "conv_transpose1d": lambda g: _conv_transpose(g, 1, _whole(g, 1, 2), _whole(g, 1, 2)),
    "conv_transpose2d": lambda g: _conv_transpose(g, 2, 1),
    "grouped conv_transpose2d": lambda g: _conv_transpose(g, 2, 2, _whole(g, 1, 2)),
    "depth_to_space": lambda g: _blocks(g, ops.depth_to_space),
    "space_to_depth": lambda g: _blocks(g, ops.space_to_depth),
    "channel_shuffle": lambda g: (Lambda(lambda x: ops.channel_shuffle(x, 2)), [_image(g, 6)]),
    "resize_nearest": _nearest,
    "flip": _along_an_axis(ops.flip),
    "take": _along_an_axis(functools.partial(ops.take, indices=np.array([[1, 0, 1], [0, 0, 1]]))),
    "take by computed indices": _on_image(functools.partial(_at_the_largest, axis=3)),
    "argmax": _along_an_axis(ops.argmax),
    "cumsum": _along_an_axis(ops.cumsum),
    "log_softmax": _along_an_axis(ops.log_softmax),
    "normalize": _along_an_axis(ops.normalize),
    "group_norm": _group_norm,
    "prelu": lambda g: (nn.PReLU(int(g.choice([1, 5]))), [_image(g, 5)[_whole(g, 0, 2) :]]),
    "comparisons and where": lambda g: (Lambda(_masks), [(2, 3, 4), (1, 1, 4)]),
    "divide": _on_two(lambda a, b: a / ops.sqrt(ops.abs(b) + 0.5)),
    "maximum with a constant": _with_constant(ops.maximum),
    "sin and cos": _on_image(lambda x: (ops.sin(x), ops.cos(x), erf(x))),
    "layer_norm": lambda g: (nn.LayerNorm(6, eps=float(g.choice([1e-12, 0.1]))), [_image(g, 6)[_whole(g, 0, 2) :]]),
    "rms_norm": lambda g: (nn.RMSNorm(4, eps=g.uniform(1e-6, 0.1)), [(3, 4)]),
    "narrow": lambda g: (Lambda(_beside_a_norm, nn.Linear(6, 6), nn.LayerNorm(6)), [(3, 6)]),
    "matmul": lambda g: (Lambda(ops.matmul), [(2, 3, 4), (_whole(g, 1, 2), 4, 5)]),
    "attention": _attention,
    "masked_softmax": _masked_softmax,
    "positions": lambda g: (Positional(4), [(_whole(g, 2, 12), 4)]),
    "cumsum of whole numbers": lambda g: (Lambda(_counts, nn.Embedding(_ROWS, 3)), [(7,)]),
    "chain": _on_image(lambda x: x * ops.tanh(ops.log(ops.exp(x) + 1.0))),
}


def _residual(g: Generator, width: int) -> Any:
    layers = nn.Conv2d(width, width, 3, padding="same", bias=False), nn.BatchNorm(width)
    return Lambda(lambda x, conv, norm: ops.relu(norm(conv(x)) + x), *layers)


def _depthwise(g: Generator, width: int) -> Any:
    conv = nn.Conv2d(width, width, _pair(g, 2, 3), stride=_pair(g, 1, 2), padding="same", groups=width)
    return nn.Sequential(conv, nn.BatchNorm(width), nn.ReLU6(), nn.Conv2d(width, width, 1))


def _branches(g: Generator, width: int) -> Any:
    layers = nn.Conv2d(width, 3, 1), nn.AvgPool2d(3, stride=1, padding="same"), nn.Conv2d(2 * width + 3, width, 1)
    return Lambda(lambda x, conv, pool, mix: mix(ops.concat([ops.relu(conv(x)), pool(x), x])), *layers)


def _strided(g: Generator, width: int) -> Any:
    conv = nn.Conv2d(width, width, _pair(g, 1, 3), stride=_pair(g, 1, 3), padding=[_pair(g, 1, 2), _pair(g, 1, 2)])
    return nn.Sequential(conv, Lambda(ops.hardswish), nn.BatchNorm(width), nn.MaxPool2d(2, stride=1, padding="same"))


def _gated(g: Generator, width: int) -> Any:
    return Lambda(lambda x, fc: x * ops.sigmoid(fc(ops.mean(x, (1, 2), keepdims=True))), nn.Linear(width, width))


def net(g: Generator, recurrent: bool = True) -> Recipe:
    """Residual, depthwise, branching, oddly strided and gated blocks in a random order, an LSTM and a softmax."""
    width, makers = _whole(g, 3, 6), (_residual, _depthwise, _branches, _strided, _gated)
    blocks = [makers[index](g, width) for index in g.permutation(len(makers))]
    rows = Lambda(lambda x, lstm: lstm(ops.mean(x, 2))[1][0], nn.LSTM(width, width))
    head = [rows if recurrent else nn.GlobalAvgPool(), nn.Linear(width, 4), Lambda(lambda x: (x, ops.softmax(x)))]
    return nn.Sequential(nn.Conv2d(2, width, 3, padding="same"), *blocks, *head), [_image(g, 2)]


def mixture(g: Generator) -> Recipe:
    """A small net with each kind of step whose arithmetic depends on the target."""

    def forward(x: Any, norm: Any, conv: Any, pool: Any) -> Any:
        y = ops.silu(norm(x)) - ops.leaky_relu(ops.tanh(x * 0.7) + 0.3, 0.2)
        pooled = pool(conv(ops.pad(y, [(0, 0), (1, 0), (0, 1), (0, 0)])))
        gated = x * ops.mean(y, (1, 2), keepdims=True)
        return ops.sum(pooled, 1), ops.resize(y, (5, 11)), ops.softmax(y + gated)

    return Lambda(forward, nn.BatchNorm(3), nn.Conv2d(3, 4, 2), nn.AvgPool2d(2)), [_image(g, 3)]


def quantized(
    recipe: Callable[[Generator], Recipe], seed: int, config: Any = None, samples: int = 8
) -> tuple[Any, Any]:
    """Returns a calibrated model in eval mode with random weights, and inputs that slightly exceed its ranges."""
    g = np.random.default_rng(seed)
    model, shapes = recipe(g)
    load_state_dict(model, {name: _state(g, name, x.shape) for name, x in state_dict(model).items()})
    inputs = _inputs(g, model, shapes, samples)
    narrower = tuple(x * np.float32(0.9) if x.dtype.kind == "f" else x for x in inputs)
    return calibrate_unchecked(quantize(model, config or Config(), example=inputs), narrower).eval(), inputs


def _state(g: Generator, name: str, shape: Sequence[int]) -> Array:
    if name.endswith("running_var"):
        return g.uniform(0.3, 2, shape)
    return g.normal(0, 1.5 / np.sqrt(np.prod(shape[:-1])) if len(shape) > 1 else 0.7, shape)


def _inputs(g: Generator, model: Any, shapes: Sequence[tuple[int, ...]], samples: int) -> tuple[Array, ...]:
    if isinstance(model, nn.Embedding):
        return (g.integers(_ROWS, size=(samples, *shapes[0])),)
    spreads = g.uniform(0.3, 3, len(shapes))
    pairs = zip(spreads, shapes, strict=True)
    return tuple(g.normal(g.normal(0, 0.5) * s, s, (samples, *shape)).astype(np.float32) for s, shape in pairs)
