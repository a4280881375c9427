import keras
import tensorflow as tf
from helpers import native
from keras import layers, ops

from . import SEQUENCE, VECTOR, given, one_of, pair, whole

IMAGE = (6, 4, 4)


def of(*parts):
    return keras.Sequential(parts)


class WithTable(layers.Layer):
    def __init__(self, function, *shape):
        super().__init__()
        self.function, self.table = function, self.add_weight(shape=shape)

    def call(self, x):
        return self.function(x, self.table)


def recurrent(kind, g):
    way = one_of(g, "forwards", "backwards", "both")
    layer = kind(3, return_sequences=True, use_bias=one_of(g, True, False), go_backwards=way == "backwards")
    return of(layers.Bidirectional(layer) if way == "both" else layer), SEQUENCE


def shuffled(x):
    return ops.reshape(ops.swapaxes(ops.reshape(x, (-1, *x.shape[1:3], 2, 2)), 3, 4), (-1, *x.shape[1:]))


def with_token(x, token):
    return ops.concatenate([ops.tile(token, (ops.shape(x)[0], 1, 1)), x], 1)


CASES = {
    "conv_transpose2d": lambda g: (
        of(layers.Conv2DTranspose(3, pair(g, 1, 4), pair(g, 1, 3), one_of(g, "same", "valid"))),
        IMAGE,
    ),
    "conv_transpose1d": lambda g: (of(layers.Conv1DTranspose(3, whole(g, 2, 6), whole(g, 1, 4), "same")), SEQUENCE),
    "resize": lambda g: (of(layers.UpSampling2D(pair(g, 1, 3), interpolation="bilinear")), IMAGE),
    "resize_nearest": lambda g: (of(layers.Resizing(7, whole(g, 2, 13), "nearest")), IMAGE),
    "resize_cubic": lambda g: (
        of(WithTable(lambda x, table: x + tf.image.resize(table, x.shape[1:3], "bicubic"), 1, *pair(g, 2, 9), 4)),
        IMAGE,
    ),
    "depth_to_space": lambda g: (native(lambda x: tf.nn.depth_to_space(x, 2)), IMAGE),
    "space_to_depth": lambda g: (native(lambda x: tf.nn.space_to_depth(x, 2)), IMAGE),
    "channel_shuffle": lambda g: (native(shuffled), IMAGE),
    "prelu": lambda g: (of(layers.PReLU(shared_axes=one_of(g, None, [1, 2]))), IMAGE),
    "group_norm": lambda g: (of(layers.GroupNormalization(one_of(g, 1, 2, -1), epsilon=g.uniform(1e-5, 0.1))), IMAGE),
    "normalize": lambda g: (of(layers.UnitNormalization(whole(g, 1, 2))), SEQUENCE),
    "take_along, at the argmax": lambda g: (
        native(lambda x: ops.take_along_axis(x, ops.argmax(x, 1, True), 1)),
        SEQUENCE,
    ),
    "log_softmax": lambda g: (given(whole(g, 1, 2), lambda x, axis: ops.log_softmax(x, axis)), SEQUENCE),
    "where, for Masking": lambda g: (
        of(layers.ReLU(threshold=0.5), layers.Masking(), layers.GlobalAvgPool1D()),
        SEQUENCE,
    ),
    "roll": lambda g: (given(pair(g, -7, 7), lambda x, shifts: ops.roll(x, shifts, (1, 2))), SEQUENCE),
    "cumsum": lambda g: (given(g.random(2) < 0.5, lambda x, flags: tf.cumsum(x, 1, *flags.tolist())), SEQUENCE),
    "concat, of a class token": lambda g: (of(WithTable(with_token, 1, 1, 4)), SEQUENCE),
    "add, for RepeatVector": lambda g: (of(layers.RepeatVector(3)), VECTOR),
    "linear, by a vector": lambda g: (of(WithTable(ops.matmul, 6)), VECTOR),
    "maximum": lambda g: (native(lambda x: ops.maximum(x, ops.linspace(-1.0, 1.0, 6))), VECTOR),
    "divide": lambda g: (native(lambda x: x / (ops.mean(ops.abs(x), 1, True) + 1)), VECTOR),
    "tanh, for SimpleRNN": lambda g: (of(layers.SimpleRNN(3)), (2, 4)),
    "gru": lambda g: recurrent(layers.GRU, g),
    "lstm": lambda g: recurrent(layers.LSTM, g),
}
