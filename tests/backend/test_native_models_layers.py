"""The frameworks' layers and functions, each against the framework itself on data that the trace never saw."""

import warnings

import numpy as np
import pytest
from helpers import random
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import multiquant as mq
from multiquant._base import trees

pytestmark = pytest.mark.only("torch", "tensorflow", "mindspore")
VECTOR, SEQUENCE, IMAGE = (4,), (3, 4), (4, 6, 4)


def subclass(base, method):
    def make(function, **members):
        made = type("Net", (base,), {method: function})()
        for name, member in members.items():
            setattr(made, name, member)
        return made

    return make


def torch_models():
    import torch
    from torch import nn
    from torch.nn import functional

    torch.manual_seed(0)
    net, chain = subclass(nn.Module, "forward"), nn.Sequential

    def tokens(self, x):
        patches = self.conv(x).flatten(2).transpose(1, 2)
        return torch.cat([self.first.expand(len(x), -1, -1), patches], 1)

    def functions(self, x):
        return (
            functional.normalize(x), x.max(1)[0], torch.einsum("bij,bkj->bik", x, x), x.std(1), x.repeat(1, 2, 1),
            functional.pixel_shuffle(x.view(-1, 4, 3, 1), 2), x[:, [0, 2]].masked_fill(x[:, :2] > 0, 1.0),
            functional.dropout(x, 0.1, self.training), functional.pad(x, (1, -1, 0, 2), value=3.0), (x > 0).float(),
            x[..., 0][torch.arange(len(x))[:, None, None], torch.arange(3)],
        )  # fmt: skip

    return {
        "image layers": lambda: chain(
            nn.Conv2d(4, 4, 3, padding=1, groups=2, padding_mode="reflect"), nn.GroupNorm(2, 4), nn.PReLU(4),
            nn.AvgPool2d(3, 2, 1, True, False), nn.Upsample(scale_factor=2), nn.ConvTranspose2d(4, 2, 3, 2, 1, 1),
            nn.InstanceNorm2d(2), nn.MaxPool2d(3, 2, ceil_mode=True), nn.AdaptiveAvgPool2d(4), nn.Flatten(),
        ),
        "sequence layers": lambda: chain(
            nn.Conv1d(3, 2, 2, padding="same", dilation=2), nn.BatchNorm1d(2, affine=False), nn.MaxPool1d(2),
            nn.Flatten(), nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)), nn.RMSNorm(4),
        ),
        "activations": lambda: net(
            lambda self, x: [layer(x) for layer in self.all],
            all=nn.ModuleList([
                nn.LeakyReLU(), nn.ELU(), nn.SELU(), nn.GELU(), nn.GELU("tanh"), nn.SiLU(), nn.Hardswish(), nn.Mish(),
                nn.Softplus(2), nn.Hardsigmoid(), nn.Hardtanh(), nn.ReLU6(), nn.GLU(), nn.LogSoftmax(-1),
            ]),
        ),
        "gate": lambda: net(
            lambda self, x: (h := self.conv(x)) * self.fc(h.mean((2, 3))).sigmoid()[:, :, None, None] + x[:, :1],
            conv=nn.Conv2d(4, 2, 1), fc=nn.Linear(2, 2),
        ),
        "attention": lambda: nn.TransformerEncoderLayer(4, 2, 8, batch_first=True),
        "recurrent": lambda: net(
            lambda self, x: self.gru(self.lstm(x)[0])[0],
            lstm=nn.LSTM(4, 2, 2, batch_first=True, bidirectional=True), gru=nn.GRU(4, 2, batch_first=True),
        ),
        "tokens": lambda: net(tokens, conv=nn.Conv2d(4, 3, 2, 2), first=nn.Parameter(torch.rand(1, 1, 3))),
        "functions": lambda: net(functions),
    }  # fmt: skip


