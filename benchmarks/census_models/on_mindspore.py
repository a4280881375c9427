"""Published designs in MindSpore's layers."""

import mindspore
from mindspore import nn, ops

from . import OFFSET, Entry


def conv(inputs, outputs, size=1, stride=1, group=1):
    return nn.SequentialCell(nn.Conv2d(inputs, outputs, size, stride, group=group), nn.BatchNorm2d(outputs), nn.ReLU())


class ShuffleUnit(nn.Cell):
    def __init__(self, half):
        super().__init__()
        self.branch = nn.SequentialCell(conv(half, half), conv(half, half, 3, group=half), conv(half, half))
        self.shuffle = nn.ChannelShuffle(2)

    def construct(self, x):
        kept, changed = ops.chunk(x, 2, 1)
        return self.shuffle(ops.cat([kept, self.branch(changed)], 1))


def shuffle_net():
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dense(32, 10)
    return nn.SequentialCell(conv(3, 16, 3, 2), ShuffleUnit(8), conv(16, 32, 3, 2), ShuffleUnit(16), *head)


def fsrcnn():
    body = [
        layer
        for inputs, outputs, size in ((1, 16, 5), (16, 8, 1), (8, 8, 3), (8, 16, 1))
        for layer in (nn.Conv2d(inputs, outputs, size, has_bias=True), nn.PReLU(outputs))
    ]
    return nn.SequentialCell(*body, nn.Conv2dTranspose(16, 1, 9, 2, has_bias=True))


def dcgan():
    first = nn.Conv2dTranspose(16, 32, 4, pad_mode="valid"), nn.BatchNorm2d(32), nn.ReLU()
    second = nn.Conv2dTranspose(32, 16, 4, 2, "pad", 1), nn.BatchNorm2d(16), nn.ReLU()
    return nn.SequentialCell(*first, *second, nn.Conv2dTranspose(16, 3, 4, 2, "pad", 1), nn.Tanh())


class Crnn(nn.Cell):
    """Reads a line of text, column by column."""

    def __init__(self):
        super().__init__()
        self.features = nn.SequentialCell(conv(1, 8, 3), nn.MaxPool2d(2, 2), conv(8, 16, 3), nn.MaxPool2d(2, 2))
        self.gru, self.head = nn.GRU(32, 16, bidirectional=True, batch_first=True), nn.Dense(32, 12)

    def construct(self, x):
        columns = self.features(x).transpose(0, 3, 1, 2).flatten(start_dim=2)
        return ops.log_softmax(self.head(self.gru(columns)[0]))


def with_statistics(model, x):
    for _, cell in model.set_train(True).cells_and_names():
        if isinstance(cell, nn.BatchNorm2d):
            cell.beta.set_data(cell.beta + OFFSET)
    for _ in range(50):  # a momentum cannot be changed once the layer is made
        model(mindspore.Tensor(x))
    return model.set_train(False)


LAYERS = "MindSpore's layers"
MODELS = {
    "ShuffleNetV2": Entry(shuffle_net, (3, 32, 32), LAYERS),
    "FSRCNN super-resolution": Entry(fsrcnn, (1, 24, 24), LAYERS),
    "DCGAN generator": Entry(dcgan, (16, 1, 1), LAYERS),
    "CRNN text reader": Entry(Crnn, (1, 8, 32), LAYERS),
}
