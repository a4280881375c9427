import torch
from helpers import native
from native_layers import subclassed
from torch import nn
from torch.nn import functional

from . import SEQUENCE, VECTOR, given, one_of, pair, whole

IMAGE = (4, 6, 4)


def transposed(g):
    stride, groups = pair(g, 1, 3), whole(g, 1, 2)
    extra = [whole(g, 0, step - 1) for step in stride]
    layer = nn.ConvTranspose2d(4, 2 * groups, pair(g, 1, 4), stride, pair(g, 0, 1), extra, groups, True, pair(g, 1, 2))
    return layer, IMAGE


def with_parameter(function, *shape):
    return subclassed(function, p=nn.Parameter(torch.randn(shape)))


def assigned(x):
    y = x * 2
    y[:, 0] = 0
    y[:, 1:3, ::2] = x[:, 2:4, 1::2].sigmoid()
    y[:, -1].mul_(x[:, 0])
    return y


def filled(x):
    y = torch.zeros(x.shape[0], 3, 4)
    for time in range(3):
        y[:, time] = x[:, time] * (time + 1)
    return y


def recurrent(kind, g):
    layer = kind(
        4, 3, whole(g, 1, 2), bias=one_of(g, True, False), batch_first=True, bidirectional=one_of(g, True, False)
    )
    return subclassed(lambda self, x: self.layer(x)[0], layer=layer), SEQUENCE


CASES = {
    "conv_transpose2d": transposed,
    "conv_transpose1d": lambda g: (nn.ConvTranspose1d(5, 5, whole(g, 2, 6), whole(g, 1, 4), 1, groups=5), SEQUENCE),
    "resize": lambda g: (nn.Upsample(pair(g, 2, 13), mode="bilinear", align_corners=one_of(g, True, False)), IMAGE),
    "resize_nearest": lambda g: (nn.Upsample((7, whole(g, 2, 13)), mode=one_of(g, "nearest", "nearest-exact")), IMAGE),
    "resize_cubic": lambda g: (
        with_parameter(
            lambda self, x: x + functional.interpolate(self.p, x.shape[2:], mode="bicubic"), 1, 4, *pair(g, 2, 9)
        ),
        IMAGE,
    ),
    "depth_to_space": lambda g: (nn.PixelShuffle(2), IMAGE),
    "space_to_depth": lambda g: (nn.PixelUnshuffle(2), IMAGE),
    "channel_shuffle": lambda g: (nn.ChannelShuffle(2), IMAGE),
    "prelu": lambda g: (nn.PReLU(one_of(g, 1, 4)), IMAGE),
    "group_norm": lambda g: (nn.GroupNorm(one_of(g, 1, 2), 4, g.uniform(1e-5, 0.1)), IMAGE),
    "group_norm, by instance": lambda g: (nn.InstanceNorm2d(4, affine=one_of(g, True, False)), IMAGE),
    "normalize": lambda g: (given(whole(g, 1, 2), lambda x, axis: functional.normalize(x, dim=axis)), SEQUENCE),
    "take_along, at the argmax": lambda g: (native(lambda x: x.gather(1, x.argmax(1, True))), SEQUENCE),
    "take_along, of each sample": lambda g: (native(lambda x: x[torch.arange(len(x)), x[..., 0].argmax(1)]), SEQUENCE),
    "log_softmax": lambda g: (nn.LogSoftmax(whole(g, 1, 2)), SEQUENCE),
    "where": lambda g: (native(lambda x: torch.where((x > 0.2).any(-1, True), x, -x).masked_fill(x < -9, 1)), SEQUENCE),
    "roll": lambda g: (given(pair(g, -7, 7), lambda x, shifts: x.roll(shifts, (1, 2))), SEQUENCE),
    "cumsum": lambda g: (given(whole(g, 1, 2), lambda x, axis: x.cumsum(axis)), SEQUENCE),
    "concat, for slice assignment": lambda g: (native(assigned), SEQUENCE),
    "concat, to fill zeros": lambda g: (native(filled), SEQUENCE),
    "concat, of a class token": lambda g: (
        with_parameter(lambda self, x: torch.cat([self.p.expand(len(x), -1, -1), x], 1), 1, 1, 4),
        SEQUENCE,
    ),
    "linear, by a vector": lambda g: (with_parameter(lambda self, x: x @ self.p, 6), VECTOR),
    "maximum": lambda g: (native(lambda x: torch.maximum(x, torch.linspace(-1, 1, 6))), VECTOR),
    "divide": lambda g: (native(lambda x: x / (x.abs().mean(1, True) + 1)), VECTOR),
    "conv2d, with spectral_norm": lambda g: (nn.utils.spectral_norm(nn.Conv2d(4, 2, 3)), IMAGE),
    "gru": lambda g: recurrent(nn.GRU, g),
    "lstm": lambda g: recurrent(nn.LSTM, g),
}
