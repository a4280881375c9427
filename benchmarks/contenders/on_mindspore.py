"""Plain MindSpore. It runs with multiquant's settings for a CPU (docs/backends.md), which make it faster too."""

import multiquant as mq

from .jobs import LR

mq.tensor(0)

import mindspore as ms  # noqa: E402
from mindspore import nn, ops  # noqa: E402


def build(job):
    made = []
    for kind, *sizes in job.layers:
        if kind == "conv":
            inputs, outputs, size, stride, groups = sizes
            conv = nn.Conv2d(inputs, outputs, size, stride, "pad", size // 2, group=groups)
            made += [conv, nn.BatchNorm2d(outputs), nn.ReLU()]
        elif kind in ("dense", "head"):
            made += [nn.Dense(*sizes)] + [nn.ReLU()] * (kind == "dense")
        else:
            made.append(nn.Flatten() if kind == "flatten" else _GlobalAvgPool())
    return nn.SequentialCell(made)


class _GlobalAvgPool(nn.Cell):
    def construct(self, x):
        return x.mean((2, 3))


def _images(x):
    return ms.Tensor(x.reshape(len(x), 1, *x.shape[1:3]))


def train(job, x, y, tick):
    ms.set_seed(job.seed)
    model = build(job).set_train(True)
    optimizer, cross_entropy = nn.Adam(model.trainable_params(), LR), nn.SoftmaxCrossEntropyWithLogits(True, "mean")
    with_grads = ms.value_and_grad(lambda x, y: cross_entropy(model(x), y), None, optimizer.parameters)
    for images, labels, rate in job.batches(x, y):
        tick()
        ops.assign(optimizer.learning_rate, ms.Tensor(rate, ms.float32))
        loss, grads = with_grads(_images(images), ms.Tensor(labels, ms.int32))
        optimizer(grads)
        loss.asnumpy()
    model.set_train(False)
    return {job.setting: lambda images: model(_images(images)).asnumpy()}