def tensorflow_models():
    import keras
    import tensorflow as tf
    from keras import layers

    keras.utils.set_random_seed(0)
    net = subclass(keras.Model, "call")

    def chain(*members):
        return keras.Sequential(members)

    def gate():
        x = keras.Input((None, None, 4))
        h = layers.Conv2D(4, 1)(x)
        weights = layers.Dense(4, activation="hard_sigmoid")(layers.GlobalAveragePooling2D(keepdims=True)(h))
        return keras.Model(x, {"b": layers.Concatenate()([x, h + x]), "a": layers.Multiply()([h, weights])})

    def tokens(self, x):
        patches = layers.Reshape((-1, 3))(self.conv(x))
        return tf.concat([tf.tile(self.first(tf.zeros((1, 1), "int32")), [tf.shape(x)[0], 1, 1]), patches], 1)

    def functions(self, x):
        return (
            tf.math.l2_normalize(x, 1), tf.reduce_max(x, 1), tf.einsum("bij,bkj->bik", x, x), x[..., None, ::2],
            tf.stack(tf.split(x, [1, -1, 1], 2)[::2], 1), tf.where(x > 0, x, x * x), tf.cast(x > 0, "float32"),
            tf.pad(x, [[0, 0], [1, 2], [0, 0]], "REFLECT"), keras.ops.gelu(x), tf.gather(x, [2, 0], axis=1),
        )  # fmt: skip

    names = ("leaky_relu", "elu", "selu", "gelu", "silu", "hard_silu", "mish", "softplus", "relu6", "log_softmax")
    return {
        "image layers": lambda: chain(
            layers.Rescaling(0.5, 1), layers.ZeroPadding2D(1), layers.SeparableConv2D(4, 3, depth_multiplier=2),
            layers.GroupNormalization(2), layers.AveragePooling2D(3, 2, "same"), layers.UpSampling2D(),
            layers.Conv2DTranspose(2, 3, 2, "same"), layers.Cropping2D(1), layers.MaxPooling2D(3, 2, "same"),
            layers.DepthwiseConv2D(2, dilation_rate=2), layers.Flatten(),
        ),
        "sequence layers": lambda: chain(
            layers.Conv1D(2, 2, padding="causal"), layers.BatchNormalization(1, scale=False), layers.MaxPooling1D(2),
            layers.Flatten(), layers.Dense(4), layers.RMSNormalization(), layers.LayerNormalization(),
        ),
        "activations": lambda: net(lambda self, x: [act(x) for act in self.all], all=[*map(layers.Activation, names)]),
        "gate": gate,
        "attention": lambda: net(
            lambda self, x: self.heads(x, x, use_causal_mask=True), heads=layers.MultiHeadAttention(2, 3, dropout=0.1)
        ),
        "recurrent": lambda: chain(layers.Bidirectional(layers.LSTM(2, return_sequences=True)), layers.GRU(2)),
        "tokens": lambda: net(tokens, conv=layers.Conv2D(3, 2, 2), first=layers.Embedding(1, 3)),
        "functions": lambda: net(functions),
    }  # fmt: skip


