import mindspore
import numpy as np
from helpers import native
from mindspore import nn, ops
from native_layers import subclassed

from . import SEQUENCE, VECTOR, given, one_of, pair, whole

IMAGE = (4, 6, 4)


def transposed(g):
    window = pair(g, 2, 4), pair(g, 1, 2), one_of(g, "same", "valid")
    return nn.Conv2dTranspose(4, 4, *window, group=whole(g, 1, 2), has_bias=True), IMAGE


def with_parameter(function, *shape):
    return subclassed(function, p=mindspore.Parameter(ops.ones(shape), "p"))


def assigned(x):
    y = x * 2
    y[:, 0] = 0
    y[:, 1:3, :2] = x[:, 2:4, 2:].sigmoid()
    return y


def recurrent(kind, g):
    layer = kind(4, 3, whole(g, 1, 2), batch_first=True, bidirectional=one_of(g, True, False))
    return subclassed(lambda self, x: self.layer(x)[0], layer=layer), SEQUENCE


CASES = {
    "conv_transpose2d": transposed,
    "conv_transpose1d": lambda g: (
        nn.Conv1dTranspose(5, 3, whole(g, 2, 6), whole(g, 1, 4), *one_of(g, ["pad", 1], ["same"], ["valid"])),
        SEQUENCE,
    ),
    "resize": lambda g: (nn.Upsample(pair(g, 2, 13), mode="bilinear", align_corners=one_of(g, True, False)), IMAGE),
    "resize_nearest": lambda g: (nn.Upsample((7, whole(g, 2, 13)), mode=one_of(g, "nearest", "nearest-exact")), IMAGE),
    "resize_cubic": lambda g: (
        with_parameter(lambda self, x: x + ops.interpolate(self.p, x.shape[2:], mode="bicubic"), 1, 4, *pair(g, 2, 9)),
        IMAGE,
    ),
    "depth_to_space": lambda g: (one_of(g, nn.PixelShuffle(2), native(ops.DepthToSpace(2))), IMAGE),
    "space_to_depth": lambda g: (one_of(g, nn.PixelUnshuffle(2), native(ops.SpaceToDepth(2))), IMAGE),
    "channel_shuffle": lambda g: (nn.ChannelShuffle(2), IMAGE),
    "prelu": lambda g: (nn.PReLU(one_of(g, 1, 4)), IMAGE),
    "group_norm": lambda g: (nn.GroupNorm(one_of(g, 1, 2, 4), 4, g.uniform(1e-5, 0.1)), IMAGE),
    "normalize": lambda g: (native(ops.L2Normalize(whole(g, 1, 2))), SEQUENCE),
    "take_along, at the argmax": lambda g: (
        native(lambda x: ops.gather_elements(x, 1, ops.argmax(x, 1, True))),
        SEQUENCE,
    ),
    "log_softmax": lambda g: (nn.LogSoftmax(whole(g, 1, 2)), SEQUENCE),
    "where": lambda g: (native(lambda x: ops.where((x > 0.2).any(-1, True), x, -x)), SEQUENCE),
    "round": lambda g: (native(lambda x: ops.round(x * 4) + x), VECTOR),
    "cumsum": lambda g: (given(whole(g, 1, 2), lambda x, axis: x.cumsum(axis)), SEQUENCE),
    "concat, for slice assignment": lambda g: (native(assigned), SEQUENCE),
    "concat, of a class token": lambda g: (
        with_parameter(lambda self, x: ops.cat([ops.tile(self.p, (len(x), 1, 1)), x], 1), 1, 1, 4),
        SEQUENCE,
    ),
    "linear, by a vector": lambda g: (with_parameter(lambda self, x: x @ self.p, 6), VECTOR),
    "maximum": lambda g: (native(lambda x: ops.maximum(x, mindspore.Tensor(np.float32(range(-3, 3))))), VECTOR),
    "divide": lambda g: (native(lambda x: x / (x.abs().mean(1, True) + 1)), VECTOR),
    "gru": lambda g: recurrent(nn.GRU, g),
    "lstm": lambda g: recurrent(nn.LSTM, g),
}
