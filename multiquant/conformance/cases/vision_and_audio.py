"""Conformance cases for the ops that change an image's size, pick by index, or normalize, and for their layers."""

import itertools
import math
from typing import Any

import numpy as np

from ... import nn, ops
from ...backend_api import Array
from ...ops.elementwise import erf
from ...ops.picking import take_along
from .. import formulas
from ..harness import Run, case, random
from .layers import check_layers
from .operations import smooth

_PLACES = np.array([[2, 0], [2, 1]])


def _in_blocks(x: Array, order: str) -> Array:
    """Blocks of 2 by 3."""
    y = np.empty((len(x), 2 * x.shape[1], 3 * x.shape[2], 2))
    for i, j, k in itertools.product(range(2), range(3), range(2)):
        y[:, i::2, j::3, k] = x[..., 6 * k + 3 * i + j if order == "CRD" else 6 * i + 2 * j + k]
    return y


def _cubic(x: Array, axis: int, length: int) -> Array:
    """Keys's kernel with a = -0.75, at half-pixel positions, with the border repeated."""
    size = x.shape[axis]
    weights = np.zeros((length, size))
    for i, j in itertools.product(range(length), range(-2, size + 2)):
        t = abs((i + 0.5) * size / length - 0.5 - j)
        far = -0.75 * (t - 1) * (t - 2) ** 2 * (t < 2)
        weights[i, min(max(j, 0), size - 1)] += 1.25 * t**3 - 2.25 * t**2 + 1 if t <= 1 else far
    return np.moveaxis(np.tensordot(weights, x, (1, axis)), 0, axis)


@case()
def rearranging_and_picking(run: Run) -> None:
    def function(x: Any) -> Any:
        return [
            ops.depth_to_space(x, (2, 3)),
            ops.depth_to_space(x, (2, 3), order="DCR"),
            ops.space_to_depth(x, (1, 3)),
            ops.channel_shuffle(x, 3),
            ops.flip(x, 2),
            ops.take(x, _PLACES, 2),
            take_along(x * x, ops.argmax(x, 2, keepdims=True), axis=2),
            ops.cumsum(x, 2),
            ops.resize(x, (3, 5), mode="nearest"),
            ops.resize(x, (3, 2), mode="bicubic"),
        ]

    def formula(x: Array) -> Any:
        return [
            _in_blocks(x, "CRD"),
            _in_blocks(x, "DCR"),
            x.transpose(0, 1, 3, 2).reshape(2, 2, 1, 36),
            x[..., [0, 4, 8, 1, 5, 9, 2, 6, 10, 3, 7, 11]],
            x[:, :, ::-1],
            x[:, :, _PLACES],
            x.max(2, keepdims=True) ** 2,
            x.cumsum(2),
            x[:, [0, 0, 1]][:, :, [0, 0, 1, 1, 2]],
            _cubic(_cubic(x, 1, 3), 2, 2),
        ]

    smooth(run, function, formula, [random(2, 2, 3, 12)])


@case()
def waves_lengths_and_binary_loss(run: Run) -> None:
    labels = np.array([[0, 1, 0.25], [1, 0, 1]], np.float32)

    def function(x: Any) -> Any:
        losses = (
            ops.binary_cross_entropy(x, labels),
            ops.binary_cross_entropy(ops.sigmoid(x), labels, from_logits=False),
        )
        return [ops.sin(x), ops.cos(x), erf(x), ops.normalize(x), ops.normalize(x, 0, eps=9.0), losses[0], losses[1]]

    def formula(x: Array) -> Any:
        loss = (np.logaddexp(0, x) - x * labels).mean()
        unit = x / np.linalg.norm(x, axis=-1, keepdims=True)
        return [np.sin(x), np.cos(x), np.vectorize(math.erf)(x), unit, x / 9, loss, loss]

    smooth(run, function, formula, [random(2, 3)])


def _scattered(x: Array, weight: Array, stride: tuple[int, int], dilation: int = 1) -> Array:
    """A transposed convolution, uncropped: each pixel adds the kernel to the result."""
    reach = [(size - 1) * dilation + 1 for size in weight.shape[:2]]
    y = np.zeros((len(x), *((np.array(x.shape[1:3]) - 1) * stride + reach), weight.shape[-1]))
    for i, j in itertools.product(*map(range, x.shape[1:3])):
        top, left = i * stride[0], j * stride[1]
        y[:, top : top + reach[0] : dilation, left : left + reach[1] : dilation] += np.tensordot(
            x[:, i, j], weight, (1, 2)
        )
    return y


class _Outputs(nn.Module):
    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, x: Any) -> Any:
        return self.layer(x)[0]


def _gru(x: Array, weight: Array, recurrent: Array, bias: Array, recurrent_bias: Array) -> Array:
    states = [np.zeros((len(x), len(recurrent)))]
    for time in range(x.shape[1]):
        a, b = np.split(x[:, time] @ weight + bias, 3, -1), np.split(states[-1] @ recurrent + recurrent_bias, 3, -1)
        reset, update = (1 / (1 + np.exp(-a[part] - b[part])) for part in (0, 1))
        states.append((1 - update) * np.tanh(a[2] + reset * b[2]) + update * states[-1])
    return np.stack(states[1:], 1)


@case()
def decoder_layers(run: Run) -> None:
    x = random(2, 3, 2, 4)

    def in_two_groups(x: Array, w: Array) -> Array:
        return np.concatenate([_scattered(x[..., 2 * g : 2 * g + 2], w[..., g : g + 1], (3, 1)) for g in (0, 1)], -1)

    check_layers(
        run,
        [
            (
                nn.ConvTranspose2d(4, 2, 3, stride=2, padding=1, output_padding=1),
                x,
                lambda x, w, b: _scattered(x, w, (2, 2))[:, 1:, 1:] + b,
            ),
            (nn.ConvTranspose2d(4, 2, 2, stride=(3, 1), groups=2, bias=False), x, in_two_groups),
            (
                nn.ConvTranspose1d(4, 2, 3, stride=2, dilation=2),
                x[:, :, 0],
                lambda x, w, b: _scattered(x[:, None], w[None], (1, 2), 2)[:, 0] + b,
            ),
            (nn.PReLU(4), x, lambda x, w: np.where(x > 0, x, x * w)),
            (
                nn.GroupNorm(2, 4),
                x,
                lambda x, w, b: formulas.normalised(x.reshape(2, 6, 2, 2), (1, 3)).reshape(x.shape) * w + b,
            ),
            (_Outputs(nn.GRU(4, 2)), x[:, 0], _gru),
        ],
    )