def mindspore_models():
    import mindspore
    from mindspore import mint, nn, ops

    mindspore.set_seed(1)
    net = subclass(nn.Cell, "construct")

    def chain(*members):
        return nn.SequentialCell(list(members))

    def tokens(self, x):
        patches = self.conv(x).flatten(start_dim=2).swapaxes(1, 2)
        return ops.concat([ops.broadcast_to(self.first, (x.shape[0], 1, 3)), patches], 1)

    @mindspore.jit
    def functions(self, x):
        return (
            ops.amax(x, 1), ops.matmul(x, mint.transpose(x, 1, 2)), x[..., None, ::2], ops.stack(ops.split(x, 2, 2), 1),
            ops.where(x > 0, x, x * x), (x > 0).astype(mindspore.float32), ops.pad(x, (1, 2), value=3.0),
            ops.clamp(x, 0.0, 1.0), ops.dropout(x, 0.1, self.training), x.swapaxes(1, 2).contiguous().view(-1, 12),
        )  # fmt: skip

    return {
        "image layers": lambda: chain(
            nn.ZeroPad2d(1), nn.Conv2d(4, 4, 3, pad_mode="valid", group=2), nn.GroupNorm(2, 4), nn.PReLU(4),
            nn.AvgPool2d(3, 2, "same"), nn.Conv2dTranspose(4, 2, 3, 2), nn.MaxPool2d(3, 1, "pad", 1),
            nn.AvgPool2d(2, 1, "pad", 1), nn.MaxPool2d(3, 2, "same"), nn.Flatten(),
        ),
        "sequence layers": lambda: chain(
            nn.Conv1d(3, 2, 2, pad_mode="pad", padding=1), nn.BatchNorm1d(2), nn.MaxPool1d(2, 2),
            nn.Dense(2, 4, activation="tanh"), nn.LayerNorm((4,)),
        ),
        "activations": lambda: net(
            lambda self, x: [layer(x) for layer in self.all],
            all=nn.CellList([
                nn.LeakyReLU(), nn.ELU(), nn.GELU(), nn.GELU(False), nn.SiLU(), nn.HSwish(), nn.Mish(), nn.HSigmoid(),
                nn.ReLU6(), nn.Softmax(), nn.LogSoftmax(),
            ]),
        ),
        "gate": lambda: net(
            lambda self, x: (h := self.conv(x)) * self.fc(h.mean((2, 3))).sigmoid()[:, :, None, None] + x[:, :1],
            conv=nn.Conv2d(4, 2, 1), fc=nn.Dense(2, 2),
        ),
        "attention": lambda: nn.TransformerEncoderLayer(4, 2, 8, batch_first=True),
        "recurrent": lambda: net(
            lambda self, x: self.lstm(x)[0], lstm=nn.LSTM(4, 2, 2, batch_first=True, bidirectional=True)
        ),
        "tokens": lambda: net(tokens, conv=nn.Conv2d(4, 3, 2, 2), first=mindspore.Parameter(random(1, 1, 3))),
        "functions": lambda: net(functions),
    }  # fmt: skip


SHAPES = {"image layers": IMAGE, "activations": VECTOR, "gate": IMAGE, "tokens": IMAGE}


def assert_same_outputs(model, example, x):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The graph of")
        graph = mq.trace(model, example)
    for ours, theirs in zip(*(trees.leaves(mq.predict(item, x)) for item in (graph, model)), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-5 * np.abs(theirs).max(), strict=True)


@pytest.mark.parametrize("name", [*SHAPES, "sequence layers", "attention", "recurrent", "functions"])
def test_outputs_are_the_frameworks(name):
    mq.tensor(0)  # loads the framework quietly
    model, shape = globals()[f"{mq.backend()}_models"]()[name](), SHAPES.get(name, SEQUENCE)
    assert_same_outputs(model, random(1, *shape), 3 * random(5, *shape, seed=1))


@pytest.mark.only("torch")
@settings(max_examples=40)
@given(st.integers(1, 4), st.integers(1, 3), st.integers(0, 2), st.integers(4, 9), st.booleans(), st.integers(0, 2))
def test_torch_pooling_keeps_its_outputs_at_any_window(size, stride, padding, length, ceil_mode, kind):
    from torch import nn

    assume(2 * padding <= size)
    average = nn.AvgPool2d(size, stride, padding, ceil_mode, count_include_pad=kind == 1)
    pool = average if kind else nn.MaxPool2d(size, stride, padding, ceil_mode=ceil_mode)
    assert_same_outputs(pool, random(1, 2, length, 5), random(3, 2, length, 5, seed=1))


@pytest.mark.only("torch")
@given(st.permutations(range(1, 4)), st.permutations(range(1, 4)), st.integers(1, 3), st.booleans())
def test_operations_move_past_any_transpose(first, second, axis, keepdim):
    import torch

    scale = torch.arange(3.0)

    def forward(self, x):
        a, b = x.permute(0, *first), x.permute(0, *second)
        joined = torch.cat([a * scale - b, torch.nn.functional.pad(a, (1, 0))[..., :3].softmax(axis)], axis)
        return joined.amax(axis, keepdim), joined.select(axis, 1), joined.flatten(2), joined.mean((1, 3))[:, None]

    assert_same_outputs(subclass(torch.nn.Module, "forward")(forward), random(1, 3, 3, 3), random(4, 3, 3, 3, seed=1))
